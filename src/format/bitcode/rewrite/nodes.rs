//! Copies metadata into a slice: what its instructions and globals have attached, and the module's named lists.
//!
//! A *slice* is a new module with some of another's definitions. An *old* number is one of the original module.
//! Metadata may mention a global that the slice lacks. Debug data then gets null or poison in the global's place, and
//! other metadata is left out.
//!
//! The code that copies globals and function bodies calls [`Slice::node`] for each reference to metadata. A
//! [`DraftRecord`] is a bitcode record whose [`Field`]s get their final numbers only when the slice is written, and a
//! [`Form`] says how a field stores its number. A *member* is a global that the slice takes from the module.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use super::{
    super::{
        Kind, Linkage,
        layout::{Form, Operand},
        metadata::{
            self, METADATA_ARG_LIST, METADATA_DISTINCT_NODE, METADATA_GLOBAL_DECL_ATTACHMENT, METADATA_NODE,
            METADATA_VALUE, MetadataEntry, VALUE_FIELD,
        },
        missing,
    },
    DraftRecord, Field, Numbering, Presence, Slice, SliceMember, debug,
    function::ScopedNumber,
};
use crate::base::{Error, Result};

/// Since LLVM 23, this attachment holds the hash by which ThinLTO knows a global. Slices leave it out, because the hash
/// of a local global depends on the source's path.
const GUID: &[u8] = b"guid";
/// This attachment says where an `asm` statement lies in clang's buffers. Slices leave it out, because no linker can
/// make use of it and a comment in any header moves it.
const SRCLOC: &[u8] = b"srcloc";
/// This named list has all of a file's OpenMP regions and variables. Slices leave it out, because only clang reads it,
/// and from the host's bitcode.
const OMP_OFFLOAD_INFO: &[u8] = b"omp_offload.info";
/// Up to LLVM 20, this named list marks NVIDIA's kernels. The OpenMP optimiser crashes on an entry whose kernel has no
/// body.
const NVVM_ANNOTATIONS: &[u8] = b"nvvm.annotations";

/// One piece of the slice's metadata.
pub(super) enum SliceNode {
    String(Vec<u8>),
    /// A string that will hold the new name of the global with this old index.
    NameOf(usize),
    /// A global or constant that is wrapped as metadata.
    Value(DraftRecord),
    /// A node that differs from all others, whatever its content.
    Distinct(DraftRecord),
    /// A node that is the same as any other with its content.
    Uniqued(DraftRecord),
}

/// Where the copy of a piece of metadata lies.
#[derive(Clone, Copy)]
pub(super) enum NodePlace {
    /// The copy has this index in [`SliceMetadata::list`].
    Module(usize),
    /// The copy has this index in the metadata of the function that is being copied.
    Function(usize),
}

/// The metadata that has been copied into the slice so far.
#[derive(Default)]
pub(super) struct SliceMetadata {
    pub(super) list: Vec<SliceNode>,
    /// The named lists, each with its nodes.
    pub(super) named: Vec<(Vec<u8>, Vec<Field>)>,
    /// The records that attach nodes to variables and to declared functions.
    pub(super) global_attachments: Vec<DraftRecord>,
    /// The old numbers of the kinds of attachment in use.
    pub(super) kinds: Numbering<u64>,
    /// Where each piece of the module's metadata has been copied to.
    pub(super) places: HashMap<ScopedNumber, NodePlace>,
    /// The tuples that are known to mention no global that the slice lacks.
    complete: HashSet<ScopedNumber>,
    /// The index in `list` of each [`SliceNode::NameOf`], by the global's old index.
    names: HashMap<usize, usize>,
    /// The nodes that have an index in `list` but no fields yet, with their old numbers. A queue serves in place of
    /// recursion, because chains of nodes can be very long.
    pending: VecDeque<(usize, u64)>,
}

impl SliceMetadata {
    /// Appends a node, and returns its index.
    pub(super) fn add(&mut self, node: SliceNode) -> usize {
        self.list.push(node);
        self.list.len() - 1
    }

    fn add_value(&mut self, (type_id, value): (u64, u64)) -> usize {
        self.add(SliceNode::Value(DraftRecord {
            code: METADATA_VALUE,
            fields: vec![Field::Plain(type_id), Field::Plain(value)],
        }))
    }

    /// The index of the string that will hold a global's new name.
    pub(super) fn name_of(&mut self, global: usize) -> usize {
        *self.names.entry(global).or_insert_with(|| {
            self.list.push(SliceNode::NameOf(global));
            self.list.len() - 1
        })
    }
}

impl<'s> Slice<'s> {
    /// The metadata with this old number, from the module or from the function that is being copied.
    pub(super) fn entry(&self, old: u64) -> Result<MetadataEntry<'_>> {
        if old < self.tables.metadata.end() { self.tables.metadata.get(old) } else { self.scope.metadata.get(old) }
    }

    /// The field that refers to the copy of the metadata with this old number. A node that is copied here gets its own
    /// fields only in [`Self::copy_pending_nodes`].
    pub(super) fn node(&mut self, form: Form, old: u64) -> Result<Field> {
        let key = self.scope.key(old, self.tables.metadata.end());
        let place = match self.nodes.places.get(&key) {
            Some(&place) => place,
            None => {
                let Some(place) = self.add_node(old)? else { return Ok(self.absent_value(form)) };
                *self.nodes.places.entry(key).or_insert(place)
            }
        };
        Ok(match place {
            NodePlace::Module(index) => Field::Metadata(form, index),
            NodePlace::Function(index) if key.is_in_function() => Field::LocalMetadata(form, index),
            NodePlace::Function(_) => return Err(missing("metadata")),
        })
    }

    /// Adds a copy of the metadata with this old number, and returns its place. The result is `None` for a value that
    /// is built from a global which the slice lacks.
    fn add_node(&mut self, old: u64) -> Result<Option<NodePlace>> {
        let mut operands = Vec::new();
        let node = match self.entry(old)? {
            MetadataEntry::String(text) => SliceNode::String((self.rename)(text).into_owned()),
            MetadataEntry::Record(code @ (METADATA_VALUE | METADATA_ARG_LIST), fields) => {
                metadata::decode(code, fields, &mut operands)?;
                if let Some(value) = operands.iter().find_map(Operand::value)
                    && !self.has_all_globals_of(value)?
                {
                    return Ok(None);
                }
                let draft = DraftRecord { code, fields: self.nested(|slice| slice.fields(&operands))? };
                // Metadata that mentions a function's arguments or results must lie in that function's body.
                if code == METADATA_ARG_LIST || matches!(draft.fields[..], [_, Field::Local(..)]) {
                    self.scope.body.metadata.push(draft);
                    return Ok(Some(NodePlace::Function(self.scope.body.metadata.len() - 1)));
                }
                SliceNode::Value(draft)
            }
            MetadataEntry::Record(code, _) => {
                self.nodes.pending.push_back((self.nodes.list.len(), old));
                SliceNode::Uniqued(DraftRecord { code, fields: Vec::new() })
            }
        };
        Ok(Some(NodePlace::Module(self.nodes.add(node))))
    }

    /// The field for a value whose global the slice lacks. It is what LLVM itself leaves in debug data when it removes
    /// a global: null in a node, and poison in an instruction.
    ///
    /// Null would change the meaning of metadata other than debug data, so attachments and named lists are first
    /// checked with [`Self::is_complete`].
    fn absent_value(&mut self, form: Form) -> Field {
        if form == Form::FromOne {
            return Field::Plain(0);
        }
        let poison = self.unknown_location();
        Field::Metadata(form, self.nodes.add_value(poison))
    }

    /// Fills in the fields of the nodes that have none yet, and of all the nodes that those lead to.
    pub(super) fn copy_pending_nodes(&mut self) -> Result<()> {
        let mut operands = Vec::new();
        while let Some((index, old)) = self.nodes.pending.pop_front() {
            let MetadataEntry::Record(code, fields) = self.entry(old)? else { continue };
            let make_node = if metadata::is_distinct(code, fields) { SliceNode::Distinct } else { SliceNode::Uniqued };
            metadata::decode(code, fields, &mut operands)?;
            let fields = self.reduced_fields(code, &mut operands)?;
            if fields.iter().any(|field| matches!(field, Field::LocalMetadata(..))) {
                return Err(missing("metadata"));
            }
            self.nodes.list[index] = make_node(DraftRecord { code, fields });
        }
        Ok(())
    }

    /// Whether the slice has every global that a tuple mentions, directly or through other tuples.
    fn is_complete(&mut self, tuple: u64) -> Result<bool> {
        let mut seen = HashSet::default();
        let mut pending = vec![tuple];
        let mut values = Vec::new();
        while let Some(old) = pending.pop() {
            let key = self.scope.key(old, self.tables.metadata.end());
            if self.nodes.complete.contains(&key) || !seen.insert(key) {
                continue;
            }
            match self.entry(old)? {
                MetadataEntry::Record(METADATA_NODE | METADATA_DISTINCT_NODE, members) => {
                    pending.extend(members.iter().filter_map(|member| member.checked_sub(1)));
                }
                MetadataEntry::Record(METADATA_VALUE, &[_, value]) => values.push(value),
                _ => {}
            }
        }
        for value in values {
            if !self.has_all_globals_of(value)? {
                return Ok(false);
            }
        }
        self.nodes.complete.extend(seen);
        Ok(true)
    }

    /// Copies attachments from a function's body, which are given and returned as pairs of a kind and a node.
    ///
    /// Attachments are hints, so one that mentions a global which the slice lacks is left out. Null cannot take the
    /// global's place: in `!callees`, it would tell LLVM that the function is never called.
    pub(super) fn instruction_attachments(&mut self, pairs: &[u64]) -> Result<Vec<Field>> {
        let mut kept = Vec::new();
        for (_, kind, node) in self.wanted_attachments(pairs)? {
            if self.is_complete(node)? {
                kept.extend([Field::Plain(self.nodes.kinds.number(kind)), self.node(Form::Absolute, node)?]);
            }
        }
        Ok(kept)
    }

    /// Copies the attachments of a variable or of a function with no body.
    pub(super) fn add_global_attachments(&mut self, member: &SliceMember) -> Result<()> {
        let pairs = self.tables.metadata.attachments.get(&(member.index as u64)).map_or(&[][..], |pairs| pairs);
        let global = &self.graph.module.globals[member.index];
        let had_storage = !global.is_declaration && global.linkage != Linkage::AvailableExternally;
        let has_storage = member.presence == Presence::Defined && member.linkage != Linkage::AvailableExternally;
        let mut fields = Vec::new();
        for (name, kind, node) in self.wanted_attachments(pairs)? {
            let is_complete = self.is_complete(node)?;
            if has_storage && !is_complete {
                let name = name.escape_ascii();
                return Err(Error::unsupported(format!("it ties a variable to another global with !{name}")));
            }
            // A variable's debug data stays with its storage.
            if is_complete && (name != debug::DBG_ATTACHMENT || had_storage == has_storage) {
                fields.extend([Field::Plain(self.nodes.kinds.number(kind)), self.node(Form::Absolute, node)?]);
            }
        }
        if !fields.is_empty() {
            fields.insert(0, Field::Plain(self.globals.number(member.index, member.is_address)?));
            self.nodes.global_attachments.push(DraftRecord { code: METADATA_GLOBAL_DECL_ATTACHMENT, fields });
        }
        self.copy_pending_nodes()
    }

    /// The name, kind and node of each attachment that a slice keeps. They are sorted by name, because LLVM's own order
    /// depends on when it first met each kind in the module.
    fn wanted_attachments(&self, pairs: &[u64]) -> Result<Vec<(&'s [u8], u64, u64)>> {
        let mut wanted = Vec::new();
        for pair in pairs.chunks(2) {
            let (Some(name), &[kind, node]) = (self.tables.attachment_kinds.get(&pair[0]), pair) else {
                return Err(missing("a kind of attachment"));
            };
            if name != SRCLOC && name != GUID {
                wanted.push((&name[..], kind, node));
            }
        }
        wanted.sort_by_key(|&(name, ..)| name);
        Ok(wanted)
    }

    /// Copies the module's named lists, without the entries that mention a global which the slice lacks.
    ///
    /// An entry that starts with a global is about that global, its *subject*. Entries are sorted by their subjects'
    /// new numbers, so that their order does not depend on the rest of the module.
    pub(super) fn add_named_metadata(&mut self) -> Result<()> {
        let lists = self.tables.metadata.named.iter();
        for (name, nodes) in lists.filter(|(name, _)| name != OMP_OFFLOAD_INFO && name != debug::COMPILE_UNIT_LIST) {
            let mut kept = Vec::new();
            for &node in nodes {
                let subject = self.subject_of(node).and_then(|index| self.globals.get(index));
                let is_bodiless = subject.is_none_or(|(member, _)| {
                    member.presence == Presence::Declared
                        && self.graph.module.globals[member.index].kind == Kind::Function
                });
                if self.is_complete(node)? && !(name == NVVM_ANNOTATIONS && is_bodiless) {
                    kept.push((subject.and_then(|(_, number)| number), node));
                }
            }
            kept.sort_by_key(|&(subject, _)| subject);
            let fields = kept.into_iter().map(|(_, node)| self.node(Form::Absolute, node)).collect::<Result<_>>()?;
            self.nodes.named.push((name.clone(), fields));
        }
        self.copy_pending_nodes()
    }

    /// The old index of the global with which one of the module's tuples starts.
    fn subject_of(&self, tuple: u64) -> Option<usize> {
        let first = self.tables.metadata.field(tuple, METADATA_NODE, 0)?.checked_sub(1)?;
        let value = self.tables.metadata.field(first, METADATA_VALUE, VALUE_FIELD)?;
        self.graph.constants.global(self.graph.constants.without_cast(value))
    }
}
