//! Finds the paths in a link's arguments and linker scripts, for `--reproduce`.
//!
//! The files that the paths name are added to the [`CapturedTree`], which becomes a copy of part of the file system. To
//! *relocate* a path is to rewrite it so that it names its copy. Only absolute paths change, since the replay runs in
//! the copy of the working folder.
//!
//! `--reproduce` captures a link for a bug report, and the *replay* is the later run of that link from the copy.
//! `reproduce/mod.rs` calls these functions. A *device link* links the device code for one GPU.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use super::tree::{self, CapturedTree};
use crate::{
    base::sys::files::os_string,
    linkers::{
        inputs::find_library,
        line::{
            options::{Dialect, OptionValueKind},
            script,
        },
    },
};

/// The options whose values are left as they are, besides those that the table of linker options marks as
/// [`OptionValueKind::Verbatim`]. They are options of ld64, of fatlink and of clang, whose values name no input of the
/// link. The names are separated by blanks, and have no dashes in front.
const ALSO_VERBATIM: &str = "install_name lto_library linker linker-path llvm-dir ld-path rocm-path plugin R \
    hip-path hip-device-lib-path gcc-toolchain gcc-install-dir resource-dir";
/// The size above which a file is not taken for a linker script.
const LARGEST_SCRIPT: usize = 1 << 20;

/// The kind of value that the option in this argument takes, and whether that value is the next argument. The result is
/// `None` if the argument is no option.
fn option_value_kind(arg: &[u8]) -> Option<(OptionValueKind, bool)> {
    let body = arg.strip_prefix(b"-")?.trim_start_with(|c| c == '-');
    let body = body.strip_prefix(b"fatlink-").unwrap_or(body);
    let name = body.split(|c| b"=:/".contains(c)).next()?;
    let (value, needs_value) = match Dialect::Device.row(name) {
        _ if ALSO_VERBATIM.split(' ').any(|other| other.as_bytes() == name) => (OptionValueKind::Verbatim, true),
        _ if name == b"out" => (OptionValueKind::Written, true),
        Some(row) => (row.value, row.needs_value || row.value == OptionValueKind::Verbatim),
        None => (OptionValueKind::Unknown, false),
    };
    Some((value, needs_value && name == body))
}

/// Relocates the paths in a command's arguments, and adds their files to `tree`.
pub(super) fn relocate_command(args: &[OsString], tree: &mut CapturedTree) -> Vec<OsString> {
    // This holds the previous option if the current argument is its value.
    let mut awaiting_value = None;
    let relocate_arg = |arg: &OsString| {
        let bytes = arg.as_encoded_bytes();
        let this_option = option_value_kind(bytes);
        let previous_option = awaiting_value.take();
        awaiting_value = this_option.filter(|&(_, value_is_next)| value_is_next);
        match this_option.or(previous_option) {
            Some((OptionValueKind::Verbatim, _)) => arg.clone(),
            // This argument tells GCC's linker plug-in where its helper program is, which is no input.
            _ if bytes.ends_with(b"/lto-wrapper") => arg.clone(),
            option => relocate(bytes, matches!(option, Some((OptionValueKind::Written, _))), tree),
        }
    };
    args.iter().map(relocate_arg).collect()
}

/// The libraries that `-L` and `-l` lead to inside the options for device links. `variables` holds the values of the
/// environment variables that have such options.
pub(super) fn device_libraries(args: &[OsString], variables: &[OsString]) -> Vec<PathBuf> {
    let is_for_device =
        |arg: &&OsString| ["device-linker", "offload"].iter().any(|part| arg.as_encoded_bytes().contains_str(part));
    let options = args.iter().filter(is_for_device).chain(variables);
    let pieces: Vec<&[u8]> = options.flat_map(|arg| arg.as_encoded_bytes().split(|c| b"=, ".contains(c))).collect();
    let after =
        |prefix: &'static [u8]| pieces.iter().filter_map(move |piece| piece.strip_prefix(prefix)).map(os_string);
    let folders: Vec<PathBuf> = after(b"-L").map(PathBuf::from).collect();
    after(b"-l").flat_map(|name| Vec::from_iter(find_library(&name, &folders, false))).collect()
}

/// Relocates the paths in the value of an environment variable. Only the variables with options for the device links
/// name inputs, so all others stay as they are.
pub(super) fn relocate_variable(name: &str, value: &OsStr, tree: &mut CapturedTree) -> OsString {
    if name.contains("OFFLOAD") { relocate(value.as_encoded_bytes(), false, tree) } else { value.to_owned() }
}

/// Relocates the paths in one argument, and adds their files to `tree`. For an output, only the file's folder is added.
///
/// A path may be the whole argument, follow an option such as `-L`, or lie between separators, as in `-Wl,-T,/x.ld`.
fn relocate(arg: &[u8], is_output: bool, tree: &mut CapturedTree) -> OsString {
    let is_separator = |c: &u8| b"=,:@ ".contains(c);
    let mut relocated = OsString::new();
    let mut rest = arg;
    while !rest.is_empty() {
        let option_length = if let [b'-', b'L' | b'T' | b'B' | b'F' | b'o', ..] = rest { 2 } else { 0 };
        let first_end = rest.iter().position(is_separator).unwrap_or(rest.len());
        let path_until = |end: usize| PathBuf::from(os_string(&rest[option_length..end]));
        // The longer candidate is tried first, since a file's name may hold separators too.
        let ends = [rest.len(), first_end];
        let existing = ends.into_iter().find(|&end| path_until(end).exists());
        let end = existing.or_else(|| ends.into_iter().find(|&end| is_in_existing_folder(&path_until(end))));
        match end.filter(|&end| !path_until(end).starts_with("/dev")) {
            Some(end) => {
                let path = path_until(end);
                tree.add(if is_output { path.parent().unwrap_or(&path) } else { &path });
                relocated.push(os_string(&rest[..option_length]));
                relocated.push(if path.is_absolute() { tree.copy_of(&path) } else { path });
                rest = &rest[end..];
            }
            None => {
                let (passed, later) = rest.split_at(rest.len().min(first_end + 1));
                relocated.push(os_string(passed));
                rest = later;
            }
        }
    }
    relocated
}

/// Whether this is an absolute path in an existing folder other than the root. Such text is taken for a path even if
/// its file does not exist yet.
fn is_in_existing_folder(path: &Path) -> bool {
    path.is_absolute() && path.parent().is_some_and(|parent| parent.parent().is_some() && parent.is_dir())
}

/// Relocates the absolute paths of captured files in a linker script. It returns `None` if `content`, which comes from
/// `file`, does not look like a script that names files.
pub(super) fn relocate_script(content: &[u8], file: &Path, tree: &CapturedTree) -> Option<Vec<u8>> {
    let names_files =
        || ["INPUT", "GROUP", "INCLUDE", "SEARCH_DIR", "STARTUP"].iter().any(|command| content.contains_str(command));
    if content.len() > LARGEST_SCRIPT || content.contains(&0) || content.starts_with(b"!<") || !names_files() {
        return None;
    }
    let folder = file.parent()?;
    Some(script::replace_words(content, |previous, word| {
        let path = PathBuf::from(os_string(word));
        // Linkers look for an input beside the script first, and for the others in the working folder.
        let is_input = !matches!(previous, b"INCLUDE" | b"SEARCH_DIR");
        let copy = || if is_input { tree::relative_path(folder, &path) } else { tree.copy_of(&path) };
        let is_captured = path.is_absolute() && path.parent().is_some() && tree.holds(&path);
        is_captured.then(|| copy().into_os_string().into_encoded_bytes())
    }))
}
