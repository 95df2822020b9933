//! Finds the tools and runtimes that links will use on this machine, and says how to get any that are missing.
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

/// The tools and libraries that [`survey`] looked for on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolSurvey {
    /// The toolchains, in this order: the host's tools, each installation of LLVM, CUDA, and ROCm.
    pub toolchains: Vec<SurveyedToolchain>,
    /// The reason why nothing can be linked at all. Few machines need every vendor's tools, so this is set only if
    /// there is no host linker, or no device linker of any kind.
    pub obstacle: Option<Error>,
}

/// Tools and libraries that are installed together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SurveyedToolchain {
    /// The toolchain's name, with its version and folder where those are known.
    pub title: String,
    /// The tools and libraries that a link may need from the toolchain.
    pub components: Vec<Component>,
}

/// A tool or a library that was looked for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Component {
    /// The component's name, and what it is needed for.
    pub purpose: String,
    /// The component's path, or `None` if it is missing.
    pub path: Option<PathBuf>,
    /// Advice on how to get the component if it is missing.
    pub cure: String,
}

impl ToolSurvey {
    /// Starts a new toolchain, to which `add` then adds components.
    fn begin(&mut self, title: &str) {
        self.toolchains.push(SurveyedToolchain { title: title.to_owned(), components: Vec::new() });
    }

    /// Adds a component to the toolchain that was begun last.
    fn add(&mut self, purpose: &str, path: Option<PathBuf>, cure: &str) {
        if let Some(toolchain) = self.toolchains.last_mut() {
            toolchain.components.push(Component { purpose: purpose.to_owned(), path, cure: cure.to_owned() });
        }
    }

    fn add_llvm(&mut self, llvm: &Llvm, host_triple: &str) {
        self.begin(&format!("LLVM {} in {}", llvm.major, llvm.prefix.display()));
        let install_command = |name: &str| format!("apt install {}", llvm.package_of(name));
        for (purpose, name) in [
            ("clang", "clang"),
            ("ld.lld (AMD, CPU device)", "ld.lld"),
            ("clang-nvlink-wrapper (NVIDIA LTO)", "clang-nvlink-wrapper"),
        ] {
            self.add(purpose, llvm.find(name), &install_command(name));
        }
        for name in ["omptarget", "omp"] {
            let library = find_library(llvm.library_dirs(host_triple), &format!("lib{name}.so"));
            self.add(&format!("lib{name} (OpenMP)"), library, &install_command(name));
        }
        let gpu_dirs = ["amdgcn-amd-amdhsa", "nvptx64-nvidia-cuda"].iter().flat_map(|gpu| llvm.library_dirs(gpu));
        let device_runtime = find_library(gpu_dirs.collect(), "libompdevice.a")
            .or_else(|| find_library(llvm.library_dirs(host_triple), "libomptarget.devicertl.a"));
        let cure = match llvm.major {
            19 => "apt install libomp-19-dev".to_owned(),
            major => format!(
                "use an LLVM that was built with it, such as ROCm's; Debian has one in libomp-19-dev, which displaces version {major}'s"
            ),
        };
        self.add("OpenMP runtime for GPUs", device_runtime, &cure);
    }

    fn add_cuda(&mut self, cuda: Option<&Cuda>, host_triple: &str) {
        self.begin(&cuda.map_or("CUDA".to_owned(), |cuda| format!("CUDA in {}", cuda.root.display())));
        for name in ["nvlink", "ptxas"] {
            let tool = cuda.and_then(|cuda| cuda.tool(name).ok());
            self.add(name, tool, "install a CUDA toolkit (conda-forge: cuda-nvcc-tools), or set FATLINK_CUDA_PATH");
        }
        let mut folders = cuda.into_iter().flat_map(|cuda| cuda.library_dirs(host_triple));
        let cudart = folders.find_map(|folder| shared_library(&folder, "cudart"));
        self.add("libcudart", cudart, "install a CUDA toolkit (conda-forge: cuda-cudart-dev)");
    }

    fn add_rocm(&mut self) {
        self.begin("ROCm");
        let mut folders: Vec<PathBuf> = rocm_roots().map(|root| root.join("lib")).collect();
        folders.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());
        let runtime = find_library(folders, "libamdhip64.so");
        self.add("libamdhip64 (HIP)", runtime, "apt install libamdhip64-dev, or set ROCM_PATH");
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
    let host_triple = format!("{}-unknown-linux-gnu", env::consts::ARCH);
    let mut survey = ToolSurvey { toolchains: Vec::new(), obstacle: None };

    let linker = real_linker::find(native_linker_flavor(), &[], &hints);
    survey.begin("Host");
    survey.add("linker", linker.clone().ok(), "apt install binutils, or set FATLINK_LINKER");

    let installations = llvm_installations(&hints);
    if installations.is_empty() {
        survey.begin("LLVM");
        survey.add("clang", None, "apt install clang-22 clang-tools-22 lld-22, or set FATLINK_LLVM_DIR");
    }
    for llvm in &installations {
        survey.add_llvm(llvm, &host_triple);
    }

    let cuda = Cuda::find(&hints).ok();
    survey.add_cuda(cuda.as_ref(), &host_triple);
    survey.add_rocm();

    if let Err(error) = linker {
        survey.obstacle = Some(error);
    } else if installations.is_empty() && cuda.is_none() {
        let message = "no device code can be linked: neither clang nor nvlink was found";
        survey.obstacle = Some(Error::new(ErrorKind::MissingTool, message));
    }
    survey
}

/// Returns the kind of linker that is usual on this operating system.
fn native_linker_flavor() -> Flavor {
    if cfg!(windows) {
        Flavor::Msvc
    } else if cfg!(target_os = "macos") {
        Flavor::Darwin
    } else {
        Flavor::Gnu
    }
}

/// Returns the installation of LLVM that the user has chosen, or else all installations with the newest first.
fn llvm_installations(hints: &Hints) -> Vec<Llvm> {
    let mut installations: Vec<Llvm> = match &hints.llvm_dir {
        Some(dir) => Llvm::chosen(dir).into_iter().collect(),
        None => Llvm::all(hints).collect(),
    };
    installations.sort_by_key(|llvm| (std::cmp::Reverse(llvm.major), llvm.prefix.clone()));
    installations.dedup();
    installations
}

/// Returns the file with this name in the first folder that has one.
fn find_library(folders: Vec<PathBuf>, name: &str) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}
