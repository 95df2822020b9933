//! Tells the user that another tool has made the device link before fatlink was started, and how to change that.
//! fatlink's cache and checks have no part in such a link. `--if-prelinked` chooses between a note, an error and
//! silence.
//!
//! A *device link* links the GPU code of several objects. `mod.rs` collects the tools whose outputs it finds in a
//! [`Prelinked`], and calls [`Prelinked::report`]. `DIR` in the advice is the folder from `fatlink setup`, which has
//! fatlink under the names of the tools that it replaces.

use crate::{
    base::{Diagnostic, Error, ErrorKind, Origin, Result, text},
    link::{IfPrelinked, Log, Options, driver::Clang},
};

/// A tool that can make a device link ahead of fatlink.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PrelinkTool {
    Nvcc,
    /// nvcc, when the build rules that CMake generates run it.
    Cmake,
    LlvmWrapper,
    /// clang without `--offload-new-driver`.
    OldHipDriver,
}

impl PrelinkTool {
    /// The tool that made this output of `nvcc -dlink`. CMake's is recognised by its file name.
    pub(super) fn of_device_link(object: &Origin) -> Self {
        if object.path().file_stem().is_some_and(|stem| stem == "cmake_device_link") { Self::Cmake } else { Self::Nvcc }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Nvcc => "nvcc -dlink",
            Self::Cmake => "CMake's nvcc -dlink step",
            Self::LlvmWrapper => "LLVM's clang-linker-wrapper",
            Self::OldHipDriver => "HIP's old driver",
        }
    }

    /// How to let fatlink make the device link in this tool's place.
    fn cure(self) -> &'static str {
        match self {
            Self::Nvcc => {
                "leave out nvcc -dlink and its object, and link with g++ -B DIR and -lcudart, or with nvcc -nodlink -Xcompiler -BDIR; or replace it with fatlink dlink"
            }
            Self::Cmake => "configure with -DCMAKE_PROJECT_INCLUDE=DIR/fatlink.cmake",
            Self::LlvmWrapper => "give clang -B DIR, which puts fatlink in that wrapper's place",
            Self::OldHipDriver => "give the driver -B DIR, and run `fatlink setup DIR` again if DIR has no lld",
        }
    }
}

/// The tools that have linked relocatable device code for this very link. Each comes with one of the user's objects
/// whose code it linked, if one is known.
#[derive(Default)]
pub(super) struct Prelinked(Vec<(PrelinkTool, Option<Origin>)>);

impl Prelinked {
    /// Records a tool, unless it is recorded already.
    pub(super) fn add(&mut self, tool: PrelinkTool, unit: Option<&Origin>) {
        if self.0.iter().all(|(known, _)| *known != tool) {
            self.0.push((tool, unit.cloned()));
        }
    }

    /// Gives the note or the error that `--if-prelinked` asks for, if any tool is recorded.
    pub(super) fn report(&self, options: &Options, log: Log<'_>) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let facts = self.0.iter().map(|(tool, unit)| {
            let of_unit = unit.as_ref().map(|unit| format!(" of {unit}")).unwrap_or_default();
            format!("{} has already linked the device code{of_unit}", tool.name())
        });
        let fact = Diagnostic::new(format!("{}, so fatlink cannot speed that up", text::join(facts, ", and ")));
        let with_advice = self.0.iter().fold(fact, |fact, (tool, _)| fact.help(tool.cure()));
        const FOLDER: &str = "DIR is the folder from `fatlink setup`";
        match options.if_prelinked {
            IfPrelinked::Ignore => {}
            IfPrelinked::Note => {
                log.note(&with_advice.help(format!("{FOLDER}; -Wl,--if-prelinked=ignore hides this note")))
            }
            IfPrelinked::Error => {
                let error = with_advice.note("--if-prelinked=error makes this an error").help(FOLDER);
                return Err(Error::from_diagnostic(ErrorKind::Check, error));
            }
        }
        Ok(())
    }
}

/// Whether HIP's old driver may have made a device link without fatlink, and the user wants to hear of that. The driver
/// gives the host linker copies of the objects without their device code, so only its own command line tells that there
/// was some.
pub(in crate::link) fn may_follow_old_hip_driver(options: &Options) -> bool {
    let links_without_fatlink = |clang: &Clang| clang.links_relocatable_hip() && !clang.finds_our_lld();
    options.if_prelinked != IfPrelinked::Ignore && options.clang.as_ref().is_some_and(links_without_fatlink)
}
