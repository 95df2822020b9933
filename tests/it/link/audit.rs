//! The forecast of what the host linker loads is wrong, and the program is right all the same.

use super::*;
use crate::support::*;

/// `a.o` and `b.o` have a kernel each, and `plain-a.o` and `plain-b.o` have the same host functions without one.
fn project() -> Project {
    let project = Project::recording(&["a", "b"]);
    for name in ["a", "b"] {
        project.hip_kernel(name, "gfx90a");
        project.sh(&format!("echo 'int {name}(void) {{ return 0; }}' | gcc -c -x c - -o plain-{name}.o"));
    }
    project
}

/// `./swapping-LINKER`, which reads the file `$LOADED` wherever the line names `$NAMED`.
fn write_swapping_linker(project: &Project, linker: &str) {
    project.write("draft", format!("#!/bin/bash\nexec {linker} \"${{@/#$NAMED/$LOADED}}\"\n"));
    project.sh(&format!("install draft swapping-{linker}"));
}

#[test]
fn every_linker_is_followed_to_the_objects_that_it_loads() {
    let project = project();
    project.sh("gcc -shared recorder.o -o librecorder.so");
    for linker in ["ld.bfd", "ld.gold", "ld.lld-22", "ld.mold"] {
        write_swapping_linker(&project, linker);
        let launches = |named: &str, loaded: &str, objects: &str| {
            let variables = format!("NAMED={named} LOADED={loaded} FATLINK_LINKER=$PWD/swapping-{linker}");
            let linked = project.ok(&format!("{variables} gcc -B$SHIMS main.o {objects} ./librecorder.so -o app"));
            assert_eq!(linked.stdout + &linked.stderr, "", "{linker}");
            project.launches()
        };
        // Beside foreseen device code, and with none foreseen at all.
        let both = launches("plain-b.o", "b.o", "a.o plain-b.o -s -Wl,--gc-sections");
        assert_eq!(both, "k_a in gfx90a; k_b in gfx90a", "{linker}");
        assert_eq!(launches("plain-b.o", "b.o", "plain-a.o plain-b.o"), "k_b in gfx90a", "{linker}");
        assert_eq!(launches("b.o", "plain-b.o", "a.o b.o"), "k_a in gfx90a", "{linker}");
        assert_eq!(launches("b.o", "plain-b.o", "plain-a.o b.o"), "", "{linker}");
    }
    project.assert_no_temporaries();
}

#[test]
fn objects_that_register_themselves_are_followed_too() {
    let project = project();
    write_swapping_linker(&project, "ld.bfd");
    project.write("b.cu", launcher("b", "1", ""));
    let old_driver = HIP.replace("--offload-new", "--no-offload-new");
    for (compile, gpu) in [
        ("$CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -dc b.cu".to_owned(), "sm_80"),
        (format!("{old_driver} --offload-arch=gfx90a -c b.hip"), "gfx90a"),
    ] {
        project.sh(&format!(
            "{compile}; export NAMED=plain-b.o LOADED=b.o FATLINK_LINKER=$PWD/swapping-ld.bfd FATLINK_CUDA_PATH=$CUDA
             g++ -B$SHIMS main.o plain-a.o plain-b.o recorder.o -o app"
        ));
        assert_eq!(project.launches(), format!("k_b in {gpu}"));
    }
}

#[test]
fn remapped_inputs_and_inputs_in_sections_are_followed() {
    let project = project();
    project.write("map", "# Swaps\r\n\r\nplain-b.o=b.o\r\n");
    project.write("more.ld", "SECTIONS { .more : { b.o(.nothing) } } INSERT AFTER .text;");
    for options in ["-fuse-ld=lld plain-b.o -Wl,--remap-inputs-file=map", "-fuse-ld=bfd -Wl,-T,more.ld"] {
        project.sh(&format!("clang-22 -B$SHIMS main.o a.o recorder.o {options} -o app"));
        assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
    }
}

#[test]
fn a_device_link_that_fails_on_a_wrong_forecast_is_made_again() {
    let project = project();
    project.hip("broken", "gfx90a", &launcher("b", "nowhere()", "__device__ int nowhere();"));
    write_swapping_linker(&project, "ld.bfd");
    let link = "NAMED=broken.o FATLINK_LINKER=$PWD/swapping-ld.bfd gcc -B$SHIMS main.o a.o broken.o recorder.o -o app";
    assert_eq!(project.ok(&format!("LOADED=b.o {link}")).stderr, "");
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
    assert_mentions(&project.fails(&format!("LOADED=broken.o {link}")), &["broken.o needs `nowhere()`"]);
}

#[test]
fn a_linker_that_cannot_report_has_its_entries_checked() {
    let project = project();
    let script = r#"[ "$1" = --version ] || exec ld.bfd "${@/#$NAMED/$LOADED}" $ADDED"#;
    project.write("draft", format!("#!/bin/bash\n{script}\n"));
    project.write("long", "-L/some/folder/that/is/not/there\n".repeat(5000));
    project.sh("install draft unknown; echo precious >a.out");
    let link = |swap: &str, objects: &str| {
        format!("{swap} FATLINK_LINKER=$PWD/unknown gcc -B$SHIMS main.o {objects} recorder.o -o app")
    };
    let log = project.ok(&link("NAMED=none FATLINK_EXPLAIN=1", "a.o b.o")).stderr;
    assert_mentions(&log, &["does not report what it loads"]);
    let message = project.fails(&link("NAMED=none ADDED=b.o", "a.o -Wl,@long"));
    assert_mentions(&message, &["the device code of `k_b` was not linked"]);
    let message = project.fails(&link("NAMED=b.o LOADED=plain-b.o", "a.o b.o"));
    assert_mentions(&message, &["b.o: the linker's output has no entry for `k_b`"]);
    assert_eq!(project.sh("test ! -e app; cat a.out"), "precious");
}

/// A question about the linker's folders becomes a link if a script adds an input to it.
#[test]
fn a_question_to_a_linker_behind_a_script_writes_no_file() {
    let project = project();
    project.write("draft", "#!/bin/sh\nexec ld.bfd \"$@\" b.o\n");
    project.sh("install draft site-linker; echo precious >a.out");
    project.sh("$FATLINK link --linker=./site-linker -- -shared a.o -lm -o liba.so");
    assert_eq!(project.sh("cat a.out"), "precious");
}

#[test]
fn the_user_sees_what_the_linker_prints_for_them_and_no_more() {
    let project = project();
    project.sh(
        "ar rcs libplain.a plain-a.o plain-b.o; ar rcs libkernels.a a.o b.o; gcc -shared recorder.o -o librecorder.so",
    );
    for linker in ["bfd", "gold", "lld", "mold"] {
        for option in ["-O1", "-M", "-y,a"] {
            let link = format!("gcc -fuse-ld={linker} -fno-lto main.o libplain.a -Wl,{option} -o app");
            let (ours, theirs) = (project.ok(&format!("{link} -B$SHIMS")), project.ok(&format!("{link} -B$LLVM")));
            assert_eq!((ours.stdout, ours.stderr), (theirs.stdout, theirs.stderr), "{link}");
        }
        let link = format!("gcc -B$SHIMS -fuse-ld={linker} main.o libkernels.a ./librecorder.so -o app");
        assert_mentions(&project.sh(&format!("{link} -Wl,--trace")), &["main.o", "libkernels.a"]);
    }
}

#[test]
fn a_trace_that_the_user_asks_for_is_the_linkers_own() {
    let project = project();
    project.sh("ar rcs libplain.a plain-a.o plain-b.o");
    for (linker, option) in
        [("bfd", "-t"), ("bfd", "-t,-t"), ("gold", "--verbose"), ("lld", "--verbose"), ("lld", "-t")]
    {
        let link = format!("gcc -fuse-ld={linker} -fno-lto main.o libplain.a -Wl,{option} -o app");
        assert_eq!(project.sh(&format!("{link} -B$SHIMS")), project.sh(&format!("{link} -B$LLVM")), "{link}");
    }
}

/// A file that is missed in the report counts as not loaded, and the device would then take the weak default.
#[test]
fn the_report_is_read_whatever_the_files_are_called_and_in_any_language() {
    let project = Project::with_shims();
    let default = on_device("int one(void); __attribute__((weak)) int chosen(void) { return 1; }");
    project.openmp_kernel("kernel", "DEV(10 * one() + chosen())", &default);
    project.openmp_library_code("override", "int chosen(void) { return 2; }");
    for (function, value) in [("other", 7), ("one", 1)] {
        project.openmp_library_code("namesake", &format!("int {function}(void) {{ return {value}; }}"));
        project.sh("ar qcs libnamesakes.a namesake.o");
    }
    project.main_calling(&["kernel"]);
    let names = ["a (1)  b.o", "w: definition of x.o", "    indented.o"];
    for (index, linker) in ["bfd", "gold", "lld", "mold"].iter().enumerate() {
        // GNU ld is slow on the OpenMP runtime, and shares its rules for these names with gold.
        for name in names.iter().take(if index == 0 { 1 } else { names.len() }) {
            let link = format!("{OPENMP} -B$SHIMS -fuse-ld={linker} main.o kernel.o '{name}' libnamesakes.a -o app");
            let outcome = project.ok(&format!("cp override.o '{name}'; LC_ALL=C.UTF-8 LANGUAGE=fr {link}; ./app"));
            assert_eq!((outcome.stdout.trim(), outcome.stderr.as_str()), ("12", ""), "{link}");
        }
    }
}

#[test]
fn an_object_that_is_embedded_as_data_is_not_linked() {
    let project = project();
    for (linker, format) in [("bfd", "elf64-x86-64"), ("gold", "elf64-x86-64"), ("lld", "elf")] {
        let data = format!("-Wl,-b,binary,b.o,-b,{format},-z,noexecstack");
        project.sh(&format!("gcc -B$SHIMS -fuse-ld={linker} main.o a.o plain-b.o {data} recorder.o -o app"));
        assert_eq!(project.launches(), "k_a in gfx90a", "{linker}");
    }
}

#[test]
fn lld_behind_a_script_keeps_the_entries() {
    let project = project();
    project.write("draft", "#!/bin/sh\nexec $LLVM/ld.lld \"$@\"\n");
    project.sh("install draft site-linker
        FATLINK_LINKER=$PWD/site-linker gcc -B$SHIMS main.o a.o b.o recorder.o -Wl,--gc-sections -o app");
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}

#[test]
fn an_output_without_section_headers_passes() {
    let project = project();
    project.sh(&format!("{LINK} main.o a.o b.o recorder.o -Wl,-z,nosectionheader -o app"));
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}

#[test]
fn an_earlier_output_that_the_linker_leaves_alone_is_not_judged() {
    let project = project();
    project.sh("gcc -B$SHIMS main.o a.o b.o recorder.o -o app; $FATLINK link --linker=true -- main.o -o app");
    assert_eq!(project.launches(), "k_a in gfx90a; k_b in gfx90a");
}

#[test]
fn a_library_that_a_member_names_gives_its_kernels() {
    let project = project();
    project.write("c.c", "#pragma comment(lib, \"b\")\nint a(void) { return 0; }\n");
    project.sh("mkdir lib; ar rcs lib/libb.a b.o; clang-22 -c c.c; ar rcs libc1.a c.o");
    project.sh(&format!("{LINK} main.o libc1.a -Llib recorder.o -o app -Wl,--fatlink-reproduce=report.tar"));
    assert_eq!(project.launches(), "k_b in gfx90a");
    assert_mentions(&project.sh("tar tf report.tar"), &["lib/libb.a"]);
}

#[test]
fn emit_images_reads_every_input() {
    let project = project();
    project.sh("head -c 40 /dev/zero >zeros.o; mkdir folder.o; $FATLINK link --emit-images=fine -- a.o -lamdhip64");
    project.write("pointer.o", "version of a file that was never fetched\nsize 1234\n");
    for (inputs, name) in [
        ("a.o pointer.o", "pointer.o"),
        ("a.o misspelt.o", "misspelt.o"),
        ("misspelt.o", "misspelt.o"),
        ("a.o -lnone", "-lnone"),
        ("a.o zeros.o", "zeros.o"),
        ("a.o folder.o", "folder.o"),
    ] {
        assert_mentions(&project.fails(&format!("$FATLINK link --emit-images=images -- {inputs}")), &[name]);
        assert!(!project.path("images").exists());
    }
}
