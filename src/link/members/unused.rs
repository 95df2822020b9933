//! Drops the members of a device link that add nothing to its image, such as the device code of a source file that has
//! only host code. With `-g`, any edit to such a file changes its device code, and would cost a whole device link.
//!
//! A member stays if it is a *root*, or if it has the prevailing definition of a symbol of a member that stays.
//!
//! A *device link* links the device code for one GPU into an *image*, and a *member* is one of its inputs. A member's
//! `unit` is the object file that it comes from. A root is a member that is needed even if no other refers to it, and
//! the prevailing definition is the one that a linker would choose. `members/mod.rs` calls [`remove`] after symbol
//! resolution.

use bstr::ByteSlice;

use super::DeviceMember;
use crate::{
    base::{ImageFormat, Prevailing, Strength, Symbol},
    format::{bitcode::Bitcode, host::read},
};

/// Removes the members that are not needed, and keeps the order of the others.
pub(super) fn remove(members: &mut Vec<DeviceMember<'_, '_>>) {
    let mut is_needed: Vec<bool> = members.iter().map(is_root).collect();
    if is_needed.iter().all(|needed| *needed) {
        return;
    }
    let mut prevailing = Prevailing::default();
    for (index, member) in members.iter().enumerate() {
        for symbol in &member.symbols {
            // The linker must see both of two strong definitions, so that it reports them.
            if let Some(first) = prevailing.add(symbol, index).filter(|&first| first != index) {
                is_needed[first] = true;
                is_needed[index] = true;
            }
        }
    }
    let mut pending: Vec<usize> = (0..members.len()).filter(|&index| is_needed[index]).collect();
    while let Some(index) = pending.pop() {
        for symbol in &members[index].symbols {
            let Some((definer, strength)) = prevailing.get(symbol.name) else { continue };
            let own_copy_serves = strength == Strength::Weak && is_from_hip_headers(symbol);
            if !is_needed[definer] && !own_copy_serves {
                is_needed[definer] = true;
                pending.push(definer);
            }
        }
    }
    // If no member is needed, all stay, since a linker needs an input even for an empty image.
    if is_needed.contains(&true) {
        let mut is_needed = is_needed.into_iter();
        members.retain(|_| is_needed.next() == Some(true));
    }
}

/// Whether a member is needed whatever the other members refer to. A member that cannot be read counts as a root, so
/// that the device linker judges it.
fn is_root(member: &DeviceMember<'_, '_>) -> bool {
    // A library member is in the link only because something needs it.
    if member.pulled.is_some() {
        return true;
    }
    // nvlink learns from nvcc's objects which kernels their host code launches.
    if member.unit.nvcc_modules().next().is_some() {
        return true;
    }
    let image = &member.code.image;
    match image.format() {
        ImageFormat::Bitcode => defines_root_symbol(member) || has_unreferenced_content(member),
        // Any other format is dropped only if it is empty.
        _ => {
            member.symbols.iter().any(|symbol| symbol.is_defined())
                || read::has_code_or_data(image.bytes).unwrap_or(true)
        }
    }
}

/// Whether a member defines a symbol that may be used although no other member refers to it.
fn defines_root_symbol(member: &DeviceMember<'_, '_>) -> bool {
    // The runtime looks up each kernel and variable that the host registers.
    let is_registered = |symbol: &Symbol<'_>| member.unit.entries.iter().any(|entry| entry.name == symbol.name);
    // Code generation may add calls to C functions, such as `memcpy`.
    let may_be_called =
        |symbol: &Symbol<'_>| symbol.function && !symbol.name.starts_with(b"_Z") && !is_from_hip_headers(symbol);
    let mut defined = member.symbols.iter().filter(|symbol| symbol.is_defined());
    defined.any(|symbol| is_registered(symbol) || may_be_called(symbol))
}

/// Whether a member's bitcode may put something into the image even if nothing refers to it. What the compiler and
/// HIP's headers put into every object does not count.
fn has_unreferenced_content(member: &DeviceMember<'_, '_>) -> bool {
    let is_in_every_unit = |name: &&[u8]| {
        name.starts_with(b"__hip_cuid_")
            || *name == b"__clang_gpu_used_external"
            || member.symbols.iter().any(|symbol| symbol.name == *name && is_from_hip_headers(symbol))
    };
    match Bitcode::parse(member.code.image.bytes).and_then(|file| file.roots()) {
        Ok(Some(roots)) => !roots.iter().all(is_in_every_unit),
        // Module-level assembly could define anything, and so could bitcode that cannot be read.
        Ok(None) | Err(_) => true,
    }
}

/// Whether this is one of the weak definitions that HIP's headers put in every object. All copies of those are alike.
fn is_from_hip_headers(symbol: &Symbol<'_>) -> bool {
    const NAMES: [&[u8]; 4] = [b"__assert_fail", b"__assertfail", b"__cxa_deleted_virtual", b"__cxa_pure_virtual"];
    symbol.is_defined()
        && symbol.weak
        && (NAMES.contains(&symbol.name) || symbol.name.contains_str("__HIP_Coordinates"))
}
