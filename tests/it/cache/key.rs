//! Each part of the key is changed alone, and must cost a relink. What is not in the key must not.

use super::*;
use crate::support::{OPENMP, REAL_HIP, assert_mentions};

const CALLER: &str = "__device__ int value(); __global__ void k(int *p) { *p = value(); }";

/// Fills the cache, sees a hit, makes the change, and sees a miss. Gives whether the output changed.
#[track_caller]
fn relinks_after(project: &Project, link: &str, change: impl FnOnce()) -> bool {
    project.sh(link);
    assert_hit(project, link);
    let before = project.read("out.so");
    change();
    assert_miss(project, link);
    project.read("out.so") != before
}

fn run<'p>(project: &'p Project, script: &'p str) -> impl FnOnce() + 'p {
    move || drop(project.sh(script))
}

#[test]
fn the_output_is_the_same_with_the_cache_off_cold_and_warm() {
    let project = hip_project("gfx90a");
    project.cuda("c", "sm_80", KERNEL.replace(" k(", " c(").as_str(), "");
    project.openmp_kernel("o", "DEV(1)", "");
    let link = "CUDA_PATH=$CUDA ./link k.o c.o o.o";
    project.sh(&format!("FATLINK_CACHE=off {link}; test ! -e cache; mv out.so off.so"));
    assert_eq!(jobs(&verbose(&project, link), "cache miss"), 3);
    project.sh("cmp off.so out.so; rm out.so");
    assert_hit(&project, link);
    project.sh("cmp off.so out.so");
}

#[test]
fn host_code_folders_times_and_job_counts_are_not_in_the_key() {
    let project = hip_project("gfx90a");
    project.write("versions", "{ global: *; };");
    let link = "./link k.o -Xoffload-linker --version-script=$PWD/versions -Xoffload-linker -L$PWD";
    assert_miss(&project, link);
    project.sh("mkdir other; cp k.o link versions other; echo 'int edited;' | gcc -c -x c - -o other/host.o");
    assert_hit(&project, &format!("cd other; UNRELATED=1 TMPDIR=$PWD FATLINK_JOBS=7 {link} host.o"));
}

#[test]
fn programs_with_the_same_device_code_share_an_entry_under_gcc() {
    let project = hip_project("gfx90a");
    project.sh("gcc -fPIC -c $FIXTURES/recorder/recorder.c; cp -a $SHIMS other-shims");
    assert_miss(&project, "gcc -B$SHIMS -shared k.o recorder.o -o one.so");
    let log = verbose(&project, "gcc -B$PWD/other-shims -shared k.o recorder.o -o two.so");
    assert_eq!(jobs(&log, "cache hit"), 1, "{log}");
}

#[test]
fn device_code() {
    let project = hip_project("gfx90a");
    assert!(relinks_after(&project, LINK, || project.hip("k", "gfx90a", &KERNEL.replace('1', "2"))));
}

#[test]
fn options_and_environment() {
    let project = hip_project("gfx90a");
    assert_miss(&project, LINK);
    assert_miss(&project, "./link k.o -Xoffload-linker --lto-O1");
    assert_miss(&project, "./link k.o -Xoffload-linker --lto-O3");
    assert_miss(&project, "LLD_VERSION=one ./link k.o");
    assert_miss(&project, "LLD_VERSION=two ./link k.o");
    assert_hit(&project, LINK);
}

/// Changes one byte of the padding at a file's end, in place, and keeps its size and its modification time.
fn tamper(project: &Project, file: &str) {
    let at = project.path(file).metadata().unwrap().len() - 10_000;
    project.sh(&format!(
        "touch -r {file} then; printf x | dd of={file} bs=1 seek={at} conv=notrunc; touch -r then {file}"
    ));
    let_files_settle();
}

/// Only the digests of files that are two seconds old are remembered, and those are the ones that could go stale.
fn let_files_settle() {
    thread::sleep(Duration::from_millis(2100));
}

#[test]
fn the_linker_and_the_libraries_that_it_loads() {
    let project = hip_project("gfx90a");
    use_own_llvm(&project);
    project.sh("rm llvm/bin/ld.lld; cp $LLVM/lld llvm/bin/ld.lld; mkdir libs
        cp $(ldd $LLVM/lld | awk '/libzstd/ { print $3 }') libs; truncate -s +20000 llvm/bin/ld.lld libs/*");
    let_files_settle();
    relinks_after(&project, LINK, || tamper(&project, "llvm/bin/ld.lld"));
    let link = "LD_LIBRARY_PATH=$PWD/libs ./link k.o";
    assert_miss(&project, link);
    relinks_after(&project, link, || tamper(&project, "libs/libzstd.so.1"));
}

#[test]
fn nvidias_tools() {
    let project = hip_project("gfx90a");
    project.cuda("c", "sm_80", KERNEL, "-foffload-lto");
    project.sh("mkdir -p cuda/bin; ln -s $CUDA/{include,lib,nvvm,targets} cuda");
    let tool = |name: &str, note: &str| {
        program(&project, &format!("cuda/bin/{name}"), &format!("exec \"$CUDA\"/bin/{name} \"$@\" # {note}"));
    };
    tool("ptxas", "old");
    tool("nvlink", "old");
    let link = "FATLINK_CACHE_SCRIPT_ID=1 FATLINK_CUDA_PATH=$PWD/cuda ./link c.o";
    relinks_after(&project, link, || tool("ptxas", "new"));
    tool("nvlink", "new");
    assert_miss(&project, link);
}

#[test]
fn a_tool_that_is_a_script_is_cached_only_under_an_identity() {
    let project = hip_project("gfx90a");
    before_device_linker(&project, "echo ran >>TOP/calls");
    project.sh("sed -i /FATLINK_CACHE_SCRIPT_ID/d link");
    for shown in ["FATLINK_VERBOSE", "FATLINK_EXPLAIN"] {
        let log = project.ok(&format!("{shown}=1 {LINK}")).stderr;
        assert_mentions(&log, &["not cached: ", "ld.lld is a script", "--fatlink-cache-script-id"]);
    }
    let link = "./link k.o -Wl,--fatlink-cache-script-id=one";
    relinks_after(&project, link, || before_device_linker(&project, "echo ran again >>TOP/calls"));
    assert_miss(&project, "FATLINK_CACHE_SCRIPT_ID=two ./link k.o");
    assert_eq!(lines(&project, "calls").len(), 5);
}

#[test]
fn a_compiled_launcher_is_cached_only_under_an_identity() {
    let project = hip_project("gfx90a");
    before_device_linker(&project, "echo ran >>TOP/calls");
    project.write("launcher.c", "#include <unistd.h>\nint main(int n, char **words) { return execv(REAL, words); }");
    project.sh(r#"sed -i /FATLINK_CACHE_SCRIPT_ID/d link; mv llvm/bin/ld.lld real
        gcc -DREAL="\"$PWD/real\"" launcher.c -o llvm/bin/ld.lld"#);
    for _ in 0..2 {
        assert_mentions(&verbose(&project, LINK), &["not cached: ", "ld.lld may be a launcher"]);
    }
    assert_miss(&project, "FATLINK_CACHE_SCRIPT_ID=one ./link k.o");
    assert_hit(&project, "FATLINK_CACHE_SCRIPT_ID=one ./link k.o");
    assert_eq!(lines(&project, "calls").len(), 3);
}

#[test]
fn every_linker_of_the_cpu_device_is_known_to_be_itself() {
    let project = Project::with_shims();
    project.openmp_kernel("k", "1", "");
    for linker in ["bfd", "gold", "mold"] {
        let link = format!("gcc -B$SHIMS -fuse-ld=lld -shared k.o -Xlinker -Xoffload=device,-fuse-ld={linker}");
        project.sh(&link);
        assert_eq!(jobs(&verbose(&project, &link), "cache hit"), 1, "{linker}");
    }
}

#[test]
fn a_library_that_is_found_by_search() {
    let project = hip_project("gfx90a");
    project.hip("k", "gfx90a", CALLER);
    let library = |folder: &str, value: u32| {
        project.write("value.cpp", format!("int value() {{ return {value}; }}"));
        project.sh(&format!(
            "clang-22 --target=amdgcn-amd-amdhsa -mcpu=gfx90a -nogpulib -flto -c value.cpp
            mkdir -p {folder}; $LLVM/llvm-ar rcs {folder}/libvalue.a value.o"
        ));
    };
    library("second", 1);
    let link = "./link k.o -Xoffload-linker -Lfirst -Xoffload-linker -Lsecond -Xoffload-linker -lvalue";
    assert!(relinks_after(&project, link, || library("second", 2)));
    assert!(relinks_after(&project, link, || library("first", 3)));
}

#[test]
fn a_shared_library_of_the_cpu_device() {
    let project = Project::with_shims();
    project.openmp_kernel("k", "value()", "int value(void);");
    let library = |flags: &str| {
        project.sh(&format!("echo 'int value(void) {{ return 1; }}' | gcc -shared -x c - -o libvalue.so {flags}"));
    };
    library("-Wl,-soname,one.so");
    let link =
        format!("{OPENMP} -B$SHIMS -fuse-ld=lld -shared k.o -Xoffload-linker -L. -Xoffload-linker -lvalue -o out.so");
    assert!(relinks_after(&project, &link, || library("-Wl,-soname,two.so")));
}

#[test]
fn scripts_and_what_they_include() {
    let project = hip_project("gfx90a");
    project.write("outer.ld", "outer = 1; INCLUDE inner.ld");
    project.write("scripts/inner.ld", "inner = 1;");
    project.write("versions", "A { global: *; };");
    let link =
        "./link k.o -Xoffload-linker -Lscripts -Xoffload-linker outer.ld -Xoffload-linker --version-script=versions";
    assert!(relinks_after(&project, link, run(&project, "sed -i s/1/2/ outer.ld")));
    assert!(relinks_after(&project, link, run(&project, "sed -i s/1/2/ scripts/inner.ld")));
    assert!(relinks_after(&project, link, run(&project, "sed -i s/A/B/ versions")));
}

#[test]
fn a_response_file() {
    let project = hip_project("gfx90a");
    project.write("options", "--defsym=mark=1");
    assert!(relinks_after(&project, "./link k.o -Xoffload-linker @options", run(&project, "sed -i s/1/2/ options")));
}

#[test]
fn a_pass_plug_in_and_its_library() {
    let project = hip_project("gfx90a");
    project.write(
        "plugin.c",
        "struct info { unsigned api; const char *name, *version; void (*add)(void *); void *before_codegen; };
        void add(void *);
        struct info llvmGetPassPluginInfo(void) { return (struct info){2, \"test\", VERSION, add}; }",
    );
    let helper = |body: &str| {
        drop(project.sh(&format!("echo 'void add(void *p) {{}} {body}' | gcc -shared -x c - -o libadd.so")))
    };
    let plugin = |version: u32| {
        project.sh(&format!(
            "gcc -shared -fPIC -DVERSION='\"{version}\"' plugin.c -L. -ladd -Wl,-rpath,$PWD -o plugin.so"
        ));
    };
    helper("");
    plugin(1);
    for option in ["--load-pass-plugin=plugin.so", "--load-pass-plugin -Xoffload-linker plugin.so"] {
        let log = verbose(&project, &format!("./link k.o -Xoffload-linker {option}"));
        assert_mentions(&log, &["not cached: ", "plugin.so is a plug-in", "--fatlink-cache-script-id"]);
    }
    let link = "FATLINK_CACHE_SCRIPT_ID=one ./link k.o -Xoffload-linker --load-pass-plugin=plugin.so";
    relinks_after(&project, link, || plugin(2));
    relinks_after(&project, link, || helper("int more;"));
}

#[test]
fn a_profile() {
    let project = hip_project("gfx90a");
    project.write("samples", "_Z1kPi:100:1\n 1: 100\n");
    let link = "./link k.o -Xoffload-linker --lto-sample-profile=samples";
    relinks_after(&project, link, run(&project, "sed -i s/100/200/ samples"));
}

#[test]
fn a_job_with_another_effect_is_run_every_time() {
    let project = hip_project("gfx90a");
    for _ in 0..2 {
        let log =
            verbose(&project, "rm -f device.map; ./link k.o -Xoffload-linker -Map=device.map; test -s device.map");
        assert_eq!(jobs(&log, "not cached"), 1, "{log}");
    }
}

#[test]
fn a_result_is_not_stored_if_a_file_changed_while_the_job_ran() {
    let project = hip_project("gfx90a");
    project.write("versions", "A { global: *; };");
    // The linker reads B, and afterwards the file is as it was when the key was made.
    use_own_llvm(&project);
    let rewrite = |name| format!("echo '{name} {{ global: *; }};' >TOP/versions");
    program(&project, "llvm/bin/ld.lld", &format!("{}; $LLVM/ld.lld \"$@\"; {}", rewrite("B"), rewrite("A")));
    project.sh("echo 'A { global: *; };' >versions");
    let link = "./link k.o -Xoffload-linker --version-script=versions";
    assert_mentions(&verbose(&project, link), &["not cached", "versions changed during the link"]);
    assert_miss(&project, link);
}

#[test]
fn warnings_are_replayed_with_the_names_of_this_link() {
    let project = hip_project("gfx90a");
    project.write("order", "no_such_symbol\n");
    before_device_linker(&project, "echo warning: _Z1kPi in unit-0.bc >&2");
    let link = "-Xoffload-linker --symbol-ordering-file=order";
    let cold = project.ok(&format!("./link k.o {link}")).stderr;
    assert_mentions(&cold, &["warning: k(int*) in k.o", "no_such_symbol"]);
    let warm = verbose(
        &project,
        &format!("mkdir other; cp k.o other/renamed.o; cp order other; cd other; ../link renamed.o {link}"),
    );
    assert_eq!(jobs(&warm, "cache hit"), 1, "{warm}");
    assert_mentions(&warm, &["warning: k(int*) in renamed.o", "no_such_symbol"]);
}

#[test]
fn the_variables_of_runtimes_and_of_other_vendors_are_not_in_the_key() {
    let project = hip_project("gfx90a");
    assert_miss(&project, LINK);
    let variables =
        "CUDA_ROOT=1 CUDA_LAUNCH_BLOCKING=1 HIP_LAUNCH_BLOCKING=1 AMD_LOG_LEVEL=1 NVLINK_X=1 LLVM_PROFILE_FILE=x";
    assert_hit(&project, &format!("{variables} {LINK}"));
}

#[test]
fn a_file_that_device_assembly_includes() {
    let project = hip_project("gfx90a");
    let blob = project.path("blob");
    project.hip(
        "k",
        "gfx90a",
        &format!(r#"__global__ void k() {{ asm volatile(".INCBIN \"{}\""); }}"#, blob.display()),
    );
    for content in ["first 8b", "then 8by"] {
        project.write("blob", content);
        assert_mentions(&verbose(&project, LINK), &["not cached: the assembly in k.o includes a file"]);
        project.sh(&format!("grep -qa '{content}' out.so"));
    }
}

#[test]
fn a_linker_that_appears_on_an_unchanged_path() {
    let project = Project::with_shims();
    project.openmp_kernel("k", "1", "");
    let link = format!(
        "mkdir -p bin; PATH=$PWD/bin:$PATH {OPENMP} -B$SHIMS -fuse-ld=lld -shared k.o -Xlinker -Xoffload=device,-fuse-ld=gold -o out.so"
    );
    project.sh(&link);
    assert_eq!(jobs(&verbose(&project, &link), "cache hit"), 1);
    program(&project, "bin/ld.gold", "exec /usr/bin/ld.gold \"$@\" --defsym=from_the_new_linker=1");
    project.sh(&format!("{link}; grep -qa from_the_new_linker out.so"));
}

#[test]
fn a_flag_that_is_given_a_file_to_write() {
    let project = hip_project("gfx90a");
    for _ in 0..2 {
        project.sh("rm -f gc.txt; ./link k.o -Xoffload-linker --gc-sections -Xoffload-linker --print-gc-sections=gc.txt; test -e gc.txt");
    }
}

#[test]
fn an_edit_to_a_unit_that_gives_the_image_nothing_hits_under_debug() {
    let project = hip_project("gfx942");
    let compile = |name: &str, source: &str| {
        project.write(&format!("{name}.hip"), source);
        project.sh(&format!("{REAL_HIP} -g --offload-arch=gfx942 -c {name}.hip"));
    };
    let host = |n: u32| {
        format!(
            "__global__ void k(int *); __host__ __device__ int unused() {{ return {n}; }} void go() {{ k<<<1, {n}>>>(0); }}"
        )
    };
    compile("k", KERNEL);
    compile("host", &host(1));
    assert_miss(&project, "./link host.o k.o");
    compile("host", &host(2));
    assert_hit(&project, "./link host.o k.o");
}

#[test]
fn a_unit_without_kernels_stays_if_it_changes_the_image() {
    let project = hip_project("gfx90a");
    project.hip("k", "gfx90a", &format!("__attribute__((weak)) __device__ int value() {{ return 1; }} {CALLER}"));
    let sources = [
        "__device__ int value() { return 2; }",
        "__attribute__((weak)) __device__ int value() { return 2; }",
        "__device__ int variable;",
        "__attribute__((used)) __device__ int kept() { return 2; }",
        "__attribute__((section(\".mine\"))) __device__ void placed() {}",
        "extern \"C\" __device__ void *memcpy(void *to, const void *, __SIZE_TYPE__) { return to; }",
    ];
    for source in sources {
        project.hip("other", "gfx90a", source);
        assert_mentions(
            &project.ok("FATLINK_DRY_RUN=1 FATLINK_EXPLAIN=1 ./link other.o k.o").stderr,
            &["gfx90a links other.o"],
        );
    }
    project.hip("other", "gfx90a", "__device__ int twice() { return 2; }");
    project.hip("again", "gfx90a", "__device__ int twice() { return 3; }");
    assert_mentions(&project.fails("./link k.o other.o again.o"), &["duplicate symbol"]);
}
