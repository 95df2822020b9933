//! `prune` of programs and shared libraries, which must then load, link and compute as before.

use super::{BALLAST, HIP_FLAGS, KERNEL};
use crate::support::*;

const LINKERS: [&str; 4] = ["bfd", "gold", "lld", "mold"];
/// The linker's flags, and whether the kernels are in a library.
const FORMS: [(&str, bool); 4] =
    [("-pie", false), ("-no-pie", false), ("-pie -Wl,-z,pack-relative-relocs", false), ("-shared", true)];
/// What packagers do to a file afterwards.
const EDITS: [&str; 10] = [
    "eu-strip FILE",
    "eu-strip -f debug FILE; patchelf --add-needed libm.so.6 FILE",
    "PYTHONPATH=$DEPS/lief python3 -c 'import lief; f = lief.parse(\"FILE\"); f.add_library(\"libm.so.6\"); f.write(\"FILE\")'",
    "strip FILE",
    "$LLVM/llvm-strip FILE",
    "objcopy --only-keep-debug FILE debug; objcopy --strip-debug --add-gnu-debuglink=debug FILE",
    "$LLVM/llvm-objcopy --add-section .note.extra=main.c FILE",
    "patchelf --add-rpath /a/folder/with/a/name/that/is/longer/than/any/before FILE",
    "strip FILE; patchelf --add-needed libm.so.6 FILE; patchelf --add-needed libdl.so.2 FILE",
    "$FATLINK prune FILE --compress -o FILE",
];

/// Links `objects` in every form with every linker, prunes the result, and has `check` run `./program`.
fn in_every_form(project: &Project, objects: &str, libraries: &str, keep: &str, check: impl Fn(&str, &str)) {
    for (linker, (flags, is_library)) in LINKERS.into_iter().flat_map(|linker| FORMS.map(|form| (linker, form))) {
        // gold cannot pack relocations, and the mold of Debian 12 leaves out what glibc demands for them.
        if flags.contains("pack") && matches!(linker, "gold" | "mold") {
            continue;
        }
        let (file, main) = if is_library { ("libk.so", "") } else { ("program", "main.o") };
        project.sh(&format!(
            "gcc -B$LLVM -fuse-ld={linker} {flags} {main} {objects} {libraries} -Wl,--build-id,-z,relro -o wide
             $FATLINK prune wide --gpu {keep} -o {file}
             $FATLINK verify {file}
             diff <(readelf -n wide) <(readelf -n {file})
             addresses() {{ nm $1 | grep -v -i 'fatbin\\|offloading\\|fatlink'; readelf -lW $1 | awk '/RELRO/ {{ print $3, $6 }}'; }}
             diff <(addresses wide) <(addresses {file})"
        ));
        let case = format!("{linker} {flags}");
        assert!(project.size_of(file) + 70_000 < project.size_of("wide"), "{case} did not shrink");
        if is_library {
            project.sh(&format!("gcc -B$LLVM -fuse-ld={linker} main.o ./libk.so {libraries} -o program"));
        }
        check(&case, file);
    }
}

#[test]
fn hip_computes_the_same_on_the_simulated_gpu() {
    let project = Project::with_shims();
    let source = |name: &str| {
        format!(
            "{}static __global__ void k(int *p) {{ *p += {name}_table[0]; }}
             extern \"C\" int {name}() {{ int *p, r = 40; (void)hipMalloc(&p, 4); (void)hipMemcpyHtoD(p, &r, 4);
               k<<<1, 1>>>(p); (void)hipMemcpyDtoH(&r, p, 4); return r; }}",
            BALLAST.replace("ballast", &format!("{name}_table"))
        )
    };
    project.real_hip("a", &source("a"), "-O2");
    project.real_hip("b", &source("b").replace("40", "50"), "-O2 -fno-gpu-rdc --no-offload-new-driver");
    project.main_calling(&["a", "b"]);
    project.sh("gcc -B$SHIMS -r a.o -o linked.o");
    in_every_form(&project, "linked.o b.o", HIP_RUNTIME, "gfx1100", |case, _| {
        assert_eq!(project.sh(&on_gpu("gfx1100", "./program")), "41 51", "{case}");
    });
}

/// The CPU's image comes last, so it has to move.
#[test]
fn openmp_computes_the_same_on_the_cpu_device() {
    let project = Project::with_shims();
    project.openmp_kernel("a", "DEV(7)", "");
    project.main_calling(&["a"]);
    project.write("gpu.hip", BALLAST);
    project.sh(&format!(
        "clang-22 {HIP_FLAGS} --offload-arch=gfx90a --offload-device-only --no-gpu-bundle-output gpu.hip -o gpu.hsaco
         gcc -B$SHIMS -shared a.o -o a.so; $FATLINK extract a.so -o cpu.img
         $LLVM/llvm-objcopy --remove-section .llvm.offloading a.o
         $FATLINK wrap --kind openmp gpu.hsaco cpu.img -o images.o"
    ));
    let runtime = "-L$LLVM/../lib -Wl,-rpath,$LLVM/../lib,--allow-shlib-undefined -lomptarget -lomp";
    in_every_form(&project, "a.o images.o", runtime, "x86_64-pc-linux-gnu", |case, _| {
        assert_eq!(project.sh("./program"), "7", "{case}");
    });
}

#[test]
fn the_result_is_an_ordinary_file() {
    let project = Project::new();
    project.wide_objects("-g");
    project.main_calling(&["launch"]);
    project.sh("gcc -shared -fPIC $FIXTURES/recorder/recorder.c -o runtime.so");
    in_every_form(&project, "k.o other.o", "./runtime.so", "gfx90a", |case, file| {
        project.sh(&format!("cp {file} pruned"));
        for edit in EDITS {
            let try_on = |original: &str| {
                project.run(&format!(
                    "cp {original} {file}; {}; ./program; $FATLINK verify {file}",
                    edit.replace("FILE", file)
                ))
            };
            let outcome = try_on("pruned");
            let is_right = outcome.status == Some(0) && outcome.stdout.contains("\n7 ");
            // Some tools break some linkers' files by themselves.
            assert!(is_right || try_on("wide").status != Some(0), "{case}, {edit}: {outcome:?}");
            assert!(!is_right || project.size_of(file) < project.size_of("wide"), "{case}, {edit}: it has grown back");
        }
    });
}

#[test]
fn aarch64_runs_under_qemu() {
    let project = Project::new();
    project.wide_objects("--target=aarch64-linux-gnu -mbranch-protection=standard");
    project.write("main.c", "int launch(void);\nint main(void) { return launch() != 7; }\n");
    let link = "clang-22 --target=aarch64-linux-gnu -fuse-ld=lld";
    project.sh(&format!("{link} -shared -fPIC $FIXTURES/recorder/recorder.c -o runtime.so"));
    for (flags, file) in [("main.c -pie", "program"), ("main.c -no-pie", "program"), ("-shared", "libk.so")] {
        let log = project.sh(&format!(
            "{link} {flags} k.o other.o ./runtime.so -o wide; $FATLINK prune wide --gpu gfx90a -o {file}
             [ {file} = program ] || {link} main.c ./libk.so -o program
             qemu-aarch64 -L /usr/aarch64-linux-gnu ./program"
        ));
        assert_mentions(&log, &["launch k in gfx90a\n"]);
        assert!(project.size_of(file) + 250_000 < project.size_of("wide"), "{flags}");
    }
}

/// Each way of reaching the second fat binary other than through its record.
#[test]
fn a_container_that_something_else_points_at_keeps_its_place() {
    let project = Project::new();
    project.wide_objects("");
    project.write(
        "main.c",
        "int printf(const char *, ...);\nconst char *find(void);\nint main(void) { printf(\"%.24s\", find()); }\n",
    );
    project.sh("gcc -shared -fPIC $FIXTURES/recorder/recorder.c -o runtime.so
                objcopy --add-symbol second=.hip_fatbin:0,global other.o");
    let hidden = "extern const char second[] __attribute__((visibility(\"hidden\")));";
    for (source, flags) in [
        (format!("{hidden} const char *find(void) {{ return second; }}"), "-fPIE -pie -s"),
        (format!("{hidden} const char *find(void) {{ return second; }}"), "-fno-pic -no-pie -s"),
        (format!("{hidden} const char *volatile p = second; const char *find(void) {{ return p; }}"), "-fPIE -pie -s"),
        (
            format!("{hidden} const char *volatile p = second; const char *find(void) {{ return p; }}"),
            "-fno-pic -no-pie -s",
        ),
        (
            "void *dlsym(void *, const char *); const char *find(void) { return dlsym(0, \"second\"); }".into(),
            "-rdynamic -s",
        ),
    ] {
        project.write("find.c", &source);
        let outcome = project.ok(&format!(
            "gcc -O2 {flags} main.c find.c k.o other.o ./runtime.so -o wide; $FATLINK prune wide --gpu gfx90a -o program; ./program"
        ));
        assert_mentions(&outcome.stdout, &["__CLANG_OFFLOAD_BUNDLE__"]);
        assert_mentions(&outcome.stderr, &["kept 2 of 6 images", "stay in the file as zeros"]);
    }
}

#[test]
fn ptx_machine_code_and_leftovers_are_chosen_apart() {
    let project = Project::with_shims();
    project.write("k.cu", KERNEL);
    project.sh("$CUDA/bin/nvcc -ccbin g++ -Xcompiler -fPIC -dc k.cu -gencode arch=compute_80,code=sm_80 \
                  -gencode 'arch=compute_90,code=[sm_90,compute_90]'
                g++ -B$SHIMS -Wl,--fatlink-cuda-path=$CUDA -shared k.o -L$CUDA/targets/x86_64-linux/lib -lcudart -o wide.so");
    for (flags, kept) in [
        ("--gpu sm_80,compute_90", "sm_80.cubin sm_80.cubin sm_90.ptx"),
        ("--gpu '8.0;9.0' --format cubin --drop-unlinked", "sm_80.cubin sm_90.cubin"),
        ("--gpu sm_90 --drop-unlinked --compress=lz4", "sm_90.cubin"),
    ] {
        let listed = project.sh(&format!(
            "$FATLINK prune wide.so {flags} -o small.so; $FATLINK verify small.so >&2
             $CUDA/bin/cuobjdump -all -lelf -lptx small.so | grep -o 'sm_.*' | sort | xargs"
        ));
        assert_eq!(listed, kept, "{flags}");
    }
    let refusal = project.fails("$FATLINK prune wide.so --gpu sm_90,sm_120 --drop-unlinked -o small.so");
    assert_mentions(&refusal, &["sm_120 would lose `k`", "keep the unlinked images"]);
    let warning = project.ok("$FATLINK prune wide.so --gpu sm_90 --compress=zstd -o small.so").stderr;
    assert_mentions(&warning, &["now needs driver 550"]);
}

#[test]
fn what_cannot_be_done_is_refused_and_leaves_nothing() {
    let project = Project::new();
    project.wide_library("wide.so");
    project.sh("$FATLINK prune wide.so --compress -o small.so
                $FATLINK extract wide.so -d images >/dev/null
                $FATLINK wrap --kind hip --host x86_64-pc-windows-msvc images/*.1.* -o k.obj
                lld-link-22 -dll -noentry -force:unresolved k.obj -out:k.dll 2>/dev/null");
    assert_mentions(&project.fails("$FATLINK prune small.so --decompress -o out"), &["small.so", "no room"]);
    assert_mentions(&project.fails("$FATLINK prune k.dll --compress -o out"), &["a linked PE file cannot be pruned"]);
    let report = project.sh("$FATLINK prune wide.so --compress --dry-run --json -o out; test ! -e out");
    assert_mentions(&report, &[&format!("\"size_after\": {}", project.size_of("small.so"))]);
}

#[test]
fn an_empty_section_may_lie_past_the_end_of_the_file() {
    let project = Project::new();
    project.wide_library("wide.so");
    let mut bytes = project.read("wide.so");
    let table = usize::from_le_bytes(*bytes[40..].first_chunk().unwrap());
    let is_code = |header: &&mut [u8; 64]| header[8] & 4 != 0;
    let header = bytes[table..].as_chunks_mut().0.iter_mut().find(is_code).unwrap();
    header[24..40].copy_from_slice(&[1u64 << 30, 0].map(u64::to_le_bytes).concat());
    project.write("odd.so", bytes);
    project.sh("$FATLINK prune odd.so --compress -o small.so");
    assert!(project.size_of("small.so") < project.size_of("odd.so"));
}
