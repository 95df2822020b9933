//! The back end for OpenMP's CPU device. Its image is a shared library, made by lld or by the system's linker.
//!
//! The *CPU device* is the host's own CPU, used as an offload target. fatlink runs `clang -###` with the options chosen
//! here, and takes the linker's command from its output, clang's *answer*. The answer is cached, so [`Files`] lists
//! what it depends on. A [`LinkLine`] is the host linker's command line.

mod host_libraries;

use std::{
    fs,
    path::{Path, PathBuf},
};

pub(crate) use self::host_libraries::{HostLibraries, ReferencedSymbols};
use super::{
    Backend, BackendRequest, ClangAnswer, Linker,
    device_line::{DeviceLine, Files},
    driver::SEARCHES_FOR_LINKER,
    elf, is_plain_word,
    toolchain::Llvm,
};
use crate::{
    base::{Result, Target},
    jobs::job::Arg,
    linkers::line::LinkLine,
};

/// The folders in which clang looks for a GCC installation.
const GCC_FOLDERS: &[&str] = &["usr/lib/gcc", "usr/lib/gcc-cross", "usr/lib64/gcc", "opt/rh"];

pub(super) struct CpuBackend;

impl Backend for CpuBackend {
    fn knows(&self, target: &Target) -> bool {
        is_plain_word(target.arch()) && !target.triple().is_empty()
    }

    fn is_in_process(&self) -> bool {
        true
    }

    fn clang_options(&self, request: &BackendRequest<'_>, llvm: &Llvm, files: &mut Files) -> Vec<Arg> {
        let mut options = Vec::new();
        let arch = request.variant.target.arch();
        if !arch.is_empty() {
            options.push(Arg::literal(format!("-march={arch}")));
        }
        options.extend(["-shared", "-Wl,-Bsymbolic,--no-undefined"].map(Arg::literal));

        // lld does LTO without a plug-in, and does not spend a second on the dependencies of libomptarget.
        let lld = if request.options.chooses_linker() { None } else { llvm.find("ld.lld") };
        files.uncacheable = lld.is_none().then(|| SEARCHES_FOR_LINKER.to_owned());
        if let Some(lld) = lld {
            options.push(Arg::path("--ld-path=", &lld));
        }

        let bundled_gcc = llvm.prefix.join("lib/gcc");
        let sysroot = system_root(request.setup.host_line, &bundled_gcc);
        if let Some(root) = &sysroot {
            options.push(Arg::path("--sysroot=", root));
        }
        let top = sysroot.unwrap_or_else(|| "/".into());
        for folder in GCC_FOLDERS.iter().map(|folder| top.join(folder)).chain([bundled_gcc]) {
            record_gcc_folder(folder, files);
        }
        options
    }

    fn linker(
        &self,
        request: &BackendRequest<'_>,
        answer: &ClangAnswer,
        line: &mut DeviceLine,
    ) -> Result<Box<dyn Linker>> {
        elf::linker(request, answer, line)
    }
}

/// Whether a system root has a C library. One that only the host linker is given may hold no more than some further
/// libraries.
fn holds_c_library(root: &Path, line: &LinkLine) -> bool {
    let Ok(root) = fs::canonicalize(root) else { return false };
    let usual = ["usr/lib", "usr/lib64", "lib", "lib64"].map(|folder| root.join(folder));
    let named = line.search_dirs().into_iter().filter_map(|folder| fs::canonicalize(folder).ok());
    named.filter(|folder| folder.starts_with(&root)).chain(usual).any(|folder| folder.join("crti.o").is_file())
}

/// The system root that clang must be given, so that the device uses the host's C library.
fn system_root(host_line: &LinkLine, bundled_gcc: &Path) -> Option<PathBuf> {
    let root = match host_line.values("sysroot").pop() {
        // The host's libraries, which this link may use, are scripts with paths inside the host's system root.
        Some(root) if holds_c_library(root.as_ref(), host_line) => root,
        // Left alone, conda's clang would take the C library of its own GCC, which is not the host's.
        _ if bundled_gcc.is_dir() => "/".into(),
        _ => return None,
    };
    std::path::absolute(root).ok()
}

/// Makes clang's answer depend on the triples in a folder of GCC installations, and on the versions of each triple.
fn record_gcc_folder(folder: PathBuf, files: &mut Files) {
    let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut triples: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    triples.sort();
    files.read.push(folder);
    files.read.extend(triples);
}
