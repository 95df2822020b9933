//! The back end for AMD GPUs. One call to lld does the LTO and links the code object.
//!
//! fatlink runs `clang -###` with the options chosen here, and takes lld's command from its output, clang's *answer*. A
//! [`BackendRequest`] describes one device link, whose `variant` has the target. [`Release`] is fatlink's table of what
//! each LLVM release can do.

use std::{ffi::OsString, path::PathBuf};

use rayon::prelude::*;

use super::{
    Backend, BackendRequest, BackendSetup, ClangAnswer, DeviceInput, Linker,
    device_line::{DeviceLine, Files},
    elf,
    thin::ThinInputs,
    toolchain::Llvm,
};
use crate::{
    base::{Arena, Result, Target, llvm::Release},
    format::bitcode::{Global, Graph, Kind, Linkage},
    jobs::job::Arg,
};

/// The options that make each ThinLTO module import all that it calls. clang gives them to lld under
/// `-foffload-lto=thin`.
const IMPORT_ALL: [&str; 3] = [
    "-plugin-opt=-force-import-all",
    "-plugin-opt=-avail-extern-to-local",
    "-plugin-opt=-avail-extern-gv-in-addrspace-to-local=3",
];

pub(super) struct AmdBackend;

impl Backend for AmdBackend {
    fn knows(&self, target: &Target) -> bool {
        target.amd().is_some()
    }

    fn clang_options(&self, request: &BackendRequest<'_>, _: &Llvm, _: &mut Files) -> Vec<Arg> {
        vec![Arg::literal(format!("-mcpu={}", request.variant.target.arch())), Arg::literal("-flto")]
    }

    fn linker_options(&self, request: &BackendRequest<'_>) -> Vec<OsString> {
        let mut options = Vec::new();
        if request.setup.llvm.as_ref().is_ok_and(|llvm| !Release::of(Some(llvm.major)).passes_amd_features) {
            options.extend(feature_option(&request.variant.target));
        }
        if request.setup.save_temps {
            options.push("--save-temps".into());
        }
        options
    }

    /// LLVM names its own folder after the newer spelling of the triple.
    fn library_dirs(&self, request: &BackendRequest<'_>) -> Vec<PathBuf> {
        let Ok(llvm) = &request.setup.llvm else { return Vec::new() };
        let folder = llvm.prefix.join("lib/amdgpu-amd-amdhsa");
        if folder.is_dir() { vec![folder] } else { Vec::new() }
    }

    fn level_options(&self, level: u8) -> Vec<String> {
        vec![format!("-plugin-opt=O{level}"), format!("--lto-CGO{level}")]
    }

    /// LLVM counts a kernel's registers and shared memory within its module, so under ThinLTO each module must import
    /// all that it calls. Where it cannot, the modules are merged instead.
    fn adapt<'a>(
        &self,
        inputs: &mut [DeviceInput<'_, 'a>],
        setup: &BackendSetup<'_>,
        arena: &'a Arena,
    ) -> Result<Vec<&'static str>> {
        let thin = ThinInputs::among(inputs)?;
        if thin.files.is_empty() {
            return Ok(Vec::new());
        }
        let can_import = Release::of(Some(setup.llvm()?.major)).thin_lto_imports_shared_memory;
        if can_import && !thin.has_full && !thin.files.par_iter().any(|(input, _)| needs_merging(input.bytes)) {
            return Ok(IMPORT_ALL.to_vec());
        }
        thin.merge(arena).map(|()| Vec::new())
    }

    fn linker(
        &self,
        request: &BackendRequest<'_>,
        answer: &ClangAnswer,
        line: &mut DeviceLine,
    ) -> Result<Box<dyn Linker>> {
        let mut answer = answer.clone();
        if !request.options.chooses_linker() {
            answer.program = request.setup.llvm()?.tool("ld.lld")?;
        }
        elf::linker(request, &answer, line)
    }
}

/// The option that passes a target ID's `sramecc` and `xnack` settings to LTO. clang 19 leaves it out, and the code
/// object then claims to suit any setting.
fn feature_option(target: &Target) -> Option<OsString> {
    let id = target.amd()?;
    let mut features = Vec::new();
    for (name, setting) in [("sramecc", id.sramecc), ("xnack", id.xnack)] {
        if let Some(is_on) = setting {
            features.push(format!("{}{name}", if is_on { '+' } else { '-' }));
        }
    }
    (!features.is_empty()).then(|| format!("-plugin-opt=-mattr={}", features.join(",")).into())
}

/// Whether a module has something that ThinLTO cannot import into its callers, so that the link needs full LTO.
fn needs_merging(bitcode: &[u8]) -> bool {
    let Ok(graph) = Graph::read(bitcode) else { return true };
    let globals = &graph.module.globals;
    let is_helper = |global: &Global<'_>| global.kind != Kind::Variable && !global.is_kernel;
    let is_replaceable =
        |global: &Global<'_>| is_helper(global) && matches!(global.linkage, Linkage::Weak | Linkage::LinkOnce);

    // ThinLTO does not import what is called through a pointer.
    graph.nodes.iter().any(|node| node.calls_indirectly)
        // It does not import a function that another file may replace. HIP's headers put a few of those, with reserved
        // names, into every file. They count only where they are used.
        || globals.iter().any(|global| is_replaceable(global) && !global.name.starts_with(b"__"))
        || graph.referred_to_by(|_| true).any(|index| is_replaceable(&globals[index]))
        // It does not import a function that may depend on the name of a `static` which is marked `used`.
        || graph.referred_to_by(|global| global.is_keep_list()).any(|index| globals[index].linkage.is_local())
        // The original of a function with shared memory stays behind, where no kernel provides that memory.
        || graph.referred_to_by(is_helper).any(|index| globals[index].is_shared_memory())
}
