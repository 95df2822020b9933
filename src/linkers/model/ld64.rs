//! The model of how Apple's ld chooses archive members. It reads every object first, and then works in rounds.
//!
//! Each round takes the undefined symbols in alphabetical order, and asks the libraries for each in command-line order.
//! A dynamic library's weak definition does not end the search. When nothing is left to find, each common symbol takes
//! a member that initialises it.
//!
//! A *model* simulates a linker, so that fatlink knows the loaded objects before the real link. `select` in `mod.rs`
//! calls `run` with a `SymbolTable`. Its `link.steps` are the inputs and options in command-line order, and its
//! *offers* are the entries of the archives' symbol indexes: each says that a member defines a name. `Referrer::Line`
//! means that the command line or a script needs a symbol.
//!
//! A *place* is a position on the command line, as an index into the link's steps.

use super::{
    Cause, ObjectId, Referrer, ResolutionStep,
    symbol_table::{ResolutionState, SymbolId, SymbolTable},
};
use crate::base::Result;

/// The state of the simulation, beyond the symbol table.
struct Ld64Resolver<'a, 'l, 't> {
    table: &'t mut SymbolTable<'a, 'l>,
    /// The undefined and common symbols that the next round looks for.
    open: Vec<SymbolId>,
    /// Where each static library first stands on the command line.
    library_places: Vec<usize>,
    /// For each name, the place on the command line of the first dynamic library with a strong definition of it.
    dylib_places: foldhash::HashMap<&'a [u8], usize>,
}

/// Loads into `table` the objects that the linker would load, in its order.
pub(super) fn run(table: &mut SymbolTable<'_, '_>) -> Result<()> {
    let library_places = vec![usize::MAX; table.link.libraries.len()];
    let mut resolver = Ld64Resolver { table, open: Vec::new(), library_places, dylib_places: Default::default() };
    resolver.read_line()?;
    while !resolver.open.is_empty() {
        resolver.run_round()?;
    }
    Ok(())
}

impl<'a> Ld64Resolver<'a, '_, '_> {
    /// Loads the objects that the command line names, and notes where each library stands.
    fn read_line(&mut self) -> Result<()> {
        let link = self.table.link;
        if let Some(entry) = link.entry {
            self.raise(entry, ResolutionState::Undefined, Referrer::Line);
        }
        for (place, step) in link.steps.iter().enumerate() {
            link.loads(step).try_for_each(|(object, cause)| self.load(object, cause))?;
            match *step {
                ResolutionStep::Library { library, whole: false } => {
                    self.library_places[library] = self.library_places[library].min(place)
                }
                ResolutionStep::Shared { library, .. } => {
                    for symbol in
                        link.shared[library].symbols.iter().filter(|symbol| symbol.is_defined() && !symbol.weak)
                    {
                        self.dylib_places.entry(symbol.name).or_insert(place);
                    }
                }
                ResolutionStep::Undefined(name) | ResolutionStep::Extern(name) => {
                    self.raise(name, ResolutionState::Undefined, Referrer::Line)
                }
                ResolutionStep::Assign { name, ref uses, .. } => {
                    self.raise(name, ResolutionState::Defined, Referrer::Line);
                    uses.iter().for_each(|name| self.raise(name, ResolutionState::Undefined, Referrer::Line));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Looks for each open symbol once. Common symbols are put off while any symbol of the round is undefined.
    fn run_round(&mut self) -> Result<()> {
        let mut round = std::mem::take(&mut self.open);
        let symbols = &self.table.symbols;
        let has_undefined = round.iter().any(|&id| symbols[id].state == ResolutionState::Undefined);
        if has_undefined {
            self.open.extend(round.extract_if(.., |id| symbols[*id].state == ResolutionState::Common));
        }
        round.sort_by_key(|&id| symbols[id].name);
        round.into_iter().try_for_each(|id| self.search_libraries(id, has_undefined))
    }

    /// Loads the first member on the command line that the symbol needs, if there is one.
    fn search_libraries(&mut self, id: SymbolId, round_has_undefined: bool) -> Result<()> {
        let mut offers: Vec<_> = self.table.offers_of(id).map(|position| self.table.offers[position]).collect();
        offers.dedup_by_key(|offer| offer.library);
        for offer in offers {
            let info = &self.table.symbols[id];
            let needed = match info.state {
                // A dynamic library that stands earlier on the command line wins over the member.
                ResolutionState::Undefined => {
                    self.dylib_places.get(info.name).is_none_or(|&place| place > self.library_places[offer.library])
                }
                ResolutionState::Common => !round_has_undefined && self.table.initialises(offer.member, id)?,
                _ => false,
            };
            if needed {
                return self.load(offer.member, self.table.because_of(id));
            }
        }
        Ok(())
    }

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

    /// Moves a symbol to the state `new`, unless its state is already as strong.
    fn raise(&mut self, name: &'a [u8], new: ResolutionState, referrer: Referrer) {
        let id = self.table.id(name);
        let info = &mut self.table.symbols[id];
        // Unlike on ELF, a weak definition beats a common symbol.
        let new = if new == ResolutionState::WeakDefined { ResolutionState::Defined } else { new };
        if new > info.state {
            info.state = new;
            info.referrer = referrer;
            if matches!(new, ResolutionState::Undefined | ResolutionState::Common) {
                self.open.push(id);
            }
        }
    }
}
