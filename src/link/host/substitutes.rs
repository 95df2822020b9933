//! Makes copies of the inputs that the host linker cannot take as they are, and puts the copies on its command line.
//! `stages.rs` calls [`Substitutes::make`] just before the host link, with the `selection` of objects that the linker
//! is expected to load.
//!
//! A file that holds only device code becomes an empty archive. A *bundle*, the container of host and device code that
//! HIP's old driver (clang without `--offload-new-driver`) writes, becomes the host object inside it. An archive that
//! holds other archives is flattened. An object whose OpenMP kernels fatlink has renamed is written out with the new
//! names. For Apple's linker, the offload entries (clang's records of kernels and variables) are moved to the data
//! segment.
//!
//! A *unit* is one object with its device code.

use std::{
    fs,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};

use crate::{
    base::{Arena, Error, ErrorKind, Origin, Pieces, Result, sys::files},
    format::{
        container::{self, Container, bundle},
        host::{
            archive::{Archive, MemberId},
            edit, nested,
        },
    },
    link::{
        LinkContext,
        units::{
            read,
            unit::{Unit, UnitSource},
        },
    },
    linkers::{
        inputs::{HostSelection, LoadedObject, Replacement},
        line::{Flavor, LinkLine},
        report::LoadReport,
    },
};

/// An `ar` archive with no members, which is only the magic string.
const EMPTY_ARCHIVE: &[u8] = b"!<arch>\n";

/// The copies for one host link.
pub(in crate::link) struct Substitutes {
    /// The host linker's line, with the copies in the place of their originals.
    pub(super) line: LinkLine,
    /// The path of each copy, with that of its original.
    pub(super) replacements: Vec<Replacement>,
    /// The inputs whose copies are empty, since they hold nothing but device code.
    pub(super) withheld: Vec<PathBuf>,
}

/// The new content of the edited objects in one file. The key identifies the member if the file is an archive, and
/// `None` if the file is itself the object.
type Edits<'a> = HashMap<Option<MemberId>, &'a [u8]>;

impl Substitutes {
    /// Writes the copies that are needed into the scratch folder. An object among `units` whose content has been edited
    /// since it was read gets a copy with the edits.
    pub(in crate::link) fn make<'a>(
        link: &LinkContext<'_, 'a>,
        selection: &HostSelection<'a>,
        units: &[Unit<'a>],
    ) -> Result<Self> {
        let LinkContext { line, arena, .. } = *link;
        let edits = edits_by_file(selection, units);
        let not_for_host = not_for_host(selection)?;
        let for_apple = line.flavor() == Flavor::Darwin;
        // This cheap test spares a second look at each of many thousand ordinary objects.
        let may_need_copy = |path: &PathBuf| {
            let is_archive = path.extension().is_some_and(|extension| extension == "a" || extension == "lib");
            for_apple || is_archive || not_for_host.contains(&**path) || edits.contains_key(&**path)
        };

        let mut replacements = Vec::new();
        let mut withheld = Vec::new();
        for original in selection.inputs.files().into_iter().filter(may_need_copy) {
            let origin = Origin::file(&original);
            let bytes = arena.map(&original)?;
            // A linker would report the members of a nested archive under names that `selection` does not have.
            let flattened = nested::flatten(&origin, bytes, arena)?.map(|flat| flat.bytes);
            let edited = match edits.get(&*original) {
                Some(edits) => Some(with_edits(&origin, flattened.unwrap_or(bytes), edits, arena)?),
                None => flattened,
            };
            let for_host = content_for_host(&origin, edited.unwrap_or(bytes), for_apple, arena)?;
            let Some(content) = for_host.or(edited.map(Pieces::from)) else { continue };
            // The copy keeps the original's file name, which the linker's messages show and its scripts may match.
            let folder = link.scratch()?.path().join(format!("input-{}", replacements.len()));
            fs::create_dir_all(&folder).map_err(|cause| Error::io("create", &folder, &cause))?;
            let copy = folder.join(original.file_name().unwrap_or_default());
            files::write_atomically(&copy, |out| content.write_to(out))?;
            if content.len() == EMPTY_ARCHIVE.len() {
                withheld.push(original.clone());
            }
            replacements.push(Replacement { original, copy });
        }
        if replacements.is_empty() {
            return Ok(Self { line: line.clone(), replacements, withheld });
        }

        // `unnamed` gets the replacements whose originals the command line itself does not name.
        let (line, unnamed) = selection.inputs.replace(line, &replacements);
        if let Some(Replacement { original, .. }) =
            unnamed.iter().find(|unnamed| edits.contains_key(&*unnamed.original))
        {
            return Err(Error::new(
                ErrorKind::Check,
                "its OpenMP kernels need other names, but only a script names this file",
            )
            .within(&Origin::file(original))
            .note("another object has target regions of the same names, and the linker must be given a renamed copy")
            .help("name the file on the linker's line instead"));
        }
        // The linker searches the libraries that objects name after all those on the command line. A copy at the end of
        // the line therefore overrides such a library.
        let last_args: Vec<_> = unnamed.iter().map(|replacement| replacement.copy.clone().into_os_string()).collect();
        let line = LinkLine::new(line.with_additions(&[], &last_args), line.flavor());
        Ok(Self { line, replacements, withheld })
    }

    /// Replaces the path of each copy in the linker's report by the path of its original.
    pub(super) fn restore_originals(&self, report: &mut LoadReport<'_>) {
        // A linker may rewrite the start of a path, so only its last three components are compared.
        let tail = |path: &Path| path.iter().rev().take(3).collect::<PathBuf>();
        let originals: HashMap<PathBuf, &Path> =
            self.replacements.iter().map(|replacement| (tail(&replacement.copy), &*replacement.original)).collect();
        if !originals.is_empty() {
            report.restore_originals(|path| originals.get(&tail(path)).copied());
        }
    }
}

/// The new content of every unit that has been edited, grouped by the file that holds the unit.
fn edits_by_file<'s, 'a>(selection: &'s HostSelection<'a>, units: &[Unit<'a>]) -> HashMap<&'s Path, Edits<'a>> {
    let mut edits: HashMap<&Path, Edits<'a>> = HashMap::default();
    for unit in units.iter().filter(|unit| unit.id.source == UnitSource::Host) {
        let object = &selection.loaded[unit.id.index];
        if !std::ptr::eq(object.bytes, unit.bytes) {
            edits.entry(object.origin.path()).or_default().insert(object.member, unit.bytes);
        }
    }
    edits
}

/// The files that stand on the command line as objects, but that the host linker cannot read: bare device code, and
/// containers. A container inside an archive is an error.
fn not_for_host<'s>(selection: &'s HostSelection<'_>) -> Result<HashSet<&'s Path>> {
    let is_container = |object: &&LoadedObject<'_>| container::recognise(object.bytes).is_some();
    if let Some(member) = selection.loaded.iter().filter(is_container).find(|object| object.member.is_some()) {
        return Err(Error::unsupported("no linker can take this member, which is a bundle and not an object")
            .within(&member.origin)
            .help("compile it without -flto, or with --offload-new-driver"));
    }
    let objects = selection.loaded.iter().filter(|object| is_container(object) || read::is_device_only(object.bytes));
    Ok(objects.map(|object| object.origin.path()).collect())
}

/// The content of `file` with the edits applied. A thin archive becomes an ordinary one.
fn with_edits<'a>(origin: &Origin, file: &'a [u8], edits: &Edits<'a>, arena: &'a Arena) -> Result<&'a [u8]> {
    if let Some(object) = edits.get(&None) {
        return Ok(object);
    }
    let mut members = Vec::new();
    for member in Archive::parse(file).and_then(|archive| archive.members()).map_err(|error| error.within(origin))? {
        let content = edits.get(&Some(member.id)).map_or_else(|| member.bytes(origin, arena), |edited| Ok(edited))?;
        members.push((member.name, content.into()));
    }
    let mut archive = Vec::new();
    edit::archive::write(&members, Some(file), &mut archive)
        .map_err(|cause| Error::io("copy", origin.path(), &cause))?;
    Ok(arena.keep(archive))
}

/// What the host linker gets in the place of a file with these bytes, or `None` if it can take the file as it is.
fn content_for_host<'a>(
    origin: &Origin,
    bytes: &'a [u8],
    for_apple: bool,
    arena: &'a Arena,
) -> Result<Option<Pieces<'a>>> {
    if let Ok(archive) = Archive::parse(bytes) {
        let mut members = archive.files(origin, arena).peekable();
        // lld rejects a library of GPU bitcode even if it needs no member.
        if members.peek().is_some() && members.all(|member| member.is_ok_and(|(_, bytes)| read::is_device_only(bytes)))
        {
            return Ok(Some(EMPTY_ARCHIVE.into()));
        }
    } else if container::recognise(bytes) == Some(Container::Bundle) {
        // With -flto the old HIP driver writes a bundle where the object should be.
        let host = bundle::host_entry(bytes, arena)?.filter(|host| !host.is_empty());
        return Ok(Some(host.unwrap_or(EMPTY_ARCHIVE).into()));
    } else if read::is_device_only(bytes) {
        return Ok(Some(EMPTY_ARCHIVE.into()));
    }
    Ok(for_apple.then(|| edit::macho::with_entries_in_data(bytes)).flatten())
}
