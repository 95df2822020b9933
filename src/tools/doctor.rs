//! The tools and runtimes that links will use, and how to get those that are missing.
//!
//! ```
//! let survey = fatlink::doctor::survey(&fatlink::link::Options::default());
//! for component in survey.toolchains.iter().flat_map(|toolchain| &toolchain.components) {
//!     if component.path.is_none() {
//!         println!("{} is missing: {}", component.purpose, component.cure);
//!     }
//! }
//! ```

use std::{env, path::PathBuf};

use crate::{
    backend::toolchain::{Cuda, Hints, Llvm, real_linker, rocm_roots, shared_library},
    base::{Error, ErrorKind},
    link::Options,
    linkers::line::Flavor,
};

/// What [`survey`] found on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolSurvey {
    /// The host's tools, each installation of LLVM, CUDA and ROCm.
    pub toolchains: Vec<SurveyedToolchain>,
    /// Why nothing can be linked at all. Few machines need every vendor's tools, so it is set only if there is no host
    /// linker, or no device linker of any kind.
    pub obstacle: Option<Error>,
}

/// Tools and libraries that are installed together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SurveyedToolchain {
    /// Its name, with its version and folder where those are known.
    pub title: String,
    /// What a link may need from it.
    pub components: Vec<Component>,
}

/// A tool or a library that was looked for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Component {
    /// Its name, and what it is needed for.
    pub purpose: String,
    /// Where it is, or `None` if it is missing.
    pub path: Option<PathBuf>,
    /// How to get it if it is missing.
    pub cure: String,
}

impl ToolSurvey {
    fn begin(&mut self, title: &str) {
        self.toolchains.push(SurveyedToolchain { title: title.to_owned(), components: Vec::new() });
    }

    /// Adds a component to the toolchain that was begun last.
    fn add(&mut self, purpose: &str, path: Option<PathBuf>, cure: &str) {
        if let Some(toolchain) = self.toolchains.last_mut() {
            toolchain.components.push(Component { purpose: purpose.to_owned(), path, cure: cure.to_owned() });
        }
    }
}

/// Looks for the tools and runtimes as a link does. Of the options, only `linker`, `llvm-dir` and `cuda-path` count.
pub fn survey(options: &Options) -> ToolSurvey {
    let hints = Hints {
        llvm_dir: options.llvm_dir.clone(),
        cuda_path: options.cuda_path.clone(),
        linker: options.linker.clone(),
        ..Hints::default()
    };
    let triple = format!("{}-unknown-linux-gnu", env::consts::ARCH);
    let library =
        |folders: Vec<PathBuf>, name: &str| folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    let mut survey = ToolSurvey { toolchains: Vec::new(), obstacle: None };

    survey.begin("Host");
    let flavor = if cfg!(windows) {
        Flavor::Msvc
    } else if cfg!(target_os = "macos") {
        Flavor::Darwin
    } else {
        Flavor::Gnu
    };
    let linker = real_linker::find(flavor, &[], &hints);
    survey.add("linker", linker.clone().ok(), "apt install binutils, or set FATLINK_LINKER");

    let mut installations: Vec<Llvm> = match &hints.llvm_dir {
        Some(dir) => Llvm::chosen(dir).into_iter().collect(),
        None => Llvm::all(&hints).collect(),
    };
    installations.sort_by_key(|llvm| (std::cmp::Reverse(llvm.major), llvm.prefix.clone()));
    installations.dedup();
    if installations.is_empty() {
        survey.begin("LLVM");
        survey.add("clang", None, "apt install clang-22 clang-tools-22 lld-22, or set FATLINK_LLVM_DIR");
    }
    for llvm in &installations {
        survey.begin(&format!("LLVM {} in {}", llvm.major, llvm.prefix.display()));
        let install = |name: &str| format!("apt install {}", llvm.package_of(name));
        for (purpose, name) in [
            ("clang", "clang"),
            ("ld.lld (AMD, CPU device)", "ld.lld"),
            ("clang-nvlink-wrapper (NVIDIA LTO)", "clang-nvlink-wrapper"),
        ] {
            survey.add(purpose, llvm.find(name), &install(name));
        }
        for name in ["omptarget", "omp"] {
            survey.add(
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
        survey.add("OpenMP runtime for GPUs", runtime, &cure);
    }

    let cuda = Cuda::find(&hints).ok();
    survey.begin(&cuda.as_ref().map_or("CUDA".to_owned(), |cuda| format!("CUDA in {}", cuda.root.display())));
    for name in ["nvlink", "ptxas"] {
        let found = cuda.as_ref().and_then(|cuda| cuda.tool(name).ok());
        survey.add(name, found, "install a CUDA toolkit (conda-forge: cuda-nvcc-tools), or set FATLINK_CUDA_PATH");
    }
    let cudart =
        cuda.iter().flat_map(|cuda| cuda.library_dirs(&triple)).find_map(|folder| shared_library(&folder, "cudart"));
    survey.add("libcudart", cudart, "install a CUDA toolkit (conda-forge: cuda-cudart-dev)");

    survey.begin("ROCm");
    let folders =
        rocm_roots().map(|root| root.join("lib")).chain([format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into()]);
    survey.add(
        "libamdhip64 (HIP)",
        library(folders.collect(), "libamdhip64.so"),
        "apt install libamdhip64-dev, or set ROCM_PATH",
    );

    if let Err(error) = linker {
        survey.obstacle = Some(error);
    } else if installations.is_empty() && cuda.is_none() {
        let message = "no device code can be linked: neither clang nor nvlink was found";
        survey.obstacle = Some(Error::new(ErrorKind::MissingTool, message));
    }
    survey
}
