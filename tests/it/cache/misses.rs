//! `--explain` says why a link missed the cache.

use super::*;
use crate::support::{HIP, OPENMP, assert_mentions, kernel_source};

/// The lines about the miss.
fn reasons(project: &Project, link: &str) -> String {
    let log = project.ok(&format!("export FATLINK_EXPLAIN=1; {link}")).stderr;
    log.lines().filter_map(|line| Some(line.split_once(" missed the cache: ")?.1)).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_object_option_tool_or_variable_is_named() {
    let project = hip_project("gfx90a");
    before_device_linker(&project, "");
    assert_mentions(&reasons(&project, LINK), &["no earlier link"]);
    assert_eq!(reasons(&project, LINK), "");
    project.hip("k", "gfx90a", &KERNEL.replace('1', "2"));
    assert_eq!(reasons(&project, LINK), "the object k.o has changed");
    assert_eq!(reasons(&project, "./link k.o -Xoffload-linker --lto-O1"), "the option --lto-O1 is new");
    assert_eq!(
        reasons(&project, "LLD_VERSION=1 ./link k.o"),
        "the option --lto-O1 is gone\nthe variable LLD_VERSION is new"
    );
    before_device_linker(&project, "true");
    assert_mentions(&reasons(&project, "LLD_VERSION=1 ./link k.o"), &["the tool ", "ld.lld has changed"]);
}

#[test]
fn the_explanation_ends_with_a_line_for_each_target_after_the_reasons() {
    let project = hip_project("gfx90a,gfx942");
    project.hip("other", "gfx90a,gfx942", "__global__ void other(int *p) { *p = 2; }");
    let ending = |settings: &str, count: usize| {
        let log = project.ok(&format!("FATLINK_EXPLAIN=1 {settings} {LINK} other.o")).stderr;
        let log = regex::Regex::new(r"\d+\.\d s\n").unwrap().replace_all(&log, "TIME\n");
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len() - count..].join("\n")
    };
    assert_eq!(ending("", 2), "gfx942: linked whole, TIME\ngfx90a: linked whole, TIME");
    assert_eq!(ending("", 1), "gfx90a: taken from the cache, TIME");
    let in_parts = "FATLINK_INCREMENTAL=1 FATLINK_PART_SIZE=0";
    let cold = ending(in_parts, 1);
    let count = cold.split(' ').nth(1).unwrap();
    assert_eq!(cold, format!("gfx90a: {count} of {count} parts compiled, TIME"));
    assert_eq!(ending(in_parts, 1), format!("gfx90a: 0 of {count} parts compiled, TIME"));
    project.hip("k", "gfx90a,gfx942", &KERNEL.replace('1', "3"));
    assert_eq!(
        ending(in_parts, 3),
        format!(
            "gfx90a missed the cache: the object k.o has changed\n\
             gfx942: 1 of {count} parts compiled, TIME\ngfx90a: 1 of {count} parts compiled, TIME"
        )
    );
}

#[test]
fn another_option_blames_no_object() {
    let project = hip_project("gfx90a");
    project.hip("other", "gfx90a", "__global__ void other(int *p) { *p = 2; }");
    let both = format!("{LINK} other.o");
    reasons(&project, &both);
    let in_parts = format!("FATLINK_INCREMENTAL=1 FATLINK_PART_SIZE=0 {both}");
    assert_eq!(reasons(&project, &in_parts), "the option --incremental is new");
    assert_eq!(reasons(&project, &format!("{both} -Xoffload-linker --lto-O1")), "the option --incremental is gone");
    let reasons = reasons(&project, &format!("{both} -Xoffload-linker --lto-O3"));
    assert!(reasons.contains("the option") && !reasons.contains("the object"), "{reasons}");
}

#[test]
fn another_checkout_is_told_the_cure_and_then_hits() {
    let project = hip_project("gfx90a");
    let build = |folder: &str, flags: &str| {
        let compile = format!("{HIP} -g --offload-arch=gfx90a -c {flags}");
        reasons(&project, &format!("mkdir -p {folder}; cp k.hip {folder}; cd {folder}; {compile}; ../link k.o"))
    };
    build("one", "$PWD/k.hip");
    let two = project.path("two").display().to_string();
    assert_mentions(&build("two", "$PWD/k.hip"), &["k.o has changed", &format!("-ffile-prefix-map={two}=."), "-cuid="]);
    let cured = "$PWD/k.hip -ffile-prefix-map=$PWD=. -cuid=k";
    assert_ne!(build("one", cured), "");
    assert_eq!(build("two", cured), "");
}

#[test]
fn openmps_file_id_is_named() {
    let project = Project::with_shims();
    let link = format!("{OPENMP} -fPIC -c k.c; {OPENMP} -B$SHIMS -fuse-ld=lld -shared k.o -o out.so");
    project.write("k.c", kernel_source("k", "1", ""));
    reasons(&project, &link);
    assert_mentions(&reasons(&project, &format!("cp k.c new.c; mv new.c k.c; {link}")), &["k.o has a new ID", "inode"]);
}

#[test]
fn nvccs_module_id_is_told_the_cure_and_then_hits() {
    let project = Project::with_shims();
    project.write("k.cu", "static __global__ void k() {} void launch() { k<<<1, 1>>>(); }");
    let build = |folder: &str, flags: &str| {
        let compile = format!("$CUDA/bin/nvcc -ccbin g++ -Xcompiler -fPIC -arch=sm_80 {flags} -dc $PWD/k.cu");
        let link = "FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS -shared k.o -o out.so";
        reasons(&project, &format!("mkdir -p {folder}; cp k.cu {folder}; cd {folder}; {compile}; {link}"))
    };
    build("one", "");
    assert_mentions(&build("two", ""), &["new ID: nvcc", "-Xcudafe --orig_src_path_name=", "-frandom-seed="]);
    let cured = "-Xcudafe --orig_src_path_name=k.cu -frandom-seed=1";
    build("one", cured);
    assert_eq!(build("two", cured), "");
}

#[test]
fn nvccs_process_id_is_told_the_cure_and_then_hits() {
    let project = Project::with_shims();
    project.write(
        "k.cu",
        "namespace { struct Tag {}; } template <class T> __global__ void k() {} template __global__ void k<Tag>();",
    );
    let build = |flags: &str| {
        let compile = format!("$CUDA/bin/nvcc -ccbin g++ -Xcompiler -fPIC -arch=sm_80 {flags} -dc k.cu");
        reasons(&project, &format!("{compile}; FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS -shared k.o -o out.so"))
    };
    build("");
    assert_mentions(&build(""), &["process ID", "-frandom-seed="]);
    build("-frandom-seed=1");
    assert_eq!(build("-frandom-seed=1"), "");
}
