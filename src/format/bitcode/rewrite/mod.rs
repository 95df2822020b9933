//! Writes a *slice*: a bitcode module with some of another module's definitions, and only what those need.
//!
//! Every table is filled anew, in the order in which the definitions first use its entries, so that a slice's bytes do
//! not depend on what else the module holds. For the same reason all constants and metadata nodes lie at the top level
//! of the slice: LLVM puts one in a function's body only as long as nothing else uses it. Throughout this folder, an
//! *old* number is one of the module, and a *new* number is one of the slice.
//!
//! [`selection`] says what a slice is to hold. [`globals`] numbers the globals, and [`names`] names them. [`function`]
//! copies a body. [`values`] and [`nodes`] copy what a record refers to, and [`debug`] reduces debug data.
//! [`scaffolds`] adds functions that the module does not have. Then [`output`] writes it all.
//!
//! An incremental link calls [`Graph::rewrite`] to give each of its jobs only the bitcode that the job needs, so that
//! an edit elsewhere leaves the job's cache key alone. A [`Graph`] is the parsed module. A *record* is a code and a
//! list of numbers, its *fields*.

mod debug;
mod function;
mod globals;
mod names;
mod nodes;
mod output;
mod scaffolds;
mod selection;
#[cfg(test)]
mod tests;
mod values;

use std::borrow::Cow;

use indexmap::IndexSet;

pub(crate) use self::selection::{KeepList, Presence, Scaffold, Selection, SliceMember, StandIn};
use self::{
    function::{Body, Scope},
    globals::Globals,
    nodes::SliceMetadata,
    values::SliceValues,
};
use super::{
    Graph, entry,
    layout::{Form, Operand},
    missing,
    tables::Tables,
};
use crate::base::{Error, Result};

/// How deeply types and constants may nest, since they are copied by recursion. No real one comes near this limit.
const MAX_DEPTH: usize = 200;

// The synchronisation scopes that every module has (LLVM's `SyncScope::ID`).
const SYNC_SCOPE_SINGLE_THREAD: u64 = 0;
const SYNC_SCOPE_SYSTEM: u64 = 1;

/// A function that edits a name, or any text that may hold names.
type Rename<'r> = &'r dyn Fn(&[u8]) -> Cow<'_, [u8]>;

impl Graph<'_> {
    /// Writes the bitcode file of a slice that holds what `selection` asks for.
    ///
    /// `rename` edits the globals' names. It also edits the names of types and the strings in metadata, where LLVM
    /// repeats the names of globals.
    pub(crate) fn rewrite(&self, selection: &Selection, rename: Rename<'_>) -> Result<Vec<u8>> {
        let mut slice = Slice {
            graph: self,
            selection,
            rename,
            tables: self.tables()?,
            globals: Globals::select(self, selection)?,
            values: SliceValues::default(),
            nodes: SliceMetadata::default(),
            bodies: Vec::new(),
            scope: Scope::default(),
            sections: Numbering::default(),
            // LLVM gives the first two scopes their meanings by number, whatever their names.
            sync_scopes: Numbering([SYNC_SCOPE_SINGLE_THREAD, SYNC_SCOPE_SYSTEM].into_iter().collect()),
            bundle_tags: Numbering::default(),
            depth: 0,
        };
        slice.add_globals()?;
        slice.add_named_metadata()?;
        slice.add_compile_units()?;
        slice.write()
    }
}

/// A slice while it is being built. Each file of this folder adds the methods for one of its parts.
struct Slice<'s> {
    graph: &'s Graph<'s>,
    selection: &'s Selection,
    rename: Rename<'s>,
    tables: &'s Tables,
    globals: Globals<'s>,
    values: SliceValues<'s>,
    nodes: SliceMetadata,
    /// The bodies of the slice's functions, in the order of their records.
    bodies: Vec<Body>,
    /// The function that is being copied.
    scope: Scope<'s>,
    /// The names of the sections in use.
    sections: Numbering<&'s [u8]>,
    /// The old numbers of the synchronisation scopes in use.
    sync_scopes: Numbering<u64>,
    /// The old numbers of the tags of operand bundles in use.
    bundle_tags: Numbering<u64>,
    /// How many calls of [`Slice::nested`] are under way.
    depth: usize,
}

/// A field of one of the slice's records. A reference becomes a number only at the end, when it is known how long the
/// tables are. Its [`Form`] says how the number is then stored.
#[derive(Clone, Copy)]
enum Field {
    /// A number that is written as it is.
    Plain(u64),
    /// The new number of a global or constant.
    Value(Form, u64),
    /// An argument or a result, counted from the first argument.
    Local(Form, u64),
    /// A metadata node, by its index in [`SliceMetadata::list`].
    Metadata(Form, usize),
    /// Metadata that belongs to one function, by its index in [`Body::metadata`].
    LocalMetadata(Form, usize),
}

/// A record of the slice whose references are not numbers yet.
struct DraftRecord {
    code: u64,
    fields: Vec<Field>,
}

/// Numbers things in the order of their first use.
struct Numbering<T>(IndexSet<T, foldhash::fast::RandomState>);

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self(IndexSet::default())
    }
}

impl<T: std::hash::Hash + Eq> Numbering<T> {
    /// The item's number, which is the next free one if the item is new.
    fn number(&mut self, item: T) -> u64 {
        self.0.insert_full(item).0 as u64
    }
}

impl Slice<'_> {
    /// Turns an operand of the module into a field of the slice. What the operand refers to is copied, unless the slice
    /// has it already.
    #[inline(always)]
    fn field(&mut self, operand: Operand) -> Result<Field> {
        Ok(match operand {
            Operand::Plain(number) => Field::Plain(number),
            Operand::Type(old) => Field::Plain(self.type_number(old)?),
            Operand::Attributes(old) => Field::Plain(self.attribute_list(old)?),
            Operand::Section(old) => {
                let name = entry(&self.graph.module.sections, old, "a section")?;
                Field::Plain(self.sections.number(name) + 1)
            }
            Operand::SyncScope(old) => Field::Plain(self.sync_scopes.number(old)),
            Operand::BundleTag(old) => Field::Plain(self.bundle_tags.number(old)),
            Operand::Value(form, old) => self.value(form, old)?,
            Operand::DebugValue(old) if !self.has_all_globals_of(old)? => {
                let (_, poison) = self.unknown_location();
                Field::Value(Form::Relative, poison)
            }
            Operand::Callee(old) => self.callee(Form::Relative, old)?,
            Operand::DebugValue(old) => self.value(Form::Relative, old)?,
            Operand::Metadata(form, old) => self.node(form, old)?,
        })
    }

    fn fields(&mut self, operands: &[Operand]) -> Result<Vec<Field>> {
        operands.iter().map(|&operand| self.field(operand)).collect()
    }

    /// The final fields for these operands, which must refer neither to metadata nor to a function's arguments and
    /// results.
    fn numbers(&mut self, operands: &[Operand]) -> Result<Vec<u64>> {
        let number = |&operand| match self.field(operand)? {
            Field::Plain(number) => Ok(number),
            Field::Value(form, number) => Ok(form.encode(number, 0)),
            _ => Err(missing("a constant")),
        };
        operands.iter().map(number).collect()
    }

    /// Runs `work` one level of recursion deeper, unless that would exceed [`MAX_DEPTH`].
    fn nested<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(Error::limit(format!("it has a type or constant that is nested over {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }
}
