//! The command `fatlink doctor`, which shows the tools that were found, and how to get any that are missing.
//!
//! In the survey that it prints, a component's `cure` is the advice on how to get it. An `obstacle` is the reason why
//! nothing can be linked at all, and makes the command fail.

use std::{fmt::Write, path::PathBuf};

use super::output;
use crate::{
    base::{Result, text},
    link::Options,
    tools::doctor::{self, Component},
};

/// Show the tools and runtimes that links will use, and how to install what is missing
#[derive(clap::Args)]
pub(super) struct DoctorArguments {
    /// Look at this LLVM installation only
    #[arg(long, value_name = "DIR")]
    llvm_dir: Option<PathBuf>,
    /// Look at this CUDA toolkit
    #[arg(long, value_name = "DIR")]
    cuda_path: Option<PathBuf>,
    /// Look for this host linker
    #[arg(long, value_name = "PROGRAM")]
    linker: Option<PathBuf>,
}

pub(super) fn run(args: DoctorArguments) -> Result<()> {
    let mut options = Options::from_environment()?;
    options.llvm_dir = args.llvm_dir.or(options.llvm_dir);
    options.cuda_path = args.cuda_path.or(options.cuda_path);
    options.linker = args.linker.or(options.linker);
    let survey = doctor::survey(&options);
    let mut lines = String::new();
    for toolchain in &survey.toolchains {
        let _ = writeln!(lines, "{}", text::printable(&toolchain.title));
        for Component { purpose, path, cure } in &toolchain.components {
            let (verdict, path_or_cure) = match path {
                Some(path) => ("ok", path.display().to_string()),
                None => ("missing", cure.clone()),
            };
            let _ = writeln!(lines, "  {verdict:<8}{purpose:<34}{}", text::printable(&path_or_cure));
        }
    }
    output::print(lines)?;
    survey.obstacle.map_or(Ok(()), Err)
}
