//! `pack`, `extract`, `prune`, and the stand-ins for LLVM's packaging tools.

mod bundler;
mod compile;
mod conda;
mod container_images;
mod damaged;
mod entry_kinds;
mod extract;
mod in_place;
mod linked;
mod losses;
mod metadata;
mod pack;
mod packager;
mod property;
mod prune;
mod shrink;
mod split;
mod wheels;

use crate::support::Project;

/// Compiles HIP with either driver and any clang; a fixed ID makes the output independent of the other flags.
const HIP_FLAGS: &str = "-x hip -nogpulib -nogpuinc -fPIC -cuid=k -include $FIXTURES/include/gpu.h";
const KERNEL: &str = "extern \"C\" __global__ void k(int *p) { *p = 1; }\n\
                      extern \"C\" int launch() { k<<<1, 1>>>(0); return 7; }\n";

const NVCC: &str = "$CUDA/bin/nvcc -ccbin g++ -Wno-deprecated-gpu-targets -Xcompiler -fPIC";

/// Makes an image larger than the largest page.
const BALLAST: &str = "__device__ int ballast[20000] = {1};\n";

impl Project {
    /// A project with the stand-ins in `tools/`, and no linker among them.
    fn with_tools() -> Self {
        let project = Self::new();
        project.sh("mkdir tools; for t in llvm-offload-binary clang-offload-{packager,bundler}; do ln -s $FATLINK tools/$t; done");
        project
    }

    /// `ARCH.cubin` for each SM number, and `k.ptx` in the form that `fatbinary` leaves unchanged.
    fn cubins(&self, numbers: &str) {
        self.cubins_with("", numbers);
    }

    /// The same with flags for `ptxas`, of which `-c` leaves the cubins unlinked.
    fn cubins_with(&self, flags: &str, numbers: &str) {
        self.write("k.ptx", "\n.version 8.8\n.target sm_80\n.address_size 64\n.visible .entry k()\n{\nret;\n}\n");
        self.sh(&format!("for n in {numbers}; do $CUDA/bin/ptxas {flags} -arch sm_$n k.ptx -o sm_$n.cubin; done"));
    }

    /// `GPU.hsaco` for each GPU.
    fn code_objects(&self, gpus: &str) {
        self.write("k.hip", KERNEL);
        self.sh(&format!(
            "for g in {gpus}; do clang-22 {HIP_FLAGS} --offload-arch=$g --offload-device-only --no-gpu-bundle-output \
             -c k.hip -o $g.hsaco; done"
        ));
    }

    /// `FILE`, a library with the function `launch`, whose two fat binaries have code for three GPUs.
    fn wide_library(&self, file: &str) {
        self.wide_objects("");
        self.sh(&format!("gcc -shared k.o other.o -o {file}"));
    }

    fn wide_objects(&self, flags: &str) {
        let kernel = format!("{KERNEL}{BALLAST}");
        let other = format!("extern \"C\" __global__ void other() {{}}\n{}", BALLAST.replace("ballast", "more"));
        let compile = format!(
            "for f in k other; do clang-22 {HIP_FLAGS} -cuid=$f --offload-arch=gfx906,gfx90a,gfx1030 {flags} -c $f.hip; done"
        );
        self.compile_once(&[("k.hip", &kernel), ("other.hip", &other)], &compile);
    }

    /// `FILE`, a library from nvcc with one kernel. `codes` are what follows `code=` for each GPU, such as `sm_80`.
    fn cuda_library(&self, file: &str, codes: &str) {
        let flags = codes
            .split(' ')
            .map(|code| format!("-gencode arch=compute_{},code={code}", code.split('_').nth(1).unwrap()));
        let build = format!("{NVCC} {} -shared -cudart none k.cu -o library", flags.collect::<Vec<_>>().join(" "));
        self.compile_once(&[("k.cu", &format!("{KERNEL}{BALLAST}"))], &build);
        self.sh(&format!("mv library {file}"));
    }

    fn size_of(&self, file: &str) -> usize {
        self.read(file).len()
    }

    /// The target and extension of each image in a file, in order.
    fn images_in(&self, file: &str) -> String {
        self.sh(&format!("rm -rf listed; $FATLINK extract {file} -d listed | sed -E 's/.*\\.[0-9]+\\.//' | xargs"))
    }
}
