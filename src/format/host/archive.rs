//! Reads static libraries (`ar` archives): their members and their symbol index.
//!
//! An archive is a magic line and then members, each behind a 60-byte header and padded to an even size. The first
//! members may be a symbol index and a table of long names, in the GNU, BSD or COFF manner. A thin archive has the
//! headers only: each name is the path of a file, relative to the archive's folder. [`super::nested`] reads those that name
//! the members of another archive.
//!
//! An `Origin` names a file for messages, as in `libfoo.a(bar.o)`. An `Arena` keeps buffers alive, so that results can
//! borrow from them. A `ReadAllowance` caps the bytes that a file's tables may refer to, since they can name the same
//! bytes many times.

use std::path::{Path, PathBuf};

use object::read::archive::{ArchiveFile, ArchiveMember, ArchiveOffset};

use super::{
    nested,
    read::{self, FileKind},
};
use crate::base::{Arena, Error, Origin, ReadAllowance, Result, sys::files};

/// The identity of a member, which is the offset of its header in the archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct MemberId(pub(crate) usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Member<'a> {
    pub(crate) id: MemberId,
    pub(crate) name: &'a [u8],
    /// The content, or `None` in a thin archive.
    pub(crate) data: Option<&'a [u8]>,
}

impl<'a> Member<'a> {
    /// The file that a member of the thin archive at `archive` stands for.
    pub(crate) fn outside_path(&self, archive: &Path) -> Option<PathBuf> {
        self.data.is_none().then(|| archive.parent().unwrap_or(Path::new("")).join(files::os_string(self.name)))
    }

    /// Returns the content, which for a member of a thin archive is read from its own file.
    pub(crate) fn bytes(&self, archive: &Origin, arena: &'a Arena) -> Result<&'a [u8]> {
        let Some(path) = self.outside_path(archive.path()) else { return Ok(self.data.unwrap_or_default()) };
        // A device or a pipe might never end.
        let is_special = path.metadata().is_ok_and(|metadata| !metadata.is_file());
        let bytes = if is_special {
            Err(Error::damaged(format!("{} is not a regular file", path.display())))
        } else {
            arena.map(&path)
        };
        bytes.map_err(|error| error.within(archive).note("a thin archive holds only the paths of its members"))
    }
}

/// What a member's header says of the file that it was made from.
#[derive(Clone, Copy)]
pub(crate) struct MemberAttributes {
    pub(crate) mtime: u64,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) mode: u32,
}

impl MemberAttributes {
    /// The attributes that `ar` writes in its deterministic mode.
    pub(crate) const DETERMINISTIC: Self = Self { mtime: 0, uid: 0, gid: 0, mode: 0o644 };

    /// Reads a member's header. A field that is blank or no number gets its deterministic value.
    fn of(member: &ArchiveMember<'_>) -> Self {
        let narrow = |field: Option<u64>| u32::try_from(field?).ok();
        Self {
            mtime: member.date().unwrap_or(Self::DETERMINISTIC.mtime),
            uid: narrow(member.uid()).unwrap_or(Self::DETERMINISTIC.uid),
            gid: narrow(member.gid()).unwrap_or(Self::DETERMINISTIC.gid),
            mode: narrow(member.mode()).unwrap_or(Self::DETERMINISTIC.mode),
        }
    }
}

/// A file or a member, and its content.
pub(crate) type File<'a> = (Origin, &'a [u8]);

/// The members of an archive, or else the file itself.
pub(crate) fn files_in<'a>(origin: &Origin, bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<File<'a>>> {
    if read::identify(bytes) != FileKind::Archive {
        return Ok(vec![(origin.clone(), bytes)]);
    }
    Archive::open(origin, bytes, arena)?.files(origin, arena).collect()
}

/// Each defined symbol with its member, in the stored order.
pub(crate) type ArchiveIndex<'a> = Vec<(&'a [u8], MemberId)>;

#[derive(Clone, Copy)]
pub(crate) struct Archive<'a> {
    bytes: &'a [u8],
    file: ArchiveFile<'a>,
}

impl<'a> Archive<'a> {
    /// The archive in the file `origin`. A thin archive that holds another is read as an ordinary one.
    pub(crate) fn open(origin: &Origin, bytes: &'a [u8], arena: &'a Arena) -> Result<Self> {
        let bytes = nested::flatten(origin, bytes, arena)?.map_or(bytes, |flat| flat.bytes);
        Self::parse(bytes).map_err(|error| error.within(origin))
    }

    /// Reads an archive. Unlike [`Self::open`], this reads no other file, and so fails for a thin archive that holds
    /// another.
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        if nested::without_places(bytes).is_some() {
            return Err(Error::unsupported("this thin archive holds another archive, which is not supported here")
                .help("make one ordinary archive of their members"));
        }
        Ok(Self { bytes, file: ArchiveFile::parse(bytes).map_err(|cause| damaged(cause).at(0))? })
    }

    /// What lies before the first member, which includes the index. `None` if no member can be read.
    pub(crate) fn head(&self) -> Option<&'a [u8]> {
        self.bytes.get(..self.each_member().next()?.ok()?.id.0)
    }

    pub(crate) fn is_thin(&self) -> bool {
        self.file.is_thin()
    }

    /// Reads the symbol index, or returns `None` if the archive has none.
    pub(crate) fn index(&self) -> Result<Option<ArchiveIndex<'a>>> {
        let Some(symbols) = self.file.symbols().map_err(damaged)? else { return Ok(None) };
        let id = |offset: ArchiveOffset| MemberId(usize::try_from(offset.0).unwrap_or(usize::MAX));
        let mut allowance = ReadAllowance::new(self.bytes.len(), "archive");
        let mut index = Vec::new();
        for symbol in symbols {
            let symbol = symbol.map_err(damaged)?;
            index.push((allowance.count(symbol.name())?, id(symbol.offset())));
        }
        Ok(Some(index))
    }

    pub(crate) fn members(&self) -> Result<Vec<Member<'a>>> {
        self.each_member().collect()
    }

    /// The attributes of each member, in order.
    pub(crate) fn attributes(&self) -> Result<Vec<MemberAttributes>> {
        self.file.members().map(|member| Ok(MemberAttributes::of(&member.map_err(damaged)?))).collect()
    }

    /// The member whose header lies at this offset.
    pub(super) fn member_at(&self, offset: u64) -> Result<Member<'a>> {
        self.read_member(&self.file.member(ArchiveOffset(offset)).map_err(damaged)?)
    }

    /// Each member's name and content, read only when it is reached. `origin` is the archive's.
    pub(crate) fn files(&self, origin: &Origin, arena: &'a Arena) -> impl Iterator<Item = Result<File<'a>>> {
        self.each_member().map(move |member| {
            let member = member.map_err(|error| error.within(origin))?;
            Ok((origin.with_member(member.name), member.bytes(origin, arena)?))
        })
    }

    /// The members up to the first damaged one.
    pub(crate) fn each_member(&self) -> impl Iterator<Item = Result<Member<'a>>> {
        // This offset only serves to say where a damaged header lies.
        let mut next_header = 0;
        let mut allowance = ReadAllowance::new(self.bytes.len(), "archive");
        self.file.members().map(move |member| {
            let member = member.map_err(|cause| damaged(cause).at(next_header))?;
            let member = self.read_member(&member)?;
            allowance.spend(member.name.len())?;
            next_header = member
                .data
                .map_or(member.id.0, |data| (self.offset_of(data.as_ptr()) + data.len()).next_multiple_of(2));
            Ok(member)
        })
    }

    /// Turns the `object` crate's description of a member into a [`Member`].
    fn read_member(&self, member: &ArchiveMember<'a>) -> Result<Member<'a>> {
        let header = member.header().ok_or_else(|| Error::unsupported("AIX archives cannot be read"))?;
        let id = MemberId(self.offset_of(header.name.as_ptr()));
        let data = (!member.is_thin()).then(|| member.data(self.bytes)).transpose().map_err(|_| {
            let name = String::from_utf8_lossy(member.name());
            Error::damaged(format!("damaged archive: member {name} is cut short")).at(id.0)
        })?;
        Ok(Member { id, name: member.name(), data })
    }

    /// Returns the offset of a pointer into the archive's bytes.
    fn offset_of(&self, inside: *const u8) -> usize {
        inside.addr().saturating_sub(self.bytes.as_ptr().addr())
    }
}

fn damaged(cause: object::read::Error) -> Error {
    Error::damaged(format!("damaged archive: {cause}"))
}
