//! Progress, the trace and the reproducer.

use super::*;
use crate::support::{OPENMP, assert_mentions};

#[test]
fn progress_shows_only_on_a_terminal_and_only_for_a_slow_link() {
    let project = hip_project("gfx90a,gfx942");
    before_device_linker(&project, "sleep 2");
    let on_terminal = "TERM=xterm script -qec 'stty cols 80 rows 24; ./link k.o' /dev/null </dev/null";
    assert_eq!(project.ok("FATLINK_CACHE=off ./link k.o").stderr, "");
    assert_mentions(&project.sh(on_terminal), &["gfx90a", "gfx942", "linking, "]);
    assert!(!project.sh(on_terminal).contains("linking"));
}

#[test]
fn the_trace_has_the_stages_and_the_jobs() {
    let project = hip_project("gfx90a,gfx942");
    for cached in [false, true] {
        project.sh("./link k.o -Wl,--fatlink-trace=trace.json");
        let trace: serde_json::Value = serde_json::from_slice(&project.read("trace.json")).unwrap();
        let spans = |category: &str| -> Vec<_> {
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["cat"] == category).collect()
        };
        assert!(spans("stage").len() >= 3 && spans("job").len() == 2, "{trace:#}");
        for job in spans("job") {
            assert!(job["name"].as_str().unwrap().contains("gfx9") && job["ph"] == "X" && job["dur"].is_u64());
            assert_eq!(job["args"]["cached"], cached);
        }
    }
}

#[test]
fn a_captured_link_replays_after_its_files_are_gone() {
    let project = Project::with_shims();
    let names = ["named", "searched", "thin", "scripted"];
    for (value, name) in names.iter().enumerate() {
        project.openmp_kernel(name, &format!("DEV({value} + 1)"), "");
    }
    project.main_calling(&names);
    project.sh(r#"mkdir -p "the project"/{build,real}; mv *.o "the project"; cd "the project"; ln -s "$PWD/real" lib
        ar rcs lib/libsearched.a searched.o; ar rcsT lib/libthin.a "$PWD/thin.o"
        echo "INPUT(\"$PWD/scripted.o\")" >list.ld; echo '{ global: *; };' >versions"#);
    for driver in [&format!("{OPENMP} -fuse-ld=lld"), "gcc"] {
        project.sh(&format!(
            r#"cd "the project"; top=$PWD; cd build
            {driver} -B$SHIMS ../main.o "$top/named.o" -L"$top/lib" -lsearched ../lib/libthin.a \
              "$top/list.ld" -Wl,--version-script="$top/versions",--fatlink-reproduce=../../report.tar -o "$top/build/prog"
            cd ../..; mv "the project" gone; rm -rf report; tar xf report.tar
            FATLINK_CACHE=off report/replay.sh
            mv gone "the project""#
        ));
        assert_eq!(project.sh(r#""report/root/$PWD/the project/build/prog""#), "1 2 3 4");
        project.sh(r#"cmp "report/root/$PWD/the project/build/prog" "the project/build/prog""#);
    }
}

#[test]
fn a_device_library_is_captured() {
    let project = hip_project("gfx90a");
    project.hip("k", "gfx90a", "__device__ int value(); __global__ void k(int *p) { *p = value(); }");
    project.hip("value", "gfx90a", "__device__ int value() { return 7; }");
    project.sh("mkdir libs; ar rcs libs/libvalue.a value.o
        FATLINK_REPRODUCE=bug.tar ./link k.o -Xoffload-linker -L$PWD/libs -Xoffload-linker -lvalue
        rm -r k.o libs; tar xf bug.tar; bug/replay.sh; cmp out.so bug/root/$PWD/out.so");
}

#[test]
fn a_failing_link_is_captured_and_fails_alike() {
    let project = hip_project("gfx90a");
    project.hip("k", "gfx90a", "__device__ int absent(); __global__ void k(int *p) { *p = absent(); }");
    let message = project.fails("$FATLINK link --linker $LLVM/ld.lld --reproduce bug.tar -- -shared k.o -o out.so");
    assert_mentions(&message, &["absent()", "k.o"]);
    assert_eq!(project.fails("rm k.o; tar xf bug.tar; bug/replay.sh"), message);
}

#[test]
fn a_captured_link_holds_no_secret() {
    let project = hip_project("gfx90a");
    project.write("options", "--launcher 'env A=hush1' # hush2\n--jobs 1\n");
    project.sh(
        "export FATLINK_PASSWD=hush3 CLANG_CREDS=hush4 FATLINK_LAUNCHER='env A=hush5' ROCM_PATH=https://me:hush6@host
        ./link k.o '-Wl,--fatlink-launcher=env A=hush7,--offload-options=options,--fatlink-reproduce=bug.tar' \\
          -Wl,-rpath,https://me:hush8@host/?key=hush9",
    );
    assert_eq!(project.sh("grep -ao 'hush[0-9]' bug.tar || true"), "");
    project.sh("tar xf bug.tar; bug/replay.sh; grep -q jobs bug/root/$PWD/options");
}
