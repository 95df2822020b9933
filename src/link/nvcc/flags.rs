//! Translates nvcc's options into what they mean for a device link: options for nvlink, NVIDIA's device linker, and the
//! compression that its packer `fatbinary` would apply.
//!
//! `nvcc -dlink --dryrun` shows which options reach those two tools. The tables here list nvcc's options by their long
//! names, as `options.txt` has them.
//!
//! A *unit* is one object with its device code.
//!
//! A *device link* links the device code for one GPU. nvcc's options come from the nvcc process that started this link,
//! from `fatlink dlink`, or from fatlink's `--nvcc-flags`. The result is an [`NvccFlags`] in the link's `Options`.

use std::{
    borrow::Cow,
    ffi::{OsStr, OsString},
    path::PathBuf,
};

use super::{
    NvccLine, inputs,
    nvlink::{KEEP_EVERYTHING, keeps_everything},
};
use crate::{
    backend::toolchain::Hints,
    base::{Error, Result},
    format::compress::Codec,
    link::{
        Options,
        options::nvcc::{NvccCompression, NvccFlags},
        units::unit::Unit,
    },
};

/// The switches that nvcc hands to nvlink, each with nvlink's spelling.
const FOR_NVLINK: [(&str, &str); 5] = [
    ("dlink-time-opt", "--dlto"),
    ("lto", "--dlto"),
    ("disable-warnings", "-w"),
    ("resource-usage", "-v"),
    ("verbose2", "-v2"),
];
/// The options that nvcc hands to nvlink under LTO only. They have the same names there.
const FOR_LTO: [&str; 3] = ["maxrregcount", "split-compile", "split-compile-extended"];
/// The remaining options that shape a device link, which the functions below read by name.
const READ_BY_NAME: [&str; 9] = [
    "nvlink-options",
    "ptxas-options",
    "fatbin-options",
    "device-debug",
    "dopt",
    "Werror",
    "no-compress",
    "compress-mode",
    "concat",
];
/// The options that make nvcc's device link write something that fatlink does not.
const REFUSED: [&str; 7] = [
    "relocatable-ptx",
    "relocatable-link",
    "host-relocatable-link",
    "host-linker-script",
    "augment-host-linker-script",
    "compile-as-tools-patch",
    "safety-compatibility",
];
/// The options with which nvlink keeps all of CUDA's device runtime. They are refused, since fatlink gives nvlink only
/// the members that are called.
const KEEP_DEVICE_RUNTIME: [&str; 2] = ["-keep-system-libraries", "--keep-system-libraries"];

/// The options for a link of these units, with those of the nvcc that started the link applied. nvcc's options do not
/// apply if none of the units comes from nvcc.
pub(in crate::link) fn in_effect<'o>(
    options: &'o Options,
    units: &[Unit<'_>],
    hints: &Hints,
) -> Result<Cow<'o, Options>> {
    if !units.iter().any(Unit::is_from_nvcc) {
        return Ok(Cow::Borrowed(options));
    }
    let line = NvccLine::of_driver();
    let files = inputs::files(&line, hints);
    with_line(options, line, &files).map(Cow::Owned)
}

/// Applies nvcc's options to `options`: first those of `line`, and then those of `--nvcc-flags`. `files` are the
/// command line's inputs.
pub(super) fn with_line(options: &Options, mut line: NvccLine, files: &[PathBuf]) -> Result<Options> {
    let given = NvccLine::parse(&options.nvcc.given);
    refuse_unread_file(&line)?;
    refuse_unread_file(&given)?;
    line.options.extend(given.options);
    if let Some(name) = REFUSED.into_iter().find(|name| line.has(name)) {
        return Err(refusal(&format!("--{name}")));
    }
    let mut nvcc = NvccFlags { given: Vec::new(), for_nvlink: for_nvlink(&line), compression: compression(&line)? };
    if let Some(arg) = nvcc.for_nvlink.iter().find(|arg| KEEP_DEVICE_RUNTIME.iter().any(|refused| arg == refused)) {
        return Err(refusal(&format!("-Xnvlink {}", arg.display())));
    }
    if inputs::hide_references(&line, files) && !nvcc.for_nvlink.iter().any(|arg| keeps_everything(arg)) {
        nvcc.for_nvlink.push(KEEP_EVERYTHING.into());
    }
    Ok(Options { nvcc, ..options.clone() })
}

/// The fuzzers' entry point. It parses nvcc's arguments into their GPUs and options, and opens no file that they name.
#[cfg(any(fuzzing, test))]
pub(crate) fn of_args(args: &[OsString]) -> Result<(Vec<String>, Options)> {
    let mut line = NvccLine::default();
    line.add(args, 0);
    Ok((line.gpus(), with_line(&Options::default(), line, &[])?))
}

/// The options that shape the device link, taken from the nvcc that started this link and spelled for `--nvcc-flags`.
pub(in crate::link) fn of_driver(hints: &Hints) -> Vec<OsString> {
    let shapes_link = |name: &&str| {
        FOR_NVLINK.iter().any(|(switch, _)| switch == name)
            || [&FOR_LTO[..], &READ_BY_NAME, &REFUSED].concat().contains(name)
    };
    let line = NvccLine::of_driver();
    let options = line.options.iter().filter(|(name, _)| shapes_link(name));
    let mut args: Vec<OsString> = options.map(|(name, value)| long_option(name, value)).collect();
    if inputs::hide_references(&line, &inputs::files(&line, hints)) {
        args.push(long_option("nvlink-options", KEEP_EVERYTHING.as_ref()));
    }
    args
}

/// The options that nvcc would give to nvlink for this line.
fn for_nvlink(line: &NvccLine) -> Vec<OsString> {
    let mut args: Vec<OsString> =
        FOR_NVLINK.iter().filter(|(name, _)| line.has(name)).map(|(_, arg)| arg.into()).collect();
    args.dedup();
    if line.has("device-debug") && !line.has("dopt") {
        args.push("-g".into());
    }
    if line.items("Werror").any(|kind| kind == "all-warnings") {
        args.push("--warning-as-error".into());
    }
    if line.has("dlink-time-opt") || line.has("lto") {
        args.extend(FOR_LTO.iter().filter_map(|name| Some(long_option(name, line.values(name).last()?))));
        args.extend(line.passed_on("ptxas-options").into_iter().flat_map(|arg| ["-Xptxas".into(), arg]));
    }
    args.extend(line.passed_on("nvlink-options").into_iter().flat_map(respell_unambiguously));
    args
}

/// Respells an argument for nvlink so that fatlink's table of linker options reads it rightly. That table would take
/// `-lto` for `-l to`, and `-uidx` for `-u idx`. A value after `=` becomes an argument of its own.
fn respell_unambiguously(arg: OsString) -> Vec<OsString> {
    let Some(text) = arg.to_str() else { return vec![arg] };
    let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
    let name = match name {
        "-lto" | "-link-time-opt" => "--dlto",
        "-use-host-info" => "--use-host-info",
        "-uidx" => "--uidx-file",
        "-Xptxas" | "--Xptxas" => "-Xptxas",
        _ => return vec![arg],
    };
    [name].into_iter().chain(value).map(OsString::from).collect()
}

/// The compression that the command line asks for. `fatbinary` compresses a cubin only if it is told to compress
/// everything, if its mode is `size`, or if the cubin has debug data.
fn compression(line: &NvccLine) -> Result<NvccCompression> {
    let mut compresses_all = line.has("device-debug") || line.has("concat");
    let mut is_off = line.has("no-compress");
    let mut mode = line.values("compress-mode").last().unwrap_or_default().to_string_lossy().into_owned();
    let args = line.passed_on("fatbin-options");
    let mut args = args.iter().map(|arg| arg.to_string_lossy());
    while let Some(arg) = args.next() {
        let option = arg.trim_start_matches('-');
        let (name, attached) = option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
        let mut value = || attached.map_or_else(|| args.next().unwrap_or_default().into_owned(), str::to_owned);
        match name {
            "compress-all" | "concat" => compresses_all = true,
            "compress" => is_off = value() == "false",
            "compress-mode" => mode = value(),
            _ => return Err(refusal(&format!("-Xfatbin {arg}"))),
        }
    }
    Ok(match mode.as_str() {
        _ if is_off => NvccCompression::None,
        "none" => NvccCompression::None,
        "size" => NvccCompression::With(Codec::Zstd),
        "" | "default" | "speed" | "balance" if !compresses_all => NvccCompression::None,
        "" | "default" => NvccCompression::ToolkitDefault,
        "speed" => NvccCompression::With(Codec::Lz4),
        "balance" => NvccCompression::With(Codec::Zstd),
        other => return Err(refusal(&format!("--compress-mode={other}"))),
    })
}

/// Spells an option as `--NAME=VALUE`, or as `--NAME` if the value is empty.
fn long_option(name: &str, value: &OsStr) -> OsString {
    let mut arg = OsString::from(format!("--{name}"));
    if !value.is_empty() {
        arg.push("=");
        arg.push(value);
    }
    arg
}

/// Fails if the command line names an option file (`--options-file`) that could not be read.
pub(super) fn refuse_unread_file(line: &NvccLine) -> Result<()> {
    let Some(arg) = line.unread_file() else { return Ok(()) };
    Err(Error::usage(format!("cannot read {}", arg.display()))
        .help("name a file that exists, and that does not name itself"))
}

/// The error for an option of nvcc's that fatlink cannot honour.
pub(super) fn refusal(option: &str) -> Error {
    Error::unsupported(format!("fatlink cannot make a device link with nvcc's {option}"))
        .help("take the option off the link, or leave this device link to nvcc")
}
