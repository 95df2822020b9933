//! Chooses the host's libraries that a device link for the CPU gets.
//!
//! The CPU device's image is a shared library in the host's process, so it may call whatever the host links. It is
//! given only the libraries that it uses, since each of them is in the link's cache key.
//!
//! The *CPU device* is the host's own CPU, used as an OpenMP target. The *host's line* is the host linker's command
//! line, and the *members* of a device link are the objects whose device code it takes. The caller reads the
//! [`HostLibraries`], and [`HostLibraries::arguments`] turns the symbols that the members need into linker arguments.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use foldhash::HashSet;

use crate::{
    backend::{
        HostLibraryArgs,
        device_line::{absolute, has_soname},
    },
    base::{Arena, Origin},
    format::host::{
        archive::{Archive, MemberId},
        read::{self, SectionRole},
    },
    jobs::job::Arg,
    linkers::line::LinkLine,
};

/// The libraries that a link always gets, because code generation can add calls to them after symbols were resolved.
const IMPLIED_LIBRARIES: [&str; 3] = ["libm.", "libmvec.", "libatomic."];

/// The names of sanitizers, as in `__asan_init` and `libclang_rt.asan.a`.
const SANITIZERS: [&str; 12] =
    ["asan", "dfsan", "hwasan", "lsan", "memprof", "msan", "nsan", "rtsan", "sanitizer", "tsan", "tysan", "ubsan"];

/// The libraries on the host's line.
pub(crate) struct HostLibraries<'l, 'a> {
    /// The shared libraries, each with the symbols that it defines.
    shared: Vec<(PathBuf, HashSet<&'a [u8]>)>,
    /// Every file on the host's line.
    files: Vec<PathBuf>,
    line: &'l LinkLine,
    arena: &'a Arena,
}

/// The symbols that the members of a device link refer to.
pub(crate) struct ReferencedSymbols<'a> {
    /// The symbols that the device code refers to.
    pub(crate) on_device: HashSet<&'a [u8]>,
    /// The symbols in `on_device` that no device code and no shared library defines.
    pub(crate) unresolved: HashSet<&'a [u8]>,
    /// The symbols that the members' host code refers to.
    pub(crate) on_host: HashSet<&'a [u8]>,
}

impl<'l, 'a> HostLibraries<'l, 'a> {
    /// Reads the exports of the shared libraries. One that cannot be read offers nothing here, and the host linker will
    /// report it.
    pub(crate) fn read(shared: Vec<PathBuf>, files: Vec<PathBuf>, line: &'l LinkLine, arena: &'a Arena) -> Self {
        let with_exports = |path: PathBuf| {
            let symbols = arena.map(&path).and_then(read::symbols).unwrap_or_default();
            (path, symbols.iter().filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name).collect())
        };
        Self { shared: shared.into_iter().map(with_exports).collect(), files, line, arena }
    }

    /// Whether a shared library or the linker itself defines the symbol.
    pub(crate) fn provide(&self, symbol: &[u8]) -> bool {
        matches!(symbol, b"_GLOBAL_OFFSET_TABLE_" | b"__dso_handle" | b".TOC.")
            || self.shared.iter().any(|(_, exports)| exports.contains(symbol))
    }

    /// The arguments for those libraries that the device code uses. The others stay out of the cache key, so that an
    /// edit to one of them does not link the device code again.
    pub(crate) fn arguments(&self, needs: &ReferencedSymbols<'a>) -> HostLibraryArgs {
        let wanted: HashSet<&[u8]> = needs.unresolved.iter().copied().filter(|name| !is_sanitizer_call(name)).collect();
        let (archives, still_missing) = self.archives_if_needed(&wanted);

        let mut args =
            HostLibraryArgs { archive: archives.first().map(|path| path.to_path_buf()), ..HostLibraryArgs::default() };
        args.libraries.extend(["--push-state", "--as-needed", "--start-group"].map(Arg::literal));
        args.libraries.extend(archives.iter().map(|path| Arg::path("", &absolute(path))));
        let mut needs_run_path = false;
        for (library, exports) in &self.shared {
            let is_called_by_device = !needs.on_device.is_disjoint(exports);
            // A static library may need any of the shared ones.
            if archives.is_empty() && !is_implied(library) && !is_called_by_device {
                continue;
            }
            let host_spelling = self.add_shared_library(library, &mut args);
            let real_path = absolute(library).canonicalize().unwrap_or_default();
            if !is_in_default_folder(&real_path) && needs.on_host.is_disjoint(exports) {
                needs_run_path = true;
                if is_called_by_device {
                    args.for_host.push(host_spelling);
                }
            }
        }
        args.libraries.extend(["--end-group", "--pop-state"].map(Arg::literal));

        // A process has one runtime for each sanitizer, which the program exports. Any other missing name is an error.
        let calls_sanitizer = wanted.len() < needs.unresolved.len();
        if calls_sanitizer && still_missing.iter().all(|name| is_section_bound(name)) {
            args.libraries.extend(["-z", "undefs"].map(Arg::literal));
        }
        // The host may not have loaded a library that only the device calls.
        if needs_run_path {
            for path in self.line.values("rpath") {
                args.libraries.push(Arg::Literal([OsStr::new("-rpath="), &path].into_iter().collect()));
            }
        }
        args
    }

    /// Adds a shared library to the device link, and gives the argument that names it on the host's line.
    ///
    /// If the host named the library by its path, so does the device link. The image must ask for a library without a
    /// soname in the same way as the host.
    fn add_shared_library(&self, library: &Path, args: &mut HostLibraryArgs) -> OsString {
        let path = absolute(library);
        if self.line.args().iter().any(|arg| arg == library) {
            args.libraries.push(if has_soname(&path) { Arg::path("", &path) } else { Arg::literal(&path) });
            return library.into();
        }
        let option: OsString = [OsStr::new("-l:"), path.file_name().unwrap_or_default()].into_iter().collect();
        args.folders.push(Arg::path("-L", path.parent().unwrap_or(&path)));
        args.libraries.push(Arg::literal(&option));
        option
    }

    /// Whether a link with `-r` has finished the object's device code. Inside the CPU device's image, the object would
    /// register its own images, and hang.
    fn is_finished_object(&self, bytes: &'a [u8]) -> bool {
        read::device_sections(bytes, self.arena)
            .is_ok_and(|sections| sections.iter().any(|section| section.role == SectionRole::Finished))
    }

    /// Gives the static libraries for the device link, and the names in `wanted` that none of them defines.
    ///
    /// If any library may define a wanted name, all are given, since one may need another. Otherwise none is.
    fn archives_if_needed(&self, wanted: &HashSet<&'a [u8]>) -> (Vec<&Path>, HashSet<&'a [u8]>) {
        let mut missing = wanted.clone();
        if wanted.is_empty() {
            return (Vec::new(), missing);
        }
        let parse = |path: &'_ PathBuf| Archive::open(&Origin::file(path), self.arena.map(path).ok()?, self.arena).ok();
        let archives: Vec<(&Path, Archive<'a>)> = self
            .files
            .iter()
            .filter(|path| !is_sanitizer_runtime(path))
            .filter_map(|path| Some((path.as_path(), parse(path)?)))
            .collect();
        let mut usable = Vec::new();
        let mut is_needed = false;
        for (path, archive) in archives {
            let index = archive.index().ok().flatten().unwrap_or_default();
            let defining: Vec<MemberId> =
                index.iter().filter(|(name, _)| wanted.contains(name)).map(|(_, id)| *id).collect();
            let mut members = archive.each_member().flatten().filter(|member| defining.contains(&member.id));
            let would_hang = !defining.is_empty()
                && members.any(|member| member.data.is_some_and(|bytes| self.is_finished_object(bytes)));
            if !would_hang {
                let lacks_index = || index.is_empty() && archive.each_member().next().is_some();
                is_needed |= !defining.is_empty() || lacks_index();
                for (name, _) in &index {
                    missing.remove(name);
                }
                usable.push(path);
            }
        }
        (if is_needed { usable } else { Vec::new() }, missing)
    }
}

fn is_implied(library: &Path) -> bool {
    let name = library.file_name().unwrap_or_default().to_string_lossy();
    IMPLIED_LIBRARIES.iter().any(|implied| name.starts_with(implied))
}

/// Whether the symbol marks the start or the end of a section, in which case the linker defines it.
fn is_section_bound(symbol: &[u8]) -> bool {
    symbol.starts_with(b"__start_") || symbol.starts_with(b"__stop_")
}

fn is_sanitizer_call(symbol: &[u8]) -> bool {
    let name = symbol.strip_prefix(b"__").and_then(|rest| rest.split(|&byte| byte == b'_').next());
    SANITIZERS.iter().any(|sanitizer| name == Some(sanitizer.as_bytes()))
}

fn is_sanitizer_runtime(archive: &Path) -> bool {
    let name = archive.file_name().unwrap_or_default().to_string_lossy();
    let name = name.trim_start_matches("lib").trim_start_matches("clang_rt.");
    // Every shared library has its own copy of `asan_static`.
    !name.starts_with("asan_static")
        && name.split(['.', '_', '-']).next().is_some_and(|stem| SANITIZERS.contains(&stem))
}

/// Whether the library lies where the loader always looks: in `/lib`, `/usr/lib64`, `/usr/lib/x86_64-linux-gnu` or
/// their like.
fn is_in_default_folder(library: &Path) -> bool {
    let folders: Vec<&str> = library.parent().into_iter().flatten().filter_map(OsStr::to_str).skip(1).collect();
    match folders.strip_prefix(&["usr"]).unwrap_or(&folders) {
        ["lib" | "lib64"] => true,
        ["lib", multiarch] => multiarch.contains("-linux-"),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_loaders_own_folders_need_no_run_path() {
        assert!(
            is_in_default_folder("/lib64/libx.so".as_ref())
                && is_in_default_folder("/usr/lib/x86_64-linux-gnu/libx.so".as_ref())
        );
        assert!(
            !is_in_default_folder("/usr/local/lib/libx.so".as_ref())
                && !is_in_default_folder("/usr/lib/solver/libx.so".as_ref())
        );
    }
}
