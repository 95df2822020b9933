//! Finds LLVM installations, in the layouts of Debian, ROCm, conda and LLVM's own releases.
//!
//! A link calls [`Llvm::for_version`] with the release that compiled its inputs, and asks the result for tools such as
//! clang and lld. [`Hints`] holds the user's choice, and the paths on the link's command line. The *driver* is the
//! clang that started the link.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
};

use super::{Hints, program_in, rocm_roots};
use crate::base::{
    Error, ErrorKind, Result,
    llvm::{RECOMMENDED, RELEASES, Release},
    sys::identity,
};

/// One installation of LLVM, with its major version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Llvm {
    /// The folder above `bin`.
    pub(crate) prefix: PathBuf,
    pub(crate) major: u32,
}

impl Llvm {
    /// The installation that a program such as clang or ld.lld is part of.
    pub(crate) fn of_program(program: &Path) -> Option<Self> {
        let real = fs::canonicalize(program).ok()?;
        let version_in_name = real.file_name()?.to_str().and_then(|name| name.strip_prefix("clang-")?.parse().ok());
        Self::at(real.parent()?.parent()?, version_in_name)
    }

    /// The installation in `prefix`, if that folder has clang. Unless `major` gives the version, it is read from the
    /// name of clang's resource folder, which is faster than starting clang to ask.
    fn at(prefix: &Path, major: Option<u32>) -> Option<Self> {
        let newest = || {
            let folders =
                ["lib/clang", "lib64/clang"].into_iter().filter_map(|dir| fs::read_dir(prefix.join(dir)).ok());
            let names = folders.flatten().flatten().map(|entry| entry.file_name());
            names.filter_map(|name| name.to_str()?.split('.').next()?.parse().ok()).max()
        };
        let installation = Self { prefix: prefix.to_owned(), major: major.or_else(newest)? };
        // Debian's /usr has a resource folder, but its clang is a link into /usr/lib/llvm-N.
        let clang = fs::canonicalize(installation.find("clang")?).ok()?;
        let real_prefix = clang.parent()?.parent()?;
        Some(Self {
            prefix: if real_prefix.join("lib").is_dir() { real_prefix.to_owned() } else { installation.prefix },
            ..installation
        })
    }

    /// Every installation in sight, the likeliest first. The search is lazy, since the first is nearly always taken.
    pub(crate) fn all(hints: &Hints) -> impl Iterator<Item = Self> {
        let of_link_programs = hints.driver.iter().chain(&hints.linker).filter_map(|program| Self::of_program(program));
        let by_library =
            hints.library_dirs.iter().filter(|dir| dir.join("clang").is_dir() && !dir.ends_with("usr/lib"));
        let by_library = by_library.filter_map(|dir| Self::at(fs::canonicalize(dir).ok()?.parent()?, None));
        let majors = || RELEASES.iter().rev().map(|release| release.major);
        let names = ["clang".to_owned()].into_iter().chain(majors().map(|major| format!("clang-{major}")));
        let on_path = names.filter_map(|name| which::which_all(name).ok()).flatten();
        let rocm = rocm_roots().flat_map(|root| [root.join("llvm"), root.join("lib/llvm")]);
        let debian = majors().map(|major| PathBuf::from(format!("/usr/lib/llvm-{major}")));
        of_link_programs
            .chain(by_library)
            .chain(on_path.filter_map(|program| Self::of_program(&program)))
            .chain(rocm.chain(debian).filter_map(|prefix| Self::at(&prefix, None)))
    }

    /// Chooses the installation that links code which clang `major` wrote.
    ///
    /// Unless the user has named one, the driver's is taken if it is new enough, since the options on the command line
    /// are meant for it. Next come that very version, the oldest that is newer, and the newest there is.
    pub(crate) fn for_version(hints: &Hints, major: Option<u32>) -> Result<Self> {
        if let Some(dir) = &hints.llvm_dir {
            return Self::chosen(dir);
        }
        let driver = hints.driver.as_deref().and_then(Self::of_program);
        let wanted = major.unwrap_or(RELEASES[0].major);
        let installation = driver
            .filter(|driver| driver.major >= wanted)
            .or_else(|| Self::all(hints).find(|llvm| major.map_or(llvm.major >= wanted, |major| llvm.major == major)))
            .or_else(|| Self::all(hints).min_by_key(|llvm| (llvm.major < wanted, llvm.major.abs_diff(wanted))));
        installation.ok_or_else(|| {
            let major = major.unwrap_or(RECOMMENDED);
            Error::new(ErrorKind::MissingTool, "clang was not found, and it is needed to link device code").help(format!(
                "install it (Debian: apt install clang-{major} clang-tools-{major} lld-{major}), or name its folder with FATLINK_LLVM_DIR"
            ))
        })
    }

    /// The installation that the user named, by its top folder or its `bin`.
    pub(crate) fn chosen(dir: &Path) -> Result<Self> {
        let dir = path::absolute(dir).map_err(|cause| Error::io("find", dir, &cause))?;
        let above_bin = || if dir.ends_with("bin") { Self::at(dir.parent()?, None) } else { None };
        Self::at(&dir, None).or_else(above_bin).ok_or_else(|| {
            Error::new(ErrorKind::MissingTool, format!("clang was not found in {}", dir.display()))
                .help("give --llvm-dir (FATLINK_LLVM_DIR) the folder that holds LLVM's bin and lib")
        })
    }

    /// Finds a tool as `NAME-VERSION` or `NAME`. A program that is fatlink under the tool's name does not count.
    pub(crate) fn find(&self, name: &str) -> Option<PathBuf> {
        let bin = self.prefix.join("bin");
        let program = program_in(&bin, &format!("{name}-{}", self.major)).or_else(|| program_in(&bin, name));
        program.filter(|program| !identity::is_fatlink(program))
    }

    pub(crate) fn tool(&self, name: &str) -> Result<PathBuf> {
        self.find(name).ok_or_else(|| self.missing(name))
    }

    /// The error for a tool that this installation lacks.
    pub(crate) fn missing(&self, name: &str) -> Error {
        let name = name.trim_end_matches(env::consts::EXE_SUFFIX);
        Error::new(ErrorKind::MissingTool, format!("{name} was not found in {}", self.prefix.join("bin").display()))
            .help(format!("install it (Debian: apt install {}), or set FATLINK_LLVM_DIR", self.package_of(name)))
    }

    /// The Debian package that holds a tool or library.
    pub(crate) fn package_of(&self, name: &str) -> String {
        let major = self.major;
        match name {
            "clang" => format!("clang-{major}"),
            "ld.lld" => format!("lld-{major}"),
            "omp" => format!("libomp-{major}-dev"),
            "omptarget" => format!("{}-{major}-dev", Release::of(Some(major)).omptarget_package),
            _ => format!("clang-tools-{major}"),
        }
    }

    /// The folders of the OpenMP runtimes for the host `triple`.
    pub(crate) fn library_dirs(&self, triple: &str) -> Vec<PathBuf> {
        let normal = triple.replace("-pc-", "-unknown-");
        vec![self.prefix.join("lib").join(normal), self.prefix.join("lib"), self.prefix.join("lib64")]
    }
}
