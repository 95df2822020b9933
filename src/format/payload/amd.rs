//! Reads the target and the kernels of an AMD code object, and checks that ROCm can load it.
//!
//! A code object is an ELF file whose `e_flags` name the GPU, and whose notes describe the kernels in MessagePack. One
//! that was linked from several objects has a note for each. See <https://llvm.org/docs/AMDGPUUsage.html>.
//!
//! The features of a target are `xnack` and `sramecc`. A `ReadAllowance` caps the bytes that a file's tables may refer
//! to, since they can name the same bytes many times.

use foldhash::HashSet;
use object::{
    LittleEndian as Le, Object, ObjectSymbol, RelocationTarget, SymbolIndex, elf,
    read::elf::{FileHeader, SectionHeader},
};
use rmpv::ValueRef;

use super::{Kernel, damaged, names};
use crate::base::{
    Error, ErrorKind, ReadAllowance, Result, Target,
    target::{AMD_TRIPLE, AmdId},
};

/// Each kernel has a second symbol, for its descriptor.
pub(super) const KERNEL_DESCRIPTOR_SUFFIX: &[u8] = b".kd";
/// The type of the note that describes the kernels.
const NT_AMDGPU_METADATA: u32 = 32;
/// Metadata nests five deep. The decoder counts each level more than once.
const MAX_NESTING: usize = 64;
/// The `e_ident` ABI version of code object 4, the first to give each feature two bits.
const TWO_BIT_FEATURES_ABI: u8 = 2;
/// The bits of `e_flags` that name the processor.
const EF_AMDGPU_MACH: u32 = 0xff;
// Each feature has two bits of `e_flags`, at these positions. The other two values mean "unsupported" and "any".
const XNACK_SHIFT: u32 = 8;
const SRAMECC_SHIFT: u32 = 10;
const FEATURE_OFF: u32 = 2;
const FEATURE_ON: u32 = 3;

/// The processors, by their values of `EF_AMDGPU_MACH`.
#[rustfmt::skip]
const PROCESSORS: &[(u32, &str)] = &[
    (0x20, "gfx600"), (0x21, "gfx601"), (0x22, "gfx700"), (0x23, "gfx701"), (0x24, "gfx702"), (0x25, "gfx703"),
    (0x26, "gfx704"), (0x3a, "gfx602"), (0x3b, "gfx705"), (0x3c, "gfx805"),
    (0x28, "gfx801"), (0x29, "gfx802"), (0x2a, "gfx803"), (0x2b, "gfx810"), (0x2c, "gfx900"), (0x2d, "gfx902"),
    (0x2e, "gfx904"), (0x2f, "gfx906"), (0x30, "gfx908"), (0x31, "gfx909"), (0x32, "gfx90c"), (0x33, "gfx1010"),
    (0x34, "gfx1011"), (0x35, "gfx1012"), (0x36, "gfx1030"), (0x37, "gfx1031"), (0x38, "gfx1032"), (0x39, "gfx1033"),
    (0x3d, "gfx1035"), (0x3e, "gfx1034"), (0x3f, "gfx90a"), (0x40, "gfx940"), (0x41, "gfx1100"), (0x42, "gfx1013"),
    (0x43, "gfx1150"), (0x44, "gfx1103"), (0x45, "gfx1036"), (0x46, "gfx1101"), (0x47, "gfx1102"), (0x48, "gfx1200"),
    (0x49, "gfx1250"), (0x4a, "gfx1151"), (0x4b, "gfx941"), (0x4c, "gfx942"), (0x4e, "gfx1201"), (0x4f, "gfx950"),
    (0x51, "gfx9-generic"), (0x52, "gfx10-1-generic"), (0x53, "gfx10-3-generic"), (0x54, "gfx11-generic"),
    (0x55, "gfx1152"), (0x58, "gfx1153"), (0x59, "gfx12-generic"), (0x5a, "gfx1251"), (0x5f, "gfx9-4-generic"),
    (0x50, "gfx1310"), (0x57, "gfx1154"), (0x5b, "gfx12-5-generic"), (0x5c, "gfx1172"), (0x5d, "gfx1170"),
    (0x5e, "gfx1171"), (0x62, "gfx11-7-generic"), (0x63, "gfx13-generic"),
];

/// Returns the processor and the features that the code object is for.
pub(super) fn target(bytes: &[u8]) -> Result<Option<Target>> {
    let header = elf::FileHeader64::<Le>::parse(bytes).map_err(damaged)?;
    let flags = header.e_flags(Le).0;
    let Some(&(_, processor)) = PROCESSORS.iter().find(|(number, _)| *number == flags & EF_AMDGPU_MACH) else {
        // A GPU that is newer than the table is still named in the notes.
        let named = |note| {
            let id = text(field(note, "amdhsa.target")?)?;
            Some(Target::new(AMD_TRIPLE, &id[id.find("gfx")?..]))
        };
        return Ok(metadata(bytes)?.iter().find_map(named));
    };
    let feature = |shift: u32| match flags >> shift & 3 {
        setting @ (FEATURE_OFF | FEATURE_ON) if header.e_ident.abi_version >= TWO_BIT_FEATURES_ABI => {
            Some(setting == FEATURE_ON)
        }
        _ => None,
    };
    let id = AmdId { processor, xnack: feature(XNACK_SHIFT), sramecc: feature(SRAMECC_SHIFT) };
    Ok(Some(Target::new(AMD_TRIPLE, &id.to_string())))
}

/// Returns the version of the code object, which is two more than its ELF ABI version.
pub(super) fn version(bytes: &[u8]) -> Option<u32> {
    Some(u32::from(elf::FileHeader64::<Le>::parse(bytes).ok()?.e_ident.abi_version) + 2)
}

/// Returns the kernels that the notes describe.
pub(super) fn kernels(bytes: &[u8]) -> Result<Vec<Kernel>> {
    let mut kernels = Vec::new();
    for note in metadata(bytes)? {
        for kernel in field(&note, "amdhsa.kernels").and_then(ValueRef::as_array).into_iter().flatten() {
            let number = |key| field(kernel, key).and_then(ValueRef::as_u64);
            kernels.push(Kernel {
                registers: number(".vgpr_count"),
                scalar_registers: number(".sgpr_count"),
                accumulation_registers: number(".agpr_count"),
                spills: number(".vgpr_spill_count"),
                scalar_spills: number(".sgpr_spill_count"),
                shared_memory: number(".group_segment_fixed_size"),
                stack: number(".private_segment_fixed_size"),
                parameters: number(".kernarg_segment_size"),
                ..Kernel::with_symbol(field(kernel, ".name").and_then(text).unwrap_or_default().as_bytes())
            });
        }
    }
    Ok(kernels)
}

/// Refuses a linked code object that HIP's or OpenMP's runtime would refuse, or crash on.
pub(crate) fn check_loadable(bytes: &[u8], target: &Target) -> Result<()> {
    let refusal =
        |cause: &str| Error::new(ErrorKind::Check, format!("ROCm cannot load the code object for {target}: {cause}"));
    let stripped = |what: &str| {
        refusal(&format!("it has been stripped of {what}"))
            .help("strip no more than its debug data, as --strip-debug does")
    };
    let file = object::File::parse(bytes).map_err(damaged)?;
    // The loader finds the kernels' descriptors through the full symbol table.
    if file.section_by_name(".strtab").is_none() || file.symbol_table().is_none() {
        return Err(stripped("its symbol table"));
    }
    let mut allowance = ReadAllowance::new(bytes.len(), "code object");
    let mut symtab_names = HashSet::default();
    for symbol in file.symbols() {
        symtab_names.insert(allowance.count(symbol.name_bytes().map_err(damaged)?)?);
    }
    let symbol_of = |(_, relocation): (u64, object::Relocation)| match relocation.target() {
        RelocationTarget::Symbol(index) => Some(index),
        _ => None,
    };
    let relocated: HashSet<SymbolIndex> =
        file.dynamic_relocations().into_iter().flatten().filter_map(symbol_of).collect();

    let mut has_kernels = false;
    for symbol in file.dynamic_symbols() {
        let name = allowance.count(symbol.name_bytes().map_err(damaged)?)?;
        // Old compilers leave undefined symbols for shared memory, which no relocation uses.
        if symbol.is_undefined() && relocated.contains(&symbol.index()) {
            return Err(refusal(&format!("it uses `{}`, which it does not define", names::readable(name))));
        }
        let Some(kernel) = name.strip_suffix(KERNEL_DESCRIPTOR_SUFFIX) else { continue };
        has_kernels = true;
        if !symtab_names.contains(name) {
            return Err(stripped(&format!("the symbol of `{}`", names::readable(kernel))));
        }
    }
    if has_kernels && metadata(bytes)?.is_empty() {
        return Err(stripped("the note that describes its kernels"));
    }
    Ok(())
}

/// What a kernel says about the launches that it is made for.
pub(crate) struct LaunchBound {
    /// The most threads that a work-group may have.
    pub(crate) threads: u64,
    /// The number of threads in a wave.
    pub(crate) lanes: u64,
    pub(crate) has_dynamic_stack: bool,
}

/// Returns each kernel with its launch bound.
pub(crate) fn launch_bounds(bytes: &[u8]) -> Result<Vec<(Kernel, LaunchBound)>> {
    let notes = metadata(bytes)?;
    let described = notes.iter().filter_map(|note| field(note, "amdhsa.kernels")?.as_array()).flatten();
    let bound = |kernel: &ValueRef<'_>| {
        let number = |key| field(kernel, key).and_then(ValueRef::as_u64).unwrap_or(0);
        LaunchBound {
            threads: number(".max_flat_workgroup_size"),
            lanes: number(".wavefront_size"),
            has_dynamic_stack: field(kernel, ".uses_dynamic_stack") == Some(&ValueRef::Boolean(true)),
        }
    };
    Ok(kernels(bytes)?.into_iter().zip(described.map(bound)).collect())
}

/// Decodes the MessagePack document of each metadata note.
fn metadata(bytes: &[u8]) -> Result<Vec<ValueRef<'_>>> {
    let sections = elf::FileHeader64::<Le>::parse(bytes).and_then(|header| header.section_headers(Le, bytes));
    let mut documents = Vec::new();
    let mut allowance = ReadAllowance::new(bytes.len(), "code object");
    for section in sections.map_err(damaged)? {
        for note in section.notes(Le, bytes).map_err(damaged)?.into_iter().flatten() {
            let note = note.map_err(damaged)?;
            allowance.spend(size_of::<elf::NoteHeader64<Le>>() + note.desc().len())?;
            if note.name() == b"AMDGPU" && note.n_type(Le).0 == NT_AMDGPU_METADATA {
                let value = rmpv::decode::read_value_ref_with_max_depth(&mut note.desc(), MAX_NESTING);
                documents.push(value.map_err(|cause| Error::damaged(format!("damaged AMD metadata: {cause}")))?);
            }
        }
    }
    Ok(documents)
}

/// Returns the value of `key` in a MessagePack map.
fn field<'v, 'a>(map: &'v ValueRef<'a>, key: &str) -> Option<&'v ValueRef<'a>> {
    let ValueRef::Map(pairs) = map else { return None };
    pairs.iter().find(|(name, _)| text(name) == Some(key)).map(|(_, value)| value)
}

fn text<'v>(value: &'v ValueRef<'_>) -> Option<&'v str> {
    let ValueRef::String(text) = value else { return None };
    text.as_str()
}
