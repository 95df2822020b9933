//! The model of how GNU ld, gold and link.exe choose archive members. They search a library when they reach it.
//!
//! They walk the library's index, load each member that defines a symbol undefined at that moment, and walk again until
//! nothing new is needed. Then the library is forgotten, unless it is in a group, which is searched over and over.
//! link.exe reads all objects first, and then treats all libraries as one group.
//!
//! Walking a whole index again for each member would take quadratic time. The model therefore keeps the set of index
//! positions whose symbols are wanted, and a walk visits only those.
//!
//! A *model* simulates a linker, so that fatlink knows the loaded objects before the real link. `select` in `mod.rs`
//! calls `run` with a `SymbolTable`. Its `link.steps` are the inputs and options in command-line order, and its
//! *offers* are the entries of the archives' symbol indexes: each says that a member defines a name. `Referrer::Line`
//! means that the command line or a script needs a symbol.
//!
//! `LinkerKind::Bfd` is GNU ld for ELF, and `MinGwBfd` for Windows. A *group* is `--start-group` … `--end-group`.

use std::{collections::BTreeSet, ops::Range};

use foldhash::HashMap;

use super::{
    Cause, LinkerKind, ObjectId, Referrer, ResolutionStep,
    symbol_table::{ArchiveSymbol, ResolutionState, SymbolId, SymbolTable},
};
use crate::base::{Result, Symbol, SymbolState};

/// The state of the simulation, beyond the symbol table.
struct GnuResolver<'a, 'l, 't> {
    table: &'t mut SymbolTable<'a, 'l>,
    linker: LinkerKind,
    /// The positions in `SymbolTable::offers` of the index entries whose symbols have become undefined or common.
    wanted: BTreeSet<usize>,
    /// How many times a symbol has become undefined. A search is repeated if it has raised this count.
    undefined_count: usize,
    /// Whether each shared library has joined the link.
    shared_loaded: Vec<bool>,
    /// The number of index entries that the current search has walked over.
    clock: usize,
    /// For a symbol that had a definition and is now common, the span of `clock` during which it had the definition.
    defined_at: HashMap<SymbolId, Range<usize>>,
    /// The symbols that scripts assign to, which are collected only for gold. gold loads no member for a file's
    /// reference to one of them, but does for `-u`.
    assigned: BTreeSet<SymbolId>,
}

/// Loads into `table` the objects that the linker would load, in its order.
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
        resolver.read_assignments_first();
    }
    if link.linker == LinkerKind::LinkExe {
        return resolver.walk_as_link_exe();
    }
    resolver.walk(&link.steps)?;
    resolver.walk_again_after_lto()
}

impl<'a> GnuResolver<'a, '_, '_> {
    /// Enters the assignments of all scripts, which gold knows before it reads the first file.
    fn read_assignments_first(&mut self) {
        let link = self.table.link;
        let assignments = || {
            link.steps.iter().filter_map(|step| {
                if let ResolutionStep::Assign { name, uses, .. } = step { Some((*name, uses)) } else { None }
            })
        };
        self.assigned = assignments().map(|(name, _)| self.table.id(name)).collect();
        assignments().flat_map(|(_, uses)| uses).for_each(|name| self.use_in_script(name));
    }

    /// Reads all objects, and then searches all libraries until nothing new is needed. The fallbacks of
    /// `/alternatename` are tried only once the libraries have nothing more to give.
    fn walk_as_link_exe(&mut self) -> Result<()> {
        let link = self.table.link;
        let (libraries, objects): (Vec<_>, Vec<_>) =
            link.steps.iter().cloned().partition(|step| matches!(step, ResolutionStep::Library { whole: false, .. }));
        self.walk(&objects)?;
        loop {
            let before = self.undefined_count;
            self.walk(&libraries)?;
            if self.undefined_count == before {
                let unresolved: Vec<_> = link.alternates.iter().filter(|(name, _)| self.is_undefined(name)).collect();
                for (_, fallback) in unresolved {
                    self.require(fallback);
                }
            }
            if self.undefined_count == before {
                return Ok(());
            }
        }
    }

    /// Takes the steps in order, and repeats each group for as long as it makes new symbols undefined.
    fn walk(&mut self, steps: &[ResolutionStep<'a>]) -> Result<()> {
        let mut groups = Vec::new();
        let mut position = 0;
        // A group that is still open ends with the command line.
        while position < steps.len() || !groups.is_empty() {
            match steps.get(position).unwrap_or(&ResolutionStep::EndGroup) {
                ResolutionStep::StartGroup => groups.push((position, self.undefined_count)),
                ResolutionStep::EndGroup => {
                    if let Some((start, _)) = groups.pop().filter(|&(_, before)| before != self.undefined_count) {
                        position = start;
                        continue;
                    }
                }
                step => self.take_step(step)?,
            }
            position += 1;
        }
        Ok(())
    }

    /// Models GNU ld's second pass. After link-time optimisation, it goes through the command line once more, from the
    /// first file that took part in the optimisation. A link with libraries in the wrong order can therefore succeed.
    fn walk_again_after_lto(&mut self) -> Result<()> {
        let link = self.table.link;
        let table = &*self.table;
        let is_undefined =
            |&position: &usize| table.symbols[table.offers[position].symbol].state == ResolutionState::Undefined;
        if self.linker == LinkerKind::Gold || !self.wanted.iter().any(is_undefined) {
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

    fn take_step(&mut self, step: &ResolutionStep<'a>) -> Result<()> {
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
                // Until the layout is done, a file's definition or common symbol overrides the assignment, as it would
                // a weak definition.
                let id = self.table.id(name);
                self.table.symbols[id].state = ResolutionState::WeakDefined;
            }
            _ => {}
        }
        Ok(())
    }

    /// Searches a library's index, pass after pass, and loads the members that are needed.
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
                if self.was_defined_at_last_visit(offer.symbol, index.len()) {
                    passed_over.push(position);
                    continue;
                }
                let needed = self.needs_member(offer)?;
                if needed && self.table.is_loaded(offer.member) && self.linker == LinkerKind::Bfd {
                    // GNU ld loads the member a second time, and looks no further for the symbol.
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

    /// Whether a symbol that is now common had a definition when the previous pass came by this entry of the index.
    fn was_defined_at_last_visit(&self, symbol: SymbolId, index_length: usize) -> bool {
        let last_visit = self.clock.saturating_sub(index_length);
        self.defined_at.get(&symbol).is_some_and(|span| span.start < last_visit && last_visit <= span.end)
    }

    /// Decides whether an entry of a library's index makes the linker load its member.
    fn needs_member(&mut self, offer: ArchiveSymbol) -> Result<bool> {
        let info = &self.table.symbols[offer.symbol];
        let is_needed_by_a_file = info.referenced || info.needed_by_shared;
        Ok(match info.state {
            // gold lets a script's assignment satisfy a file's reference.
            ResolutionState::Undefined if is_needed_by_a_file && self.assigned.contains(&offer.symbol) => false,
            ResolutionState::Undefined => true,
            // Only GNU ld for ELF replaces a common symbol with a member's initialised variable.
            ResolutionState::Common if self.linker == LinkerKind::Bfd => {
                self.table.initialises(offer.member, offer.symbol)?
            }
            // A weak reference loads no member, and a symbol with a definition needs none.
            _ => false,
        })
    }

    /// Returns the count by which the linker decides to walk a library again: it does so if the count has grown.
    fn progress(&self) -> usize {
        if self.linker == LinkerKind::Gold { self.table.loaded.len() } else { self.undefined_count }
    }

    /// Loads an object, and enters its definitions and references.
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
                if !info.referenced && info.state.max(new) <= ResolutionState::Undefined {
                    self.undefined_count += 1;
                }
                info.referenced = true;
            }
            info.referenced |= new == ResolutionState::Undefined;
            // A shared library cannot define a hidden symbol.
            if info.state == ResolutionState::Shared && info.hidden {
                info.state = ResolutionState::Unseen;
            }
            let shared_definition_stays =
                info.state == ResolutionState::Shared && new == ResolutionState::Common && !info.yields_to_common;
            if !shared_definition_stays {
                self.raise(id, new, Referrer::Object(object));
            }
        }
        Ok(())
    }

    /// Enters the symbols of a shared library, unless a library with the same soname is in the link already.
    fn add_shared(&mut self, library: usize, as_needed: bool) {
        let link = self.table.link;
        let shared = &link.shared[library];
        let loaded = || link.shared.iter().zip(&self.shared_loaded).filter(|(_, loaded)| **loaded).map(|pair| pair.0);
        if loaded().any(|other| other.soname == shared.soname) {
            return;
        }
        // GNU ld forgets a library that is not needed where it stands, with its definitions and its references.
        if as_needed && self.linker == LinkerKind::Bfd {
            let is_dependency_of_loaded =
                loaded().any(|other| other.needs.iter().any(|&name| Some(name) == shared.soname));
            let is_needed = |symbol: &Symbol<'a>| {
                self.table.find(symbol.name).filter(|&id| self.shared_defines(id, symbol)).is_some_and(|id| {
                    let info = &self.table.symbols[id];
                    info.referenced || (info.needed_by_shared && !is_dependency_of_loaded)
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

    /// Enters a script's reference to a symbol.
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

    /// Enters a reference that the command line itself makes, as with `-u`.
    fn require(&mut self, name: &'a [u8]) {
        let id = self.table.id(name);
        self.raise(id, ResolutionState::Undefined, Referrer::Line);
    }

    /// Moves a symbol to the state `new`, unless its state is already as strong. If the symbol is now undefined or
    /// common, the index entries that name it become wanted.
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
            if self.linker != LinkerKind::Gold && (new == ResolutionState::Undefined || old == ResolutionState::Unseen)
            {
                self.undefined_count += 1;
            }
            self.wanted.extend(self.table.offers_of(id));
        }
    }
}
