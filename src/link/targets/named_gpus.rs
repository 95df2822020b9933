//! Finds the GPUs that the build names for its link, as with `clang --offload-arch=sm_80` or `nvcc -arch=sm_80`.
//!
//! `device_pipeline.rs` asks for these GPUs, which then replace the targets that fatlink would derive from the objects.
//! The *linker wrapper* is `clang-linker-wrapper`, which fatlink replaces. When clang runs that wrapper only to compile
//! a source (`is_compilation`), no GPU counts as named.

use std::ffi::OsString;

use crate::{
    base::Target,
    link::{Options, nvcc::NvccLine},
};

/// The GPUs from the first of these sources that names any: fatlink's own `--offload-arch`, the command line of the
/// clang that started the link, the options that clang gives its linker wrapper, and the command line of nvcc.
///
/// A list with a word such as `native` or `all` names no GPU, since the objects were compiled for whatever that word
/// stands for.
pub(in crate::link) fn named_gpus(options: &Options) -> Vec<Target> {
    if options.is_compilation() {
        return Vec::new();
    } else if !options.choice.named_gpus.is_empty() {
        return options.choice.named_gpus.clone();
    }
    let mut names = of_clang(options.clang_args());
    if names.is_empty() {
        names.extend(options.wrapper.iter().flat_map(|wrapper| wrapper.gpus.clone()));
    }
    if names.is_empty() {
        names = NvccLine::of_driver().gpus();
    }
    let gpus: Option<Vec<Target>> = names.iter().map(|name| Target::from_arch(name)).collect();
    gpus.unwrap_or_default()
}

/// The GPUs that clang's arguments name. As in clang, the options add and remove GPUs from left to right.
fn of_clang(args: &[OsString]) -> Vec<String> {
    const ADDING: [&str; 3] = ["--offload-arch=", "--cuda-gpu-arch=", "--amdgpu-target="];
    const REMOVING: [&str; 2] = ["--no-offload-arch=", "--no-cuda-gpu-arch="];
    let mut names: Vec<String> = Vec::new();
    let mut previous = "";
    for arg in args.iter().map(|arg| arg.to_str().unwrap_or_default()) {
        let list_after =
            |options: &[&str]| options.iter().find_map(|option| arg.strip_prefix(option)).map(|list| list.split(','));
        if let Some(added) = list_after(&ADDING) {
            names.extend(added.map(str::to_owned));
        } else if let Some(removed) = list_after(&REMOVING) {
            names.retain(|name| !removed.clone().any(|other| other == name || other == "all"));
        } else if previous.starts_with("-Xopenmp-target")
            && let Some(gpu) = arg.strip_prefix("-march=")
            && Target::from_arch(gpu).is_some()
        {
            names.push(gpu.to_owned());
        }
        previous = arg;
    }
    // These lists can also name the CPU device or SPIR-V, which are no GPUs.
    names.retain(|name| name == "native" || Target::from_arch(name).is_some());
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> String {
        of_clang(&line.split(' ').map(OsString::from).collect::<Vec<_>>()).join(" ")
    }

    #[test]
    fn clang_adds_and_removes_gpus_from_left_to_right() {
        assert_eq!(read("--offload-arch=gfx90a,gfx942 --no-offload-arch=gfx90a --cuda-gpu-arch=sm_80"), "gfx942 sm_80");
        assert_eq!(read("-march=znver3 -Xopenmp-target=amdgcn-amd-amdhsa -march=gfx90a"), "gfx90a");
        assert_eq!(read("--offload-arch=gfx90a --no-offload-arch=all --offload-arch=amdgcnspirv"), "");
    }
}
