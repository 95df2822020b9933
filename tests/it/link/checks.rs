use super::*;
use crate::support::*;

#[test]
fn a_kernel_that_some_targets_lack_is_an_error_unless_the_build_names_them() {
    let project = Project::recording(&["a", "b"]);
    project.hip_kernel("a", "gfx90a,gfx942");
    project.hip_kernel("b", "gfx90a");
    let link = format!("ar rcs libb.a b.o; {LINK} main.o a.o libb.a recorder.o -o app");
    assert_mentions(&project.fails(&link), &["libb.a(b.o)", "k_b", "--offload-arch=gfx942", "--no-offload=gfx942"]);
    let link = format!("{link} --offload-arch=gfx90a,gfx942");
    assert_mentions(&project.ok(&link).stderr, &["warning", "libb.a(b.o)", "k_b", "gfx942", "--offload-arch=gfx942"]);
    project.sh("rm app");
    assert_mentions(&project.fails(&format!("{link} -Wl,--fatal-warnings")), &["error", "k_b"]);
    assert!(!project.path("app").exists());
    assert_eq!(project.ok(&format!("{link} -Wl,--fatal-warnings,--fatlink-check=off")).stderr, "");
}

#[test]
fn what_no_image_has_is_an_error() {
    let project = Project::recording(&[]);
    let source = "#ifndef __HIP_DEVICE_COMPILE__\nnamespace solver { __global__ void step(float *) {} __device__ int residual; }\n#endif\n";
    project.hip("hidden", "gfx90a,gfx942", source);
    let message = project.fails(&format!("{LINK} main.o hidden.o recorder.o -o app"));
    assert_mentions(&message, &["hidden.o", "solver::step(float*)", "solver::residual", "__HIP_DEVICE_COMPILE__"]);
    assert!(!project.path("app").exists());
    project.sh(&format!("FATLINK_CHECK=off {LINK} main.o hidden.o recorder.o -o app"));
}

#[test]
fn an_object_that_lost_its_device_code_is_named() {
    let project = Project::recording(&["a"]);
    project.openmp_kernel("a", "1", "");
    let message = project
        .fails(&format!("$LLVM/llvm-objcopy -R .llvm.offloading a.o bare.o; {LINK} main.o bare.o recorder.o -o app"));
    assert_mentions(&message, &["bare.o", "target region in a, line", "no device code"]);
}

#[test]
fn valid_programs_get_no_message() {
    let project = Project::recording(&[]);
    let gpu = "template <int N> __global__ void shared_kernel() {}\nstatic __global__ void private_kernel() {}\n\
               static __device__ int private_variable; inline __device__ int inline_variable; extern __device__ int elsewhere;\n\
               __constant__ int UNUSED[4]; __device__ int EMPTY[0]; namespace { __global__ void nameless() {} }\n\
               void *USE() { shared_kernel<1><<<1, 1>>>(); private_kernel<<<1, 1>>>(); nameless<<<1, 1>>>();\n\
               return UNUSED[0] ? &private_variable : UNUSED[1] ? &elsewhere : &inline_variable; }\n";
    let unit = |index: usize| {
        let own = gpu.replace("UNUSED", &format!("unused{index}")).replace("EMPTY", &format!("empty{index}"));
        own.replace("USE", &format!("use{index}")) + if index == 0 { "__device__ int elsewhere;" } else { "" }
    };
    let link =
        |objects: &str| project.ok(&format!("{LINK} -O2 --cuda-path=$CUDA main.o {objects} recorder.o -o app")).stderr;
    for index in 0..2 {
        project.hip(&format!("h{index}"), "gfx90a", &unit(index));
        project.cuda(&format!("c{index}"), "sm_80", &unit(index), "-O2");
        project.cuda(&format!("l{index}"), "sm_80", &unit(index), "-O2 -foffload-lto");
    }
    for objects in ["h0.o h1.o", "c0.o c1.o", "l0.o l1.o"] {
        assert_eq!(link(objects), "", "{objects}");
    }

    let region = "int r; \n#pragma omp target map(from: r)\n r = 1; return r;";
    project.write("k.h", format!("#pragma omp requires unified_shared_memory\ninline int one() {{ {region} }}\nstatic int two() {{ {region} }}\ntemplate <int N> int many() {{ {region} }}\n"));
    for name in ["a", "b"] {
        let globals = on_device(&format!("int {name}_global; static int file_static;"))
            + &format!("int {name}_linked;\n#pragma omp declare target link({name}_linked)\n");
        project.openmp(
            &format!("{name}.cpp"),
            &format!("#include \"k.h\"\n{globals}int {name}() {{ return one() + two() + many<4>() + file_static; }}"),
            "-O2 -fno-exceptions",
        );
    }
    assert_eq!(link("a.o b.o"), "");
}

#[test]
fn two_objects_with_one_cuid_are_both_named() {
    let project = Project::recording(&[]);
    for name in ["one", "two"] {
        project.write(
            &format!("{name}.cpp"),
            format!(
                "static __global__ void k(int *p) {{ *p = sizeof \"{name}\"; }} void {name}() {{ k<<<1, 1>>>(0); }}"
            ),
        );
    }
    for compile in [format!("{HIP} --offload-arch=gfx90a"), format!("{CUDA} --offload-arch=sm_80")] {
        project.sh(&format!("{compile} -cuid=same -c one.cpp; {compile} -cuid=same -c two.cpp"));
        let message = project.fails(&format!("{LINK} --cuda-path=$CUDA main.o one.o two.o recorder.o -o app"));
        assert_mentions(&message, &["one.o", "two.o", "-cuid=", "-fuse-cuid="]);
    }
}

#[test]
fn a_host_and_a_device_that_disagree_on_the_cuid_are_reported() {
    let project = Project::recording(&[]);
    project.write("k.hip", "static __global__ void solve() {} void launch() { solve<<<1, 1>>>(); }");
    let message = project.fails(&format!(
        "for id in x y; do {HIP} --offload-arch=gfx90a -cuid=$id -c k.hip -o $id.o; done
         $LLVM/llvm-objcopy --dump-section .llvm.offloading=device y.o
         $LLVM/llvm-objcopy --update-section .llvm.offloading=device x.o mixed.o
         {LINK} main.o mixed.o recorder.o -o app"
    ));
    assert_mentions(&message, &["mixed.o", "solve()", "disagree", "-cuid="]);
}

#[test]
fn a_missing_device_function_is_explained_in_the_users_terms() {
    let project = Project::recording(&["a"]);
    let link = |objects: &str| project.fails(&format!("{LINK} --cuda-path=$CUDA main.o {objects} recorder.o -o app"));
    let caller = launcher("a", "flux(1)", "__device__ int flux(int);");
    project.hip("a", "gfx90a,gfx942", &caller);
    project.hip("narrow", "gfx90a", "__device__ int flux(int x) { return x; }");
    project.hip("host", "gfx90a,gfx942", "int flux(int x) { return x; }");
    project.sh("ar rcs libsolver.a a.o; ar rcs libflux.a narrow.o");
    assert_mentions(
        &link("libsolver.a libflux.a"),
        &["libsolver.a(a.o)", "flux(int)", "libflux.a(narrow.o)", "--offload-arch=gfx942"],
    );
    assert_mentions(&link("a.o host.o"), &["host.o defines it for the host only"]);
    for flags in ["", "-foffload-lto"] {
        project.cuda("solver", "sm_80", &caller, flags);
        let message = link("solver.o");
        assert_mentions(&message, &["solver.o needs `flux(int)`", "sm_80"]);
        assert!(!message.contains("/tmp") && !message.contains("unit-") && !message.contains("lto."), "{message}");
    }
}

#[test]
fn amd_features_add_up_in_any_order() {
    let project = Project::recording(&["a", "b", "c"]);
    project.hip_kernel("a", "gfx906:xnack+");
    project.hip_kernel("b", "gfx906:sramecc+");
    project.hip_kernel("c", "gfx9-generic");
    for order in ["a.o b.o c.o", "c.o b.o a.o"] {
        assert_eq!(project.ok(&format!("{LINK} main.o {order} recorder.o -o app")).stderr, "");
        assert_eq!(
            project.launches(),
            ["a", "b", "c"].map(|name| format!("k_{name} in gfx906:sramecc+:xnack+")).join("; ")
        );
    }
}

#[test]
fn an_object_merged_from_different_targets_gives_all_its_code() {
    let project = Project::recording(&["a", "b"]);
    project.hip_kernel("a", "gfx90a:xnack+");
    project.hip_kernel("b", "gfx90a");
    project.sh(&format!("ld -r a.o b.o -o ab.o; {LINK} main.o ab.o recorder.o -o app"));
    assert_eq!(project.launches(), "k_a in gfx90a:xnack+; k_b in gfx90a:xnack+");
}

#[test]
fn a_constant_that_the_device_folded_is_no_fault() {
    let project = Project::recording(&[]);
    project.hip("a", "gfx90a", "__device__ constexpr float eps = 1e-6f; __global__ void k(float *p) { *p = eps; } const float *at() { return &eps; }");
    assert_eq!(project.ok(&format!("{LINK} main.o a.o recorder.o -o app")).stderr, "");
}

#[test]
fn an_override_that_one_target_lacks_is_an_error() {
    let project = Project::recording(&["a"]);
    project.hip("a", "gfx90a,gfx942", &launcher("a", "f()", "__device__ __attribute__((weak)) int f() { return 1; }"));
    project.hip("mine", "gfx90a", "__device__ int f() { return 2; }");
    let message = project.fails(&format!("{LINK} main.o a.o mine.o recorder.o -o app --offload-arch=gfx90a,gfx942"));
    assert_mentions(&message, &["mine.o", "weak `f()` of a.o", "--offload-arch=gfx942"]);
}

#[test]
fn a_managed_variable_that_nothing_would_register_is_an_error() {
    let project = Project::recording(&["a"]);
    project.hip("a", "gfx90a", &launcher("a", "f()", "__device__ int f();"));
    project.hip("m", "gfx90a", "__managed__ int count; __device__ int f() { return count; }");
    let link = format!("ar rcs libcount.a m.o; {LINK} main.o a.o libcount.a recorder.o -o app");
    assert_mentions(&project.fails(&link), &["libcount.a(m.o)", "`count`", "-Wl,-u,.offloading.entry.count"]);
    assert_mentions(
        &project.sh(&format!("{link} -Wl,-u,.offloading.entry.count; ./app")),
        &["__hipRegisterManagedVar"],
    );
}

#[test]
fn entries_that_the_host_linker_would_lose_fail_the_link() {
    let project = Project::recording(&["a", "b"]);
    project.hip_kernel("a", "gfx90a");
    project.write("b.hip", launcher("b", "1", ""));
    let link =
        format!("{HIP} -fno-pic --offload-arch=gfx90a -c b.hip; gcc -B$SHIMS -no-pie main.o a.o b.o recorder.o -o app");
    assert_mentions(&project.fails(&format!("{link} -fuse-ld=mold")), &["llvm_offload_entries", "-fno-pic"]);
    assert!(!project.path("app").exists());
    project.sh(&link);
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}
