//! The command line of the nvcc that has started this link, where the system shows it.

use std::{env, ffi::OsString};

use crate::{
    base::sys::process::Process,
    link::driver::{name_of, with_response_files},
};

/// The GPUs that its options name. There are none if no nvcc has started the link.
pub(in crate::link) fn named_gpus() -> Vec<String> {
    arguments().as_deref().map(gpus_among).unwrap_or_default()
}

/// The real GPUs only: nvcc makes no device link for `compute_80`.
fn gpus_among(words: &[OsString]) -> Vec<String> {
    let mut codes = Vec::new();
    let mut architecture = None;
    let mut has_own_code_list = false;
    let mut words = words.iter().map(|word| word.to_string_lossy());
    while let Some(word) = words.next() {
        if let Some(value) = value_of(&word, &["-arch", "--gpu-architecture"], &mut words) {
            architecture = Some(value);
        } else if let Some(list) = value_of(&word, &["-code", "--gpu-code"], &mut words) {
            has_own_code_list = true;
            codes.push(list);
        } else if let Some(pair) = value_of(&word, &["-gencode", "--generate-code"], &mut words) {
            codes.extend(pair.split_once("code=").map(|(_, list)| list.to_owned()));
        }
    }
    codes.extend(architecture.filter(|_| !has_own_code_list));
    let names = codes.iter().flat_map(|list| list.split([',', '[', ']', '"', '\\']));
    let real = names.filter(|name| !name.is_empty() && !name.starts_with("compute_") && !name.starts_with("arch="));
    real.map(|name| name.replace("lto_", "sm_")).collect()
}

/// The arguments of the nvcc whose link this is, with those of its option files and variables. nvcc starts the host
/// compiler through a shell, and gcc starts the linker through `collect2`.
fn arguments() -> Option<Vec<OsString>> {
    const MOST_STEPS_FROM_NVCC: usize = 6;
    let ancestors = std::iter::successors(Process::parent_of_this(), |process| process.parent());
    let is_nvcc = |process: &Process| process.program().is_some_and(|program| name_of(&program) == "nvcc");
    let nvcc = ancestors.take(MOST_STEPS_FROM_NVCC).find(is_nvcc)?;

    let variable = |name| Vec::from_iter(env::var(name).unwrap_or_default().split_whitespace().map(OsString::from));
    let given = [variable("NVCC_PREPEND_FLAGS"), nvcc.arguments(), variable("NVCC_APPEND_FLAGS")].concat();
    let mut words = Vec::new();
    let mut given = given.iter().map(|word| word.to_string_lossy());
    while let Some(word) = given.next() {
        match value_of(&word, &["--options-file", "-optf"], &mut given) {
            Some(files) => words.extend(files.split(',').map(|file| format!("@{file}").into())),
            None => words.push(word.into_owned().into()),
        }
    }
    Some(with_response_files(words))
}

/// The value of an option of nvcc that has one of these names. It follows `=`, or is the next word.
fn value_of(word: &str, names: &[&str], rest: &mut impl Iterator<Item = impl ToString>) -> Option<String> {
    match word.split_once('=') {
        Some((name, value)) => names.contains(&name).then(|| value.to_owned()),
        None if names.contains(&word) => rest.next().map(|value| value.to_string()),
        None => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> String {
        gpus_among(&line.split(' ').map(OsString::from).collect::<Vec<_>>()).join(" ")
    }

    #[test]
    fn nvcc_names_the_gpus_that_it_makes_machine_code_for() {
        assert_eq!(read("-arch sm_70 -arch=sm_80"), "sm_80");
        assert_eq!(read("-arch=compute_80 -code=sm_86,compute_80"), "sm_86");
        assert_eq!(
            read("--generate-code=arch=compute_90,code=[compute_90,sm_90a] -gencode code=lto_80,arch=compute_80"),
            "sm_90a sm_80"
        );
        assert_eq!(read("-arch=compute_80"), "");
    }
}
