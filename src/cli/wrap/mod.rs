//! The command `fatlink wrap`, which puts finished device images into a host object that registers them.
//!
//! To *register* an image is to hand it to the CUDA, HIP or OpenMP runtime when the program starts. This file turns the
//! arguments into options for `tools::wrap`, which writes the object.

use std::path::PathBuf;

use super::{output, package::one_of};
use crate::{
    base::{OffloadKind, Result},
    tools::wrap,
};

#[derive(clap::Subcommand)]
pub(super) enum WrapCommand {
    /// Wrap finished device images in an object that registers them, for any linker
    Wrap(WrapArguments),
}

#[derive(clap::Args)]
pub(super) struct WrapArguments {
    /// The runtime to register with
    #[arg(long, ignore_case = true, value_parser = one_of(&OffloadKind::LINKED, OffloadKind::name))]
    kind: OffloadKind,
    /// The triple of the program [default: this machine's]
    #[arg(long, value_name = "TRIPLE")]
    host: Option<String>,
    /// PTX, cubins, code objects, fatbins, bundles, offload binaries or opaque bytes
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    /// The object to write
    #[arg(short, long, value_name = "OBJECT")]
    output: PathBuf,
    /// The GPU of the images that do not name their own
    #[arg(long, value_name = "GPU")]
    arch: Option<String>,
    /// A host object whose entries the linker must keep; by default the images' symbols tell
    #[arg(long, value_name = "OBJECT")]
    entries_from: Vec<PathBuf>,
    /// Compress the fatbin or bundle
    #[arg(long)]
    compress: bool,
    /// The C compiler for a host CPU with no stored code [default: clang]
    #[arg(long, value_name = "PROGRAM")]
    cc: Option<PathBuf>,
}

impl WrapCommand {
    pub(super) fn run(self) -> Result<()> {
        let Self::Wrap(args) = self;
        let mut options = wrap::Options::new(args.kind, args.host.unwrap_or_else(wrap::this_machine));
        options.images = args.images;
        options.arch = args.arch;
        options.entries_from = args.entries_from;
        options.compress = args.compress;
        options.compiler = args.cc;
        wrap::write(&options, &args.output)?.warnings.iter().for_each(output::warning);
        Ok(())
    }
}
