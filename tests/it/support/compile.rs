//! Small offload objects, built by the real compiler.

use super::Project;

/// The driver and flags for OpenMP on the CPU device.
pub const OPENMP: &str = "clang-22 -fopenmp -fopenmp-targets=x86_64-pc-linux-gnu";
/// Compiles relocatable HIP with no ROCm installed.
pub const HIP: &str =
    "clang-22 -x hip --offload-new-driver -fgpu-rdc -nogpulib -nogpuinc -fPIC -include $FIXTURES/include/gpu.h";
/// Compiles relocatable CUDA without NVIDIA's headers, which is ten times as fast as with them.
pub const CUDA: &str = "clang-22 -x cuda --cuda-path=$CUDA -Wno-unknown-cuda-version --offload-new-driver -fgpu-rdc \
                        -Xclang -target-sdk-version=12.0 -nogpulib -nogpuinc -fPIC -include $FIXTURES/include/gpu.h";

impl Project {
    /// Compiles C or C++ for the CPU device. `DEV(n)` is n there and -n on the host, so that a fall-back shows.
    pub fn openmp(&self, file: &str, source: &str, flags: &str) {
        self.write(file, source);
        self.sh(&format!(
            "{OPENMP} -Xarch_device -DON_DEVICE -include $FIXTURES/include/dev.h -fPIC -c {file} {flags}"
        ));
    }

    /// `NAME.o`, whose `NAME()` works out `value` in an OpenMP target region.
    pub fn openmp_kernel(&self, name: &str, value: &str, declarations: &str) {
        self.openmp(&format!("{name}.c"), &kernel_source(name, value, declarations), "");
    }

    /// `NAME.o`, with `code` built for both host and device.
    pub fn openmp_library_code(&self, name: &str, code: &str) {
        self.openmp(&format!("{name}.c"), &on_device(code), "");
    }

    /// `NAME.o` from HIP source, for a comma-separated list of GPUs.
    pub fn hip(&self, name: &str, gpus: &str, source: &str) {
        self.write(&format!("{name}.hip"), source);
        self.sh(&format!("{HIP} --offload-arch={gpus} -c {name}.hip"));
    }

    /// `NAME.o` from CUDA source.
    pub fn cuda(&self, name: &str, gpus: &str, source: &str, flags: &str) {
        self.write(&format!("{name}.cu"), source);
        self.sh(&format!("{CUDA} --offload-arch={gpus} -c {name}.cu {flags}"));
    }

    /// A wheel of the package `demo`, which holds these files.
    pub fn wheel(&self, name: &str, files: &str) {
        self.sh(&format!(
            r"rm -rf unpacked; mkdir -p unpacked/demo{{,-1.0.dist-info}}; cp {files} unpacked/demo; cd unpacked
              echo 'NAME = 1' >demo/__init__.py
              printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n' >demo-1.0.dist-info/METADATA
              printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n' >demo-1.0.dist-info/WHEEL
              printf '%s,,\r\n' */* demo-1.0.dist-info/RECORD >demo-1.0.dist-info/RECORD
              zip -q - */* >../{name}"
        ));
    }

    /// `main.o`: plain C that prints what each function returns.
    pub fn main_calling(&self, functions: &[&str]) {
        let calls: String = functions.iter().map(|f| format!("  int {f}(void); printf(\"%d \", {f}());\n")).collect();
        let source = format!("int printf(const char *, ...);\nint main(void) {{\n{calls}  return 0;\n}}\n");
        self.compile_once(&[("main.c", &source)], "gcc -fPIC -c main.c");
    }

    /// `recorder.o`, the runtime that prints the calls that it gets.
    pub fn recorder(&self) {
        self.compile_once(&[], "gcc -fPIC -c $FIXTURES/recorder/recorder.c");
    }
}

pub fn kernel_source(name: &str, value: &str, declarations: &str) -> String {
    format!(
        "{declarations}\nint {name}(void) {{\n  int r = 0;\n#pragma omp target map(from: r)\n  r = {value};\n  return r;\n}}\n"
    )
}

pub fn on_device(code: &str) -> String {
    format!("#pragma omp begin declare target\n{code}\n#pragma omp end declare target\n")
}

/// Each version with its compiler. `scripts/check-versions` adds more through `MORE_CLANGS`.
pub fn compilers() -> Vec<(u32, String)> {
    let more = std::env::var("MORE_CLANGS").unwrap_or_default();
    let more =
        more.split_whitespace().map(|major| (major.parse().unwrap(), format!("$DEPS/clang{major}/bin/clang-{major}")));
    [19, 22].map(|major| (major, format!("clang-{major}"))).into_iter().chain(more).collect()
}
