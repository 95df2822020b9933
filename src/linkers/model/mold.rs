//! The model of how mold chooses archive members. mold decides who defines each name before it loads any member.
//!
//! Every definition on the command line has a rank. The best rank wins, and of two equals the earlier. Then each needed
//! symbol brings in its winner. As a result, a strong definition in a late library beats a weak one in an early
//! library, and a member that is loaded for another reason does not keep the winner out.
//!
//! A *model* simulates a linker, so that fatlink knows the loaded objects before the real link. `select` in `mod.rs`
//! calls `run` with a `SymbolTable`. Its `link.steps` are the inputs and options in command-line order, and its
//! *offers* are the entries of the archives' symbol indexes: each says that a member defines a name. `Referrer::Line`
//! means that the command line or a script needs a symbol.
//!
//! A *place* is a position on the command line, as an index into the link's steps.

use super::{
    Cause, LinkerKind, ObjectId, Referrer, ResolutionStep,
    symbol_table::{ResolutionState, SymbolId, SymbolTable},
};
use crate::base::{Result, Symbol};

/// From this version of mold on, an object on the command line ranks no higher than a member.
const ONE_RANK_SINCE: (u32, u32) = (2, 40);

/// The rank of a definition. The best rank comes first, and so compares as the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Strong,
    Weak,
    StrongInLibrary,
    WeakInLibrary,
    Common,
    CommonInLibrary,
}

impl Rank {
    fn of(symbol: &Symbol<'_>, in_library: bool) -> Self {
        match (ResolutionState::of(symbol), in_library) {
            (ResolutionState::Common, false) => Self::Common,
            (ResolutionState::Common, true) => Self::CommonInLibrary,
            (ResolutionState::WeakDefined, false) => Self::Weak,
            (ResolutionState::WeakDefined, true) => Self::WeakInLibrary,
            (_, false) => Self::Strong,
            (_, true) => Self::StrongInLibrary,
        }
    }
}

/// The file that holds a definition.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DefiningFile {
    /// A file that is part of the link whatever happens, such as an object on the command line.
    Present,
    Member(ObjectId),
    Shared(usize),
}

/// A definition's rank, its place on the command line, and its file.
type RankedDefinition = (Rank, usize, DefiningFile);

/// The best definitions of a symbol, among objects and members and among shared libraries.
#[derive(Clone, Copy, Default)]
struct BestDefinitions {
    object: Option<RankedDefinition>,
    shared: Option<RankedDefinition>,
    /// Whether members have been ranked too. That happens only once the symbol is needed.
    covers_members: bool,
    /// Whether an object on the command line defines the symbol, even if that definition is not the best.
    is_present: bool,
}

/// The state of the simulation, beyond the symbol table.
struct MoldResolver<'a, 'l, 't> {
    table: &'t mut SymbolTable<'a, 'l>,
    /// The best definitions of each symbol, by `SymbolId`.
    candidates: Vec<BestDefinitions>,
    /// Where each library first stands on the command line.
    places: Vec<usize>,
    /// Whether each shared library is part of the link. One under `--as-needed` is not until it is needed.
    shared_is_live: Vec<bool>,
    /// The symbols of the files whose references are still to be followed, with the next file last.
    pending: Vec<(Referrer, Vec<Symbol<'a>>)>,
    /// The hidden references that a shared library has won, and cannot satisfy.
    hidden: Vec<(SymbolId, Referrer)>,
    /// Whether a loaded file's definition now keeps members out, as it does once hidden references are reconsidered.
    favours_loaded: bool,
}

/// Loads into `table` the objects that the linker would load, in the order of the command line.
pub(super) fn run(table: &mut SymbolTable<'_, '_>) -> Result<()> {
    let link = table.link;
    let mut resolver = MoldResolver {
        table,
        candidates: Vec::new(),
        hidden: Vec::new(),
        favours_loaded: false,
        places: vec![usize::MAX; link.libraries.len()],
        shared_is_live: vec![false; link.shared.len()],
        pending: vec![(Referrer::Line, link.entry.into_iter().map(super::reference_to).collect())],
    };
    let mut seen = foldhash::HashSet::default();
    for (place, step) in link.steps.iter().enumerate() {
        link.loads(step).try_for_each(|(object, cause)| resolver.add_object(object, place, cause))?;
        match *step {
            ResolutionStep::Library { library, whole: false } => {
                resolver.places[library] = resolver.places[library].min(place)
            }
            // mold 1 ignores a library that it has seen, even if it is now wanted unconditionally.
            ResolutionStep::Shared { library, .. }
                if !seen.insert(library) && matches!(link.linker, LinkerKind::Mold(1, _)) => {}
            ResolutionStep::Shared { library, as_needed } => {
                resolver.add_candidates(&link.shared[library].symbols, place, DefiningFile::Shared(library));
                if !as_needed {
                    resolver.mark_shared(library);
                }
            }
            ResolutionStep::Undefined(name) | ResolutionStep::Extern(name) => {
                resolver.pending.push((Referrer::Line, vec![super::reference_to(name)]))
            }
            ResolutionStep::Assign { name, ref uses, .. } => {
                resolver.pending.push((Referrer::Line, uses.iter().copied().map(super::reference_to).collect()));
                let id = resolver.table.id(name);
                resolver.add_candidate(id, (Rank::Strong, 0, DefiningFile::Present));
            }
            _ => {}
        }
    }
    resolver.pending.reverse();
    resolver.follow_references()?;
    resolver.reconsider_hidden()?;
    sort_in_line_order(table);
    Ok(())
}

/// Sorts the loaded objects by where each one, or its library, first stands on the command line.
fn sort_in_line_order(table: &mut SymbolTable<'_, '_>) {
    let link = table.link;
    let mut places = vec![0; link.object_count];
    for (place, step) in link.steps.iter().enumerate().rev() {
        match *step {
            ResolutionStep::Object(object) => places[object] = place,
            ResolutionStep::Library { library, .. } => places[link.libraries[library].members.clone()].fill(place),
            _ => {}
        }
    }
    table.loaded.sort_by_key(|&(object, _)| (places[object], object));
}

impl<'a> MoldResolver<'a, '_, '_> {
    fn add_object(&mut self, object: ObjectId, place: usize, cause: Cause<'a>) -> Result<()> {
        let symbols = self.table.load(object, cause)?;
        self.add_candidates(&symbols, place, DefiningFile::Present);
        self.pending.push((Referrer::Object(object), symbols));
        Ok(())
    }

    fn add_candidates(&mut self, symbols: &[Symbol<'a>], place: usize, owner: DefiningFile) {
        for symbol in symbols.iter().filter(|symbol| symbol.is_defined()) {
            let id = self.table.id(symbol.name);
            let is_favoured = owner == DefiningFile::Present
                && matches!(self.table.link.linker, LinkerKind::Mold(major, minor) if (major, minor) < ONE_RANK_SINCE);
            self.add_candidate(id, (Rank::of(symbol, !is_favoured), place, owner));
        }
    }

    fn add_candidate(&mut self, id: SymbolId, candidate: RankedDefinition) {
        self.table.symbols[id].state = ResolutionState::Defined;
        let (_, _, file) = candidate;
        let candidates = self.candidates_for(id);
        candidates.is_present |= file == DefiningFile::Present;
        let best =
            if matches!(file, DefiningFile::Shared(_)) { &mut candidates.shared } else { &mut candidates.object };
        *best = best.iter().copied().chain([candidate]).min();
    }

    fn candidates_for(&mut self, id: SymbolId) -> &mut BestDefinitions {
        self.candidates.resize(self.table.symbols.len(), BestDefinitions::default());
        &mut self.candidates[id]
    }

    /// Makes a shared library part of the link, so that its references are followed.
    fn mark_shared(&mut self, library: usize) {
        if !std::mem::replace(&mut self.shared_is_live[library], true) {
            self.pending.push((Referrer::Shared(library), self.table.link.shared[library].symbols.clone()));
        }
    }

    /// Brings in the file with the winning definition of each pending reference, until none is left.
    fn follow_references(&mut self) -> Result<()> {
        while let Some((referrer, symbols)) = self.pending.pop() {
            let is_object = matches!(referrer, Referrer::Object(_));
            // In mold 1, a weak reference counts if it comes from a shared library. In later versions, one from an
            // object counts, but only to keep a shared library in the link.
            let is_version_1 = matches!(self.table.link.linker, LinkerKind::Mold(1, _));
            let is_reference = |symbol: &&Symbol<'_>| match ResolutionState::of(symbol) {
                ResolutionState::WeakUndefined => {
                    if is_version_1 {
                        !is_object
                    } else {
                        is_object
                    }
                }
                state => matches!(state, ResolutionState::Undefined | ResolutionState::Common),
            };
            for symbol in symbols.iter().filter(is_reference) {
                let id = if is_object { self.table.wrapped_id(symbol) } else { self.table.id(symbol.name) };
                match self.winner(id, symbol)? {
                    // A common symbol loads no member that merely has another common symbol.
                    Some((rank, ..)) if symbol.is_defined() && rank >= Rank::Common => {}
                    // An object's weak reference loads no member, nor does a symbol whose loaded definition is
                    // favoured.
                    Some((_, _, DefiningFile::Member(_)))
                        if (symbol.weak && is_object) || (self.favours_loaded && self.is_defined(id)) => {}
                    Some((_, _, DefiningFile::Member(member))) => self.load(member, id, referrer)?,
                    Some((_, _, DefiningFile::Shared(_))) if symbol.hidden => self.hidden.push((id, referrer)),
                    Some((_, _, DefiningFile::Shared(library))) => self.mark_shared(library),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn load(&mut self, member: ObjectId, id: SymbolId, referrer: Referrer) -> Result<()> {
        let symbols = self.table.load(member, Cause::Defines(self.table.symbols[id].name, referrer))?;
        self.pending.push((Referrer::Object(member), symbols));
        Ok(())
    }

    /// Decides the hidden references that a shared library has won a second time, as mold does since version 2. This
    /// time it leaves out the shared libraries, and favours the files that are loaded.
    fn reconsider_hidden(&mut self) -> Result<()> {
        if matches!(self.table.link.linker, LinkerKind::Mold(1, _)) {
            return Ok(());
        }
        while let Some((id, referrer)) = self.hidden.pop() {
            self.favours_loaded = true;
            if let Some((_, _, DefiningFile::Member(member))) = self.candidates[id].object
                && !self.is_defined(id)
            {
                self.load(member, id, referrer)?;
                self.follow_references()?;
            }
        }
        Ok(())
    }

    /// Whether an object on the command line or a loaded member defines the symbol.
    fn is_defined(&self, id: SymbolId) -> bool {
        self.candidates[id].is_present
            || self.table.offers_of(id).any(|position| self.table.is_loaded(self.table.offers[position].member))
    }

    /// Returns the best definition of a symbol on the whole line, members included.
    fn winner(&mut self, id: SymbolId, reference: &Symbol<'_>) -> Result<Option<RankedDefinition>> {
        let before = *self.candidates_for(id);
        if !before.covers_members {
            let offers: Vec<_> = self.table.offers_of(id).map(|position| self.table.offers[position]).collect();
            // A member is read only if its rank could make a difference.
            if let [only] = &offers[..]
                && before.object.is_none()
                && before.shared.is_none()
                && !reference.is_defined()
            {
                return Ok(Some((Rank::StrongInLibrary, 0, DefiningFile::Member(only.member))));
            }
            self.candidates[id].covers_members = true;
            for offer in offers {
                let place = self.places[offer.library];
                let owner = DefiningFile::Member(offer.member);
                if self.candidates[id].object.is_none_or(|best| (Rank::StrongInLibrary, place, owner) < best)
                    && let Some(symbol) = self.table.definition(offer.member, id)?
                {
                    self.add_candidate(id, (Rank::of(&symbol, true), place, owner));
                }
            }
        }
        let BestDefinitions { object, shared, .. } = self.candidates[id];
        Ok(object.into_iter().chain(shared).min())
    }
}
