//! `fatlink doctor`: what was found, what is missing, and how to get it.

use std::{env, fmt::Write, path::PathBuf};

use super::output;
use crate::{
    backend::toolchain::{Cuda, Hints, Llvm, host_linker, rocm_roots, shared_library},
    base::{Error, ErrorKind, Result, text},
    hostlink::line::Flavor,
    link::settings,
};

/// Show the tools and runtimes that links will use, and how to install what is missing
#[derive(clap::Args)]
pub(super) struct Args {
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

#[derive(Default)]
struct Report(String);

impl Report {
    fn heading(&mut self, title: &str) {
        let _ = writeln!(self.0, "{}", text::printable(title));
    }

    fn row(&mut self, purpose: &str, found: Option<PathBuf>, cure: &str) {
        let (verdict, rest) = found.map_or(("missing", cure.to_owned()), |path| ("ok", path.display().to_string()));
        let _ = writeln!(self.0, "  {verdict:<8}{purpose:<34}{}", text::printable(&rest));
    }
}

/// Few machines need every vendor's tools, so only the lack of a host linker or of any device linker is a failure.
pub(super) fn run(args: Args) -> Result<()> {
    let inherited = settings::from_environment()?;
    let hints = Hints {
        llvm_dir: args.llvm_dir.or(inherited.llvm_dir),
        cuda_path: args.cuda_path.or(inherited.cuda_path),
        linker: args.linker.or(inherited.linker),
        ..Hints::default()
    };
    let triple = format!("{}-unknown-linux-gnu", env::consts::ARCH);
    let library =
        |folders: Vec<PathBuf>, name: &str| folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    let mut report = Report::default();

    report.heading("Host");
    let flavor = if cfg!(windows) {
        Flavor::Msvc
    } else if cfg!(target_os = "macos") {
        Flavor::Darwin
    } else {
        Flavor::Gnu
    };
    let linker = host_linker::find(flavor, &[], &hints);
    report.row("linker", linker.clone().ok(), "apt install binutils, or set FATLINK_LINKER");

    let mut installations: Vec<Llvm> = match &hints.llvm_dir {
        Some(dir) => Llvm::chosen(dir).into_iter().collect(),
        None => Llvm::all(&hints).collect(),
    };
    installations.sort_by_key(|llvm| (std::cmp::Reverse(llvm.major), llvm.prefix.clone()));
    installations.dedup();
    if installations.is_empty() {
        report.heading("LLVM");
        report.row("clang", None, "apt install clang-22 clang-tools-22 lld-22, or set FATLINK_LLVM_DIR");
    }
    for llvm in &installations {
        report.heading(&format!("LLVM {} in {}", llvm.major, llvm.prefix.display()));
        let install = |name: &str| format!("apt install {}", llvm.package_of(name));
        for (purpose, name) in [
            ("clang", "clang"),
            ("ld.lld (AMD, CPU device)", "ld.lld"),
            ("clang-nvlink-wrapper (NVIDIA LTO)", "clang-nvlink-wrapper"),
        ] {
            report.row(purpose, llvm.find(name), &install(name));
        }
        for name in ["omptarget", "omp"] {
            report.row(
                &format!("lib{name} (OpenMP)"),
                library(llvm.library_dirs(&triple), &format!("lib{name}.so")),
                &install(name),
            );
        }
        let gpu_dirs = ["amdgcn-amd-amdhsa", "nvptx64-nvidia-cuda"].iter().flat_map(|gpu| llvm.library_dirs(gpu));
        let runtime = library(gpu_dirs.collect(), "libompdevice.a")
            .or_else(|| library(llvm.library_dirs(&triple), "libomptarget.devicertl.a"));
        let cure = match llvm.major {
            19 => "apt install libomp-19-dev".to_owned(),
            major => format!(
                "use an LLVM that was built with it, such as ROCm's; Debian has one in libomp-19-dev, which displaces version {major}'s"
            ),
        };
        report.row("OpenMP runtime for GPUs", runtime, &cure);
    }

    let cuda = Cuda::find(&hints).ok();
    report.heading(&cuda.as_ref().map_or("CUDA".to_owned(), |cuda| format!("CUDA in {}", cuda.root.display())));
    for name in ["nvlink", "ptxas"] {
        let found = cuda.as_ref().and_then(|cuda| cuda.tool(name).ok());
        report.row(name, found, "install a CUDA toolkit (conda-forge: cuda-nvcc-tools), or set FATLINK_CUDA_PATH");
    }
    let cudart =
        cuda.iter().flat_map(|cuda| cuda.library_dirs(&triple)).find_map(|folder| shared_library(&folder, "cudart"));
    report.row("libcudart", cudart, "install a CUDA toolkit (conda-forge: cuda-cudart-dev)");

    report.heading("ROCm");
    let folders =
        rocm_roots().map(|root| root.join("lib")).chain([format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into()]);
    report.row(
        "libamdhip64 (HIP)",
        library(folders.collect(), "libamdhip64.so"),
        "apt install libamdhip64-dev, or set ROCM_PATH",
    );

    output::print(report.0)?;
    linker?;
    if installations.is_empty() && cuda.is_none() {
        return Err(Error::new(
            ErrorKind::MissingTool,
            "no device code can be linked: neither clang nor nvlink was found",
        ));
    }
    Ok(())
}
