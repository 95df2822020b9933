//! The commands `pack`, `extract`, `prune` and `split`, and the parsers for the options that they share.
//!
//! Each command turns its arguments into options for `tools::package`, and prints the report. An *image* is the device
//! code for one target. A *container* holds images: it is LLVM's offload binary, HIP's bundle or CUDA's fatbin.

mod pack;
mod prune;
mod split;

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::output;
use crate::{
    base::{ImageFormat, OffloadKind, Result, text},
    tools::package::{self, Codec, Destination, ExtractOptions, Storage},
};

#[derive(clap::Subcommand)]
pub(super) enum PackageCommand {
    /// Put device images into a container, or into a host object that carries them to a link
    Pack(pack::PackArguments),
    /// Take the device images out of containers, objects, archives, libraries and programs
    Extract(ExtractArguments),
    /// Keep only the code for chosen GPUs in a library, program, wheel, conda package, container image, folder, object or fat binary
    Prune(prune::PruneArguments),
    /// Make a wheel into one for each family of GPUs
    Split(split::SplitArguments),
}

impl PackageCommand {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Pack(arguments) => arguments.run(),
            Self::Extract(arguments) => arguments.run(),
            Self::Prune(arguments) => arguments.run(),
            Self::Split(arguments) => arguments.run(),
        }
    }
}

/// Returns a parser that accepts one of `values` by its name, in any case.
pub(super) fn one_of<T: Copy + Send + Sync + 'static>(
    values: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.iter().map(|&value| name(value))).try_map(move |text| {
        values.iter().copied().find(|&value| name(value).eq_ignore_ascii_case(&text)).ok_or("unknown name")
    })
}

fn offload_kind_parser() -> impl TypedValueParser<Value = OffloadKind> {
    one_of(&[OffloadKind::OpenMp, OffloadKind::Cuda, OffloadKind::Hip, OffloadKind::Sycl], OffloadKind::name)
}

fn image_format_parser() -> impl TypedValueParser<Value = ImageFormat> {
    use ImageFormat::{Bitcode, Cubin, Elf, Hsaco, LtoIr, Ptx, Spirv, TileIr, Unknown};
    one_of(&[Cubin, Ptx, LtoIr, TileIr, Hsaco, Bitcode, Spirv, Elf, Unknown], ImageFormat::name)
}

#[derive(clap::Args)]
struct CompressArguments {
    /// Compress bundles (zstd or zlib) and fatbins (lz4 or zstd); the first is the default
    #[arg(long, value_name = "CODEC", require_equals = true, ignore_case = true)]
    #[arg(value_parser = one_of(&[Codec::Zstd, Codec::Zlib, Codec::Lz4], Codec::name))]
    compress: Option<Option<Codec>>,
    /// Compress at this level, by default with zstd
    #[arg(long, allow_negative_numbers = true)]
    level: Option<i32>,
}

impl CompressArguments {
    /// Returns the compression that was asked for, or `None` if neither option was given.
    fn storage(&self) -> Option<Storage> {
        let storage = Storage::Compressed { codec: self.compress.flatten(), level: self.level };
        (self.compress.is_some() || self.level.is_some()).then_some(storage)
    }
}

#[derive(clap::Args)]
pub(super) struct ExtractArguments {
    /// Anything that `inspect` reads
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Only images for these targets: IDs, products, families, triples or globs
    #[arg(long, visible_aliases = ["gpu", "target"], value_name = "TARGET")]
    arch: Vec<String>,
    /// Only images of these programming models
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = offload_kind_parser())]
    kind: Vec<OffloadKind>,
    /// Only images in these formats
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = image_format_parser())]
    format: Vec<ImageFormat>,
    /// Only images in these sections of the host file
    #[arg(long, value_delimiter = ',')]
    section: Vec<String>,
    /// Write a file for each image into this folder [default: .]
    #[arg(short, long, group = "destination", value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Write the one matching image to this file; `-` is standard output
    #[arg(short, long, group = "destination", value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the images to this static library
    #[arg(long, group = "destination", value_name = "FILE")]
    archive: Option<PathBuf>,
}

impl ExtractArguments {
    fn run(self) -> Result<()> {
        let options =
            ExtractOptions { targets: self.arch, kinds: self.kind, formats: self.format, sections: self.section };
        let destination = match (self.output, self.archive) {
            (Some(file), _) if file == Path::new("-") => Destination::StandardOutput,
            (Some(file), _) => Destination::File(file),
            (_, Some(archive)) => Destination::Archive(archive),
            _ => Destination::Folder(self.dir.unwrap_or_default()),
        };
        let written = package::extract(&self.files, &destination, &options)?;
        written.warnings.iter().for_each(output::warning);
        if !matches!(destination, Destination::Folder(_)) {
            return Ok(());
        }
        let lines = written.images.iter().map(|image| format!("{}\n", text::printable(&image.path.to_string_lossy())));
        output::print(lines.collect::<String>())
    }
}
