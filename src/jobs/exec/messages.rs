//! Puts what the device tools print, and how they fail, in the user's terms. The tools see only the temporary names in
//! a job's folder, which are replaced here with the names of the user's files.
//!
//! A *job* is work such as the link for one GPU. Each of its *steps* runs one device tool, such as lld or ptxas, and
//! its *log* is all that they print.

use std::{fmt::Display, io};

use bstr::ByteSlice;
use memchr::memmem;

use super::JobError;
use crate::{
    base::{Error, ErrorKind, sys::process::Ending, text},
    jobs::job::{Job, Step},
};

/// The signal that the kernel uses when memory runs out.
const SIGKILL: i32 = 9;
/// SIGILL, SIGABRT and SIGSEGV, with which a tool crashes by itself.
const CRASHES: [i32; 3] = [4, 6, 11];
/// From here on, a status is a shell's report of a tool that it could not run or that a signal ended.
const FIRST_SHELL_STATUS: i32 = 126;
/// The phrases, in lower case, with which the system, LLVM and NVIDIA's tools say that the machine has run out of
/// something.
const SHORTAGES: [&str; 10] = [
    "no space left",
    "quota exceeded",
    "file too large",
    "input/output error",
    "too many open files",
    "temporarily unavailable",
    "cannot allocate memory",
    "out of memory",
    "memory allocation failure",
    "could not write",
];
/// The names that LLVM and the NVIDIA steps give to the code after LTO. lld also uses names of the form `OUTPUT.lto.*`.
const LTO_FILES: [&str; 4] = ["ld-temp.o", "lto.tmp", "lto.ptx", "lto.ptx.cubin"];

pub(super) fn cannot_run(job: &Job<'_>, program: &dyn Display, cause: &io::Error) -> Error {
    Error::new(ErrorKind::MissingTool, format!("{}: cannot run {program}: {cause}", job.label)).caused_by(cause)
}

/// Describes a step that has failed, and judges whether the job's input may be to blame rather than the machine.
pub(super) fn failure(job: &Job<'_>, step: &Step, ending: Ending, log: &[u8]) -> JobError {
    let tool = step.program.file_name().unwrap_or_default().display();
    let error = Error::new(ErrorKind::ToolFailed, format!("{}: {tool} {ending}", job.label)).note(for_user(job, log));
    let error = match ending {
        Ending::Signal(SIGKILL) => error.help("if memory ran out, run fewer jobs at once with --fatlink-jobs=N"),
        _ => error,
    };
    let ended_by_itself = match ending {
        Ending::Signal(signal) => CRASHES.contains(&signal),
        // NVIDIA's tools fail with 255.
        Ending::Status(status) => status < FIRST_SHELL_STATUS || status == 255 || CRASHES.contains(&(status - 128)),
    };
    let log = log.to_ascii_lowercase();
    JobError { error, may_be_the_input: ended_by_itself && !SHORTAGES.iter().any(|phrase| log.contains_str(phrase)) }
}

/// Returns the log with the user's file names, demangled symbols, and nothing that could drive a terminal.
pub(super) fn for_user(job: &Job<'_>, log: &[u8]) -> String {
    if log.is_empty() {
        return String::new();
    }
    let log = without_colours(&String::from_utf8_lossy(log));
    let mut names: Vec<_> = job
        .inputs
        .iter()
        .filter_map(|input| Some((&input.name, input.origin.as_ref()?)))
        .flat_map(|(name, origin)| memmem::find_iter(log.as_bytes(), name).map(move |at| (at, name.len(), origin)))
        .collect();
    names.sort();

    // The log is rewritten in one pass, so that a user's file name is never taken for a temporary name or a symbol.
    let mut shown = String::new();
    let mut done = 0;
    for (at, length, origin) in names {
        if at >= done {
            shown += &with_readable_names(job, &log[done..at]);
            shown += &origin.to_string();
            done = at + length;
            // The cubin that ptxas makes of an input is named after the input.
            if log[done..].starts_with(".cubin") {
                done += ".cubin".len();
            }
        }
    }
    shown += &with_readable_names(job, &log[done..]);
    text::join(shown.trim_end().lines().map(|line| text::printable(&line.replace('\t', "    ")).into_owned()), "\n")
}

/// Removes the ANSI escape sequences (`ESC [ … letter`) with which tools colour their messages.
fn without_colours(log: &str) -> String {
    let mut pieces = log.split("\x1b[");
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.map(|piece| {
        let command = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        command.strip_prefix(|c: char| c.is_ascii_alphabetic()).unwrap_or(command)
    });
    [first].into_iter().chain(rest).collect()
}

/// Demangles the symbols, and describes the files that the tools made, whose names would mean nothing to the user.
fn with_readable_names(job: &Job<'_>, text: &str) -> String {
    let ends_name = |c: char| !(c.is_ascii_alphanumeric() || "_$.-".contains(c));
    let translate = |piece: &str| {
        let name = piece.trim_end_matches(|c| ends_name(c) || c == '.');
        let after_output = job.outputs.iter().find_map(|output| name.strip_prefix(output.as_str()));
        match after_output {
            Some("") => format!("(the linked code){}", &piece[name.len()..]),
            _ if after_output.is_some_and(|rest| rest.starts_with(".lto.")) || LTO_FILES.contains(&name) => {
                format!("(code after LTO){}", &piece[name.len()..])
            }
            _ => demangled(piece),
        }
    };
    text.split_inclusive(ends_name).map(translate).collect()
}

fn demangled(text: &str) -> String {
    let ends_word = |c: char| !(c.is_ascii_alphanumeric() || c == '_' || c == '$');
    text.split_inclusive(ends_word)
        .map(|piece| {
            let word = piece.trim_end_matches(ends_word);
            text::demangle(word.as_bytes()) + &piece[word.len()..]
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        base::Origin,
        jobs::job::{Footprint, JobInput},
    };

    #[test]
    fn a_log_gets_the_users_names_and_loses_its_escapes() {
        let input = |name: &str, origin| JobInput { name: name.into(), bytes: &[], origin: Some(origin) };
        let inputs =
            vec![input("in0.o", Origin::file("in1.o")), input("in1.o", Origin::file("lib.a").with_member(b"_Z1fv.o"))];
        let footprint = Footprint::Known(Vec::new());
        let job =
            Job { label: "gfx90a".into(), inputs, steps: vec![], outputs: vec!["out".into()], footprint, query: false };
        let log = b"\x1b[0;31merror:\x1b[0m '_Z1kPi' in in0.o\r\n\tand in1.o\x1b]0;title\x07\n";
        assert_eq!(for_user(&job, log), "error: 'k(int*)' in in1.o\n    and lib.a(_Z1fv.o)\\u{1b}]0;title\\u{7}");
        let log = b"out.lto.3.o:(_Z1fv.kd) in 'lto.ptx.cubin', in0.o.cubin: cannot write out.";
        assert_eq!(
            for_user(&job, log),
            "(code after LTO):(f().kd) in '(code after LTO)', in1.o: cannot write (the linked code)."
        );
    }
}
