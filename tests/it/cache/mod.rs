//! The cache, scheduling, clusters, faults, and what a link reports.

mod cluster;
mod faults;
mod key;
mod misses;
mod network_folder;
mod remote;
mod reporting;
mod scheduling;
mod store;

use std::{thread, time::Duration};

use crate::support::{Project, wait_until};

const THREE_GPUS: &str = "gfx90a,gfx942,gfx1100";
const KERNEL: &str = "__global__ void k(int *p) { *p = 1; }";

/// Links HIP objects into `out.so`. Further arguments go to clang.
const LINK: &str = "./link k.o";

/// A project with the script `link` and the object `k.o`.
fn hip_project(gpus: &str) -> Project {
    let project = Project::with_shims();
    let driver = "clang-22 --offload-new-driver -fgpu-rdc -nogpulib --hip-link -no-hip-rt -shared -fuse-ld=lld";
    program(&project, "link", &format!("exec {driver} -B\"$SHIMS\" --offload-arch={gpus} -o out.so \"$@\""));
    project.hip("k", gpus, KERNEL);
    project
}

/// Writes a shell script in which `TOP` stands for the project's folder.
fn program(project: &Project, name: &str, body: &str) {
    let top = project.path("").display().to_string();
    project.write("draft", format!("#!/bin/sh\n{}\n", body.replace("TOP/", &top)));
    // Written by a child: a file that this process has had open may be busy, for the forks of other tests.
    project.sh(&format!("install -D draft {name}"));
}

/// Makes links use a copy of LLVM in `llvm/`, whose `ld.lld` the test may replace.
fn use_own_llvm(project: &Project) {
    project.sh("mkdir -p llvm/bin; cp $LLVM/clang llvm/bin; ln -s $LLVM/../lib llvm/lib; ln -s $LLVM/ld.lld llvm/bin");
    project.sh(r#"sed -i -e "1a export FATLINK_LLVM_DIR=$PWD/llvm" -e "1a export FATLINK_CACHE_SCRIPT_ID=test" link"#);
}

/// Puts a script in front of the device linker that runs `before` first.
fn before_device_linker(project: &Project, before: &str) {
    if !project.path("llvm").exists() {
        use_own_llvm(project);
    }
    program(project, "llvm/bin/ld.lld", &format!("{before}\nexec /usr/lib/llvm-22/bin/ld.lld \"$@\""));
}

/// Runs a link that must succeed, and gives its verbose log.
#[track_caller]
fn verbose(project: &Project, link: &str) -> String {
    project.ok(&format!("export FATLINK_VERBOSE=1; {link}")).stderr
}

/// How many device jobs the log reports with these words.
fn jobs(log: &str, words: &str) -> usize {
    log.lines().filter(|line| line.contains(&format!(": {words}")) && !line.contains("(query)")).count()
}

#[track_caller]
fn assert_hit(project: &Project, link: &str) {
    let log = verbose(project, link);
    assert!(jobs(&log, "cache hit") > 0 && !log.contains("cache miss") && !log.contains("not cached"), "{log}");
}

#[track_caller]
fn assert_miss(project: &Project, link: &str) {
    let log = verbose(project, link);
    assert!(jobs(&log, "cache miss") > 0 && jobs(&log, "cache hit") == 0, "{log}");
}

/// The lines of a file that may not exist yet.
fn lines(project: &Project, name: &str) -> Vec<String> {
    std::fs::read_to_string(project.path(name)).unwrap_or_default().lines().map(str::to_owned).collect()
}

/// The state letter of a process, or `None` once it has ended.
fn process_state(id: &str) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}
