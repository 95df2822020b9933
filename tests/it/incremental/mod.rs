//! Device links in parts.

mod checkouts;
mod code;
mod compiles;
mod generator;
mod gpus;
mod hazards;
mod pointers;
mod property;
mod refusals;
mod stability;
mod together;

use crate::support::Project;

/// The option with which even the smallest program is cut wherever it can be.
const FINEST: &str = "-Wl,--fatlink-part-size=0";
const GPU_LINK: &str =
    "clang-22 --offload-link -fuse-ld=lld -shared -B $SHIMS --cuda-path=$CUDA -Wno-unknown-cuda-version";

impl Project {
    /// Links GPU code into the library `parts.so`, and gives the explanation and the verbose log.
    #[track_caller]
    fn link_in_parts(&self, words: &str) -> String {
        self.ok(&format!(
            "{GPU_LINK} {words} -Wl,--fatlink-incremental,--fatlink-explain,--fatlink-verbose -o parts.so"
        ))
        .stderr
    }

    /// Checks that a whole link gives the kernels of `parts.so` the same figures, and its functions the same code.
    #[track_caller]
    fn assert_like_whole(&self, whole_link: &str) {
        self.sh(&format!("{whole_link} -o whole.so; $FATLINK verify parts.so"));
        assert_eq!(kernels(self, "parts.so"), kernels(self, "whole.so"));
        let (count, different) = code::differences(self, "parts.so", "whole.so");
        assert!(count > 0 && different.is_empty(), "of {count} functions, these differ: {different:?}");
    }

    /// Makes an LLVM whose `ld.lld` is this script, in which `lld` is the real one. Gives the variable that chooses it.
    fn device_linker_script(&self, script: &str) -> String {
        self.write(
            "draft",
            format!("#!/bin/bash\nPATH=/usr/lib/llvm-22/bin:$PATH\nlld() {{ ld.lld \"$@\"; }}\n{script}\n"),
        );
        self.sh("install -D draft llvm/bin/ld.lld; cp -n $LLVM/clang llvm/bin; ln -sfn $LLVM/../lib llvm/lib");
        "FATLINK_LLVM_DIR=$PWD/llvm".to_owned()
    }

    /// `NAME.o` for gfx90a, optimised.
    fn amd(&self, name: &str, source: &str) {
        self.write(&format!("{name}.hip"), source);
        self.sh(&format!("{} -O2 --offload-arch=gfx90a -c {name}.hip", crate::support::HIP));
    }
}

/// Those with code, from what `--fatlink-explain` printed for one target. A whole link has 1.
fn part_count(explanation: &str) -> usize {
    if explanation.contains("is linked whole") {
        return 1;
    }
    let (_, rest) = explanation.split_once(" is linked in ").unwrap_or_else(|| panic!("no parts in:\n{explanation}"));
    rest.split(' ').next().unwrap().parse::<usize>().unwrap() - rest.matches(": the data of ").count()
}

/// The units of each part that was compiled, not taken from the cache.
fn compiled_parts(log: &str) -> Vec<&str> {
    let misses = log.lines().filter_map(|line| line.split_once(" part (")?.1.split_once("): cache miss"));
    let mut parts: Vec<&str> = misses.map(|(units, _)| units).collect();
    parts.sort_unstable();
    parts
}

/// The kernels of a linked file's first image, as `inspect` describes them, in the order of their symbols.
fn kernels(project: &Project, file: &str) -> Vec<serde_json::Value> {
    let listing: serde_json::Value =
        serde_json::from_str(&project.sh(&format!("$FATLINK inspect --json -k {file}"))).unwrap();
    let mut kernels = listing["files"][0]["images"][0]["kernels"].as_array().unwrap().clone();
    // The hash depends on where the kernel's callees and data lie.
    kernels.iter_mut().for_each(|kernel| _ = kernel.as_object_mut().unwrap().remove("code_hash"));
    kernels.sort_by_key(|kernel| kernel["symbol"].to_string());
    kernels
}
