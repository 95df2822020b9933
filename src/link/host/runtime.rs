//! The runtime libraries that the line lacks. A driver that was given no offload flag names none.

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

/// Each library, with a function that shows whether something on the line stands for it.
const LIBRARIES: [(OffloadKind, &str, &str); 4] = [
    (OffloadKind::OpenMp, "omptarget", "__tgt_register_lib"),
    (OffloadKind::OpenMp, "omp", "__kmpc_global_thread_num"),
    (OffloadKind::Cuda, "cudart", "__cudaRegisterFatBinary"),
    (OffloadKind::Hip, "amdhip64", "__hipRegisterFatBinary"),
];

#[derive(Default)]
pub(in crate::link) struct Runtimes {
    /// Shared libraries to add to the line.
    pub(in crate::link) added: Vec<PathBuf>,
    /// The folders of those that the loader would not find by itself.
    run_paths: Vec<PathBuf>,
    missing: Vec<(OffloadKind, &'static str)>,
}

impl Runtimes {
    /// Also checks that OpenMP's runtime can read the program's entries.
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
        // With the offload flags, a library that names no runtime means to use the program's.
        let needs_none = line.relocatable() || (line.shared() && options.wrapper.is_some());
        let runtimes = if needs_none { Self::default() } else { Self::search(program, selection, line, hints) };
        for library in &runtimes.added {
            log.detail(&format!("adding {}, since nothing on the line provides that runtime", library.display()));
        }
        let mut findings = Findings::default();
        let libraries = [selection.inputs.shared_libraries(), runtimes.added.clone()].concat();
        let version = |name| libraries.iter().find_map(|library| Some((library, version_of(name, library)?)));
        if let Some((_, version)) = version("libomptarget") {
            versions::check_openmp_runtime(&program.units, version[0], &mut findings);
        }
        // A name with the major version alone, as in Python's wheels, does not tell.
        let is_too_old = |(_, version): &(_, Vec<u32>)| matches!(version[..], [0..6, ..] | [6, 0..2, ..]);
        let compresses = || options.compress || bundle::Variables::read().compress == Some(true);
        if let Some((library, _)) =
            version("libamdhip64").filter(is_too_old).filter(|_| program.uses(OffloadKind::Hip) && compresses())
        {
            let finding =
                Diagnostic::new("this HIP runtime cannot load compressed device code").within(&Origin::file(library));
            findings.errors.push(finding.help("link without compression, or with ROCm 6.2 or later"));
        }
        log.report(findings).map(|()| runtimes)
    }

    fn search(program: &ProgramUnits<'_>, selection: &HostSelection<'_>, line: &LinkLine, hints: &Hints) -> Self {
        let mut runtimes = Self::default();
        let can_add = program.machine.format == ObjectFormat::Elf && !line.is_static();
        for (kind, name, function) in LIBRARIES.into_iter().filter(|(kind, ..)| program.uses(*kind)) {
            // A stand-in for libomptarget needs libomp only if the program calls it.
            let unwanted = name == "omp" && runtimes.added.is_empty() && !calls_libomp(program, selection);
            if unwanted || selection.provides(&c_name(&program.machine, function)) {
                continue;
            }
            // The system's folders are on every line, and may hold the versioned files of any LLVM.
            let as_if_named =
                |folder: &PathBuf| Some(folder.join(format!("lib{name}.so"))).filter(|path| can_add && path.is_file());
            let in_folder = |folder: &PathBuf| can_add.then(|| shared_library(folder, name)).flatten();
            if let Some(library) = hints.library_dirs.iter().find_map(as_if_named) {
                runtimes.added.push(library);
            } else if let Some(library) = toolchain_dirs(hints, program, kind).iter().find_map(in_folder) {
                runtimes.run_paths.extend(library.parent().map(Path::to_owned));
                runtimes.added.push(library);
            } else {
                runtimes.missing.push((kind, name));
            }
        }
        runtimes.run_paths.dedup();
        runtimes
    }

    pub(in crate::link) fn words(&self) -> Vec<OsString> {
        let run_paths = self.run_paths.iter().flat_map(|folder| [Path::new("-rpath"), folder]);
        self.added.iter().map(PathBuf::as_path).chain(run_paths).map(OsString::from).collect()
    }

    /// The likely cause of a failed host link. It is not raised beforehand, since the line may allow undefined symbols.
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

/// It is in the file's name.
fn version_of(name: &str, library: &Path) -> Option<Vec<u32>> {
    let real = fs::canonicalize(library).ok()?;
    let version = real.file_name()?.to_str()?.strip_prefix(name)?.strip_prefix(".so.")?;
    Some(version.split('.').map_while(|number| number.parse().ok()).collect())
        .filter(|numbers: &Vec<u32>| !numbers.is_empty())
}

/// Whether the word is the `-l` option of a runtime.
pub(super) fn is_named_by(word: &OsString) -> bool {
    let name = word.to_str().and_then(|word| word.strip_prefix("-l")).unwrap_or_default();
    LIBRARIES.iter().any(|(_, library, _)| name.trim_end_matches("_static") == *library)
}

fn calls_libomp(program: &ProgramUnits<'_>, selection: &HostSelection<'_>) -> bool {
    let symbols = program.units.iter().flat_map(|unit| &unit.host_symbols);
    let mut calls = symbols.filter(|symbol| symbol.name.starts_with(b"__kmpc_") || symbol.name.starts_with(b"omp_"));
    calls.any(|symbol| symbol.is_needed() && !selection.provides(symbol.name))
}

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
            let mut suitable = candidates
                .filter(|llvm| wanted.is_none_or(|major| EntryLayout::of(major) == EntryLayout::of(llvm.major)));
            let has_runtime = |dirs: &Vec<PathBuf>| dirs.iter().any(|dir| shared_library(dir, "omptarget").is_some());
            suitable.by_ref().map(|llvm| llvm.library_dirs(triple)).find(has_runtime).unwrap_or_default()
        }
    }
}
