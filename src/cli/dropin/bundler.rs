//! The command line of fatlink's stand-in for `clang-offload-bundler`, which bundles, unbundles or lists.
//!
//! clang runs it in the real tool's place. A *bundle* is HIP's container, and has one *entry* for each target: an ID
//! and that target's code. This file checks the options, and `tools::dropin` does the work.

use std::{ffi::OsString, path::PathBuf};

use super::{
    files,
    options::{ParsedOptions, ToolSyntax},
};
use crate::{
    base::{Arena, Diagnostic, Error, Result, text},
    cli::{clang, output},
    format::{container::bundle::Variables, host::archive::File},
    tools::dropin::{
        bundle::{self, CompressionRequest, FileType},
        id::{self, BundleId},
        unbundle::{self, UnbundleRequest},
    },
};

pub(super) const NAME: &str = "clang-offload-bundler";

/// The bundler's options. Each row has the name, the value's name (empty for a flag) and the help text.
const TOOL: ToolSyntax = ToolSyntax {
    name: NAME,
    usage: "--type=TYPE [OPTIONS]",
    options: &[
        ("type", "TYPE", "i, ii, cui, hipi, d, ll or s (text); bc, gch or ast (binary); o (object); a (archive)"),
        ("targets", "ID,...", "KIND-ARCH-VENDOR-OS-ENVIRONMENT[-TARGET ID] for each entry"),
        ("input", "FILE", "An input; one for each target when bundling"),
        ("output", "FILE", "An output; one for each target when unbundling"),
        ("inputs", "FILE,...", "The deprecated form of --input"),
        ("outputs", "FILE,...", "The deprecated form of --output"),
        ("unbundle", "", "Take the entries out of the input"),
        ("list", "", "Print the IDs in the input"),
        ("allow-missing-bundles", "", "Write an empty file for a target that the input lacks"),
        ("check-input-archive", "", "Refuse an archive whose members hold conflicting target IDs"),
        ("hip-openmp-compatible", "", "Let HIP entries serve OpenMP targets, and the reverse"),
        ("bundle-align", "BYTES", "Alignment of the entries of a binary bundle"),
        ("compress", "", "Compress the bundle with zstd"),
        ("compression-level", "LEVEL", "zstd's level; 3 by default"),
        ("verbose", "", "Print the sizes before and after compression"),
        ("###", "", "Print the external commands; there are none"),
    ],
};

pub(super) fn run(_: &str, args: &[OsString]) -> Result<()> {
    let Some(options) = TOOL.parse(args)? else { return Ok(()) };
    if let Some(arg) = options.positional.first() {
        return Err(Error::usage(format!("unexpected argument `{}`", arg.display())).help("name files with --input"));
    }
    let targets: Vec<String> = options.list("targets").iter().map(|id| id.to_string_lossy().into_owned()).collect();
    let file_type = FileType::parse(options.last("type"))?;
    let targets: Vec<BundleId<'_>> = targets.iter().map(|id| BundleId::checked(id)).collect::<Result<_>>()?;
    let inputs = option_paths(&options, "input", "inputs")?;
    let outputs = option_paths(&options, "output", "outputs")?;
    let arena = Arena::default();
    let unbundling = options.is_set("unbundle")?;
    if options.is_set("list")? {
        require(!unbundling, "--unbundle and --list cannot be used together")?;
        require(inputs.len() == 1, "--list takes one input file")?;
        require(outputs.is_empty() && targets.is_empty(), "--list takes no --output and no --targets")?;
        return print_ids(&files::read(&inputs[0], &arena)?, file_type, &arena);
    }
    require(!outputs.is_empty(), "no output file specified")?;
    require(!targets.is_empty(), "--targets is required")?;
    id::check_together(&targets, unbundling)?;
    if unbundling {
        run_unbundle(&options, &targets, file_type, &inputs, &outputs, &arena)
    } else {
        run_bundle(&options, &targets, file_type, &inputs, &outputs, &arena)
    }
}

/// Fails with a usage error unless the condition `holds`.
fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::usage(message)) }
}

/// Writes the entry for each target from the one input.
fn run_unbundle(
    options: &ParsedOptions,
    targets: &[BundleId<'_>],
    file_type: FileType,
    inputs: &[PathBuf],
    outputs: &[PathBuf],
    arena: &Arena,
) -> Result<()> {
    require(inputs.len() == 1, "only one input file supported in unbundling mode")?;
    require(outputs.len() == targets.len(), "number of output files and targets should match")?;
    let request = UnbundleRequest {
        targets,
        allow_missing: options.is_set("allow-missing-bundles")?,
        hip_is_openmp: options.is_set("hip-openmp-compatible")?,
    };
    let input = files::read(&inputs[0], arena)?;
    let contents = match file_type {
        FileType::Archive => request.archive(&input, options.is_set("check-input-archive")?, outputs, arena)?,
        _ => request.file(&input, file_type, arena)?,
    };
    files::write(&outputs.iter().zip(contents).collect::<Vec<_>>())
}

/// Writes one bundle from an input for each target.
fn run_bundle(
    options: &ParsedOptions,
    targets: &[BundleId<'_>],
    file_type: FileType,
    inputs: &[PathBuf],
    outputs: &[PathBuf],
    arena: &Arena,
) -> Result<()> {
    require(file_type != FileType::Archive, "archive files are only supported for unbundling")?;
    require(!options.is_set("check-input-archive")?, "--check-input-archive cannot be used while bundling")?;
    require(outputs.len() == 1, "only one output file supported in bundling mode")?;
    require(inputs.len() == targets.len(), "number of input files and targets should match")?;
    let inputs: Vec<File<'_>> = inputs.iter().map(|path| files::read(path, arena)).collect::<Result<_>>()?;
    let variables = Variables::read();
    variables.warnings.iter().for_each(output::warning);
    let alignment = options.number("bundle-align")?.unwrap_or(1);
    let compression = requested_compression(options, &variables)?;
    let (content, statistics) = bundle::write(targets, &inputs, file_type, alignment, compression)?;
    if let Some(statistics) = statistics
        && options.flag("verbose")?.unwrap_or(variables.verbose)
    {
        output::log(statistics);
    }
    files::write(&[(&outputs[0], content)])
}

/// Returns the paths that an option names. Its deprecated form, `old_name`, takes a list with commas.
fn option_paths(options: &ParsedOptions, name: &str, old_name: &str) -> Result<Vec<PathBuf>> {
    let old = options.list(old_name);
    if old.is_empty() {
        return Ok(options.all(name).map(PathBuf::from).collect());
    }
    if options.last(name).is_some() {
        return Err(Error::usage(format!("--{old_name} and --{name} cannot be used together")));
    }
    output::warning(&Diagnostic::new(format!("-{old_name} is deprecated, use -{name} instead")));
    Ok(old.into_iter().map(PathBuf::from).collect())
}

/// Prints the ID of each entry in the input, one on a line.
fn print_ids<'a>(input: &File<'a>, file_type: FileType, arena: &'a Arena) -> Result<()> {
    let ids = unbundle::list(input, file_type, arena)?;
    if ids.is_empty() {
        let warning = Diagnostic::new("not a bundle of this type").within(&input.0);
        output::warning(&warning.help("`fatlink inspect` also looks into programs, libraries and other containers"));
    }
    output::print(ids.iter().map(|id| format!("{}\n", text::printable(id))).collect::<String>())
}

/// Returns the compression that the options or the environment's variables ask for, if any.
fn requested_compression(options: &ParsedOptions, variables: &Variables) -> Result<Option<CompressionRequest>> {
    if options.flag("compress")?.or(variables.compress) != Some(true) {
        return Ok(None);
    }
    // The bundle of a link is the one that the runtime loads, so it gets version 2, which older runtimes read too. In a
    // compilation the version is left open, so that the bytes are the same as from LLVM's bundler.
    let version = variables.version.or_else(|| clang::links_relocatable_hip().then_some(2));
    Ok(Some(CompressionRequest { level: options.number("compression-level")?.or(variables.level), version }))
}
