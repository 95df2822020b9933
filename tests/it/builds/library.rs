//! The Rust examples, run with the commands of `docs/reference/library.md`.

use super::{KERNEL, add_code_objects, as_reader};
use crate::support::*;

#[test]
fn the_examples_pack_wrap_inspect_and_link() {
    let project = Project::new();
    add_code_objects(&project);
    project.hip("kernels", "gfx90a", KERNEL);
    project.main_calling(&["launch"]);
    project.sh("gcc -c $FIXTURES/recorder/recorder.c");

    let cargo = "cargo() { command cargo \"$1\" --quiet --locked --manifest-path \"$REPO/Cargo.toml\" \"${@:2}\"; }";
    // Some build scripts run again when the variables change that cargo has set for this test.
    let as_in_a_shell = "unset ${!CARGO_PKG_*} ${!CARGO_MANIFEST_*}";
    let log = as_reader(
        &project,
        &format!("{as_in_a_shell}\n{cargo}\n{}", blocks("docs/reference/library.md", "sh").concat()),
    );
    assert_mentions(&log, &["2 images in one bundle", "gfx90a hsaco", "gfx1100 hsaco", "\n  k\n", "linked for gfx90a"]);

    let run = |files: &str| project.sh(&format!("gcc main.o {files} recorder.o -o app; ./app"));
    assert_mentions(&run("linked.o"), &["launch k in gfx90a"]);
    assert_mentions(&run("wrapped.o kernels.o"), &["launch k in gfx90a,gfx1100"]);
}
