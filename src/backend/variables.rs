//! The environment variables that the device tools read, which must therefore be in a job's cache key.
//!
//! Most lists give only the starts of the names. The variables of GPU runtimes, such as `CUDA_LAUNCH_BLOCKING`, are
//! left out because they change no image. Variables that only lead to a toolkit or a library are left out too, since
//! the tools and libraries themselves are in the key.
//!
//! A *job* is a run of tools that fatlink caches as a whole. The code that builds a job attaches one of these lists to
//! each of its steps.

use crate::base::Vendor;

/// The starts of the names of the variables that affect lld, GNU ld or mold.
const ELF_LINKER_PREFIXES: &[&str] = &[
    "DYLD_INSERT",
    "GNUTARGET",
    "LDEMULATION",
    "LD_AUDIT",
    "LD_RUN_PATH",
    "LLD_",
    "LLVM_OVERRIDE",
    "MOLD_",
    "SOURCE_DATE_EPOCH",
];
/// The starts of the names of the variables that affect ptxas, nvlink, libnvvm or the LTO for NVIDIA.
const NVIDIA_TOOL_PREFIXES: &[&str] =
    &["CUDA_DEVCODE_", "DUMP_KNOBS", "LD_AUDIT", "LIBNVVM_", "LLVM_OVERRIDE", "NVLINK_", "NVVM", "PTXAS_"];
/// The variables that clang reads. Search paths count here, since clang's answer names the places where it found
/// things.
pub(super) const CLANG: &[&str] = &[
    "CCC_",
    "CLANG_",
    "COMPILER_PATH",
    "CUDA_HOME",
    "CUDA_PATH",
    "GCC_EXEC_PREFIX",
    "HIP_DEVICE_LIB_PATH",
    "HIP_PATH",
    "LIBRARY_PATH",
    "ROCM_PATH",
];

/// The whole names of the variables whose meaning is known. Another variable that starts with one of the prefixes may
/// hold anything, even a secret.
pub(crate) const KNOWN: &[&str] = &[
    "CCC_OVERRIDE_OPTIONS",
    "CLANG_NO_DEFAULT_CONFIG",
    "COMPILER_PATH",
    "CUDA_HOME",
    "CUDA_PATH",
    "GCC_EXEC_PREFIX",
    "GNUTARGET",
    "HIP_DEVICE_LIB_PATH",
    "HIP_PATH",
    "LDEMULATION",
    "LD_RUN_PATH",
    "LIBRARY_PATH",
    "LLD_VERSION",
    "LLVM_OVERRIDE_PRODUCER",
    "NVLINK_FLAGS",
    "NVVM_IR_VER_CHK",
    "PTXAS_FLAGS",
    "ROCM_PATH",
    "SOURCE_DATE_EPOCH",
];

/// The starts of the names of the variables that a vendor's link tools read.
pub(super) fn read_by_tools(vendor: Vendor) -> &'static [&'static str] {
    if vendor == Vendor::Nvidia { NVIDIA_TOOL_PREFIXES } else { ELF_LINKER_PREFIXES }
}
