//! Writes a slice: a module with some of another's definitions, and only what those need.
//!
//! Every table is filled anew, in the order in which the definitions first use its entries. So a slice's bytes do not
//! depend on what else the module holds. For the same reason all constants and metadata nodes lie at the top level of
//! the slice: LLVM puts one in a function's body only as long as nothing else uses it.
//!
//! [`globals`] picks the globals and their order, and [`names`] their names. [`function`] copies a body. [`values`]
//! and [`nodes`] copy what a record refers to, and [`debug`] reduces debug data. [`scaffolds`] adds the code that the
//! [`selection`] asks for besides. Then [`output`] writes it all.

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
    nodes::Nodes,
    values::Values,
};
use super::{
    Graph, entry,
    layout::{Form, Operand},
    missing,
    tables::Tables,
};
use crate::base::{Error, Result};

/// Types and constants are copied by recursion. No real one is nested this deeply.
const MAX_DEPTH: usize = 200;

type Rename<'r> = &'r dyn Fn(&[u8]) -> Cow<'_, [u8]>;

impl Graph<'_> {
    /// `rename` edits the globals' names. It also edits the names of types and the strings in metadata, where LLVM repeats
    /// such names.
    pub(crate) fn rewrite(&self, selection: &Selection, rename: Rename<'_>) -> Result<Vec<u8>> {
        let mut slice = Slice {
            graph: self,
            selection,
            rename,
            tables: self.tables()?,
            globals: Globals::select(self, selection)?,
            values: Values::default(),
            nodes: Nodes::default(),
            bodies: Vec::new(),
            scope: Scope::default(),
            sections: Numbering::default(),
            // LLVM takes these two for "single thread" and "system", whatever their names.
            sync_scopes: Numbering([0, 1].into_iter().collect()),
            bundle_tags: Numbering::default(),
            depth: 0,
        };
        slice.add_globals()?;
        slice.add_named_metadata()?;
        slice.add_compile_units()?;
        slice.write()
    }
}

struct Slice<'s> {
    graph: &'s Graph<'s>,
    selection: &'s Selection,
    rename: Rename<'s>,
    tables: &'s Tables,
    globals: Globals<'s>,
    values: Values<'s>,
    nodes: Nodes,
    bodies: Vec<Body>,
    /// The function that is being copied.
    scope: Scope<'s>,
    sections: Numbering<&'s [u8]>,
    sync_scopes: Numbering<u64>,
    bundle_tags: Numbering<u64>,
    depth: usize,
}

/// A field of the slice. Some can be worked out only when it is known how long the tables are.
#[derive(Clone, Copy)]
enum Field {
    Plain(u64),
    /// A global or constant.
    Value(Form, u64),
    /// An argument or a result, counted from the first argument.
    Local(Form, u64),
    /// An index into [`Nodes::list`].
    Node(Form, usize),
    /// An index into [`Body::metadata`].
    LocalNode(Form, usize),
}

/// A record of the slice.
struct Draft {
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
    fn number(&mut self, item: T) -> u64 {
        self.0.insert_full(item).0 as u64
    }
}

impl Slice<'_> {
    /// Copies what the operand refers to, unless the slice has it already.
    #[inline(always)]
    fn field(&mut self, operand: Operand) -> Result<Field> {
        Ok(match operand {
            Operand::Plain(number) => Field::Plain(number),
            Operand::Type(old) => Field::Plain(self.type_number(old)?),
            Operand::Attributes(old) => Field::Plain(self.attribute_list(old)?),
            Operand::Section(old) => {
                Field::Plain(self.sections.number(entry(&self.graph.module.sections, old, "a section")?) + 1)
            }
            Operand::SyncScope(old) => Field::Plain(self.sync_scopes.number(old)),
            Operand::BundleTag(old) => Field::Plain(self.bundle_tags.number(old)),
            Operand::Value(form, old) => self.value(form, old)?,
            Operand::DebugValue(old) if !self.has_globals_of(old)? => {
                Field::Value(Form::Relative, self.unknown_location().1)
            }
            Operand::Callee(old) => self.callee(Form::Relative, old)?,
            Operand::DebugValue(old) => self.value(Form::Relative, old)?,
            Operand::Metadata(form, old) => self.node(form, old)?,
        })
    }

    fn fields(&mut self, operands: &[Operand]) -> Result<Vec<Field>> {
        operands.iter().map(|&operand| self.field(operand)).collect()
    }

    /// For a record that refers to no metadata, and to no function's own values.
    fn numbers(&mut self, operands: &[Operand]) -> Result<Vec<u64>> {
        let number = |&operand| match self.field(operand)? {
            Field::Plain(number) => Ok(number),
            Field::Value(form, number) => Ok(form.encode(number, 0)),
            _ => Err(missing("a constant")),
        };
        operands.iter().map(number).collect()
    }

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
