//! Runs every `sh` block of the manual that no other test runs, in a folder with the files that it names.

use std::{fs, path::Path};

use super::{KERNEL, add_code_objects, as_reader};
use crate::support::*;

/// The blocks that are not run here: the page, and how the block starts.
const ELSEWHERE: [(&str, &str); 7] = [
    ("docs/reference/build-systems.md", ""),              // systems.rs
    ("docs/guides/ci.md", ""),                            // ci.rs
    ("docs/reference/installing.md", ""),                 // release.rs
    ("docs/reference/library.md", ""),                    // library.rs
    ("docs/reference/platforms.md", "# "),                // platforms/macho.rs
    ("docs/contributing/testing.md", "SELECTION_LINES="), // a unit test, with more rounds
    ("docs/contributing/fuzzing.md", "scripts/fuzz"),     // not in the tests: it takes ten minutes for each target
];

/// The runtimes that a reader has installed are in the test's folder. A cross link ignores `LIBRARY_PATH`.
const LIBRARIES_HERE: &str = "clang() { command clang -Qunused-arguments -L. \"$@\"; }";

/// Lets clang find HIP's headers, and the linker the libraries that HIP's runtime needs.
const ROCM: &str = "export ROCM_PATH=$DEPS/rocm LD_RUN_PATH=$DEPS/rocm/lib";

/// A reader's shell keeps this variable from one block to the next.
const WHEEL: &str = "demo-1.0-py3-none-any.whl";

/// The path of each page of the manual, from the repository's root.
fn pages() -> Vec<String> {
    let script = format!("cd '{}'; find README.md CHANGELOG.md docs -name '*.md' | sort", repo("").display());
    Project::new().sh(&script).lines().map(str::to_owned).collect()
}

#[test]
fn every_block_of_commands_runs() {
    let mut count = 0;
    for page in pages() {
        let project = Project::with_shims();
        for block in blocks(&page, "sh") {
            if !ELSEWHERE.iter().any(|(known, start)| *known == page && block.starts_with(start)) {
                prepare(&project, &page, &block);
                let rocm = if page.ends_with("embedding.md") { ROCM } else { "" };
                let log = as_reader(&project, &format!("{LIBRARIES_HERE}\n{rocm}\nWHEEL={WHEEL}\n{block}"));
                assert!(!log.contains("warning"), "{page}:\n{block}{log}");
                count += 1;
            }
        }
    }
    assert!(count >= 20, "only {count} blocks were found");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in pages().iter().map(|page| repo(page)) {
        let text = fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let found = link.starts_with("https:")
                || target.exists() && (heading.is_empty() || anchors(&target).iter().any(|anchor| anchor == heading));
            assert!(found, "{}: {link}", page.display());
        }
    }
}

/// What a link calls each heading of a page.
fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    let headings = text.lines().filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '));
    headings.map(|heading| heading.replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && c != '-', "")).collect()
}

/// Sizes depend on the compiler's release, so only the first word of each answer is compared.
#[test]
fn the_inspection_transcripts_run() {
    let project = Project::with_shims();
    project.main_calling(&["launch"]);
    let link = |flags: &str| project.sh(&format!("gcc main.o kernels.o $FIXTURES/recorder/recorder.c {flags}"));
    project.hip("kernels", "gfx90a,gfx1100", KERNEL);
    link("-B$SHIMS -o app");
    link("-o broken");
    project.hip("kernels", "gfx90a,gfx942", &format!("{KERNEL}__global__ void another() {{}}"));
    link("-B$SHIMS -o app.new");

    let transcripts = format!("\n{}", blocks("docs/reference/inspection.md", "console").concat());
    let steps: Vec<_> = transcripts.split("\n$ ").skip(1).map(|step| step.split_once('\n').unwrap()).collect();
    assert!(!steps.is_empty());
    for (command, shown) in steps {
        let printed = as_reader(&project, &format!("{command} || [ $? = 1 ]"));
        assert_eq!(printed.contains("error:"), shown.contains("error:"), "{command}\n{printed}");
        let first = shown.split_whitespace().find(|word| *word != "...").unwrap();
        assert_mentions(&printed, &[first]);
    }
}

/// A page's blocks share a folder, so each also sees what the earlier ones made.
fn prepare(project: &Project, page: &str, block: &str) {
    let (_, name) = page.rsplit_once('/').unwrap_or(("", page));
    match name {
        "bug-reports.md" | "diagnostics.md" | "incremental.md" => hip_inputs(project),
        "migrating.md" | "scheduling.md" | "selection.md" => hip_inputs(project),
        "limits.md" | "registration.md" => {
            hip_inputs(project);
            project.sh("gcc -B $SHIMS main.o kernels.o libamdhip64.so -o app");
        }
        "linker-arrays.md" => project.write_c_blocks(page),
        "embedding.md" => {
            project.write_c_blocks(page);
            project.sh("ln -sf $DEPS/rocm/lib/libamdhip64.so .");
        }
        "missing-kernels.md" => {
            hip_inputs(project);
            project.hip("kernels", "gfx90a", &format!("{KERNEL}__global__ void scale() {{}}"));
            project.sh("gcc -B $SHIMS main.o kernels.o libamdhip64.so -o app");
        }
        "faster-builds.md" | "linking.md" => {
            as_reader(project, "cp \"$REPO\"/examples/hello/* .");
        }
        "packaging.md" if block.contains("both.fatbin") => nvidia_images(project),
        "packaging.md" if block.starts_with("fatlink pack") => packaging_inputs(project),
        "pruning.md" => {
            packaging_inputs(project);
            project.sh("$FATLINK pack --compress gfx90a.hsaco gfx1100.hsaco -o k.hipfb");
        }
        "platforms.md" if block.contains("windows") => windows_inputs(project),
        "platforms.md" => aarch64_inputs(project),
        "shrinking.md" if block.starts_with("WHEEL=") => wheels(project),
        "shipping.md" => wheels(project),
        "wrap.md" => {
            nvidia_images(project);
            project.sh("mv sm_80.cubin kernels.sm_80.cubin; mv k.ptx kernels.ptx");
        }
        "targets.md" => {
            project.hip("kernels", "gfx90a,gfx942", KERNEL);
            project.main_calling(&["launch"]);
            project
                .write("Makefile", "app:\n\tgcc -B$(SHIMS) main.o kernels.o $(FIXTURES)/recorder/recorder.c -o app\n");
        }
        _ => {}
    }
}

fn wheels(project: &Project) {
    let build = "$CUDA/bin/nvcc -ccbin g++ -Xcompiler -fPIC -c k.cu -gencode arch=compute_75,code=sm_75 \
                   -gencode arch=compute_80,code=sm_80 -gencode 'arch=compute_90,code=[sm_90,compute_90]'
                 gcc -shared k.o -o k.so";
    project.compile_once(&[("k.cu", KERNEL)], build);
    project.wheel(WHEEL, "k.so");
    project.sh(&format!("mkdir released; cp {WHEEL} released; unzip -q {WHEEL} -d venv"));
}

fn hip_inputs(project: &Project) {
    project.hip("kernels", "gfx90a", KERNEL);
    project.main_calling(&["launch"]);
    project.sh("ln -sfn $SHIMS DIR; gcc -shared -fPIC $FIXTURES/recorder/recorder.c -o libamdhip64.so");
}

fn nvidia_images(project: &Project) {
    project.write("k.ptx", ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry k() { ret; }\n");
    project.sh("for gpu in sm_80 sm_90; do $CUDA/bin/ptxas -arch $gpu k.ptx -o $gpu.cubin; done");
}

fn packaging_inputs(project: &Project) {
    nvidia_images(project);
    add_code_objects(project);
    // The header of an empty SPIR-V module.
    project.write("k.spv", [0x0723_0203_u32, 0x1_0000, 0, 1, 0].map(u32::to_le_bytes).concat());
    project.hip("kernels", "gfx90a,gfx942", KERNEL);
    project.cuda("k", "sm_80", KERNEL, "");
    project.sh("clang-22 --target=amdgcn-amd-amdhsa -nogpulib -mcpu=gfx90a -c -emit-llvm k.ll -o helper.bc
                ar rcs libkernels.a kernels.o k.o
                $FATLINK wrap --kind cuda --host x86_64-linux-gnu sm_80.cubin sm_90.cubin -o images.o
                gcc -shared images.o -o libcublas.so.12");
}

/// A main program, a kernel and the recording runtime, for another host.
fn cross_objects(project: &Project, triple: &str, extension: &str) {
    project.write("kernels.hip", KERNEL);
    project.write("main.c", "int launch(void);\nint main(void) { return launch(); }\n");
    project.sh(&format!(
        "ln -sfn $SHIMS DIR
         {} --target={triple} --offload-arch=gfx90a -c kernels.hip -o kernels.{extension}
         clang-22 --target={triple} -fms-runtime-lib=static -Qunused-arguments -c main.c -o main.{extension}
         clang-22 --target={triple} -mno-stack-arg-probe -c $FIXTURES/recorder/recorder.c -o recorder.{extension}",
        HIP.replace("-fPIC", "")
    ));
}

fn aarch64_inputs(project: &Project) {
    cross_objects(project, "aarch64-linux-gnu", "o");
    project.sh("$LLVM/llvm-ar rcs libamdhip64.a recorder.o");
}

fn windows_inputs(project: &Project) {
    cross_objects(project, "x86_64-w64-mingw32", "o");
    cross_objects(project, "x86_64-pc-windows-msvc", "obj");
    project.sh("$LLVM/llvm-dlltool -m i386:x86-64 -d $FIXTURES/platforms/msvcrt.def -l oldnames.lib
                clang-22 --target=x86_64-pc-windows-msvc -ffreestanding -c $FIXTURES/platforms/msvc_start.c -o start.obj
                $LLVM/llvm-lib /out:libcmt.lib start.obj
                $LLVM/llvm-lib /out:kernels.lib kernels.obj
                $LLVM/llvm-lib /out:amdhip64.lib recorder.obj
                rm libamdhip64.a
                $LLVM/llvm-ar rcs libamdhip64.a recorder.o
                $LLVM/llvm-ar rcs libkernels.a kernels.o");
}
