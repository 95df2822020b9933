//! Describes a relocation of a pointer in one form, whether the file stores it as an ordinary relocation or in
//! Android's packed format. The code that follows pointers in a file's data uses this form.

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
