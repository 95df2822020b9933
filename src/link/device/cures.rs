//! This file lists the ways in which a device linker (lld or nvlink, linking GPU code) is known to fail, each with its
//! *cure*: the advice that the user is given. For each, a test applies the cure and sees the link succeed.
//!
//! `failure.rs` calls [`find`] with a test for the symptoms that it sees, and adds the cause and the cure to the
//! linker's error.

/// How a failure is recognised.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Symptom {
    /// No input defines a symbol whose name starts with one of these prefixes.
    Symbol(&'static [&'static str]),
    /// Only a shared library on the command line may have the missing symbol.
    InSharedLibrary,
    /// Only an object whose device code is already linked may have the missing symbol.
    InLinkedObject,
    /// The tool's message has one of these phrases.
    Message(&'static [&'static str]),
}

/// A known failure. Its `cause` becomes a note on the error, and its `cure` becomes the help.
pub(super) struct Cure {
    pub(super) symptom: Symptom,
    pub(super) cause: &'static str,
    pub(super) cure: &'static str,
}

/// The symptom of AMD inputs that were compiled for different code object versions.
pub(super) const CODE_OBJECT_VERSION: Symptom = Symptom::Message(&["amdhsa_code_object_version"]);

/// The cure for an input that is newer than the CUDA toolkit which links it.
const NEWER_TOOLKIT: &str = "name the newest toolkit that compiled an input with -Wl,--fatlink-cuda-path=DIR or \
    FATLINK_CUDA_PATH, or compile all with this one";

/// The known failures, in the order in which they are tried.
const CURES: [Cure; 11] = [
    Cure {
        symptom: Symptom::Symbol(&["_Fortran"]),
        cause: "flang calls Fortran's runtime for array assignments, allocation and I/O",
        cure: "link a GPU build of that runtime with -Xoffload-linker -lflang_rt.runtime, or keep such statements out of target regions",
    },
    Cure {
        symptom: Symptom::Symbol(&["__ocml_", "__ockl_", "__oclc_"]),
        cause: "it is part of ROCm's device libraries, such as ocml.bc, which clang adds when it compiles",
        cure: "compile without -nogpulib, and name their place with --rocm-path= or --rocm-device-lib-path=",
    },
    Cure {
        symptom: Symptom::Symbol(&["__nv_"]),
        cause: "it is part of CUDA's libdevice, which clang adds when it compiles",
        cure: "compile without -nogpulib, and name the toolkit with --cuda-path=",
    },
    Cure {
        symptom: Symptom::Symbol(&[
            "__cyg_profile_",
            "mcount",
            "__llvm_profile_",
            "llvm_gcda_",
            "llvm_gcov_",
            "__sanitizer_cov_",
        ]),
        cause: "the compiler calls it for an option such as -finstrument-functions, -pg or --coverage",
        cure: "instrument only the host's code, by putting -Xarch_host before that option",
    },
    Cure {
        symptom: Symptom::InSharedLibrary,
        cause: "device code cannot call into a shared library",
        cure: "link that library's objects, or a static library of them",
    },
    Cure {
        symptom: Symptom::InLinkedObject,
        cause: "code that has had its device link, or was not compiled as relocatable, cannot be called from other files",
        cure: "link its objects as they were before `-r` or `nvcc -dlink`, compiled with -fgpu-rdc or -rdc=true",
    },
    Cure {
        symptom: Symptom::Message(&[
            "is incompatible with target ABI version",
            "newer than toolkit",
            "Unsupported .version",
        ]),
        cause: "an input is for a newer CUDA than the toolkit that links it",
        cure: NEWER_TOOLKIT,
    },
    Cure {
        symptom: Symptom::Message(&["elfLink nvvm error"]),
        cause: "nvlink says no more than this if an input's LTO-IR is from a newer CUDA than the toolkit that links it",
        cure: NEWER_TOOLKIT,
    },
    Cure {
        symptom: Symptom::Message(&["with max regcount of"]),
        cause: "the kernel's __launch_bounds__ leave it fewer registers than a function from another file takes",
        cure: "compile that function's file with -maxrregcount= and the kernel's count, or let it be inlined with -dlto, or loosen the bounds",
    },
    Cure {
        symptom: Symptom::Message(&["not declared __global__ in all source files"]),
        cause: "where a file launches a kernel that another file defines, clang declares it as a plain device function",
        cure: "compile both files with -foffload-lto, or launch the kernel in the file that defines it",
    },
    Cure {
        symptom: CODE_OBJECT_VERSION,
        cause: "the inputs differ in their AMD code object version",
        cure: "compile all with one -mcode-object-version=; clang 19 defaults to 5, and later versions to 6",
    },
];

/// The first known failure whose symptom is seen.
pub(super) fn find(is_seen: impl Fn(Symptom) -> bool) -> Option<&'static Cure> {
    CURES.iter().find(|cure| is_seen(cure.symptom))
}
