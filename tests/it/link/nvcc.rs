use super::*;
use crate::support::*;

pub(super) const CALLER: &str = "__device__ int f(int); __device__ int v = 2; __constant__ int c;\n\
                      __global__ void k(int *p) { *p = f(v + c); }\nextern \"C\" int a() { k<<<1, 1>>>(0); return 0; }";
pub(super) const CALLEE: &str =
    "__device__ int f(int x) { return x + 1; }\n__global__ void other(int *p) { *p = f(*p); }";

fn nvcc(toolkit: &str) -> String {
    format!(
        "{toolkit}/bin/nvcc -ccbin g++ -gencode arch=compute_80,code=sm_80 -gencode 'arch=compute_90,code=[sm_90,compute_90]'"
    )
}

pub(super) fn sass(project: &Project, toolkit: &str, program: &str) -> Vec<String> {
    let listing = project.sh(&format!(
        "PATH={toolkit}/bin:$PATH; for gpu in sm_80 sm_90; do cuobjdump -sass -arch $gpu {program}; done"
    ));
    listing
        .lines()
        .filter(|line| line.contains("/*") || line.contains("Function"))
        .map(|line| line.replace(' ', ""))
        .collect()
}

#[test]
fn kernels_and_calls_equal_those_after_nvcc_dlink() {
    for toolkit in ["$CUDA", "$DEPS/cuda13/nvidia/cu13"] {
        let project = Project::recording(&["a"]);
        project.write("a.cu", CALLER);
        project.write("f.cu", CALLEE);
        let nvcc = nvcc(toolkit);
        project.sh(&format!(
            "{nvcc} -rdc=true -c a.cu; {nvcc} -rdc=true -c f.cu; {nvcc} -L{toolkit}/lib -dlink a.o f.o -o dlink.o; ar rcs libf.a f.o
             export FATLINK_CUDA_PATH={toolkit}
             g++ main.o a.o f.o dlink.o recorder.o -o theirs
             g++ -B$SHIMS main.o a.o f.o dlink.o recorder.o -o untouched; cmp theirs untouched
             g++ -B$SHIMS main.o a.o f.o recorder.o -o app; $FATLINK verify app
             g++ -B$SHIMS main.o a.o libf.a recorder.o -o pulled"
        ));
        let calls = |program: &str| project.sh(&format!("./{program}")).replace("sm_90,sm_80", "sm_80,sm_90");
        assert_mentions(&calls("theirs"), &["launch _Z1kPi in sm_80,sm_90", "__cudaRegisterVar"]);
        assert_eq!(calls("app"), calls("theirs"));
        assert_eq!(calls("pulled"), calls("theirs"));
        assert_eq!(sass(&project, toolkit, "app"), sass(&project, toolkit, "theirs"));
    }
}

#[test]
fn a_kernel_that_only_plain_code_launches_is_kept() {
    let project = Project::recording(&["a", "plain"]);
    project.write("a.cu", format!("{CALLER}\n{CALLEE}"));
    project.write("plain.cpp", "void other(int *); extern \"C\" int cudaLaunchKernel(void *); extern \"C\" int plain() { return cudaLaunchKernel((void *)other); }");
    project.sh("$CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -rdc=true -c a.cu; FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS main.o plain.cpp a.o recorder.o -o app");
    assert_eq!(project.launches(), "_Z1kPi in sm_80; _Z5otherPi in sm_80");
}

#[test]
fn a_launch_from_the_device_brings_in_the_device_runtime() {
    let project = Project::with_shims();
    project.write(
        "a.cu",
        "__global__ void child() {} __global__ void parent() { child<<<1, 1>>>(); } int main() { parent<<<1, 1>>>(); }",
    );
    let nvcc = nvcc("$CUDA");
    project.sh(&format!("{nvcc} -rdc=true -c a.cu; {nvcc} a.o -o theirs; FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS a.o -o app; ./app; $FATLINK verify app"));
    assert_eq!(sass(&project, "$CUDA", "app"), sass(&project, "$CUDA", "theirs"));
}

#[test]
fn nvcc_and_clang_call_each_others_device_functions() {
    let project = Project::recording(&["a", "b", "whole"]);
    project.write("a.cu", format!("{CALLER}\n__device__ int g(int x) {{ return 2 * x; }}"));
    project.write("whole.cu", launcher("whole", "1", ""));
    let nvcc = nvcc("$CUDA");
    project.sh(&format!("{nvcc} -rdc=true -c a.cu; {nvcc} -c whole.cu"));
    for flags in ["", "-foffload-lto"] {
        project.cuda("b", "sm_80,sm_90", &launcher("b", "g(1)", &format!("__device__ int g(int); {CALLEE}")), flags);
        project
            .sh("FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS main.o a.o b.o whole.o recorder.o -o app; $FATLINK verify app");
        let launches = project.launches();
        assert!(launches.starts_with("_Z1kPi in sm_90,sm_80; k_b in sm_90,sm_80; k_whole in sm_80"), "{launches}");
    }
}

#[test]
fn ptx_is_compiled() {
    let project = Project::recording(&["a"]);
    project.write("a.cu", CALLER);
    project.write("f.cu", CALLEE);
    let compile = "$CUDA/bin/nvcc -ccbin g++ -rdc=true -c";
    let link = "FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS main.o a.o libf.a recorder.o -o app";
    project.sh(&format!(
        "{compile} -arch=sm_90 a.cu; {compile} -gencode arch=compute_80,code=compute_80 f.cu; ar rcs libf.a f.o; {link}"
    ));
    assert_eq!(project.launches(), "_Z1kPi in sm_90");
}

/// Each member says its name when it is loaded.
#[test]
fn every_rdc_member_of_an_archive_is_kept_as_by_nvcc() {
    let project = Project::recording(&["a"]);
    let announce = |name: &str| format!("static int announced = __builtin_puts(\"loaded {name}\");\n");
    project.write("a.cu", launcher("a", "1", ""));
    project.write(
        "plugin.cu",
        announce("plugin") + "int glue(); __global__ void solve() {} int run() { solve<<<1, 1>>>(); return glue(); }",
    );
    project.write("newer.cu", announce("newer") + "__device__ int unused() { return 1; }");
    project.write(
        "glue.cpp",
        announce("glue") + "extern \"C\" int b(); int glue() { return b(); } static int launched = b();",
    );
    project.write("plain.cpp", announce("plain"));
    project.cuda("b", "sm_80", &launcher("b", "1", ""), "");
    let compile = "$CUDA/bin/nvcc -ccbin g++ -dc";
    project.sh(&format!(
        "{compile} -arch=sm_80 a.cu plugin.cu; {compile} -arch=sm_90 newer.cu; g++ -c glue.cpp plain.cpp
         echo 'int b() {{ return 0; }}' | gcc -xc -c - -o no-b.o
         ar rcs libp.a plugin.o newer.o plain.o glue.o; ar rcs libb.a b.o
         $CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -dlink a.o libp.a -o dlink.o
         g++ dlink.o main.o a.o libp.a no-b.o recorder.o -o theirs"
    ));
    let loaded = |program: &str| {
        project.sh(&format!("./{program} | grep -e ^loaded -e ^__cudaRegisterFunction | grep -v k_b | sort"))
    };
    assert_mentions(&loaded("theirs"), &["loaded plugin", "loaded newer", "loaded glue", "solve"]);
    for linker in ["bfd", "gold", "lld", "mold"] {
        let link = format!("FATLINK_CUDA_PATH=$CUDA FATLINK_LINKER={linker} g++ -B$SHIMS");
        assert_eq!(project.ok(&format!("{link} main.o a.o -L. -lp -lb recorder.o -o app")).stderr, "");
        assert_eq!(loaded("app"), loaded("theirs"), "{linker}");
        // Only the plug-in leads to clang's kernel.
        assert_eq!(project.launches(), "k_b in sm_80; k_a in sm_80");
    }
    // Whoever runs nvcc -dlink has chosen the archives, and a program without CUDA gets none.
    let others = project.sh("$CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -dlink a.o -o own.o
         g++ -B$SHIMS own.o main.o a.o libp.a recorder.o -o app; ./app
         echo 'int main() {}' | g++ -B$SHIMS -xc++ - -L. -lp -o app; ./app");
    assert!(!others.contains("loaded"), "{others}");
}

#[test]
fn helpers_for_an_older_gpu_add_no_image() {
    let project = Project::recording(&["a"]);
    project.write("a.cu", CALLER);
    project.write("f.cu", "__device__ int step = 1; __device__ int f(int x) { return x + step; }");
    let linked = project
        .ok("$CUDA/bin/nvcc -ccbin g++ -dc -arch=sm_90 a.cu; $CUDA/bin/nvcc -ccbin g++ -dc -arch=sm_80 f.cu
         FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS main.o a.o f.o recorder.o -o app; $CUDA/bin/cuobjdump -lelf app");
    assert_eq!((linked.stderr.as_str(), linked.stdout.lines().count()), ("", 1));
    assert_eq!(project.launches(), "_Z1kPi in sm_90");
}

#[test]
fn a_shared_library_is_device_linked_from_its_static_twin() {
    let project = Project::recording(&["a", "mid"]);
    project.write("a.cu", CALLER);
    project.write("mid.cu", launcher("mid", "f(w)", &format!("__device__ int w; {CALLEE}")));
    project.sh("$CUDA/bin/nvcc -ccbin g++ -Xcompiler -fPIC -arch=sm_80 -dc a.cu mid.cu; ar rcs libtwin.a mid.o
         g++ -shared mid.o -o libmid.so; g++ -shared recorder.o -o librecorder.so
         $CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -dlink a.o libtwin.a -o dlink.o
         g++ dlink.o main.o a.o ./libmid.so libtwin.a ./librecorder.so -o theirs");
    let link =
        |inputs: &str| format!("FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS main.o a.o {inputs} ./librecorder.so -o app");
    for linker in ["bfd", "gold", "lld", "mold"] {
        let linked =
            project.ok(&format!("FATLINK_LINKER={linker} {}", link("-Wl,--gc-sections ./libmid.so libtwin.a")));
        assert_eq!(linked.stderr, "");
        assert_eq!(project.launches(), "_Z1kPi in sm_80; k_mid in sm_80", "{linker}");
        assert_eq!(project.sh("./app"), project.sh("./theirs"), "{linker}");
        assert_eq!(project.sh("nm app | grep ' mid$' | tr -d ' 0'"), "Umid");
    }
    assert_eq!(sass(&project, "$CUDA", "app"), sass(&project, "$CUDA", "theirs"));

    project.write("a.cu", launcher("a", "1", ""));
    project.sh("cp a.o caller.o; $CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -dc a.cu");
    assert_mentions(&project.fails(&link("./libmid.so")), &["libmid.so: it has relocatable", "help: add a static"]);
    let wrong_order = link("libtwin.a -Wl,--no-as-needed ./libmid.so");
    assert_mentions(&project.fails(&wrong_order), &["libtwin.a(mid.o)", "before its static twin"]);

    // A library that has had its device link registers itself, and the twin only lends its functions.
    project.sh("FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS -shared mid.o ./librecorder.so -o libmid.so; mv caller.o a.o");
    assert_eq!(project.ok(&link("./libmid.so libtwin.a")).stderr, "");
    assert_eq!(project.launches(), "_Z1kPi in sm_80; k_mid in sm_80");

    // A variable that is written cannot be lent.
    project.write("a.cu", launcher("a", "++w", "extern __device__ int w;"));
    project.sh("$CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -dc a.cu");
    assert_mentions(&project.fails(&link("./libmid.so libtwin.a")), &["libtwin.a(mid.o)", "own copy of `w`"]);
}

#[test]
fn a_kernel_that_only_an_lto_object_names_is_kept() {
    let project = Project::recording(&["a"]);
    project.write("k.cu", "__global__ void k(int *p) { *p = 1; }");
    project.write("a.cpp", "void k(int *); extern \"C\" int a() { k(0); return 0; }");
    project.sh("$CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -dc k.cu; g++ -O1 -flto -c a.cpp
        FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS -flto main.o a.o k.o recorder.o -o app");
    assert_mentions(&project.sh("$CUDA/bin/cuobjdump -res-usage app"), &["_Z1kPi"]);
}

#[test]
fn the_manuals_commands_run() {
    let project = Project::new();
    project.write("app.cu", format!("{CALLER}\nint main() {{ return a(); }}"));
    project.write("solver.cu", CALLEE);
    let commands = blocks("docs/reference/nvcc.md", "shell").concat().replace("lib64", "lib");
    project.sh(&format!("export CUDA_PATH=$CUDA PATH=$CUDA/bin:${{FATLINK%/*}}:$PATH\n{commands}\nfatlink verify app"));
}
