//! `fatlink.cmake`, on projects of several shapes.

use super::{
    RESULT, as_reader,
    compilers::{WITH_CUDA, WITH_HIPCC, WITH_ROCM, assert_only_hits, launches},
};
use crate::support::*;

const DEBIANS: &str = "cmake";
const CMAKE_4: &str = "$DEPS/cmake4/cmake/data/bin/cmake";
const SWITCH: &str = "-DCMAKE_PROJECT_INCLUDE=\"$SHIMS/fatlink.cmake\"";

fn write_lists(project: &Project, folder: &str, text: &str) {
    project.write(&format!("{folder}/CMakeLists.txt"), format!("cmake_minimum_required(VERSION 3.25)\n{text}\n"));
}

/// `NAME.cu`, with a kernel `k_NAME` that calls the device function `callee`, and `NAME()` to launch it.
fn write_kernel(project: &Project, name: &str, callee: &str) {
    let launch = format!("void {name}() {{ k_{name}<<<1, 1>>>(0); }}");
    let kernel = format!("extern \"C\" __global__ void k_{name}(int *p) {{ *p = {callee}(*p); }}");
    project.write(&format!("src/{name}.cu"), format!("__device__ int {callee}(int);\n{kernel}\n{launch}\n"));
}

/// CUDA is enabled late, and there is a nested project with every kind of library. Gives the project, built.
fn build_cuda_project(cmake: &str, options: &str) -> Project {
    let project = Project::new();
    write_lists(
        &project,
        "src",
        "project(outer CXX)
         enable_language(CUDA)
         set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
         set(CMAKE_POSITION_INDEPENDENT_CODE ON)
         add_subdirectory(inner)
         add_executable(by_cxx main.cpp)
         target_link_libraries(by_cxx objects archive shared)
         add_executable(by_cuda main.cpp)
         target_link_libraries(by_cuda objects archive shared)
         set_target_properties(by_cuda PROPERTIES
           LINKER_LANGUAGE CUDA CUDA_SEPARABLE_COMPILATION ON CUDA_RESOLVE_DEVICE_SYMBOLS ON)",
    );
    write_lists(
        &project,
        "src/inner",
        "project(inner CUDA)
         add_library(archive STATIC ../twice.cu)
         set_property(TARGET archive PROPERTY CUDA_SEPARABLE_COMPILATION ON)
         set(CMAKE_CUDA_SEPARABLE_COMPILATION ON)
         add_library(objects OBJECT ../a.cu)
         add_library(shared SHARED ../b.cu)
         target_link_libraries(shared PRIVATE archive)
         install(TARGETS archive objects shared EXPORT inner OBJECTS DESTINATION lib)
         install(EXPORT inner DESTINATION lib)
         export(EXPORT inner FILE exported.cmake)",
    );
    project.write("src/twice.cu", "__device__ int twice(int x) { return 2 * x; }\n");
    write_kernel(&project, "a", "twice");
    write_kernel(&project, "b", "twice");
    project.write("src/main.cpp", "void a(), b();\nint main() { a(), b(); }\n");

    // Only CMake knows where the toolkit is.
    let log = project.sh(&format!(
        "$FATLINK setup first; mv first 'moved, with spaces'; SHIMS=\"$PWD/moved, with spaces\"
         {cmake} -S src -B build {SWITCH} {options} -DCMAKE_CUDA_COMPILER=$CUDA/bin/nvcc -DCMAKE_CUDA_ARCHITECTURES=80
         {cmake} --build build"
    ));
    assert_mentions(&log, &["Targets that fatlink links: 3"]);
    assert_eq!(project.sh("find build -name 'cmake_device_link*'"), "");
    for program in ["build/by_cxx", "build/by_cuda"] {
        assert_eq!(launches(&project, program), ["k_a in sm_80", "k_b in sm_80"]);
    }
    let log = project.sh(&format!("echo 'int edited;' >>src/main.cpp; FATLINK_VERBOSE=1 {cmake} --build build 2>&1"));
    assert_only_hits(&log, "sm_80");
    project
}

#[test]
fn cuda_with_makefiles_exports_the_same_targets() {
    let project = build_cuda_project(DEBIANS, "");
    let exports = || project.sh("cat build/inner/exported.cmake build/inner/CMakeFiles/Export/*/*.cmake");
    let switched = exports();
    assert_mentions(&switched, &["add_library(shared SHARED IMPORTED)"]);
    project.sh("cmake build -UCMAKE_PROJECT_INCLUDE; test -e build/CMakeFiles/by_cuda.dir/dlink.txt");
    assert_eq!(exports(), switched);
}

#[test]
fn cuda_with_cmake_4_and_lto() {
    let project = build_cuda_project(CMAKE_4, "-G Ninja -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON");
    let functions = project.sh("$CUDA/bin/cuobjdump -res-usage build/by_cxx");
    assert!(functions.contains("k_a") && !functions.contains("twice"), "not inlined:\n{functions}");
}

#[test]
fn cuda_targets_that_need_cmakes_way_keep_it() {
    let project = Project::with_shims();
    write_lists(
        &project,
        "src",
        "project(kept CXX CUDA)
         set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
         set(CMAKE_CUDA_SEPARABLE_COMPILATION ON)
         add_library(resolved STATIC a.cu twice.cu)
         set_property(TARGET resolved PROPERTY CUDA_RESOLVE_DEVICE_SYMBOLS ON)
         add_executable(app main.cpp b.cu)
         target_link_libraries(app resolved)

         add_library(unlinked SHARED EXCLUDE_FROM_ALL b.cu)
         set_property(TARGET unlinked PROPERTY CUDA_RESOLVE_DEVICE_SYMBOLS OFF)
         add_library(tuning INTERFACE)
         target_link_options(tuning INTERFACE $<DEVICE_LINK:-Xnvlink=-w>)
         add_library(between INTERFACE)
         target_link_libraries(between INTERFACE $<BUILD_INTERFACE:tuning>)
         add_executable(tuned EXCLUDE_FROM_ALL b.cu)
         target_link_libraries(tuned between)",
    );
    project.write("src/twice.cu", "__device__ int twice(int x) { return 2 * x; }\n");
    write_kernel(&project, "a", "twice");
    write_kernel(&project, "b", "abs");
    project.sh("sed -i 1d src/b.cu");
    project.write("src/main.cpp", "void a(), b();\nint main() { a(), b(); }\n");
    let log = project.sh(&format!("{WITH_CUDA}; CUDAARCHS=80 cmake -G Ninja -S src -B build {SWITCH}; ninja -C build"));
    assert_mentions(
        &log,
        &["leaves resolved as", "leaves unlinked as", "leaves tuned as", "options of tuning", "links: 1"],
    );
    assert_eq!(launches(&project, "build/app"), ["k_a in sm_80", "k_b in sm_80"]);

    let commands = |target: &str| project.sh(&format!("ninja -C build -t commands {target}"));
    assert_mentions(&commands("resolved"), &["-dlink"]);
    assert_mentions(&commands("tuned"), &["-dlink", "-Xnvlink=-w"]);
    assert!(!commands("unlinked tuned").contains("shims"));
}

#[test]
fn cuda_libraries_that_share_an_image_with_their_users_still_do() {
    let project = Project::with_shims();
    write_lists(
        &project,
        "src",
        "project(shared CXX CUDA)
         set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
         set(CMAKE_POSITION_INDEPENDENT_CODE ON)
         add_library(archive STATIC a.cu twice.cu)
         add_library(public SHARED calls_a.cpp)
         target_link_libraries(public PUBLIC archive)
         add_executable(app main.cpp b.cu)
         target_link_libraries(app public)
         set_target_properties(archive app PROPERTIES CUDA_SEPARABLE_COMPILATION ON)

         add_library(by_hand OBJECT EXCLUDE_FROM_ALL a.cu)
         target_compile_options(by_hand PRIVATE -rdc=true)
         add_library(twin SHARED EXCLUDE_FROM_ALL $<TARGET_OBJECTS:by_hand>)",
    );
    project.write("src/twice.cu", "__device__ int twice(int x) { return 2 * x; }\n");
    write_kernel(&project, "a", "twice");
    write_kernel(&project, "b", "twice");
    project.write("src/calls_a.cpp", "void a();\nvoid calls_a() { a(); }\n");
    project.write("src/main.cpp", "void calls_a(), b();\nint main() { calls_a(), b(); }\n");
    let log = project.sh(&format!("{WITH_CUDA}; CUDAARCHS=80 cmake -G Ninja -S src -B build {SWITCH}; ninja -C build"));
    assert_mentions(&log, &["leaves public as", "leaves twin as", "by_hand is compiled", "links: 1"]);
    assert_eq!(launches(&project, "build/app"), ["k_a in sm_80", "k_b in sm_80"]);
    assert_eq!(
        project.sh(
            "LD_LIBRARY_PATH=$CUDA/lib LD_PRELOAD=$PWD/recorder.so build/app | grep -c '^__cudaRegisterFatBinary '"
        ),
        "1"
    );
}

/// The arguments for a C++ compiler that builds HIP with no ROCm installed.
const BARE_HIP: &str = "-nogpulib --offload-arch=gfx942";

#[test]
fn a_second_checkout_hits_with_the_manuals_flags() {
    let project = Project::with_shims();
    let recipe = blocks("docs/reference/cache.md", "cmake").remove(0);
    let lists = format!(
        "project(app CXX)
         add_library(app SHARED a/k.cpp b/k.cpp)
         target_compile_options(app PRIVATE -xhip -fgpu-rdc {BARE_HIP} -nogpuinc -include $ENV{{FIXTURES}}/include/gpu.h)
         target_link_options(app PRIVATE -fgpu-rdc --hip-link {BARE_HIP} -no-hip-rt)
         {recipe}"
    );
    write_lists(&project, "src", &lists);
    for name in ["a", "b"] {
        let kernel = "static __global__ void k(const char **p) { *p = __FILE__; }";
        project.write(&format!("src/{name}/k.cpp"), format!("{kernel} void {name}() {{ k<<<1, 1>>>(0); }}"));
    }
    let build = |folder: &str| {
        project.sh(&format!(
            "cp -r src {folder}
             cmake -S {folder} -B {folder}/build {SWITCH} -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_BUILD_TYPE=RelWithDebInfo
             FATLINK_VERBOSE=1 cmake --build {folder}/build 2>&1"
        ))
    };
    build("one");
    assert_only_hits(&build("other"), "gfx942");
}

#[test]
fn the_incremental_option_reaches_the_compiles_of_hip_that_is_not_relocatable() {
    let project = Project::with_shims();
    let lists = format!(
        "project(kinds CXX HIP)
         set(CMAKE_POSITION_INDEPENDENT_CODE ON)
         add_compile_options(-O2 -nogpuinc -include $ENV{{FIXTURES}}/include/gpu.h)
         add_library(by_language STATIC by_language.hip)
         add_library(by_property OBJECT by_property.cpp)
         set_property(SOURCE by_property.cpp PROPERTY LANGUAGE HIP)
         add_library(without_hip OBJECT inner/plain.cpp)
         set_property(TARGET by_property without_hip PROPERTY EXCLUDE_FROM_ALL ON)
         add_library(as_hip INTERFACE)
         target_compile_options(as_hip INTERFACE \"SHELL:-x hip {BARE_HIP}\")
         add_library(by_library OBJECT by_library.cpp)
         target_link_libraries(by_library as_hip)
         add_subdirectory(inner)
         add_library(relocatable SHARED relocatable.hip)
         target_compile_options(relocatable PRIVATE -fgpu-rdc)
         target_link_options(relocatable PRIVATE -fgpu-rdc)"
    );
    write_lists(&project, "src", &lists);
    let inner = format!(
        "add_library(mixed STATIC by_source.cpp plain.cpp)
         set_property(TARGET mixed PROPERTY COMPILE_OPTIONS -Werror)
         set_property(SOURCE by_source.cpp PROPERTY COMPILE_OPTIONS
           -xhip -O2 {BARE_HIP} -nogpuinc -include $ENV{{FIXTURES}}/include/gpu.h)"
    );
    write_lists(&project, "src/inner", &inner);
    project.write("src/inner/plain.cpp", "int plain;");
    for file in ["by_language.hip", "by_property.cpp", "by_library.cpp", "inner/by_source.cpp", "relocatable.hip"] {
        project.write(&format!("src/{file}"), "__global__ void k(int *p) { *p = 1; }");
    }
    let configure = |variables: &str, options: &str| {
        let compilers = "-DCMAKE_CXX_COMPILER=clang++ -DCMAKE_HIP_ARCHITECTURES=gfx942";
        let cmake = format!("{variables} {CMAKE_4} -G Ninja -S src -B build {SWITCH} {compilers} {options}");
        let log = as_reader(&project, &format!("{WITH_ROCM}; {cmake}"));
        let count = project.sh("sed -n /--fatlink-incremental/p build/build.ninja | wc -l");
        assert_eq!(log.contains("compiles in parts: 4\n"), count != "0", "{log}");
        count
    };
    assert_eq!(configure("", ""), "0");
    assert_eq!(configure("FATLINK_INCREMENTAL=1", ""), "5");
    assert_eq!(configure("FATLINK_INCREMENTAL=1", "-DFATLINK_INCREMENTAL=OFF"), "0");
    assert_eq!(configure("", "-DFATLINK_INCREMENTAL=ON"), "6");

    let log = as_reader(&project, &format!("{WITH_ROCM}; FATLINK_EXPLAIN=1 ninja -C build"));
    assert_eq!(log.matches("gfx942 needs code generation alone").count(), 3, "{log}");
    assert_mentions(
        &log,
        &["src/by_language.hip: it is", "src/by_library.cpp: it is", "src/inner/by_source.cpp: it is"],
    );
    project.sh("$FATLINK verify build/librelocatable.so");
}

#[test]
fn the_incremental_option_reaches_the_compiles_of_hipcc() {
    let project = Project::with_shims();
    write_lists(&project, "src", "project(one CXX)\nadd_library(k STATIC k.cpp)");
    project.write("src/k.cpp", "#include <gpu.h>\n__global__ void k(int *p) { *p = 1; }");
    let log = as_reader(
        &project,
        &format!(
            "{WITH_HIPCC}; export CXX=hipcc CXXFLAGS=\"--offload-arch=gfx942 -I$FIXTURES/include\"
             cmake -S src -B build {SWITCH} -DFATLINK_INCREMENTAL=ON; FATLINK_EXPLAIN=1 cmake --build build"
        ),
    );
    assert_mentions(&log, &["gfx942 needs code generation alone"]);
    assert_mentions(&project.sh("$FATLINK inspect -k build/libk.a"), &["k(int*)"]);
}

/// Under the new driver, ccache would by itself see only the host side of a source.
#[test]
fn ccache_sees_an_edit_that_only_the_device_side_has() {
    let project = Project::with_shims();
    let lists = format!(
        "project(cached CXX)
         add_compile_options(-xhip -O2 {BARE_HIP} -nogpuinc -include $ENV{{FIXTURES}}/include/gpu.h)
         add_library(by_target OBJECT k.cpp)
         set_property(TARGET by_target PROPERTY CXX_COMPILER_LAUNCHER ccache)
         add_library(by_stranger OBJECT k.cpp)
         set_property(TARGET by_stranger PROPERTY CXX_COMPILER_LAUNCHER nice)
         add_library(with_split_debug_data OBJECT k.cpp)
         target_compile_options(with_split_debug_data PRIVATE -gsplit-dwarf)
         add_subdirectory(inner)"
    );
    write_lists(&project, "src", &lists);
    let inner = "set_property(DIRECTORY PROPERTY RULE_LAUNCH_COMPILE ccache)
                 add_library(by_directory OBJECT ../k.cpp)
                 target_compile_options(by_directory PRIVATE -O3)";
    write_lists(&project, "src/inner", inner);
    let write_kernel = |name: &str| {
        let device_only = format!("#ifdef __HIP_DEVICE_COMPILE__\n__global__ void {name}() {{}}\n#endif");
        project.write("src/k.cpp", format!("__global__ void on_both_sides() {{}}\n{device_only}\n"));
    };
    write_kernel("before");
    for (cmake, generator, folder) in [(DEBIANS, "Unix Makefiles", "make"), (CMAKE_4, "Ninja", "ninja")] {
        let options = format!("{SWITCH} -DCMAKE_CXX_COMPILER=clang++ -DFATLINK_INCREMENTAL=ON");
        let log = as_reader(&project, &format!("{cmake} -G '{generator}' -S src -B {folder} {options}"));
        assert_mentions(&log, &["compiles in parts: 2", "leaves HIP compiles under nice as they are"]);

        let ccache = format!("export CCACHE_DIR=$PWD/{folder}/ccache");
        for name in ["before", "after", "before"] {
            write_kernel(name);
            as_reader(&project, &format!("{ccache}; {cmake} --build {folder} -t by_target by_directory"));
            for object in project.sh(&format!("find {folder} -name k.cpp.o")).lines() {
                assert_mentions(&project.sh(&format!("$FATLINK inspect -k {object}")), &[&format!("{name}()")]);
            }
        }
        let statistics = project.sh(&format!("{ccache}; ccache --print-stats"));
        assert_mentions(&statistics, &["\ncache_miss\t4\n"]);
    }
}

#[test]
fn the_manuals_script_for_ccache_changes_only_the_preprocessing_of_hip() {
    let project = Project::new();
    project.write("k.cpp", "#ifdef __HIP_DEVICE_COMPILE__\nint on_the_device;\n#endif\n");
    project.sh(&blocks("docs/reference/hip-without-rdc.md", "sh").concat());
    let hip = format!("clang++-22 -xhip {BARE_HIP} -nogpuinc --offload-new-driver");
    for (compiler, is_hip) in [(&*hip, true), ("clang++-22 -Werror", false), ("g++", false)] {
        let text = project.sh(&format!("./old-driver {compiler} -E k.cpp"));
        assert_eq!(text.contains("on_the_device"), is_hip, "{compiler}");
    }
}

#[test]
fn a_compiler_that_cmake_cannot_identify_is_named_by_its_path() {
    let project = Project::with_shims();
    write_lists(&project, "src", "project(one C)\nadd_executable(app main.c)");
    project.write("src/main.c", "");
    let unidentified = "-DCMAKE_C_COMPILER=/bin/true -DCMAKE_C_COMPILER_FORCED=ON";
    let log = as_reader(&project, &format!("cmake -S src -B build {SWITCH} {unidentified}"));
    assert_mentions(&log, &["the C compiler, /bin/true, is one that CMake could not identify"]);
}

#[test]
fn hip_with_cmake_4_in_a_shared_library_and_under_a_cxx_link() {
    let project = Project::with_shims();
    write_lists(
        &project,
        "src",
        "project(shapes CXX)
         enable_language(HIP)
         set(CMAKE_POSITION_INDEPENDENT_CODE ON)
         add_library(objects OBJECT sum.hip square.hip)
         target_compile_options(objects PRIVATE -fgpu-rdc)
         add_library(shared SHARED $<TARGET_OBJECTS:objects>)
         target_link_options(shared PRIVATE -fgpu-rdc)
         add_executable(with_shared main.cpp)
         target_link_libraries(with_shared shared)
         add_executable(by_cxx main.cpp $<TARGET_OBJECTS:objects>)
         set_property(TARGET by_cxx PROPERTY LINKER_LANGUAGE CXX)",
    );
    as_reader(
        &project,
        &format!(
            "{WITH_ROCM}; cp \"$REPO\"/examples/hip/*.{{hip,cpp}} src
             {CMAKE_4} -G Ninja -S src -B build {SWITCH} -DCMAKE_HIP_ARCHITECTURES=gfx1100; ninja -C build"
        ),
    );
    for output in ["libshared.so", "by_cxx"] {
        let log =
            as_reader(&project, &format!("{WITH_ROCM}; rm build/{output}; FATLINK_VERBOSE=1 ninja -C build {output}"));
        assert_only_hits(&log, "gfx1100");
    }
    for program in ["build/with_shared", "build/by_cxx"] {
        assert_eq!(project.sh(&on_gpu("gfx1100", program)), RESULT);
    }
}

#[test]
fn a_targets_architectures_name_the_gpus_of_its_link() {
    let project = Project::with_shims();
    project.write("src/main.c", "int main(void) { return 0; }\n");
    write_lists(
        &project,
        "src",
        "project(named C)
         set(CMAKE_CUDA_ARCHITECTURES 52)
         add_library(kernels STATIC main.c)
         set_property(TARGET kernels PROPERTY CUDA_ARCHITECTURES 80)
         foreach(name both native by_option by_library)
           add_executable(${name} main.c)
         endforeach()
         set_target_properties(both PROPERTIES
           CUDA_ARCHITECTURES \"80-real;90a;100-virtual\" HIP_ARCHITECTURES gfx90a:xnack+)
         set_property(TARGET native PROPERTY CUDA_ARCHITECTURES native)
         target_compile_options(by_option PRIVATE -gencode=arch=compute_80,code=sm_80)
         target_link_libraries(by_library kernels)",
    );
    project.sh(&format!("cmake -G Ninja -S src -B build {SWITCH}; ninja -C build both"));
    let commands = |targets: &str| project.sh(&format!("ninja -C build -t commands {targets}"));
    assert_mentions(&commands("both"), &["--offload-arch=sm_80,sm_90a,gfx90a:xnack+ "]);
    assert!(!commands("native by_option by_library").contains("--offload-arch"));
}

#[test]
fn a_project_that_cannot_be_switched_is_told_why() {
    let project = Project::with_shims();
    project.write("src/main.c", "int main(void) { return 0; }\n");
    // Other vendors' compilers and the generators of other systems are not at hand, so the project poses as having them.
    let configure = |pose: &str| {
        write_lists(
            &project,
            "src",
            &format!("project(p C)\n{pose}\ncmake_language(DEFER CALL add_executable app main.c)"),
        );
        let log = project.sh(&format!("cmake -G Ninja -S src -B build {SWITCH} 2>&1 | tr -s ' \\n' ' '"));
        (log, project.sh("ninja -C build -t commands app").contains("shims"))
    };
    assert!(configure("").1);
    let refused = |pose: &str, reason: &str| {
        let (log, switched) = configure(pose);
        assert_mentions(&log, &["CMake Warning", "fatlink is not used", reason]);
        assert!(!switched);
    };
    refused("set(CMAKE_C_COMPILER_ID NVHPC)", "the C compiler, NVHPC");
    refused("set(CMAKE_C_SIMULATE_ID MSVC)", "Microsoft's way");
    refused("set(CMAKE_GENERATOR Xcode)", "the generator is Xcode");
    project.sh("ln -sf gone $SHIMS/ld");
    refused("", "run `fatlink setup`");
}

#[test]
fn every_directory_is_reached_and_its_imported_targets_are_seen() {
    let project = Project::with_shims();
    project.write("src/main.c", "int main(void) { return 0; }\n");
    write_lists(&project, "src", "project(p C)\nsubdirs(empty late)\ninclude(add.cmake)");
    project.write("src/add.cmake", "function(add)\nadd_subdirectory(early)\nendfunction()\nadd()");
    write_lists(&project, "src/late", "add_executable(late ../main.c)\nsubdirs(later)");
    write_lists(
        &project,
        "src/late/later",
        "include(CheckIncludeFile)\ninclude(../part.cmake)\nadd_executable(later ../../main.c)",
    );
    project.write("src/late/part.cmake", "include(GNUInstallDirs)");
    write_lists(&project, "src/empty", "");
    write_lists(
        &project,
        "src/early",
        "set(CMAKE_CUDA_COMPILER_LOADED 1)
         set(CMAKE_CUDA_COMPILER_ID NVIDIA)
         add_library(local::inner INTERFACE IMPORTED)
         set_property(TARGET local::inner PROPERTY INTERFACE_LINK_OPTIONS $<DEVICE_LINK:-Xnvlink=-w>)
         add_library(local::outer INTERFACE IMPORTED)
         set_property(TARGET local::outer PROPERTY INTERFACE_LINK_LIBRARIES local::inner)
         add_executable(tuned ../main.c)
         target_link_libraries(tuned local::outer)",
    );
    for cmake in [DEBIANS, CMAKE_4] {
        let log = project.sh(&format!("rm -rf build; {cmake} -G Ninja -S src -B build {SWITCH}"));
        assert_mentions(&log, &["leaves tuned as", "options of local::inner", "links: 2"]);
        assert_eq!(project.sh("ninja -C build -t commands late/late late/later/later | grep -c shims"), "2");
    }
}

#[test]
fn only_the_targets_of_a_compiler_that_cannot_be_joined_are_left() {
    let project = Project::with_shims();
    project.write("src/main.c", "int main(void) { return 0; }\n");
    project.write("src/part.cpp", "int part;\n");
    let configure = |pose: &str| {
        let targets = "add_library(part STATIC part.cpp)
                       foreach(name by_c by_own by_library)
                         add_executable(${name} main.c)
                       endforeach()
                       target_sources(by_own PRIVATE part.cpp)
                       target_link_libraries(by_library part)";
        write_lists(&project, "src", &format!("project(p C CXX)\n{pose}\n{targets}"));
        project.sh(&format!("{WITH_CUDA}; cmake -G Ninja -S src -B build {SWITCH} 2>&1 | tr -s ' \\n' ' '"))
    };
    let script = repo("examples/wrapper/cuda-c++");
    for (pose, reason) in [
        ("set(CMAKE_CXX_COMPILER_ID NVHPC)".to_owned(), "the CXX compiler, NVHPC"),
        (format!("set(CMAKE_CXX_COMPILER {})", script.display()), "NVCC_APPEND_FLAGS"),
    ] {
        assert_mentions(&configure(&pose), &["leaves by_own as", "leaves by_library as", reason, "links: 1"]);
        assert_mentions(&project.sh("ninja -C build -t commands by_c"), &["shims"]);
    }
    let launched = configure("set_property(GLOBAL PROPERTY RULE_LAUNCH_LINK \"launch nvcc_wrapper\")");
    assert_mentions(&launched, &["CMake Warning", "fatlink is not used", "NVCC_APPEND_FLAGS"]);
}

#[test]
fn cmakes_cuda_flags_give_the_device_code_of_cmakes_own_link() {
    let project = Project::with_shims();
    write_lists(
        &project,
        "src",
        r#"project(flags CUDA)
           set(CMAKE_CUDA_SEPARABLE_COMPILATION ON)
           set(CMAKE_CUDA_ARCHITECTURES OFF)
           string(APPEND CMAKE_CUDA_FLAGS " -arch=sm_80 '-DTEXT=\"a > b, c\\n\"' -Xfatbin -compress-all")
           set(CMAKE_CUDA_FLAGS_RELEASE "-dlto")
           add_library(objects OBJECT a.cu)
           add_executable(with_static $<TARGET_OBJECTS:objects>)
           add_executable(with_shared $<TARGET_OBJECTS:objects>)
           set_property(TARGET with_shared PROPERTY CUDA_RUNTIME_LIBRARY Shared)"#,
    );
    project.write(
        "src/a.cu",
        "__device__ __noinline__ int f(int x) { return 2 * x; } __global__ void unused(int *p) { *p = 1; }
         __global__ void k(int *p) { *p = f(*p); } int main() { k<<<1, 1>>>(0); }",
    );
    let build = "ninja -C build -f build-Release.ninja";
    project.sh(&format!(
        "{WITH_CUDA}; cmake -G 'Ninja Multi-Config' -S src -B build; {build}; cp -r build/Release stock
         cmake build {SWITCH}; {build}"
    ));
    assert!(!project.sh(&format!("{build} -t commands")).contains("-dlink"));
    for program in ["with_static", "with_shared"] {
        project.sh(&format!("$FATLINK diff --exit-code stock/{program} build/Release/{program}"));
    }
    let linked: serde_json::Value =
        serde_json::from_str(&project.sh("$FATLINK inspect --json build/Release/with_static")).unwrap();
    assert_eq!(linked["files"][0]["images"][0]["compression"], "lz4");
}

#[test]
fn setup_replaces_only_its_own_file() {
    let project = Project::with_shims();
    project.sh("cp shims/fatlink.cmake new; sed -i 2,\\$d shims/fatlink.cmake; $FATLINK setup shims; cmp new shims/fatlink.cmake");
    project.write("mine/fatlink.cmake", "# mine");
    assert_mentions(&project.fails("$FATLINK setup mine"), &["mine/fatlink.cmake", "not fatlink's"]);
    assert_eq!(project.sh("ls mine; cat mine/*"), "fatlink.cmake\n# mine");
}
