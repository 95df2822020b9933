//! OpenMP's CPU device: a shared library, made by lld or by the system's linker.

mod host_libraries;

use std::{
    fs,
    path::{Path, PathBuf},
};

pub(crate) use self::host_libraries::{Arguments, HostLibraries, Needs};
use super::{
    Answer, Backend, Linker, Request,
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

pub(super) struct Cpu;

impl Backend for Cpu {
    fn knows(&self, target: &Target) -> bool {
        is_plain_word(target.arch()) && !target.triple().is_empty()
    }

    fn is_in_process(&self) -> bool {
        true
    }

    fn clang_options(&self, request: &Request<'_>, llvm: &Llvm, files: &mut Files) -> Vec<Arg> {
        let arch = request.variant.target.arch();
        let mut options = Vec::from_iter((!arch.is_empty()).then(|| Arg::word(format!("-march={arch}"))));
        options.extend(["-shared", "-Wl,-Bsymbolic,--no-undefined"].map(Arg::word));
        // lld does LTO without a plug-in, and does not spend a second on the dependencies of libomptarget.
        let lld = llvm.find("ld.lld").filter(|_| !request.words.chooses_linker());
        files.uncacheable = lld.is_none().then(|| SEARCHES_FOR_LINKER.to_owned());
        options.extend(lld.map(|lld| Arg::path("--ld-path=", &lld)));
        // The host's libraries, which this link may use, are scripts with paths inside the host's system root.
        let line = request.setup.host_line;
        let named = line.values("sysroot").pop().filter(|root| holds_c_library(root.as_ref(), line));
        // conda's clang would otherwise take the C library of its own GCC, which is not the host's.
        let own_gcc = llvm.prefix.join("lib/gcc");
        let sysroot =
            named.or_else(|| own_gcc.is_dir().then(|| "/".into())).and_then(|root| std::path::absolute(root).ok());
        options.extend(sysroot.iter().map(|root| Arg::path("--sysroot=", root)));
        let top = sysroot.unwrap_or_else(|| "/".into());
        for root in GCC_FOLDERS.iter().map(|folder| top.join(folder)).chain([own_gcc]) {
            let mut triples: Vec<PathBuf> =
                fs::read_dir(&root).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
            triples.sort();
            files.read.extend([root].into_iter().chain(triples));
        }
        options
    }

    fn linker(&self, request: &Request<'_>, answer: &Answer, line: &mut DeviceLine) -> Result<Box<dyn Linker>> {
        elf::linker(request, answer, line)
    }
}

/// A system root that only the host linker is given may hold no more than some further libraries.
fn holds_c_library(root: &Path, line: &LinkLine) -> bool {
    let Ok(root) = fs::canonicalize(root) else { return false };
    let usual = ["usr/lib", "usr/lib64", "lib", "lib64"].map(|folder| root.join(folder));
    let named = line.search_dirs().into_iter().filter_map(|folder| fs::canonicalize(folder).ok());
    named.filter(|folder| folder.starts_with(&root)).chain(usual).any(|folder| folder.join("crti.o").is_file())
}
