//! Chooses the symbols that the linker is asked to trace (`--trace-symbol`), so that its report shows what it loads.
//!
//! File names alone do not always show that: an archive may have several members of one name, and mold also lists
//! members that it does not load. The trace of a symbol that only one member defines settles the matter.
//!
//! The *report* is the linker's `--trace` output. fatlink checks it against the `HostSelection`, its own prediction of
//! the loaded objects, from which it has taken the GPU code for the *device links*. *Namesakes* are the members of one
//! archive that have the same name.

use bstr::ByteSlice;
use foldhash::HashMap;
use rayon::prelude::*;

use super::{HostSelection, Inputs};
use crate::{
    base::{Symbol, SymbolState, text},
    format::host::read,
    linkers::model::{LinkerKind, ObjectId},
};

impl<'a> HostSelection<'a> {
    /// Returns a symbol for each object that matters to the device links, and whose name in the report would not show
    /// whether it is loaded.
    pub(crate) fn traced_symbols(&self) -> Vec<(ObjectId, &'a [u8])> {
        let inputs = &self.inputs;
        let lists_unloaded_members = matches!(inputs.search.linker.kind(), LinkerKind::Mold(..));
        let mut groups: Vec<Vec<ObjectId>> = Vec::new();
        for library in inputs.libraries.iter().filter(|library| !library.is_language_runtime()) {
            let namesakes = inputs.members_by_name(library).into_values();
            groups.extend(namesakes.filter(|group| lists_unloaded_members || group.len() > 1));
        }
        if lists_unloaded_members {
            groups.extend(inputs.named_objects().map(|id| vec![id]));
        }
        groups.sort_unstable();

        let objects = &inputs.objects;
        let arena = inputs.arena;
        let device_groups =
            groups.par_iter().filter(|group| group.iter().any(|&id| objects[id].concerns_devices(arena)));
        let traced_symbols = device_groups.flat_map_iter(|group| {
            let symbols_of = |&id: &ObjectId| {
                objects[id].bytes(arena).and_then(|bytes| read::linker_symbols(bytes, arena)).unwrap_or_default()
            };
            let chosen = distinguishing_symbols(&group.iter().map(symbols_of).collect::<Vec<_>>());
            group.iter().zip(chosen).filter_map(|(&id, traced_symbol)| Some((id, traced_symbol?)))
        });
        traced_symbols.collect()
    }
}

impl Inputs<'_> {
    /// Groups the members of a library by name. Objects between `--start-lib` and `--end-lib` go by their paths.
    pub(super) fn members_by_name(&self, library: &super::InputLibrary<'_>) -> HashMap<&[u8], Vec<ObjectId>> {
        let mut by_name: HashMap<&[u8], Vec<ObjectId>> = HashMap::default();
        for id in library.members.clone() {
            by_name.entry(self.objects[id].name()).or_default().push(id);
        }
        by_name
    }
}

/// Takes the symbols of some objects that share a name, and picks for each object one that it defines. The linker must
/// print that symbol differently from every definition of the other objects.
fn distinguishing_symbols<'a>(group: &[Vec<Symbol<'a>>]) -> Vec<Option<&'a [u8]>> {
    let is_traceable = |symbol: &&Symbol<'a>| symbol.state == SymbolState::Defined && !symbol.name.contains(&b'@');
    if let [symbols] = group {
        let defined = symbols.iter().filter(|symbol| symbol.is_defined() && !symbol.name.contains(&b'@'));
        let best = defined.min_by_key(|symbol| (symbol.state != SymbolState::Defined, symbol.weak));
        return vec![best.map(|symbol| symbol.name)];
    }
    let mut owners: HashMap<Vec<u8>, Vec<usize>> = HashMap::default();
    for (index, symbols) in group.iter().enumerate() {
        for symbol in symbols.iter().filter(|symbol| symbol.is_defined()) {
            owners.entry(printed_stem(symbol.name)).or_default().push(index);
        }
    }
    let traced_symbol = |(index, symbols): (usize, &Vec<Symbol<'a>>)| {
        let is_unique = |symbol: &&Symbol<'a>| {
            let stem = printed_stem(symbol.name);
            // Demanglers agree on nothing but plain names.
            let is_plain =
                !symbol.name.starts_with(b"_Z") || stem.iter().all(|c| c.is_ascii_alphanumeric() || b"_:".contains(c));
            is_plain && owners[&stem].iter().all(|&owner| owner == index)
        };
        // A linker may discard a weak definition with its COMDAT group, and then not list it.
        symbols.iter().filter(is_traceable).filter(is_unique).min_by_key(|symbol| symbol.weak).map(|symbol| symbol.name)
    };
    group.iter().enumerate().map(traced_symbol).collect()
}

/// Returns a symbol's name without its parameters, which is the same whether or not a linker has demangled it.
pub(super) fn printed_stem(symbol: &[u8]) -> Vec<u8> {
    text::demangle(symbol).as_bytes().split_str("(").next().unwrap_or_default().to_vec()
}
