//! Leaves out the headers that nvcc and clang read for every GPU source, and that no test uses.
//!
//! A test's kernels are a few lines long, so its compiles spend most of their time in these headers, once for the host
//! and once for each GPU. Defining a header's include guard makes the compiler skip it. A source that needs such a header
//! does not compile, and its test must then unset the variable that holds these flags.

use super::{Project, REAL_HIP};

/// The flags for nvcc. They skip C++17's special maths functions, and CUDA's functions for surfaces and textures.
pub(super) const FOR_NVCC: &str = "-D_GLIBCXX_BITS_SPECFUN_H -D__SURFACE_INDIRECT_FUNCTIONS_H__ \
                                   -D__TEXTURE_INDIRECT_FUNCTIONS_H__";

/// The flags for clang. They skip the special maths functions, `<complex>`, `<algorithm>`, HIP's `__shfl_sync` family, and
/// CUDA's functions for surfaces and textures.
pub(super) const FOR_CLANG: &str = "-D_GLIBCXX_BITS_SPECFUN_H -D__CLANG_CUDA_WRAPPERS_COMPLEX \
                                    -D__CLANG_CUDA_WRAPPERS_ALGORITHM -DHIP_DISABLE_WARP_SYNC_BUILTINS \
                                    -D__CLANG_CUDA_TEXTURE_INTRINSICS_H__ -D__SURFACE_INDIRECT_FUNCTIONS_H__ \
                                    -D__TEXTURE_INDIRECT_FUNCTIONS_H__";

#[test]
fn skipped_headers_change_no_byte_of_an_object() {
    let project = Project::new();
    // The seed, the folder and the ID replace names that would differ from one compile to the next.
    let nvcc =
        "$CUDA/bin/nvcc -ccbin g++ -arch=sm_80 -frandom-seed=1 --keep --keep-dir tmp -dc $FIXTURES/gpu/variables.cu";
    let clang = format!("{REAL_HIP} -O2 --offload-arch=gfx942 -cuid=a -c $FIXTURES/gpu/amd/variables.hip");
    for compile in [nvcc, &clang] {
        project.sh(&format!("{compile} -o fewer.o; INCLUDES= FEWER_HEADERS=; {compile} -o all.o; cmp fewer.o all.o"));
    }
}
