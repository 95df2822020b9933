//! The projects in `examples/`, built with the commands of `docs/reference/build-systems.md`.

use super::{RESULT, as_reader};
use crate::support::*;

/// Builds and runs `examples/NAME`, and gives all that was printed. `again` is the command for a second build.
fn build(name: &str, again: &str) -> (Project, String) {
    let project = Project::new();
    let blocks = blocks("docs/reference/build-systems.md", "sh");
    let enter = format!("cd examples/{name}\n");
    let commands = blocks.iter().find(|block| block.starts_with(&enter)).unwrap();
    // UCX_TLS keeps MPI off the network.
    let start = format!("export UCX_TLS=self FATLINK_EXPLAIN=1; unset CARGO_TARGET_DIR\n{}", blocks[0]);
    let log = as_reader(&project, &format!("cp -R \"$REPO\"/{{examples,fixtures}} .\n{start}{commands}"));

    // Only a device link that fatlink itself has run leaves an entry.
    let cache: serde_json::Value = serde_json::from_str(&project.sh("$FATLINK cache --json")).unwrap();
    assert_ne!(cache["entries"].as_u64().unwrap(), 0, "{log}");

    // Ninja's logs, and Cargo's lock and list of dependencies, are not products.
    let files = || project.sh("find examples -type f ! -name '.*' ! -name '*.d' -printf '%p %T@\\n' | sort");
    let before = files();
    as_reader(&project, &format!("{start}{enter}{again}"));
    assert_eq!(files(), before);
    (project, log)
}

#[test]
fn make() {
    let (_, log) = build("make", "make LDFLAGS=-B$DIR");
    assert_mentions(&log, &["x86_64-pc-linux-gnu links squares.o", RESULT]);
}

#[test]
fn cmake_with_ninja_and_static_libraries() {
    let (_, log) = build("cmake", "cmake --build build");
    assert_mentions(&log, &["x86_64-pc-linux-gnu links libsquares.a(", RESULT]);
    assert_mentions(&log, &["gfx90a links libscale.a(", "launch scale in gfx90a"]);
}

#[test]
fn meson_finds_the_host_linker_even_with_offload_flags() {
    let (project, log) = build("meson", "meson compile -C build");
    assert_mentions(&log, &["x86_64-pc-linux-gnu links libsquares.a(", RESULT]);
    let log = as_reader(&project, &format!("cd examples/meson; CC='{OPENMP}' LDFLAGS=-B$DIR meson setup probed"));
    assert_mentions(&log, &["ld.bfd"]);
}

#[test]
fn libtool_links_a_shared_library_without_the_offload_flags() {
    let (_, log) = build("autotools", "make");
    let link = log.lines().find(|line| line.starts_with("libtool: link:") && line.contains("-shared")).unwrap();
    assert!(!link.contains("-fopenmp-targets"), "{link}");
    assert_mentions(&log, &["x86_64-pc-linux-gnu links .libs/", "the shared library computed on the device"]);
}

#[test]
fn mpicc() {
    let (_, log) = build("mpi", "make LDFLAGS=-B$DIR");
    assert_mentions(&log, &["x86_64-pc-linux-gnu links squares.o", &format!("rank 0: {RESULT}")]);
}

#[test]
fn cargo() {
    let (_, log) = build("cargo", "RUSTFLAGS=-Clink-arg=-B$DIR cargo build");
    assert_mentions(&log, &[RESULT]);
}
