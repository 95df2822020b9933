//! Turns one device link into jobs: a single job, or the jobs of an incremental link and one that joins their objects.
//!
//! A *job* is a run of tools that fatlink caches as a whole, in a folder of its own. A *variant* is one device link,
//! usually the only one for its target. Its [`Recipe`] holds the linker and its options. The caller makes one from the
//! variant's [`DeviceCommand`], and fits it to the inputs with [`Recipe::adapt`].
//!
//! [`Recipe::whole`] then gives the job of an ordinary link. An incremental link instead compiles the program in
//! pieces, with one [`Recipe::part`] for each, and links their objects with [`Recipe::join`].

use std::{collections::BTreeSet, ffi::OsString, path::PathBuf};

use rayon::prelude::*;

use super::{
    BackendSetup, DeviceCommand, DeviceInput, HostLibraryArgs, Level, Linker, LinkerOption, LtoTraits, OUTPUT,
    PartWork, Variant, level,
    optimised::OptimisationState,
    part::{self, INTERNALISE, NO_OPTIMISATION, ONE_PARTITION},
    variables,
};
use crate::{
    base::{Arena, Error, ImageFormat, OffloadKind, Result, llvm, text},
    format::{
        bitcode::Bitcode,
        container::{self, Container},
        host::read,
    },
    jobs::job::{Arg, Footprint, Job, JobInput, Step},
    linkers::line::options::{self, Dialect, ParsedOption},
};

const CLANG_DEFAULT_LEVEL: Level = Level { number: 0, source: "clang's default" };
const LINKER_DEFAULT_LEVEL: Level = Level { number: 2, source: "the linker's default" };

/// An input as it lies in the job's folder.
pub(super) struct NamedInput<'i> {
    pub(super) name: String,
    pub(super) format: ImageFormat,
    pub(super) features: Option<&'i str>,
    /// The release of LLVM that wrote the input, if it is bitcode.
    pub(super) llvm_major: Option<u32>,
}

/// How to link one variant.
#[derive(Clone)]
pub(crate) struct Recipe<'c> {
    pub(crate) variant: &'c Variant,
    linker: &'c dyn Linker,
    /// The linker's options before the device code.
    pub(super) before: Vec<LinkerOption>,
    /// The linker's options after the device code.
    pub(super) after: Vec<LinkerOption>,
    /// The files that the link reads besides its inputs and its tools.
    pub(crate) footprint: Footprint,
    /// The optimisation level of LTO, or `None` for a link without LTO.
    pub(crate) level: Option<Level>,
    /// Whether the level is the host's or a default, because no option for the device has set it.
    pub(super) inherits_level: bool,
    /// What the options say about LTO, as far as an incremental link must do the same.
    pub(crate) lto: LtoTraits,
    /// One of the user's objects or static libraries that are linked besides the device code.
    machine_code: Option<PathBuf>,
}

impl<'c> Recipe<'c> {
    /// Makes a recipe of a command and of the arguments for the host's libraries, which only OpenMP's CPU device has.
    pub(crate) fn new(
        command: &'c DeviceCommand,
        HostLibraryArgs { folders, libraries, archive, .. }: HostLibraryArgs,
        arena: &Arena,
    ) -> Self {
        let one_option_each = |args: Vec<Arg>| args.into_iter().map(|arg| vec![arg]);
        let mut recipe = Self {
            variant: &command.variant,
            linker: &*command.linker,
            before: one_option_each(folders).chain(command.line.before.clone()).collect(),
            after: one_option_each(libraries).chain(command.line.after.clone()).collect(),
            footprint: command.line.files.clone().footprint(),
            level: None,
            inherits_level: false,
            lto: LtoTraits::default(),
            machine_code: archive.or_else(|| command.machine_code.clone()),
        };
        if let Footprint::Known(named) = &recipe.footprint {
            recipe.footprint = match recipe.linker.searches(&recipe, arena) {
                Footprint::Known(found) => Footprint::Known([named.clone(), found].concat()),
                unknown => unknown,
            };
        }
        recipe
    }

    /// Adds the options that depend on the inputs, and edits the inputs that need it.
    pub(crate) fn adapt<'a>(
        &mut self,
        inputs: &mut [DeviceInput<'_, 'a>],
        setup: &BackendSetup<'_>,
        arena: &'a Arena,
    ) -> Result<()> {
        let backend = super::backend_for(&self.variant.target)?;
        let existing_options: Vec<OsString> = self.options().collect();
        let mut added: Vec<String> = backend.adapt(inputs, setup, arena)?.into_iter().map(str::to_owned).collect();
        inputs.par_iter_mut().for_each(|input| leave_out_source_folder(input, arena));

        let mut state = OptimisationState::Unfinished;
        // Machine code and nvcc's PTX have their level from their compilation.
        if inputs.iter().any(|input| ImageFormat::of(input.bytes) == ImageFormat::Bitcode) {
            let explicit = self.explicit_level(&existing_options);
            if setup.trusts_optimised_code && !existing_options.iter().any(chooses_lto_passes) {
                state = OptimisationState::of(inputs, explicit.or(setup.level).map(|level| level.number));
            }
            let inherited = match state {
                OptimisationState::LeftUnoptimised => setup.level.or(Some(CLANG_DEFAULT_LEVEL)),
                OptimisationState::Unfinished | OptimisationState::Optimised => setup.level,
            };
            if let (None, Some(level)) = (explicit, inherited) {
                added.extend(backend.level_options(level.number));
            }
            self.inherits_level = explicit.is_none();
            self.level = Some(explicit.or(inherited).unwrap_or(LINKER_DEFAULT_LEVEL));
        }
        for option in added {
            if !existing_options.contains(&OsString::from(&option)) {
                self.after.push(vec![Arg::literal(option)]);
            }
        }

        if let Some(level) = self.level {
            let llvm_major = setup.llvm.as_ref().ok().map(|llvm| llvm.major);
            let options: Vec<OsString> = self.options().collect();
            self.lto = LtoTraits::of(&options, level.number, self.variant.target.vendor(), llvm_major);
        }
        if state != OptimisationState::Unfinished {
            self.only_generate_code();
        }
        Ok(())
    }

    /// The level that the linker's own options set, if they set one.
    fn explicit_level(&self, linker_options: &[OsString]) -> Option<Level> {
        let number = level::on_linker_line(linker_options)?;
        let names_level = |option: &OsString| ["-O", "=O"].iter().any(|sign| option.to_string_lossy().contains(sign));
        let is_from_user = self.variant.options.iter().any(names_level);
        Some(Level { number, source: if is_from_user { "-Xoffload" } else { "the compiler driver's options" } })
    }

    /// Makes LTO only generate code, as clang would have gone on to do in its own process.
    fn only_generate_code(&mut self) {
        self.after.extend([ONE_PARTITION, NO_OPTIMISATION].map(|option| vec![Arg::literal(option)]));
        self.lto.has_partitions = false;
        self.lto.only_generates_code = true;
    }

    /// The options as the linker gets them.
    pub(crate) fn options(&self) -> impl Iterator<Item = OsString> {
        self.before.iter().chain(&self.after).flatten().map(Arg::spelled)
    }

    /// The job that links `inputs` into the variant's image.
    pub(crate) fn whole<'a>(&self, inputs: &[DeviceInput<'_, 'a>]) -> Result<Job<'a>> {
        if self.variant.jit {
            check_jit(self.variant, inputs)?;
        }
        let named = numbered_inputs("unit", inputs, None);
        Ok(self.job(self.variant.to_string(), inputs, self.linker.link(self, &named)?, named))
    }

    /// Describes what in the tools or their options rules out a link in parts, if anything does.
    pub(crate) fn obstacle_to_parts(&self) -> Option<String> {
        if self.variant.jit {
            return Some("it is compiled when the program is loaded".to_owned());
        }
        if let Err(obstacle) = self.linker.part_format() {
            return Some(obstacle);
        }
        if let Some(major) = self.lto.llvm_major.filter(|&major| llvm::is_untested(major)) {
            return Some(format!("its linker is from LLVM {major}, which is newer than those tested"));
        }
        // The user's machine code may call into the bitcode, unlike the C runtime's own files.
        if let Some(file) = &self.machine_code {
            return Some(format!("its linker is given {}", file.display()));
        }
        let args: Vec<OsString> = self.options().filter(|arg| arg != INTERNALISE).collect();
        let option = options::split(&args, Dialect::Device)
            .find(|option| option.changes_resolution() || option.assumes_whole_program())?;
        Some(format!("its linker is given {}", text::shell_line(option.args)))
    }

    /// One job of an incremental link. `inputs` is the job's own bitcode, and `all_inputs` is that of the whole link.
    pub(crate) fn part<'a>(
        &self,
        label: String,
        inputs: &[DeviceInput<'_, 'a>],
        all_inputs: &[DeviceInput<'_, '_>],
        work: PartWork,
    ) -> Result<Job<'a>> {
        let mut recipe = self.without_libraries();
        recipe.after.extend(work.lto_options(&self.lto).into_iter().map(|option| vec![Arg::literal(option)]));
        // A whole link has the target features of all its inputs.
        let features = text::join(BTreeSet::from_iter(all_inputs.iter().filter_map(|input| input.features)), ",");
        let mut named = numbered_inputs("unit", inputs, None);
        named.iter_mut().for_each(|input| input.features = Some(features.as_str()).filter(|list| !list.is_empty()));

        let mut steps = self.linker.part(&recipe, &named, work)?;
        if work == PartWork::GenerateAndListRegisters {
            steps.iter_mut().for_each(|step| step.listing = Some(part::take_register_listing));
        }
        Ok(Job { outputs: work.outputs(), ..recipe.job(label, inputs, steps, named) })
    }

    /// The job that links the parts' objects into the variant's image.
    pub(crate) fn join<'a>(&self, objects: &[DeviceInput<'_, 'a>]) -> Result<Job<'a>> {
        // In a dry run the objects are empty, and cannot tell their format.
        let named = numbered_inputs("part", objects, self.linker.part_format().ok());
        Ok(self.job(format!("{} join", self.variant), objects, self.linker.link(self, &named)?, named))
    }

    fn job<'a>(
        &self,
        label: String,
        inputs: &[DeviceInput<'_, 'a>],
        steps: Vec<Step>,
        named: Vec<NamedInput<'_>>,
    ) -> Job<'a> {
        let file = |(input, NamedInput { name, .. }): (&DeviceInput<'_, 'a>, _)| JobInput {
            name,
            bytes: input.bytes,
            origin: Some(input.origin.clone()),
        };
        let inputs = inputs.iter().zip(named).map(file).collect();
        let variables = variables::read_by_tools(self.variant.target.vendor());
        let steps = steps.into_iter().map(|step| Step { variables, ..step }).collect();
        Job { label, inputs, steps, outputs: vec![OUTPUT.to_owned()], footprint: self.footprint.clone(), query: false }
    }

    /// The same recipe without libraries and library folders. These follow from what the whole program calls, so they
    /// must stay out of a part's cache key.
    fn without_libraries(&self) -> Self {
        let mut recipe = self.clone();
        for options in [&mut recipe.before, &mut recipe.after] {
            options.retain(|option| !names_a_library(option));
        }
        if let Footprint::Known(files) = &mut recipe.footprint {
            let args: Vec<&Arg> =
                recipe.before.iter().chain(&recipe.after).chain(self.linker.other_options()).flatten().collect();
            files.retain(|file| args.iter().any(|arg| matches!(arg, Arg::Path { path, .. } if path == file)));
        }
        recipe
    }
}

/// Removes the folder from the source's name in bitcode. The name is as the compiler was given it, and so would differ
/// in every checkout that CMake builds. An input that cannot be read is left for the linker to report.
fn leave_out_source_folder<'a>(input: &mut DeviceInput<'_, 'a>, arena: &'a Arena) {
    let Ok(file) = Bitcode::parse(input.bytes) else { return };
    let is_tested = read::producer(input.bytes).is_some_and(|producer| !llvm::is_untested(producer.llvm_major));
    if is_tested && let Ok(Some(copy)) = file.without_source_folder(input.bytes) {
        input.bytes = arena.keep(copy);
    }
}

/// Names the inputs `STEM-0.EXT`, `STEM-1.EXT` and so on. If `format` is given, it overrides what their bytes show.
fn numbered_inputs<'i>(stem: &str, inputs: &[DeviceInput<'i, '_>], format: Option<ImageFormat>) -> Vec<NamedInput<'i>> {
    let name = |(index, input): (usize, &DeviceInput<'i, '_>)| {
        let format = format.unwrap_or_else(|| ImageFormat::of(input.bytes));
        // NVIDIA's tools go by the extension.
        let extension = match format {
            _ if container::recognise(input.bytes) == Some(Container::Fatbin) => "fatbin",
            ImageFormat::Cubin | ImageFormat::Ptx | ImageFormat::LtoIr => format.name(),
            ImageFormat::Bitcode => "bc",
            _ => "o",
        };
        let producer = if format == ImageFormat::Bitcode { read::producer(input.bytes) } else { None };
        let llvm_major = producer.map(|producer| producer.llvm_major);
        NamedInput { name: format!("{stem}-{index}.{extension}"), format, features: input.features, llvm_major }
    };
    inputs.iter().enumerate().map(name).collect()
}

/// Checks that the inputs can become an image that is compiled when it is loaded.
fn check_jit(variant: &Variant, inputs: &[DeviceInput<'_, '_>]) -> Result<()> {
    if variant.kind == OffloadKind::Hip {
        return Err(Error::unsupported(format!(
            "{variant} cannot be linked: the HIP runtime compiles no bitcode at load"
        )));
    }
    let mut compiled = inputs.iter().filter(|input| ImageFormat::of(input.bytes) != ImageFormat::Bitcode).peekable();
    if compiled.peek().is_none() {
        return Ok(());
    }
    let names = text::some_of(compiled.map(|input| input.origin));
    Err(Error::unsupported(format!("{variant} needs bitcode, but the device code in {names} is already compiled"))
        .help("compile with clang and -foffload-lto"))
}

/// Whether the user has told LTO which passes to run.
fn chooses_lto_passes(arg: &OsString) -> bool {
    arg.to_string_lossy().contains("lto-newpm-passes")
}

/// Whether the option is `-l`, `-L` or an input file.
fn names_a_library(option: &LinkerOption) -> bool {
    let args: Vec<OsString> = option.iter().map(Arg::spelled).collect();
    ParsedOption::first(&args, Dialect::Device)
        .is_some_and(|option| matches!(option.name, None | Some("library" | "library-path")))
}
