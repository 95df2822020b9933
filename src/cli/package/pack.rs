//! The command `fatlink pack`, which puts device images into a container or a host object.
//!
//! A *container* is LLVM's offload binary, HIP's bundle or CUDA's fatbin. Each file becomes an `Input` with the
//! settings that all inputs share, which its own `--image` may override. `tools::package::pack` does the work.

use std::{ffi::OsString, path::PathBuf};

use bstr::ByteSlice;

use super::{CompressArguments, offload_kind_parser, one_of};
use crate::{
    base::{Error, OffloadKind, Result, sys::files::os_string},
    tools::package::{self, Container, Input, PackOptions},
};

#[derive(clap::Args)]
pub(in crate::cli) struct PackArguments {
    /// Images, or containers whose images are taken over
    #[arg(value_name = "FILE", required_unless_present = "image")]
    files: Vec<PathBuf>,
    /// An image with settings of its own: file=FILE[,arch=GPU][,triple=TRIPLE][,kind=KIND][,KEY=VALUE]...
    #[arg(long, value_name = "SETTINGS")]
    image: Vec<OsString>,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// [default: by the output's extension (.fatbin, .hipfb), or else the one that the images' runtime loads]
    #[arg(long, visible_alias = "format", ignore_case = true)]
    #[arg(value_parser = one_of(&Container::ALL, Container::name))]
    container: Option<Container>,
    /// Write an object for this host, which carries the images to a later link
    #[arg(long, value_name = "TRIPLE")]
    host: Option<String>,
    /// The GPU that the images are for [default: what each says itself]
    #[arg(long, visible_alias = "gpu", value_name = "GPU")]
    arch: Option<String>,
    /// The device's triple [default: what each image says itself]
    #[arg(long)]
    triple: Option<String>,
    /// The programming model [default: cuda for NVIDIA, hip for AMD, and otherwise openmp]
    #[arg(long, ignore_case = true, value_parser = offload_kind_parser())]
    kind: Option<OffloadKind>,
    /// Store a key and value with each image, in an offload binary
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    compress: CompressArguments,
    /// Write what this release of LLVM reads [default: the latest, but with compressed bundles that ROCm 6.3 reads]
    #[arg(long, value_name = "MAJOR")]
    llvm: Option<u32>,
    /// The version of an offload binary (1 or 2) or of a compressed bundle (1, 2 or 3)
    #[arg(long, value_name = "VERSION")]
    container_version: Option<u16>,
}

impl PackArguments {
    pub(super) fn run(self) -> Result<()> {
        let mut common = Input { arch: self.arch, triple: self.triple, kind: self.kind, ..Input::default() };
        self.set.iter().try_for_each(|setting| apply_setting(&mut common, setting.as_bytes()))?;
        let mut inputs: Vec<Input> = self.files.into_iter().map(|path| Input { path, ..common.clone() }).collect();
        for settings in &self.image {
            let mut input = common.clone();
            settings.as_encoded_bytes().split_str(",").try_for_each(|setting| apply_setting(&mut input, setting))?;
            if input.path.as_os_str().is_empty() {
                return Err(Error::usage(format!("--image {} names no file", settings.display())));
            }
            inputs.push(input);
        }
        let options = PackOptions {
            container: self.container,
            storage: self.compress.storage().unwrap_or_default(),
            version: self.container_version,
            llvm_major: self.llvm,
            host: self.host,
        };
        package::pack(&inputs, &self.output, &options).map(drop)
    }
}

/// Applies one `KEY=VALUE` to an input. A later setting of a key replaces an earlier one.
fn apply_setting(input: &mut Input, setting: &[u8]) -> Result<()> {
    let Some((key, raw)) = setting.split_once_str("=") else {
        return Err(Error::usage(format!("`{}` is not of the form KEY=VALUE", setting.as_bstr()))
            .help("give a file with a comma in its name as a plain argument"));
    };
    let value = raw.to_str_lossy().into_owned();
    match &*key.trim_ascii().to_str_lossy() {
        "file" => input.path = os_string(raw).into(),
        "arch" => input.arch = Some(value),
        "triple" => input.triple = Some(value),
        "kind" => {
            let unknown = || Error::usage(format!("unknown kind `{value}`")).help("write openmp, cuda, hip or sycl");
            input.kind = Some(OffloadKind::from_name(&value.trim().to_lowercase()).ok_or_else(unknown)?);
        }
        key => {
            input.properties.retain(|(earlier, _)| earlier != key);
            input.properties.push((key.to_owned(), value));
        }
    }
    Ok(())
}
