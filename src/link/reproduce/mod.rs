//! Captures a link in a tar file for a bug report (`--reproduce`), so that it can be replayed on another machine.
//!
//! | In the archive's one folder | Holds |
//! |---|---|
//! | `root/` | each input under its absolute path, and the folders and symbolic links on the way to it |
//! | `arguments.txt` | the linker's arguments, with each absolute path rewritten to its copy in `root/` |
//! | `replay.sh` | runs the link again in the copy of its working folder |
//! | `about.txt` | fatlink's version, and the command |
//!
//! The link calls [`write_if_asked`] once it knows its input files. `command.rs` works out the command, `paths.rs`
//! rewrites (*relocates*) its paths, `tree.rs` lists the files to copy, and `private.rs` removes credentials and the
//! options that concern only this machine. What is left is called *public*.

mod command;
mod paths;
mod private;
mod tree;

use std::{
    env,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;
use indexmap::IndexSet;

use self::{
    command::{CapturedCommand, ReplayEntryPoint},
    tree::{CapturedNode, CapturedTree},
};
use super::{Options, options::file, settings::OptionContext};
use crate::format::package::tarball::header;
use crate::{
    base::{Arena, Error, Result, sys::files, text},
    format::host::{archive::Archive, nested},
    linkers::line::{self, Flavor, LinkLine},
};

/// Captures the link if `--reproduce` is given. `files` returns the files that the link has found by searching. The
/// files that the command itself names are captured too.
pub(super) fn write_if_asked(options: &Options, line: &LinkLine, files: impl FnOnce() -> Vec<PathBuf>) -> Result<()> {
    let Some(tar) = &options.reproduce else { return Ok(()) };
    write(tar, &CapturedCommand::new(options, line, files())?, &options.option_files)
}

/// Writes the tar file. `option_files` are the files that fatlink has read options from.
fn write(tar: &Path, command: &CapturedCommand, option_files: &[PathBuf]) -> Result<()> {
    let cwd = env::current_dir().map_err(|cause| Error::io("find", "the working folder".as_ref(), &cause))?;
    let mut tree = CapturedTree::new(cwd);
    let args = capture_inputs(command, &mut tree);

    // The arguments of `fatlink link` up to `--` go into the script, and all others into `arguments.txt`.
    let dashes = match command.entry {
        ReplayEntryPoint::Subcommand => args.iter().position(|arg| arg == "--"),
        _ => None,
    };
    let (fatlink_args, linker_args) = args.split_at(dashes.map_or(0, |dashes| dashes + 1));
    let script = replay_script(command, fatlink_args, &mut tree, &Arena::default())?;
    let about = about_text(command, tree.cwd());
    let public_files: Vec<_> = option_files.iter().map(|path| public_option_file(path)).collect::<Result<_>>()?;

    // The archive's one folder is named after the archive, unless that name would hide it.
    let top =
        Path::new(tar.file_stem().filter(|stem| !stem.as_encoded_bytes().starts_with(b".")).unwrap_or("link".as_ref()));
    files::write_atomically(tar, |out| {
        let mut archive = tar::Builder::new(out);
        append_file(&mut archive, &top.join("about.txt"), 0o644, about.as_bytes())?;
        append_file(
            &mut archive,
            &top.join("arguments.txt"),
            0o644,
            &line::response_file(linker_args, command.flavor),
        )?;
        append_file(&mut archive, &top.join("replay.sh"), 0o755, &script)?;
        append_tree(&mut archive, &top.join("root"), &tree, &public_files)?;
        archive.finish()
    })
}

/// Adds the command's inputs to `tree`, and returns the command's arguments, rewritten to name the copies.
fn capture_inputs(command: &CapturedCommand, tree: &mut CapturedTree) -> Vec<OsString> {
    let CapturedCommand { args, flavor, variables, files, .. } = command;
    let for_device = variables.iter().filter(|(name, _)| name.contains("OFFLOAD")).map(|(_, value)| value.clone());
    for file in files.iter().chain(&paths::device_libraries(args, &for_device.collect::<Vec<_>>())) {
        tree.add(file);
    }
    let mut relocated = paths::relocate_command(args, tree);
    if *flavor == Flavor::Gnu {
        // The libraries that the linker found in its default folders must now come from the copies of those folders.
        let is_library =
            |file: &&PathBuf| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"lib"));
        let folders: IndexSet<_> = files.iter().filter(is_library).filter_map(|file| file.parent()).collect();
        let searched = folders.into_iter().filter(|folder| folder.is_absolute());
        relocated.extend(searched.map(|folder| OsString::from_iter(["-L".as_ref(), tree.copy_of(folder).as_os_str()])));
    }
    relocated
}

/// The content of `about.txt`.
fn about_text(command: &CapturedCommand, cwd: &Path) -> String {
    let version = env!("CARGO_PKG_VERSION");
    let system = [env::consts::ARCH, env::consts::OS].join(" ");
    let shown = text::shell_line([&[command.program().to_owned()], &command.args[..]].concat());
    format!("fatlink {version} on {system}\n{}\n{shown}\n", cwd.display())
}

/// Appends the captured folders, links and files under `root`. An option file gets its content from `public_files`, and
/// a linker script is rewritten to name the copies.
fn append_tree(
    archive: &mut tar::Builder<impl io::Write>,
    root: &Path,
    tree: &CapturedTree,
    public_files: &[(PathBuf, Vec<u8>)],
) -> io::Result<()> {
    for (path, node) in tree.nodes() {
        let name = root.join(tree::unrooted(path));
        match node {
            CapturedNode::Folder => {
                archive.append_data(&mut header(tar::EntryType::Directory, 0o755, 0), name, io::empty())?
            }
            CapturedNode::Link(target) => {
                archive.append_link(&mut header(tar::EntryType::Symlink, 0o777, 0), name, target)?
            }
            CapturedNode::File if let Some((_, text)) = public_files.iter().find(|(real, _)| real == path) => {
                append_file(archive, &name, 0o644, text)?
            }
            CapturedNode::File => {
                let arena = Arena::default();
                let content = arena.map(path).map_err(io::Error::other)?;
                let script = paths::relocate_script(content, path, tree);
                append_file(archive, &name, 0o644, script.as_deref().unwrap_or(content))?;
            }
        }
    }
    Ok(())
}

/// The real path of an option file, and the content that is captured for it: its options without the private ones.
fn public_option_file(path: &Path) -> Result<(PathBuf, Vec<u8>)> {
    // A pipe is not captured, and could not be read again.
    let Some(real) = fs::canonicalize(path).ok().filter(|real| real.is_file()) else { return Ok(Default::default()) };
    let args = private::public_args(&file::read(path)?.args, OptionContext::Alone);
    Ok((real, [quoted(&args), b"\n".to_vec()].concat()))
}

/// Joins arguments with blanks, each quoted for a shell if it needs that.
fn quoted(args: &[OsString]) -> Vec<u8> {
    shlex::bytes::try_join(args.iter().map(|arg| arg.as_encoded_bytes())).unwrap_or_default()
}

/// The content of `replay.sh`. `fatlink_args` are the arguments of `fatlink link` up to `--`. The files that variables
/// and thin archives name are added to `tree`.
fn replay_script(
    command: &CapturedCommand,
    fatlink_args: &[OsString],
    tree: &mut CapturedTree,
    arena: &Arena,
) -> Result<Vec<u8>> {
    let mut script =
        b"#!/bin/sh\n# Links again. FATLINK names the program, and arguments are added to the linker's.\n".to_vec();
    script.extend(b"set -e\ntop=$(cd \"$(dirname \"$0\")\" && pwd)\nfatlink=$(command -v \"${FATLINK:-fatlink}\")\n");
    script.extend(b"case $fatlink in /*) ;; *) fatlink=$PWD/$fatlink ;; esac\n");
    // Each line has literal text at its start and end, and quoted arguments between them.
    let mut add_line = |start: &str, args: &[OsString], end: &str| {
        script.extend([start.as_bytes(), &quoted(args), end.as_bytes(), b"\n"].concat());
    };
    for (name, value) in &command.variables {
        let relocated = paths::relocate_variable(name, value, tree);
        add_line("export ", &[OsString::from_iter([format!("{name}=").into(), relocated])], "");
    }
    add_line("cd \"$top\"/root/", &[tree::unrooted(tree.cwd()).into()], "");
    let captured_files: Vec<PathBuf> =
        tree.nodes().filter(|(_, node)| **node == CapturedNode::File).map(|(path, _)| path.clone()).collect();
    for archive in captured_files {
        if let Some(members) = absolute_thin_members(&archive, tree, arena)? {
            let archive = OsString::from(tree.copy_of(&archive));
            add_line("rm -f ", std::slice::from_ref(&archive), "");
            add_line("\"${AR:-ar}\" qcsT ", &[vec![archive], members].concat(), "");
        }
    }
    /// The end of the replayed command: the captured arguments, and then the script's own.
    const REST: &str = " @\"$top\"/arguments.txt \"$@\"";
    /// The script's line that fills the folder `shims` with fatlink under the names of the tools that it replaces.
    const SETUP: &str = "\"$fatlink\" setup \"$top\"/shims >/dev/null\n";
    match &command.entry {
        ReplayEntryPoint::Subcommand => add_line("exec \"$fatlink\" ", fatlink_args, REST),
        ReplayEntryPoint::ToolName(name) => {
            add_line(&format!("{SETUP}exec \"$top\"/shims/"), std::slice::from_ref(name), REST)
        }
        ReplayEntryPoint::Driver(program) => {
            add_line(&format!("{SETUP}clang="), &[program.into()], "");
            add_line("exec \"${CLANG:-$clang}\" -B \"$top\"/shims", &[], REST);
        }
    }
    Ok(script)
}

/// Adds the members of a thin archive to `tree`. If the archive names a member by its absolute path, the replay must
/// make the archive anew, and the paths of the members' copies are returned. Any other file gives `None`.
fn absolute_thin_members(path: &Path, tree: &mut CapturedTree, arena: &Arena) -> Result<Option<Vec<OsString>>> {
    let mut magic = [0; 8];
    if fs::File::open(path).and_then(|mut file| io::Read::read_exact(&mut file, &mut magic)).is_err()
        || magic != nested::THIN_MAGIC
    {
        return Ok(None);
    }
    let bytes = arena.map(path)?;
    let bytes = nested::without_places(bytes).map_or(bytes, |(plain, _)| arena.keep(plain));
    // The link itself reports a damaged archive, and that may be the very fault to capture.
    let Ok(members) = Archive::parse(bytes).and_then(|archive| archive.members()) else { return Ok(None) };
    let mut paths: Vec<_> = members.iter().filter_map(|member| member.outside_path(path)).collect();
    // A nested archive is named once for each of its members.
    paths.dedup();
    for member in &paths {
        tree.add(member);
    }
    let names_absolute = members.iter().any(|member| member.name.to_path_lossy().is_absolute());
    Ok(names_absolute.then(|| paths.iter().map(|member| tree.copy_of(member).into()).collect()))
}

fn append_file(archive: &mut tar::Builder<impl io::Write>, name: &Path, mode: u32, content: &[u8]) -> io::Result<()> {
    archive.append_data(&mut header(tar::EntryType::Regular, mode, content.len()), name, content)
}
