//! The objects and static libraries of a host link, and quick tests of whether they hold device code.
//!
//! A static library is an archive, or the objects between `--start-lib` and `--end-lib`. An archive usually starts with
//! an index of the symbols that its members define. A thin archive holds only the paths of its members.
//!
//! The *host link* is the ordinary link of the CPU code. Compilers embed device (GPU) code in its objects, with an
//! *offload entry* that names each kernel and device variable. The tests let a link with no device code skip the rest
//! of fatlink's work. Device code is *finished* if it is already linked, and `read::is_ordinary` is the quick test that
//! an object has no sign of any.

use std::{cell::LazyCell, ops::Range, path::PathBuf};

use bstr::ByteSlice;
use foldhash::HashSet;
use memchr::memmem;
use rayon::prelude::*;

use crate::{
    base::{Arena, Origin, Result},
    format::{
        container,
        host::{
            archive::{Archive, Member, MemberId},
            read::{self, FileKind, SectionRole},
        },
    },
    linkers::model::ObjectId,
};

/// Parts of the global names that compilers define in an object with device code: an offload entry, HIP's
/// compilation-unit ID, and nvcc's relocatable fatbin.
const DEVICE_SYMBOL_PATTERNS: [&str; 3] = ["offloading.entry.", "__hip_cuid_", "__fatbinwrap_"];

/// The prefixes of the file names of the C and C++ runtime archives, which are in every static link. These archives
/// have thousands of members and complete indexes, so their members are not searched.
const LANGUAGE_RUNTIMES: [&str; 6] = ["libc.a", "libm-2.", "libmvec.a", "libgcc.a", "libgcc_eh.a", "libstdc++.a"];

/// An archive with fewer members than this is read on one thread. Starting threads would take longer, and a link
/// without device code starts none for any other reason.
const FEW_MEMBERS: usize = 32;

/// An object that the linker may load: a file by itself, or a member of a library.
#[derive(Clone)]
pub(super) struct Object<'a> {
    /// The object's file. For a member of an archive, this is the archive.
    file: Origin,
    location: ObjectLocation<'a>,
}

#[derive(Clone, Copy)]
enum ObjectLocation<'a> {
    File(&'a [u8]),
    Member(Member<'a>),
}

impl<'a> Object<'a> {
    pub(super) fn file(origin: Origin, bytes: &'a [u8]) -> Self {
        Self { file: origin, location: ObjectLocation::File(bytes) }
    }

    pub(super) fn origin(&self) -> Origin {
        match self.location {
            ObjectLocation::File(_) => self.file.clone(),
            ObjectLocation::Member(member) => self.file.with_member(member.name),
        }
    }

    pub(super) fn bytes(&self, arena: &'a Arena) -> Result<&'a [u8]> {
        match &self.location {
            ObjectLocation::File(bytes) => Ok(bytes),
            ObjectLocation::Member(member) => member.bytes(&self.file, arena),
        }
    }

    /// The name of a member in its archive, or the path of an object by itself.
    pub(super) fn name(&self) -> &[u8] {
        match self.location {
            ObjectLocation::File(_) => self.file.path().as_os_str().as_encoded_bytes(),
            ObjectLocation::Member(member) => member.name,
        }
    }

    /// The file that holds this object alone. A member has one only in a thin archive.
    pub(super) fn path(&self) -> Option<PathBuf> {
        match self.location {
            ObjectLocation::File(_) => Some(self.file.path().to_owned()),
            ObjectLocation::Member(member) => member.outside_path(self.file.path()),
        }
    }

    /// Whether the object has device code, either finished or still to be linked.
    pub(super) fn concerns_devices(&self, arena: &'a Arena) -> bool {
        let has_sections =
            |bytes| !read::is_ordinary(bytes) && read::device_sections(bytes, arena).is_ok_and(|all| !all.is_empty());
        self.bytes(arena).is_ok_and(has_sections) || self.has_device_code(arena)
    }

    /// Whether the object has device code that is still to be linked. An object that has offload entries but has lost
    /// its device code counts, and so does a damaged object.
    pub(super) fn has_device_code(&self, arena: &'a Arena) -> bool {
        let Some(bytes) = self.bytes(arena).ok().filter(|bytes| !read::is_ordinary(bytes)) else { return false };
        if !matches!(read::identify(bytes), FileKind::Object | FileKind::Bitcode) {
            return container::recognise(bytes).is_some();
        }
        let sections = read::device_sections(bytes, arena);
        sections.map_or(true, |sections| sections.iter().any(|section| section.role != SectionRole::Finished))
            || read::entries(bytes, arena).map_or(true, |entries| !entries.is_empty())
    }

    pub(super) fn member_id(&self) -> Option<MemberId> {
        if let ObjectLocation::Member(member) = self.location { Some(member.id) } else { None }
    }
}

/// A static library on the command line.
#[derive(Clone)]
pub(super) struct InputLibrary<'a> {
    pub(super) origin: Origin,
    /// The members' positions in `Inputs::objects`. For an archive, the range is empty until `list_members` has run.
    pub(super) members: Range<ObjectId>,
    /// The archive's bytes. The objects between `--start-lib` and `--end-lib` have no archive.
    pub(super) archive: Option<&'a [u8]>,
}

/// The symbol index of an archive, with each member given as an `ObjectId`.
pub(super) struct LibraryIndex<'a> {
    pub(super) symbols: Vec<(&'a [u8], ObjectId)>,
    /// The members that have no symbol in the index. `ar` leaves out the formats that it does not know, such as
    /// bitcode.
    pub(super) left_out: Vec<ObjectId>,
}

impl<'a> InputLibrary<'a> {
    /// Starts a `--start-lib` library with the object `first`, whose name also serves as the library's.
    pub(super) fn loose(objects: &[Object<'a>], first: ObjectId) -> Self {
        Self { origin: objects[first].origin(), members: first..first + 1, archive: None }
    }

    /// Makes a library of an archive without listing its members. Listing touches every part of the file, so it is done
    /// only if the link has device code.
    pub(super) fn archive(origin: Origin, bytes: &'a [u8]) -> Self {
        Self { origin, members: 0..0, archive: Some(bytes) }
    }

    /// Returns the archive's members, up to the first damaged one.
    fn each_member(&self) -> Vec<Result<Member<'a>>> {
        self.parsed().ok().flatten().map_or_else(Vec::new, |archive| archive.each_member().collect())
    }

    fn object(&self, member: Member<'a>) -> Object<'a> {
        Object { file: self.origin.clone(), location: ObjectLocation::Member(member) }
    }

    fn parsed(&self) -> Result<Option<Archive<'a>>> {
        self.archive.map(Archive::parse).transpose().map_err(|error| error.within(&self.origin))
    }

    pub(super) fn is_thin(&self) -> bool {
        matches!(self.parsed(), Ok(Some(archive)) if archive.is_thin())
    }

    /// Returns the paths of a thin archive's members. Any other library has none.
    pub(super) fn outside_paths(&self) -> Vec<PathBuf> {
        let members = if self.is_thin() { self.each_member() } else { Vec::new() };
        members.iter().flatten().filter_map(|member| member.outside_path(self.origin.path())).collect()
    }

    /// Appends an archive's members to `objects`, unless that was done before.
    pub(super) fn list_members(&mut self, objects: &mut Vec<Object<'a>>) -> Result<()> {
        if self.members.is_empty() {
            let first = objects.len();
            for member in self.each_member() {
                objects.push(self.object(member.map_err(|error| error.within(&self.origin))?));
            }
            self.members = first..objects.len();
        }
        Ok(())
    }

    /// Reads the archive's symbol index. The members must have been listed in `objects`.
    pub(super) fn index(&self, objects: &[Object<'a>]) -> Result<LibraryIndex<'a>> {
        let stored =
            self.parsed()?.map_or(Ok(None), |archive| archive.index()).map_err(|error| error.within(&self.origin))?;
        let members = &objects[self.members.clone()];
        let mut is_listed = vec![false; members.len()];
        let mut symbols = Vec::with_capacity(stored.as_ref().map_or(0, Vec::len));
        for run in stored.unwrap_or_default().chunk_by(|a, b| a.1 == b.1) {
            if let Ok(position) = members.binary_search_by_key(&Some(run[0].1), Object::member_id) {
                is_listed[position] = true;
                symbols.extend(run.iter().map(|(name, _)| (*name, self.members.start + position)));
            }
        }
        let left_out = self.members.clone().filter(|member| !is_listed[member - self.members.start]).collect();
        Ok(LibraryIndex { symbols, left_out })
    }

    /// Whether a member that the linker could load has device code. Damage is left for the linker to judge.
    ///
    /// The index usually gives the answer, so that no member need be read. But some linkers also load members that the
    /// index leaves out. `reads_all_members` says whether this linker does, and is called only if there is an index.
    pub(super) fn may_hold_device_code(
        &self,
        objects: &[Object<'a>],
        arena: &'a Arena,
        reads_all_members: impl Fn() -> bool,
    ) -> bool {
        let Ok(Some(archive)) = self.parsed() else {
            return objects[self.members.clone()].iter().any(|object| object.has_device_code(arena));
        };
        let Some(Ok(first)) = archive.each_member().next() else { return false };
        // The index lies before the first member.
        let index_bytes = self.archive.and_then(|bytes| bytes.get(..first.id.0)).unwrap_or_default();
        let has_device_symbol =
            DEVICE_SYMBOL_PATTERNS.iter().any(|mark| memmem::find(index_bytes, mark.as_bytes()).is_some());
        // After the 8-byte magic number, an index is a member named `/` or `/SYM64/` (GNU), or `__.SYMDEF` (BSD).
        let has_index = matches!(index_bytes.get(8..), Some([b'/', b' ' | b'S', ..]))
            || index_bytes.get(..100).unwrap_or(index_bytes).contains_str("__.SYMDEF");
        if has_device_symbol || !has_index {
            return self.any_member_has_device_code(arena);
        }
        if self.is_language_runtime() {
            return false;
        }
        // `ar` indexes every native object, so only members of other kinds can have been left out.
        let is_suspect = |member: &Member<'a>| member.data.is_none_or(|data| read::identify(data) != FileKind::Object);
        let indexed = LazyCell::new(|| {
            archive.index().ok().flatten().into_iter().flatten().map(|(_, id)| id).collect::<HashSet<_>>()
        });
        let mut left_out =
            archive.each_member().flatten().filter(|member| is_suspect(member) && !indexed.contains(&member.id));
        reads_all_members() && left_out.any(|member| self.object(member).has_device_code(arena))
    }

    pub(super) fn is_language_runtime(&self) -> bool {
        let name = self.origin.path().file_name().unwrap_or_default().as_encoded_bytes();
        LANGUAGE_RUNTIMES.iter().any(|start| name.starts_with(start.as_bytes()))
    }

    /// Whether a member carries linker options, which may name further libraries.
    pub(super) fn has_member_with_options(&self, objects: &[Object<'a>], arena: &'a Arena) -> bool {
        let has_options =
            |object: &Object<'a>| object.bytes(arena).is_ok_and(|bytes| read::linker_options(bytes).is_some());
        if self.is_language_runtime() {
            return false;
        }
        let members = self.each_member();
        let in_member = |member: Result<Member<'a>>| member.is_ok_and(|member| has_options(&self.object(member)));
        if objects[self.members.clone()].iter().any(has_options) {
            true
        } else if members.len() < FEW_MEMBERS {
            members.into_iter().any(in_member)
        } else {
            members.into_par_iter().any(in_member)
        }
    }

    /// Reads every member of an archive to see whether one has device code. A damaged member counts as having some.
    pub(super) fn any_member_has_device_code(&self, arena: &'a Arena) -> bool {
        self.each_member()
            .into_iter()
            .any(|member| member.map_or(true, |member| self.object(member).has_device_code(arena)))
    }
}
