//! AMD GPUs: one call to lld.

use std::{ffi::OsString, path::PathBuf};

use rayon::prelude::*;

use super::{
    Answer, Backend, Input, Linker, Request, Setup,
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

/// What clang tells lld when it is given `-foffload-lto=thin`.
const IMPORT_ALL: [&str; 3] = [
    "-plugin-opt=-force-import-all",
    "-plugin-opt=-avail-extern-to-local",
    "-plugin-opt=-avail-extern-gv-in-addrspace-to-local=3",
];

pub(super) struct Amd;

impl Backend for Amd {
    fn knows(&self, target: &Target) -> bool {
        target.amd().is_some()
    }

    fn clang_options(&self, request: &Request<'_>, _: &Llvm, _: &mut Files) -> Vec<Arg> {
        vec![Arg::word(format!("-mcpu={}", request.variant.target.arch())), Arg::word("-flto")]
    }

    fn linker_options(&self, request: &Request<'_>) -> Vec<OsString> {
        let save_temps = request.setup.save_temps.then(|| "--save-temps".into());
        let needs_features = request.setup.llvm.iter().any(|llvm| !Release::of(Some(llvm.major)).passes_amd_features);
        feature_option(&request.variant.target).filter(|_| needs_features).into_iter().chain(save_temps).collect()
    }

    /// LLVM names its own folder after the newer spelling of the triple.
    fn library_dirs(&self, request: &Request<'_>) -> Vec<PathBuf> {
        request
            .setup
            .llvm
            .iter()
            .map(|llvm| llvm.prefix.join("lib/amdgpu-amd-amdhsa"))
            .filter(|dir| dir.is_dir())
            .collect()
    }

    fn level_options(&self, level: u8) -> Vec<String> {
        vec![format!("-plugin-opt=O{level}"), format!("--lto-CGO{level}")]
    }

    /// LLVM counts a kernel's registers and shared memory within its module, so under ThinLTO each module must import
    /// all that it calls. Where it cannot, the modules are merged instead.
    fn adapt<'a>(
        &self,
        inputs: &mut [Input<'_, 'a>],
        setup: &Setup<'_>,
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

    fn linker(&self, request: &Request<'_>, answer: &Answer, line: &mut DeviceLine) -> Result<Box<dyn Linker>> {
        let mut answer = answer.clone();
        if !request.words.chooses_linker() {
            answer.program = request.setup.llvm()?.tool("ld.lld")?;
        }
        elf::linker(request, &answer, line)
    }
}

/// What clang 19 leaves out: without it the code object claims to suit any setting of the features.
fn feature_option(target: &Target) -> Option<OsString> {
    let id = target.amd()?;
    let features = [("sramecc", id.sramecc), ("xnack", id.xnack)];
    let set: Vec<String> =
        features.iter().filter_map(|(name, on)| Some(format!("{}{name}", if (*on)? { '+' } else { '-' }))).collect();
    (!set.is_empty()).then(|| format!("-plugin-opt=-mattr={}", set.join(",")).into())
}

/// ThinLTO imports neither what is called through a pointer, nor a function that another file may replace, nor one
/// that may depend on the name of a kept `static`. And the original of a function with shared memory stays behind, where
/// no kernel provides it.
fn needs_merging(bitcode: &[u8]) -> bool {
    let Ok(graph) = Graph::read(bitcode) else { return true };
    let globals = &graph.module.globals;
    let is_helper = |global: &Global<'_>| global.kind != Kind::Variable && !global.is_kernel;
    let is_replaceable =
        |global: &Global<'_>| is_helper(global) && matches!(global.linkage, Linkage::Weak | Linkage::LinkOnce);
    graph.nodes.iter().any(|node| node.calls_indirectly)
        // HIP's headers put a few in every unit, with reserved names. They count only where they are used.
        || globals.iter().any(|global| is_replaceable(global) && !global.name.starts_with(b"__"))
        || graph.referred_to_by(|_| true).any(|index| is_replaceable(&globals[index]))
        || graph.referred_to_by(|global| global.is_keep_list()).any(|index| globals[index].linkage.is_local())
        || graph.referred_to_by(is_helper).any(|index| globals[index].is_shared_memory())
}
