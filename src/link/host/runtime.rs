//! Adds the runtime libraries (libomptarget, libcudart, libamdhip64) that the program's device code needs and the host
//! linker's command line (its *line*) lacks. A compiler driver that was given no offload flag puts none of them on the
//! command line.
//!
//! `stages.rs` calls [`Runtimes::find`], and appends [`Runtimes::args`] to the host link. `program` holds the objects
//! with device code (its *units*), `selection` tells what the host linker loads, and `hints` tell where the toolchain
//! may be. A `kind` is a language: OpenMP, CUDA or HIP.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use super::HostInputs;
use crate::{
    backend::toolchain::{Cuda, Hints, Llvm, rocm_roots, shared_library},
    base::{Diagnostic, Error, ErrorKind, OffloadKind, Origin, Result, llvm::EntryLayout, machine::ObjectFormat},
    format::{container::bundle, host::write::c_name},
    link::{Findings, Log, Options, check::versions, units::ProgramUnits},
    linkers::{inputs::HostSelection, line::LinkLine},
};

/// Each runtime library, with its language and one of its functions. If something on the command line defines that
/// function, the library is not needed.
const LIBRARIES: [(OffloadKind, &str, &str); 4] = [
    (OffloadKind::OpenMp, "omptarget", "__tgt_register_lib"),
    (OffloadKind::OpenMp, "omp", "__kmpc_global_thread_num"),
    (OffloadKind::Cuda, "cudart", "__cudaRegisterFatBinary"),
    (OffloadKind::Hip, "amdhip64", "__hipRegisterFatBinary"),
];

/// The result of looking for the runtimes that the command line lacks.
#[derive(Default)]
pub(in crate::link) struct Runtimes {
    /// The shared libraries to add to the command line.
    pub(in crate::link) added: Vec<PathBuf>,
    /// The folders of the added libraries that the dynamic loader would not find by itself.
    run_paths: Vec<PathBuf>,
    /// The language and name of each library that is needed and was not found.
    missing: Vec<(OffloadKind, &'static str)>,
}

impl Runtimes {
    /// Finds the runtimes that the command line lacks, and checks that the versions of the program's runtimes can load
    /// its device code.
    pub(in crate::link) fn find(
        program: &ProgramUnits<'_>,
        host: Option<&HostInputs<'_>>,
        options: &Options,
        line: &LinkLine,
        hints: &Hints,
        log: Log<'_>,
    ) -> Result<Self> {
        let Some(HostInputs { selection, .. }) = host else { return Ok(Self::default()) };
        versions::check_openmp_layouts(&program.units)?;
        // A `-r` link needs no runtime yet. A shared library that clang links with its offload flags, and still without
        // a runtime, is meant to use the program's.
        let needs_none = line.relocatable() || (line.shared() && options.wrapper.is_some());
        let runtimes = if needs_none { Self::default() } else { Self::search(program, selection, line, hints) };
        for library in &runtimes.added {
            log.detail(&format!("adding {}, since nothing on the line provides that runtime", library.display()));
        }
        let libraries = [selection.inputs.shared_libraries(), runtimes.added.clone()].concat();
        log.report(check_versions(&libraries, program, options))?;
        Ok(runtimes)
    }

    /// Looks for each library that the program needs and nothing on the command line provides: first in the command
    /// line's folders, and then in the toolchain's.
    fn search(program: &ProgramUnits<'_>, selection: &HostSelection<'_>, line: &LinkLine, hints: &Hints) -> Self {
        let mut runtimes = Self::default();
        let can_add = program.machine.format == ObjectFormat::Elf && !line.is_static();
        for (kind, name, function) in LIBRARIES.into_iter().filter(|(kind, ..)| program.uses(*kind)) {
            // libomp comes with the real libomptarget. If the command line has its own libomptarget, libomp is added
            // only if the program calls it.
            let unwanted = name == "omp" && runtimes.added.is_empty() && !calls_libomp(program, selection);
            if unwanted || selection.provides(&c_name(&program.machine, function)) {
                continue;
            }
            // In the command line's folders only `libNAME.so` counts, as for `-l`. The system's folders are on every
            // line, and may hold the versioned files of any LLVM.
            let in_line_folder =
                |folder: &PathBuf| Some(folder.join(format!("lib{name}.so"))).filter(|path| can_add && path.is_file());
            let in_toolchain_folder = |folder: &PathBuf| can_add.then(|| shared_library(folder, name)).flatten();
            if let Some(library) = hints.library_dirs.iter().find_map(in_line_folder) {
                runtimes.added.push(library);
            } else if let Some(library) = toolchain_dirs(hints, program, kind).iter().find_map(in_toolchain_folder) {
                runtimes.run_paths.extend(library.parent().map(Path::to_owned));
                runtimes.added.push(library);
            } else {
                runtimes.missing.push((kind, name));
            }
        }
        runtimes.run_paths.dedup();
        runtimes
    }

    /// The arguments that add the libraries and their run paths to the host linker's line.
    pub(in crate::link) fn args(&self) -> Vec<OsString> {
        let run_paths = self.run_paths.iter().flat_map(|folder| [Path::new("-rpath"), folder]);
        self.added.iter().map(PathBuf::as_path).chain(run_paths).map(OsString::from).collect()
    }

    /// Replaces the error of a failed host link if a runtime is missing, which is then the likely cause. A missing
    /// runtime is not reported before the link, since the command line may allow undefined symbols.
    pub(in crate::link) fn blame(&self, failure: Error) -> Error {
        let (Some((kind, name)), ErrorKind::HostLinker(_)) = (self.missing.first(), failure.kind()) else {
            return failure;
        };
        let flags = match *name {
            "omptarget" => "-lomptarget -lomp",
            "omp" => "-lomp",
            "cudart" => "-lcudart (or -lcudart_static)",
            _ => "-lamdhip64",
        };
        let message = format!("the program has {kind} device code, but nothing on the line provides its runtime");
        Error::new(failure.kind(), message)
            .help(format!("add {flags}, and the library's folder with -L; `fatlink doctor` shows what is installed"))
    }
}

/// Checks that the runtimes among these shared libraries are able to load the program's device code.
fn check_versions(libraries: &[PathBuf], program: &ProgramUnits<'_>, options: &Options) -> Findings {
    let mut findings = Findings::default();
    let find_runtime = |name| libraries.iter().find_map(|library| Some((library, version_of(name, library)?)));
    if let Some((_, version)) = find_runtime("libomptarget") {
        versions::check_openmp_runtime(&program.units, version[0], &mut findings);
    }
    // HIP loads compressed code from 6.2 on. A file name with only the major version 6, as in Python's wheels, passes.
    if let Some((library, version)) = find_runtime("libamdhip64")
        && matches!(version[..], [0..6, ..] | [6, 0..2, ..])
        && program.uses(OffloadKind::Hip)
        && (options.compress || bundle::Variables::read().compress == Some(true))
    {
        let finding =
            Diagnostic::new("this HIP runtime cannot load compressed device code").within(&Origin::file(library));
        findings.errors.push(finding.help("link without compression, or with ROCm 6.2 or later"));
    }
    findings
}

/// The version numbers of a shared library whose real file is called `NAME.so.VERSION`, or `None` for any other file.
fn version_of(name: &str, library: &Path) -> Option<Vec<u32>> {
    let real = fs::canonicalize(library).ok()?;
    let version = real.file_name()?.to_str()?.strip_prefix(name)?.strip_prefix(".so.")?;
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    (!numbers.is_empty()).then_some(numbers)
}

/// Whether the argument is the `-l` option of a runtime library.
pub(super) fn is_runtime_option(arg: &OsString) -> bool {
    let name = arg.to_str().and_then(|arg| arg.strip_prefix("-l")).unwrap_or_default();
    LIBRARIES.iter().any(|(_, library, _)| name.trim_end_matches("_static") == *library)
}

/// Whether an object with device code calls a function of libomp that nothing on the command line defines.
fn calls_libomp(program: &ProgramUnits<'_>, selection: &HostSelection<'_>) -> bool {
    let symbols = program.units.iter().flat_map(|unit| &unit.host_symbols);
    let mut calls = symbols.filter(|symbol| symbol.name.starts_with(b"__kmpc_") || symbol.name.starts_with(b"omp_"));
    calls.any(|symbol| symbol.is_needed() && !selection.provides(symbol.name))
}

/// The folders in which the installed toolchain keeps the runtime of this language. Only CUDA's toolkit is searched for
/// a host CPU other than fatlink's own.
fn toolchain_dirs(hints: &Hints, program: &ProgramUnits<'_>, kind: OffloadKind) -> Vec<PathBuf> {
    let triple = &program.machine.triple;
    if !triple.starts_with(std::env::consts::ARCH) && kind != OffloadKind::Cuda {
        return Vec::new();
    }
    match kind {
        OffloadKind::Cuda => Cuda::find(hints).map(|cuda| cuda.library_dirs(triple)).unwrap_or_default(),
        OffloadKind::Hip => rocm_roots().chain(hints.llvm_dir.clone()).map(|root| root.join("lib")).collect(),
        _ => {
            let wanted = program.llvm_major(Some(kind));
            let candidates = Llvm::for_version(hints, wanted).into_iter().chain(Llvm::all(hints));
            // libomptarget must expect the offload entries (clang's records of kernels and variables) in the layout
            // that the program's compiler wrote.
            let suitable = candidates
                .filter(|llvm| wanted.is_none_or(|major| EntryLayout::of(major) == EntryLayout::of(llvm.major)));
            let has_runtime = |dirs: &Vec<PathBuf>| dirs.iter().any(|dir| shared_library(dir, "omptarget").is_some());
            suitable.map(|llvm| llvm.library_dirs(triple)).find(has_runtime).unwrap_or_default()
        }
    }
}
