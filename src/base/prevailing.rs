//! Decides which of several definitions of one symbol a linker takes, which LLVM calls the *prevailing* one.
//!
//! lld, nvlink and LLVM's LTO agree on the rule: the strongest definition prevails, and of equally strong ones the
//! first.
//!
//! A caller adds the symbols of each file to a `Prevailing` in link order, and then asks it which file won a name.

use foldhash::HashMap;

use super::{Symbol, SymbolState};

/// How firmly a definition holds its name, from the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Strength {
    /// A weak or link-once definition, such as an inline function or a default that may be overridden.
    Weak,
    /// A tentative definition. A linker gives the name the largest size of all its common definitions.
    Common,
    Strong,
}

/// What a linker does when it meets a second definition of a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precedence {
    EarlierPrevails,
    LaterPrevails,
    /// Both definitions are strong, which the linker reports as an error unless they are in one COMDAT group.
    Duplicate,
}

impl Strength {
    /// Returns the strength of a symbol's definition, or `None` if the symbol is only a reference.
    pub(crate) fn of(symbol: &Symbol<'_>) -> Option<Self> {
        match symbol.state {
            SymbolState::Undefined => None,
            SymbolState::Common => Some(Self::Common),
            SymbolState::Defined if symbol.weak => Some(Self::Weak),
            SymbolState::Defined => Some(Self::Strong),
        }
    }

    /// Compares a definition of this strength with one that comes later in the link.
    pub(crate) fn against_later(self, later: Self) -> Precedence {
        match (self, later) {
            (Self::Strong, Self::Strong) => Precedence::Duplicate,
            _ if later > self => Precedence::LaterPrevails,
            _ => Precedence::EarlierPrevails,
        }
    }
}

/// The definition that prevails for each name. `Owner` says where a definition is, such as the index of its file.
pub(crate) struct Prevailing<'a, Owner> {
    by_name: HashMap<&'a [u8], (Owner, Strength)>,
}

impl<Owner> Default for Prevailing<'_, Owner> {
    fn default() -> Self {
        Self { by_name: HashMap::default() }
    }
}

impl<'a, Owner: Copy> Prevailing<'a, Owner> {
    /// Records the next definition in link order. If it duplicates a strong definition, the earlier one stays, and its
    /// owner is returned.
    pub(crate) fn define(&mut self, name: &'a [u8], strength: Strength, owner: Owner) -> Option<Owner> {
        let Some(known) = self.by_name.get_mut(name) else {
            self.by_name.insert(name, (owner, strength));
            return None;
        };
        let (earlier_owner, earlier_strength) = *known;
        match earlier_strength.against_later(strength) {
            Precedence::EarlierPrevails => None,
            Precedence::LaterPrevails => {
                *known = (owner, strength);
                None
            }
            Precedence::Duplicate => Some(earlier_owner),
        }
    }

    /// Records an entry of a symbol table as [`Self::define`] does. An entry that is only a reference is skipped.
    pub(crate) fn add(&mut self, symbol: &Symbol<'a>, owner: Owner) -> Option<Owner> {
        self.define(symbol.name, Strength::of(symbol)?, owner)
    }

    /// Returns the owner and the strength of the definition that prevails for `name`.
    pub(crate) fn get(&self, name: &[u8]) -> Option<(Owner, Strength)> {
        self.by_name.get(name).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::{Strength::*, *};

    /// The index of the definition that prevails, and whether any was a duplicate.
    fn resolve(definitions: &[Strength]) -> (usize, bool) {
        let mut prevailing = Prevailing::default();
        let mut has_duplicate = false;
        for (index, &strength) in definitions.iter().enumerate() {
            has_duplicate |= prevailing.define(b"f", strength, index).is_some();
        }
        (prevailing.get(b"f").unwrap().0, has_duplicate)
    }

    #[test]
    fn the_first_of_the_strongest_definitions_prevails() {
        assert_eq!(resolve(&[Weak, Weak]), (0, false));
        assert_eq!(resolve(&[Weak, Strong, Weak]), (1, false));
        assert_eq!(resolve(&[Weak, Common, Common]), (1, false));
        assert_eq!(resolve(&[Common, Strong, Strong]), (1, true));
    }
}
