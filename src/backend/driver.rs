//! Asking clang, with `-###`, which linker command its options stand for.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    slice,
};

use super::{Request, Variant, device_line::Files, level, variables};
use crate::{
    base::{Error, ErrorKind, OffloadKind, Result, Target, Vendor, target::Selector},
    jobs::job::{Arg, Job, Step},
    linkers::line::options::{Dialect, Opt},
};

/// Options of clang's whose value may look like a file, but leads to none that a link reads.
const NO_FILE_FOR_THE_LINK: &[&str] = &["--cuda-path=", "--rocm-path=", "--hip-path=", "-Rpass"];

/// Options of clang's that take the next word.
const CLANG_WITH_VALUE: &[&str] = &["-Xclang", "-B", "-D", "-U", "-I", "-include", "-resource-dir", "--sysroot"];

/// A linker that is installed later may be found first.
pub(super) const SEARCHES_FOR_LINKER: &str = "clang searches for the linker";

/// Stands for all the device code on the line that clang prints.
pub(crate) const PLACEHOLDER: &str = "device-code.o";

/// An option that the compiler driver passed for every target, or for those of one triple.
#[derive(Clone, Debug)]
pub(crate) struct Scoped {
    pub(crate) triple: Option<String>,
    pub(crate) word: OsString,
}

/// The options for device links that came from the compiler driver.
#[derive(Clone, Debug, Default)]
pub(crate) struct DriverOptions {
    pub(crate) compiler: Vec<Scoped>,
    pub(crate) linker: Vec<Scoped>,
    /// nvcc's options for nvlink. They are no concern of OpenMP's images, or of PTX.
    pub(crate) nvlink: Vec<OsString>,
    /// Bitcode files to link in, each with the triple and target ID that it is for.
    pub(crate) bitcode_libraries: Vec<(Target, OsString)>,
    pub(crate) whole_program: bool,
    /// Link OpenMP's GPU code no further than to bitcode.
    pub(crate) embed_bitcode: bool,
}

/// The options of one device link, by the program that reads them.
#[derive(Debug, Default)]
pub(crate) struct SortedOptions {
    pub(crate) compiler: Vec<OsString>,
    pub(crate) linker: Vec<OsString>,
    pub(crate) ptxas: Vec<OsString>,
}

impl SortedOptions {
    /// The user's options come last, and so beat the driver's.
    pub(crate) fn of(variant: &Variant, driver: &DriverOptions) -> Self {
        let applies = |option: &&Scoped| {
            option.triple.as_ref().is_none_or(|triple| Selector::Triple(triple.clone()).matches(&variant.target))
        };
        let scoped = |options: &[Scoped]| -> Vec<OsString> {
            options.iter().filter(applies).map(|option| option.word.clone()).collect()
        };
        let mut words = Self { linker: scoped(&driver.linker), ..Self::default() };
        if variant.kind == OffloadKind::Cuda && !variant.jit {
            words.linker.extend_from_slice(&driver.nvlink);
        }
        let libraries = driver.bitcode_libraries.iter().filter(|(target, _)| target.fits(&variant.target));
        words.linker.extend(libraries.map(|(_, path)| path.clone()));
        if driver.whole_program && variant.target.vendor() != Vendor::Nvidia {
            words.linker.push("--plugin-opt=whole-program-visibility".into());
        }
        words.sort(&scoped(&driver.compiler), false);
        // On the linker's line these would come after the level that clang makes of the user's `-O`.
        if variant.options.iter().any(|word| word.as_encoded_bytes().starts_with(b"-O")) {
            let is_level = |word: &OsString| {
                level::of_linker(slice::from_ref(word)).is_some() || word.to_string_lossy().contains("-lto-CGO")
            };
            words.linker.retain(|word| !is_level(word));
        }
        words.sort(&variant.options, true);
        words
    }

    /// The user mixes the options of clang and of the linker, and the driver does not.
    fn sort(&mut self, options: &[OsString], mixed: bool) {
        let mut options = options.iter().cloned();
        while let Some(option) = options.next() {
            let text = option.to_string_lossy().into_owned();
            match text.as_str() {
                // These change what is shown and kept, which fatlink sees to, and must not cost a relink.
                "-v" | "-save-temps" | "-save-temps=cwd" | "-save-temps=obj" => {}
                "-Xcuda-ptxas" | "-Xptxas" => self.ptxas.extend(options.next()),
                "-Xlinker" => self.linker.extend(options.next()),
                _ if CLANG_WITH_VALUE.contains(&&*text) => {
                    self.compiler.extend([option].into_iter().chain(options.next()))
                }
                // At link time clang would ignore it.
                "-mllvm" => self.linker.extend([option].into_iter().chain(options.next())),
                _ if text.starts_with("-Wl,") => self.linker.extend(text.split(',').skip(1).map(OsString::from)),
                _ if mixed
                    && text != "-O"
                    && Opt::first(slice::from_ref(&option), Dialect::Device)
                        .is_some_and(|option| option.lacks_value()) =>
                {
                    self.linker.extend([option].into_iter().chain(options.next()));
                }
                _ if mixed && is_for_linker(&option) => self.linker.push(option),
                _ => self.compiler.push(option),
            }
        }
    }

    /// Whether the linker is the user's choice.
    pub(super) fn chooses_linker(&self) -> bool {
        self.compiler.iter().any(|word| starts_with_any(word, &["-fuse-ld=", "--ld-path=", "-B"]))
    }
}

fn starts_with_any(word: &OsString, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| word.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// Whether a word of `-Xoffload` is meant for the linker. All others are clang's.
fn is_for_linker(word: &OsString) -> bool {
    const CLANG: [&str; 6] = ["--cuda-", "--rocm-", "--hip-", "--sysroot", "--ld-path", "--gcc-"];
    const LINKER: [&str; 8] = ["--", "-plugin-opt", "-mllvm", "-l", "-L", "-z", "-Map", "-T"];
    !starts_with_any(word, &["-"]) || (starts_with_any(word, &LINKER) && !starts_with_any(word, &CLANG))
}

/// The job that makes clang print its command for a link. The linker's own options are not shown to clang, but added
/// to its answer, so that the answer can be cached whatever files they name.
pub(super) fn query(request: &Request<'_>) -> Result<Job<'static>> {
    let (llvm, target) = (request.setup.llvm()?, &request.variant.target);
    let (clang, lib, triple) = (llvm.tool("clang")?, llvm.prefix.join("lib"), target.triple());
    let mut files = Files::default();
    files.read.extend([lib.join(triple), lib.join("clang").join(llvm.major.to_string()).join("lib").join(triple)]);

    let mut args = ["-###", "--no-default-config", &format!("--target={triple}")].map(Arg::word).to_vec();
    args.extend(request.backend.clang_options(request, llvm, &mut files));
    args.extend(["-Qunused-arguments", "-Wno-unknown-cuda-version"].map(Arg::word));
    // clang wants an input that exists, whatever its working folder, and takes any file of no known type for an object.
    args.push(Arg::path("", &clang));
    // clang runs in the job's folder. Options that name the user's files make its answer depend on them.
    if let Some(word) = request.words.compiler.iter().find(|word| may_name_a_file(word)) {
        let folder = env::current_dir().map_err(|cause| Error::io("find", Path::new("."), &cause))?;
        args.extend([Arg::path("-working-directory=", &folder), Arg::word("-Wno-unused-command-line-argument")]);
        files.uncacheable = Some(format!("clang may read files for {}", word.display()));
    }
    if request.words.chooses_linker() {
        files.uncacheable = Some(SEARCHES_FOR_LINKER.to_owned());
    }
    args.extend(request.words.compiler.iter().filter(|word| !starts_with_any(word, &["--cuda-path="])).map(Arg::word));
    Ok(Job::query(
        target.to_string(),
        Step { variables: variables::CLANG, ..Step::new(clang, args) },
        files.footprint(),
    ))
}

fn may_name_a_file(word: &OsString) -> bool {
    let text = word.to_string_lossy();
    let value = text.rsplit('=').next().unwrap_or_default();
    !starts_with_any(word, NO_FILE_FOR_THE_LINK)
        && (text.contains(['/', '\\', '@'])
            || text.starts_with("-fprofile")
            || !text.starts_with('-')
            || value.contains('.')
            || Path::new(value).is_file())
}

/// The linker's command, as clang would run it.
#[derive(Clone)]
pub(super) struct Answer {
    pub(super) program: PathBuf,
    pub(super) args: Vec<OsString>,
}

/// Reads what the query printed.
pub(super) fn answer(log: &str, clang: &Path, variant: &Variant) -> Result<Answer> {
    let is_input = |word: &String| Path::new(word) == clang;
    let mut commands = log.lines().filter(|line| line.starts_with(" \"")).filter_map(shlex::split);
    let link = commands.rfind(|words| words.iter().skip(1).any(is_input));
    let failed = log.lines().any(|line| line.contains(": error: "));
    match link.as_deref() {
        Some([program, args @ ..]) if !failed => {
            let args = args.iter().map(|word| if is_input(word) { PLACEHOLDER } else { word }.into());
            Ok(Answer { program: program.into(), args: args.collect() })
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
        let words = SortedOptions::of(&variant, &DriverOptions::default());
        let shown = |words: &[OsString]| text::join(words.iter().map(|word| word.display()), " ");
        assert_eq!(shown(&words.compiler), "-O -O1 -B tools --sysroot root");
        assert_eq!(shown(&words.linker), "-u foo --defsym a=b -e main -lm -z defs lib.a");
        assert_eq!(shown(&words.ptxas), "-v");
    }

    #[test]
    fn nvccs_options_reach_only_cudas_links() {
        let driver = DriverOptions { nvlink: vec!["--dlto".into()], ..DriverOptions::default() };
        let words = |kind| SortedOptions::of(&Variant::new(kind, Target::from_arch("sm_80").unwrap()), &driver).linker;
        assert_eq!(words(OffloadKind::Cuda), ["--dlto"]);
        assert!(words(OffloadKind::OpenMp).is_empty());
    }
}
