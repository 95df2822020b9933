//! Finds a CUDA toolkit, in the layout of NVIDIA's installer, of conda or of the Python wheels.
//!
//! A link calls [`Cuda::find`] and asks the result for nvlink, ptxas and the folders of CUDA's libraries. [`Hints`]
//! holds the user's choice of toolkit, and the `-L` folders of the host linker's command line.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
};

use super::{Hints, program_in};
use crate::base::{Error, ErrorKind, Result};

/// One CUDA toolkit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cuda {
    /// The folder above `bin`.
    pub(crate) root: PathBuf,
}

impl Cuda {
    /// Finds the user's toolkit, or else the first that has nvlink. The toolkit whose runtime is on the linker's line
    /// comes first, then those that the environment names, those on `PATH`, and those in the usual places.
    pub(crate) fn find(hints: &Hints) -> Result<Self> {
        if let Some(root) = &hints.cuda_path {
            let root = path::absolute(root).map_err(|cause| Error::io("find", root, &cause))?;
            return Self::at(&root).ok_or_else(|| missing("nvlink", &format!("in {}", root.join("bin").display())));
        }
        // The runtime lies up to three folders below the root, as in conda's `targets/x86_64-linux/lib`.
        let by_library = hints.library_dirs.iter().filter(|dir| dir.join("libcudart_static.a").is_file());
        let by_library = by_library.filter_map(|dir| fs::canonicalize(dir).ok());
        let by_library = by_library.flat_map(|dir| dir.ancestors().take(4).map(Path::to_owned).collect::<Vec<_>>());
        let by_variable =
            ["CUDA_PATH", "CUDA_HOME", "CUDA_ROOT"].into_iter().filter_map(env::var_os).map(PathBuf::from);
        let on_path = which::which_all("nvlink").into_iter().flatten();
        let on_path =
            on_path.filter_map(|program| Some(fs::canonicalize(program).ok()?.parent()?.parent()?.to_owned()));
        let usual = ["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda"].map(PathBuf::from);
        let mut roots = by_library.chain(by_variable).chain(on_path).chain(usual);
        roots.find_map(|root| Self::at(&root)).ok_or_else(|| missing("nvlink", "on PATH or in the usual places"))
    }

    /// The toolkit in `root`, if that folder has `bin/nvlink`.
    fn at(root: &Path) -> Option<Self> {
        program_in(&root.join("bin"), "nvlink").and(Some(Self { root: path::absolute(root).ok()? }))
    }

    pub(crate) fn tool(&self, name: &str) -> Result<PathBuf> {
        let bin = self.root.join("bin");
        program_in(&bin, name).ok_or_else(|| missing(name, &format!("in {}", bin.display())))
    }

    /// The folders of the runtime libraries for the host `triple`.
    pub(crate) fn library_dirs(&self, triple: &str) -> Vec<PathBuf> {
        let cpu = triple.split('-').next().unwrap_or_default();
        let targets =
            if cpu == "aarch64" { "targets/sbsa-linux/lib".to_owned() } else { format!("targets/{cpu}-linux/lib") };
        [targets.as_str(), "lib64", "lib/x64", "lib", &format!("lib/{cpu}-linux-gnu")]
            .map(|dir| self.root.join(dir))
            .into()
    }
}

fn missing(tool: &str, place: &str) -> Error {
    Error::new(
        ErrorKind::MissingTool,
        format!("{tool} was not found {place}, and it is needed to link code for NVIDIA GPUs"),
    )
    .help("install a CUDA toolkit (conda-forge: cuda-nvcc-tools), and name it with --cuda-path or FATLINK_CUDA_PATH")
}
