//! The slice's metadata: what its instructions and globals have attached, and the module's named lists.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use super::{
    super::{
        Kind, Linkage,
        layout::{Form, Operand},
        metadata::{self, ARGUMENT_LIST, DISTINCT_TUPLE, Entry, GLOBAL_ATTACHMENT, TUPLE, VALUE},
        missing,
    },
    Draft, Field, Numbering, Presence, Slice, SliceMember, debug,
    function::Key,
};
use crate::base::{Error, Result};

/// Since LLVM 23, the hash by which ThinLTO knows a global. That of a local one depends on the source's path.
const GUID: &[u8] = b"guid";
/// Where an `asm` statement lies in clang's buffers, which no linker can make use of. A comment in any header moves it.
const SOURCE_OFFSET: &[u8] = b"srcloc";
/// All of a file's OpenMP regions and variables. Only clang reads it, and from the host's bitcode.
const OPENMP_ENTRIES: &[u8] = b"omp_offload.info";
/// Up to LLVM 20, it marks NVIDIA's kernels. The OpenMP optimiser crashes on an entry whose kernel has no body.
const NVIDIA_ANNOTATIONS: &[u8] = b"nvvm.annotations";

pub(super) enum Node {
    String(Vec<u8>),
    /// A string with the new name of the global that had this index.
    NameOf(usize),
    Value(Draft),
    Distinct(Draft),
    Uniqued(Draft),
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    Module(usize),
    Function(usize),
}

#[derive(Default)]
pub(super) struct Nodes {
    pub(super) list: Vec<Node>,
    pub(super) named: Vec<(Vec<u8>, Vec<Field>)>,
    pub(super) global_attachments: Vec<Draft>,
    /// The old numbers of the kinds of attachment.
    pub(super) kinds: Numbering<u64>,
    pub(super) places: HashMap<Key, Place>,
    /// The tuples that are known to mention no global that the slice lacks.
    complete: HashSet<Key>,
    /// The place of each [`Node::NameOf`].
    names: HashMap<usize, usize>,
    /// The nodes that have a place but no fields yet, with their old numbers. Chains of them can be very long.
    pending: VecDeque<(usize, u64)>,
}

impl Nodes {
    pub(super) fn add(&mut self, node: Node) -> usize {
        self.list.push(node);
        self.list.len() - 1
    }

    fn add_value(&mut self, (of_type, value): (u64, u64)) -> usize {
        self.add(Node::Value(Draft { code: VALUE, fields: vec![Field::Plain(of_type), Field::Plain(value)] }))
    }

    pub(super) fn name_of(&mut self, global: usize) -> usize {
        *self.names.entry(global).or_insert_with(|| {
            self.list.push(Node::NameOf(global));
            self.list.len() - 1
        })
    }
}

impl<'s> Slice<'s> {
    pub(super) fn entry(&self, old: u64) -> Result<Entry<'_>> {
        if old < self.tables.metadata.end() { self.tables.metadata.get(old) } else { self.scope.metadata.get(old) }
    }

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
            Place::Module(index) => Field::Node(form, index),
            Place::Function(index) if key.0 != 0 => Field::LocalNode(form, index),
            Place::Function(_) => return Err(missing("metadata")),
        })
    }

    /// Gives `None` for a value that is built from a global which the slice lacks.
    fn add_node(&mut self, old: u64) -> Result<Option<Place>> {
        let mut operands = Vec::new();
        let node = match self.entry(old)? {
            Entry::String(text) => Node::String((self.rename)(text).into_owned()),
            Entry::Record(code @ (VALUE | ARGUMENT_LIST), fields) => {
                metadata::decode(code, fields, &mut operands)?;
                if let Some(value) = operands.iter().find_map(Operand::value)
                    && !self.has_globals_of(value)?
                {
                    return Ok(None);
                }
                let draft = Draft { code, fields: self.nested(|slice| slice.fields(&operands))? };
                if code == ARGUMENT_LIST || matches!(draft.fields[..], [_, Field::Local(..)]) {
                    self.scope.body.metadata.push(draft);
                    return Ok(Some(Place::Function(self.scope.body.metadata.len() - 1)));
                }
                Node::Value(draft)
            }
            Entry::Record(code, _) => {
                self.nodes.pending.push_back((self.nodes.list.len(), old));
                Node::Uniqued(Draft { code, fields: Vec::new() })
            }
        };
        Ok(Some(Place::Module(self.nodes.add(node))))
    }

    /// What LLVM itself leaves in debug data when it removes a global: null in a node, and poison in an instruction.
    ///
    /// Null would change the meaning of any other metadata, so all that is first tried with [`Self::is_complete`].
    fn absent_value(&mut self, form: Form) -> Field {
        if form == Form::FromOne {
            return Field::Plain(0);
        }
        let poison = self.unknown_location();
        Field::Node(form, self.nodes.add_value(poison))
    }

    pub(super) fn copy_pending_nodes(&mut self) -> Result<()> {
        let mut operands = Vec::new();
        while let Some((index, old)) = self.nodes.pending.pop_front() {
            let Entry::Record(code, fields) = self.entry(old)? else { continue };
            let kind = if metadata::is_distinct(code, fields) { Node::Distinct } else { Node::Uniqued };
            metadata::decode(code, fields, &mut operands)?;
            let fields = self.reduced_fields(code, &mut operands)?;
            if fields.iter().any(|field| matches!(field, Field::LocalNode(..))) {
                return Err(missing("metadata"));
            }
            self.nodes.list[index] = kind(Draft { code, fields });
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
                Entry::Record(TUPLE | DISTINCT_TUPLE, members) => {
                    pending.extend(members.iter().filter_map(|member| member.checked_sub(1)));
                }
                Entry::Record(VALUE, &[_, value]) => values.push(value),
                _ => {}
            }
        }
        for value in values {
            if !self.has_globals_of(value)? {
                return Ok(false);
            }
        }
        self.nodes.complete.extend(seen);
        Ok(true)
    }

    /// Copies the attachments in a function's body. They are hints, so one that mentions a global which the slice lacks
    /// is left out: in `!callees`, for one, null would tell LLVM that the function is never called.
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
        let old = &self.graph.module.globals[member.index];
        let had_storage = !old.is_declaration && old.linkage != Linkage::AvailableExternally;
        let has_storage = member.presence == Presence::Defined && member.linkage != Linkage::AvailableExternally;
        let mut fields = Vec::new();
        for (name, kind, node) in self.wanted_attachments(pairs)? {
            let is_complete = self.is_complete(node)?;
            if has_storage && !is_complete {
                let name = name.escape_ascii();
                return Err(Error::unsupported(format!("it ties a variable to another global with !{name}")));
            }
            // A variable's debug data stays with its storage.
            if is_complete && (name != debug::ATTACHMENT || had_storage == has_storage) {
                fields.extend([Field::Plain(self.nodes.kinds.number(kind)), self.node(Form::Absolute, node)?]);
            }
        }
        if !fields.is_empty() {
            fields.insert(0, Field::Plain(self.globals.number(member.index, member.is_address)?));
            self.nodes.global_attachments.push(Draft { code: GLOBAL_ATTACHMENT, fields });
        }
        self.copy_pending_nodes()
    }

    /// The name, kind and node of each attachment. LLVM orders them by when it first met each kind, so they are sorted.
    fn wanted_attachments(&self, pairs: &[u64]) -> Result<Vec<(&'s [u8], u64, u64)>> {
        let mut wanted = Vec::new();
        for pair in pairs.chunks(2) {
            let (Some(name), &[kind, node]) = (self.tables.attachment_kinds.get(&pair[0]), pair) else {
                return Err(missing("a kind of attachment"));
            };
            if name != SOURCE_OFFSET && name != GUID {
                wanted.push((&name[..], kind, node));
            }
        }
        wanted.sort_by_key(|&(name, ..)| name);
        Ok(wanted)
    }

    /// An entry that starts with a global is about that global, and goes where it goes.
    pub(super) fn add_named_metadata(&mut self) -> Result<()> {
        let lists = self.tables.metadata.named.iter();
        for (name, nodes) in lists.filter(|(name, _)| name != OPENMP_ENTRIES && name != debug::UNITS) {
            let mut kept = Vec::new();
            for &node in nodes {
                let subject = self.subject_of(node).and_then(|index| self.globals.get(index));
                let is_bodiless = subject.is_none_or(|(member, _)| {
                    member.presence == Presence::Declared
                        && self.graph.module.globals[member.index].kind == Kind::Function
                });
                if self.is_complete(node)? && !(name == NVIDIA_ANNOTATIONS && is_bodiless) {
                    kept.push((subject.and_then(|(_, number)| number), node));
                }
            }
            kept.sort_by_key(|&(subject, _)| subject);
            let fields = kept.into_iter().map(|(_, node)| self.node(Form::Absolute, node)).collect::<Result<_>>()?;
            self.nodes.named.push((name.clone(), fields));
        }
        self.copy_pending_nodes()
    }

    /// The global with which one of the module's tuples starts.
    fn subject_of(&self, tuple: u64) -> Option<usize> {
        let first = self.tables.metadata.field(tuple, TUPLE, 0)?.checked_sub(1)?;
        let value = self.tables.metadata.field(first, VALUE, 1)?;
        self.graph.constants.global(self.graph.constants.without_cast(value))
    }
}
