//! The model of how lld chooses archive members, for ELF, COFF and Mach-O. lld remembers every library.
//!
//! A member's symbols enter the table as lazy ones, the first member to offer a name keeps it, and a reference loads
//! that member whether it comes before or after the library. For ELF and Mach-O the member is read on the spot, so
//! loading goes depth first. For COFF it joins a queue behind the files on the command line.
//!
//! A *model* simulates a linker, so that fatlink knows the loaded objects before the real link. `select` in `mod.rs`
//! calls `run` with a `SymbolTable`. Its `link.steps` are the inputs and options in command-line order, and its
//! *offers* are the entries of the archives' symbol indexes: each says that a member defines a name. `Referrer::Line`
//! means that the command line or a script needs a symbol.
//!
//! `LinkerKind::Lld` is lld for ELF, `LldLink` for COFF and `Ld64Lld` for Mach-O.

use std::collections::VecDeque;

use wildmatch::WildMatch;

use super::{
    Cause, LinkerKind, ObjectId, Referrer, ResolutionStep,
    symbol_table::{ResolutionState, SymbolId, SymbolTable},
};
use crate::base::{Result, Symbol};

/// The state of the simulation, beyond the symbol table.
struct LldResolver<'a, 'l, 't> {
    table: &'t mut SymbolTable<'a, 'l>,
    linker: LinkerKind,
    /// The references that have not been looked at yet, with the next one last. This stack takes the place of
    /// recursion, because a chain of members may be long.
    references: Vec<(Symbol<'a>, Referrer)>,
    /// The members that lld-link has decided to load and has not read yet.
    queue: VecDeque<(ObjectId, Cause<'a>)>,
}

/// Loads into `table` the objects that the linker would load, in its order.
pub(super) fn run(table: &mut SymbolTable<'_, '_>) -> Result<()> {
    let link = table.link;
    let mut resolver = LldResolver { table, linker: link.linker, references: Vec::new(), queue: VecDeque::new() };
    for step in &link.steps {
        if let ResolutionStep::Undefined(name) | ResolutionStep::Extern(name) = step {
            resolver.require(name)?;
        }
    }
    let mut sonames = Vec::new();
    for step in &link.steps {
        link.loads(step).try_for_each(|(object, cause)| resolver.load_now(object, cause))?;
        match *step {
            ResolutionStep::Library { library, whole: false } => resolver.add_library(library)?,
            ResolutionStep::Shared { library, .. } if !sonames.contains(&link.shared[library].soname) => {
                sonames.push(link.shared[library].soname);
                resolver.add_shared(library)?;
            }
            ResolutionStep::EndOfLine => resolver.drain_queue()?,
            _ => {}
        }
    }
    resolver.drain_queue()?;
    link.entry.into_iter().chain(link.exports.iter().copied()).try_for_each(|name| resolver.require(name))?;
    resolver.drain_queue()?;
    resolver.match_globs()?;
    resolver.follow_assignments()?;
    resolver.follow_fallbacks()?;
    resolver.follow_wraps()
}

impl<'a> LldResolver<'a, '_, '_> {
    /// Loads an object, and follows its references.
    fn load_now(&mut self, object: ObjectId, cause: Cause<'a>) -> Result<()> {
        self.read(object, cause)?;
        self.follow_references()
    }

    /// Enters an object's definitions, and notes its references for `follow_references`.
    fn read(&mut self, object: ObjectId, cause: Cause<'a>) -> Result<()> {
        let first = self.references.len();
        for symbol in self.table.load(object, cause)? {
            // For COFF, definitions are not entered first but in their turn.
            if symbol.is_defined() && self.linker != LinkerKind::LldLink {
                self.define(&symbol);
            } else {
                self.references.push((symbol, Referrer::Object(object)));
            }
        }
        self.references[first..].reverse();
        Ok(())
    }

    fn define(&mut self, symbol: &Symbol<'a>) {
        let id = self.table.id(symbol.name);
        let info = &mut self.table.symbols[id];
        info.state = info.state.max(ResolutionState::of(symbol)).max(ResolutionState::WeakDefined);
        info.lazy = None;
    }

    /// Takes the pending references one by one, and extracts the lazy member of each strong one.
    fn follow_references(&mut self) -> Result<()> {
        while let Some((symbol, referrer)) = self.references.pop() {
            // COFF's weak reference has a fallback like a weak definition, and keeps members out as well.
            if self.linker == LinkerKind::LldLink && (symbol.is_defined() || symbol.weak) {
                self.define(&symbol);
                continue;
            }
            let id = self.table.id(symbol.name);
            let info = &mut self.table.symbols[id];
            let is_elf = self.linker == LinkerKind::Lld;
            // On Mach-O, a weak reference loads a member like any other.
            let new = if self.linker == LinkerKind::Ld64Lld {
                ResolutionState::Undefined
            } else {
                ResolutionState::of(&symbol)
            };
            let from_shared = matches!(referrer, Referrer::Shared(_));
            info.hidden |= symbol.hidden && is_elf;
            let sets_state = match info.state {
                ResolutionState::Unseen => true,
                // A shared library cannot define a hidden symbol.
                ResolutionState::Shared => info.hidden,
                // A shared library has no say in whether a reference is weak.
                ResolutionState::WeakUndefined => {
                    new == ResolutionState::Undefined && (!from_shared || info.lazy.is_some())
                }
                ResolutionState::Undefined => is_elf && !from_shared && !info.referenced,
                _ => false,
            };
            if !from_shared && (!symbol.weak || !info.referenced) {
                info.weakly_bound = symbol.weak;
            }
            info.referenced |= !from_shared;
            if sets_state {
                info.state = new;
                info.referrer = referrer;
            }
            if new == ResolutionState::Undefined
                && let Some(member) = info.lazy
            {
                self.extract(member, id)?;
            }
        }
        Ok(())
    }

    /// Loads `member` for the sake of `symbol`. lld-link only queues a member of an archive.
    fn extract(&mut self, member: ObjectId, symbol: SymbolId) -> Result<()> {
        let cause = self.table.because_of(symbol);
        let in_archive =
            || self.table.link.libraries.iter().all(|library| library.is_archive || !library.members.contains(&member));
        if self.linker == LinkerKind::LldLink && in_archive() {
            // The symbol stays lazy, so that no later library is asked for it.
            self.table.symbols[symbol].lazy = Some(member);
            self.queue.push_back((member, cause));
            return Ok(());
        }
        self.read(member, cause)
    }

    fn drain_queue(&mut self) -> Result<()> {
        while let Some((member, cause)) = self.queue.pop_front() {
            self.load_now(member, cause)?;
        }
        Ok(())
    }

    /// Enters a library's index. A member is loaded if one of its symbols is needed now. Its other symbols become lazy,
    /// unless they are defined or lazy already.
    fn add_library(&mut self, library: usize) -> Result<()> {
        for position in self.table.offers_in(library) {
            let offer = self.table.offers[position];
            let info = &self.table.symbols[offer.symbol];
            if self.table.is_loaded(offer.member) || info.lazy.is_some() {
                continue;
            }
            // On Mach-O, a member overrides a dynamic library's weak definition.
            let overrides =
                self.linker == LinkerKind::Ld64Lld && info.state == ResolutionState::Shared && info.yields_to_common;
            let state = info.state;
            let referenced = info.referenced;
            let needed = match state {
                ResolutionState::Undefined => true,
                // A member replaces a common symbol only under `--fortran-common`.
                ResolutionState::Common => {
                    self.table.link.fortran_common && self.table.initialises(offer.member, offer.symbol)?
                }
                _ => overrides && referenced,
            };
            if needed {
                self.extract(offer.member, offer.symbol)?;
                self.follow_references()?;
            } else if state < ResolutionState::Undefined || overrides {
                let info = &mut self.table.symbols[offer.symbol];
                info.lazy = Some(offer.member);
                info.state = info.state.min(ResolutionState::WeakUndefined);
            }
        }
        Ok(())
    }

    /// Enters the symbols of a shared library. Its references can load members too.
    fn add_shared(&mut self, library: usize) -> Result<()> {
        for symbol in &self.table.link.shared[library].symbols {
            if !symbol.is_defined() {
                self.references.push((*symbol, Referrer::Shared(library)));
                self.follow_references()?;
                continue;
            }
            let id = self.table.id(symbol.name);
            let info = &mut self.table.symbols[id];
            // Only on ELF does a shared library's definition replace a lazy member.
            let lazy_stays = info.lazy.is_some() && self.linker != LinkerKind::Lld;
            if info.state < ResolutionState::Shared && !info.hidden && !lazy_stays {
                info.weakly_bound = info.state == ResolutionState::WeakUndefined
                    || (info.state == ResolutionState::Unseen && info.lazy.is_none() && symbol.weak);
                info.state = ResolutionState::Shared;
                info.lazy = None;
                info.yields_to_common = symbol.weak;
            } else if info.state == ResolutionState::Shared {
                info.yields_to_common &= symbol.weak;
            }
        }
        Ok(())
    }

    /// Enters a reference that the command line itself makes, as with `-u`.
    fn require(&mut self, name: &'a [u8]) -> Result<()> {
        self.references.push((super::reference_to(name), Referrer::Line));
        self.follow_references()
    }

    fn state(&self, name: &[u8]) -> ResolutionState {
        self.table.find(name).map_or(ResolutionState::Unseen, |id| self.table.symbols[id].state)
    }

    /// Loads the members whose lazy symbols match an `--undefined-glob`.
    fn match_globs(&mut self) -> Result<()> {
        for glob in self.table.link.globs.iter().map(|glob| WildMatch::new(glob)) {
            let lazy = self.table.symbols.iter().filter(|info| info.lazy.is_some()).map(|info| info.name);
            let names: Vec<_> = lazy.filter(|name| glob.matches(&String::from_utf8_lossy(name))).collect();
            names.into_iter().try_for_each(|name| self.require(name))?;
        }
        Ok(())
    }

    /// Follows the symbols that scripts use in assignments. lld makes the assignments after it has read all files, so
    /// they keep no member out. A `PROVIDE` comes last, and counts only if its name is needed and no object defines it.
    fn follow_assignments(&mut self) -> Result<()> {
        let lacks_definition = ResolutionState::WeakUndefined..=ResolutionState::Shared;
        for is_provide_pass in [false, true] {
            for step in &self.table.link.steps {
                if let ResolutionStep::Assign { name, uses, provide } = step
                    && *provide == is_provide_pass
                    && (!provide || lacks_definition.contains(&self.state(name)))
                {
                    uses.iter().try_for_each(|name| self.require(name))?;
                }
            }
        }
        Ok(())
    }

    /// Looks for the `/alternatename` fallback of each name that is still undefined, until no more members load.
    fn follow_fallbacks(&mut self) -> Result<()> {
        while self.linker == LinkerKind::LldLink {
            let before = self.table.loaded.len();
            let alternates =
                self.table.link.alternates.iter().filter(|(name, _)| self.state(name) == ResolutionState::Undefined);
            let names: Vec<_> = alternates.map(|&(_, fallback)| fallback).collect();
            names.into_iter().try_for_each(|name| self.require(name))?;
            self.drain_queue()?;
            if self.table.loaded.len() == before {
                break;
            }
        }
        Ok(())
    }

    /// Loads the members that `--wrap` needs: `__wrap_NAME` if NAME is known, and NAME if `__real_NAME` is known. lld
    /// redirects references only at the end, so the wrapped definition is loaded even if nothing calls it.
    fn follow_wraps(&mut self) -> Result<()> {
        for wrap in &self.table.link.wraps {
            for (trigger, needed) in [(wrap.name, wrap.wrapper), (wrap.real, wrap.name)] {
                let [wrapped, trigger] = [wrap.name, trigger].map(|name| self.table.id(name));
                let [wrapped, trigger] = [wrapped, trigger].map(|id| &self.table.symbols[id]);
                let is_weak = matches!(wrapped.state, ResolutionState::WeakUndefined | ResolutionState::WeakDefined)
                    || (wrapped.state == ResolutionState::Shared && wrapped.weakly_bound);
                if (trigger.state != ResolutionState::Unseen || trigger.lazy.is_some()) && !is_weak {
                    self.require(needed)?;
                }
            }
        }
        self.drain_queue()
    }
}
