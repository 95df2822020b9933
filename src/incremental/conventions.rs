//! The names to which clang, LLVM and the device runtimes give a meaning, and the things in a module that rule out an
//! incremental link.
//!
//! An incremental link *cuts* a program into *parts*, each of which one cached job compiles to an object. The job gets
//! a *slice* of each bitcode module (or *unit*): a copy with only what the job needs. Each input is first checked with
//! [`obstacle`] and [`needs_whole_image`]. If either finds something, the target gets an ordinary link.

use bstr::ByteSlice;

use crate::{
    base::text::starts_with_any,
    format::bitcode::{Global, Graph, Kind},
};

/// The first call of every OpenMP kernel on a GPU. The module that defines it is the device runtime.
pub(super) const OPENMP_START: &[u8] = b"__kmpc_target_init";
/// The module flag of code for an OpenMP device.
pub(super) const OPENMP_DEVICE_FLAG: &[u8] = b"openmp-device";
/// The module flag of code that is compiled with `-fsemantic-interposition`.
pub(super) const SEMANTIC_INTERPOSITION_FLAG: &[u8] = b"SemanticInterposition";
/// A kept array in which clang lists the other files' kernels and variables that the host uses. It makes a linker load
/// them from a library, and nothing reads it.
pub(super) const USED_BY_HOST: &[u8] = b"__clang_gpu_used_external";
/// The function that clang calls where an exception must not pass. It never returns and is never inlined.
pub(super) const CALL_TERMINATE: &[u8] = b"__clang_call_terminate";
/// The variable into which LLVM gathers the shared memory that has one address in all kernels of an AMD GPU.
pub(super) const MODULE_SHARED_MEMORY: &[u8] = b"llvm.amdgcn.module.lds";

/// Whether the name is that of a section's bound, or of a type test for whole-program devirtualisation.
pub(super) fn needs_whole_image(name: &[u8]) -> bool {
    starts_with_any(name, &["__start_", "__stop_", "llvm.type.", "llvm.public.type."])
}

/// Describes something in a module, apart from its symbols, that cannot be cut or copied.
pub(super) fn obstacle(graph: &Graph<'_>) -> Option<String> {
    // Instrumented code keeps tables about the whole image in the first three, and the loader runs what is in the rest.
    const SECTIONS: &[&str] =
        &["__llvm_", "asan_", "__sancov", ".init_array", ".fini_array", ".ctors", ".dtors", ".preinit_array"];

    if !graph.module.assembly.trim_ascii().is_empty() {
        return Some("it has assembly outside any function".to_owned());
    }
    if let Some(name) = graph.module.sections.iter().find(|name| starts_with_any(name, SECTIONS)) {
        return Some(format!("it uses the section {}", name.to_str_lossy().escape_debug()));
    }
    // Every part would list the format strings in its note, and AMD's runtime refuses an image with two such lists.
    if graph.has_named_metadata(b"llvm.printf.fmts") {
        return Some("it uses AMD's buffered `printf`, which concerns the whole image".to_owned());
    }
    obstacle_in_assembly(graph)
}

/// Describes inline assembly that defines something, or that names a static which a slice might rename.
fn obstacle_in_assembly(graph: &Graph<'_>) -> Option<String> {
    // Each of these defines something that another function may use, or that every copy would define again.
    const DIRECTIVES: &[&str] = &[
        ".section",
        ".pushsection",
        ".data",
        ".bss",
        ".comm",
        ".lcomm",
        ".global",
        ".globl",
        ".weak",
        ".shared",
        ".macro",
        ".set",
        ".equ",
    ];

    let statements = graph.inline_assembly.iter().flat_map(|text| text.split(|byte| b"\n;{}:".contains(byte)));
    let first_words = statements.filter_map(|statement| statement.fields_with(char::is_whitespace).next());
    if let Some(directive) = first_words.filter_map(|word| word.to_str().ok()).find(|word| DIRECTIVES.contains(word)) {
        return Some(format!("it has inline assembly with {directive}"));
    }
    // Assembly can name only a static that is marked `used`, since no other static keeps its name.
    let kept = graph.referred_to_by(|global| global.is_keep_list()).map(|index| &graph.module.globals[index]);
    let mut statics = kept.filter(|global| global.linkage.is_local());
    let named = statics.find(|global| graph.is_named_in_assembly(global.name))?;
    Some(format!("it has inline assembly that names the static {}", super::shown(named.name)))
}

/// Whether the module flag with this key concerns only debug data.
pub(super) fn is_debug_flag(key: &[u8]) -> bool {
    matches!(key, b"Dwarf Version" | b"Debug Info Version" | b"debug-info-assignment-tracking")
}

pub(super) fn is_constructor_list(global: &Global<'_>) -> bool {
    matches!(global.name, b"llvm.global_ctors" | b"llvm.global_dtors")
}

/// Whether the global is one of the intrinsics that copy memory.
pub(super) fn is_memory_copy(global: &Global<'_>) -> bool {
    starts_with_any(global.name, &["llvm.memcpy", "llvm.memmove"])
}

/// Whether the global has the name of one of OpenCL's built-in functions that `amdgpu-simplifylib` may call in the
/// place of another, if it finds the function in the module.
pub(super) fn may_replace_opencl_builtin(global: &Global<'_>) -> bool {
    const MANGLED_NAMES: &[&str] = &[
        "_Z3pow",
        "_Z4powr",
        "_Z4pown",
        "_Z5rootn",
        "_Z4sqrt",
        "_Z5rsqrt",
        "_Z4cbrt",
        "_Z4exp2",
        "_Z4log2",
        "_Z3sin",
        "_Z3cos",
        "_Z6sincos",
    ];
    starts_with_any(global.name, MANGLED_NAMES)
}

/// Whether the global is an OpenMP kernel. Its name must tell, because on the CPU device, and in older bitcode for
/// NVIDIA, the kernel has no calling convention of its own.
pub(super) fn is_target_region(global: &Global<'_>) -> bool {
    global.kind == Kind::Function && !global.linkage.is_local() && global.name.starts_with(b"__omp_offloading_")
}

/// Whether the global is the lock of a critical section or a reduction. Every unit that uses a lock defines it.
pub(super) fn is_openmp_lock(global: &Global<'_>) -> bool {
    global.name.contains_str("gomp_critical_user_")
}

/// The name that the source gave a function, without what LLVM appends to tell namesakes and copies apart.
pub(super) fn source_name(symbol: &[u8]) -> &[u8] {
    // In PTX, `_$_` stands for a dot. A compiler-generated name may start with one.
    let dot = symbol.iter().skip(1).position(|&byte| byte == b'.').map(|index| index + 1);
    &symbol[..dot.into_iter().chain(symbol.find("_$_")).min().unwrap_or(symbol.len())]
}
