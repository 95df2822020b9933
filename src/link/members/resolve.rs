//! Resolves the symbols of one device link, and so decides which library members it takes.
//!
//! A *unit* is the device code of one object. The link starts with the units of the objects that the host linker loads.
//! As in any linker, each symbol that is needed and still undefined then pulls in a member that defines it, and that
//! member may need further symbols.
//!
//! A *device link* links the device code of one language for one target, and that pair is its *variant*. A unit has one
//! *image*, such as bitcode or a cubin, for each target. `members/mod.rs` calls [`select`] once for each link.

use std::{cell::LazyCell, fmt};

use foldhash::{HashMap, HashSet};

use crate::{
    backend::{DeviceInput, Variant},
    base::{Result, Symbol, text},
    link::units::unit::{DeviceCode, Unit},
};

/// The units of a library. They are read only when a symbol is still missing, and each is linked only if it is needed.
pub(in crate::link) type LazyLibrary<'l, 'a> =
    LazyCell<Result<Vec<Unit<'a>>>, Box<dyn FnOnce() -> Result<Vec<Unit<'a>>> + 'l>>;

/// The library's units, which are read on the first call.
pub(in crate::link) fn units_of<'u, 'a>(library: &'u LazyLibrary<'_, 'a>) -> Result<&'u [Unit<'a>]> {
    library.as_deref().map_err(Clone::clone)
}

/// One input of a device link.
#[derive(Clone, Debug)]
pub(crate) struct DeviceMember<'u, 'a> {
    pub(crate) unit: &'u Unit<'a>,
    /// The image of `unit` that the link takes.
    pub(crate) code: &'u DeviceCode<'a>,
    /// The symbols of that image.
    pub(crate) symbols: Vec<Symbol<'a>>,
    /// The reference that pulled this member in, or `None` if the member is linked in any case.
    pub(crate) pulled: Option<Need<'u, 'a>>,
}

impl<'u, 'a> DeviceMember<'u, 'a> {
    pub(crate) fn input(&self) -> DeviceInput<'u, 'a> {
        DeviceInput { origin: &self.unit.origin, bytes: self.code.image.bytes, features: self.code.features.as_deref() }
    }
}

/// A symbol, and the first object that needs it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need<'u, 'a> {
    pub(crate) symbol: &'a [u8],
    /// The unit that refers to the symbol, or `None` if the device linker's `-u` option names the symbol.
    by: Option<&'u Unit<'a>>,
}

impl Need<'_, '_> {
    /// Names what needs the symbol, for a message.
    pub(crate) fn requester(&self) -> String {
        self.by.map_or_else(|| "-u".to_owned(), |unit| unit.origin.to_string())
    }
}

impl fmt::Display for Need<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "defines {} for {}", text::printable(&text::demangle(self.symbol)), self.requester())
    }
}

/// The result of resolving one link's symbols.
pub(crate) struct DeviceMembers<'u, 'a> {
    /// The members in link order: those that are linked in any case, and then those that were pulled in.
    pub(crate) linked: Vec<DeviceMember<'u, 'a>>,
    /// The needed symbols that nothing defines. These are not always a fault, since the device linker provides some
    /// symbols and drops the references of dead code.
    pub(crate) unresolved: Vec<Need<'u, 'a>>,
}

/// An image that may join the link, with its unit and its symbols.
type LazyMember<'u, 'a> = (&'u Unit<'a>, &'u DeviceCode<'a>, Vec<Symbol<'a>>);

/// Selects the members of the link for `variant`.
///
/// The `loaded` units keep the host's order, so that host and device pick the same one of several weak definitions.
/// Device linkers have no notion of archive order, so a missing symbol comes from the first of `libraries` that has it,
/// wherever the need arose. `roots` are the symbols of the device linker's `-u` options. `is_external` tells whether a
/// shared library of the host offers a symbol to the link, which is possible when OpenMP uses the host's CPU as a
/// device.
pub(super) fn select<'u, 'a>(
    variant: &Variant,
    loaded: &[&'u Unit<'a>],
    roots: impl Iterator<Item = &'a [u8]>,
    libraries: &[&'u LazyLibrary<'_, 'a>],
    is_external: impl Fn(&[u8]) -> bool,
) -> Result<DeviceMembers<'u, 'a>> {
    let is_same_language = |code: &DeviceCode<'a>| code.kind.is_none_or(|kind| kind == variant.kind);
    let mut resolver =
        MemberResolver { needs: roots.map(|symbol| Need { symbol, by: None }).collect(), ..MemberResolver::default() };
    let mut lazy = LazyMembers::default();
    for unit in loaded {
        for (code, symbols) in unit.code_for(&variant.target, is_same_language)? {
            resolver.add((unit, code, symbols), None);
        }
        // Code in another language is linked only if it is needed: CUDA may call a function that was written in OpenMP,
        // and the reverse.
        lazy.add(unit, unit.code_for(&variant.target, |code| !is_same_language(code))?);
    }

    let mut libraries = libraries.iter();
    let mut unresolved = Vec::new();
    let mut next = 0;
    while let Some(&need) = resolver.needs.get(next) {
        next += 1;
        if resolver.defined.contains(need.symbol) {
            continue;
        }
        let is_external = is_external(need.symbol);
        // If the host side of the same object takes this symbol from the shared library, the device must do so too.
        let host_needs_it = |by: &Unit<'a>| by.needs_on_host(need.symbol) && loaded.iter().any(|unit| unit.id == by.id);
        if is_external && need.by.is_some_and(host_needs_it) {
            continue;
        }
        // Libraries are read one at a time, and only until one defines the symbol.
        while !lazy.by_symbol.contains_key(need.symbol)
            && let Some(library) = libraries.next()
        {
            for unit in units_of(library)? {
                lazy.add(unit, unit.code_for(&variant.target, |_| true)?);
            }
        }
        match lazy.take(need.symbol) {
            Some(candidate) => resolver.add(candidate, Some(need)),
            None if is_external => {}
            None => unresolved.push(need),
        }
    }
    Ok(DeviceMembers { linked: resolver.members, unresolved })
}

/// The members that are linked so far, and their symbols.
#[derive(Default)]
struct MemberResolver<'u, 'a> {
    members: Vec<DeviceMember<'u, 'a>>,
    defined: HashSet<&'a [u8]>,
    /// The names of the symbols in `needs` that members have asked for, so that each is listed once.
    needed: HashSet<&'a [u8]>,
    /// The symbols to resolve, in the order in which they were first needed.
    needs: Vec<Need<'u, 'a>>,
}

impl<'u, 'a> MemberResolver<'u, 'a> {
    fn add(&mut self, (unit, code, symbols): LazyMember<'u, 'a>, pulled: Option<Need<'u, 'a>>) {
        for symbol in &symbols {
            if symbol.is_defined() {
                self.defined.insert(symbol.name);
            } else if symbol.is_needed() && self.needed.insert(symbol.name) {
                self.needs.push(Need { symbol: symbol.name, by: Some(unit) });
            }
        }
        self.members.push(DeviceMember { unit, code, symbols, pulled });
    }
}

/// The members that have been read but not linked.
#[derive(Default)]
struct LazyMembers<'u, 'a> {
    /// The members in the order in which they were read. A slot is emptied when its member is linked.
    candidates: Vec<Option<LazyMember<'u, 'a>>>,
    /// For each symbol, the index of the first candidate that defines it.
    by_symbol: HashMap<&'a [u8], usize>,
}

impl<'u, 'a> LazyMembers<'u, 'a> {
    fn add(&mut self, unit: &'u Unit<'a>, images: Vec<(&'u DeviceCode<'a>, Vec<Symbol<'a>>)>) {
        for (code, symbols) in images {
            for symbol in symbols.iter().filter(|symbol| symbol.is_defined()) {
                self.by_symbol.entry(symbol.name).or_insert(self.candidates.len());
            }
            self.candidates.push(Some((unit, code, symbols)));
        }
    }

    /// Removes and returns the first candidate that defines `symbol`.
    fn take(&mut self, symbol: &[u8]) -> Option<LazyMember<'u, 'a>> {
        self.candidates[*self.by_symbol.get(symbol)?].take()
    }
}
