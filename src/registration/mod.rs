//! Plans the *registration object*: the host object that hands a program's device code to its runtimes.
//!
//! The object holds the fat binaries, the descriptors that the runtimes expect, and a constructor. The constructor's
//! code is the same in every link (`stubs/register.c`). The tables that are built here tell it what to register, and
//! they mirror the structures in that file, field by field. An *entry* is the record that clang leaves in a host object
//! for each kernel and device variable.
//!
//! A link, `fatlink dlink` and `fatlink wrap` each pass a [`RegistrationRequest`] to [`plan`]. The result is an
//! `ObjectPlan`: the object's sections and symbols, in no particular file format. A *fat binary* is a container of
//! *images*, each of which is the device code for one GPU. A *descriptor* is the structure that points a runtime at
//! them. A `kind` is a language: OpenMP, CUDA or HIP.

mod existing;
mod gpu;
mod nvcc;
mod openmp;
mod placement;
mod portable;

pub(crate) use self::{
    existing::{already_registered, is_ours, wrapped_kinds},
    portable::compile_job,
};
use crate::{
    base::{
        Error, OffloadKind, Pieces, Result,
        llvm::EntryLayout,
        machine::{Cpu, Machine, ObjectFormat},
    },
    format::{
        container::FatBinary,
        host::{
            read::{OffloadEntry, entry_array_name},
            variable_record::{self, VariableRecord},
            write::{
                LinkerArray, ObjectPlan, Placement, PointerTarget, Section, SectionItem, SectionPurpose, SymbolAlias,
                c_name,
            },
        },
    },
};

/// What one runtime is to be told.
#[derive(Debug)]
pub(crate) struct Registration<'a> {
    pub(crate) kind: OffloadKind,
    /// The fat binaries to register. CUDA and HIP have exactly one.
    pub(crate) binaries: Vec<FatBinary<'a>>,
    /// The entries of this language in all linked objects.
    pub(crate) entries: Vec<OffloadEntry<'a>>,
    /// The `__hip_fatbin*` and `__hip_gpubin_handle*` that objects from HIP's old driver (clang without
    /// `--offload-new-driver`) leave undefined.
    pub(crate) old_driver_symbols: Vec<&'a [u8]>,
    /// The `__cudaRegisterLinkedBinary_*` that nvcc's objects leave undefined.
    pub(crate) nvcc_modules: Vec<&'a [u8]>,
}

/// The kind of link that a registration object is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RegistrationPurpose {
    /// The link makes a program or shared library whose host objects take `host_size` bytes of memory.
    Link { host_size: u64 },
    /// The link is a `-r` link, whose output will be linked again.
    Relocatable,
    /// `fatlink wrap` makes the object for a link that fatlink will not see, so the program's entries are unknown.
    Wrap,
    /// `fatlink dlink` makes the object for nvcc's modules alone. Any entries in the program belong to other images.
    NvccDeviceLink,
}

/// All that one registration object is made from.
#[derive(Debug)]
pub(crate) struct RegistrationRequest<'a> {
    /// The host that the object is for.
    pub(crate) machine: Machine,
    pub(crate) purpose: RegistrationPurpose,
    /// The registrations, of which each language has at most one.
    pub(crate) registrations: Vec<Registration<'a>>,
    /// The records to leave for later links, which only an ELF object can hold.
    pub(crate) variable_records: Vec<VariableRecord<'a>>,
}

/// The local symbol of the table from which the constructor starts.
const PROGRAM_TABLE: &str = "fatlink_program";
/// The local symbol that marks an object from `fatlink wrap`.
const WRAP_MARK: &str = "fatlink_wrapped";
/// The size of clang 19's `__tgt_offload_entry` on a 64-bit host.
const LLVM19_ENTRY_SIZE: usize = 32;
/// The size of `__tgt_offload_entry` from clang 20 on, on a 64-bit host.
const ENTRY_SIZE: usize = 56;

/// Plans one object for all the runtimes. If fatlink has no stored code for the host's CPU, the plan lacks the
/// constructor's code and must go to [`compile_job`].
pub(crate) fn plan<'a>(request: &RegistrationRequest<'a>) -> Result<ObjectPlan<'a>> {
    if let Some(other) =
        request.registrations.iter().find(|registration| !OffloadKind::LINKED.contains(&registration.kind))
    {
        return Err(Error::unsupported(format!("fatlink cannot register {} device code", other.kind)));
    }
    let machine = &request.machine;
    if request.purpose == RegistrationPurpose::Relocatable && machine.format != ObjectFormat::Elf {
        return Err(Error::unsupported(format!("-r cannot link device code for {}", machine.triple))
            .help("put the objects in a static library, which keeps their device code for the final link"));
    }
    let mut tables = TableBuilder { machine, placement: placement::placement(request), plan: ObjectPlan::default() };
    // `program` collects the fields of `struct program`: `atexit`, and a pointer to each runtime's table or null.
    let mut program = vec![tables.label(PROGRAM_TABLE)];
    if request.purpose == RegistrationPurpose::Wrap {
        program.push(tables.label(WRAP_MARK));
    }
    program.push(tables.pointer("atexit"));
    for kind in OffloadKind::LINKED {
        let Some(registration) = request.registrations.iter().find(|registration| registration.kind == kind) else {
            program.push(NULL);
            continue;
        };
        let fields = match kind {
            OffloadKind::OpenMp => openmp::runtime(&mut tables, registration, request.purpose)?,
            _ => gpu::runtime(&mut tables, registration, request.purpose)?,
        };
        program.push(tables.add(SectionPurpose::Constants, &format!("fatlink_{}", kind.name()), fields));
        tables.plan.keep.extend(registration.entries.iter().map(|entry| entry.symbol.to_vec()));
    }
    tables.extend(SectionPurpose::Constants, program);

    let mut plan = tables.plan;
    plan.sections.extend(variable_notes(&request.variable_records));
    // The images go last, since gold aborts if the first writable section of a link is a large one.
    plan.sections.sort_by_key(|section| matches!(section.purpose, SectionPurpose::Images(..)));
    plan.keep.retain(|symbol| !symbol.is_empty());
    plan.keep.sort_unstable();
    plan.keep.dedup();
    plan.code = stored_code(machine);
    plan.constructor = Some(c_name(machine, "fatlink_register"));
    Ok(plan)
}

/// Returns a section with an ELF note for each record, unless there is no record.
fn variable_notes<'a>(records: &[VariableRecord<'_>]) -> Option<Section<'a>> {
    let note = |record: &VariableRecord<'_>| {
        let descriptor = record.descriptor();
        [
            SectionItem::U32(variable_record::size_field(variable_record::NOTE_NAME.len())),
            SectionItem::U32(variable_record::size_field(descriptor.len())),
            SectionItem::U32(variable_record::NOTE_TYPE),
            SectionItem::Bytes([variable_record::NOTE_NAME, &descriptor].concat().into()),
        ]
    };
    let alignment = variable_record::NOTE_ALIGNMENT as u64;
    let items = records.iter().flat_map(note).collect();
    (!records.is_empty()).then_some(Section { purpose: SectionPurpose::VariableNotes, alignment, items })
}

/// The functions of a language's runtime, in the order of its table's fields. The first one registers a binary. `None`
/// stands for a function that the runtime does not have.
pub(crate) fn runtime_functions(kind: OffloadKind) -> &'static [Option<&'static str>] {
    match kind {
        OffloadKind::OpenMp => &openmp::FUNCTIONS,
        OffloadKind::Cuda => &gpu::CUDA_FUNCTIONS,
        OffloadKind::Hip => &gpu::HIP_FUNCTIONS,
        OffloadKind::Sycl => &[],
    }
}

/// The object that was compiled from `stubs/register.c` for this host, if fatlink carries one.
fn stored_code(machine: &Machine) -> Option<&'static [u8]> {
    use ObjectFormat::{Elf, MachO, MinGw, Msvc};
    Some(match (machine.format, machine.cpu) {
        (Elf, Cpu::X86_64) => include_bytes!("../../stubs/built/elf-x86_64.o"),
        (Elf, Cpu::Aarch64) => include_bytes!("../../stubs/built/elf-aarch64.o"),
        (Elf, Cpu::Ppc64Le) => include_bytes!("../../stubs/built/elf-ppc64le.o"),
        (Elf, Cpu::Riscv64) => include_bytes!("../../stubs/built/elf-riscv64.o"),
        (Msvc | MinGw, Cpu::X86_64) => include_bytes!("../../stubs/built/coff-x86_64.o"),
        (Msvc | MinGw, Cpu::Aarch64) => include_bytes!("../../stubs/built/coff-aarch64.o"),
        (MachO, Cpu::X86_64) => include_bytes!("../../stubs/built/macho-x86_64.o"),
        (MachO, Cpu::Aarch64) => include_bytes!("../../stubs/built/macho-aarch64.o"),
        _ => return None,
    })
}

/// The array that clang puts this language's entries in.
fn entry_array(kind: OffloadKind, layout: EntryLayout) -> LinkerArray {
    LinkerArray {
        name: entry_array_name(kind, layout),
        record_size: if layout == EntryLayout::Llvm19 { LLVM19_ENTRY_SIZE } else { ENTRY_SIZE },
    }
}

/// A null pointer. A `Word` is a number with the size of a pointer.
const NULL: SectionItem<'static> = SectionItem::Word(0);

/// The fields of `struct array`: pointers to the start and the end of an array that the host linker gathers.
fn bounds_of<'a>(array: LinkerArray) -> [SectionItem<'a>; 2] {
    [SectionItem::Pointer(PointerTarget::Start(array)), SectionItem::Pointer(PointerTarget::End(array))]
}

/// An object's plan while it is filled in. The methods take names as C spells them, and add any prefix that the host's
/// symbols have.
struct TableBuilder<'m, 'a> {
    machine: &'m Machine,
    /// The kind of section that the fat binaries go into.
    placement: Placement,
    plan: ObjectPlan<'a>,
}

impl<'a> TableBuilder<'_, 'a> {
    /// Returns an item that gives this local name to what follows it.
    fn label(&self, name: &str) -> SectionItem<'a> {
        SectionItem::Label(c_name(self.machine, name))
    }

    /// Returns a pointer to the symbol `name`.
    fn pointer(&self, name: &str) -> SectionItem<'a> {
        self.pointer_into(name, 0)
    }

    /// Returns a pointer to `offset` bytes past the symbol `name`.
    fn pointer_into(&self, name: &str, offset: usize) -> SectionItem<'a> {
        SectionItem::Pointer(PointerTarget::Symbol(c_name(self.machine, name), offset))
    }

    /// The first fields of a runtime's table, which point to the runtime's functions.
    fn functions(&self, kind: OffloadKind) -> Vec<SectionItem<'a>> {
        runtime_functions(kind).iter().map(|name| name.map_or(NULL, |name| self.pointer(name))).collect()
    }

    /// Adds a named structure to the section for `purpose`, and returns a pointer to the structure.
    fn add(
        &mut self,
        purpose: SectionPurpose,
        name: &str,
        fields: impl IntoIterator<Item = SectionItem<'a>>,
    ) -> SectionItem<'a> {
        self.extend(purpose, [self.label(name)].into_iter().chain(fields));
        self.pointer(name)
    }

    /// Adds a fat binary under `name`, and returns a pointer to it.
    fn add_image(&mut self, kind: OffloadKind, name: &str, bytes: &Pieces<'a>) -> SectionItem<'a> {
        self.add(SectionPurpose::Images(kind, self.placement), name, [SectionItem::Bytes(bytes.clone())])
    }

    /// Defines a symbol at the address of `target`. `stored_name` is spelled as in a symbol table, with any prefix.
    fn alias(&mut self, stored_name: &[u8], target: &str) {
        self.plan.aliases.push(SymbolAlias { name: stored_name.to_vec(), target: c_name(self.machine, target) });
    }

    /// Appends items to the section for `purpose`, which is created on first use.
    fn extend(&mut self, purpose: SectionPurpose, items: impl IntoIterator<Item = SectionItem<'a>>) {
        if let Some(section) = self.plan.sections.iter_mut().find(|section| section.purpose == purpose) {
            return section.items.extend(items);
        }
        // HIP's fat binaries start on a page, since its runtime may map their code objects straight from the file.
        let alignment = if matches!(purpose, SectionPurpose::Images(OffloadKind::Hip, _)) { 4096 } else { 8 };
        self.plan.sections.push(Section { purpose, alignment, items: items.into_iter().collect() });
    }
}
