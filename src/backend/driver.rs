//! Asks clang which linker command its options stand for. With `-###`, clang prints its commands and runs none.
//!
//! The options come from two places: the compiler driver that started the link, and the user's `-Xoffload`. They are
//! first sorted by the program that reads them, and only clang's own are put into the query.
//!
//! [`query`] makes the cached job that runs `clang -###`, and [`answer`] finds the linker's command in its output. A
//! *variant* is one device link, usually the only one for its target. *The wrapper* is `clang-linker-wrapper`, which
//! fatlink replaces.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    slice,
};

use super::{
    BackendRequest, Variant,
    device_line::{Files, PLACEHOLDER},
    level, variables,
};
use crate::{
    base::{Error, ErrorKind, OffloadKind, Result, Target, Vendor, target::Selector},
    jobs::job::{Arg, Job, Step},
    linkers::line::options::{Dialect, ParsedOption},
};

/// The options of clang's whose value may look like a file, but leads to no file that a link reads.
const OPTIONS_WITHOUT_LINK_INPUT: &[&str] = &["--cuda-path=", "--rocm-path=", "--hip-path=", "-Rpass"];

/// The options of clang's that take the next argument as their value.
const CLANG_OPTIONS_WITH_VALUE: &[&str] =
    &["-Xclang", "-B", "-D", "-U", "-I", "-include", "-resource-dir", "--sysroot"];

/// The reason why clang's answer is not cached if clang chooses the linker: one that is installed later may be found
/// first.
pub(super) const SEARCHES_FOR_LINKER: &str = "clang searches for the linker";

/// An option that the compiler driver passed for every target, or for those of one triple.
#[derive(Clone, Debug)]
pub(crate) struct Scoped {
    pub(crate) triple: Option<String>,
    pub(crate) arg: OsString,
}

/// The options for device links that came from the compiler driver.
#[derive(Clone, Debug, Default)]
pub(crate) struct DriverOptions {
    pub(crate) compiler: Vec<Scoped>,
    pub(crate) linker: Vec<Scoped>,
    /// nvcc's options for nvlink. They apply neither to OpenMP's images nor to PTX.
    pub(crate) nvlink: Vec<OsString>,
    /// Bitcode files to link in, each with the triple and target ID that it is for.
    pub(crate) bitcode_libraries: Vec<(Target, OsString)>,
    /// Whether LTO may assume that it sees the whole program (the wrapper's `--whole-program`).
    pub(crate) whole_program: bool,
    /// Whether OpenMP's GPU code is linked no further than to bitcode.
    pub(crate) embed_bitcode: bool,
}

/// The options of one device link, by the program that reads them.
#[derive(Debug, Default)]
pub(crate) struct SortedOptions {
    pub(crate) compiler: Vec<OsString>,
    pub(crate) linker: Vec<OsString>,
    pub(crate) ptxas: Vec<OsString>,
}

/// Who has written a list of options.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OptionAuthor {
    /// The compiler driver keeps clang's options apart from the linker's.
    Driver,
    /// In `-Xoffload`, the user may mix clang's options with the linker's.
    User,
}

impl SortedOptions {
    /// Gathers a variant's options. The user's come last, and so beat the driver's.
    pub(crate) fn of(variant: &Variant, driver: &DriverOptions) -> Self {
        let mut sorted = Self::from_driver(variant, driver);
        // The driver's levels would come after the level that clang makes of the user's `-O`, and beat it.
        if variant.options.iter().any(|option| starts_with_any(option, &["-O"])) {
            sorted.linker.retain(|option| !sets_level(option));
        }
        sorted.sort(&variant.options, OptionAuthor::User);
        sorted
    }

    fn from_driver(variant: &Variant, driver: &DriverOptions) -> Self {
        let applies = |option: &&Scoped| {
            option.triple.as_ref().is_none_or(|triple| Selector::Triple(triple.clone()).matches(&variant.target))
        };
        let for_variant = |options: &[Scoped]| -> Vec<OsString> {
            options.iter().filter(applies).map(|option| option.arg.clone()).collect()
        };
        let mut sorted = Self { linker: for_variant(&driver.linker), ..Self::default() };
        if variant.kind == OffloadKind::Cuda && !variant.jit {
            sorted.linker.extend_from_slice(&driver.nvlink);
        }
        let libraries = driver.bitcode_libraries.iter().filter(|(target, _)| target.fits(&variant.target));
        sorted.linker.extend(libraries.map(|(_, path)| path.clone()));
        if driver.whole_program && variant.target.vendor() != Vendor::Nvidia {
            sorted.linker.push("--plugin-opt=whole-program-visibility".into());
        }
        sorted.sort(&for_variant(&driver.compiler), OptionAuthor::Driver);
        sorted
    }

    /// Adds each option, with its value, to the list of the program that reads it.
    fn sort(&mut self, options: &[OsString], author: OptionAuthor) {
        let may_be_for_linker = author == OptionAuthor::User;
        let mut options = options.iter().cloned();
        while let Some(option) = options.next() {
            let text = option.to_string_lossy().into_owned();
            match text.as_str() {
                // These change only what is shown and kept, which fatlink sees to, and must not cost a relink.
                "-v" | "-save-temps" | "-save-temps=cwd" | "-save-temps=obj" => {}
                "-Xcuda-ptxas" | "-Xptxas" => self.ptxas.extend(options.next()),
                "-Xlinker" => self.linker.extend(options.next()),
                _ if CLANG_OPTIONS_WITH_VALUE.contains(&&*text) => {
                    self.compiler.extend([option].into_iter().chain(options.next()))
                }
                // clang ignores `-mllvm` when it only links.
                "-mllvm" => self.linker.extend([option].into_iter().chain(options.next())),
                _ if text.starts_with("-Wl,") => self.linker.extend(text.split(',').skip(1).map(OsString::from)),
                _ if may_be_for_linker && is_linker_option_with_value(&option) => {
                    self.linker.extend([option].into_iter().chain(options.next()));
                }
                _ if may_be_for_linker && is_for_linker(&option) => self.linker.push(option),
                _ => self.compiler.push(option),
            }
        }
    }

    /// Whether the options tell clang which linker to use, or where to look for one.
    pub(super) fn chooses_linker(&self) -> bool {
        self.compiler.iter().any(|arg| starts_with_any(arg, &["-fuse-ld=", "--ld-path=", "-B"]))
    }
}

/// Whether a linker option sets the level of LTO or of its code generation.
fn sets_level(option: &OsString) -> bool {
    level::on_linker_line(slice::from_ref(option)).is_some() || option.to_string_lossy().contains("-lto-CGO")
}

/// Whether the argument is a linker option that takes the next argument as its value. A bare `-O` is clang's.
fn is_linker_option_with_value(arg: &OsString) -> bool {
    arg != "-O" && ParsedOption::first(slice::from_ref(arg), Dialect::Device).is_some_and(|option| option.lacks_value())
}

fn starts_with_any(arg: &OsString, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| arg.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// Whether an argument of `-Xoffload` is meant for the linker. All other arguments are clang's.
fn is_for_linker(arg: &OsString) -> bool {
    const CLANG: [&str; 6] = ["--cuda-", "--rocm-", "--hip-", "--sysroot", "--ld-path", "--gcc-"];
    const LINKER: [&str; 8] = ["--", "-plugin-opt", "-mllvm", "-l", "-L", "-z", "-Map", "-T"];
    !starts_with_any(arg, &["-"]) || (starts_with_any(arg, &LINKER) && !starts_with_any(arg, &CLANG))
}

/// The job that makes clang print its command for a link. The linker's own options are not shown to clang, but added
/// to its answer, so that the answer can be cached whatever files they name.
pub(super) fn query(request: &BackendRequest<'_>) -> Result<Job<'static>> {
    let llvm = request.setup.llvm()?;
    let target = &request.variant.target;
    let triple = target.triple();
    let clang = llvm.tool("clang")?;
    let lib = llvm.prefix.join("lib");
    let mut files = Files::default();
    files.read.extend([lib.join(triple), lib.join("clang").join(llvm.major.to_string()).join("lib").join(triple)]);

    let mut args = ["-###", "--no-default-config", &format!("--target={triple}")].map(Arg::literal).to_vec();
    args.extend(request.backend.clang_options(request, llvm, &mut files));
    args.extend(["-Qunused-arguments", "-Wno-unknown-cuda-version"].map(Arg::literal));
    // clang wants an input that exists, whatever its working folder, and takes any file of no known type for an object.
    args.push(Arg::path("", &clang));
    // clang runs in the job's folder, so it must be told where the user's relative paths start. Its answer may then
    // depend on those files.
    if let Some(arg) = request.options.compiler.iter().find(|arg| may_name_a_file(arg)) {
        let folder = env::current_dir().map_err(|cause| Error::io("find", Path::new("."), &cause))?;
        args.extend([Arg::path("-working-directory=", &folder), Arg::literal("-Wno-unused-command-line-argument")]);
        files.uncacheable = Some(format!("clang may read files for {}", arg.display()));
    }
    if request.options.chooses_linker() {
        files.uncacheable = Some(SEARCHES_FOR_LINKER.to_owned());
    }
    args.extend(
        request.options.compiler.iter().filter(|arg| !starts_with_any(arg, &["--cuda-path="])).map(Arg::literal),
    );
    Ok(Job::query(
        target.to_string(),
        Step { variables: variables::CLANG, ..Step::new(clang, args) },
        files.footprint(),
    ))
}

/// Whether clang might read a file because of this argument. In doubt, the answer is yes.
fn may_name_a_file(arg: &OsString) -> bool {
    let text = arg.to_string_lossy();
    let value = text.rsplit('=').next().unwrap_or_default();
    !starts_with_any(arg, OPTIONS_WITHOUT_LINK_INPUT)
        && (text.contains(['/', '\\', '@'])
            || text.starts_with("-fprofile")
            || !text.starts_with('-')
            || value.contains('.')
            || Path::new(value).is_file())
}

/// The linker's command, as clang would run it.
#[derive(Clone)]
pub(super) struct ClangAnswer {
    pub(super) program: PathBuf,
    pub(super) args: Vec<OsString>,
}

/// Finds the linker's command in the log of the query. It is the last command that has the query's input, which was
/// clang's own program file, among its arguments.
pub(super) fn answer(log: &str, clang: &Path, variant: &Variant) -> Result<ClangAnswer> {
    let is_input = |arg: &String| Path::new(arg) == clang;
    let mut commands = log.lines().filter(|line| line.starts_with(" \"")).filter_map(shlex::split);
    let link = commands.rfind(|args| args.iter().skip(1).any(is_input));
    let failed = log.lines().any(|line| line.contains(": error: "));
    match link.as_deref() {
        Some([program, args @ ..]) if !failed => {
            let args = args.iter().map(|arg| if is_input(arg) { PLACEHOLDER } else { arg }.into());
            Ok(ClangAnswer { program: program.into(), args: args.collect() })
        }
        _ => {
            Err(Error::new(ErrorKind::ToolFailed, format!("clang has no way to link for {variant} with these options"))
                .note(log))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::text;

    #[test]
    fn an_option_reaches_its_program_with_its_value() {
        let options = "-u foo -O -O1 -B tools --defsym a=b -e main -Xptxas -v -lm -Wl,-z,defs lib.a --sysroot root";
        let target = Target::from_arch("gfx90a").unwrap();
        let variant =
            Variant { options: options.split(' ').map(Into::into).collect(), ..Variant::new(OffloadKind::Hip, target) };
        let sorted = SortedOptions::of(&variant, &DriverOptions::default());
        let shown = |args: &[OsString]| text::join(args.iter().map(|arg| arg.display()), " ");
        assert_eq!(shown(&sorted.compiler), "-O -O1 -B tools --sysroot root");
        assert_eq!(shown(&sorted.linker), "-u foo --defsym a=b -e main -lm -z defs lib.a");
        assert_eq!(shown(&sorted.ptxas), "-v");
    }

    #[test]
    fn nvccs_options_reach_only_cudas_links() {
        let driver = DriverOptions { nvlink: vec!["--dlto".into()], ..DriverOptions::default() };
        let args = |kind| SortedOptions::of(&Variant::new(kind, Target::from_arch("sm_80").unwrap()), &driver).linker;
        assert_eq!(args(OffloadKind::Cuda), ["--dlto"]);
        assert!(args(OffloadKind::OpenMp).is_empty());
    }
}
