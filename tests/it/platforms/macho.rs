//! Mach-O programs, under `fixtures/platforms/macho_loader.c`.

use super::{Duplicates, assert_the_rest_works, programs, project_for};
use crate::support::{Project, assert_mentions, blocks};

pub(super) const LINKERS: [&str; 2] = ["$LLVM/ld64.lld", "$DEPS/ld64/bin/x86_64-apple-darwin13.4.0-ld"];
pub(super) const SYSTEM: &str = "-platform_version macos 13.0 13.0 -fixup_chains -Z -L$FIXTURES/platforms -lSystem";

/// Builds the loader, and gives the command that runs a program with it.
pub(super) fn loader(project: &Project, cpu: &str) -> &'static str {
    let (compiler, command) = match cpu {
        "arm64" => ("clang-22 --target=aarch64-linux-gnu -fuse-ld=lld -static", "qemu-aarch64 ./loader"),
        _ => ("gcc", "./loader"),
    };
    project.sh(&format!("{compiler} $FIXTURES/platforms/macho_loader.c -o loader"));
    command
}

/// clang's section names are not valid in Mach-O, so they are changed on the way. The `b` units, which are also those
/// of the library, get the name that clang 23 gives to its entries.
fn run_everything(cpu: &str) {
    let target = format!("--target={cpu}-apple-macos13");
    let compile = |compiler: &str, object: &str| {
        let segment = if object.ends_with("_b.o") { "__LLVM" } else { "__DATA" };
        format!(
            r#"{compiler} -c -emit-llvm -o - | $LLVM/llvm-dis |
               sed -e 's/section "llvm_offload_entries"/section "{segment},offload_entries"/' \
                 -e 's/section ".llvm.rodata.offloading"/section "__DATA,offload_names"/' \
                 -e 's/section ".llvm.offloading"/section "__LLVM,__offloading"/' |
               clang-22 {target} -x ir -c - -o {object}"#
        )
    };
    let project = project_for(&target, compile);
    project.sh(&format!("clang-22 {target} -fno-stack-protector -c $FIXTURES/recorder/recorder.c"));
    let loader = loader(&project, cpu);
    for linker in LINKERS {
        for strip in ["", "-dead_strip"] {
            for program in programs() {
                let inputs = program.inputs("-L. -lunits");
                let outcome = project.ok(&format!(
                    "$FATLINK link --linker={linker} --cuda-path=$CUDA -- -arch {cpu} {SYSTEM} {strip} main.o {inputs} \
                     recorder.o -o program && {loader} program >log"
                ));
                assert_eq!(outcome.stderr, "", "{linker} {strip} {inputs}");
                program.check(&project, "log", Duplicates::Merge);
            }
        }
    }

    let mixed = programs().pop().unwrap();
    project.sh(&format!(
        "clang-22 {target} --offload-link -B $SHIMS --cuda-path=$CUDA -fuse-ld=lld -Wl,-fixup_chains \
         -L$FIXTURES/platforms main.o {} recorder.o -o program && {loader} program >log",
        mixed.inputs("")
    ));
    mixed.check(&project, "log", Duplicates::Merge);

    let link = format!(
        "$FATLINK link --linker=$LLVM/ld64.lld --cuda-path=$CUDA -- -arch {cpu} {SYSTEM} -o program main.o recorder.o"
    );
    assert_the_rest_works(&project, &link, "program", |compiler, object| {
        compile(&format!("{compiler} {target}"), object)
    });
}

#[test]
fn x86_64_runs_after_both_linkers() {
    run_everything("x86_64");
}

#[test]
fn arm64_runs_after_both_linkers() {
    run_everything("arm64");
}

#[test]
fn the_documented_recipes_lead_from_source_to_program() {
    let project = Project::new();
    let blocks = blocks("docs/reference/platforms.md", "sh");
    let step = |name: &str| blocks.iter().find(|block| block.starts_with(&format!("# {name}\n"))).unwrap();
    project.write("app.hip", "extern \"C\" __global__ void k() {}\nint main() { k<<<1, 1>>>(); return 0; }\n");
    let settings = format!(
        "PATH=$(dirname $FATLINK):$LLVM:$PATH TARGET=x86_64-apple-macos13
         FLAGS=\"-nogpulib -nogpuinc -fno-stack-protector -include $FIXTURES/include/gpu.h\"
         LINK=\"-arch x86_64 -dead_strip {SYSTEM} recorder.o\""
    );
    project.sh(&format!(
        "{settings}\n{}clang --target=$TARGET -fno-stack-protector -c $FIXTURES/recorder/recorder.c",
        step("halves")
    ));
    let loader = loader(&project, "x86_64");
    for route in ["pack", "wrap"] {
        let outcome = project.ok(&format!("{settings}\nrm -f app\n{}{loader} app", step(route)));
        assert_eq!(outcome.stderr, "", "{route}");
        assert_mentions(&outcome.stdout, &["launch k in gfx90a\n__hipUnregisterFatBinary 1"]);
    }
}
