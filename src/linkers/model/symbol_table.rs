//! The symbol table that every linker's algorithm works on.

use std::iter;

use foldhash::HashMap;

use super::{Cause, LinkerKind, ObjectId, Referrer, ResolutionInput};
use crate::base::{Result, Symbol, SymbolState};

pub(super) type SymbolId = usize;

/// What is known of a name so far. A later state in this list usually overrides an earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ResolutionState {
    #[default]
    Unseen,
    WeakUndefined,
    Undefined,
    /// Defined by a shared library.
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

#[derive(Default)]
pub(super) struct SymbolInfo<'a> {
    pub(super) name: &'a [u8],
    pub(super) state: ResolutionState,
    pub(super) referrer: Referrer,
    /// An object gave it hidden or protected visibility, so no shared library can define it.
    pub(super) hidden: bool,
    /// An object refers to it. What counts as a reference depends on the linker.
    pub(super) referenced: bool,
    /// A shared library needs it.
    pub(super) needed_by_shared: bool,
    /// The shared library's definition is a function or weak.
    pub(super) yields_to_common: bool,
    /// lld's binding for a shared library's symbol: that of the references, or with none, the definition's own.
    pub(super) weakly_bound: bool,
    /// The member that lld would load for it.
    pub(super) lazy: Option<ObjectId>,
    /// A member or a shared library on the line defines it, used or not.
    available: bool,
    first_offer: Option<u32>,
}

/// An entry of a library's index.
#[derive(Clone, Copy)]
pub(super) struct ArchiveSymbol {
    pub(super) symbol: SymbolId,
    pub(super) member: ObjectId,
    pub(super) library: usize,
    next: Option<u32>,
}

pub(super) struct SymbolTable<'a, 'l> {
    pub(super) link: &'l ResolutionInput<'a, 'l>,
    pub(super) symbols: Vec<SymbolInfo<'a>>,
    /// The indexes of all libraries, end to end.
    pub(super) offers: Vec<ArchiveSymbol>,
    offer_starts: Vec<usize>,
    pub(super) loaded: Vec<(ObjectId, Cause<'a>)>,
    is_loaded: Vec<bool>,
    /// Where each member first stands in `offers`.
    first_offers: Vec<usize>,
    /// An index lists a member's definitions in the member's own order. So while one is read, this place in `offers`
    /// mostly names the next, which spares a look-up in a table too large for the processor's cache.
    expected: usize,
    ids: HashMap<&'a [u8], SymbolId>,
    /// What `--wrap` turns a reference into.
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
            expected: usize::MAX,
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

    pub(super) fn id(&mut self, name: &'a [u8]) -> SymbolId {
        if let Some(offer) = self.offers.get(self.expected).filter(|offer| self.symbols[offer.symbol].name == name) {
            self.expected += 1;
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

    /// The symbol's ID in a linker that applies `--wrap` as it reads each reference.
    pub(super) fn wrapped_id(&mut self, symbol: &Symbol<'a>) -> SymbolId {
        let id = self.id(symbol.name);
        let is_reference = !symbol.is_defined()
            || (self.link.linker == LinkerKind::Gold && ResolutionState::of(symbol) == ResolutionState::Common);
        if !is_reference { id } else { self.redirects.get(&id).copied().unwrap_or(id) }
    }

    /// Where a library's index lies in `offers`.
    pub(super) fn offers_in(&self, library: usize) -> std::ops::Range<usize> {
        self.offer_starts[library]..self.offer_starts[library + 1]
    }

    /// The places in `offers` that name the symbol, in line order.
    pub(super) fn offers_of(&self, symbol: SymbolId) -> impl Iterator<Item = usize> {
        let first = self.symbols[symbol].first_offer;
        iter::successors(first, |&position| self.offers[position as usize].next).map(|position| position as usize)
    }

    pub(super) fn is_loaded(&self, object: ObjectId) -> bool {
        self.is_loaded[object]
    }

    /// Records that the object is loaded and gives its symbols, or none if it was loaded before.
    pub(super) fn load(&mut self, object: ObjectId, cause: Cause<'a>) -> Result<Vec<Symbol<'a>>> {
        if std::mem::replace(&mut self.is_loaded[object], true) {
            return Ok(Vec::new());
        }
        self.loaded.push((object, cause));
        self.expected = self.first_offers[object];
        (self.link.read)(object)
    }

    pub(super) fn because_of(&self, symbol: SymbolId) -> Cause<'a> {
        Cause::Defines(self.symbols[symbol].name, self.symbols[symbol].referrer)
    }

    /// How a member that is not loaded defines a symbol of the index.
    pub(super) fn definition(&mut self, member: ObjectId, symbol: SymbolId) -> Result<Option<Symbol<'a>>> {
        if !self.examined.contains_key(&member) {
            let defined = (self.link.read)(member)?.into_iter().filter(Symbol::is_defined);
            self.examined.insert(member, defined.map(|found| (found.name, found)).collect());
        }
        Ok(self.examined[&member].get(self.symbols[symbol].name).copied())
    }

    /// Whether the member initialises a variable that so far is only a common symbol.
    pub(super) fn initialises(&mut self, member: ObjectId, symbol: SymbolId) -> Result<bool> {
        Ok(self.definition(member, symbol)?.is_some_and(|found| {
            match (self.link.linker, ResolutionState::of(&found)) {
                (LinkerKind::Lld, ResolutionState::Defined) => true,
                (_, ResolutionState::Defined) | (LinkerKind::Ld64, ResolutionState::WeakDefined) => !found.function,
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

pub(crate) struct Resolution<'a> {
    /// In the order in which the linker takes definitions: of two weak ones, the earlier wins.
    pub(crate) loaded: Vec<(ObjectId, Cause<'a>)>,
    pub(crate) is_loaded: Vec<bool>,
    ids: HashMap<&'a [u8], SymbolId>,
    provided: Vec<bool>,
}

impl Resolution<'_> {
    pub(crate) fn provides(&self, name: &[u8]) -> bool {
        self.ids.get(name).is_some_and(|&id| self.provided[id])
    }
}
