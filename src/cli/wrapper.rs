//! Reads the command line of clang-linker-wrapper, versions 19 to 23, for when fatlink stands in for that program.
//!
//! clang passes the wrapper's own options first, then `--linker-path=`, and then the host linker's arguments. The
//! wrapper's options are recognised anywhere on the command line, and all else is left for the host linker.
//!
//! `cli::link` calls [`read`], which stores the wrapper's options in fatlink's `Options` and returns the host linker's
//! arguments. A `Flavor` is a linker's syntax. A `Scoped` is an argument for the device compiler or linker, either for
//! one triple or for all.

use std::{
    ffi::{OsStr, OsString},
    path::Path,
};

use bstr::ByteSlice;

use super::output;
use crate::{
    backend::driver::Scoped,
    base::{
        Error, OffloadKind, Result, Target,
        sys::{files, identity},
        target::Selector,
    },
    link::{Options, WrapperOptions, settings},
    linkers::{inputs::expand_response_files, line::Flavor},
};

/// The option with which clang names the host linker.
const LINKER_PATH: &[u8] = b"--linker-path=";

/// The wrapper's options that may also be spelled with one dash.
const SINGLE_DASH_OPTIONS: [&str; 4] = ["mllvm", "offload-opt", "compress", "compression-level"];

const HELP: &str = "\
fatlink, standing in for clang-linker-wrapper

Usage: clang-linker-wrapper [WRAPPER-OPTIONS] LINKER-ARGS

clang starts it when given -B and the folder from `fatlink setup`. It takes the options of LLVM's wrapper, versions 19
to 23, and fatlink's own as --fatlink-NAME; `fatlink link --help` lists those.
";

/// Applies the wrapper's options, and gives the rest of the command line. Gives `None` after `--help` or `--version`.
pub(super) fn read(args: &[OsString], options: &mut Options) -> Result<Option<Vec<OsString>>> {
    // clang's own response files are quoted for the system that it runs on, and the user's for the linker.
    let system_flavor = if cfg!(windows) { Flavor::Msvc } else { Flavor::Gnu };
    let args = if args.len() == 1 { expand_response_files(args, system_flavor)? } else { args.to_vec() };
    let linker = args.iter().rev().find_map(|arg| arg.as_encoded_bytes().strip_prefix(LINKER_PATH));
    let flavor = Flavor::guess(Path::new(&files::os_string(linker.unwrap_or_default())), &args);
    let expanded = expand_response_files(&args, flavor)?;

    let linker_arg_count =
        expanded.iter().rev().take_while(|arg| !arg.as_encoded_bytes().starts_with(LINKER_PATH)).count();
    let mut wrapper = WrapperOptions::default();
    let mut linker_args: Vec<OsString> = Vec::new();
    let mut rest = expanded.as_slice();
    while let Some(arg) = rest.first() {
        let WrapperArg { name, value, mut length } = WrapperArg::parse(arg, rest.get(1));
        match name {
            // A bare `--` only separates the wrapper's options from the linker's.
            Some("") => {}
            Some("help" | "help-hidden") if linker.is_none() => return output::print(HELP).map(|()| None),
            Some("version") if linker.is_none() && expanded.len() == 1 => {
                return output::print(concat!("fatlink ", env!("CARGO_PKG_VERSION"), "\n")).map(|()| None);
            }
            Some("device-linker") if let Some(option) = fatlinks_own_option(value)? => linker_args.push(option),
            Some(name) if apply_wrapper_option(name, &files::os_string(value), options, &mut wrapper)? => {
                wrapper.args.extend_from_slice(&rest[..length]);
            }
            _ => {
                let bytes = arg.as_encoded_bytes();
                let is_before_linker_args = rest.len() > linker_arg_count;
                if bytes.starts_with(b"-") && is_before_linker_args {
                    wrapper.unknown.push(arg.clone());
                }
                length = if flavor.takes_value(arg) || bytes.starts_with(b"-Xarch_") { rest.len().min(2) } else { 1 };
                linker_args.extend_from_slice(&rest[..length]);
            }
        }
        rest = &rest[length..];
    }
    options.wrapper = Some(wrapper);
    Ok(Some(linker_args))
}

/// An argument, read as if it were an option of the wrapper.
struct WrapperArg<'a> {
    /// The option's name without dashes, or `None` if the wrapper has no option that is spelled in this way.
    name: Option<&'a str>,
    value: &'a [u8],
    /// The number of arguments that the option takes up.
    length: usize,
}

impl<'a> WrapperArg<'a> {
    /// Reads `--NAME=VALUE` or `--NAME`. Only `-mllvm` may have its value in the `next` argument.
    fn parse(arg: &'a OsString, next: Option<&'a OsString>) -> Self {
        let bytes = arg.as_encoded_bytes();
        let (spelling, value, length) = match (bytes.split_once_str("="), next) {
            (Some((spelling, value)), _) => (spelling, value, 1),
            (None, Some(next)) if arg == "-mllvm" || arg == "--mllvm" => (bytes, next.as_encoded_bytes(), 2),
            (None, _) => (bytes, &b""[..], 1),
        };
        let name = spelling.to_str().ok().and_then(|spelling| {
            let after_one_dash = spelling.strip_prefix('-').filter(|name| SINGLE_DASH_OPTIONS.contains(name));
            spelling.strip_prefix("--").or(after_one_dash)
        });
        Self { name, value, length }
    }
}

/// Returns the argument of `-Xoffload-linker` if it is one of fatlink's options. A compile has no host linker, so this
/// is the only way to give it such an option. The error does not repeat the option, which may hold a password.
fn fatlinks_own_option(value: &[u8]) -> Result<Option<OsString>> {
    let Scoped { triple, arg } = scoped(&files::os_string(value));
    if !arg.as_encoded_bytes().starts_with(b"--fatlink-") {
        return Ok(None);
    }
    match triple {
        None => Ok(Some(arg)),
        Some(_) => Err(Error::usage("an option of fatlink applies to all targets, and cannot be given for one triple")
            .help("pass it with -Xoffload-linker, not -Xoffload-linker-TRIPLE")),
    }
}

/// Applies `--name=value` if it is an option of the wrapper, and says whether it is one.
fn apply_wrapper_option(
    name: &str,
    value: &OsStr,
    options: &mut Options,
    wrapper: &mut WrapperOptions,
) -> Result<bool> {
    let for_all_triples =
        |prefix: &str, value: &OsStr| Scoped { triple: None, arg: [prefix.as_ref(), value].into_iter().collect() };
    let device = &mut wrapper.device;
    match name {
        // With -B, clang finds fatlink's `ld` as well. Only a name such as `ld.lld` is a choice of the user's.
        "linker-path" if identity::is_fatlink(value.as_ref()) => {
            let name = Path::new(value).file_name().unwrap_or_default().to_string_lossy();
            options.linker = super::linker_behind(&name).or(options.linker.take());
        }
        "linker-path" => options.linker = Some(value.into()),
        "host-triple" => wrapper.host_triple = Some(value.to_string_lossy().into_owned()),
        "cuda-path" | "compression-level" => drop(options.set(name, value)?),
        "compress" | "dry-run" | "save-temps" => drop(options.set(name, "on")?),
        "wrapper-verbose" => options.verbose = true,
        "wrapper-time-trace" => drop(options.set("trace", value)?),
        "wrapper-jobs" if value == "jobserver" => options.jobs = None,
        "wrapper-jobs" => drop(options.set("jobs", value)?),
        "should-extract" => wrapper.gpus.extend(value.to_string_lossy().split(',').map(str::to_owned)),
        "emit-fatbin-only" => wrapper.fatbin_only = true,
        "override-image" => wrapper.override_images.push(kind_and_file(name, value)?),

        "device-compiler" => device.compiler.push(scoped(value)),
        "device-linker" => device.linker.push(scoped(value)),
        "compiler-arg" => device.compiler.push(for_all_triples("", value)),
        "linker-arg" => device.linker.push(for_all_triples("", value)),
        "offload-opt" => device.linker.push(for_all_triples("--plugin-opt=", value)),
        "mllvm" => {
            device.linker.push(for_all_triples("--plugin-opt=", value));
            wrapper.llvm_options.push(value.to_owned());
        }
        "embed-bitcode" => device.embed_bitcode = true,
        "whole-program" => device.whole_program = true,

        // The next options exist only up to version 20 of the wrapper.
        "opt-level" => device.compiler.push(for_all_triples("-", value)),
        "device-debug" => device.compiler.push(for_all_triples("-g", value)),
        "ptxas-arg" => {
            device.compiler.extend([for_all_triples("-Xcuda-ptxas", "".as_ref()), for_all_triples("", value)])
        }
        "pass-remarks" | "pass-remarks-missed" | "pass-remarks-analysis" => {
            device.linker.push(for_all_triples(&format!("--plugin-opt=-{name}="), value));
        }
        "bitcode-library" | "builtin-bitcode" => device.bitcode_libraries.push(bitcode_library(name, value)?),

        // These options need no action: the inputs name the targets, and a library's members are taken whenever the
        // program uses them.
        "arch" | "triple" | "no-amdgpu-whole-archive" | "no-nvptx-whole-archive" => {}
        // The bitcode itself shows whether it still needs optimising. The tools are found from the driver.
        "no-lto" | "no-canonical-prefixes" => {}
        // The value is only checked. fatlink's trace has few enough events to hold them all.
        "wrapper-time-trace-granularity" => drop(settings::parsed::<u64>(value)?),
        "print-wrapped-module" | "clang-backend" => {
            return Err(Error::usage(format!("--{name} needs LLVM inside the wrapper, and fatlink has none")).help(
                "fatlink writes the registration object directly; --save-temps keeps it and the device tools' files",
            ));
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Parses `TRIPLE=ARGUMENT`, or else an argument for every triple, which may hold `=` itself.
fn scoped(value: &OsStr) -> Scoped {
    match split_at_equals(value).filter(|(triple, _)| Selector::is_triple(triple)) {
        Some((triple, arg)) => Scoped { triple: Some(triple.to_owned()), arg },
        None => Scoped { triple: None, arg: value.to_owned() },
    }
}

fn split_at_equals(value: &OsStr) -> Option<(&str, OsString)> {
    let (key, rest) = value.as_encoded_bytes().split_once_str("=")?;
    Some((key.to_str().ok()?, files::os_string(rest)))
}

/// Parses `KIND=FILE`, the value of the option `name`.
fn kind_and_file(name: &str, value: &OsStr) -> Result<(OffloadKind, std::path::PathBuf)> {
    let (kind, file) = split_at_equals(value).ok_or_else(|| bad_value(name, value))?;
    Ok((OffloadKind::from_name(kind).ok_or_else(|| bad_value(name, value))?, file.into()))
}

/// Parses `KIND-TRIPLE-ARCH=FILE` or `TRIPLE=FILE`, the value of the option `name`.
fn bitcode_library(name: &str, value: &OsStr) -> Result<(Target, OsString)> {
    let (key, file) = split_at_equals(value).ok_or_else(|| bad_value(name, value))?;
    let fields: Vec<&str> = key.splitn(5, '-').collect();
    match fields[..] {
        [_, cpu, vendor, system, arch] if name == "bitcode-library" => {
            Ok((Target::new(&format!("{cpu}-{vendor}-{system}"), arch), file))
        }
        _ if Selector::is_triple(key) => Ok((Target::new(key, ""), file)),
        _ => Err(bad_value(name, value)),
    }
}

fn bad_value(name: &str, value: &OsStr) -> Error {
    Error::usage(format!("`{}` is not a valid value for --{name}", value.display()))
}
