//! NVIDIA GPUs: bitcode goes through LTO to PTX, PTX through ptxas to a cubin, and cubins through nvlink.
//!
//! clang-nvlink-wrapper could run all three, but with random file names and tools that it looks for itself. It is used
//! for the LTO alone. nvcc's own LTO-IR stays in its objects, and nvlink compiles it when it is given `--dlto`.

mod nvvm;

use std::{collections::BTreeSet, env, ffi::OsString, path::PathBuf};

use self::nvvm::Nvvm;
use super::{
    Answer, Backend, Input, Linker, LinkerOption, Named, OUTPUT, PartWork, Recipe, Request, Setup,
    command::absolute_program,
    device_line::{DeviceLine, Files},
    thin::ThinInputs,
    toolchain::{Cuda, Llvm},
};
use crate::{
    base::{Arena, ImageFormat, OffloadKind, Result, Target, llvm::Release},
    format::host::nvcc,
    jobs::job::{Arg, Footprint, Step},
    linkers::line::options::{self, Dialect, Opt},
};

const LTO_OUTPUT: &str = "lto.ptx";

pub(super) struct Nvidia;

impl Backend for Nvidia {
    fn knows(&self, target: &Target) -> bool {
        target.sm().is_some()
    }

    /// Cubins need nothing of LLVM, and nvcc's users may not have it.
    fn needs_clang(&self, request: &Request<'_>) -> bool {
        !request.words.compiler.is_empty()
    }

    fn clang_options(&self, request: &Request<'_>, _: &Llvm, files: &mut Files) -> Vec<Arg> {
        let mut options = vec![Arg::word(format!("-march={}", request.variant.target.arch())), Arg::word("-flto")];
        if let Ok(cuda) = Cuda::find(request.setup.hints) {
            options.push(Arg::path("--cuda-path=", &cuda.root));
            files.read.push(cuda.root.join("include/cuda.h"));
        }
        options
    }

    /// ThinLTO would make one PTX file for each module, and clang-nvlink-wrapper writes them all under one name.
    fn adapt<'a>(&self, inputs: &mut [Input<'_, 'a>], _: &Setup<'_>, arena: &'a Arena) -> Result<Vec<&'static str>> {
        ThinInputs::among(inputs)?.merge(arena).map(|()| Vec::new())
    }

    fn library_dirs(&self, request: &Request<'_>) -> Vec<PathBuf> {
        Cuda::find(request.setup.hints).map(|cuda| cuda.library_dirs(env::consts::ARCH)).unwrap_or_default()
    }

    fn linker(&self, request: &Request<'_>, answer: &Answer, line: &mut DeviceLine) -> Result<Box<dyn Linker>> {
        let cuda = Cuda::find(request.setup.hints);
        let cuda_tool = |name: &str| cuda.clone()?.tool(name);
        let chosen_ptxas =
            options::split(&answer.args, Dialect::Device).filter_map(|option| option.value_if("ptxas-path")).last();
        Ok(Box::new(Tools {
            lto: request.setup.llvm().and_then(|llvm| llvm.tool("clang-nvlink-wrapper")),
            upgrader: request
                .setup
                .llvm()
                .ok()
                .filter(|llvm| ignores_annotations(llvm.major))
                .map(|llvm| llvm.tool("clang")),
            ptxas: chosen_ptxas.map_or_else(|| cuda_tool("ptxas"), |path| absolute_program(path.as_ref())),
            nvlink: cuda_tool("nvlink"),
            nvvm: cuda.clone().and_then(|cuda| Nvvm::find(&cuda)),
            ptxas_options: request.words.ptxas.chunks(1).map(|word| line.files.account_for(word)).collect(),
        }))
    }
}

/// Each is an error only if a link turns out to need it.
struct Tools {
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
struct Options {
    lto: Vec<Arg>,
    ptxas: Vec<Arg>,
    nvlink: Vec<Arg>,
    /// nvlink is to compile nvcc's LTO-IR.
    dlto: bool,
    /// It then needs `libcudadevrt` whole, after the objects.
    device_runtime: Option<PathBuf>,
}

impl Options {
    fn sort(recipe: &Recipe<'_>, tools: &Tools) -> Self {
        let mut sorted = Self::default();
        let mut level = None;
        let mut debug = false;
        for option in recipe.before.iter().chain(&recipe.after) {
            let words: Vec<OsString> = option.iter().map(Arg::spelled).collect();
            sorted.dlto |= words.iter().any(|word| nvcc::asks_for_lto(word));
            if let [Arg::Path { path, .. }] = &option[..]
                && nvcc::is_device_runtime(path)
            {
                sorted.device_runtime = Some(path.clone());
                continue;
            }
            let Some(Opt { name, value, .. }) = Opt::first(&words, Dialect::Device) else { continue };
            // The host's level is for LTO alone. Without the driver's `-g` beside it, ptxas may refuse it.
            if let (Some("plugin-opt"), Some([b'O', number @ ..]), false) = (name, value, recipe.inherits_level) {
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
            sorted.nvlink.extend(sorted.ptxas.iter().flat_map(|option| [Arg::word("-Xptxas"), option.clone()]));
        }
        // ptxas cannot debug optimised code. Its default is -O3, which it refuses to be told for PTX with debug data.
        sorted.ptxas.splice(..0, if debug { Some("-g".to_owned()) } else { level }.map(Arg::word));
        sorted.nvlink.extend(debug.then(|| Arg::word("-g")));
        sorted
    }
}

impl Tools {
    fn lto(
        &self,
        recipe: &Recipe<'_>,
        options: &Options,
        inputs: &[Named<'_>],
        emit: &str,
        output: &str,
    ) -> Result<Vec<Step>> {
        // LLVM converts the annotations only when it reads a module whole. LTO does not, and kernels would become functions.
        let mut steps = Vec::new();
        let is_old = |input: &&Named<'_>| input.llvm_major.is_some_and(|major| !ignores_annotations(major));
        for (input, clang) in inputs.iter().filter(is_old).zip(self.upgrader.iter().cycle()) {
            let options =
                ["-cc1", "-triple", recipe.variant.target.triple(), "-w", "-emit-llvm-bc", "-disable-llvm-passes"];
            let words = options.into_iter().chain([&*input.name, "-o", &input.name]);
            steps.push(Step::new(clang.clone()?, words.map(Arg::word).collect()));
        }
        // Each unit names the PTX version that it was compiled for, and LLVM takes the highest.
        let features: BTreeSet<&str> = inputs.iter().filter_map(|input| input.features).collect();
        let features = features.iter().map(|list| Arg::word(format!("--plugin-opt=-mattr={list}")));
        // LTO reads the cubins too, to keep what they call.
        let files = named(inputs, &[ImageFormat::Bitcode]).chain(named(inputs, &[ImageFormat::Cubin]));
        let words: Vec<&str> = [emit].into_iter().chain(files).collect();
        let step = step(recipe, &self.lto, &Vec::from_iter(features.chain(options.lto.clone())), &words, output)?;
        steps.push(Step { response_option: None, ..step });
        Ok(steps)
    }
}

fn ignores_annotations(llvm_major: u32) -> bool {
    Release::of(Some(llvm_major)).ignores_nvvm_annotations
}

impl Linker for Tools {
    fn link(&self, recipe: &Recipe<'_>, inputs: &[Named<'_>]) -> Result<Vec<Step>> {
        let options = Options::sort(recipe, self);
        let mut steps = Vec::new();
        let mut assembly: Vec<&str> = named(inputs, &[ImageFormat::Ptx]).collect();
        match (named(inputs, &[ImageFormat::Bitcode]).next(), recipe.variant.jit) {
            (None, _) => {}
            (_, true) if recipe.variant.kind == OffloadKind::OpenMp => {
                return self.lto(recipe, &options, inputs, "--lto-emit-llvm", OUTPUT);
            }
            (_, true) => {
                steps = self.lto(recipe, &options, inputs, "--lto-emit-asm", OUTPUT)?;
                // A missing function would otherwise first be noticed on the user's GPU.
                steps.push(step(recipe, &self.ptxas, &[Arg::word("-O0")], &[OUTPUT], "trial.cubin")?);
                return Ok(steps);
            }
            (_, false) => {
                steps = self.lto(recipe, &options, inputs, "--lto-emit-asm", LTO_OUTPUT)?;
                assembly.push(LTO_OUTPUT);
            }
        }
        let assembled: Vec<String> = assembly.iter().map(|name| format!("{name}.cubin")).collect();
        for (source, cubin) in assembly.iter().zip(&assembled) {
            steps.push(step(recipe, &self.ptxas, &options.ptxas, &["-m64", "-c", source], cubin)?);
        }
        // A fatbin is of no format of an image.
        let compiled = named(inputs, &[ImageFormat::Cubin, ImageFormat::Elf, ImageFormat::LtoIr, ImageFormat::Unknown]);
        let objects: Vec<&str> = compiled.chain(assembled.iter().map(String::as_str)).collect();
        let mut link = step(recipe, &self.nvlink, &options.nvlink, &objects, OUTPUT)?;
        if options.dlto {
            let (option, first) = self.nvvm.clone()?.prepare()?;
            steps.extend(first);
            link.args.push(option);
        }
        link.args.extend(options.device_runtime.map(|path| Arg::path("", &path)));
        steps.push(link);
        Ok(steps)
    }

    fn part(&self, recipe: &Recipe<'_>, inputs: &[Named<'_>], work: PartWork) -> Result<Vec<Step>> {
        let options = Options::sort(recipe, self);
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
        let options = Options::sort(recipe, self);
        let nvvm = self.nvvm.iter().filter(|_| options.dlto).flat_map(Nvvm::files);
        Footprint::Known(nvvm.chain(options.device_runtime).collect())
    }

    fn other_options(&self) -> &[LinkerOption] {
        &self.ptxas_options
    }
}

fn named<'i>(inputs: &'i [Named<'_>], formats: &'static [ImageFormat]) -> impl Iterator<Item = &'i str> {
    inputs.iter().filter(|input| formats.contains(&input.format)).map(|input| input.name.as_str())
}

fn step(recipe: &Recipe<'_>, tool: &Result<PathBuf>, options: &[Arg], words: &[&str], output: &str) -> Result<Step> {
    let mut args = vec![Arg::word("-arch"), Arg::word(recipe.variant.target.arch())];
    args.extend_from_slice(options);
    args.extend(words.iter().copied().chain(["-o", output]).map(Arg::word));
    Ok(Step { response_option: Some("--options-file"), ..Step::new(tool.clone()?, args) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        backend::{Command, Variant},
        base::{Error, Origin, text},
    };

    /// The steps that link these files for sm_80, one on each line.
    fn steps(options: &str, jit: bool, files: &[&'static [u8]]) -> String {
        let words: Vec<OsString> = options.split_whitespace().map(Into::into).collect();
        let tool = |name: &str| Ok(name.into());
        let command = Command {
            variant: Variant { jit, ..Variant::new(OffloadKind::Cuda, Target::from_arch("sm_80").unwrap()) },
            line: DeviceLine::parse(&words, &[], false, |_| false),
            linker: Box::new(Tools {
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
        let inputs: Vec<_> = files.iter().map(|bytes| Input { origin, bytes, features: None }).collect();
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
