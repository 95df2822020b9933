//! The records that declare a module's global values. Each starts with its name's offset and length in the string
//! table and its type, has its linkage in field 5, and may end early where the remaining fields are 0.

use super::{KeepList, Presence, SliceMember, stream::Record, string_at};
use crate::base::Result;

pub(super) const TYPE: usize = 2;
/// A variable's constness and address space, a function's calling convention, an alias's address space.
const PROPERTIES: usize = 3;
/// A variable's initial value plus 1, whether a function lacks a body, an alias's target.
pub(super) const CONTENT: usize = 4;
const LINKAGE: usize = 5;

/// The logarithm of the alignment, plus 1.
const ALIGNMENT: usize = 6;
const THREAD_LOCAL: usize = 9;
/// The fields that decide where a variable may lie.
pub(super) const PLACEMENT: [usize; 3] = [PROPERTIES, ALIGNMENT, THREAD_LOCAL];
const EXTERNALLY_INITIALISED: usize = 11;
/// A function's list of attributes, counted from 1.
pub(super) const FUNCTION_ATTRIBUTES: usize = 6;
/// A function's prologue, prefix and personality, each a value number plus 1.
const ATTACHED: [usize; 3] = [12, 15, 16];
const FUNCTION_ADDRESS_SPACE: usize = 18;
const ALIAS_THREAD_LOCAL: usize = 8;
/// The place of a field that a kind of record lacks, and which therefore reads as 0.
const NONE: usize = usize::MAX;

/// In a variable's properties, this says that its type is that of its value. The address space follows.
const EXPLICIT_TYPE: u64 = 2;
const ADDRESS_SPACE_SHIFT: u64 = 2;
const SHARED_ADDRESS_SPACE: u64 = 3;
/// The number of `unnamed_addr`. The only other one but 0 is that of `local_unnamed_addr`.
const UNNAMED_EVERYWHERE: u64 = 1;

// The calling conventions of kernels.
const PTX_KERNEL: u64 = 71;
const SPIR_KERNEL: u64 = 76;
pub(super) const AMDGPU_KERNEL: u64 = 91;

/// With the code of its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Variable = 7,
    Function = 8,
    Alias = 14,
    /// A function that is chosen at load time.
    IFunc = 18,
}

/// Where a kind of record keeps the fields that several kinds have.
struct Layout {
    section: usize,
    visibility: usize,
    unnamed: usize,
    comdat: usize,
    /// The name of its partition, which also lies in the string table.
    partition: usize,
}

impl Kind {
    pub(super) fn of(code: u64) -> Option<Self> {
        [Self::Variable, Self::Function, Self::Alias, Self::IFunc].into_iter().find(|&kind| kind as u64 == code)
    }

    /// The place of the section in its record.
    pub(super) fn section_field(self) -> usize {
        self.layout().section
    }

    /// All its fields, in the letters of [`super::layout`].
    pub(super) fn fields(self) -> Option<&'static str> {
        match self {
            Self::Variable => Some("..t.A..s......l....."),
            Self::Function => Some("..t...l.s...A..AA....."),
            Self::Alias => Some("..t.a........"),
            Self::IFunc => None,
        }
    }

    fn layout(self) -> Layout {
        match self {
            Self::Variable => Layout { section: 7, visibility: 8, unnamed: 10, comdat: 13, partition: 16 },
            Self::Function => Layout { section: 8, visibility: 9, unnamed: 11, comdat: 14, partition: 19 },
            Self::Alias => Layout { section: NONE, visibility: 6, unnamed: 9, comdat: NONE, partition: 11 },
            Self::IFunc => Layout { section: NONE, visibility: 6, unnamed: NONE, comdat: NONE, partition: 8 },
        }
    }
}

/// With the numbers that LLVM stores. "ODR" promises that all definitions of the name are equivalent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Linkage {
    External = 0,
    /// LLVM's own lists, such as `llvm.used`.
    Appending = 2,
    Internal = 3,
    WeakReference = 7,
    Common = 8,
    Private = 9,
    /// A copy for the optimiser of what is defined elsewhere.
    AvailableExternally = 12,
    Weak = 16,
    WeakOdr = 17,
    /// Weak, and dropped if unused.
    LinkOnce = 18,
    LinkOnceOdr = 19,
    /// Any other number. LLVM reads one that it does not know as external.
    Unknown,
}

impl Linkage {
    const WEAK: [Self; 5] = [Self::WeakReference, Self::Weak, Self::WeakOdr, Self::LinkOnce, Self::LinkOnceOdr];

    fn from_number(number: u64) -> Self {
        use Linkage::*;
        let mut all = [External, Appending, Internal, Private, Common, AvailableExternally].iter().chain(&Self::WEAK);
        all.find(|&&linkage| linkage as u64 == number).copied().unwrap_or(Unknown)
    }

    /// Whether the name means nothing to other modules.
    pub(crate) fn is_local(self) -> bool {
        matches!(self, Self::Internal | Self::Private | Self::Appending)
    }

    pub(super) fn is_weak(self) -> bool {
        Self::WEAK.contains(&self)
    }

    /// The same linkage, but kept even if unused.
    pub(crate) fn kept(self) -> Self {
        match self {
            Self::LinkOnce => Self::Weak,
            Self::LinkOnceOdr => Self::WeakOdr,
            other => other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Visibility {
    Default = 0,
    Hidden = 1,
    Protected = 2,
}

impl Visibility {
    /// The visibility that a linker gives a name which one file has with this one, and another with `other`.
    pub(crate) fn narrowest(self, other: Self) -> Self {
        match (self, other) {
            (Self::Hidden, _) | (_, Self::Default) => self,
            _ => other,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Global<'a> {
    /// The name in the IR, without the prefix that some object formats add.
    pub(crate) name: &'a [u8],
    pub(crate) kind: Kind,
    pub(crate) linkage: Linkage,
    pub(crate) visibility: Visibility,
    pub(crate) is_declaration: bool,
    pub(crate) in_comdat: bool,
    /// Whether it is a variable that neither the device nor the host writes.
    pub(crate) is_constant: bool,
    /// Whether this module does nothing that depends on its address.
    pub(crate) address_is_unnamed: bool,
    /// Whether no module at all may depend on its address.
    pub(crate) address_is_meaningless: bool,
    pub(crate) address_space: u64,
    /// A variable's alignment in bytes, if it states one.
    pub(crate) alignment: Option<u64>,
    pub(crate) is_thread_local: bool,
    /// Whether it is a function with the calling convention of a GPU kernel.
    pub(crate) is_kernel: bool,
    pub(crate) calling_convention: u64,
    /// The value number of a variable's initial value or of an alias's target.
    pub(crate) initializer: Option<u64>,
    /// Counts from 1; 0 is none.
    pub(super) section: u64,
    pub(super) value_type: u64,
    pub(super) attribute_list: Option<u64>,
    attached: [u64; 3],
}

impl<'a> Global<'a> {
    pub(super) fn parse(kind: Kind, record: &Record<'_>, strings: &'a [u8]) -> Result<Self> {
        let (layout, properties, content) = (kind.layout(), record.field(PROPERTIES), record.field(CONTENT));
        let (is_variable, is_function) = (kind == Kind::Variable, kind == Kind::Function);
        let (is_declaration, initializer) = match kind {
            Kind::Variable => (content == 0, content.checked_sub(1)),
            Kind::Function => (content != 0, None),
            Kind::Alias | Kind::IFunc => (false, Some(content)),
        };
        Ok(Self {
            name: string_at(strings, record.field(0), record.field(1))?,
            kind,
            linkage: Linkage::from_number(record.field(LINKAGE)),
            visibility: match record.field(layout.visibility) {
                0 => Visibility::Default,
                1 => Visibility::Hidden,
                _ => Visibility::Protected,
            },
            is_declaration,
            in_comdat: record.field(layout.comdat) != 0,
            is_constant: is_variable && properties & 1 == 1 && record.field(EXTERNALLY_INITIALISED) == 0,
            address_is_unnamed: record.field(layout.unnamed) != 0,
            address_is_meaningless: record.field(layout.unnamed) == UNNAMED_EVERYWHERE,
            address_space: match kind {
                Kind::Variable => properties >> ADDRESS_SPACE_SHIFT,
                Kind::Function => record.field(FUNCTION_ADDRESS_SPACE),
                Kind::Alias | Kind::IFunc => properties,
            },
            alignment: (is_variable && (1..=u64::BITS.into()).contains(&record.field(ALIGNMENT)))
                .then(|| 1 << (record.field(ALIGNMENT) - 1)),
            is_thread_local: is_variable && record.field(THREAD_LOCAL) != 0,
            is_kernel: is_function && matches!(properties, PTX_KERNEL | SPIR_KERNEL | AMDGPU_KERNEL),
            calling_convention: if is_function { properties } else { 0 },
            initializer,
            section: record.field(layout.section),
            value_type: record.field(TYPE),
            attribute_list: record.field(FUNCTION_ATTRIBUTES).checked_sub(1).filter(|_| is_function),
            attached: if is_function { ATTACHED.map(|field| record.field(field)) } else { [0; 3] },
        })
    }

    /// Whether it is a GPU's `__shared__` variable.
    pub(crate) fn is_shared_memory(&self) -> bool {
        self.kind == Kind::Variable && self.address_space == SHARED_ADDRESS_SPACE
    }

    /// Whether a linker need not export this definition, since every user has one that does as well.
    pub(crate) fn may_be_left_unexported(&self) -> bool {
        let is_never_written = self.kind != Kind::Variable || self.is_constant;
        let is_interchangeable = self.address_is_meaningless || (self.address_is_unnamed && is_never_written);
        self.linkage == Linkage::LinkOnceOdr && is_interchangeable
    }

    pub(crate) fn is_intrinsic(&self) -> bool {
        self.kind == Kind::Function && self.name.starts_with(b"llvm.")
    }

    /// Whether it is a list of definitions that LTO must neither remove nor make private.
    pub(crate) fn is_keep_list(&self) -> bool {
        self.kind == Kind::Variable && KeepList::named(self.name).is_some()
    }

    /// The value numbers in its record, and whether each is only ever called.
    pub(super) fn operands(&self) -> impl Iterator<Item = (u64, bool)> {
        let [prologue, prefix, personality] = self.attached.map(|field| field.checked_sub(1));
        let all =
            [(self.initializer, self.kind == Kind::Alias), (prologue, false), (prefix, false), (personality, true)];
        all.into_iter().filter_map(|(value, is_call)| Some((value?, is_call)))
    }

    /// Changes the record that this was parsed from to what `member` asks for, but for the name. The global leaves its
    /// COMDAT group, of which a slice may hold only some members. An alias that is only declared takes the kind of its
    /// `object`.
    pub(super) fn store(&self, record: &mut Record<'_>, member: &SliceMember, object: Kind) {
        let is_declaration = member.presence == Presence::Declared;
        let kind = if is_declaration { object } else { self.kind };
        let layout = kind.layout();
        if kind != self.kind {
            let alias = std::mem::replace(record, kind.shortest_record(self.value_type, self.address_space));
            if kind == Kind::Variable {
                record.set(THREAD_LOCAL, alias.field(ALIAS_THREAD_LOCAL));
            }
        }
        if member.presence != Presence::Defined {
            record.set(layout.section, 0);
            record.set(CONTENT, (is_declaration && kind == Kind::Function).into());
            match kind {
                Kind::Function => ATTACHED.into_iter().for_each(|field| record.set(field, 0)),
                _ if member.presence == Presence::Opaque => record.set(EXTERNALLY_INITIALISED, 1),
                _ => {}
            }
        }
        if let Some(convention) = member.calling_convention.filter(|_| kind == Kind::Function) {
            record.set(PROPERTIES, convention);
        }
        for field in [layout.comdat, layout.partition, layout.partition + 1] {
            record.set(field, 0);
        }
        record.set(LINKAGE, member.linkage as u64);
        record.set(layout.visibility, member.visibility as u64);
    }
}

impl Kind {
    /// The shortest record of a function or variable that LLVM reads.
    fn shortest_record(self, value_type: u64, address_space: u64) -> Record<'static> {
        let fields = vec![0; Self::Function.layout().visibility + 1];
        let mut record = Record { code: self as u64, fields, ..Record::default() };
        record.set(TYPE, value_type);
        match self {
            Self::Function => record.set(FUNCTION_ADDRESS_SPACE, address_space),
            _ => record.set(PROPERTIES, address_space << ADDRESS_SPACE_SHIFT | EXPLICIT_TYPE),
        }
        record
    }
}

/// The record of a new function that has a body.
pub(super) fn function_record(signature: u64, convention: u64, linkage: Linkage) -> Record<'static> {
    let mut record = Kind::Function.shortest_record(signature, 0);
    record.set(PROPERTIES, convention);
    record.set(LINKAGE, linkage as u64);
    record
}

/// The record of one of LLVM's lists, whose content is the constant with the number `value`.
pub(super) fn list_record(array_type: u64, value: u64) -> Record<'static> {
    let mut record = Kind::Variable.shortest_record(array_type, 0);
    record.set(CONTENT, value + 1);
    record.set(LINKAGE, Linkage::Appending as u64);
    record
}
