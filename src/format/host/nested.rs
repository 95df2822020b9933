//! Reads a thin archive to which GNU's `ar` has added an ordinary archive. A thin archive holds only the paths of its
//! members.
//!
//! The thin archive has a header for each member of the ordinary one. The header's name is `/PATH:PLACE`, where `PATH`
//! is the offset of the ordinary archive's path in the table of long names, and `PLACE` is the member's offset in that
//! archive. GNU ld and gold read these headers.
//!
//! [`flatten`] copies such an archive into an ordinary one in memory, which the usual reader then handles. An `Origin`
//! names a file for messages, as in `libfoo.a(bar.o)`. An `Arena` keeps buffers alive, so that results can borrow from
//! them.

use std::path::PathBuf;

use bstr::ByteSlice;
use foldhash::HashMap;

use super::{
    archive::{Archive, MemberId},
    edit,
};
use crate::base::{Arena, Error, Origin, Result};

pub(crate) const THIN_MAGIC: &[u8] = b"!<thin>\n";
const HEADER_SIZE: usize = 60;
const NAME_FIELD: std::ops::Range<usize> = 0..16;
const SIZE_FIELD: std::ops::Range<usize> = 48..58;
/// The limit on the members' total size. They are copied in memory, and a small archive can name a large one many
/// times.
const MAX_TOTAL_SIZE: u64 = 4 << 30;

/// An ordinary archive that has the members of a thin one.
pub(crate) struct Flattened<'a> {
    pub(crate) bytes: &'a [u8],
    /// The files that its members were read from.
    pub(crate) files: Vec<PathBuf>,
}

/// Copies the members of a thin archive into an ordinary one. Returns `None` for any file but a thin archive that names
/// members of another archive.
pub(crate) fn flatten<'a>(origin: &Origin, bytes: &[u8], arena: &'a Arena) -> Result<Option<Flattened<'a>>> {
    let Some((without_suffixes, places)) = without_places(bytes) else { return Ok(None) };
    let within = |error: Error| error.within(origin);
    let mut members = Vec::new();
    let mut contents: HashMap<PathBuf, &'a [u8]> = HashMap::default();
    let mut files = Vec::new();
    let mut size = 0;
    for member in Archive::parse(arena.keep(without_suffixes)).and_then(|archive| archive.members()).map_err(within)? {
        let Some(path) = member.outside_path(origin.path()) else { continue };
        if !contents.contains_key(&path) {
            contents.insert(path.clone(), member.bytes(origin, arena)?);
            files.push(path.clone());
        }
        let (name, content) = match places.get(&member.id) {
            Some(&place) => inner_member(contents[&path], place).map_err(|error| {
                within(error.note(format!("it names a member of {}, which may have changed since", path.display())))
            })?,
            None => (member.name, contents[&path]),
        };
        size += content.len() as u64;
        if size > MAX_TOTAL_SIZE {
            return Err(within(Error::limit(
                "a thin archive that holds another archive has more than 4 GiB of members",
            )));
        }
        members.push((name, content.into()));
    }
    let mut flat = Vec::new();
    edit::archive::write(&members, None, &mut flat).map_err(|cause| Error::io("read", origin.path(), &cause))?;
    Ok(Some(Flattened { bytes: arena.keep(flat), files }))
}

/// Returns the name and the content of the member at the offset `place`.
fn inner_member(archive: &[u8], place: u64) -> Result<(&[u8], &[u8])> {
    let member = Archive::parse(archive)?.member_at(place)?;
    let content = member.data.ok_or_else(|| Error::damaged("a thin archive is nested in another"))?;
    Ok((member.name, content))
}

/// Returns the thin archive with each `:PLACE` blanked out, and the place of each member that had one. Returns `None`
/// if no member has a place.
pub(crate) fn without_places(bytes: &[u8]) -> Option<(Vec<u8>, HashMap<MemberId, u64>)> {
    if !bytes.starts_with(THIN_MAGIC) {
        return None;
    }
    let number = |field: &[u8]| field.trim_ascii_end().to_str().ok()?.parse::<u64>().ok();
    let mut without_suffixes = None;
    let mut places = HashMap::default();
    let mut offset = THIN_MAGIC.len();
    while let Some(header) = bytes.get(offset..).and_then(|rest| rest.get(..HEADER_SIZE)) {
        let name = &header[NAME_FIELD];
        // Only the index and the table of long names have their content in a thin archive.
        let has_content = matches!(name.trim_ascii_end(), b"/" | b"//" | b"/SYM64/");
        let content_size = if has_content { usize::try_from(number(&header[SIZE_FIELD])?).ok()? } else { 0 };
        if name.starts_with(b"/")
            && let Some(colon) = name.find_byte(b':')
        {
            places.insert(MemberId(offset), number(&name[colon + 1..])?);
            without_suffixes.get_or_insert_with(|| bytes.to_vec())[offset + colon..offset + NAME_FIELD.end].fill(b' ');
        }
        offset = (offset + HEADER_SIZE).checked_add(content_size.checked_next_multiple_of(2)?)?;
    }
    Some((without_suffixes?, places))
}
