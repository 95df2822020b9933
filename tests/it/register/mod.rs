//! The registration object, as the recording runtime sees it.

mod calls;
mod object;
mod producers;
mod relocatable;
mod wrap;

use crate::support::Project;

const LINKERS: [&str; 4] = ["bfd", "gold", "lld", "mold"];
/// Links with LLVM's own wrapper.
const LLVM_LINK: &str = "PATH=$PATH:$CUDA/bin clang-22 --offload-link --cuda-path=$CUDA -fuse-ld=lld";
const LINK: &str = "clang-22 --offload-link --cuda-path=$CUDA -Wno-unknown-cuda-version -fuse-ld=lld -B $SHIMS";

/// A project with the shims and `recorder.o`.
fn recording() -> Project {
    let project = Project::with_shims();
    project.recorder();
    project
}

/// CUDA or HIP source in which `NAME()` launches `k_NAME`.
fn launching(name: &str) -> String {
    format!(
        "extern \"C\" __global__ void k_{name}() {{}}\nextern \"C\" int {name}() {{ k_{name}<<<1, 1>>>(); return 1; }}\n"
    )
}

/// The lines of a recording that hold `word`.
fn lines_with<'t>(recording: &'t str, word: &str) -> Vec<&'t str> {
    recording.lines().filter(|line| line.contains(word)).collect()
}
