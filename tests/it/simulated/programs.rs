//! The self-checking HIP and OpenMP programs that `fixtures/gpu/amd/Makefile` lists, built and run as by an owner of a GPU.
//!
//! Each program has a test of its own, such as `simulated::programs::dlopen`. The tests of one run share their objects.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex, PoisonError},
};

use crate::support::{Project, SIMULATED_GPUS, assert_mentions, on_gpu};

const GPU_CHECKS: &str = "$FIXTURES/../scripts/gpu-checks";

/// The folder in which make keeps the objects. It is emptied once in each run, and only one make may use it at a time.
static OBJECTS: LazyLock<Mutex<PathBuf>> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("amd-programs");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    Mutex::new(folder)
});

/// Builds one program into the folder `checks` of a new project.
fn build(program: &str) -> Project {
    let project = Project::new();
    let objects = OBJECTS.lock().unwrap_or_else(PoisonError::into_inner);
    let settings = format!("GPUS={} OBJECTS='{}' PROGRAM={program}", SIMULATED_GPUS.join(","), objects.display());
    let flags = "CPPFLAGS=$FEWER_HEADERS LDFLAGS=$FEWER_LIBRARIES";
    project.sh(&format!("unset ROCM_PATH; {settings} {flags} {GPU_CHECKS} build checks"));
    project
}

fn assert_right_on_each_gpu(program: &str) {
    let project = build(program);
    for gpu in SIMULATED_GPUS {
        let report = project.sh(&on_gpu(gpu, &format!("env PROGRAM={program} {GPU_CHECKS} run checks")));
        assert_mentions(&report, &[&format!("passed  {program}\n"), "GPU checks: 1 right, 0 wrong, 0 not run"]);
    }
}

/// Defines a test for each program, whose name has `-` where the test's has `_`, and lists them all in `TESTED`.
macro_rules! programs {
    ($($name:ident)*) => {
        const TESTED: &[&str] = &[$(stringify!($name)),*];
        $(
            #[test]
            fn $name() {
                assert_right_on_each_gpu(&stringify!($name).replace('_', "-"));
            }
        )*
    };
}

programs! {
    clang22 clang22_old_driver clang19 clang19_old_driver debug
    llvm_clang22 llvm_clang22_old_driver llvm_clang19 llvm_clang19_old_driver llvm_debug
    clang22_in_parts clang22_old_driver_in_parts clang19_in_parts clang19_old_driver_in_parts debug_in_parts
    gcc archive old_driver_archive both_drivers shared_libraries dlopen relocatable compressed variants pointers_in_parts
    wrap pack_bundle pack_object prune_archive prune_finished shrunk shrunk_libraries
    openmp19 llvm_openmp19 openmp19_archive openmp19_shrunk openmp22 llvm_openmp22 openmp22_in_parts
}

#[test]
fn every_program_of_the_makefile_has_a_test() {
    let listed = Project::new().sh("make -s -f $FIXTURES/gpu/amd/Makefile --eval 'list:; @echo $(PROGRAMS)' list");
    assert_eq!(listed, TESTED.join(" ").replace('_', "-"));
}

#[test]
fn without_a_gpu_the_checks_are_skipped_visibly() {
    let project = build("clang22");
    let hidden =
        project.run(&format!("ROCR_VISIBLE_DEVICES= {}", on_gpu("gfx942", &format!("{GPU_CHECKS} run checks"))));
    assert_eq!(hidden.status, Some(77), "{}{}", hidden.stdout, hidden.stderr);
    assert_mentions(&hidden.stdout, &["no GPU"]);
}
