//! The GPUs that the build names for its link.

use std::ffi::OsString;

use super::{nvcc_value, nvcc_words};
use crate::{base::Target, link::Options};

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
        names = nvcc_words().as_deref().map(of_nvcc).unwrap_or_default();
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

/// The real GPUs only: nvcc makes no device link for `compute_80`.
fn of_nvcc(words: &[OsString]) -> Vec<String> {
    let mut codes = Vec::new();
    let mut architecture = None;
    let mut has_own_code_list = false;
    let mut words = words.iter().map(|word| word.to_string_lossy());
    while let Some(word) = words.next() {
        if let Some(value) = nvcc_value(&word, &["-arch", "--gpu-architecture"], &mut words) {
            architecture = Some(value);
        } else if let Some(list) = nvcc_value(&word, &["-code", "--gpu-code"], &mut words) {
            has_own_code_list = true;
            codes.push(list);
        } else if let Some(pair) = nvcc_value(&word, &["-gencode", "--generate-code"], &mut words) {
            codes.extend(pair.split_once("code=").map(|(_, list)| list.to_owned()));
        }
    }
    codes.extend(architecture.filter(|_| !has_own_code_list));
    let names = codes.iter().flat_map(|list| list.split([',', '[', ']', '"', '\\']));
    let real = names.filter(|name| !name.is_empty() && !name.starts_with("compute_") && !name.starts_with("arch="));
    real.map(|name| name.replace("lto_", "sm_")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(read: fn(&[OsString]) -> Vec<String>, line: &str) -> String {
        read(&line.split(' ').map(OsString::from).collect::<Vec<_>>()).join(" ")
    }

    #[test]
    fn clang_adds_and_removes_gpus_from_left_to_right() {
        assert_eq!(
            read(of_clang, "--offload-arch=gfx90a,gfx942 --no-offload-arch=gfx90a --cuda-gpu-arch=sm_80"),
            "gfx942 sm_80"
        );
        assert_eq!(read(of_clang, "-march=znver3 -Xopenmp-target=amdgcn-amd-amdhsa -march=gfx90a"), "gfx90a");
        assert_eq!(read(of_clang, "--offload-arch=gfx90a --no-offload-arch=all --offload-arch=amdgcnspirv"), "");
    }

    #[test]
    fn nvcc_names_the_gpus_that_it_makes_machine_code_for() {
        assert_eq!(read(of_nvcc, "-arch sm_70 -arch=sm_80"), "sm_80");
        assert_eq!(read(of_nvcc, "-arch=compute_80 -code=sm_86,compute_80"), "sm_86");
        assert_eq!(
            read(
                of_nvcc,
                "--generate-code=arch=compute_90,code=[compute_90,sm_90a] -gencode code=lto_80,arch=compute_80"
            ),
            "sm_90a sm_80"
        );
        assert_eq!(read(of_nvcc, "-arch=compute_80"), "");
    }
}
