//! The CPU device runs in the host's process, and so may call the host's libraries.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use foldhash::HashSet;

use crate::{
    backend::device_line::{absolute, has_soname},
    base::{Arena, Origin},
    format::host::{
        archive::{Archive, MemberId},
        read::{self, SectionRole},
    },
    jobs::job::Arg,
    linkers::line::LinkLine,
};

/// Code generation can add calls to these after symbols were resolved.
const IMPLIED: [&str; 3] = ["libm.", "libmvec.", "libatomic."];

/// The names of sanitizers, as in `__asan_init` and `libclang_rt.asan.a`.
const SANITIZERS: [&str; 12] =
    ["asan", "dfsan", "hwasan", "lsan", "memprof", "msan", "nsan", "rtsan", "sanitizer", "tsan", "tysan", "ubsan"];

pub(crate) struct HostLibraries<'l, 'a> {
    shared: Vec<(PathBuf, HashSet<&'a [u8]>)>,
    /// Every file on the host's line.
    files: Vec<PathBuf>,
    line: &'l LinkLine,
    arena: &'a Arena,
}

/// The symbols that the members of a device link refer to.
pub(crate) struct Needs<'a> {
    pub(crate) on_device: HashSet<&'a [u8]>,
    /// Those of them that no device code and no shared library defines.
    pub(crate) unresolved: HashSet<&'a [u8]>,
    /// Those of the members' host sides.
    pub(crate) on_host: HashSet<&'a [u8]>,
}

/// Arguments for a device link.
#[derive(Default)]
pub(crate) struct Arguments {
    /// They go ahead of the system's folders, which may have a library of the same name.
    pub(crate) folders: Vec<Arg>,
    pub(crate) libraries: Vec<Arg>,
    /// A static one among them.
    pub(crate) archive: Option<PathBuf>,
    /// For the host's line: the shared ones that only the device calls, and that the loader would not find for it.
    pub(crate) for_host: Vec<OsString>,
}

impl<'l, 'a> HostLibraries<'l, 'a> {
    /// A library that cannot be read offers nothing here; the host linker will report it.
    pub(crate) fn read(shared: Vec<PathBuf>, files: Vec<PathBuf>, line: &'l LinkLine, arena: &'a Arena) -> Self {
        let with_exports = |path: PathBuf| {
            let symbols = arena.map(&path).and_then(read::symbols).unwrap_or_default();
            (path, symbols.iter().filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name).collect())
        };
        Self { shared: shared.into_iter().map(with_exports).collect(), files, line, arena }
    }

    pub(crate) fn provide(&self, symbol: &[u8]) -> bool {
        matches!(symbol, b"_GLOBAL_OFFSET_TABLE_" | b"__dso_handle" | b".TOC.")
            || self.shared.iter().any(|(_, exports)| exports.contains(symbol))
    }

    /// The arguments for those libraries that the device code uses. The others stay out of the cache key, so that an
    /// edit to one of them does not link the device code again.
    pub(crate) fn arguments(&self, needs: &Needs<'a>) -> Arguments {
        let wanted: HashSet<&[u8]> = needs.unresolved.iter().copied().filter(|name| !is_sanitizer_call(name)).collect();
        let (archives, still_missing) = self.archives_if_needed(&wanted);
        let is_used = |(path, exports): &&(PathBuf, HashSet<&[u8]>)| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            !archives.is_empty()
                || IMPLIED.iter().any(|implied| name.starts_with(implied))
                || !needs.on_device.is_disjoint(exports)
        };

        let mut args: Vec<Arg> = ["--push-state", "--as-needed", "--start-group"].map(Arg::word).into();
        args.extend(archives.iter().map(|path| Arg::path("", &absolute(path))));
        let mut folders = Vec::new();
        let (mut needs_run_path, mut for_host) = (false, Vec::new());
        // Spelled as the host spelled it, since the image must ask for a library without a soname in the same way.
        for (library, exports) in self.shared.iter().filter(is_used) {
            let path = absolute(library);
            let spelled = if self.line.words().iter().any(|word| word == library) {
                args.push(if has_soname(&path) { Arg::path("", &path) } else { Arg::word(&path) });
                library.into()
            } else {
                let option: OsString = [OsStr::new("-l:"), path.file_name().unwrap_or_default()].into_iter().collect();
                folders.push(Arg::path("-L", path.parent().unwrap_or(&path)));
                args.push(Arg::word(&option));
                option
            };
            if !is_in_default_folder(&path.canonicalize().unwrap_or_default()) && needs.on_host.is_disjoint(exports) {
                needs_run_path = true;
                for_host.extend((!needs.on_device.is_disjoint(exports)).then_some(spelled));
            }
        }
        args.extend(["--end-group", "--pop-state"].map(Arg::word));
        // A process has one runtime for each sanitizer, which the program exports. Any other missing name is an error.
        let is_bound = |name: &&[u8]| name.starts_with(b"__start_") || name.starts_with(b"__stop_");
        let allows_undefined = wanted.len() < needs.unresolved.len() && still_missing.iter().all(is_bound);
        args.extend(["-z", "undefs"].into_iter().filter(|_| allows_undefined).map(Arg::word));
        // The host may not have loaded a library that only the device calls.
        let run_paths = self.line.values("rpath").into_iter().filter(|_| needs_run_path);
        args.extend(run_paths.map(|path| Arg::Word([OsStr::new("-rpath="), &path].into_iter().collect())));
        Arguments { folders, libraries: args, archive: archives.first().map(|path| path.to_path_buf()), for_host }
    }

    /// An object that `-r` has finished would register its own images from inside this one, and hang.
    fn is_finished_object(&self, bytes: &'a [u8]) -> bool {
        read::device_sections(bytes, self.arena)
            .is_ok_and(|all| all.iter().any(|section| section.role == SectionRole::Finished))
    }

    /// All static libraries, since one may need another, if any has a function that exists as host code only; and
    /// the names that none has.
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
            if defining.is_empty()
                || !members.any(|member| member.data.is_some_and(|bytes| self.is_finished_object(bytes)))
            {
                is_needed |= !defining.is_empty() || (index.is_empty() && archive.each_member().next().is_some());
                for (name, _) in &index {
                    missing.remove(name);
                }
                usable.push(path);
            }
        }
        (if is_needed { usable } else { Vec::new() }, missing)
    }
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

/// Whether it lies in `/lib`, `/usr/lib64`, `/usr/lib/x86_64-linux-gnu` or their like.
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
