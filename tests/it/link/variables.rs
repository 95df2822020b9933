//! A variable that can be written exists once on a GPU.

use super::*;
use crate::support::*;

#[test]
fn two_languages_share_only_what_is_never_written() {
    let project = Project::recording(&["a", "b"]);
    project.hip("a", "gfx90a", &launcher("a", "next()", "extern \"C\" __device__ int next();"));
    project.write("b.c", kernel_source("b", "next()", &on_device("int next(void);")));
    project.sh("clang-22 -fopenmp --offload-arch=gfx90a -nogpulib -O2 -fPIC -c b.c");
    let link = format!("{LINK} -shared a.o b.o next.o -o app.so -Wl,--fatlink-dry-run");
    let helper =
        |code: &str| project.hip("next", "gfx90a", &format!("{code}\nextern \"C\" int next_on_host() {{ return 0; }}"));

    helper("__device__ int count; extern \"C\" __device__ int next() { return ++count; }");
    assert_mentions(&project.fails(&link), &["next.o", "`count` would exist twice on gfx90a"]);
    helper("extern \"C\" __device__ int next() { static int calls; return ++calls; }");
    assert_mentions(&project.fails(&link), &["next.o", "calls` would exist twice"]);
    helper(
        "__device__ int only_hips; __device__ const int table[] = {1, 2};\nextern \"C\" __device__ int next() { return table[1]; }",
    );
    project.sh(&link);
}

#[test]
fn a_program_and_its_shared_library_do_not_each_get_one() {
    let project = Project::recording(&["a", "b"]);
    let declaration = "extern __device__ int count;";
    project.hip("a", "gfx90a", &launcher("a", "count", declaration));
    project.hip("b", "gfx90a", &launcher("b", "++count", declaration));
    project.hip("count", "gfx90a", "__device__ int count;");
    project.sh(&format!(
        "gcc -shared recorder.o -o librecorder.so; ar rcs libcount.a count.o; {LINK} -shared b.o count.o -o libb.so"
    ));
    for inputs in ["count.o ./libb.so", "./libb.so libcount.a"] {
        let message = project.fails(&format!("{LINK} main.o a.o {inputs} ./librecorder.so -o app"));
        assert_mentions(&message, &["count.o", "own copy of `count`", "libb.so"]);
        assert!(!project.path("app").exists());
    }

    // A library that keeps its variable to itself has its own on the host too.
    project.write("exports", "{ global: b; local: *; };");
    project.sh(&format!(
        "{LINK} -shared b.o count.o -Wl,--version-script=exports -o libb.so; {LINK} main.o a.o count.o ./libb.so ./librecorder.so -o app"
    ));
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}
