//! Builds the command lines for an ELF linker, which does the LTO as well. AMD GPUs and OpenMP's CPU device both use
//! one.
//!
//! Their back ends call [`linker`] with clang's *answer*, the linker's command that `clang -###` has printed. A
//! [`Recipe`] holds the options of one device link, and a [`Step`] is one run of a tool in a cached job. A *part* is
//! one of the pieces that an incremental link compiles apart.

use super::{
    BackendRequest, ClangAnswer, Linker, NamedInput, OUTPUT, PartWork, Recipe, command::absolute_program,
    device_line::DeviceLine, toolchain::real_linker,
};
use crate::{
    base::{Arena, ImageFormat, Result, sys::identity},
    jobs::job::{Arg, Footprint, Step},
    linkers::{
        LinkerProgram, inputs,
        line::{Flavor, LinkLine},
    },
};

/// The linker program that a device link runs.
struct ElfLinker(LinkerProgram);

/// Finds the linker that clang's answer names. If that is fatlink itself, the linker behind fatlink is taken.
pub(super) fn linker(
    request: &BackendRequest<'_>,
    answer: &ClangAnswer,
    line: &mut DeviceLine,
) -> Result<Box<dyn Linker>> {
    let program = if identity::is_fatlink(&answer.program) {
        real_linker::behind_fatlink(Flavor::Gnu, &answer.args, request.setup.hints)?
    } else {
        absolute_program(&answer.program)?
    };
    let program = LinkerProgram::new(&program, &LinkLine::new(answer.args.clone(), Flavor::Gnu));
    if program.is_lld() {
        // lld would read the libraries of `#pragma comment(lib)` unseen by the cache. The host's line has them too.
        line.before.push(vec![Arg::literal("--no-dependent-libraries")]);
    }
    Ok(Box::new(ElfLinker(program)))
}

impl ElfLinker {
    /// The single step of a job, with `final_args` at the end of the linker's arguments.
    fn step(&self, recipe: &Recipe<'_>, inputs: &[NamedInput<'_>], final_args: &[&str]) -> Result<Vec<Step>> {
        let mut args: Vec<Arg> = recipe.before.concat();
        args.extend(inputs.iter().map(|input| Arg::literal(&input.name)));
        args.extend(recipe.after.concat().into_iter().chain(final_args.iter().map(Arg::literal)));
        Ok(vec![Step { threads_option: self.0.is_lld().then_some("--threads="), ..Step::new(self.0.path(), args) }])
    }
}

impl Linker for ElfLinker {
    fn link(&self, recipe: &Recipe<'_>, inputs: &[NamedInput<'_>]) -> Result<Vec<Step>> {
        let final_args: &[&str] =
            if recipe.variant.jit { &["--plugin-opt=emit-llvm", "-o", OUTPUT] } else { &["-o", OUTPUT] };
        self.step(recipe, inputs, final_args)
    }

    fn part(&self, recipe: &Recipe<'_>, inputs: &[NamedInput<'_>], work: PartWork) -> Result<Vec<Step>> {
        self.step(recipe, inputs, &Vec::from_iter(work.lld_options().iter().map(String::as_str)))
    }

    fn part_format(&self) -> Result<ImageFormat, String> {
        if self.0.is_lld() {
            Ok(ImageFormat::Elf)
        } else {
            Err(format!("its linker is {}, not lld", self.0.path().display()))
        }
    }

    fn searches(&self, recipe: &Recipe<'_>, arena: &Arena) -> Footprint {
        match inputs::open(&LinkLine::new(recipe.options().collect(), Flavor::Gnu), &self.0, arena) {
            Ok(opened) => match opened.missing().first() {
                Some(name) => Footprint::Unknown(format!("it is not known where the linker finds {}", name.display())),
                None => Footprint::Known(opened.files()),
            },
            Err(cause) => Footprint::Unknown(cause.to_string()),
        }
    }
}
