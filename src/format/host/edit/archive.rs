//! Writes a static library with a symbol index, through the `ar_archive_writer` crate.
//!
//! Archives come in the dialects of GNU, BSD and COFF, which differ in how they store the index and long names.
//!
//! `Pieces` is output kept as a list of byte slices, to avoid copies.

use std::io::{self, Seek, SeekFrom, Write};

use ar_archive_writer::{ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, ObjectReader};
use object::read::archive::{self, ArchiveFile};

use crate::{
    base::Pieces,
    format::host::{
        archive::MemberAttributes,
        read::{self, FileKind},
    },
};

/// The name and the content of a member to write.
pub(crate) type NewMember<'a> = (String, Pieces<'a>);

/// Writes the archive with no times or owners, in the dialect of the archive `dialect_of`, and by default in GNU's. The
/// names may be any bytes.
pub(crate) fn write(
    members: &[(impl AsRef<[u8]>, Pieces<'_>)],
    dialect_of: Option<&[u8]>,
    out: &mut dyn Write,
) -> io::Result<()> {
    write_with_attributes(members, &vec![MemberAttributes::DETERMINISTIC; members.len()], dialect_of, out)
}

/// Writes the archive as [`write`] does, but with these `attributes` for the members.
pub(crate) fn write_with_attributes(
    members: &[(impl AsRef<[u8]>, Pieces<'_>)],
    attributes: &[MemberAttributes],
    dialect_of: Option<&[u8]>,
    out: &mut dyn Write,
) -> io::Result<()> {
    // `ar_archive_writer` takes only UTF-8, and pads a name by its characters where it should count bytes. A name that
    // is not ASCII is therefore written as a number of the same length, and is patched in afterwards.
    let ascii_name = |(index, name): (usize, &[u8])| match str::from_utf8(name) {
        Ok(text) if text.is_ascii() => text.to_owned(),
        _ => {
            let number = format!("{index:0length$}", length = name.len());
            number[number.len() - name.len()..].to_owned()
        }
    };
    let names = members.iter().map(|(name, _)| name.as_ref());
    let ascii_names = names.clone().enumerate().map(ascii_name);
    let ascii_members = ascii_names.zip(members.iter().map(|(_, bytes)| bytes));
    let kind = dialect(dialect_of);
    // In the BSD dialect, `ar_archive_writer` replaces the times with numbers that tell members of one name apart. An
    // archive that has times of its own gets them patched in too, since a debugger finds a member by its time.
    let loses_times = kind == ArchiveKind::Darwin && attributes.iter().any(|member| member.mtime != 0);
    if names.clone().all(<[u8]>::is_ascii) && !loses_times {
        return write_with_ascii_names(ascii_members, attributes, kind, out);
    }

    let mut archive = Vec::new();
    write_with_ascii_names(ascii_members, attributes, kind, &mut archive)?;
    let offset_of = |field: &[u8]| field.as_ptr().addr() - archive.as_ptr().addr();
    let written = ArchiveFile::parse(&*archive).map_err(io::Error::other)?;
    let mut patches: Vec<(usize, Vec<u8>)> = Vec::new();
    for ((member, name), MemberAttributes { mtime, .. }) in written.members().zip(names).zip(attributes) {
        let member = member.map_err(io::Error::other)?;
        if !name.is_ascii() {
            patches.push((offset_of(member.name()), name.to_vec()));
        }
        if loses_times && let Some(header) = member.header() {
            patches.push((offset_of(&header.date), format!("{mtime:<width$}", width = header.date.len()).into_bytes()));
        }
    }
    for (offset, bytes) in patches {
        archive[offset..][..bytes.len()].copy_from_slice(&bytes);
    }
    out.write_all(&archive)
}

/// Returns the dialect of an archive, or GNU's if there is no archive to go by.
fn dialect(archive: Option<&[u8]>) -> ArchiveKind {
    match archive.and_then(|bytes| ArchiveFile::parse(bytes).ok()).map(|archive| archive.kind()) {
        Some(archive::ArchiveKind::Bsd | archive::ArchiveKind::Bsd64) => ArchiveKind::Darwin,
        Some(archive::ArchiveKind::Coff) => ArchiveKind::Coff,
        _ => ArchiveKind::Gnu,
    }
}

fn write_with_ascii_names<'m, 'a: 'm>(
    members: impl Iterator<Item = (String, &'m Pieces<'a>)>,
    attributes: &[MemberAttributes],
    kind: ArchiveKind,
    out: &mut dyn Write,
) -> io::Result<()> {
    static READER: ObjectReader = ObjectReader { get_symbols, ..DEFAULT_OBJECT_READER };
    let mut new_members = Vec::new();
    for ((name, bytes), &MemberAttributes { mtime, uid, gid, mode }) in members.zip(attributes) {
        let member = NewArchiveMember::new(bytes.joined(), &READER, name);
        new_members.push(NewArchiveMember { mtime, uid, gid, perms: mode, ..member });
    }
    ar_archive_writer::write_archive_to_stream(
        &mut CountingWriter { out, position: 0 },
        &new_members,
        kind,
        false,
        None,
    )
}

/// Passes each symbol that `member` defines to `add`, for the index, and returns whether the member is an object.
/// Unlike the reader of `ar_archive_writer`, this function knows bitcode.
fn get_symbols(member: &[u8], add: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<bool> {
    if object::FileKind::parse(member) == Ok(object::FileKind::CoffImport) {
        return (DEFAULT_OBJECT_READER.get_symbols)(member, add);
    }
    if matches!(read::identify(member), FileKind::Archive | FileKind::Universal | FileKind::Other) {
        return Ok(false);
    }
    let symbols = read::symbols(member).map_err(io::Error::other)?;
    symbols.iter().filter(|symbol| symbol.is_defined()).try_for_each(|symbol| add(symbol.name))?;
    Ok(true)
}

/// A writer that counts its bytes. The archive writer asks for `Seek` only to learn its position, so the output may be
/// a pipe.
struct CountingWriter<'a> {
    out: &'a mut dyn Write,
    position: u64,
}

impl Write for CountingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.position += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl Seek for CountingWriter<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        if to == SeekFrom::Current(0) { Ok(self.position) } else { Err(io::ErrorKind::Unsupported.into()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_of_any_bytes_are_read_back() {
        let names: [&[u8]; 5] = [
            "ü.o".as_bytes(),
            b"plain.o",
            b"\xfe",
            "a-long-name-with-ü.o".as_bytes(),
            "a-long-name-with-ö.o".as_bytes(),
        ];
        let mut archive = Vec::new();
        write(&names.map(|name| (name, Pieces::from(name))), None, &mut archive).unwrap();
        let members: Vec<_> = ArchiveFile::parse(&*archive).unwrap().members().map(Result::unwrap).collect();
        assert_eq!(members.iter().map(|member| member.name()).collect::<Vec<_>>(), names);
        assert_eq!(members.iter().map(|member| member.data(&*archive).unwrap()).collect::<Vec<_>>(), names);
    }
}
