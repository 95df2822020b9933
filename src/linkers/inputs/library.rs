//! Objects, and libraries of them: archives, and the objects between `--start-lib` and `--end-lib`.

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
const DEVICE_MARKS: [&str; 3] = ["offloading.entry.", "__hip_cuid_", "__fatbinwrap_"];

/// How the names start of the archives in every static link. They have thousands of members, and complete indexes.
const LANGUAGE_RUNTIMES: [&str; 6] = ["libc.a", "libm-2.", "libmvec.a", "libgcc.a", "libgcc_eh.a", "libstdc++.a"];

/// Reading fewer takes less time than starting threads, which a link without device code otherwise never does.
const FEW_MEMBERS: usize = 32;

#[derive(Clone)]
pub(super) struct Object<'a> {
    /// The file, which for a member is the archive.
    file: Origin,
    content: ObjectLocation<'a>,
}

#[derive(Clone, Copy)]
enum ObjectLocation<'a> {
    File(&'a [u8]),
    Member(Member<'a>),
}

impl<'a> Object<'a> {
    pub(super) fn file(origin: Origin, bytes: &'a [u8]) -> Self {
        Self { file: origin, content: ObjectLocation::File(bytes) }
    }

    pub(super) fn origin(&self) -> Origin {
        match self.content {
            ObjectLocation::File(_) => self.file.clone(),
            ObjectLocation::Member(member) => self.file.with_member(member.name),
        }
    }

    pub(super) fn bytes(&self, arena: &'a Arena) -> Result<&'a [u8]> {
        match &self.content {
            ObjectLocation::File(bytes) => Ok(bytes),
            ObjectLocation::Member(member) => member.bytes(&self.file, arena),
        }
    }

    /// The name of a member in its archive, or the path of an object by itself.
    pub(super) fn name(&self) -> &[u8] {
        match self.content {
            ObjectLocation::File(_) => self.file.path().as_os_str().as_encoded_bytes(),
            ObjectLocation::Member(member) => member.name,
        }
    }

    /// The file that holds this object alone. A member has one only in a thin archive.
    pub(super) fn path(&self) -> Option<PathBuf> {
        match self.content {
            ObjectLocation::File(_) => Some(self.file.path().to_owned()),
            ObjectLocation::Member(member) => member.outside_path(self.file.path()),
        }
    }

    /// Whether it has device code, be that finished or still to be linked.
    pub(super) fn concerns_devices(&self, arena: &'a Arena) -> bool {
        let has_sections =
            |bytes| !read::is_ordinary(bytes) && read::device_sections(bytes, arena).is_ok_and(|all| !all.is_empty());
        self.bytes(arena).is_ok_and(has_sections) || self.has_device_code(arena)
    }

    /// Whether it has device code that is still to be linked. True also for an object that has lost its device code but not its entries, and for a damaged one.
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
        if let ObjectLocation::Member(member) = self.content { Some(member.id) } else { None }
    }
}

#[derive(Clone)]
pub(super) struct InputLibrary<'a> {
    pub(super) origin: Origin,
    pub(super) members: Range<ObjectId>,
    pub(super) archive: Option<&'a [u8]>,
}

pub(super) struct LibraryIndex<'a> {
    pub(super) symbols: Vec<(&'a [u8], ObjectId)>,
    /// The members that have no symbol there. `ar` leaves out the formats that it does not know, such as bitcode.
    pub(super) left_out: Vec<ObjectId>,
}

impl<'a> InputLibrary<'a> {
    /// A library that starts with the object `first`, and goes by its name.
    pub(super) fn loose(objects: &[Object<'a>], first: ObjectId) -> Self {
        Self { origin: objects[first].origin(), members: first..first + 1, archive: None }
    }

    /// Its members are listed only if the link has device code, since that touches every part of the file.
    pub(super) fn archive(origin: Origin, bytes: &'a [u8]) -> Self {
        Self { origin, members: 0..0, archive: Some(bytes) }
    }

    /// An archive's members, up to the first damaged one.
    fn each_member(&self) -> Vec<Result<Member<'a>>> {
        self.parsed().ok().flatten().map_or_else(Vec::new, |archive| archive.each_member().collect())
    }

    fn object(&self, member: Member<'a>) -> Object<'a> {
        Object { file: self.origin.clone(), content: ObjectLocation::Member(member) }
    }

    fn parsed(&self) -> Result<Option<Archive<'a>>> {
        self.archive.map(Archive::parse).transpose().map_err(|error| error.within(&self.origin))
    }

    pub(super) fn is_thin(&self) -> bool {
        matches!(self.parsed(), Ok(Some(archive)) if archive.is_thin())
    }

    /// Where a thin archive's members lie.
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
    /// The index tells of all members but those that it leaves out. `reads_all_members` says whether the linker would
    /// look at these: it is asked only if there is an index.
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
        let head = self.archive.and_then(|bytes| bytes.get(..first.id.0)).unwrap_or_default();
        let is_marked = DEVICE_MARKS.iter().any(|mark| memmem::find(head, mark.as_bytes()).is_some());
        let has_index = matches!(head.get(8..), Some([b'/', b' ' | b'S', ..]))
            || head.get(..100).unwrap_or(head).contains_str("__.SYMDEF");
        if is_marked || !has_index {
            return self.any_member_has_device_code(arena);
        }
        if self.is_language_runtime() {
            return false;
        }
        // `ar` indexes every native object.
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

    pub(super) fn has_member_with_options(&self, objects: &[Object<'a>], arena: &'a Arena) -> bool {
        let has_options =
            |object: &Object<'a>| object.bytes(arena).is_ok_and(|bytes| read::linker_options(bytes).is_some());
        if self.is_language_runtime() {
            return false;
        }
        let members = self.each_member();
        let in_member = |member: Result<Member<'a>>| member.is_ok_and(|member| has_options(&self.object(member)));
        objects[self.members.clone()].iter().any(has_options)
            || if members.len() < FEW_MEMBERS {
                members.into_iter().any(in_member)
            } else {
                members.into_par_iter().any(in_member)
            }
    }

    pub(super) fn any_member_has_device_code(&self, arena: &'a Arena) -> bool {
        self.each_member()
            .into_iter()
            .any(|member| member.map_or(true, |member| self.object(member).has_device_code(arena)))
    }
}
