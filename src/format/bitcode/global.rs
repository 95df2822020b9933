//! The records that declare a module's global values: its variables, functions, aliases and ifuncs.
//!
//! Each record starts with its name's offset and length in the string table and its type, has its linkage in field 5,
//! and may end early where the remaining fields are 0. The fields are listed under `MODULE_CODE_GLOBALVAR`,
//! `MODULE_CODE_FUNCTION` and `MODULE_CODE_ALIAS` in <https://llvm.org/docs/BitCodeFormat.html>.
//!
//! This file reads the records, and edits them for a *slice*: a new module that holds some of the definitions.
//!
//! A *record* is a code and a list of numbers, its *fields*. A [`SliceMember`] says how the slice is to hold one
//! global.

use super::{KeepList, Presence, SliceMember, stream::Record, string_at};
use crate::base::Result;

// The indexes of fields in the records.
pub(super) const STRTAB_OFFSET: usize = 0;
pub(super) const STRTAB_SIZE: usize = 1;
pub(super) const VALUE_TYPE: usize = 2;
/// This field holds a variable's constness and address space, a function's calling convention, or an alias's address
/// space.
const PROPERTIES: usize = 3;
/// This field holds the number of a variable's initial value plus 1 (`initid`), whether a function lacks a body
/// (`isproto`), or the number of an alias's target.
pub(super) const CONTENT: usize = 4;
const LINKAGE: usize = 5;

/// This field of a variable holds the logarithm of its alignment plus 1, or 0 if it states none.
const ALIGNMENT: usize = 6;
const THREAD_LOCAL: usize = 9;
/// The fields that decide where a variable may lie.
pub(super) const PLACEMENT: [usize; 3] = [PROPERTIES, ALIGNMENT, THREAD_LOCAL];
const EXTERNALLY_INITIALIZED: usize = 11;
/// This field of a function holds the number of its list of attributes, counted from 1.
pub(super) const PARAMATTR: usize = 6;
/// These fields of a function hold its prologue data, prefix data and personality, each as a value number plus 1.
const ATTACHED_VALUE_FIELDS: [usize; 3] = [12, 15, 16];
const FUNCTION_ADDRESS_SPACE: usize = 18;
const ALIAS_THREAD_LOCAL: usize = 8;
/// The index for a field that a kind of record lacks, and which therefore reads as 0.
const NO_FIELD: usize = usize::MAX;

/// In a variable's [`PROPERTIES`], this bit says that it is constant.
const IS_CONST: u64 = 1;
/// In a variable's [`PROPERTIES`], this bit says that the record gives the type of its value, not that of its address.
const EXPLICIT_TYPE: u64 = 2;
/// A variable's address space lies above the two flags in its [`PROPERTIES`].
const ADDRESS_SPACE_SHIFT: u64 = 2;
/// The address space of `__shared__` variables, on both AMD and NVIDIA GPUs.
const SHARED_ADDRESS_SPACE: u64 = 3;
/// The number that stands for `unnamed_addr`. Any other number but 0 stands for `local_unnamed_addr`.
const UNNAMED_ADDR: u64 = 1;

// The calling conventions of kernels.
const PTX_KERNEL: u64 = 71;
const SPIR_KERNEL: u64 = 76;
pub(super) const AMDGPU_KERNEL: u64 = 91;

/// The kind of a global value. Each discriminant is the code of the record that declares that kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A variable (`MODULE_CODE_GLOBALVAR`).
    Variable = 7,
    /// A function (`MODULE_CODE_FUNCTION`).
    Function = 8,
    /// Another name for a variable or function (`MODULE_CODE_ALIAS`).
    Alias = 14,
    /// A function that is chosen at load time (`MODULE_CODE_IFUNC`).
    IFunc = 18,
}

/// Where a kind of record keeps the fields that several kinds have.
struct CommonFields {
    section: usize,
    visibility: usize,
    unnamed_addr: usize,
    comdat: usize,
    /// The index of the offset of the partition's name in the string table. The name's length is the next field.
    partition: usize,
}

impl Kind {
    /// The kind of global that a record with this code declares, if it declares one.
    pub(super) fn of(code: u64) -> Option<Self> {
        [Self::Variable, Self::Function, Self::Alias, Self::IFunc].into_iter().find(|&kind| kind as u64 == code)
    }

    /// The index of the section's number in this kind of record.
    pub(super) fn section_field(self) -> usize {
        self.common_fields().section
    }

    /// The [layout](super::layout) of this kind of record, or `None` for an ifunc, whose layout is not known.
    ///
    /// Each letter describes one field: `t` is a type, `a` is a value's number, and `.` is a plain number. `A` is a
    /// value, `s` a section and `l` a list of attributes, each counted from 1 so that 0 stands for none.
    pub(super) fn fields(self) -> Option<&'static str> {
        match self {
            Self::Variable => Some("..t.A..s......l....."),
            Self::Function => Some("..t...l.s...A..AA....."),
            Self::Alias => Some("..t.a........"),
            Self::IFunc => None,
        }
    }

    fn common_fields(self) -> CommonFields {
        match self {
            Self::Variable => CommonFields { section: 7, visibility: 8, unnamed_addr: 10, comdat: 13, partition: 16 },
            Self::Function => CommonFields { section: 8, visibility: 9, unnamed_addr: 11, comdat: 14, partition: 19 },
            Self::Alias => {
                CommonFields { section: NO_FIELD, visibility: 6, unnamed_addr: 9, comdat: NO_FIELD, partition: 11 }
            }
            Self::IFunc => CommonFields {
                section: NO_FIELD,
                visibility: 6,
                unnamed_addr: NO_FIELD,
                comdat: NO_FIELD,
                partition: 8,
            },
        }
    }
}

/// A global's linkage. Each discriminant is the number that LLVM stores for it.
///
/// "ODR" (one definition rule) promises that all definitions of the name are equivalent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Linkage {
    External = 0,
    /// The linkage of LLVM's own lists, such as `llvm.used`, which a link concatenates.
    Appending = 2,
    Internal = 3,
    /// LLVM's `extern_weak`: a declaration that may stay undefined.
    WeakReference = 7,
    Common = 8,
    Private = 9,
    /// A copy for the optimiser of what is defined elsewhere.
    AvailableExternally = 12,
    Weak = 16,
    WeakOdr = 17,
    /// A weak definition that is dropped if it is unused.
    LinkOnce = 18,
    LinkOnceOdr = 19,
    /// Any other number. LLVM reads one that it does not know as external.
    Unknown,
}

impl Linkage {
    const WEAK: [Self; 5] = [Self::WeakReference, Self::Weak, Self::WeakOdr, Self::LinkOnce, Self::LinkOnceOdr];

    fn from_number(number: u64) -> Self {
        use Linkage::*;
        let mut known = [External, Appending, Internal, Private, Common, AvailableExternally].iter().chain(&Self::WEAK);
        known.find(|&&linkage| linkage as u64 == number).copied().unwrap_or(Unknown)
    }

    /// Whether a definition with other content may take the place of one with this linkage.
    pub(crate) fn is_interposable(self) -> bool {
        matches!(self, Self::Weak | Self::LinkOnce | Self::Common)
    }

    /// Whether the name means nothing to other modules.
    pub(crate) fn is_local(self) -> bool {
        matches!(self, Self::Internal | Self::Private | Self::Appending)
    }

    pub(super) fn is_weak(self) -> bool {
        Self::WEAK.contains(&self)
    }

    /// The closest linkage under which a definition is kept even if it is unused.
    pub(crate) fn kept(self) -> Self {
        match self {
            Self::LinkOnce => Self::Weak,
            Self::LinkOnceOdr => Self::WeakOdr,
            other => other,
        }
    }
}

/// A global's visibility, as in ELF. Each discriminant is the number that LLVM stores for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Visibility {
    Default = 0,
    Hidden = 1,
    Protected = 2,
}

impl Visibility {
    /// The visibility that a linker gives a name which has `self` in one file and `other` in another.
    pub(crate) fn narrowest(self, other: Self) -> Self {
        match (self, other) {
            (Self::Hidden, _) | (_, Self::Default) => self,
            _ => other,
        }
    }
}

/// A variable, function, alias or ifunc, as its record describes it.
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
    /// Whether it is a variable that is marked `constant`. The host may write it all the same, if it is marked
    /// `externally_initialized` too.
    is_marked_constant: bool,
    /// Whether this module does nothing that depends on its address (`local_unnamed_addr` or `unnamed_addr`).
    pub(crate) address_is_unnamed: bool,
    /// Whether no module at all may depend on its address (`unnamed_addr`).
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
    /// The number of its section among the module's, counted from 1, or 0 if it has no section.
    pub(super) section: u64,
    /// The number of a variable's type or of a function's signature.
    pub(super) value_type: u64,
    /// The index of a function's list of attributes, if it has one.
    pub(super) attribute_list: Option<u64>,
    /// A function's [`ATTACHED_VALUE_FIELDS`] fields.
    attached: [u64; 3],
}

impl<'a> Global<'a> {
    /// Returns the name as a linker sees it, which is without the byte that tells LLVM not to mangle it.
    pub(crate) fn symbol_name(&self) -> &'a [u8] {
        self.name.strip_prefix(b"\x01").unwrap_or(self.name)
    }

    pub(super) fn parse(kind: Kind, record: &Record<'_>, strings: &'a [u8]) -> Result<Self> {
        let common_fields = kind.common_fields();
        let properties = record.field(PROPERTIES);
        let content = record.field(CONTENT);
        let is_variable = kind == Kind::Variable;
        let is_function = kind == Kind::Function;
        let is_marked_constant = is_variable && properties & IS_CONST != 0;
        let (is_declaration, initializer) = match kind {
            Kind::Variable => (content == 0, content.checked_sub(1)),
            Kind::Function => (content != 0, None),
            Kind::Alias | Kind::IFunc => (false, Some(content)),
        };
        Ok(Self {
            name: string_at(strings, record.field(STRTAB_OFFSET), record.field(STRTAB_SIZE))?,
            kind,
            linkage: Linkage::from_number(record.field(LINKAGE)),
            visibility: match record.field(common_fields.visibility) {
                0 => Visibility::Default,
                1 => Visibility::Hidden,
                _ => Visibility::Protected,
            },
            is_declaration,
            in_comdat: record.field(common_fields.comdat) != 0,
            is_constant: is_marked_constant && record.field(EXTERNALLY_INITIALIZED) == 0,
            is_marked_constant,
            address_is_unnamed: record.field(common_fields.unnamed_addr) != 0,
            address_is_meaningless: record.field(common_fields.unnamed_addr) == UNNAMED_ADDR,
            address_space: match kind {
                Kind::Variable => properties >> ADDRESS_SPACE_SHIFT,
                Kind::Function => record.field(FUNCTION_ADDRESS_SPACE),
                Kind::Alias | Kind::IFunc => properties,
            },
            alignment: match record.field(ALIGNMENT) {
                encoded @ 1..=64 if is_variable => Some(1 << (encoded - 1)),
                _ => None,
            },
            is_thread_local: is_variable && record.field(THREAD_LOCAL) != 0,
            is_kernel: is_function && matches!(properties, PTX_KERNEL | SPIR_KERNEL | AMDGPU_KERNEL),
            calling_convention: if is_function { properties } else { 0 },
            initializer,
            section: record.field(common_fields.section),
            value_type: record.field(VALUE_TYPE),
            attribute_list: if is_function { record.field(PARAMATTR).checked_sub(1) } else { None },
            attached: if is_function { ATTACHED_VALUE_FIELDS.map(|field| record.field(field)) } else { [0; 3] },
        })
    }

    /// Whether it is a GPU's `__shared__` variable.
    pub(crate) fn is_shared_memory(&self) -> bool {
        self.kind == Kind::Variable && self.address_space == SHARED_ADDRESS_SPACE
    }

    /// Whether a linker need not export this definition, because every module that uses it has an equivalent one.
    pub(crate) fn may_be_left_unexported(&self) -> bool {
        let is_read_only = self.kind != Kind::Variable || self.is_marked_constant;
        let is_interchangeable = self.address_is_meaningless || (self.address_is_unnamed && is_read_only);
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
        let candidates =
            [(self.initializer, self.kind == Kind::Alias), (prologue, false), (prefix, false), (personality, true)];
        candidates.into_iter().filter_map(|(value, is_call)| Some((value?, is_call)))
    }

    /// Changes `record`, which this global was parsed from, to what `member` asks for. The name is left to the caller.
    ///
    /// The global leaves its COMDAT group, because a slice may hold only some of the group. An alias cannot be
    /// declared, so it becomes a declaration of `object_kind`, the kind of what it stands for.
    pub(super) fn edit_for_slice(&self, record: &mut Record<'_>, member: &SliceMember, object_kind: Kind) {
        let is_declaration = member.presence == Presence::Declared;
        let kind = if is_declaration { object_kind } else { self.kind };
        let common_fields = kind.common_fields();
        if kind != self.kind {
            let alias = std::mem::replace(record, kind.shortest_record(self.value_type, self.address_space));
            if kind == Kind::Variable {
                record.set(THREAD_LOCAL, alias.field(ALIAS_THREAD_LOCAL));
            }
        }
        if member.presence != Presence::Defined {
            record.set(common_fields.section, 0);
            // For a function, 1 says that it has no body. For a variable, 0 says that it has no initial value.
            let is_proto = is_declaration && kind == Kind::Function;
            record.set(CONTENT, is_proto.into());
            match kind {
                Kind::Function => ATTACHED_VALUE_FIELDS.into_iter().for_each(|field| record.set(field, 0)),
                // LLVM does not count on the initial value of a variable that is initialised from outside.
                _ if member.presence == Presence::Opaque => record.set(EXTERNALLY_INITIALIZED, 1),
                _ => {}
            }
        }
        if kind == Kind::Function
            && let Some(convention) = member.calling_convention
        {
            record.set(PROPERTIES, convention);
        }
        for field in [common_fields.comdat, common_fields.partition, common_fields.partition + 1] {
            record.set(field, 0);
        }
        record.set(LINKAGE, member.linkage as u64);
        record.set(common_fields.visibility, member.visibility as u64);
    }
}

impl Kind {
    /// The shortest record of a function or variable that LLVM reads.
    fn shortest_record(self, value_type: u64, address_space: u64) -> Record<'static> {
        let fields = vec![0; Self::Function.common_fields().visibility + 1];
        let mut record = Record { code: self as u64, fields, ..Record::default() };
        record.set(VALUE_TYPE, value_type);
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

/// The record of one of LLVM's lists, such as `llvm.used`, whose content is the constant with the number `value`.
pub(super) fn list_record(array_type: u64, value: u64) -> Record<'static> {
    let mut record = Kind::Variable.shortest_record(array_type, 0);
    record.set(CONTENT, value + 1);
    record.set(LINKAGE, Linkage::Appending as u64);
    record
}
