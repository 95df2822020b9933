//! The kinds of job in an incremental link, and what the linker's options mean for dividing its work into those jobs.
//!
//! An incremental link must give the same code as a *whole link*, which does LTO on the whole program at once. Its
//! *first cut* divides the program into *groups*, each of which one job optimises. Its *second cut* divides an
//! optimised group into *parts*, each of which one job compiles to an object. docs/reference/incremental.md describes
//! both. [`PartWork`] gives each job's options and outputs, and [`LtoTraits`] tells the cuts what they must respect.
//!
//! The *reporter* is a function that fatlink adds to an AMD part, whose calls show which registers each callee
//! preserves.

use std::{ffi::OsString, mem};

use bstr::ByteSlice;

use super::OUTPUT;
use crate::{
    base::{Vendor, llvm::Release, text},
    format::bitcode::Scaffold,
    linkers::line::options::{self, Dialect, ParsedOption},
};

/// The option that makes all but the kernels and the used variables private after optimisation. HIP's old driver always
/// passes it.
pub(super) const INTERNALISE: &str = "-plugin-opt=-amdgpu-internalize-symbols";

/// The option that makes LTO go straight to code generation.
pub(super) const NO_OPTIMISATION: &str = "--lto-newpm-passes=verify";
/// The option that makes LTO generate all code from the module as it is. See [`LtoTraits::has_partitions`].
pub(super) const ONE_PARTITION: &str = "--lto-partitions=1";

/// The starts of the options for LLVM that are known to act on each function by itself.
const KNOWN_OPTIONS: &[&str] = &[
    "O0",
    "O1",
    "O2",
    "O3",
    "amdgpu-internalize-symbols",
    "amdgpu-kernarg-preload-count",
    "amdhsa-code-object-version",
    "data-sections",
    "debugger-tune",
    "emulated-tls",
    "function-sections",
    "generate-arange-section",
    "jobs",
    "lto-CGO",
    "lto-O",
    "lto-partitions",
    "mattr",
    "mcpu",
    "pass-remarks",
];

/// The file in which LLVM lists its partitions.
const PARTITIONS: &str = "partitions.txt";
/// The lines that start and end a function's machine code, as LLVM prints it.
const DUMP_START: &str = "# *** IR Dump After";
const DUMP_END: &str = "# End machine code";
/// How many of the registers that a call preserves LLVM is to print. It prints them in a fixed order, in which this
/// many include all the single registers up to `vgpr255`. Thousands of halves and tuples follow, and LLVM makes a
/// system call for each letter.
const LISTED_REGISTERS: usize = 1000;

/// What one job of an incremental link does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PartWork {
    /// The job does all of LTO, from bitcode to one object.
    Compile,
    /// The job does all of LTO in two of LLVM's partitions. It gives two objects, of which one may be empty.
    CompileInPartitions,
    /// The job does LTO without code generation, from bitcode to one module.
    Optimise,
    /// The job optimises, and its second output lists the functions that LLVM puts into each partition for an AMD GPU.
    OptimiseAndListPartitions,
    /// The job only generates code, from an optimised module to one object.
    Generate,
    /// The job generates code, and its second output has a line for each function that the reporter calls: the symbol,
    /// a tab, and the registers that the function preserves.
    GenerateAndListRegisters,
    /// The job generates code that is only compared with another job's, and does not go into the image.
    GenerateForComparison,
}

impl PartWork {
    /// What messages call the job.
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Optimise | Self::OptimiseAndListPartitions => "group",
            Self::GenerateForComparison => "comparison",
            _ => "part",
        }
    }

    /// Whether the job's bitcode is made from the link's inputs, and not from what another job has written.
    pub(crate) fn reads_inputs(self) -> bool {
        !matches!(self, Self::Generate | Self::GenerateAndListRegisters | Self::GenerateForComparison)
    }

    /// The files that the job writes.
    pub(super) fn outputs(self) -> Vec<String> {
        match self {
            Self::CompileInPartitions => vec![OUTPUT.to_owned(), format!("{OUTPUT}1")],
            // lld gives this name to the optimised module that `--save-temps=opt` saves.
            Self::OptimiseAndListPartitions => vec![format!("{OUTPUT}.0.4.opt.bc"), PARTITIONS.to_owned()],
            _ => vec![OUTPUT.to_owned()],
        }
    }

    /// The options for LTO, which lld and clang-nvlink-wrapper both take.
    pub(super) fn lto_options(self, traits: &LtoTraits) -> Vec<String> {
        let no_optimisation = NO_OPTIMISATION.to_owned();
        match self {
            Self::Compile | Self::CompileInPartitions => Vec::new(),
            // Code generation depends on the order of each value's uses. Partitions lose that order in a whole link
            // too.
            Self::Optimise if traits.has_partitions => Vec::new(),
            Self::Optimise => vec!["--plugin-opt=-preserve-bc-uselistorder".to_owned()],
            Self::OptimiseAndListPartitions => {
                vec![format!("--plugin-opt=-amdgpu-module-splitting-print-partition-summaries={PARTITIONS}")]
            }
            Self::Generate | Self::GenerateForComparison => vec![no_optimisation],
            Self::GenerateAndListRegisters => vec![
                no_optimisation,
                "--plugin-opt=-print-after=reg-usage-propagation".to_owned(),
                format!("--plugin-opt=-filter-print-funcs={}", Scaffold::REPORTER),
                format!("--plugin-opt=-print-regmask-num-regs={LISTED_REGISTERS}"),
            ],
        }
    }

    /// The options that make lld write the job's outputs and stop, since a part leaves symbols undefined.
    pub(super) fn lld_options(self) -> Vec<String> {
        if self == Self::Optimise {
            // lld would write each of several partitions over the one before.
            return [ONE_PARTITION, "--lto-emit-llvm", "-o", OUTPUT].map(str::to_owned).into();
        }
        if self == Self::OptimiseAndListPartitions {
            return ["--save-temps=opt", "--lto-emit-llvm", "-o", OUTPUT].map(str::to_owned).into();
        }
        let partitions = if self == Self::CompileInPartitions { 2 } else { 1 };
        let mut options = vec![format!("--lto-partitions={partitions}"), format!("--lto-obj-path={OUTPUT}")];
        // lld ends after LTO when it is told to compile only certain modules for ThinLTO, even if there are none.
        options.push("--thinlto-single-module=none".to_owned());
        if !self.reads_inputs() {
            // The one pass that runs is the verifier.
            options.push("--disable-verify".to_owned());
        }
        options
    }
}

/// Takes the reporter's machine code out of the log, and gives a line for each of its calls.
pub(super) fn take_register_listing(log: &mut Vec<u8>) -> Vec<u8> {
    let printed = mem::take(log);
    let (before, rest) = printed.split_once_str(DUMP_START).unwrap_or((&printed, b""));
    let (dump, last_line) = rest.split_once_str(DUMP_END).unwrap_or((rest, b""));
    let after = last_line.split_once_str("\n").map_or(&b""[..], |(_, after)| after.trim_ascii_start());
    *log = [before, after].concat();
    dump.lines().filter_map(register_line).flatten().collect()
}

/// Makes a line of the register listing from a call such as `SI_CALL %0, @f, <regmask $m0 $vgpr40 and 99 more...>`.
fn register_line(call: &[u8]) -> Option<Vec<u8>> {
    let (start, mask) = call.split_once_str(", <regmask")?;
    let function = start.split_once_str(", @")?.1.trim_with(|c| c == '"');
    let names = mask.split_once_str(">")?.0.fields_with(char::is_whitespace);
    let registers: Vec<&[u8]> = names.filter_map(|name| name.strip_prefix(b"$")).collect();
    Some([function, b"\t", &registers.join(&b' '), b"\n"].concat())
}

/// How the LTO of a whole link works, as far as parts must do the same.
#[derive(Clone, Debug, Default)]
pub(crate) struct LtoTraits {
    pub(crate) level: u8,
    /// Whether clang has finished optimising the only input, so that LTO does nothing but generate its code.
    pub(crate) only_generates_code: bool,
    /// Whether LLVM generates code in several partitions (`--lto-partitions`). It writes each to bitcode and reads it
    /// again, which changes the order in which it visits a value's uses, and thereby the code.
    pub(crate) has_partitions: bool,
    /// Whether the linker is given [`INTERNALISE`].
    pub(crate) internalises: bool,
    /// The first option for LLVM that may act on the module as a whole.
    pub(crate) unknown_option: Option<String>,
    /// The reason why code generation cannot be a job of its own, if it cannot.
    pub(crate) obstacle_to_second_cut: Option<String>,
    /// The release of the linker's LLVM.
    pub(crate) llvm_major: Option<u32>,
}

impl LtoTraits {
    /// Whether a GPU's code generation is sure to fold a load from a constant once it finds the index. It does that at
    /// `-O3`, where it runs GVN. With partitions, only the first of them has the constant's value.
    pub(crate) fn folds_loads_late(&self, vendor: Vendor) -> bool {
        vendor != Vendor::Cpu && self.level >= 3 && !self.has_partitions
    }

    /// Reads the traits from the linker's arguments.
    pub(super) fn of(args: &[OsString], level: u8, vendor: Vendor, llvm_major: Option<u32>) -> Self {
        let for_llvm =
            || options::split(args, Dialect::Device).filter_map(|option| Some((llvm_option(&option)?, option)));
        let partitions = for_llvm().filter_map(|(text, _)| text.strip_prefix("lto-partitions=")?.parse::<u32>().ok());
        let has_partitions = partitions.last().is_some_and(|count| count > 1) && vendor != Vendor::Nvidia;
        let unknown = for_llvm().find(|(text, _)| !KNOWN_OPTIONS.iter().any(|known| text.starts_with(known)));

        let release = Release::of(llvm_major);
        let obstacle = if vendor == Vendor::Amd && !release.reports_resources {
            Some("does not report a function's registers")
        } else if !has_partitions && !release.writes_use_lists {
            Some("would generate other code in a second step")
        } else {
            None
        };
        Self {
            level,
            only_generates_code: false,
            has_partitions,
            internalises: args.iter().any(|arg| arg == INTERNALISE),
            unknown_option: unknown.map(|(_, option)| text::shell_line(option.args)),
            obstacle_to_second_cut: obstacle.map(|obstacle| format!("LLVM {} {obstacle}", release.major)),
            llvm_major,
        }
    }
}

/// What an option says to LTO, without dashes in front, if it is for LTO at all.
fn llvm_option(option: &ParsedOption<'_>) -> Option<String> {
    let value = option.value.unwrap_or_default().to_str_lossy();
    match option.name? {
        "plugin-opt" | "mllvm" => Some(value.trim_start_matches('-').to_owned()),
        name if name.starts_with("lto-") || name == "load-pass-plugin" => Some(format!("{name}={value}")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traits(line: &str, llvm_major: u32) -> LtoTraits {
        LtoTraits::of(&Vec::from_iter(line.split(' ').map(OsString::from)), 2, Vendor::Amd, Some(llvm_major))
    }

    #[test]
    fn options_for_llvm_are_known_or_named() {
        let usual = "-shared --lto-partitions=8 -plugin-opt=mcpu=gfx942 -plugin-opt=O3 --lto-CGO3";
        assert_eq!(traits(usual, 22).unknown_option, None);
        let unknown = traits(&format!("{usual} -mllvm -inline-threshold=9"), 22).unknown_option;
        assert_eq!(unknown.as_deref(), Some("-mllvm -inline-threshold=9"));
    }

    #[test]
    fn an_older_llvm_generates_code_apart_only_if_a_whole_link_has_partitions() {
        assert!(traits("--lto-partitions=8", 21).obstacle_to_second_cut.is_none());
        assert!(traits("--lto-partitions=8 -plugin-opt=lto-partitions=1", 21).obstacle_to_second_cut.is_some());
        assert!(traits("--lto-partitions=8", 19).obstacle_to_second_cut.is_some());
    }

    #[test]
    fn the_reporters_calls_are_listed_and_the_user_sees_only_warnings() {
        let mut log = b"warning: first\n# *** IR Dump After it ***:\nbb.0:\n  $vgpr0 = COPY %3\n\
                        SI_CALL %0, @f, <regmask $m0 $vgpr40 and 9 more...>, implicit $vgpr0\n\
                        SI_CALL %1, @\"g$\", <regmask $scc>\n# End machine code for function r.\n\nwarning: last\n"
            .to_vec();
        assert_eq!(take_register_listing(&mut log), b"f\tm0 vgpr40\ng$\tscc\n");
        assert_eq!(log, b"warning: first\nwarning: last\n");
    }
}
