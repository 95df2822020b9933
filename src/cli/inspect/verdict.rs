//! Prints the summary of `verify` for one file. The problems and warnings are printed separately, to standard error.
//!
//! A *verdict* is the outcome of the checks. A *registration record* is the structure in a host file that points the
//! runtime at its device code. A *choice* describes the device images that one GPU would load, which are said to
//! *serve* it.

use std::fmt;

use crate::cli::table::counted;
use crate::{
    base::{Origin, text},
    tools::inspect::Verdict,
};

pub(super) struct VerdictSummary<'v>(pub(super) &'v Verdict);

impl fmt::Display for VerdictSummary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = self.0;
        let file = Origin::file(&verdict.path);
        if !verdict.passed() {
            writeln!(f, "{file}: FAILED, {}", counted(verdict.problems.len(), "problem"))?;
        } else if verdict.sound_images == 0 {
            writeln!(
                f,
                "{file}: ok, but {}",
                if verdict.warnings.is_empty() { "it holds no device code" } else { "no device code was checked" }
            )?;
        } else {
            let files =
                verdict.files_checked.map(|count| format!(" in {}", counted(count, "file"))).unwrap_or_default();
            writeln!(f, "{file}: ok\n  {}{files}", counted(verdict.sound_images, "sound image"))?;
            if !verdict.registered.is_empty() {
                writeln!(f, "  registered with {}", text::join(&verdict.registered, " and "))?;
            }
            if verdict.records_followed > 0 {
                writeln!(f, "  {} followed to the code", counted(verdict.records_followed, "registration record"))?;
            } else if !verdict.registered.is_empty() {
                writeln!(f, "  the registration records could not be followed")?;
            }
            if verdict.kernels_checked > 0 {
                writeln!(f, "  {} of the host present", counted(verdict.kernels_checked, "kernel"))?;
            } else if !verdict.registered.is_empty() {
                writeln!(f, "  the host has no table of kernels to compare with")?;
            }
        }
        for choice in &verdict.choices {
            let how = match (choice.linked, choice.compiled_at_load) {
                (false, _) => ", once linked",
                (_, true) => ", compiled at load",
                _ => "",
            };
            let images = counted(choice.images, &format!("{} image", choice.format.name()));
            writeln!(f, "  {}: served by {images} for {}{how}", choice.gpu, choice.target)?;
        }
        Ok(())
    }
}
