//! The back end for NVIDIA GPUs. LTO turns bitcode into PTX, ptxas turns PTX into a cubin, and nvlink links cubins.
//!
//! clang-nvlink-wrapper could run all three, but with random file names and tools that it looks for itself. It is used
//! for the LTO alone. nvcc's own LTO-IR stays in its objects, and nvlink compiles it when it is given `--dlto`.
//!
//! [`NvidiaBackend`] finds the tools, and [`NvidiaTools`] turns a link into [`Step`]s, each of which is one run of a
//! tool. A [`Recipe`] holds the options of one device link, and its `variant` says which target the link is for.
//! Clang's *answer* is the linker's command that `clang -###` has printed. A *part* is one of the pieces that an
//! incremental link compiles apart.

mod nvvm;

use std::{collections::BTreeSet, env, ffi::OsString, path::PathBuf};

use self::nvvm::Nvvm;
use super::{
    Backend, BackendRequest, BackendSetup, ClangAnswer, DeviceInput, Linker, LinkerOption, NamedInput, OUTPUT,
    PartWork, Recipe,
    command::absolute_program,
    device_line::{DeviceLine, Files},
    thin::ThinInputs,
    toolchain::{Cuda, Llvm},
};
use crate::{
    base::{Arena, ImageFormat, OffloadKind, Result, Target, llvm::Release},
    format::host::nvcc,
    jobs::job::{Arg, Footprint, Step},
    linkers::line::options::{self, Dialect, ParsedOption},
};

/// The name of the PTX that LTO writes in the job's folder.
const LTO_OUTPUT: &str = "lto.ptx";

pub(super) struct NvidiaBackend;

impl Backend for NvidiaBackend {
    fn knows(&self, target: &Target) -> bool {
        target.sm().is_some()
    }

    /// clang is asked only if it has options to interpret. Cubins need nothing of LLVM, and nvcc's users may not have
    /// it.
    fn needs_clang(&self, request: &BackendRequest<'_>) -> bool {
        !request.options.compiler.is_empty()
    }

    fn clang_options(&self, request: &BackendRequest<'_>, _: &Llvm, files: &mut Files) -> Vec<Arg> {
        let mut options =
            vec![Arg::literal(format!("-march={}", request.variant.target.arch())), Arg::literal("-flto")];
        if let Ok(cuda) = Cuda::find(request.setup.hints) {
            options.push(Arg::path("--cuda-path=", &cuda.root));
            files.read.push(cuda.root.join("include/cuda.h"));
        }
        options
    }

    /// Merges the ThinLTO inputs. ThinLTO would make one PTX file for each module, and clang-nvlink-wrapper writes them
    /// all under one name.
    fn adapt<'a>(
        &self,
        inputs: &mut [DeviceInput<'_, 'a>],
        _: &BackendSetup<'_>,
        arena: &'a Arena,
    ) -> Result<Vec<&'static str>> {
        ThinInputs::among(inputs)?.merge(arena).map(|()| Vec::new())
    }

    fn library_dirs(&self, request: &BackendRequest<'_>) -> Vec<PathBuf> {
        Cuda::find(request.setup.hints).map(|cuda| cuda.library_dirs(env::consts::ARCH)).unwrap_or_default()
    }

    fn linker(
        &self,
        request: &BackendRequest<'_>,
        answer: &ClangAnswer,
        line: &mut DeviceLine,
    ) -> Result<Box<dyn Linker>> {
        let cuda = Cuda::find(request.setup.hints);
        let cuda_tool = |name: &str| cuda.clone()?.tool(name);
        let chosen_ptxas =
            options::split(&answer.args, Dialect::Device).filter_map(|option| option.value_if("ptxas-path")).last();
        Ok(Box::new(NvidiaTools {
            lto: request.setup.llvm().and_then(|llvm| llvm.tool("clang-nvlink-wrapper")),
            upgrader: match request.setup.llvm() {
                Ok(llvm) if ignores_annotations(llvm.major) => Some(llvm.tool("clang")),
                _ => None,
            },
            ptxas: chosen_ptxas.map_or_else(|| cuda_tool("ptxas"), |path| absolute_program(path.as_ref())),
            nvlink: cuda_tool("nvlink"),
            nvvm: cuda.clone().and_then(|cuda| Nvvm::find(&cuda)),
            ptxas_options: request.options.ptxas.chunks(1).map(|arg| line.files.account_for(arg)).collect(),
        }))
    }
}

/// The programs of a link. A failure to find one is reported only if the link turns out to need it.
struct NvidiaTools {
    /// clang-nvlink-wrapper, which does the LTO.
    lto: Result<PathBuf>,
    /// The clang that brings older bitcode up to date, if the LTO needs that.
    upgrader: Option<Result<PathBuf>>,
    ptxas: Result<PathBuf>,
    nvlink: Result<PathBuf>,
    nvvm: Result<Nvvm>,
    ptxas_options: Vec<LinkerOption>,
}

/// The options of the one line that clang gives, sorted by the tool that they are for.
#[derive(Default)]
struct ToolOptions {
    lto: Vec<Arg>,
    ptxas: Vec<Arg>,
    nvlink: Vec<Arg>,
    /// Whether nvlink is to compile nvcc's LTO-IR.
    dlto: bool,
    /// `libcudadevrt`, if the command line has it. To compile LTO-IR, nvlink needs that library whole, after the
    /// objects.
    device_runtime: Option<PathBuf>,
}

impl ToolOptions {
    fn sort(recipe: &Recipe<'_>, tools: &NvidiaTools) -> Self {
        let mut sorted = Self::default();
        let mut level = None;
        let mut debug = false;
        for option in recipe.before.iter().chain(&recipe.after) {
            let args: Vec<OsString> = option.iter().map(Arg::spelled).collect();
            sorted.dlto |= args.iter().any(|arg| nvcc::asks_for_lto(arg));
            if let [Arg::Path { path, .. }] = &option[..]
                && nvcc::is_device_runtime(path)
            {
                sorted.device_runtime = Some(path.clone());
                continue;
            }
            let Some(ParsedOption { name, value, .. }) = ParsedOption::first(&args, Dialect::Device) else { continue };
            // A level inherited from the host is for LTO alone, since ptxas may refuse it without the driver's `-g`.
            if let (Some("plugin-opt"), Some([b'O', number @ ..])) = (name, value)
                && !recipe.inherits_level
            {
                level = matches!(number, b"0" | b"1" | b"2").then(|| format!("-O{}", char::from(number[0])));
            }
            match name.unwrap_or_default() {
                "arch" | "plugin" | "cuda-path" | "ptxas-path" | "library-path" => {}
                "debug" => debug = true,
                "Xptxas" => sorted.ptxas.extend_from_slice(&option[1..]),
                "plugin-opt" | "mllvm" | "undefined" | "save-temps" => sorted.lto.extend_from_slice(option),
                other if other.starts_with("lto-") => sorted.lto.extend_from_slice(option),
                _ => sorted.nvlink.extend_from_slice(option),
            }
        }
        sorted.ptxas.extend(tools.ptxas_options.concat());
        if sorted.dlto {
            sorted.nvlink.extend(sorted.ptxas.iter().flat_map(|option| [Arg::literal("-Xptxas"), option.clone()]));
        }
        // ptxas cannot debug optimised code. Its default is -O3, which it refuses to be told for PTX with debug data.
        if debug {
            sorted.ptxas.insert(0, Arg::literal("-g"));
            sorted.nvlink.push(Arg::literal("-g"));
        } else if let Some(level) = level {
            sorted.ptxas.insert(0, Arg::literal(level));
        }
        sorted
    }
}

impl NvidiaTools {
    /// The steps that run LTO on the bitcode among the inputs. `emit` is the option that chooses PTX or bitcode as
    /// output.
    fn lto(
        &self,
        recipe: &Recipe<'_>,
        options: &ToolOptions,
        inputs: &[NamedInput<'_>],
        emit: &str,
        output: &str,
    ) -> Result<Vec<Step>> {
        let mut steps = self.upgrade_old_bitcode(recipe, inputs)?;
        // Each unit names the PTX version that it was compiled for, and LLVM takes the highest.
        let features: BTreeSet<&str> = inputs.iter().filter_map(|input| input.features).collect();
        let mut lto_options: Vec<Arg> =
            features.iter().map(|list| Arg::literal(format!("--plugin-opt=-mattr={list}"))).collect();
        lto_options.extend_from_slice(&options.lto);

        let mut args = vec![emit];
        args.extend(names_in_formats(inputs, &[ImageFormat::Bitcode]));
        // LTO reads the cubins too, to keep what they call.
        args.extend(names_in_formats(inputs, &[ImageFormat::Cubin]));
        steps.push(Step { response_option: None, ..step(recipe, &self.lto, &lto_options, &args, output)? });
        Ok(steps)
    }

    /// The steps that rewrite, in place, each input that marks its kernels in the old way, with `nvvm.annotations`.
    ///
    /// LLVM converts the annotations only when it reads a module whole. LTO does not, and kernels would become
    /// functions.
    fn upgrade_old_bitcode(&self, recipe: &Recipe<'_>, inputs: &[NamedInput<'_>]) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        let Some(clang) = &self.upgrader else { return Ok(steps) };
        let options =
            ["-cc1", "-triple", recipe.variant.target.triple(), "-w", "-emit-llvm-bc", "-disable-llvm-passes"];
        for input in inputs.iter().filter(|input| input.llvm_major.is_some_and(|major| !ignores_annotations(major))) {
            let args = options.into_iter().chain([&*input.name, "-o", &input.name]);
            steps.push(Step::new(clang.clone()?, args.map(Arg::literal).collect()));
        }
        Ok(steps)
    }

    /// The steps that make an image which is compiled when it is loaded: bitcode for OpenMP, and otherwise PTX.
    fn link_for_jit(&self, recipe: &Recipe<'_>, options: &ToolOptions, inputs: &[NamedInput<'_>]) -> Result<Vec<Step>> {
        if recipe.variant.kind == OffloadKind::OpenMp {
            return self.lto(recipe, options, inputs, "--lto-emit-llvm", OUTPUT);
        }
        let mut steps = self.lto(recipe, options, inputs, "--lto-emit-asm", OUTPUT)?;
        // Without this trial, a missing function would first be noticed on the user's GPU.
        steps.push(step(recipe, &self.ptxas, &[Arg::literal("-O0")], &[OUTPUT], "trial.cubin")?);
        Ok(steps)
    }
}

/// Whether this release of LLVM no longer knows kernels by `nvvm.annotations`.
fn ignores_annotations(llvm_major: u32) -> bool {
    Release::of(Some(llvm_major)).ignores_nvvm_annotations
}

impl Linker for NvidiaTools {
    fn link(&self, recipe: &Recipe<'_>, inputs: &[NamedInput<'_>]) -> Result<Vec<Step>> {
        let options = ToolOptions::sort(recipe, self);
        let mut steps = Vec::new();
        let mut assembly: Vec<&str> = names_in_formats(inputs, &[ImageFormat::Ptx]).collect();
        if inputs.iter().any(|input| input.format == ImageFormat::Bitcode) {
            if recipe.variant.jit {
                return self.link_for_jit(recipe, &options, inputs);
            }
            steps = self.lto(recipe, &options, inputs, "--lto-emit-asm", LTO_OUTPUT)?;
            assembly.push(LTO_OUTPUT);
        }
        let assembled: Vec<String> = assembly.iter().map(|name| format!("{name}.cubin")).collect();
        for (source, cubin) in assembly.iter().zip(&assembled) {
            steps.push(step(recipe, &self.ptxas, &options.ptxas, &["-m64", "-c", source], cubin)?);
        }
        // A fatbin is a container and not an image, so its format is `Unknown`.
        let compiled =
            names_in_formats(inputs, &[ImageFormat::Cubin, ImageFormat::Elf, ImageFormat::LtoIr, ImageFormat::Unknown]);
        let objects: Vec<&str> = compiled.chain(assembled.iter().map(String::as_str)).collect();
        let mut link = step(recipe, &self.nvlink, &options.nvlink, &objects, OUTPUT)?;
        if options.dlto {
            let (option, preparation) = self.nvvm.clone()?.prepare()?;
            steps.extend(preparation);
            link.args.push(option);
        }
        link.args.extend(options.device_runtime.map(|path| Arg::path("", &path)));
        steps.push(link);
        Ok(steps)
    }

    fn part(&self, recipe: &Recipe<'_>, inputs: &[NamedInput<'_>], work: PartWork) -> Result<Vec<Step>> {
        let options = ToolOptions::sort(recipe, self);
        if work == PartWork::Optimise {
            return self.lto(recipe, &options, inputs, "--lto-emit-llvm", OUTPUT);
        }
        let mut steps = self.lto(recipe, &options, inputs, "--lto-emit-asm", LTO_OUTPUT)?;
        steps.push(step(recipe, &self.ptxas, &options.ptxas, &["-m64", "-c", LTO_OUTPUT], OUTPUT)?);
        Ok(steps)
    }

    fn part_format(&self) -> Result<ImageFormat, String> {
        Ok(ImageFormat::Cubin)
    }

    fn searches(&self, recipe: &Recipe<'_>, _: &Arena) -> Footprint {
        let options = ToolOptions::sort(recipe, self);
        let mut files = Vec::new();
        if options.dlto
            && let Ok(nvvm) = &self.nvvm
        {
            files.extend(nvvm.files());
        }
        files.extend(options.device_runtime);
        Footprint::Known(files)
    }

    fn other_options(&self) -> &[LinkerOption] {
        &self.ptxas_options
    }
}

fn names_in_formats<'i>(
    inputs: &'i [NamedInput<'_>],
    formats: &'static [ImageFormat],
) -> impl Iterator<Item = &'i str> {
    inputs.iter().filter(|input| formats.contains(&input.format)).map(|input| input.name.as_str())
}

/// A run of one of NVIDIA's tools, as `TOOL -arch ARCH OPTIONS INPUTS -o OUTPUT`.
fn step(recipe: &Recipe<'_>, tool: &Result<PathBuf>, options: &[Arg], inputs: &[&str], output: &str) -> Result<Step> {
    let mut args = vec![Arg::literal("-arch"), Arg::literal(recipe.variant.target.arch())];
    args.extend_from_slice(options);
    args.extend(inputs.iter().copied().chain(["-o", output]).map(Arg::literal));
    Ok(Step { response_option: Some("--options-file"), ..Step::new(tool.clone()?, args) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        backend::{DeviceCommand, Variant},
        base::{Error, Origin, text},
    };

    /// The steps that link these files for sm_80, one on each line.
    fn steps(options: &str, jit: bool, files: &[&'static [u8]]) -> String {
        let args: Vec<OsString> = options.split_whitespace().map(Into::into).collect();
        let tool = |name: &str| Ok(name.into());
        let command = DeviceCommand {
            variant: Variant { jit, ..Variant::new(OffloadKind::Cuda, Target::from_arch("sm_80").unwrap()) },
            line: DeviceLine::parse(&args, &[], false, |_| false),
            linker: Box::new(NvidiaTools {
                lto: tool("lto"),
                upgrader: None,
                ptxas: tool("ptxas"),
                nvlink: tool("nvlink"),
                nvvm: Err(Error::usage("no libnvvm")),
                ptxas_options: Vec::new(),
            }),
            runtime: None,
            is_in_process: false,
            machine_code: None,
        };
        let origin = &Origin::file("k.o");
        let inputs: Vec<_> = files.iter().map(|bytes| DeviceInput { origin, bytes, features: None }).collect();
        let line = |step: &Step| {
            text::shell_line([step.program.clone().into()].into_iter().chain(step.args.iter().map(Arg::spelled)))
        };
        let job = Recipe::new(&command, Default::default(), &Arena::default()).whole(&inputs);
        job.map_or_else(
            |error| error.to_string(),
            |job| text::join(job.steps.iter().map(line), "\n").replace(" -arch sm_80", ""),
        )
    }

    const BITCODE: &[u8] = b"BC\xc0\xde";
    const PTX: &[u8] = b".version 8.0 .target sm_80";

    #[test]
    fn each_option_and_file_goes_to_its_tool() {
        let expected = "lto -u f --lto-emit-asm unit-0.bc -o lto.ptx\n\
                        ptxas -g -v -m64 -c unit-1.ptx -o unit-1.ptx.cubin\n\
                        ptxas -g -v -m64 -c lto.ptx -o lto.ptx.cubin\n\
                        nvlink -w -g unit-1.ptx.cubin lto.ptx.cubin -o linked.img";
        assert_eq!(steps("-g -u f -Xptxas -v -w -L/x", false, &[BITCODE, PTX]), expected);
    }

    #[test]
    fn ptx_for_the_driver_is_tried_and_needs_bitcode() {
        assert!(steps("", true, &[BITCODE]).ends_with("ptxas -O0 linked.img -o trial.cubin"));
        assert!(steps("", true, &[PTX]).contains("k.o is already compiled"));
    }
}
