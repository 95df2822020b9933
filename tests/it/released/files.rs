//! The files that earlier releases stored open whole, link and run.

use serde_json::Value;

use crate::support::*;

/// A language's function, which is also the name of its host object; its runtime; and what its program prints.
struct Language {
    name: &'static str,
    runtime: &'static str,
    prints: &'static str,
}

const RECORDER: &str = "$FIXTURES/recorder/recorder.c";
const LIBOMPTARGET: &str = "-L$LLVM/../lib -Wl,-rpath,$LLVM/../lib -lomptarget -lomp";
const HIP: Language = Language { name: "hip", runtime: RECORDER, prints: "launch k_hip in gfx942,gfx90a\n" };
const CUDA: Language = Language { name: "cuda", runtime: RECORDER, prints: "launch k_cuda in sm_80" };
const OPENMP: Language = Language { name: "openmp", runtime: LIBOMPTARGET, prints: "result 42\n" };

const PLAIN: &str = "gcc -B$LLVM -fuse-ld=lld";
const THROUGH_FATLINK: &str = "gcc -B$SHIMS -fuse-ld=lld";

/// The folders in `fixtures/released`. The second is that of the last commit that called itself 0.1.0.
const RELEASES: [&str; 2] = ["0.1.0", "0.1.0-12fec1a"];

fn released(release: &str) -> Project {
    let project = Project::with_shims();
    project.sh(&format!("cp -R $FIXTURES/released/{release}/* ."));
    project
        .write("main.c", "#include <stdio.h>\nint NAME(void);\nint main(void) { printf(\"result %d\\n\", NAME()); }\n");
    project
}

/// Links a program that calls the language's function, and gives what it prints.
#[track_caller]
fn output(project: &Project, language: &Language, link: &str) -> String {
    let Language { name, runtime, .. } = language;
    project.ok(&format!("{link} -DNAME={name} main.c {runtime} -o app; $FATLINK verify app >&2; ./app")).stdout
}

#[track_caller]
fn assert_runs(project: &Project, language: &Language, link: &str) {
    assert_mentions(&output(project, language, link), &[language.prints]);
}

/// An object may have gained fields. All else is as it was.
fn assert_contains(now: &Value, then: &Value, place: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (key, then) in then {
                let place = format!("{place}.{key}");
                assert_contains(now.get(key).unwrap_or_else(|| panic!("{place} is gone")), then, &place);
            }
        }
        (Value::Array(now), Value::Array(then)) => {
            assert_eq!(now.len(), then.len(), "the length of {place}");
            for (index, (now, then)) in now.iter().zip(then).enumerate() {
                assert_contains(now, then, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

#[test]
fn the_json_of_the_release_is_contained_in_todays() {
    for project in RELEASES.map(released) {
        for (command, arguments) in [
            ("inspect", "--all stored/*"),
            ("verify", "stored/*"),
            ("diff", "stored/hip-plain.hipfb stored/hip-packed.o"),
        ] {
            let now = serde_json::from_str(&project.sh(&format!("$FATLINK {command} --json {arguments}"))).unwrap();
            let then = serde_json::from_slice(&project.read(&format!("printed/{command}.json"))).unwrap();
            assert_contains(&now, &then, command);
        }
    }
}

#[test]
fn extraction_gives_the_same_names_and_bytes() {
    for project in RELEASES.map(released) {
        let now = project.sh("$FATLINK extract stored/* -d images >/dev/null; sha256sum images/*");
        assert_eq!(now, project.sh("cat printed/images.sha256"));
    }
}

#[test]
fn each_container_is_wrapped_and_runs() {
    for project in RELEASES.map(released) {
        for (language, containers) in [
            (OPENMP, &["v1.bin", "v2.bin"][..]),
            (HIP, &["plain.hipfb", "zstd.hipfb", "zlib-v2.hipfb"]),
            (CUDA, &["plain.fatbin", "lz4.fatbin", "zstd.fatbin"]),
        ] {
            let name = language.name;
            for container in containers {
                // The recording runtime cannot decompress.
                let plain =
                    if name == "openmp" { "cp $file images" } else { "$FATLINK prune $file --decompress -o images" };
                project.sh(&format!(
                    "file=stored/{name}-{container}; {plain}; $FATLINK wrap --kind {name} images -o images.o"
                ));
                assert_runs(&project, &language, &format!("{PLAIN} images.o inputs/{name}.o"));
            }
        }
    }
}

#[test]
fn packed_objects_link_and_run() {
    for project in RELEASES.map(released) {
        for language in [HIP, OPENMP] {
            assert_runs(
                &project,
                &language,
                &format!("{THROUGH_FATLINK} inputs/{0}.o stored/{0}-packed.o", language.name),
            );
        }
    }
}

#[test]
fn wrapped_objects_run_after_any_linker() {
    for project in RELEASES.map(released) {
        for language in [HIP, CUDA, OPENMP] {
            for driver in [PLAIN, THROUGH_FATLINK] {
                assert_runs(&project, &language, &format!("{driver} stored/{0}-wrapped.o inputs/{0}.o", language.name));
            }
        }
    }
}

#[test]
fn relocatable_objects_run_alone_and_beside_fresh_ones() {
    for project in RELEASES.map(released) {
        for language in [HIP, OPENMP] {
            assert_runs(&project, &language, &format!("{PLAIN} stored/{}-relocatable.o", language.name));
        }

        let kernel = "extern \"C\" __global__ void k_fresh() {}\nextern \"C\" int hip();";
        project.hip(
            "fresh",
            "gfx1100",
            &format!("{kernel}\nextern \"C\" int fresh() {{ k_fresh<<<1, 1>>>(); return hip(); }}"),
        );
        let link =
            format!("{THROUGH_FATLINK} stored/hip-relocatable.o fresh.o -DNAME=fresh main.c {RECORDER}; ./a.out");
        assert_mentions(&project.sh(&link), &["launch k_fresh in gfx1100\n", HIP.prints]);

        project.openmp_kernel("fresh", "DEV(7)", "");
        project.main_calling(&["openmp", "fresh"]);
        let link = format!("{THROUGH_FATLINK} main.o stored/openmp-relocatable.o fresh.o {LIBOMPTARGET}; ./a.out");
        assert_eq!(project.sh(&link), "42 7");
    }
}

#[test]
fn the_option_file_and_the_alias_file_choose_the_same_targets() {
    for project in RELEASES.map(released) {
        let link = format!("{THROUGH_FATLINK} inputs/hip.o stored/hip-packed.o");
        for (alias, targets) in [("old", "gfx90a"), ("lab", "gfx942,gfx90a")] {
            let printed =
                output(&project, &HIP, &format!("FATLINK_ALIASES=inputs/aliases {link} -Wl,--offload={alias}"));
            assert_mentions(&printed, &[&format!("launch k_hip in {targets}\n")]);
        }

        let log =
            project.ok(&format!("{link} -Wl,--offload-options=inputs/options -DNAME=hip main.c {RECORDER} -o app"));
        assert_mentions(&(log.stdout + &log.stderr), &["gfx942 (HIP) with -O1 -g0"]);
        let report: Value = serde_json::from_str(&project.sh("$FATLINK inspect --json app")).unwrap();
        let images = serde_json::json!([{ "arch": "gfx942", "compression": "zstd" }]);
        assert_contains(&report["files"][0]["images"], &images, "images");
    }
}

/// An upgrade in place leaves the folder as it was: links to the program, under the names of that release.
#[test]
fn the_folder_that_setup_made_still_works() {
    for project in RELEASES.map(released) {
        project.sh("rm $SHIMS/*; while read -r name; do ln -s $FATLINK $SHIMS/$name; done <printed/setup-names");
        for linker in ["", "-fuse-ld=bfd", "-fuse-ld=gold", "-fuse-ld=lld", "-fuse-ld=mold"] {
            assert_runs(&project, &HIP, &format!("gcc -B$SHIMS {linker} inputs/hip.o stored/hip-packed.o"));
        }
        assert_runs(&project, &HIP, "clang-22 -B$SHIMS -fuse-ld=fatlink inputs/hip.o stored/hip-packed.o");

        // clang runs the packager or the bundler from the folder when it compiles, and the wrapper when it links.
        let source = "--offload-arch=gfx90a,gfx942 -DNAME=hip -c $FIXTURES/released/sources/kernel.cu";
        for compiler in
            ["clang-22 --offload-new-driver", "clang-22 --no-offload-new-driver", "clang-19 --offload-new-driver"]
        {
            let flags = "-B$SHIMS -x hip -fgpu-rdc -nogpulib -nogpuinc -fPIC -include $FIXTURES/include/gpu.h";
            assert_mentions(&project.ok(&format!("{compiler} -v {flags} {source}")).stderr, &["/shims/"]);
            let link = "FATLINK_EXPLAIN=1 clang-22 -B$SHIMS --offload-link -fuse-ld=lld kernel.o 2>log";
            assert_runs(&project, &HIP, link);
            assert_mentions(&project.sh("cat log"), &["gfx942 links kernel.o"]);
        }
    }
}

/// That release put the program headers in a segment of their own, where `eu-strip` loses them.
#[test]
fn shrunk_libraries_run_and_are_mended_by_another_prune() {
    let project = released(RELEASES[1]);
    // The library was linked without the C library, whose own `atexit` is hidden.
    project.write("atexit.c", "int atexit(void (*function)(void)) { return 0; }");
    for linker in ["bfd", "lld"] {
        let link = format!("{PLAIN} -rdynamic atexit.c ./library.so");
        project.sh(&format!("cp stored/hip-shrunk-{linker}.so library.so"));
        assert_mentions(&output(&project, &HIP, &link), &["launch k_hip in gfx90a,gfx942\n"]);
        project.sh("$FATLINK prune library.so --gpu gfx942 --in-place; eu-strip library.so");
        assert_mentions(&output(&project, &HIP, &link), &["launch k_hip in gfx942\n"]);
    }
}
