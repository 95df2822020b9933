//! Leaves out the units that give the image nothing. With `-g`, any edit to such a file changes its device code, and
//! would cost a whole device link.

use bstr::ByteSlice;

use super::DeviceMember;
use crate::{
    base::{ImageFormat, Prevailing, Strength, Symbol},
    format::{bitcode::Bitcode, host::read},
};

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
            let Some((owner, strength)) = prevailing.get(symbol.name) else { continue };
            let own_copy_serves = strength == Strength::Weak && is_from_hip_headers(symbol);
            if !is_needed[owner] && !own_copy_serves {
                is_needed[owner] = true;
                pending.push(owner);
            }
        }
    }
    // A linker needs an input, even for an empty image.
    if is_needed.contains(&true) {
        let mut is_needed = is_needed.into_iter();
        members.retain(|_| is_needed.next() == Some(true));
    }
}

/// Whether it is needed whatever the others refer to. What cannot be read is left for the device linker to judge.
fn is_root(member: &DeviceMember<'_, '_>) -> bool {
    let (unit, image) = (member.unit, &member.code.image);
    // nvlink learns from nvcc's objects which kernels their host code launches.
    if member.pulled.is_some() || unit.nvcc_modules().next().is_some() {
        return true;
    }
    let mut defined = member.symbols.iter().filter(|symbol| symbol.is_defined());
    let is_registered = |symbol: &Symbol<'_>| unit.entries.iter().any(|entry| entry.name == symbol.name);
    if image.format() != ImageFormat::Bitcode {
        return defined.next().is_some() || read::has_code_or_data(image.bytes).unwrap_or(true);
    }
    // Code generation may add calls to C functions, such as `memcpy`.
    let may_be_called =
        |symbol: &Symbol<'_>| symbol.function && !symbol.name.starts_with(b"_Z") && !is_from_hip_headers(symbol);
    if defined.any(|symbol| is_registered(symbol) || may_be_called(symbol)) {
        return true;
    }
    let is_in_every_unit = |name: &&[u8]| {
        name.starts_with(b"__hip_cuid_")
            || *name == b"__clang_gpu_used_external"
            || member.symbols.iter().any(|symbol| symbol.name == *name && is_from_hip_headers(symbol))
    };
    let roots = Bitcode::parse(image.bytes).and_then(|file| file.roots());
    roots.ok().flatten().is_none_or(|roots| !roots.iter().all(is_in_every_unit))
}

/// HIP's headers put these weak definitions in every unit, and any copy serves.
fn is_from_hip_headers(symbol: &Symbol<'_>) -> bool {
    const NAMES: [&[u8]; 4] = [b"__assert_fail", b"__assertfail", b"__cxa_deleted_virtual", b"__cxa_pure_virtual"];
    symbol.is_defined()
        && symbol.weak
        && (NAMES.contains(&symbol.name) || symbol.name.contains_str("__HIP_Coordinates"))
}
