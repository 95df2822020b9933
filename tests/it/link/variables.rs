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

    let merged = format!(
        "$FATLINK link -- -r b.o count.o -o sealed.o; {LINK} main.o a.o sealed.o libcount.a ./librecorder.so -o app"
    );
    assert_mentions(&project.fails(&merged), &["libcount.a(count.o)", "own copy of `count`", "sealed.o"]);

    // A library that keeps its variable to itself has its own on the host too.
    project.write("exports", "{ global: b; local: *; };");
    project.sh(&format!(
        "{LINK} -shared b.o count.o -Wl,--version-script=exports -o libb.so; {LINK} main.o a.o count.o ./libb.so ./librecorder.so -o app"
    ));
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
    project.write("count.hip", "__device__ int count;");
    project.sh(&format!(
        "{HIP} --offload-arch=gfx90a -fvisibility=hidden -c count.hip; {LINK} -shared b.o count.o -o libb.so
         {LINK} main.o a.o count.o ./libb.so ./librecorder.so -o app"
    ));
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}

#[test]
fn the_old_drivers_line_is_checked_too() {
    let project = Project::recording(&["a", "b"]);
    project.write("count.hip", launcher("unused", "++count", "__device__ int count;"));
    project.write("a.hip", launcher("a", "VALUE", "extern __device__ int count;"));
    project.write("b.hip", launcher("b", "++count", "extern __device__ int count;"));
    let compile = format!("{} --offload-arch=gfx90a -c", HIP.replace("--offload-new", "--no-offload-new"));
    let driver = "clang++-22 -B$SHIMS -fgpu-rdc --hip-link -no-hip-rt --offload-arch=gfx90a";
    project.sh(&format!(
        "{compile} count.hip b.hip; ar rcs libcount.a count.o; {driver} -shared b.o count.o -o libb.so
         gcc -shared recorder.o -o librecorder.so"
    ));
    let build = |value: &str| {
        format!("{compile} -DVALUE={value} a.hip; {driver} main.o a.o ./libb.so libcount.a ./librecorder.so -o app")
    };
    assert_mentions(&project.fails(&build("count")), &["libcount.a(count.o)", "own copy of `count`", "libb.so"]);
    // The driver links the member's device code even now, but only the library's kernels use the variable.
    project.sh(&build("1"));
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}

#[test]
fn nvccs_constants_and_device_runtime_may_be_in_both() {
    let project = Project::recording(&["a", "b"]);
    // cuRAND's tables and the virtual table are in both, and the library exports their symbols.
    let declarations = "#include <curand_kernel.h>
        struct Shape { __host__ __device__ virtual int sides() { return 3; } };
        static Shape on_host;
        __device__ int look_up(int);
        static __global__ void child(Shape **shape, curandState *state) { *shape = new Shape; skipahead(9, state); }";
    for name in ["a", "b"] {
        project.write(&format!("{name}.cu"), launcher(name, "(child<<<1, 1>>>(0, 0), look_up(*p))", declarations));
    }
    let tables = r#"__device__ CONST int primes[] = {2, 3, 5, 7};
        namespace tables { __constant__ const int squares[] = {0, 1, 4, 9}; }
        __device__ const char *const words[] = {"zero", "one"};
        __device__ int look_up(int i) { return STEP primes[i] + tables::squares[i] + *words[i]; }"#;
    project.write("tables.cu", tables);
    let nvcc = "$CUDA/bin/nvcc -ccbin g++ -std=c++17 -arch=sm_80 -Xcompiler -fPIC -dc";
    project.sh(&format!("{nvcc} a.cu b.cu"));
    let build = |macros: &str, options: &str| {
        let link = "g++ -B$SHIMS -Wl,--fatlink-cuda-path=$CUDA -L$CUDA/targets/x86_64-linux/lib";
        format!(
            "{nvcc} {macros} tables.cu; ar rcs libtables.a tables.o
             {link} -shared b.o libtables.a -lcudadevrt -lcudart {options} -o libb.so
             {link} main.o a.o ./libb.so libtables.a -lcudadevrt -lcudart -o app"
        )
    };
    project.sh(&build("-DCONST=const -DSTEP=", ""));
    assert_mentions(
        &project.fails(&build("-DCONST= -DSTEP=++", "")),
        &["libtables.a(tables.o)", "own copy of `primes`", "--exclude-libs"],
    );
    project.sh(&build("-DCONST= -DSTEP=++", "-Wl,--exclude-libs,ALL"));
}

#[test]
fn the_cpu_device_does_not_take_a_librarys_host_copy() {
    let project = Project::with_shims();
    project.main_calling(&["set", "get"]);
    let link = format!("{OPENMP} -B$SHIMS -fuse-ld=lld");
    let build = |definition: &str, new_value: &str, declaration: &str| {
        project.openmp_kernel("set", new_value, &on_device(definition));
        project.openmp_kernel("get", "DEV(value)", &on_device(declaration));
        format!("{link} -shared set.o -o libset.so; {link} main.o get.o ./libset.so -o app; ./app")
    };
    let message = project.fails(&build("int value = 1;", "value = 5", "extern int value;"));
    assert_mentions(&message, &["get.o", "the host's `value`", "libset.so"]);
    assert_eq!(project.sh(&build("const int value = 1;", "value", "extern const int value;")), "1 1");
}

#[test]
fn the_cpu_device_does_not_call_a_librarys_function_that_uses_the_host_copy() {
    let project = Project::with_shims();
    project.main_calling(&["set", "get"]);
    let library = "int value = 1; const int table[] = {3, 4, 5}; int totals[] = {1, 1, 1};
        int add(int i) { return ++totals[i]; }
        static __attribute__((noinline)) int read(void) { return value; }
        int current(void) { return read(); }
        int look_up(int i) { return table[i]; }";
    project.openmp("set.c", &kernel_source("set", "value = 5", &on_device(library)), "-foffload-lto");
    let link = format!("{OPENMP} -B$SHIMS -fuse-ld=lld");
    project.sh(&format!("{link} -shared set.o -o libset.so"));
    let declarations = on_device("int current(void), look_up(int), add(int);");
    let build = format!("{link} main.o get.o ./libset.so -o app; ./app");

    project.openmp_kernel("get", "DEV(look_up(1))", &declarations);
    assert_eq!(project.sh(&build), "5 4");
    project.openmp_kernel("get", "DEV(add(1))", &declarations);
    assert_mentions(&project.fails(&build), &["the host's `totals`", "`add`"]);
    project.openmp_kernel("get", "DEV(current())", &declarations);
    assert_mentions(&project.fails(&build), &["get.o", "the host's `value`", "libset.so", "`current`", "statically"]);
    assert_eq!(project.sh(&format!("{link} main.o get.o set.o -o app; ./app")), "5 5");
}

#[test]
fn two_shared_libraries_do_not_each_get_one() {
    let project = Project::with_shims();
    project.main_calling(&["a", "b"]);
    let declarations = on_device("extern int count; extern const int table[];");
    project.openmp_library_code("state", "int count;");
    project.openmp_library_code("table", "const int table[] = {3, 4, 5};");
    project.openmp_kernel("a", "DEV(++count + table[0])", &declarations);
    let link = format!("{OPENMP} -B$SHIMS -fuse-ld=lld");
    project.sh(&format!("ar rcs libstate.a state.o table.o; {link} -shared a.o libstate.a -o liba.so"));
    let build = |options: &str| {
        format!(
            "{link} -shared b.o libstate.a {options} -o libb.so; gcc -B$SHIMS -fuse-ld=gold main.o ./liba.so ./libb.so -o app"
        )
    };

    project.openmp_kernel("b", "DEV(table[1])", &declarations);
    assert_eq!(project.sh(&format!("{}; ./app", build(""))), "4 4");
    project.openmp_kernel("b", "DEV(++count)", &declarations);
    assert_mentions(
        &project.fails(&build("")),
        &["`count` would exist twice on x86_64", "liba.so", "libb.so", "--exclude-libs"],
    );
    assert!(!project.path("app").exists());
    for private in ["-Wl,--exclude-libs,ALL", "-Wl,-Bsymbolic"] {
        assert_eq!(project.sh(&format!("{}; ./app", build(private))), "4 1", "{private}");
    }
    let in_one = format!("{link} -shared a.o b.o libstate.a -o libab.so; {link} main.o ./libab.so -o app; ./app");
    assert_eq!(project.sh(&in_one), "4 2");
}

/// No kernel writes the variable by its name, and the host has no `target update`. The runtime would change one copy,
/// which need not be that of the library that asks.
#[test]
fn an_openmp_variable_may_be_written_through_any_map_clause() {
    let project = Project::with_shims();
    project.main_calling(&["a"]);
    let link = format!("{OPENMP} -B$SHIMS -fuse-ld=lld");
    let declarations = on_device("extern int table[3], *pointer; int look_up(int);");
    let state = on_device("int table[3] = {3, 4, 5}, *pointer; int look_up(int i) { return table[i]; }");
    let setter = "void set(int *p) {\n#pragma omp target map(p[0:1], pointer[0:1])\n*p = 1;\n}";
    project.openmp("state.c", &format!("{state}\n{setter}"), "-foffload-lto");
    project.sh(&format!("{link} -shared state.o -o libstate.so"));
    let compile = |value: &str| project.openmp("a.c", &kernel_source("a", value, &declarations), "-foffload-lto");
    for (value, variable) in [("table[0]", "`table`"), ("*pointer", "`pointer`")] {
        compile(value);
        let pair = format!(
            "{link} -shared a.o state.o -o liba.so; {link} main.o -Wl,--no-as-needed ./liba.so ./libstate.so -o app"
        );
        assert_mentions(&project.fails(&pair), &[variable, "would exist twice", "make it const"]);
    }
    compile("look_up(0)");
    assert_mentions(&project.fails(&format!("{link} main.o a.o ./libstate.so -o app")), &["the host's `table`"]);
}

/// Variables of a header that a program and its libraries may each have, and some that they may not.
const HEADER: &str = "static __device__ int own;
    static __device__ int next_own() { static int calls; return ++calls; }
    inline __device__ int table[] = {3, 4, 5};
    template <class T> __device__ T finished;
    template <class T> __global__ void reduce(T *p) { *p = ++finished<T>; }
    template __global__ void reduce(int *);
    inline __device__ int count;
    inline __device__ int next() { static int calls; return ++calls; }";

#[test]
fn a_headers_variable_that_the_host_never_names_exists_once_too() {
    let project = Project::recording(&["a", "b"]);
    project.sh("gcc -shared recorder.o -o librecorder.so");
    let in_program = format!("{LINK} main.o a.o ./libb.so ./librecorder.so -o app");
    let in_libraries = format!("{LINK} main.o ./liba.so ./libb.so ./librecorder.so -o app");
    let compile = |name: &str, value: &str, flags: &str| {
        project.write(&format!("{name}.hip"), launcher(name, value, HEADER));
        project
            .sh(&format!("{HIP} --offload-arch=gfx90a {flags} -c {name}.hip; {LINK} -shared {name}.o -o lib{name}.so"));
    };
    let assert_runs = || {
        for link in [&in_program, &in_libraries] {
            project.sh(link);
            assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
        }
    };

    let harmless = "++own + next_own() + table[*p]";
    compile("b", &format!("{harmless} + ++count + next()"), "");
    compile("a", harmless, "");
    assert_runs();
    for (value, variable) in [("count", "`count`"), ("next()", "`next()::calls`")] {
        compile("a", value, "");
        assert_mentions(&project.fails(&in_program), &["a.o", variable, "on gfx90a", "libb.so", "statically"]);
        assert_mentions(&project.fails(&in_libraries), &[variable, "twice on gfx90a", "liba.so", "libb.so"]);
    }
    project.write("exported.h", r#"extern "C" __attribute__((visibility("default"))) int b();"#);
    compile("b", "next()", "-fvisibility=hidden -include exported.h");
    assert_runs();
}

/// nvcc gives the host a symbol for each of the header's variables, but for those inside functions.
#[test]
fn nvccs_header_variables_count_only_if_they_could_differ() {
    let project = Project::recording(&["a", "b"]);
    let link =
        "g++ -B$SHIMS -Wl,--fatlink-cuda-path=$CUDA -L$CUDA/targets/x86_64-linux/lib -Wl,--allow-shlib-undefined";
    let compile = |name: &str, value: &str| {
        project.write(&format!("{name}.cu"), launcher(name, value, HEADER));
        project.sh(&format!(
            "$CUDA/bin/nvcc -ccbin g++ -std=c++17 -arch=sm_80 -Xcompiler -fPIC -dc {name}.cu
             {link} -shared {name}.o -lcudart -o lib{name}.so"
        ));
    };
    let links = ["a.o", "./liba.so"].map(|first| format!("{link} main.o {first} ./libb.so -lcudart -o app"));
    compile("b", "++own + table[*p] + ++count + next()");
    compile("a", "++own");
    project.sh(&links.join("; "));
    compile("a", "next()");
    for link in &links {
        assert_mentions(&project.fails(link), &["`next()::calls`", "on sm_80", "libb.so", "out of its function"]);
    }
}

#[test]
fn the_host_writes_what_a_library_names_or_a_static_runtime_may_hide() {
    let project = Project::recording(&[]);
    let link = "g++ -B$SHIMS -Wl,--fatlink-cuda-path=$CUDA -L$CUDA/targets/x86_64-linux/lib \
                -Wl,--allow-shlib-undefined,--no-as-needed";
    let setter = |variable: &str| format!("void set_{variable}(int v) {{ cudaMemcpyToSymbol({variable}, &v, 4); }}");
    project.write("state.cu", "__constant__ int scale = 2;");
    project.write("b.cu", launcher("b", "scale", "extern __constant__ int scale;"));
    project.write("other.cu", format!("__device__ int other; {}", setter("other")));
    project.write("set.cu", format!("extern __constant__ int scale; {}", setter("scale")));
    project.sh(&format!(
        "$CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -Xcompiler -fPIC -dc state.cu b.cu other.cu set.cu
         {link} -shared other.o -lcudart -o libother.so; {link} -shared b.o state.o -lcudart -o libb.so"
    ));
    let build = |first: &str| {
        format!("{link} -shared state.o {first} -o liba.so; {link} main.o ./liba.so ./libb.so ./libother.so -o app")
    };
    for runtime in ["-lcudart", "-lcudart_static"] {
        project.sh(&build(runtime));
        assert_mentions(&project.fails(&build(&format!("set.o {runtime}"))), &["`scale` would exist twice on sm_80"]);
    }
}

/// Variables that the kernel of [`READ`] only reads, and that each of the [`WRITES`] changes in a way of its own.
const TABLES: &str = "inline __device__ int table[] = {3, 4, 5};
    inline __device__ int scale = 2;
    inline __device__ int pair(int i) { static const int values[] = {6, 7}; return values[i]; }
    inline __device__ __attribute__((noinline)) int *at(int *start, int i) { return start + i; }
    __device__ int sum(const int *start, int n);
    __device__ void clear(int *start);";
const HELPERS: &str = "__device__ int sum(const int *start, int n) { int s = 0; while (n--) s += *start++; return s; }
    __device__ void clear(int *start) { *start = 0; }";
const READ: &str = "scale * sum(table, *p) + *at(table, *p) + pair(*p)";
const WRITES: [&str; 5] = [
    "table[*p] = 1",
    "*at(table, *p) = 1",
    "(clear(*p ? table : p), 1)",
    "(*(int **)p = table, p[2])",
    "(((void (*)(int *))(long)*p)(table), 1)",
];

#[test]
fn bitcode_shows_which_variables_are_only_read() {
    let project = Project::recording(&["a", "b"]);
    project.hip("helpers", "gfx90a", HELPERS);
    project.hip("a", "gfx90a", &launcher("a", READ, TABLES));
    project.sh(&format!("gcc -shared recorder.o -o librecorder.so; {LINK} -shared a.o helpers.o -o liba.so"));
    let build = |value: &str, level: &str| {
        project.write("b.hip", launcher("b", value, TABLES));
        project.sh(&format!("{HIP} --offload-arch=gfx90a {level} -c b.hip"));
        format!("{LINK} main.o b.o helpers.o ./liba.so ./librecorder.so -o app")
    };
    for level in ["-O0", "-O2"] {
        project.sh(&build(&format!(r#"({{ asm volatile("; portable scaled"); {READ}; }})"#), level));
        assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
    }
    for (value, level) in WRITES.into_iter().zip(["-O2", "-O0"].into_iter().cycle()) {
        assert_mentions(&project.fails(&build(value, level)), &["b.o", "own copy of `table`", "liba.so"]);
    }
    let in_assembly = format!(r#"({{ asm volatile("s_add_u32 s0, s0, table@rel32@lo"); {READ}; }})"#);
    assert_mentions(&project.fails(&build(&in_assembly, "-O2")), &["own copy of `table`"]);

    // An unrelated host symbol of the same name makes the library's variable neither constant nor private.
    project.write("unrelated.c", "static const int table[] = {1, 2}; int element(int i) { return table[i]; }");
    project.hip("a", "gfx90a", &launcher("a", WRITES[0], TABLES));
    project.sh(&format!("gcc -fPIC -c unrelated.c; {LINK} -shared a.o unrelated.o helpers.o -o liba.so"));
    assert_mentions(&project.fails(&build(READ, "-O2")), &["own copy of `table`"]);
}

#[test]
fn a_librarys_record_outlasts_every_linker_strip_and_prune() {
    let project = Project::recording(&["a", "b"]);
    project.hip("helpers", "gfx90a,gfx942", HELPERS);
    for name in ["a", "b"] {
        project.hip(name, "gfx90a,gfx942", &launcher(name, READ, TABLES));
    }
    project.sh(&format!("gcc -shared recorder.o -o librecorder.so; {LINK} -shared a.o helpers.o -o liba.so"));
    let link = "gcc -B$SHIMS main.o ./liba.so ./libb.so ./librecorder.so -o app";
    for linker in ["bfd", "gold", "lld", "mold"] {
        project.sh(&format!(
            "FATLINK_LINKER={linker} gcc -B$SHIMS -shared -Wl,--gc-sections b.o helpers.o -o whole.so
             strip whole.so; $FATLINK prune --keep gfx90a whole.so -o libb.so; {link}"
        ));
        assert!(project.launches().ends_with("; k_b in gfx90a"), "{linker}");
    }

    let library = project.read("libb.so");
    let name = library.windows(7).position(|bytes| bytes == b"\x01scale\0").unwrap();
    project.write("libb.so", [&library[..name], b"\x02", &library[name + 1..]].concat());
    assert_mentions(&project.fails(link), &["would exist twice", "libb.so has no record"]);
    let without_record = format!("objcopy -R .note.fatlink.variables whole.so libb.so; {link}");
    assert_mentions(&project.fails(&without_record), &["libb.so has no record", "make it const"]);

    // A program needs no record, and neither does a library without variables.
    project.sh(&format!("{LINK} main.o a.o b.o helpers.o recorder.o -o app; {LINK} -shared helpers.o -o plain.so"));
    assert!(!project.sh("readelf -SW app plain.so").contains(".note.fatlink"));
}

/// nvcc 13 hides every host symbol of a kernel or variable, although the source has one variable.
#[test]
fn ptx_shows_which_variables_are_only_read() {
    let project = Project::recording(&["a", "b"]);
    let nvcc = "$DEPS/cuda13/nvidia/cu13/bin/nvcc -ccbin g++ -std=c++17 -Xcompiler -fPIC -dc";
    let link = "g++ -B$SHIMS -Wl,--fatlink-cuda-path=$DEPS/cuda13/nvidia/cu13 -Wl,--allow-shlib-undefined";
    project.write("a.cu", launcher("a", READ, &format!("{TABLES} {HELPERS}")));
    // Each write has a table of its own, so that one library shows them all.
    let writes = WRITES.iter().enumerate().map(|(index, write)| {
        let write = write.replace("table", &format!("written{index}")).replace("at(", "place(");
        launcher(&format!("w{index}"), &write, &format!("inline __device__ int written{index}[] = {{1, 2, 3}};"))
    });
    let place = "__device__ int *place(int *start, int i) { return start + i; }";
    project.write("b.cu", launcher("b", READ, &format!("{TABLES} {HELPERS} {place}")) + &writes.collect::<String>());
    project.sh(&format!(
        "{nvcc} -arch=sm_80 a.cu; {nvcc} -arch=sm_80 -G b.cu
         {link} -shared -s a.o -o liba.so; {link} -shared -s b.o -o libb.so"
    ));
    let record = project.sh("readelf -p .note.fatlink.variables libb.so");
    assert!(record.contains("table") && !record.contains("written"), "{record}");
    let links = ["a.o", "./liba.so"].map(|first| format!("{link} main.o {first} ./libb.so recorder.o -o app"));
    project.sh(&links.join("; "));

    project.write("b.cu", launcher("b", WRITES[0], TABLES));
    let build = |flags: &str| format!("{nvcc} -arch=sm_80 {flags} b.cu; {link} -shared -s b.o -o libb.so");
    project.sh(&build(""));
    for link in &links {
        assert_mentions(&project.fails(link), &["`table`", "on sm_80", "libb.so"]);
    }
    project.write("exported.h", r#"extern "C" __attribute__((visibility("default"))) int b();"#);
    project.sh(&format!("{}; {}", build("-Xcompiler -fvisibility=hidden -include exported.h"), links.join("; ")));
}

#[test]
fn only_the_ptx_that_a_cubin_was_compiled_from_is_evidence() {
    let project = Project::with_shims();
    let source = "__device__ int table[] = {1, 2}, older[] = {3, 4};
        __global__ void k(int *p) {
            *p = table[*p] + older[*p];
        #if __CUDA_ARCH__ < 800
            older[*p] = 1;
        #endif
        }";
    project.write("a.cu", source);
    // The two toolkits store the virtual architecture in different places.
    for cuda in ["$CUDA", "$DEPS/cuda13/nvidia/cu13"] {
        project.sh(&format!(
            "{cuda}/bin/nvcc -ccbin g++ -Xcompiler -fPIC -dc a.cu \
               -gencode arch=compute_75,code=sm_80 -gencode arch=compute_75,code=compute_75 \
               -gencode arch=compute_80,code=compute_80
             g++ -B$SHIMS -Wl,--fatlink-cuda-path={cuda} -shared a.o -o liba.so"
        ));
        let record = project.sh("readelf -p .note.fatlink.variables liba.so");
        assert!(record.contains("table") && !record.contains("older"), "{record}");
    }
}

#[test]
fn nvshmem_has_its_state_in_each_image() {
    let project = Project::recording(&["a", "b"]);
    for name in ["a", "b"] {
        project.hip(name, "gfx90a", &launcher(name, "++nvshmemi_state", "extern __device__ int nvshmemi_state;"));
    }
    project.hip("state", "gfx90a", "__device__ int nvshmemi_state;");
    project.sh(&format!(
        "gcc -shared recorder.o -o librecorder.so; {LINK} -shared b.o state.o -o libb.so
         {LINK} main.o a.o state.o ./libb.so ./librecorder.so -o app"
    ));
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}

#[test]
fn the_old_drivers_members_count_if_the_host_loads_them() {
    let project = Project::recording(&["a", "b"]);
    project.write("count.hip", "__device__ int count;");
    project.write("a.hip", launcher("a", "count", "extern __device__ int count;"));
    project.write("b.hip", launcher("b", "++count", "extern __device__ int count;"));
    let compile = format!("{} --offload-arch=gfx90a -c", HIP.replace("--offload-new", "--no-offload-new"));
    let driver = "clang++-22 -B$SHIMS -fgpu-rdc --hip-link -no-hip-rt --offload-arch=gfx90a";
    project.sh(&format!(
        "{compile} count.hip a.hip b.hip; ar rcs liba.a a.o count.o; {driver} -shared b.o count.o -o libb.so
         gcc -shared recorder.o -o librecorder.so"
    ));
    let message = project.fails(&format!("{driver} main.o ./libb.so liba.a ./librecorder.so -o app"));
    assert_mentions(&message, &["liba.a(count.o)", "own copy of `count`", "libb.so"]);

    // Either way of linking the driver's objects into a library leaves a copy that a second library meets.
    for link in [driver, "g++ -B$SHIMS"] {
        let pair =
            format!("{link} -shared a.o count.o -o liba.so; g++ -B$SHIMS main.o ./liba.so ./libb.so ./librecorder.so");
        assert_mentions(&project.fails(&pair), &["`count` would exist twice on gfx90a", "liba.so", "libb.so"]);
    }
}

#[test]
fn a_weak_variable_that_nothing_defines_is_refused_for_amd() {
    let project = Project::recording(&["a"]);
    project.hip(
        "a",
        "gfx90a",
        &launcher("a", "&limit ? limit : 0", "extern __device__ int limit __attribute__((weak));"),
    );
    let link = format!("{LINK} main.o a.o recorder.o -o app");
    assert_mentions(&project.fails(&link), &["a.o", "weak variable `limit` for gfx90a", "define it"]);
    project.hip("limit", "gfx90a", "__device__ int limit = 3;");
    project.sh(&format!("{link} limit.o"));
    assert_eq!(project.launches(), "k_a in gfx90a");

    // This is how ROCm's headers declare it.
    let built_in = "struct Index { __device__ operator int() const { return 0; } };
        extern const __device__ __attribute__((weak)) Index threadIdx;";
    project.write("a.hip", launcher("a", "threadIdx", built_in));
    project.sh(&format!("{HIP} --offload-arch=gfx90a -O0 -c a.hip; {link}"));
    assert_eq!(project.launches(), "k_a in gfx90a");
}
