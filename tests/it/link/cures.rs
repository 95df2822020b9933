//! Each row of the table of cures: the link fails and names the cure, which is then applied and works.

use super::*;
use crate::support::*;

const GCC: &str = "g++ -B$SHIMS -Wl,--fatlink-cuda-path=$CUDA -shared -o out.so";
const CUDART: &str = "-L$CUDA/targets/x86_64-linux/lib -lcudart";
const NVCC: &str = "bin/nvcc -ccbin g++ -Xcompiler -fPIC -arch=sm_80 -dc";

#[track_caller]
fn assert_cures(project: &Project, failing: &str, words: &[&str], cured: &str) {
    assert_mentions(&project.fails(failing), words);
    project.sh(&format!("{cured}; $FATLINK verify out.so"));
}

#[test]
fn a_function_in_a_shared_library_or_a_linked_archive() {
    let project = Project::with_shims();
    project.hip("a", "gfx90a", &launcher("a", "twice(*p)", "__device__ int twice(int);"));
    for (attribute, doubt) in [("__attribute__((noinline))", " has it, but "), ("", ": ")] {
        let source =
            launcher("b", "twice(*p)", &format!("__device__ {attribute} int twice(int x) {{ return 2 * x; }}"));
        project.write("b.hip", source);
        project.sh(&format!(
            "{HIP} -O2 --offload-arch=gfx90a -c b.hip; {GCC} b.o; mv out.so libb.so
             gcc -B$SHIMS -r b.o -o linked.o; ar rcs liblinked.a linked.o; ar rcs libplain.a b.o"
        ));
        let cured = format!("{GCC} a.o libplain.a");
        assert_cures(
            &project,
            &format!("{GCC} a.o ./libb.so"),
            &[&format!("libb.so{doubt}device code cannot call"), "static library"],
            &cured,
        );
        assert_cures(
            &project,
            &format!("{GCC} a.o liblinked.a"),
            &[&format!("liblinked.a(linked.o){doubt}"), "before `-r`"],
            &cured,
        );
    }
}

/// Debian has no GPU build of the runtime, so a library with the one function stands in for it.
#[test]
fn fortrans_runtime() {
    let project = Project::with_shims();
    project.hip("a", "gfx90a", &launcher("a", "_FortranAAssign()", "extern \"C\" __device__ int _FortranAAssign();"));
    project.sh("echo 'int _FortranAAssign(void) { return 1; }' | clang-22 -xc --target=amdgcn-amd-amdhsa -nogpulib -flto -c - -o assign.o
                mkdir gpu; $LLVM/llvm-ar rcs gpu/libflang_rt.runtime.a assign.o");
    let link = format!("{LINK} -shared a.o -o out.so");
    let cure = "-Xoffload-linker -lflang_rt.runtime";
    assert_cures(&project, &link, &["Fortran's runtime", cure], &format!("{link} {cure} -Xoffload-linker -Lgpu"));
}

#[test]
fn the_vendors_device_libraries() {
    let project = Project::with_shims();
    for (compile, function, cure, place) in [
        (
            format!("{HIP} --offload-arch=gfx90a"),
            "__ocml_cosh_f32",
            "--rocm-device-lib-path=",
            "$DEPS/rocm-libs/lib/amdgcn/bitcode",
        ),
        (format!("{CUDA} --offload-arch=sm_80"), "__nv_coshf", "--cuda-path=", "$CUDA"),
    ] {
        project.write(
            "a.cpp",
            launcher("a", &format!("{function}(*p)"), &format!("extern \"C\" __device__ float {function}(float);")),
        );
        let cured = format!("{} {cure}{place} -c a.cpp; {GCC} a.o", compile.replace("-nogpulib", ""));
        assert_cures(
            &project,
            &format!("{compile} -c a.cpp; {GCC} a.o"),
            &[function, "without -nogpulib", cure],
            &cured,
        );
    }
}

#[test]
fn instrumentation() {
    let project = Project::with_shims();
    project.write("a.hip", launcher("a", "1", ""));
    let build = |flags: &str| format!("{HIP} --offload-arch=gfx90a {flags} -finstrument-functions -c a.hip; {GCC} a.o");
    assert_cures(&project, &build(""), &["a.o needs `__cyg_profile_func_", "-Xarch_host"], &build("-Xarch_host"));
}

#[test]
fn an_object_from_a_newer_cuda() {
    let project = Project::with_shims();
    project.write("a.cu", launcher("a", "twice(*p)", "__device__ int twice(int);"));
    project.write("b.cu", "__device__ int twice(int x) { return 2 * x; }");
    let (newer, link) = ("$DEPS/cuda13/nvidia/cu13", format!("{GCC} a.o b.o {CUDART}"));
    for compile in ["", "-dlto"] {
        project.sh(&format!("$CUDA/{NVCC} {compile} a.cu; {newer}/{NVCC} {compile} b.cu"));
        let cured = format!("{link} -Wl,--fatlink-cuda-path={newer}");
        assert_cures(&project, &link, &["b.o", "newer CUDA", "-Wl,--fatlink-cuda-path="], &cured);
    }
}

#[test]
fn launch_bounds_against_a_callees_registers() {
    let project = Project::with_shims();
    project.write(
        "a.cu",
        launcher("a", "heavy(p)", "__device__ int heavy(volatile int *);")
            .replace("void", "void __launch_bounds__(1024, 2)"),
    );
    project.write(
        "b.cu",
        "__device__ int heavy(volatile int *p) { int v[100]; for (int i = 0; i < 100; i++) v[i] = p[i];
           for (int i = 0; i < 100; i++) p[i] = v[i]; return 0; }",
    );
    let link = format!("{GCC} a.o b.o {CUDART}");
    let words = ["max regcount of 32", "__launch_bounds__", "-maxrregcount="];
    assert_cures(
        &project,
        &format!("$CUDA/{NVCC} a.cu b.cu; {link}"),
        &words,
        &format!("$CUDA/{NVCC} -maxrregcount=32 b.cu; {link}"),
    );
}

#[test]
fn a_kernel_of_clangs_that_another_file_launches() {
    let project = Project::with_shims();
    project.write("a.cu", "__global__ void fill(int *p) { *p = 4; }");
    project.write("b.cu", "__global__ void fill(int *); void b() { fill<<<1, 1>>>(0); }");
    let build = |flags: &str| format!("{CUDA} --offload-arch=sm_80 {flags} -c a.cu b.cu; {GCC} a.o b.o {CUDART}");
    assert_cures(&project, &build(""), &["fill(int", "-foffload-lto"], &build("-foffload-lto"));
}

#[test]
fn the_hosts_lto_on_nvccs_objects() {
    let project = Project::with_shims();
    project.write("a.cu", launcher("a", "1", ""));
    project.write("b.cu", launcher("b", "1", ""));
    let build = |flags: &str| format!("$CUDA/{NVCC} -Xcompiler {flags} a.cu b.cu; {GCC} -flto a.o b.o {CUDART}");
    let words = ["a.o", "b.o", "-Xcompiler -fno-lto"];
    assert_mentions(&project.fails(&build("-flto")), &words);
    assert_cures(&project, &build("-flto,-ffat-lto-objects"), &words, &build("-flto,-ffat-lto-objects,-fno-lto"));
}

#[test]
fn one_module_id_in_two_objects_of_nvccs() {
    let project = Project::with_shims();
    project
        .write("k.cu", "template <int N> __global__ void k(int *p) { *p = N; } template __global__ void k<OP>(int *);");
    project.sh(&format!("$CUDA/{NVCC} -DOP=1 -frandom-seed=1 k.cu -o a.o"));
    let build = |seed: u32| format!("$CUDA/{NVCC} -DOP=2 -frandom-seed={seed} k.cu -o b.o; {GCC} a.o b.o {CUDART}");
    assert_cures(&project, &build(1), &["a.o and b.o have the same module ID", "-frandom-seed="], &build(2));
    // A member that is a copy of an object is no second module.
    project.sh("ar rcs liba.a a.o; FATLINK_CUDA_PATH=$CUDA $FATLINK dlink a.o b.o liba.a");
}

#[test]
fn a_gpu_that_the_device_runtime_lacks() {
    let project = Project::with_shims();
    project.write("a.cu", "__global__ void leaf() {} __global__ void root() { leaf<<<1, 1>>>(); }");
    let build = |gpu: &str| format!("$CUDA/{} a.cu; {GCC} a.o {CUDART}", NVCC.replace("sm_80", gpu));
    assert_cures(&project, &build("sm_87"), &["libcudadevrt.a", "sm_86, sm_89", "one of those GPUs"], &build("sm_86"));
}

#[test]
fn one_compilation_unit_id_from_clang_19() {
    let project = Project::with_shims();
    project.write("k.h", "static __global__ void k() {}\n");
    for name in ["a", "b"] {
        project.write(&format!("{name}.hip"), format!("#include \"k.h\"\nvoid *{name}() {{ return (void *)k; }}\n"));
    }
    let build = |flag: &str| {
        format!(
            "for n in a b; do {} --offload-arch=gfx90a {flag}$n -c $n.hip; done; {GCC} a.o b.o",
            HIP.replace("22", "19")
        )
    };
    assert_cures(&project, &build("-cuid="), &["-Xclang -cuid=NAME"], &build("-Xclang -cuid="));
}
