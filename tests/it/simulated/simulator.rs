//! The simulator itself: it computes what the host computes, and stops a kernel that uses more than it declares.

use crate::support::{HIP_RUNTIME, Outcome, Project, assert_mentions, instructions_run, on_gpu};

/// A project with the program `launch`.
fn probing() -> Project {
    let project = Project::new();
    project.sh(&format!(
        "clang-22 -std=c23 -D__HIP_PLATFORM_AMD__ -isystem $DEPS/rocm/include $FIXTURES/amd-sim/tests/launch.c \
         -fuse-ld=lld -o launch {HIP_RUNTIME}"
    ));
    project
}

fn execute(project: &Project, gpu: &str, code: &str) -> Outcome {
    project.write("code.s", code);
    let lanes = if gpu == "gfx942" { 64 } else { 32 };
    project.sh(&format!(
        "clang-22 --target=amdgcn-amd-amdhsa -mcpu={gpu} -nogpulib -DLANES={lanes} -I. \
         $FIXTURES/amd-sim/tests/probe.S -o probe"
    ));
    project.run(&on_gpu(gpu, "env SIM_COUNT=1 ./launch probe"))
}

#[track_caller]
fn assert_stops(project: &Project, gpu: &str, code: &str, why: &str) {
    let outcome = execute(project, gpu, code);
    assert_eq!(outcome.status, Some(70), "{code} on {gpu}: {}", outcome.stderr);
    assert_mentions(&outcome.stderr, &[why]);
}

/// Each row has an instruction that uses the last of what is declared, one that goes past it, and the complaint.
fn assert_limits(gpu: &str, rows: &[[&str; 3]]) {
    let project = probing();
    let within: Vec<&str> = rows.iter().map(|[within, ..]| *within).collect();
    let outcome = execute(&project, gpu, &within.join("\n"));
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    for [_, beyond, why] in rows {
        assert_stops(&project, gpu, beyond, why);
    }
}

#[test]
fn gfx942_gives_a_kernel_only_what_it_declares() {
    assert_limits(
        "gfx942",
        &[
            ["v_mov_b32 v7, 0", "v_mov_b32 v8, 0", "8 vector registers but uses 9"],
            ["v_accvgpr_read_b32 v1, a7", "v_accvgpr_read_b32 v1, a8", "8 accumulation registers but uses 9"],
            ["s_mov_b32 s9, 0", "s_mov_b32 s10, 0", "10 scalar registers but uses 11"],
            [
                "scratch_store_dword v0, v0, off offset:12",
                "scratch_store_dword v0, v0, off offset:13",
                "16 bytes of stack but uses 17",
            ],
            ["ds_write_b8 v0, v0 offset:31", "ds_write_b8 v0, v0 offset:32", "32 bytes of shared memory but uses 33"],
        ],
    );
}

/// It has no accumulation registers, and every wave gets all the scalar ones.
#[test]
fn gfx1100_gives_a_kernel_only_what_it_declares() {
    let flat = |aperture, offset| {
        format!("s_mov_b64 s[0:1], {aperture}\nv_mov_b32 v1, s1\nflat_load_b32 v2, v[0:1] offset:{offset}")
    };
    assert_limits(
        "gfx1100",
        &[
            ["v_lshlrev_b64 v[6:7], 0, 0", "v_lshlrev_b64 v[7:8], 0, 0", "8 vector registers but uses 9"],
            [&flat("src_private_base", 12), &flat("src_private_base", 16), "16 bytes of stack but uses 20"],
            [&flat("src_shared_base", 28), &flat("src_shared_base", 32), "32 bytes of shared memory but uses 36"],
        ],
    );
}

#[test]
fn a_trap_and_what_is_not_simulated_stop_the_program() {
    let project = probing();
    assert_stops(&project, "gfx942", "s_trap 2", "the kernel trapped");
    assert_stops(&project, "gfx942", "v_cubeid_f32 v0, v0, v0, v0", "unknown instruction: v_cubeid_f32");
    assert_stops(&project, "gfx942", "v_mov_b32 v0, v1 row_shl:1", "unknown modifier: v_mov_b32_dpp");
}

#[test]
fn a_wave_of_32_lanes_has_no_active_upper_half() {
    let outcome = execute(&probing(), "gfx1100", "s_cmp_eq_u32 exec_hi, 0\ns_cbranch_scc1 1\ns_trap 2");
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
}

#[test]
fn instructions_are_counted_as_they_run() {
    let project = probing();
    let [once, five_times] = [1, 5].map(|rounds| {
        let code =
            format!("s_mov_b32 s9, {rounds}\nagain:\ns_add_i32 s9, s9, -1\ns_cmp_eq_u32 s9, 0\ns_cbranch_scc0 again");
        instructions_run(&execute(&project, "gfx942", &code), 32)[0]
    });
    assert_eq!(five_times - once, 4 * 3);
}

#[test]
fn arithmetic_agrees_with_the_host() {
    let project = Project::new();
    project.real_hip(
        "arithmetic",
        include_str!("../../../fixtures/amd-sim/tests/arithmetic.hip"),
        "-O2 -ffp-contract=off",
    );
    project.sh(&format!("clang++-22 --offload-link -O2 -fuse-ld=lld arithmetic.o -o app {HIP_RUNTIME}"));
    assert_eq!(project.simulate("./app"), "0 wrong");
}
