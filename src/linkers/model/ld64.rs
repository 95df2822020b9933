//! Apple's ld reads every object first, and then works in rounds.
//!
//! Each round takes the undefined symbols in alphabetical order, and asks the libraries for each in line order. A
//! dynamic library's weak definition does not end the search. When nothing is left to find, each common
//! symbol takes a member that initialises it.

use super::{
    Cause, ObjectId, Referrer, ResolutionStep,
    symbol_table::{ResolutionState, SymbolId, SymbolTable},
};
use crate::base::Result;

struct Ld64Resolver<'a, 'l, 't> {
    table: &'t mut SymbolTable<'a, 'l>,
    /// The symbols for the next round.
    open: Vec<SymbolId>,
}

pub(super) fn run(table: &mut SymbolTable<'_, '_>) -> Result<()> {
    let link = table.link;
    let mut resolver = Ld64Resolver { table, open: Vec::new() };
    let mut library_places = vec![usize::MAX; link.libraries.len()];
    let mut dylib_places = foldhash::HashMap::default();
    link.entry.into_iter().for_each(|name| resolver.raise(name, ResolutionState::Undefined, Referrer::Line));
    for (place, step) in link.steps.iter().enumerate() {
        link.loads(step).try_for_each(|(object, cause)| resolver.load(object, cause))?;
        match *step {
            ResolutionStep::Library { library, whole: false } => {
                library_places[library] = library_places[library].min(place)
            }
            ResolutionStep::Shared { library, .. } => {
                for symbol in link.shared[library].symbols.iter().filter(|symbol| symbol.is_defined() && !symbol.weak) {
                    dylib_places.entry(symbol.name).or_insert(place);
                }
            }
            ResolutionStep::Undefined(name) | ResolutionStep::Extern(name) => {
                resolver.raise(name, ResolutionState::Undefined, Referrer::Line)
            }
            ResolutionStep::Assign { name, ref uses, .. } => {
                resolver.raise(name, ResolutionState::Defined, Referrer::Line);
                uses.iter().for_each(|name| resolver.raise(name, ResolutionState::Undefined, Referrer::Line));
            }
            _ => {}
        }
    }
    while !resolver.open.is_empty() {
        let mut round = std::mem::take(&mut resolver.open);
        let symbols = &resolver.table.symbols;
        let has_undefined = round.iter().any(|&id| symbols[id].state == ResolutionState::Undefined);
        if has_undefined {
            resolver.open.extend(round.extract_if(.., |id| symbols[*id].state == ResolutionState::Common));
        }
        round.sort_by_key(|&id| symbols[id].name);
        for id in round {
            let table = &mut *resolver.table;
            let mut offers: Vec<_> = table.offers_of(id).map(|position| table.offers[position]).collect();
            offers.dedup_by_key(|offer| offer.library);
            for offer in offers {
                let info = &table.symbols[id];
                let needed = match info.state {
                    ResolutionState::Undefined => {
                        dylib_places.get(info.name).is_none_or(|&place| place > library_places[offer.library])
                    }
                    ResolutionState::Common => !has_undefined && table.initialises(offer.member, id)?,
                    _ => false,
                };
                if needed {
                    let cause = table.because_of(id);
                    resolver.load(offer.member, cause)?;
                    break;
                }
            }
        }
    }
    Ok(())
}

impl<'a> Ld64Resolver<'a, '_, '_> {
    fn load(&mut self, object: ObjectId, cause: Cause<'a>) -> Result<()> {
        for symbol in self.table.load(object, cause)? {
            // A weak reference loads a member like any other.
            self.raise(
                symbol.name,
                ResolutionState::of(&symbol).max(ResolutionState::Undefined),
                Referrer::Object(object),
            );
        }
        Ok(())
    }

    fn raise(&mut self, name: &'a [u8], new: ResolutionState, referrer: Referrer) {
        let id = self.table.id(name);
        let info = &mut self.table.symbols[id];
        // Unlike on ELF, a weak definition beats a common symbol.
        let new = if new == ResolutionState::WeakDefined { ResolutionState::Defined } else { new };
        if new > info.state {
            (info.state, info.referrer) = (new, referrer);
            self.open.extend(matches!(new, ResolutionState::Undefined | ResolutionState::Common).then_some(id));
        }
    }
}
