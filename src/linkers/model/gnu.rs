//! GNU ld, gold and link.exe search a library when they reach it.
//!
//! They walk its index, load each member that defines a symbol undefined at that moment, and walk again until nothing
//! new is needed. Then the library is forgotten, unless it is in a group, which is searched over and over. link.exe
//! reads all objects first, and then treats all libraries as one group.
//!
//! Walking a whole index again for each member would take quadratic time. So each library has the set of its index
//! positions whose symbols are wanted, and a walk visits only those.

use std::{collections::BTreeSet, ops::Range};

use foldhash::HashMap;

use super::{
    Cause, LinkerKind, ObjectId, Referrer, ResolutionStep,
    symbol_table::{ResolutionState, SymbolId, SymbolTable},
};
use crate::base::{Result, Symbol, SymbolState};

struct GnuResolver<'a, 'l, 't> {
    table: &'t mut SymbolTable<'a, 'l>,
    linker: LinkerKind,
    /// Positions in `SymbolTable::offers`.
    wanted: BTreeSet<usize>,
    /// Counts the times that a symbol became undefined. A search is repeated if it raised this.
    undefined_count: usize,
    shared_loaded: Vec<bool>,
    /// The number of index entries that the current search has walked over.
    clock: usize,
    /// From when to when in this search a symbol that is now common had a definition.
    defined_at: HashMap<SymbolId, Range<usize>>,
    /// gold loads no member for a file's reference to these, but does for `-u`.
    assigned: BTreeSet<SymbolId>,
}

pub(super) fn run(table: &mut SymbolTable<'_, '_>) -> Result<()> {
    let link = table.link;
    let shared_loaded = vec![false; link.shared.len()];
    let mut resolver = GnuResolver {
        table,
        linker: link.linker,
        wanted: BTreeSet::new(),
        undefined_count: 0,
        shared_loaded,
        assigned: BTreeSet::new(),
        clock: 0,
        defined_at: HashMap::default(),
    };
    link.entry.iter().chain(&link.exports).for_each(|name| resolver.require(name));
    if link.linker == LinkerKind::Gold {
        // gold knows every assignment before it reads the first file.
        let assignments = || {
            link.steps.iter().filter_map(|step| {
                if let ResolutionStep::Assign { name, uses, .. } = step { Some((*name, uses)) } else { None }
            })
        };
        resolver.assigned = assignments().map(|(name, _)| resolver.table.id(name)).collect();
        assignments().flat_map(|(_, uses)| uses).for_each(|name| resolver.use_in_script(name));
    }
    if link.linker != LinkerKind::LinkExe {
        resolver.walk(&link.steps)?;
        return resolver.walk_again_after_lto();
    }
    let (libraries, objects): (Vec<_>, Vec<_>) =
        link.steps.iter().cloned().partition(|step| matches!(step, ResolutionStep::Library { whole: false, .. }));
    resolver.walk(&objects)?;
    loop {
        let before = resolver.undefined_count;
        resolver.walk(&libraries)?;
        if resolver.undefined_count == before {
            for (_, fallback) in
                link.alternates.iter().filter(|(name, _)| resolver.is_undefined(name)).collect::<Vec<_>>()
            {
                resolver.require(fallback);
            }
        }
        if resolver.undefined_count == before {
            return Ok(());
        }
    }
}

impl<'a> GnuResolver<'a, '_, '_> {
    fn walk(&mut self, steps: &[ResolutionStep<'a>]) -> Result<()> {
        let mut groups = Vec::new();
        let mut position = 0;
        // A group that is still open ends with the line.
        while position < steps.len() || !groups.is_empty() {
            match steps.get(position).unwrap_or(&ResolutionStep::EndGroup) {
                ResolutionStep::StartGroup => groups.push((position, self.undefined_count)),
                ResolutionStep::EndGroup => {
                    if let Some((start, _)) = groups.pop().filter(|&(_, before)| before != self.undefined_count) {
                        position = start;
                        continue;
                    }
                }
                step => self.take(step)?,
            }
            position += 1;
        }
        Ok(())
    }

    /// After link-time optimisation, GNU ld goes once more through the line, from the first file that took part in it.
    /// So a link with libraries in the wrong order can succeed.
    fn walk_again_after_lto(&mut self) -> Result<()> {
        let (link, table) = (self.table.link, &*self.table);
        let is_open =
            |&position: &usize| table.symbols[table.offers[position].symbol].state == ResolutionState::Undefined;
        if self.linker == LinkerKind::Gold || !self.wanted.iter().any(is_open) {
            return Ok(());
        }
        let took_part = |object| table.is_loaded(object) && (link.is_lto)(object);
        let first = link.steps.iter().position(|step| match *step {
            ResolutionStep::Object(object) => took_part(object),
            ResolutionStep::Library { library, .. } => link.libraries[library].members.clone().any(took_part),
            _ => false,
        });
        first.map_or(Ok(()), |first| self.walk(&link.steps[first..]))
    }

    fn take(&mut self, step: &ResolutionStep<'a>) -> Result<()> {
        self.table.link.loads(step).try_for_each(|(object, cause)| self.load(object, cause))?;
        match *step {
            ResolutionStep::Library { library, whole: false } => self.search(library)?,
            ResolutionStep::Shared { library, as_needed } => self.add_shared(library, as_needed),
            ResolutionStep::Undefined(name) => self.require(name),
            ResolutionStep::Extern(name) => self.use_in_script(name),
            ResolutionStep::Assign { name, ref uses, provide }
                if self.linker != LinkerKind::Gold && (!provide || self.is_undefined(name)) =>
            {
                for name in uses {
                    let id = self.table.wrapped_id(&super::reference_to(name));
                    self.use_in_script(self.table.symbols[id].name);
                }
                // Until the layout is done, a file's definition or common symbol overrides it.
                let id = self.table.id(name);
                self.table.symbols[id].state = ResolutionState::WeakDefined;
            }
            _ => {}
        }
        Ok(())
    }

    fn search(&mut self, library: usize) -> Result<()> {
        let index = self.table.offers_in(library);
        // GNU ld does not return, within one search, to an entry whose symbol it has found defined. That matters if the
        // symbol is then overridden by a common one.
        self.defined_at = HashMap::default();
        let mut passed_over = Vec::new();
        for pass in 0.. {
            let before = self.progress();
            let mut cursor = index.start;
            while let Some(&position) = self.wanted.range(cursor..index.end).next() {
                self.wanted.remove(&position);
                cursor = position + 1;
                let offer = self.table.offers[position];
                self.clock = pass * index.len() + position - index.start + 1;
                let last_visit = self.clock.saturating_sub(index.len());
                if self
                    .defined_at
                    .get(&offer.symbol)
                    .is_some_and(|span| span.start < last_visit && last_visit <= span.end)
                {
                    passed_over.push(position);
                    continue;
                }
                let info = &self.table.symbols[offer.symbol];
                let needed = match info.state {
                    ResolutionState::Undefined => {
                        !(self.assigned.contains(&offer.symbol) && (info.referenced || info.needed_by_shared))
                    }
                    ResolutionState::Common => {
                        self.linker == LinkerKind::Bfd && self.table.initialises(offer.member, offer.symbol)?
                    }
                    _ => false,
                };
                if needed && self.table.is_loaded(offer.member) && self.linker == LinkerKind::Bfd {
                    // The linker loads it a second time, and looks no further.
                    self.raise(offer.symbol, ResolutionState::WeakDefined, Referrer::Line);
                } else if needed {
                    self.load(offer.member, self.table.because_of(offer.symbol))?;
                }
            }
            if self.progress() == before {
                break;
            }
        }
        self.wanted.extend(passed_over);
        Ok(())
    }

    /// A library is walked again if this has grown.
    fn progress(&self) -> usize {
        if self.linker == LinkerKind::Gold { self.table.loaded.len() } else { self.undefined_count }
    }

    fn load(&mut self, object: ObjectId, cause: Cause<'a>) -> Result<()> {
        for symbol in self.table.load(object, cause)? {
            let id = self.table.wrapped_id(&symbol);
            let info = &mut self.table.symbols[id];
            // A weak definition in COFF is only a fallback, so the search for a real one goes on.
            let new = if symbol.weak && self.linker == LinkerKind::MinGwBfd {
                ResolutionState::WeakUndefined
            } else {
                ResolutionState::of(&symbol)
            };
            info.hidden |= symbol.hidden && self.linker == LinkerKind::Bfd;
            if self.linker == LinkerKind::Gold {
                // gold counts an object's first reference, weak or not, and none from a shared library.
                self.undefined_count +=
                    usize::from(!info.referenced && info.state.max(new) <= ResolutionState::Undefined);
                info.referenced = true;
            }
            info.referenced |= new == ResolutionState::Undefined;
            if info.state == ResolutionState::Shared && info.hidden {
                info.state = ResolutionState::Unseen;
            }
            if !(info.state == ResolutionState::Shared && new == ResolutionState::Common && !info.yields_to_common) {
                self.raise(id, new, Referrer::Object(object));
            }
        }
        Ok(())
    }

    fn add_shared(&mut self, library: usize, as_needed: bool) {
        let link = self.table.link;
        let shared = &link.shared[library];
        let loaded = || link.shared.iter().zip(&self.shared_loaded).filter(|(_, loaded)| **loaded).map(|pair| pair.0);
        if loaded().any(|other| other.soname == shared.soname) {
            return;
        }
        // GNU ld forgets a library that is not needed where it stands, with its definitions and its references.
        if as_needed && self.linker == LinkerKind::Bfd {
            let comes_anyway = loaded().any(|other| other.needs.iter().any(|&name| Some(name) == shared.soname));
            let is_needed = |symbol: &Symbol<'a>| {
                self.table.find(symbol.name).filter(|&id| self.shared_defines(id, symbol)).is_some_and(|id| {
                    let info = &self.table.symbols[id];
                    info.referenced || (info.needed_by_shared && !comes_anyway)
                })
            };
            if !shared.symbols.iter().any(is_needed) {
                return;
            }
        }
        self.shared_loaded[library] = true;
        for symbol in &shared.symbols {
            let id = self.table.wrapped_id(symbol);
            if symbol.state == SymbolState::Undefined {
                self.table.symbols[id].needed_by_shared |= !symbol.weak || self.linker == LinkerKind::Gold;
                // gold lets no shared library turn a weak reference into a strong one.
                if self.linker != LinkerKind::Gold || self.table.symbols[id].state == ResolutionState::Unseen {
                    self.raise(id, ResolutionState::of(symbol), Referrer::Shared(library));
                }
            } else if self.shared_defines(id, symbol) {
                self.table.symbols[id].state = ResolutionState::Shared;
                self.table.symbols[id].yields_to_common = symbol.weak || symbol.function;
            }
        }
    }

    /// Whether a shared library's symbol becomes the definition.
    fn shared_defines(&self, id: SymbolId, symbol: &Symbol<'a>) -> bool {
        let info = &self.table.symbols[id];
        let beats_common = info.state == ResolutionState::Common && !symbol.weak && !symbol.function;
        symbol.is_defined() && !info.hidden && (info.state < ResolutionState::Shared || beats_common)
    }

    fn is_undefined(&self, name: &[u8]) -> bool {
        let state = self.table.find(name).map(|id| self.table.symbols[id].state);
        matches!(state, Some(ResolutionState::Undefined | ResolutionState::WeakUndefined))
    }

    fn use_in_script(&mut self, name: &'a [u8]) {
        let id = self.table.id(name);
        // In GNU ld a script does not turn a weak reference into a strong one.
        let counts = if self.linker == LinkerKind::Gold {
            !self.assigned.contains(&id)
        } else {
            self.table.symbols[id].state == ResolutionState::Unseen
        };
        if counts {
            self.require(name);
        }
    }

    fn require(&mut self, name: &'a [u8]) {
        let id = self.table.id(name);
        self.raise(id, ResolutionState::Undefined, Referrer::Line);
    }

    fn raise(&mut self, id: SymbolId, new: ResolutionState, referrer: Referrer) {
        let info = &mut self.table.symbols[id];
        if new <= info.state {
            return;
        }
        let old = std::mem::replace(&mut info.state, new);
        match (self.linker, old, new) {
            (LinkerKind::Bfd, _, ResolutionState::WeakDefined) if old < ResolutionState::Shared => {
                self.defined_at.entry(id).or_default().start = self.clock
            }
            (LinkerKind::Bfd, ResolutionState::Shared | ResolutionState::WeakDefined, ResolutionState::Common) => {
                self.defined_at.entry(id).or_default().end = self.clock
            }
            _ => {}
        }
        if matches!(new, ResolutionState::Undefined | ResolutionState::Common) {
            info.referrer = referrer;
            self.undefined_count += usize::from(
                self.linker != LinkerKind::Gold
                    && (new == ResolutionState::Undefined || old == ResolutionState::Unseen),
            );
            self.wanted.extend(self.table.offers_of(id));
        }
    }
}
