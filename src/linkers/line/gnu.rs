//! Turns the options of GNU ld, gold, ld.lld and mold into directives, which say what a command line asks for in a form
//! that is the same for every linker.
//!
//! The table in `options.rs` gives every spelling of an option one name. Options with no bearing on the inputs give no
//! directive.
//!
//! `LinkLine::new` calls `read` for each option. fatlink needs the directives to predict which objects the linker
//! loads.

use std::ffi::OsString;

use bstr::ByteSlice;

use super::{
    Directive,
    options::{Dialect, ParsedOption},
    path, script, text,
};
use crate::base::sys::files::os_string;

/// Reads the option or file that `args` start with. Returns how many arguments it takes, and the directives that it
/// gives.
pub(super) fn read(args: &[OsString]) -> (usize, Vec<Directive>) {
    match ParsedOption::first(args, Dialect::Host) {
        Some(option) if option.lacks_value() => (1, Vec::new()),
        Some(ParsedOption { args, name: Some(name), value, .. }) => {
            (args.len(), meaning(name, value.unwrap_or_default()))
        }
        _ => (1, vec![Directive::File(args[0].clone().into())]),
    }
}

/// Returns the directives for the option that has this `name` in the table.
fn meaning(name: &str, value: &[u8]) -> Vec<Directive> {
    use Directive::*;
    vec![match name {
        "library" => Library(os_string(value)),
        "library-path" => SearchDir(path(value)),
        "script" | "default-script" => Script(path(value)),
        "R" | "just-symbols" => JustSymbols(path(value)),
        "sysroot" => Sysroot(path(value)),
        "nostdlib" => NoDefaultDirs,
        "Bstatic" | "nmagic" | "omagic" => Static(true),
        "Bdynamic" => Static(false),
        "a" => Static(value == b"archive"),
        "whole-archive" => WholeArchive(true),
        "no-whole-archive" => WholeArchive(false),
        "as-needed" => AsNeeded(true),
        "no-as-needed" => AsNeeded(false),
        "format" => Binary(value == b"binary"),
        "push-state" => PushState,
        "pop-state" => PopState,
        "start-group" => StartGroup,
        "end-group" => EndGroup,
        "start-lib" => StartLib,
        "end-lib" => EndLib,
        "fortran-common" => FortranCommon(true),
        "no-fortran-common" => FortranCommon(false),
        "dependent-libraries" => DependentLibraries(true),
        "no-dependent-libraries" => DependentLibraries(false),
        "undefined" => Wanted(value.to_vec()),
        "require-defined" => Undefined(value.to_vec()),
        "undefined-glob" => UndefinedGlob(text(value)),
        "entry" => Entry(value.to_vec()),
        "wrap" => Wrap(value.to_vec()),
        "defsym" => return script::parse(&[value, b";"].concat()).unwrap_or_default(),
        "remap-inputs" => match value.split_once_str("=") {
            Some((from, to)) => Remap(text(from), path(to)),
            None => return Vec::new(),
        },
        "remap-inputs-file" => RemapList(path(value)),
        "Xlink" => return super::msvc::read(value),
        "m" => Emulation(text(value)),
        "output" => Output(path(value)),
        "relocatable" => Relocatable,
        "shared" => Shared,
        "fatal-warnings" => FatalWarnings(true),
        "no-fatal-warnings" => FatalWarnings(false),
        "version" | "help" | "target-help" | "print-sysroot" => PrintInfo,
        _ => return Vec::new(),
    }]
}
