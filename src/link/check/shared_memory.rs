//! An AMD kernel provides the shared memory of every function that it may call. These are the cases that LLVM misses.

use std::cell::LazyCell;

use foldhash::HashSet;

use crate::{
    backend::Variant,
    base::{Diagnostic, Error, ErrorKind, Prevailing, Result, text},
    format::{
        bitcode::{Global, Graph, Kind},
        host::read,
        payload,
    },
    link::members::DeviceMember,
};

/// What LLVM says as it replaces a function's body with a trap.
const UNREACHABLE_SHARED_MEMORY: &str = "local memory global used by non-kernel function";

/// Refuses a function that LLVM has compiled to a trap for lack of shared memory, unless no kernel can reach it.
///
/// The usual trap is in the spare copy of an exported or `used` function whose calls were all inlined, and is harmless.
pub(crate) fn reachable_traps(
    variant: &Variant,
    image: &[u8],
    log: &str,
    members: &[DeviceMember<'_, '_>],
) -> Result<()> {
    let is_about =
        |warning: &str, function: &[u8]| warning.contains(&format!("in function {} ", text::demangle(function)));
    let unreachable = LazyCell::new(|| payload::unreachable_functions(image));
    let mut warnings = log.lines().filter(|line| line.contains(UNREACHABLE_SHARED_MEMORY));
    let Some(warning) = warnings.find(|warning| !unreachable.iter().any(|function| is_about(warning, function))) else {
        return Ok(());
    };

    let mut symbols = members.iter().flat_map(|member| member.symbols.iter().map(move |symbol| (member, symbol)));
    let culprit = symbols.find(|(_, symbol)| symbol.is_defined() && symbol.function && is_about(warning, symbol.name));
    let subject =
        culprit.map_or_else(|| "a function".to_owned(), |(_, symbol)| format!("`{}`", text::demangle(symbol.name)));
    let error = Error::new(
        ErrorKind::Check,
        format!("{subject} uses shared memory that no kernel for {variant} provides, and would be compiled to a trap"),
    );
    let error = match culprit {
        Some((member, _)) => error.within(&member.unit.origin),
        None => error
            .note(warning)
            .note(format!("its inputs were {}", text::some_of(members.iter().map(|member| &member.unit.origin)))),
    };
    Err(error
        .note("a kernel may reach the function in a way that LLVM did not follow")
        .help("call it directly, or pass the shared memory in as a pointer"))
}

/// A function or variable: the index of its member, and its own there.
type MemberGlobalId = (usize, usize);

/// The members' bitcode, with its names resolved.
struct ResolvedBitcode<'a> {
    graphs: Vec<Graph<'a>>,
    definitions: Prevailing<'a, MemberGlobalId>,
}

impl ResolvedBitcode<'_> {
    fn global(&self, (member, index): MemberGlobalId) -> &Global<'_> {
        &self.graphs[member].module.globals[index]
    }

    /// What it refers to, and whether by a call.
    fn references(&self, (member, index): MemberGlobalId) -> impl Iterator<Item = (MemberGlobalId, bool)> {
        self.graphs[member].nodes[index].references.iter().map(move |reference| {
            let id = (member, self.graphs[member].object(reference.global));
            let outside = self.definitions.get(self.global(id).name).filter(|_| !self.global(id).linkage.is_local());
            (outside.map_or(id, |(prevailing, _)| prevailing), reference.is_call)
        })
    }

    /// The functions, and all that they call directly and that `follows` accepts.
    fn callees(&self, functions: &[MemberGlobalId], follows: impl Fn(MemberGlobalId) -> bool) -> Vec<MemberGlobalId> {
        let mut found: indexmap::IndexSet<MemberGlobalId> = functions.iter().copied().collect();
        let mut next = 0;
        while let Some(&function) = found.get_index(next) {
            found.extend(self.references(function).filter(|&(id, is_call)| is_call && follows(id)).map(|(id, _)| id));
            next += 1;
        }
        found.into_iter().collect()
    }

    fn calls_indirectly(&self, functions: &[MemberGlobalId]) -> bool {
        functions.iter().any(|&(member, index)| self.graphs[member].nodes[index].calls_indirectly)
    }

    /// Each use of shared memory, as the function and the variable.
    fn uses(&self, functions: Vec<MemberGlobalId>) -> impl Iterator<Item = (MemberGlobalId, MemberGlobalId)> {
        let all =
            functions.into_iter().flat_map(|function| self.references(function).map(move |(id, _)| (function, id)));
        all.filter(|&(_, id)| self.global(id).is_shared_memory())
    }
}

/// LLVM 19 looks for an indirect call in the kernel alone, and for shared memory in the called functions alone. What is
/// no longer a function of the image counts as inlined.
pub(super) fn behind_pointers(
    variant: &Variant,
    members: &[DeviceMember<'_, '_>],
    image: &[u8],
    llvm: u32,
) -> Option<Diagnostic> {
    let names = read::names(image).ok().filter(|names| !names.is_stripped && payload::has_device_functions(image))?;
    // LTO numbers the static functions that share a name.
    let kept: HashSet<&[u8]> =
        names.defined.iter().filter_map(|name| name.split(|&byte| byte == b'.').next()).collect();
    let graphs: Vec<Graph<'_>> =
        members.iter().map(|member| Graph::read(member.code.image.bytes).ok()).collect::<Option<_>>()?;
    let all: Vec<MemberGlobalId> = graphs
        .iter()
        .enumerate()
        .flat_map(|(member, graph)| (0..graph.nodes.len()).map(move |index| (member, index)))
        .collect();
    let mut definitions = Prevailing::default();
    for &(member, index) in &all {
        let global = &graphs[member].module.globals[index];
        if let Some(strength) = payload::strength_of(global).filter(|_| !global.linkage.is_local()) {
            definitions.define(global.name, strength, (member, index));
        }
    }
    let program = ResolvedBitcode { graphs, definitions };
    let is_inlined = |id| !kept.contains(program.global(id).name);
    let is_callee = |&id: &MemberGlobalId| {
        program.global(id).kind == Kind::Function && !program.global(id).is_kernel && !is_inlined(id)
    };
    let referred =
        all.iter().filter(|&&id| !program.global(id).name.starts_with(b"llvm.")).flat_map(|&id| program.references(id));
    let pointed_at: Vec<MemberGlobalId> =
        referred.filter(|&(_, is_call)| !is_call).map(|(id, _)| id).filter(is_callee).collect();
    let needed: Vec<(MemberGlobalId, MemberGlobalId)> = program.uses(program.callees(&pointed_at, |_| true)).collect();
    let seen_by_llvm = program.callees(&pointed_at, is_inlined);

    let is_kernel = |&&id: &&MemberGlobalId| {
        !needed.is_empty() && program.global(id).is_kernel && !program.global(id).is_declaration
    };
    let (kernel, function) = all.iter().filter(is_kernel).find_map(|&kernel| {
        let mut provided_for =
            Some(program.callees(&[kernel], |_| true)).filter(|callees| program.calls_indirectly(callees))?;
        if program.calls_indirectly(&program.callees(&[kernel], is_inlined)) {
            provided_for.extend(&seen_by_llvm);
        }
        let provided: HashSet<MemberGlobalId> = program.uses(provided_for).map(|(_, variable)| variable).collect();
        needed.iter().find(|(_, variable)| !provided.contains(variable)).map(|&(function, _)| (kernel, function))
    })?;
    let [kernel_name, name] = [kernel, function].map(|id| text::demangle(program.global(id).name));
    let message =
        format!("`{name}` uses shared memory, which LLVM {llvm} does not give kernel `{kernel_name}` for {variant}");
    Some(
        Diagnostic::new(message)
            .within(&members[function.0].unit.origin)
            .note("the kernel may reach it through a function pointer or a virtual call")
            .help("link with LLVM 20 or later (FATLINK_LLVM_DIR), or let the functions between the two be inlined"),
    )
}
