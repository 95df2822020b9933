//! The GPUs that the build names for its link.

use std::ffi::OsString;

use crate::{
    base::Target,
    link::{Options, nvcc::NvccLine},
};

/// The GPUs of fatlink's own `--offload-arch`, or else those on the line of the compiler driver.
///
/// A list with a word such as `native` or `all` names none, since the objects were compiled for what that stands for.
pub(in crate::link) fn named_gpus(options: &Options) -> Vec<Target> {
    if options.is_compilation() {
        return Vec::new();
    } else if !options.choice.named_gpus.is_empty() {
        return options.choice.named_gpus.clone();
    }
    let mut names = of_clang(options.clang_words());
    if names.is_empty() {
        names.extend(options.wrapper.iter().flat_map(|wrapper| wrapper.gpus.clone()));
    }
    if names.is_empty() {
        names = NvccLine::of_driver().gpus();
    }
    let gpus: Option<Vec<Target>> = names.iter().map(|name| Target::from_arch(name)).collect();
    gpus.unwrap_or_default()
}

fn of_clang(words: &[OsString]) -> Vec<String> {
    const ADDING: [&str; 3] = ["--offload-arch=", "--cuda-gpu-arch=", "--amdgpu-target="];
    const REMOVING: [&str; 2] = ["--no-offload-arch=", "--no-cuda-gpu-arch="];
    let mut names: Vec<String> = Vec::new();
    let mut previous = "";
    for word in words.iter().map(|word| word.to_str().unwrap_or_default()) {
        let list =
            |options: &[&str]| options.iter().find_map(|option| word.strip_prefix(option)).map(|list| list.split(','));
        if let Some(added) = list(&ADDING) {
            names.extend(added.map(str::to_owned));
        } else if let Some(removed) = list(&REMOVING) {
            names.retain(|name| !removed.clone().any(|other| other == name || other == "all"));
        } else if let Some(gpu) = word.strip_prefix("-march=").filter(|_| previous.starts_with("-Xopenmp-target")) {
            names.extend(Target::from_arch(gpu).map(|_| gpu.to_owned()));
        }
        previous = word;
    }
    // The CPU device and SPIR-V stand in such lists too, and are no concern of the GPUs.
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
