//! Finds the functions that LLVM has left without their shared memory on an AMD GPU.
//!
//! Shared memory (`__shared__`, which AMD calls LDS) is allocated by a kernel, for itself and for every function that
//! it may call. LLVM works out those functions from the call graph, and misses some. A *member* is one piece of device
//! code that went into the link, and a *variant* is the link's language and target.
//!
//! Both checks run after the link, and get its result as `image`. [`reachable_traps`] finds the cases that LLVM warns
//! of, and [`behind_pointers`] those that LLVM 19 gets wrong in silence.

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

/// The warning that LLVM prints when it replaces a function's body with a trap.
const UNREACHABLE_SHARED_MEMORY: &str = "local memory global used by non-kernel function";

/// Refuses a function that LLVM has compiled to a trap for lack of shared memory, unless no kernel can reach it.
///
/// `log` is what the device tools have printed. Most traps are harmless: they are in the out-of-line copy of an
/// exported or `used` function whose calls were all inlined.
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

/// Identifies a function or variable by the index of its member, and its index among that member's globals.
type MemberGlobalId = (usize, usize);

/// The bitcode of all members, in which each name leads to the definition that the linker takes.
struct ResolvedBitcode<'a> {
    /// The reference graph of each member, in the order of the members.
    graphs: Vec<Graph<'a>>,
    /// Every function and variable of every member, be it defined or only declared.
    globals: Vec<MemberGlobalId>,
    definitions: Prevailing<'a, MemberGlobalId>,
}

/// A function's reference to a variable in shared memory.
struct SharedMemoryUse {
    function: MemberGlobalId,
    variable: MemberGlobalId,
}

impl<'a> ResolvedBitcode<'a> {
    /// Reads the members' bitcode. Returns `None` if any member is not bitcode that can be read.
    fn read(members: &[DeviceMember<'_, 'a>]) -> Option<Self> {
        let graphs: Vec<Graph<'a>> =
            members.iter().map(|member| Graph::read(member.code.image.bytes).ok()).collect::<Option<_>>()?;
        let mut globals = Vec::new();
        let mut definitions = Prevailing::default();
        for (member, graph) in graphs.iter().enumerate() {
            for index in 0..graph.nodes.len() {
                globals.push((member, index));
                let global = &graph.module.globals[index];
                if let Some(strength) = payload::strength_of(global)
                    && !global.linkage.is_local()
                {
                    definitions.define(global.name, strength, (member, index));
                }
            }
        }
        Some(Self { graphs, globals, definitions })
    }

    fn global(&self, (member, index): MemberGlobalId) -> &Global<'_> {
        &self.graphs[member].module.globals[index]
    }

    /// Returns the definition that the linker takes for a global. A local or undefined global stands for itself.
    fn resolve(&self, id: MemberGlobalId) -> MemberGlobalId {
        let global = self.global(id);
        if global.linkage.is_local() {
            return id;
        }
        self.definitions.get(global.name).map_or(id, |(prevailing, _)| prevailing)
    }

    /// Lists the definitions that a global refers to, each with whether the reference is a direct call.
    fn references(&self, (member, index): MemberGlobalId) -> impl Iterator<Item = (MemberGlobalId, bool)> {
        self.graphs[member].nodes[index].references.iter().map(move |reference| {
            let aliasee = self.graphs[member].object(reference.global);
            (self.resolve((member, aliasee)), reference.is_call)
        })
    }

    /// Lists the globals that are mentioned other than by a call, once for each mention. A mention in a list such as
    /// `llvm.used` does not count, since no code gets a pointer from there.
    fn address_taken(&self) -> impl Iterator<Item = MemberGlobalId> {
        let referrers = self.globals.iter().filter(|&&id| !self.global(id).name.starts_with(b"llvm."));
        let references = referrers.flat_map(|&id| self.references(id));
        references.filter(|&(_, is_call)| !is_call).map(|(id, _)| id)
    }

    /// Returns `roots` and every function that a chain of direct calls leads to from them. A chain passes only through
    /// the functions that `follows` accepts.
    fn with_callees(&self, roots: &[MemberGlobalId], follows: impl Fn(MemberGlobalId) -> bool) -> Vec<MemberGlobalId> {
        let mut reached: indexmap::IndexSet<MemberGlobalId> = roots.iter().copied().collect();
        let mut next = 0;
        while let Some(&function) = reached.get_index(next) {
            let calls = self.references(function).filter(|&(id, is_call)| is_call && follows(id));
            reached.extend(calls.map(|(callee, _)| callee));
            next += 1;
        }
        reached.into_iter().collect()
    }

    /// Whether any of the functions makes a call through a pointer.
    fn calls_indirectly(&self, functions: &[MemberGlobalId]) -> bool {
        functions.iter().any(|&(member, index)| self.graphs[member].nodes[index].calls_indirectly)
    }

    /// Lists the references to shared memory in the functions' own bodies.
    fn shared_memory_uses(&self, functions: Vec<MemberGlobalId>) -> impl Iterator<Item = SharedMemoryUse> {
        functions.into_iter().flat_map(move |function| {
            let variables =
                self.references(function).map(|(id, _)| id).filter(|&id| self.global(id).is_shared_memory());
            variables.map(move |variable| SharedMemoryUse { function, variable })
        })
    }

    /// Finds a kernel that may reach a function through a pointer, and to which LLVM 19 does not give that function's
    /// shared memory. Returns the kernel and the function.
    fn kernel_lacking_shared_memory(
        &self,
        is_inlined: impl Fn(MemberGlobalId) -> bool + Copy,
    ) -> Option<(MemberGlobalId, MemberGlobalId)> {
        let is_out_of_line_function = |&id: &MemberGlobalId| {
            let global = self.global(id);
            global.kind == Kind::Function && !global.is_kernel && !is_inlined(id)
        };
        let pointer_targets: Vec<MemberGlobalId> = self.address_taken().filter(is_out_of_line_function).collect();

        // A call through a pointer needs the shared memory of every possible target, and of all that those call.
        let needed: Vec<SharedMemoryUse> =
            self.shared_memory_uses(self.with_callees(&pointer_targets, |_| true)).collect();
        if needed.is_empty() {
            return None;
        }
        // LLVM 19 sees only the targets' own bodies, which include the functions that were inlined into them.
        let seen_behind_pointers = self.with_callees(&pointer_targets, is_inlined);

        let is_defined_kernel = |&&id: &&MemberGlobalId| self.global(id).is_kernel && !self.global(id).is_declaration;
        self.globals.iter().filter(is_defined_kernel).find_map(|&kernel| {
            let mut seen_by_llvm = self.with_callees(&[kernel], |_| true);
            if !self.calls_indirectly(&seen_by_llvm) {
                return None;
            }
            let kernel_body = self.with_callees(&[kernel], is_inlined);
            if self.calls_indirectly(&kernel_body) {
                seen_by_llvm.extend(&seen_behind_pointers);
            }
            let allocated: HashSet<MemberGlobalId> =
                self.shared_memory_uses(seen_by_llvm).map(|usage| usage.variable).collect();
            let unallocated = needed.iter().find(|usage| !allocated.contains(&usage.variable))?;
            Some((kernel, unallocated.function))
        })
    }
}

/// Returns an error if LLVM 19 has left out shared memory that a kernel may reach through a function pointer.
///
/// LLVM 19 makes two mistakes. It notices an indirect call only in the kernel's own body, and not in the kernel's
/// callees. It also counts only the shared memory of the pointer's possible targets, and not that of their callees.
/// Inlining hides both mistakes, so `image` is consulted: a function that it no longer has counts as inlined.
pub(super) fn behind_pointers(
    variant: &Variant,
    members: &[DeviceMember<'_, '_>],
    image: &[u8],
    llvm: u32,
) -> Option<Diagnostic> {
    let names = read::names(image).ok()?;
    if names.is_stripped || !payload::has_device_functions(image) {
        return None;
    }
    // LTO adds a suffix such as `.1` to static functions that share a name, and the bitcode has the name without it.
    let names_in_image: HashSet<&[u8]> =
        names.defined.iter().filter_map(|name| name.split(|&byte| byte == b'.').next()).collect();
    let program = ResolvedBitcode::read(members)?;
    let is_inlined = |id| !names_in_image.contains(program.global(id).name);
    let (kernel, function) = program.kernel_lacking_shared_memory(is_inlined)?;

    let kernel_name = text::demangle(program.global(kernel).name);
    let name = text::demangle(program.global(function).name);
    let (member, _) = function;
    let message =
        format!("`{name}` uses shared memory, which LLVM {llvm} does not give kernel `{kernel_name}` for {variant}");
    Some(
        Diagnostic::new(message)
            .within(&members[member].unit.origin)
            .note("the kernel may reach it through a function pointer or a virtual call")
            .help("link with LLVM 20 or later (FATLINK_LLVM_DIR), or let the functions between the two be inlined"),
    )
}
