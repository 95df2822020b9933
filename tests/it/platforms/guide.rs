//! The examples of `docs/contributing/linker-arrays.md`, taken from the page itself.

use super::{macho, windows};
use crate::support::Project;

fn examples(format: &str, compiler: &str) -> Project {
    let project = Project::new();
    project.write_c_blocks("docs/contributing/linker-arrays.md");
    project.write("plum.c", "#include \"record.h\"\nRECORD(plum, 100);\n");
    project.sh(&format!(
        "{compiler} -O2 -Wall -Werror -fdata-sections '-DFORMAT=\"{format}.h\"' -c main.c apple.c plum.c"
    ));
    project
}

/// The objects with records, and the sum of their values.
const CASES: [(&str, i32); 2] = [("", 0), ("apple.o plum.o", 142)];

#[test]
fn the_elf_example_runs() {
    let project = examples("elf", "gcc -fPIC");
    project.sh("gcc -shared -O2 -fPIC '-DFORMAT=\"elf.h\"' -Dmain=other main.c plum.o -o libother.so");
    for linker in ["bfd -Wl,-z,start-stop-gc", "gold", "lld", "mold"] {
        for (objects, sum) in CASES {
            project.sh(&format!(
                "gcc -B $LLVM -fuse-ld={linker} -Wl,--gc-sections,--no-as-needed main.o {objects} ./libother.so -o program"
            ));
            assert_eq!(project.run("./program").status, Some(sum), "{linker} {objects}");
        }
    }
}

#[test]
fn the_coff_example_runs() {
    let project = examples("coff", &format!("clang-22 {}", windows::MSVC));
    windows::add_msvc_runtime(&project);
    project.write("pad.s", ".section records$M,\"dr\"\n.balign 64\n.zero 8\n");
    project.sh(&format!("clang-22 {} -c pad.s", windows::MSVC));
    for (objects, sum) in CASES.into_iter().chain([("apple.o pad.o plum.o", 142)]) {
        project.sh(&format!("$LLVM/lld-link /nodefaultlib /opt:ref /out:a.exe start.o main.o {objects} c.lib"));
        assert_eq!(project.run(&format!("{}; wine a.exe &>log", windows::START_WINE)).status, Some(sum), "{objects}");
    }
}

#[test]
fn the_macho_example_runs() {
    let project = examples("macho", "clang-22 --target=x86_64-apple-macos13");
    let loader = macho::loader(&project, "x86_64");
    for linker in macho::LINKERS {
        for (objects, sum) in CASES {
            project.sh(&format!("{linker} -arch x86_64 {} -dead_strip main.o {objects} -o program", macho::SYSTEM));
            assert_eq!(project.run(&format!("{loader} program")).status, Some(sum), "{linker} {objects}");
        }
    }
}
