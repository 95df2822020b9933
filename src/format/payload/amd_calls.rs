//! Finds the functions of a linked AMD code object that none of its kernels can reach, by following the addresses in
//! its machine code. A link's check of shared memory uses the result.
//!
//! Code gets the address of a function, or of the function's slot in the global offset table, by adding a literal to the
//! result of `s_getpc_b64`. Any other pointer to a function lies in data, where a dynamic relocation fills it in.
//!
//! A kernel's descriptor is the record from which the GPU launches it. A literal is a 32-bit constant that follows its
//! instruction.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use object::{File, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget, SymbolKind};

use super::{
    amd,
    fingerprint::{ADDITIONS_WITHIN, is_get_pc},
};

/// The number of bytes in one word of AMD's machine code.
const INSTRUCTION_WORD_SIZE: u64 = 4;
/// A kernel's descriptor has a symbol with the kernel's name and this suffix.
pub(super) const DESCRIPTOR_SUFFIX: &[u8] = b".kd";
/// The byte of a kernel's descriptor, and the bit in it, that say that the size of its stack is not known.
const DYNAMIC_STACK_BYTE: usize = 57;
const DYNAMIC_STACK_BIT: u8 = 0x08;
/// The first version of the code object that sets [`DYNAMIC_STACK_BIT`]. Earlier ones leave the bit clear.
const FIRST_VERSION_WITH_DYNAMIC_STACK: u32 = 5;

/// Returns the functions that no kernel can call, directly or through a pointer. The list is empty for all but a linked
/// code object.
pub(crate) fn unreachable_functions(image: &[u8]) -> Vec<&[u8]> {
    let Ok(file) = File::parse(image) else { return Vec::new() };
    if file.kind() != object::ObjectKind::Dynamic {
        return Vec::new();
    }
    let symbols = || file.symbols().filter(ObjectSymbol::is_definition);
    let functions: Vec<_> = symbols().filter(|symbol| symbol.kind() == SymbolKind::Text).collect();
    let code: HashMap<u64, &[u8]> =
        functions.iter().filter_map(|symbol| Some((symbol.address(), content(&file, symbol)?))).collect();
    let descriptors: HashMap<&[u8], &[u8]> = symbols()
        .filter_map(|symbol| {
            Some((symbol.name_bytes().ok()?.strip_suffix(DESCRIPTOR_SUFFIX)?, content(&file, &symbol)?))
        })
        .collect();

    let is_kernel =
        |symbol: &&object::Symbol<'_, '_>| symbol.name_bytes().is_ok_and(|name| descriptors.contains_key(name));
    let mut pending: Vec<u64> = functions.iter().filter(is_kernel).map(ObjectSymbol::address).collect();
    let pointers = pointers(&file);
    let records_dynamic_stack = amd::version(image) >= Some(FIRST_VERSION_WITH_DYNAMIC_STACK);
    if !records_dynamic_stack || descriptors.values().any(|descriptor| has_dynamic_stack(descriptor)) {
        // Only a kernel with a dynamic stack may call through a pointer that it has read from a variable.
        let offset_table = offset_table(&file);
        pending.extend(
            pointers
                .iter()
                .filter(|(pointer_address, _)| !offset_table.contains(pointer_address))
                .map(|(_, target)| target),
        );
    }

    let mut reached = HashSet::default();
    while let Some(address) = pending.pop() {
        if reached.insert(address) {
            pending.extend(pointers.get(&address));
            pending.extend(code.get(&address).into_iter().flat_map(|code| addresses_in(code, address)));
        }
    }
    let unreached = functions.iter().filter(|symbol| !reached.contains(&symbol.address()));
    unreached.filter_map(|symbol| symbol.name_bytes().ok()).collect()
}

/// Returns the bytes that a symbol covers.
pub(super) fn content<'a>(file: &File<'a>, symbol: &object::Symbol<'a, '_>) -> Option<&'a [u8]> {
    file.section_by_index(symbol.section_index()?).ok()?.data_range(symbol.address(), symbol.size()).ok()?
}

fn has_dynamic_stack(descriptor: &[u8]) -> bool {
    descriptor.get(DYNAMIC_STACK_BYTE).is_none_or(|flags| flags & DYNAMIC_STACK_BIT != 0)
}

/// Returns the addresses of the global offset table.
fn offset_table(file: &File<'_>) -> Range<u64> {
    file.section_by_name(".got").map_or(0..0, |table| table.address()..table.address().saturating_add(table.size()))
}

/// The address that the loader writes to each place that has a dynamic relocation.
pub(super) fn pointers(file: &File<'_>) -> HashMap<u64, u64> {
    let symbol_address = |index| Some(file.dynamic_symbol_table()?.symbol_by_index(index).ok()?.address());
    let target = |relocation: object::Relocation| {
        let base = match relocation.target() {
            RelocationTarget::Symbol(index) => symbol_address(index).unwrap_or_default(),
            _ => 0,
        };
        base.wrapping_add_signed(relocation.addend())
    };
    file.dynamic_relocations()
        .into_iter()
        .flatten()
        .map(|(pointer_address, relocation)| (pointer_address, target(relocation)))
        .collect()
}

/// Every address that the code at `start` may compute. Each word after an `s_getpc_b64` is tried as the literal.
pub(super) fn addresses_in(code: &[u8], start: u64) -> Vec<u64> {
    let (words, _) = code.as_chunks();
    let mut addresses = Vec::new();
    for (index, _) in words.iter().enumerate().filter(|(_, word)| is_get_pc(u32::from_le_bytes(**word))) {
        let program_counter = start.wrapping_add((index as u64 + 1) * INSTRUCTION_WORD_SIZE);
        let literals = words[index + 1..].iter().take(ADDITIONS_WITHIN);
        addresses
            .extend(literals.map(|literal| program_counter.wrapping_add_signed(i32::from_le_bytes(*literal).into())));
    }
    addresses
}
