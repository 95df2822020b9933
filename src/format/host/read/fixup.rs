//! A relocation of a pointer, whether it was stored plain or packed.

use object::{Relocation, RelocationTarget};

/// What a relocation does to a pointer.
pub(super) struct Fixup {
    pub(super) target: RelocationTarget,
    /// The addend, or `None` if it is stored in the pointer's own bytes.
    pub(super) addend: Option<i64>,
}

impl From<Relocation> for Fixup {
    fn from(relocation: Relocation) -> Self {
        Self { target: relocation.target(), addend: (!relocation.has_implicit_addend()).then(|| relocation.addend()) }
    }
}
