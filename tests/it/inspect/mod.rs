//! `inspect`, `verify` and `diff`.

mod damage;
mod diff;
mod entries;
mod gate;
mod gpus;
mod kernels;
mod listing;
mod nvlink;
mod page;
mod real_libraries;
mod records;
mod runs_on;
mod sizes;
mod unread;
mod verify;

use serde_json::Value;

use crate::support::Project;

/// Compiles HIP with the old driver, which is clang's default.
const OLD_HIP: &str =
    "clang-22 -x hip --no-offload-new-driver -nogpulib -nogpuinc -fPIC -include $FIXTURES/include/gpu.h";
const NVCC: &str = "$CUDA/bin/nvcc -ccbin g++ -Wno-deprecated-gpu-targets -Xcompiler -fPIC";

/// A kernel, a variable, and a function that launches the kernel, in CUDA or HIP.
fn unit(name: &str) -> String {
    format!(
        "__device__ int {name}_count[3];\n\
         __global__ void {name}_kernel(int *p) {{ *p = {name}_count[*p]++; }}\n\
         extern \"C\" int {name}() {{ {name}_kernel<<<1, 1>>>(0); return 1; }}\n"
    )
}

/// `NAME.ptx`, with an empty kernel of that name. `fatbinary` drops the first line, so that is a comment.
fn write_ptx(project: &Project, name: &str, gpu: &str) {
    let text = format!("//\n.version 8.8\n.target {gpu}\n.address_size 64\n.visible .entry {name}() {{ ret; }}\n");
    project.write(&format!("{name}.ptx"), text);
}

/// `NAME.hsaco`, from HIP source.
fn code_object(project: &Project, name: &str, gpu: &str, source: &str, flags: &str) {
    project.write(&format!("{name}.hip"), source);
    project.sh(&format!(
        "{OLD_HIP} --offload-device-only --no-gpu-bundle-output -O2 --offload-arch={gpu} {flags} \
         {name}.hip -o {name}.hsaco"
    ));
}

/// The JSON report of one file.
#[track_caller]
fn report(project: &Project, arguments: &str) -> Value {
    let document: Value = serde_json::from_str(&project.sh(&format!("$FATLINK inspect --json {arguments}"))).unwrap();
    assert_eq!(document["schema"], 1);
    document["files"][0].clone()
}

/// For each item of an array, these fields with a space between them. Null is `-`.
fn rows(items: &Value, fields: &[&str]) -> Vec<String> {
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".to_owned(),
        other => other.to_string(),
    };
    let row = |item: &Value| fields.iter().map(|field| text(&item[field])).collect::<Vec<_>>().join(" ");
    items.as_array().unwrap().iter().map(row).collect()
}

/// The sorted rows of a file's images.
#[track_caller]
fn images(project: &Project, file: &str, fields: &[&str]) -> Vec<String> {
    let mut found = rows(&report(project, file)["images"], fields);
    found.sort();
    found
}

/// Compiles for macOS. clang's section names are not valid in Mach-O, so they are changed on the way.
fn compile_for_macos(project: &Project, compiler: &str, cpu: &str, entries_segment: &str, object: &str) {
    let target = format!("--target={cpu}-apple-macos13 -fno-stack-protector");
    project.sh(&format!(
        r#"{compiler} {target} -S -emit-llvm -o - |
           sed -e 's/"llvm_offload_entries"/"{entries_segment},offload_entries"/' \
               -e 's/section ".llvm.rodata.offloading"/section "__DATA,offload_names"/' \
               -e 's/section ".llvm.offloading"/section "__LLVM,__offloading"/' |
           clang-22 {target} -x ir -c - -o {object}"#
    ));
}
