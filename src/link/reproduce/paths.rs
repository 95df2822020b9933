//! Finds the paths in arguments and linker scripts, and leads the absolute ones into the copy.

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

/// Options that are [`OptionValueKind::Verbatim`] too: ld64's, fatlink's own, and those whose file belongs to the machine.
const ALSO_VERBATIM: &str = "install_name lto_library linker linker-path llvm-dir ld-path rocm-path plugin R \
    hip-path hip-device-lib-path gcc-toolchain gcc-install-dir resource-dir";
const LARGEST_SCRIPT: usize = 1 << 20;

/// What the option's value is, and whether that is the next word.
fn value_of(word: &[u8]) -> Option<(OptionValueKind, bool)> {
    let body = word.strip_prefix(b"-")?.trim_start_with(|c| c == '-');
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

pub(super) fn relocate_command(words: &[OsString], tree: &mut CapturedTree) -> Vec<OsString> {
    let mut previous = None;
    let relocate_word = |word: &OsString| {
        let bytes = word.as_encoded_bytes();
        let own = value_of(bytes);
        let pending = std::mem::replace(&mut previous, own.filter(|&(_, is_next)| is_next));
        match own.or(pending) {
            Some((OptionValueKind::Verbatim, _)) => word.clone(),
            // GCC's linker plug-in is told where its helper program is.
            _ if bytes.ends_with(b"/lto-wrapper") => word.clone(),
            option => relocate(bytes, matches!(option, Some((OptionValueKind::Written, _))), tree),
        }
    };
    words.iter().map(relocate_word).collect()
}

/// The files that `-L` and `-l` can lead to in the options for device links.
pub(super) fn device_libraries(words: &[OsString], variables: &[OsString]) -> Vec<PathBuf> {
    let is_for_device =
        |word: &&OsString| ["device-linker", "offload"].iter().any(|part| word.as_encoded_bytes().contains_str(part));
    let options = words.iter().filter(is_for_device).chain(variables);
    let pieces: Vec<&[u8]> = options.flat_map(|word| word.as_encoded_bytes().split(|c| b"=, ".contains(c))).collect();
    let after =
        |prefix: &'static [u8]| pieces.iter().filter_map(move |piece| piece.strip_prefix(prefix)).map(os_string);
    let folders: Vec<PathBuf> = after(b"-L").map(PathBuf::from).collect();
    after(b"-l").flat_map(|name| Vec::from_iter(find_library(&name, &folders, false))).collect()
}

/// Of the variables, only those that hold options for the device link name inputs.
pub(super) fn relocate_variable(name: &str, value: &OsStr, tree: &mut CapturedTree) -> OsString {
    if name.contains("OFFLOAD") { relocate(value.as_encoded_bytes(), false, tree) } else { value.to_owned() }
}

/// A path is the whole word, or follows `-L` or the like, or lies between separators.
fn relocate(word: &[u8], is_output: bool, tree: &mut CapturedTree) -> OsString {
    let is_separator = |c: &u8| b"=,:@ ".contains(c);
    let (mut relocated, mut rest) = (OsString::new(), word);
    while !rest.is_empty() {
        let letter = if let [b'-', b'L' | b'T' | b'B' | b'F' | b'o', ..] = rest { 2 } else { 0 };
        let first_end = rest.iter().position(is_separator).unwrap_or(rest.len());
        let path = |end: usize| PathBuf::from(os_string(&rest[letter..end]));
        let is_path = |end: &usize| {
            let path = path(*end);
            path.exists()
                || (path.is_absolute()
                    && path.parent().is_some_and(|parent| parent.parent().is_some() && parent.is_dir()))
        };
        // The longest candidate first, since a file's name may hold separators too.
        let ends = [rest.len(), first_end];
        let end = ends.into_iter().find(|&end| path(end).exists()).or_else(|| ends.into_iter().find(is_path));
        match end.filter(|&end| !path(end).starts_with("/dev")) {
            Some(end) => {
                let path = path(end);
                tree.add(path.parent().filter(|_| is_output).unwrap_or(&path));
                relocated.push(os_string(&rest[..letter]));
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

/// A linker script with the captured files that it names by absolute path led into the copy. `None` for other files.
pub(super) fn relocate_script(content: &[u8], file: &Path, tree: &CapturedTree) -> Option<Vec<u8>> {
    let names_files =
        || ["INPUT", "GROUP", "INCLUDE", "SEARCH_DIR", "STARTUP"].iter().any(|word| content.contains_str(word));
    if content.len() > LARGEST_SCRIPT || content.contains(&0) || content.starts_with(b"!<") || !names_files() {
        return None;
    }
    let folder = file.parent()?;
    Some(script::replace_words(content, |previous, word| {
        let path = PathBuf::from(os_string(word));
        // Linkers look for an input beside the script first, and for the others in the working folder.
        let is_input = !matches!(previous, b"INCLUDE" | b"SEARCH_DIR");
        let copy = || if is_input { tree::from(folder, &path) } else { tree.copy_of(&path) };
        let is_captured = path.is_absolute() && path.parent().is_some() && tree.holds(&path);
        is_captured.then(|| copy().into_os_string().into_encoded_bytes())
    }))
}
