//! Finds the shared libraries that a program on this computer loads.
//!
//! fatlink runs tools such as compilers as jobs, each in a folder of its own, and caches their results. The cache
//! counts a tool's libraries as part of that tool. A plug-in is a shared library that a tool loads.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

/// The shared libraries that a program or plug-in loads.
///
/// The dynamic loader itself is asked, so search paths, `LD_PRELOAD` and per-CPU builds all count. It maps the
/// libraries but runs none of their code.
#[cfg(target_os = "linux")]
pub(crate) fn loaded_by(program: &Path) -> io::Result<Vec<PathBuf>> {
    use std::process::{Command, Stdio};

    use bstr::ByteSlice;

    let Some(loader) = loader_of(program)? else { return Ok(Vec::new()) };
    let mut command = Command::new(&loader);
    // `$ORIGIN` is the folder of the real file. Relative search paths find nothing in a job's folder, nor in /proc.
    command.arg("--list").arg(fs::canonicalize(program)?).current_dir("/proc").stdin(Stdio::null());
    let listing = command.output()?;
    if !listing.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&listing.stderr).trim().to_owned()));
    }
    // Lines read `NAME => PATH (ADDRESS)`, or `PATH (ADDRESS)`.
    let path_in = |line: &[u8]| {
        let (library, _) = line.trim_ascii_start().rsplit_once_str(" (0x")?;
        let path = library.split_once_str(" => ").map_or(library, |(_, path)| path);
        path.starts_with(b"/").then(|| crate::base::sys::files::os_string(path).into())
    };
    Ok(listing.stdout.lines().filter_map(path_in).collect())
}

/// Returns the dynamic loader that can list the program's libraries. There is none for a static program, or for a file
/// that this machine cannot load.
#[cfg(target_os = "linux")]
fn loader_of(program: &Path) -> io::Result<Option<PathBuf>> {
    use object::read::elf::{Dyn, ElfFile64, FileHeader, ProgramHeader};

    struct DynamicLinkInfo {
        machine: object::elf::Machine,
        /// The path in `PT_INTERP`.
        loader: Option<PathBuf>,
        needs_libraries: bool,
    }
    fn dynamic_link_info(bytes: &[u8]) -> Option<DynamicLinkInfo> {
        let elf = ElfFile64::<object::Endianness>::parse(bytes).ok()?;
        let endian = elf.endian();
        let segments = elf.elf_program_headers();
        let loader = segments.iter().find_map(|segment| segment.interpreter(endian, bytes).ok()?);
        let dynamic = segments.iter().find_map(|segment| segment.dynamic(endian, bytes).ok()?).unwrap_or_default();
        Some(DynamicLinkInfo {
            machine: elf.elf_header().e_machine(endian),
            loader: loader.map(|path| crate::base::sys::files::os_string(path).into()),
            needs_libraries: dynamic.iter().any(|entry| entry.tag(endian) == object::elf::DT_NEEDED),
        })
    }

    let arena = crate::base::Arena::default();
    let read = |path: &Path| io::Result::Ok(dynamic_link_info(arena.map_file(&fs::File::open(path)?)?));
    let Some(DynamicLinkInfo { machine, loader, needs_libraries: true }) = read(program)? else { return Ok(None) };
    // A plug-in names no loader, so the loader of the system's shell stands in.
    let Some(shell) = read("/bin/sh".as_ref())? else { return Ok(loader) };
    if machine != shell.machine {
        return Ok(None);
    }
    Ok(loader.filter(|loader| loader.exists()).or(shell.loader))
}

/// Every library that the program's installation holds, which is more than it loads. The system's own libraries are
/// not files on macOS, and are left out.
#[cfg(not(target_os = "linux"))]
pub(crate) fn loaded_by(program: &Path) -> io::Result<Vec<PathBuf>> {
    let program = fs::canonicalize(program)?;
    let inherited = std::env::var_os("DYLD_LIBRARY_PATH");
    let searched = inherited.iter().flat_map(std::env::split_paths);
    let is_system = program.starts_with("/bin") || program.starts_with("/usr/bin");
    let own_folder = if is_system { None } else { program.parent() };
    let installation_folders = own_folder.into_iter().flat_map(|bin| [bin.to_owned(), bin.with_file_name("lib")]);
    let entries = searched.chain(installation_folders).filter_map(|folder| fs::read_dir(folder).ok()).flatten();
    let mut libraries = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    libraries
        .retain(|path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(std::env::consts::DLL_EXTENSION)));
    libraries.sort();
    Ok(libraries)
}
