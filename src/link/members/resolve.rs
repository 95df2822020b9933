//! The device code of one link: that of the host's objects, and the library members that it needs in turn.

use std::{cell::LazyCell, fmt};

use foldhash::{HashMap, HashSet};

use crate::{
    backend::{Input, Variant},
    base::{Result, Symbol, text},
    link::units::unit::{DeviceCode, Unit},
};

/// Units that are linked only if needed, and read only when a symbol is still missing.
pub(in crate::link) type LazyLibrary<'l, 'a> =
    LazyCell<Result<Vec<Unit<'a>>>, Box<dyn FnOnce() -> Result<Vec<Unit<'a>>> + 'l>>;

pub(in crate::link) fn units_of<'u, 'a>(library: &'u LazyLibrary<'_, 'a>) -> Result<&'u [Unit<'a>]> {
    library.as_deref().map_err(Clone::clone)
}

/// One input of a device link.
#[derive(Clone, Debug)]
pub(crate) struct DeviceMember<'u, 'a> {
    pub(crate) unit: &'u Unit<'a>,
    pub(crate) code: &'u DeviceCode<'a>,
    pub(crate) symbols: Vec<Symbol<'a>>,
    /// `None` for the code of an object that is linked in any case.
    pub(crate) pulled: Option<Need<'u, 'a>>,
}

impl<'u, 'a> DeviceMember<'u, 'a> {
    pub(crate) fn input(&self) -> Input<'u, 'a> {
        Input { origin: &self.unit.origin, bytes: self.code.image.bytes, features: self.code.features.as_deref() }
    }
}

/// A symbol, and the first object that needs it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need<'u, 'a> {
    pub(crate) symbol: &'a [u8],
    /// `None` for the device linker's `-u`.
    by: Option<&'u Unit<'a>>,
}

impl Need<'_, '_> {
    pub(crate) fn requester(&self) -> String {
        self.by.map_or_else(|| "-u".to_owned(), |unit| unit.origin.to_string())
    }
}

impl fmt::Display for Need<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "defines {} for {}", text::printable(&text::demangle(self.symbol)), self.requester())
    }
}

pub(crate) struct DeviceMembers<'u, 'a> {
    pub(crate) linked: Vec<DeviceMember<'u, 'a>>,
    /// Not always a fault: the device linker provides some symbols, and drops the references of dead code.
    pub(crate) unresolved: Vec<Need<'u, 'a>>,
}

type LazyMember<'u, 'a> = (&'u Unit<'a>, &'u DeviceCode<'a>, Vec<Symbol<'a>>);

/// Keeps the host's order, so that both sides pick the same one of several weak definitions. Device linkers have no
/// notion of archive order, so a missing symbol comes from the first library that has it, wherever the need arose.
/// A symbol that `is_external` is one that a shared library of the host offers the CPU device.
pub(super) fn select<'u, 'a>(
    variant: &Variant,
    loaded: &[&'u Unit<'a>],
    roots: impl Iterator<Item = &'a [u8]>,
    libraries: &[&'u LazyLibrary<'_, 'a>],
    is_external: impl Fn(&[u8]) -> bool,
) -> Result<DeviceMembers<'u, 'a>> {
    let own = |code: &DeviceCode<'a>| code.kind.is_none_or(|kind| kind == variant.kind);
    let mut link =
        MemberResolver { needs: roots.map(|symbol| Need { symbol, by: None }).collect(), ..MemberResolver::default() };
    let mut lazy = LazyMembers::default();
    for unit in loaded {
        for (code, symbols) in unit.code_for(&variant.target, own)? {
            link.add((unit, code, symbols), None);
        }
        // CUDA may call a function that was written in OpenMP, and the reverse.
        lazy.add(unit, unit.code_for(&variant.target, |code| !own(code))?);
    }

    let mut libraries = libraries.iter();
    let mut unresolved = Vec::new();
    let mut next = 0;
    while let Some(&need) = link.needs.get(next) {
        next += 1;
        if link.defined.contains(need.symbol) {
            continue;
        }
        let is_external = is_external(need.symbol);
        // The host has taken this very function from the shared library, and the device must agree with it.
        if is_external
            && need.by.is_some_and(|by| by.needs_on_host(need.symbol) && loaded.iter().any(|unit| unit.id == by.id))
        {
            continue;
        }
        while !lazy.by_symbol.contains_key(need.symbol)
            && let Some(library) = libraries.next()
        {
            for unit in units_of(library)? {
                lazy.add(unit, unit.code_for(&variant.target, |_| true)?);
            }
        }
        match lazy.take(need.symbol) {
            Some(candidate) => link.add(candidate, Some(need)),
            None if is_external => {}
            None => unresolved.push(need),
        }
    }
    Ok(DeviceMembers { linked: link.members, unresolved })
}

#[derive(Default)]
struct MemberResolver<'u, 'a> {
    members: Vec<DeviceMember<'u, 'a>>,
    defined: HashSet<&'a [u8]>,
    needed: HashSet<&'a [u8]>,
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
    candidates: Vec<Option<LazyMember<'u, 'a>>>,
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

    fn take(&mut self, symbol: &[u8]) -> Option<LazyMember<'u, 'a>> {
        self.candidates[*self.by_symbol.get(symbol)?].take()
    }
}
