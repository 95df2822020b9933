//! Finds libnvvm, the compiler that nvlink loads for nvcc's `-dlto`.
//!
//! The NVIDIA back end calls [`Nvvm::find`], lists [`Nvvm::files`] in the cache key of the link's job, and adds what
//! [`Nvvm::prepare`] gives to that job. A job runs its *steps*, one tool each, in a folder of its own.

use std::{env, path::PathBuf};

use crate::{
    backend::{command::absolute_program, toolchain::Cuda},
    base::{Error, ErrorKind, Result},
    jobs::job::{Arg, Step},
};

/// The library's path on Linux, inside the folder that `-nvvmpath` names.
const LINUX_LIBRARY_PATH: &str = "lib64/libnvvm.so";
/// The places where nvlink looks for the library, inside the folder that `-nvvmpath` names.
const LIBRARY_PATHS: [&str; 3] = [LINUX_LIBRARY_PATH, "bin/nvvm64_40_0.dll", "bin/x64/nvvm64_40_0.dll"];

/// The libnvvm of one CUDA toolkit.
#[derive(Clone)]
pub(super) struct Nvvm {
    /// The toolkit's `nvvm` folder.
    folder: PathBuf,
    library: PathBuf,
}

impl Nvvm {
    pub(super) fn find(cuda: &Cuda) -> Result<Self> {
        let folder = cuda.root.join("nvvm");
        let elsewhere = cuda.library_dirs(env::consts::ARCH).into_iter().map(|dir| dir.join("libnvvm.so.4"));
        let library =
            LIBRARY_PATHS.iter().map(|relative| folder.join(relative)).chain(elsewhere).find(|path| path.is_file());
        let missing = || {
            let message =
                format!("libnvvm was not found in {}, and it is needed to link nvcc's LTO-IR", cuda.root.display());
            Error::new(ErrorKind::MissingTool, message)
                .help("install it (conda-forge: cuda-nvvm-impl; PyPI: nvidia-nvvm), or compile without -dlto")
        };
        Ok(Self { library: library.ok_or_else(missing)?, folder })
    }

    /// The files that a link with libnvvm may read. libdevice is a precaution: nvcc links it when it compiles, and
    /// nvlink 12.9 and 13.2 do not open it, but another version could.
    pub(super) fn files(&self) -> [PathBuf; 2] {
        [self.library.clone(), self.folder.join("libdevice/libdevice.10.bc")]
    }

    /// The option that tells nvlink where the library is, and the steps that must run before nvlink.
    pub(super) fn prepare(&self) -> Result<(Arg, Vec<Step>)> {
        if self.library.starts_with(&self.folder) {
            return Ok((Arg::path("-nvvmpath=", &self.folder), Vec::new()));
        }
        // NVIDIA's wheels keep the library where nvlink cannot be told to look, so the job's folder gets a link to it.
        let utility = |name: &str, args| -> Result<Step> {
            Ok(Step { is_system_utility: true, ..Step::new(absolute_program(name.as_ref())?, args) })
        };
        let steps = vec![
            utility("mkdir", vec![Arg::literal("lib64")])?,
            utility("ln", vec![Arg::literal("-s"), Arg::path("", &self.library), Arg::literal(LINUX_LIBRARY_PATH)])?,
        ];
        Ok((Arg::literal("-nvvmpath=."), steps))
    }
}
