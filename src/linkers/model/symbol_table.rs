//! The symbol table that the model of every linker works on.
//!
//! It holds the state of each name, the objects that are loaded so far, and the indexes of all libraries. An entry of
//! an index is called an offer here, since by it a member offers to define a symbol.
//!
//! A *model* simulates how one linker chooses archive members, so that fatlink knows the loaded objects before the real
//! link. `select` in `mod.rs` makes the table from a description of the link, has a model fill it, and calls `finish`.
//! A library's *index* is its archive symbol table.

use std::iter;

use foldhash::HashMap;

use super::{Cause, LinkerKind, ObjectId, Referrer, ResolutionInput};
use crate::base::{Result, Symbol, SymbolState};

/// The position of a name in `SymbolTable::symbols`.
pub(super) type SymbolId = usize;

/// What is known of a name so far. A later state in this list usually overrides an earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ResolutionState {
    #[default]
    Unseen,
    WeakUndefined,
    Undefined,
    /// A shared library defines the name.
    Shared,
    WeakDefined,
    Common,
    Defined,
}

impl ResolutionState {
    pub(super) fn of(symbol: &Symbol<'_>) -> Self {
        match (symbol.state, symbol.weak) {
            (SymbolState::Undefined, true) => Self::WeakUndefined,
            (SymbolState::Undefined, false) => Self::Undefined,
            (SymbolState::Common, _) => Self::Common,
            (SymbolState::Defined, true) => Self::WeakDefined,
            (SymbolState::Defined, false) => Self::Defined,
        }
    }
}

/// All that is known about one name. Some fields serve only one linker's model.
#[derive(Default)]
pub(super) struct SymbolInfo<'a> {
    pub(super) name: &'a [u8],
    pub(super) state: ResolutionState,
    /// The file whose reference is given as the reason when a member is loaded for this name.
    pub(super) referrer: Referrer,
    /// Whether an object gave the name hidden or protected visibility, so that no shared library can define it.
    pub(super) hidden: bool,
    /// Whether an object refers to the name. What counts as a reference depends on the linker.
    pub(super) referenced: bool,
    /// Whether a shared library refers to the name.
    pub(super) needed_by_shared: bool,
    /// Whether a shared library's definition gives way to a common symbol, because it is a function or weak. The model
    /// of lld sets this for a weak definition only.
    pub(super) yields_to_common: bool,
    /// Whether lld binds a shared library's symbol weakly. The references decide that, or the definition if there are
    /// none.
    pub(super) weakly_bound: bool,
    /// The member that lld would load if the name were needed.
    pub(super) lazy: Option<ObjectId>,
    /// Whether a member or a shared library on the command line defines the name, used or not.
    available: bool,
    /// The position in `SymbolTable::offers` of the first entry for this name.
    first_offer: Option<u32>,
}

/// An entry of a library's index.
#[derive(Clone, Copy)]
pub(super) struct ArchiveSymbol {
    pub(super) symbol: SymbolId,
    pub(super) member: ObjectId,
    pub(super) library: usize,
    /// The position in `SymbolTable::offers` of the next entry for the same symbol.
    next: Option<u32>,
}

/// The state of one simulated link.
pub(super) struct SymbolTable<'a, 'l> {
    /// The description of the link: its inputs and options.
    pub(super) link: &'l ResolutionInput<'a, 'l>,
    pub(super) symbols: Vec<SymbolInfo<'a>>,
    /// The indexes of all libraries, end to end.
    pub(super) offers: Vec<ArchiveSymbol>,
    /// Where each library's index starts in `offers`, followed by the end of the last.
    offer_starts: Vec<usize>,
    /// The objects that are loaded so far, in order, each with the reason.
    pub(super) loaded: Vec<(ObjectId, Cause<'a>)>,
    is_loaded: Vec<bool>,
    /// Where each member first stands in `offers`.
    first_offers: Vec<usize>,
    /// The position in `offers` that probably names the next symbol to be looked up. An index lists a member's
    /// definitions in the member's own order, so the guess is mostly right while a member is read. It spares a look-up
    /// in `ids`, which is too large for the processor's cache.
    next_offer_guess: usize,
    ids: HashMap<&'a [u8], SymbolId>,
    /// The symbol that `--wrap` turns each reference into.
    redirects: HashMap<SymbolId, SymbolId>,
    /// The definitions of the members that `definition` has looked into.
    examined: HashMap<ObjectId, HashMap<&'a [u8], Symbol<'a>>>,
}

impl<'a, 'l> SymbolTable<'a, 'l> {
    pub(super) fn new(link: &'l ResolutionInput<'a, 'l>) -> Self {
        let offered: usize = link.libraries.iter().map(|library| library.index.len()).sum();
        let capacity = offered + link.shared.iter().map(|shared| shared.symbols.len()).sum::<usize>();
        let mut table = Self {
            link,
            symbols: Vec::with_capacity(capacity),
            offers: Vec::with_capacity(offered),
            offer_starts: vec![0],
            loaded: Vec::new(),
            is_loaded: vec![false; link.object_count],
            first_offers: vec![usize::MAX; link.object_count],
            next_offer_guess: usize::MAX,
            ids: HashMap::with_capacity_and_hasher(capacity, Default::default()),
            redirects: HashMap::default(),
            examined: HashMap::default(),
        };
        for (library, index) in link.libraries.iter().map(|library| &library.index).enumerate() {
            for &(name, member) in index {
                let symbol = table.id(name);
                table.offers.push(ArchiveSymbol { symbol, member, library, next: None });
            }
            table.offer_starts.push(table.offers.len());
        }
        for (position, offer) in table.offers.iter_mut().enumerate().rev() {
            let info = &mut table.symbols[offer.symbol];
            info.available = true;
            table.first_offers[offer.member] = position;
            offer.next = std::mem::replace(&mut info.first_offer, u32::try_from(position).ok());
        }
        for symbol in link.shared.iter().flat_map(|shared| &shared.symbols).filter(|symbol| symbol.is_defined()) {
            let id = table.id(symbol.name);
            table.symbols[id].available = true;
        }
        for wrap in &link.wraps {
            let [name, wrapper, real] = [wrap.name, wrap.wrapper, wrap.real].map(|name| table.id(name));
            table.redirects.extend([(name, wrapper), (real, name)]);
        }
        table
    }

    /// Returns the ID of a name, which is added to the table if it is new.
    pub(super) fn id(&mut self, name: &'a [u8]) -> SymbolId {
        if let Some(offer) =
            self.offers.get(self.next_offer_guess).filter(|offer| self.symbols[offer.symbol].name == name)
        {
            self.next_offer_guess += 1;
            return offer.symbol;
        }
        *self.ids.entry(name).or_insert_with(|| {
            self.symbols.push(SymbolInfo { name, ..SymbolInfo::default() });
            self.symbols.len() - 1
        })
    }

    pub(super) fn find(&self, name: &[u8]) -> Option<SymbolId> {
        self.ids.get(name).copied()
    }

    /// Returns the symbol's ID in a linker that applies `--wrap` as it reads each reference.
    pub(super) fn wrapped_id(&mut self, symbol: &Symbol<'a>) -> SymbolId {
        let id = self.id(symbol.name);
        let is_reference = !symbol.is_defined()
            || (self.link.linker == LinkerKind::Gold && ResolutionState::of(symbol) == ResolutionState::Common);
        if is_reference { self.redirects.get(&id).copied().unwrap_or(id) } else { id }
    }

    /// Returns the range of `offers` that holds a library's index.
    pub(super) fn offers_in(&self, library: usize) -> std::ops::Range<usize> {
        self.offer_starts[library]..self.offer_starts[library + 1]
    }

    /// Returns the positions in `offers` that name the symbol, in the order of the command line.
    pub(super) fn offers_of(&self, symbol: SymbolId) -> impl Iterator<Item = usize> {
        let first = self.symbols[symbol].first_offer;
        iter::successors(first, |&position| self.offers[position as usize].next).map(|position| position as usize)
    }

    pub(super) fn is_loaded(&self, object: ObjectId) -> bool {
        self.is_loaded[object]
    }

    /// Records that the object is loaded, and returns its symbols. Returns none if it was loaded before.
    pub(super) fn load(&mut self, object: ObjectId, cause: Cause<'a>) -> Result<Vec<Symbol<'a>>> {
        if std::mem::replace(&mut self.is_loaded[object], true) {
            return Ok(Vec::new());
        }
        self.loaded.push((object, cause));
        self.next_offer_guess = self.first_offers[object];
        (self.link.read)(object)
    }

    /// Returns the cause to record for a member that is loaded to define `symbol`.
    pub(super) fn because_of(&self, symbol: SymbolId) -> Cause<'a> {
        Cause::Defines(self.symbols[symbol].name, self.symbols[symbol].referrer)
    }

    /// Returns a member's definition of a symbol, without loading the member.
    pub(super) fn definition(&mut self, member: ObjectId, symbol: SymbolId) -> Result<Option<Symbol<'a>>> {
        if !self.examined.contains_key(&member) {
            let defined = (self.link.read)(member)?.into_iter().filter(Symbol::is_defined);
            self.examined.insert(member, defined.map(|definition| (definition.name, definition)).collect());
        }
        Ok(self.examined[&member].get(self.symbols[symbol].name).copied())
    }

    /// Whether the member initialises a variable that so far is only a common symbol.
    pub(super) fn initialises(&mut self, member: ObjectId, symbol: SymbolId) -> Result<bool> {
        Ok(self.definition(member, symbol)?.is_some_and(|definition| {
            match (self.link.linker, ResolutionState::of(&definition)) {
                (LinkerKind::Lld, ResolutionState::Defined) => true,
                (_, ResolutionState::Defined) | (LinkerKind::Ld64, ResolutionState::WeakDefined) => {
                    !definition.function
                }
                _ => false,
            }
        }))
    }

    pub(super) fn finish(self) -> Resolution<'a> {
        let provided =
            self.symbols.iter().map(|info| info.available || info.state >= ResolutionState::Shared).collect();
        Resolution { loaded: self.loaded, is_loaded: self.is_loaded, ids: self.ids, provided }
    }
}

/// The result of a model: the objects that the linker loads, and the names that the link can define.
pub(crate) struct Resolution<'a> {
    /// The loaded objects, in the order in which the linker takes definitions: of two weak ones, the earlier wins.
    pub(crate) loaded: Vec<(ObjectId, Cause<'a>)>,
    pub(crate) is_loaded: Vec<bool>,
    ids: HashMap<&'a [u8], SymbolId>,
    /// The answer of `provides` for each `SymbolId`.
    provided: Vec<bool>,
}

impl Resolution<'_> {
    /// Whether an object, a member (loaded or not) or a shared library on the command line defines the name.
    pub(crate) fn provides(&self, name: &[u8]) -> bool {
        self.ids.get(name).is_some_and(|&id| self.provided[id])
    }
}
