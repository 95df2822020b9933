use super::*;
use crate::support::*;

fn compile(project: &Project, version: u32, name: &str, source: &str, flags: &str) {
    project.write(&format!("{name}.hip"), source);
    let compiler = HIP.replace("clang-22", &format!("clang-{version}")).replace("--offload-new", "--no-offload-new");
    project.sh(&format!("{compiler} --offload-arch=gfx90a,gfx942 -mcode-object-version=6 {flags} -c {name}.hip"));
}

#[test]
fn objects_link_loose_in_archives_and_beside_the_new_drivers() {
    for version in [19, 22] {
        let project = Project::recording(&["a", "b", "c"]);
        compile(&project, version, "a", &launcher("a", "f()", "__device__ int f();"), "");
        compile(&project, version, "b", &launcher("b", "1", "__device__ int variable;"), "");
        compile(&project, version, "f", "__device__ int f() { return 3; }", "");
        compile(&project, version, "unused", &launcher("unused", "g()", "__device__ int g();"), "");
        project.hip("c", "gfx90a,gfx942", &launcher("c", "f()", "__device__ int f();"));
        let calls = project.sh("ar rcs libold.a b.o f.o unused.o; g++ -B$SHIMS main.o a.o c.o libold.a recorder.o -o app; $FATLINK verify app >&2; ./app");
        assert_eq!(project.launches(), "k_a in gfx942,gfx90a; k_b in gfx942,gfx90a; k_c in gfx942,gfx90a");
        for call in ["__hipRegisterFatBinary", "__hipUnregisterFatBinary", "__hipRegisterVar"] {
            assert_eq!(calls.matches(call).count(), 1, "{call} with clang {version}:\n{calls}");
        }
    }
}

#[test]
fn objects_with_host_lto_link_too() {
    let project = Project::recording(&["a", "b"]);
    for name in ["a", "b"] {
        compile(&project, 22, name, &launcher(name, "1", ""), "-flto -O1");
    }
    project.sh(&format!("{LINK} main.o a.o b.o recorder.o -o app"));
    assert_eq!(project.launches(), "k_a in gfx942,gfx90a; k_b in gfx942,gfx90a");
}

#[test]
fn a_link_that_clang_has_already_done_is_left_alone() {
    let project = Project::recording(&["a"]);
    compile(&project, 22, "a", &launcher("a", "f()", "__device__ int f();"), "");
    compile(&project, 22, "f", "__device__ int f() { return 1; } int on_host;", "");
    project.sh("ar rcs libf.a f.o");
    let link = "clang-22 --hip-link -fgpu-rdc -no-hip-rt -nogpulib --offload-arch=gfx90a,gfx942 main.o a.o -u on_host libf.a recorder.o -o app";
    assert_eq!(project.sh(&format!("{link} -B$SHIMS; ./app")), project.sh(&format!("{link}; ./app")));
}

#[test]
fn an_object_that_lacks_a_target_is_named() {
    let project = Project::recording(&["a", "b"]);
    compile(&project, 22, "a", &launcher("a", "1", ""), "");
    project.hip_kernel("b", "gfx90a,gfx942,gfx1100");
    assert_mentions(
        &project.fails("g++ -B$SHIMS main.o a.o b.o recorder.o -o app"),
        &["a.o", "--offload-arch=gfx1100"],
    );
}

/// HIP's usual link line, on which the driver runs the device linker itself.
fn stock_line(version: u32) -> String {
    format!(
        "clang++-{version} -O3 -fgpu-rdc --hip-link -no-hip-rt --offload-arch=gfx90a,gfx942 recorder.o main.o -o app"
    )
}

#[test]
fn the_stock_line_is_cached_and_cut_into_parts() {
    for version in [19, 22] {
        let project = Project::recording(&["a", "b"]);
        let body = "[p] { for (int i = 0; i < 9; i++) p[i] = p[i + 1] * p[2 * i] + i; return f(); }()";
        compile(&project, version, "a", &launcher("a", body, "__device__ int f();"), "-O1");
        compile(&project, version, "b", &launcher("b", body, "__device__ int f();"), "-O1");
        compile(&project, version, "f", "__device__ int f() { return 3; }", "-O1");
        project.sh("mkdir lib; ar rcs lib/libf.a f.o");
        let link =
            |flags: &str| project.ok(&format!("{} -B$SHIMS a.o b.o -Llib -lf {flags}", stock_line(version))).stderr;
        assert_eq!(link(""), "");
        assert_eq!(project.launches(), "k_a in gfx90a,gfx942; k_b in gfx90a,gfx942");
        let cold = project.read("app");
        let log = link("-Wl,--fatlink-verbose,--fatlink-explain");
        assert_mentions(&log, &["gfx90a: cache hit", "gfx942: cache hit", "gfx90a links a.o", "links lib/libf.a(f.o)"]);
        assert!(project.read("app") == cold && !log.contains("cache miss"), "{log}");
        assert_mentions(&link("-Wl,--fatlink-incremental,--fatlink-explain"), &["gfx942 part 1: a.o"]);
        assert_eq!(project.launches(), "k_a in gfx90a,gfx942; k_b in gfx90a,gfx942");
        project.assert_no_temporaries();
    }
}

#[test]
fn the_stock_lines_messages_name_the_users_files() {
    let project = Project::recording(&["a"]);
    compile(&project, 22, "a", &launcher("a", "f()", "__device__ int f();"), "");
    let message = project.fails(&format!("{} -B$SHIMS a.o", stock_line(22)));
    assert_mentions(&message, &["a.o needs `f()`, which no input defines for gfx90a"]);
    compile(&project, 22, "f", "__device__ int f() { return 3; }", "--offload-arch=gfx1100");
    let message = project.ok(&format!("{} -B$SHIMS a.o f.o --offload-arch=gfx1100", stock_line(22))).stderr;
    assert_mentions(&message, &["a.o: has no device code for gfx1100"]);
}

#[test]
fn the_stock_line_takes_every_option_and_check() {
    let project = Project::recording(&["a"]);
    compile(&project, 22, "a", &launcher("a", "f()", "__device__ __attribute__((weak)) int f() { return 1; }"), "");
    project.write("line", format!("{} a.o", stock_line(22).split_once(' ').unwrap().1));
    let link = "clang++-22 -B$SHIMS @line";

    let log = project.ok(&format!("{link} -Xlinker -Xoffload=gfx942,-O1 -Wl,--fatlink-verbose,--fatlink-trace=trace.json,--fatlink-reproduce=bug.tar")).stderr;
    let has_option = |gpu: &str| log.lines().any(|line| line.contains(&format!("mcpu={gpu}")) && line.contains("O1"));
    assert!(has_option("gfx942") && !has_option("gfx90a"), "{log}");
    assert_mentions(&project.sh("cat trace.json"), &["gfx90a", "gfx942", "host link"]);
    project.sh("mv a.o kept; tar xf bug.tar; bug/replay.sh; cmp app bug/root/$PWD/app; mv kept a.o");

    project.write("private", "'--fatlink-launcher=env PASSWORD=hunter2' --build-id=0xfeed");
    project.sh(&format!("{link} -Wl,@private -Wl,--fatlink-reproduce=secret.tar; tar xf secret.tar; secret/replay.sh"));
    assert_eq!(project.sh("cmp app secret/root/$PWD/app; grep -ac hunter2 secret.tar || true"), "0");

    project.write("mine.hip", "__device__ int f() { return 2; }");
    project.sh(&format!("{} --offload-arch=gfx90a -c mine.hip", HIP.replace("--offload-new", "--no-offload-new")));
    assert_mentions(&project.fails(&format!("{link} mine.o")), &["mine.o", "weak `f()` of a.o"]);
}

#[test]
fn an_override_in_an_archive_does_not_count_on_the_device_alone() {
    let project = Project::recording(&["a"]);
    let defaults = "__host__ __device__ __attribute__((weak)) int f() { return 1; }
        __device__ __attribute__((weak)) int hook() { return 1; }";
    compile(&project, 22, "a", &launcher("a", "f() + hook()", defaults), "");
    compile(&project, 22, "f", "__host__ __device__ int f() { return 2; }", "");
    compile(&project, 22, "hook", "__device__ int hook() { return 2; }", "");
    let link = format!("{} -B$SHIMS a.o", stock_line(22));
    project.sh("ar rcs libf.a f.o; ar rcs libhook.a hook.o");
    assert_mentions(&project.fails(&format!("{link} -L. -lf")), &["libf.a(f.o)", "`f()`", "--whole-archive"]);
    // The host has no `hook` with which the device could disagree.
    project.sh(&format!("{link} -Wl,--whole-archive libf.a -Wl,--no-whole-archive libhook.a"));
    assert_eq!(project.launches(), "k_a in gfx90a,gfx942");
}

#[test]
fn any_other_use_of_lld_passes_through() {
    let project = Project::recording(&[]);
    for flags in ["-fno-gpu-rdc -O2", "-fno-gpu-rdc -O2 -foffload-lto"] {
        compile(&project, 22, "a", &launcher("a", "1", ""), &format!("{flags} -fuse-cuid=none -o theirs.o"));
        compile(&project, 22, "a", &launcher("a", "1", ""), &format!("{flags} -fuse-cuid=none -o ours.o -B$SHIMS"));
        project.sh("cmp ours.o theirs.o; test ! -e cache");
    }
    assert_mentions(&project.sh("PATH=$SHIMS:$LLVM lld -flavor gnu --version"), &["LLD 22"]);
}
