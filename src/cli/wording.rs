//! Rewords the library's messages for a user of the program.
//!
//! A sentence in which the library names one of its own options or functions is a [`Phrase`]. The program shows each of
//! them with its own flags and commands instead.
//!
//! The library also serves Rust callers, to whom advice such as "pass --force" would mean nothing. Messages pass
//! through here just before they are printed.

use crate::base::{Diagnostic, Error, Phrase};

/// Makes the diagnostic name the program's flags and commands.
pub(super) fn diagnostic(diagnostic: &Diagnostic) -> Diagnostic {
    diagnostic.clone().reworded(with_flags)
}

/// Rewords the diagnostics of a report that is about to be printed as JSON.
pub(super) fn reword_diagnostics(all: &mut [Diagnostic]) {
    all.iter_mut().for_each(|message| *message = diagnostic(message));
}

/// Rewords the errors of a report that is about to be printed as JSON.
pub(super) fn reword_errors(all: &mut [Error]) {
    all.iter_mut().for_each(|error| *error = Error::from_diagnostic(error.kind(), diagnostic(error.diagnostic())));
}

/// Returns the program's wording of a phrase.
fn with_flags(phrase: &Phrase) -> String {
    match phrase {
        Phrase::NameTheTarget => "name one with --arch or --triple".into(),
        Phrase::AlreadyLinked { target } => {
            format!("the image for {target} is already linked, and --host carries only unlinked code")
        }
        Phrase::WrapTheContainer => "`fatlink wrap` puts a finished container into an object".into(),
        Phrase::WrapTheImages => "`fatlink wrap` puts finished images into an object".into(),
        Phrase::ExtractFirst => "take its images out with `fatlink extract`, and pack those".into(),
        Phrase::LeaveOutTheVersion => "leave out --container-version".into(),
        Phrase::NameTheGpu => "name it with --arch".into(),
        Phrase::CheckTheKind => "check --kind".into(),
        Phrase::LinkOrPack => "link it with `ld.lld -shared`, or carry it to a link with `fatlink pack --host`".into(),
        Phrase::PruneInPlace => "pass --in-place".into(),
        Phrase::NameANewFolder => "name a new folder with -o".into(),
        Phrase::ForceThePlatform => "copy only the platform that you need, or pass --force".into(),
        Phrase::ForceThePackage => "if those libraries are never used there, pass --force".into(),
        Phrase::DoNotCompress => "if it must load on older ones, leave out --compress".into(),
        Phrase::CompressWithLz4 => "if it must load on older ones, pass --compress=lz4".into(),
        Phrase::NameTheVariants => "name the variants, as in --variant hopper=h100".into(),
        Phrase::NameTheCache => "give --cache-dir".into(),
        Phrase::AcceptEmptyFatBinaries => "pass --partial if those are never launched".into(),
        Phrase::CompileOrAcceptGaps { flag } => {
            format!("compile their source files with {flag} too, or pass --partial if they are never launched there")
        }
        Phrase::NameTheDriver { flag } => format!("pass --driver 13.2 if yours is that new, or compile with {flag}"),
        Phrase::NameTheGpuSettings { assumed, other } => {
            format!("{assumed} was assumed; if the GPU is set up otherwise, pass --gpu {other}")
        }
    }
}
