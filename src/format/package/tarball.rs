//! Reads and rewrites a tar file, plain or compressed, such as a container image's layer or a part of a conda package.
//!
//! Each entry is a header of 512 bytes and its content, padded to a multiple of that. Further headers before it may give a
//! long name or PAX records, among which are extended attributes. To change a file, the stream is copied byte for byte
//! but for that file's content and size, so nothing that fatlink does not understand can be lost.
//!
//! "Packed" bytes are the file as it is stored, and the "plain" stream is the uncompressed one. A `Revision` replaces
//! or removes one entry. `is_wanted` picks, by name and first bytes, the files whose content is kept. `Arena::spill`
//! stores bytes in a temporary file, and returns them as a slice.

use std::{
    cell::Cell,
    fmt::Display,
    io::{self, BufWriter, Read, Write},
    ops::Range,
};

use bstr::ByteSlice;
use bytesize::ByteSize;
use sha2::{Digest, Sha256};
use tar::EntryType;

use super::{ContentFilter, Revision, Revisions, hex, inflation::InflationLimit, packing::Packing};
use crate::base::{Arena, Error, ErrorKind, Result};

const BLOCK_SIZE: u64 = 512;
const MAGIC: &[u8] = b"ustar";
const MAGIC_AT: usize = 257;
/// This many of a file's first bytes tell whether it is a tar file.
pub(crate) const HEAD_SIZE: usize = MAGIC_AT + MAGIC.len();

/// The limit on a tar file's plain size. Layers do hold files of zeros, so the floor is higher than a wheel's.
const INFLATION_LIMIT: InflationLimit = InflationLimit { floor: 1 << 30, ceiling: 256 << 30 };
/// The limit on the long names and PAX records of one entry, which are held in memory.
const MAX_HEADERS: u64 = 1 << 20;

pub(crate) fn has_magic(head: &[u8]) -> bool {
    head.get(MAGIC_AT..HEAD_SIZE) == Some(MAGIC)
}

pub(super) fn is_tarball(bytes: &[u8]) -> bool {
    let mut head = [0; HEAD_SIZE];
    Packing::of(bytes).reader(bytes).and_then(|mut plain| plain.read_exact(&mut head)).is_ok() && has_magic(&head)
}

/// A header with no owner and a fixed time, so that the same files always give the same archive.
pub(crate) fn header(kind: EntryType, mode: u32, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_000_000_000);
    header
}

#[derive(PartialEq, Eq)]
pub(crate) enum TarEntryKind {
    File,
    /// A file whose content is stored without its holes. That content is not read.
    SparseFile,
    Folder,
    /// Another name for the earlier entry with this name.
    HardLink(String),
    SymbolicLink(String),
    Other,
}

pub(crate) struct TarEntry<'a> {
    /// Its path from the root, with no `.` in it and no slash at either end.
    pub(crate) name: String,
    pub(crate) kind: TarEntryKind,
    pub(crate) size: u64,
    /// The content of a file that was wanted. Any other entry has `None`.
    pub(crate) content: Option<&'a [u8]>,
    /// Where all its headers lie in the plain stream. Its content follows them.
    headers: Range<u64>,
    /// Whether a PAX record gives its size, in the place of its header.
    has_pax_size: bool,
}

/// A tar file whose entries have been listed.
pub(crate) struct Tarball<'a> {
    /// The file as it is stored, perhaps compressed.
    packed: &'a [u8],
    pub(crate) entries: Vec<TarEntry<'a>>,
    /// The SHA-256 of the plain stream, if that was asked for.
    pub(super) digest: Option<String>,
}

impl<'a> Tarball<'a> {
    /// Reads the stream once. If it is compressed, the files that are wanted go into one temporary file that has no
    /// name.
    pub(super) fn read(
        packed: &'a [u8],
        is_wanted: &ContentFilter,
        with_digest: bool,
        arena: &'a Arena,
    ) -> Result<Self> {
        let packing = Packing::of(packed);
        let limits = ReadLimits::for_size(packed.len() as u64);
        let source = packing.reader(packed).map_err(damaged)?;
        let mut source = LimitedReader { source, limits: &limits, hasher: with_digest.then(Sha256::new) };
        let mut listed = Vec::new();
        let store = if packing == Packing::Plain {
            listed = list(&mut source, is_wanted, &mut io::sink())?;
            packed
        } else {
            arena.spill(|file| {
                let mut store = BufWriter::with_capacity(1 << 18, file);
                listed = list(&mut source, is_wanted, &mut store)?;
                store.flush().map_err(Arena::spill_failed)
            })?
        };

        // A plain tar file has each content after its headers. The temporary file has them end to end.
        let mut stored = 0;
        let mut entries = Vec::new();
        for (mut entry, is_wanted) in listed {
            if is_wanted {
                let start = if packing == Packing::Plain { entry.headers.end } else { stored };
                stored += entry.size;
                let range = usize::try_from(start).ok().zip(usize::try_from(start + entry.size).ok());
                entry.content = range.and_then(|(start, end)| store.get(start..end));
            }
            entries.push(entry);
        }
        Ok(Self { packed, entries, digest: source.hasher.map(|hasher| hex(&hasher.finalize())) })
    }

    pub(super) fn packing(&self) -> Packing {
        Packing::of(self.packed)
    }

    /// Returns the tar file with these revisions, compressed as before, and the SHA-256 of its plain stream.
    pub(super) fn revised(
        &self,
        revisions: &Revisions<'_>,
        zstd_level: i32,
        arena: &'a Arena,
    ) -> Result<(&'a [u8], String)> {
        let mut hasher = Sha256::new();
        let packed = arena.spill(|file| {
            let mut out = BufWriter::with_capacity(1 << 18, file);
            let splice =
                |plain: &mut dyn Write| self.splice(revisions, &mut HashingWriter { out: plain, hasher: &mut hasher });
            self.packing().write(zstd_level, &mut out, splice).and_then(|()| out.flush()).map_err(Arena::spill_failed)
        })?;
        let digest = hex(&hasher.finalize());
        // The result is checked here because nothing else reads it before a user's tools do, when the original may be
        // gone.
        let read_back = Tarball::read(packed, &|_, _| false, true, arena);
        if !read_back.is_ok_and(|new| new.digest.as_ref() == Some(&digest)) {
            return Err(Error::new(ErrorKind::Check, "the new tar file failed its check, and was not written"));
        }
        Ok((packed, digest))
    }

    /// Copies the plain stream to `out`, with the revised entries replaced or left out.
    fn splice(&self, revisions: &Revisions<'_>, out: &mut dyn Write) -> io::Result<()> {
        let mut source = io::BufReader::with_capacity(1 << 18, self.packing().reader(self.packed)?);
        let mut position = 0;
        for (&index, revision) in revisions {
            let TarEntry { headers: header_range, size, has_pax_size, .. } = &self.entries[index];
            io::copy(&mut source.by_ref().take(header_range.start - position), out)?;
            let mut headers = Vec::new();
            source.by_ref().take(header_range.end - header_range.start).read_to_end(&mut headers)?;
            io::copy(&mut source.by_ref().take(size.next_multiple_of(BLOCK_SIZE)), &mut io::sink())?;
            position = header_range.end + size.next_multiple_of(BLOCK_SIZE);
            if let Revision::Replaced(content) = revision {
                let new_size = content.len() as u64;
                set_size(&mut headers, has_pax_size.then_some(*size), new_size)?;
                out.write_all(&headers)?;
                out.write_all(content)?;
                io::copy(&mut io::repeat(0).take(new_size.next_multiple_of(BLOCK_SIZE) - new_size), out)?;
            }
        }
        io::copy(&mut source, out).map(drop)
    }
}

/// Lists the entries, each with whether its content was wanted and so has been written to the `store`.
fn list<'a>(
    source: &mut LimitedReader<'_>,
    is_wanted: &ContentFilter,
    store: &mut dyn Write,
) -> Result<Vec<(TarEntry<'a>, bool)>> {
    let limits = source.limits;
    let failed = |cause: io::Error| limits.explain(cause);
    let mut listed = Vec::new();
    let mut block = vec![0; 1 << 18];
    let mut start = 0;
    for entry in tar::Archive::new(&mut *source).entries().map_err(failed)? {
        let mut entry = entry.map_err(failed)?;
        let name = path_from_root(&entry.path_bytes())?;
        let size = entry.size();
        limits.allow_content(size)?;
        let records = entry.pax_extensions().map_err(failed)?.into_iter().flatten().flatten();
        let keys: Vec<&[u8]> = records.map(|record| record.key_bytes()).collect();
        let has_pax_size = keys.contains(&&b"size"[..]);
        let is_sparse = keys.iter().any(|key| key.starts_with(b"GNU.sparse."));
        let link = entry.link_name_bytes().unwrap_or_default().into_owned();
        let kind = match entry.header().entry_type() {
            EntryType::GNUSparse => TarEntryKind::SparseFile,
            EntryType::Regular if is_sparse => TarEntryKind::SparseFile,
            EntryType::Regular => TarEntryKind::File,
            EntryType::Directory => TarEntryKind::Folder,
            EntryType::Link => TarEntryKind::HardLink(path_from_root(&link)?),
            EntryType::Symlink => TarEntryKind::SymbolicLink(link.to_str_lossy().into_owned()),
            _ => TarEntryKind::Other,
        };
        let headers = start..limits.position.get();

        let mut head = Vec::new();
        entry.by_ref().take(HEAD_SIZE as u64).read_to_end(&mut head).map_err(failed)?;
        let is_wanted = kind == TarEntryKind::File && is_wanted(&name, &head);
        let mut content = head.as_slice().chain(entry);
        let mut length = 0;
        while let count @ 1.. = content.read(&mut block).map_err(failed)? {
            length += count as u64;
            if is_wanted {
                store.write_all(&block[..count]).map_err(Arena::spill_failed)?;
            }
        }
        if length != size {
            return Err(damaged(format_args!("it ends within `{name}`")));
        }
        start = limits.position.get().next_multiple_of(BLOCK_SIZE);
        limits.allow_headers();
        listed.push((TarEntry { name, kind, size, content: None, headers, has_pax_size }, is_wanted));
    }
    // The padding at the end counts in the digest, and a compressed stream is checked only at its end.
    limits.bound.set(limits.limit);
    io::copy(source, &mut io::sink()).map_err(failed)?;
    Ok(listed)
}

/// Returns an entry's name as a path from the root. A name with `..` is refused, since it might lead outside the folder
/// that a user unpacks into.
fn path_from_root(name: &[u8]) -> Result<String> {
    // Escapes keep apart the names that are not UTF-8.
    let name = name.to_str().map_or_else(|_| name.escape_bytes().to_string(), str::to_owned);
    let parts: Vec<&str> = name.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if parts.contains(&"..") {
        return Err(damaged(format_args!("the entry `{name}` lies outside it")));
    }
    Ok(parts.join("/"))
}

/// The folder that an entry lies in, and the last part of its name.
pub(super) fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

/// The name that a `path` leads to from a `folder`. As in a container, nothing lies above the root.
pub(super) fn joined(folder: &str, path: &str) -> String {
    let start = if path.starts_with('/') { "" } else { folder };
    let mut parts = Vec::new();
    for part in start.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// Changes the size in an entry's own header, which comes last, and in a PAX record if there is one.
fn set_size(headers: &mut [u8], pax_size: Option<u64>, new: u64) -> io::Result<()> {
    const PAX_KEY: &str = " size=";
    let (earlier, own_header) = headers.split_at_mut(headers.len() - size_of::<tar::Header>());
    if let Some(old) = pax_size.map(|size| size.to_string())
        && let Some(record) = earlier.rfind(format!("{PAX_KEY}{old}\n"))
    {
        // A record starts with its own length, so the number keeps its width.
        let new = format!("{new:0width$}", width = old.len());
        if new.len() > old.len() {
            return Err(io::Error::other("a file has grown past what its PAX record can hold"));
        }
        earlier[record + PAX_KEY.len()..][..new.len()].copy_from_slice(new.as_bytes());
    }
    let mut header = tar::Header::from_byte_slice(own_header).clone();
    header.set_size(new);
    header.set_cksum();
    own_header.copy_from_slice(header.as_bytes());
    Ok(())
}

fn damaged(cause: impl Display) -> Error {
    Error::damaged(format!("damaged tar file: {cause}"))
}

/// Counts the bytes of a plain stream, and holds the stream to the limits on its size and on its headers.
struct ReadLimits {
    /// The number of plain bytes that have been read.
    position: Cell<u64>,
    /// The stream may not be read past this, until the next entry's header allows more.
    bound: Cell<u64>,
    /// The sizes of the entries so far. With the holes of sparse files, they may come to more than the stream.
    content: Cell<u64>,
    /// The limit on the whole plain stream.
    limit: u64,
    /// Where the padding of the last entry that was read ends.
    end_of_padding: Cell<u64>,
}

impl ReadLimits {
    fn for_size(packed: u64) -> Self {
        let limit = INFLATION_LIMIT.for_packed_size(packed);
        Self {
            position: Cell::new(0),
            bound: Cell::new(MAX_HEADERS),
            content: Cell::new(0),
            limit,
            end_of_padding: Cell::new(0),
        }
    }

    /// Counts an entry's content against the limit, and lets the stream be read on.
    fn allow_content(&self, size: u64) -> Result<()> {
        self.content.set(self.content.get().saturating_add(size));
        self.bound.set(self.limit);
        if self.content.get() > self.limit { Err(self.too_large()) } else { Ok(()) }
    }

    /// Lets the stream be read as far as the next entry's headers may reach.
    fn allow_headers(&self) {
        self.end_of_padding.set(self.position.get().next_multiple_of(BLOCK_SIZE));
        self.bound.set(self.limit.min(self.position.get() + MAX_HEADERS));
    }

    /// Fills `buffer` with the padding that is missing at the end of the stream, and returns its length. umoci ends a
    /// layer right after its last file's content.
    fn pad(&self, buffer: &mut [u8]) -> usize {
        let missing = self.end_of_padding.get().saturating_sub(self.position.get());
        let count = buffer.len().min(usize::try_from(missing).unwrap_or_default());
        buffer[..count].fill(0);
        self.position.set(self.position.get() + count as u64);
        count
    }

    fn too_large(&self) -> Error {
        let limit = ByteSize(self.limit);
        Error::limit(format!("the tar file inflates to more than {limit}; the limit is {INFLATION_LIMIT}"))
    }

    /// Turns a failed read into the error of the limit that was passed, or else into one of damage.
    fn explain(&self, cause: io::Error) -> Error {
        if self.position.get() > self.limit {
            self.too_large()
        } else if self.position.get() > self.bound.get() {
            Error::limit(format!("an entry of the tar file has over {} of headers", ByteSize(MAX_HEADERS)))
        } else {
            damaged(cause)
        }
    }
}

/// A reader that counts its bytes against the [`ReadLimits`], and may hash what it reads.
struct LimitedReader<'m> {
    source: Box<dyn Read + 'm>,
    limits: &'m ReadLimits,
    hasher: Option<Sha256>,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        if count == 0 {
            return Ok(self.limits.pad(buffer));
        }
        self.limits.position.set(self.limits.position.get() + count as u64);
        if self.limits.position.get() > self.limits.bound.get() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        if let Some(hasher) = &mut self.hasher {
            hasher.update(&buffer[..count]);
        }
        Ok(count)
    }
}

/// A writer that hashes what it passes on.
struct HashingWriter<'h> {
    out: &'h mut dyn Write,
    hasher: &'h mut Sha256,
}

impl Write for HashingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.out.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
