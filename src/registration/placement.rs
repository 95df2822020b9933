//! Keeping device code from pushing the host's code and data apart.
//!
//! x86-64 code reaches its data with 32-bit offsets, and linkers put read-only sections between or before the two.
//! Images go behind everything when they would not fit. They lose their usual section names there, because GNU ld
//! places sections by name alone, so they are moved only when they must be.

use super::{RegistrationPurpose, RegistrationRequest};
use crate::{
    base::machine::{Cpu, ObjectFormat},
    format::host::write::Placement,
};

const REACH: u64 = 1 << 31;
/// For what the linker adds: offset tables, dynamic symbols and relocations, and alignment.
const MARGIN: u64 = 128 << 20;
/// Stands for the rest of a program that is linked later.
const UNSEEN_HOST: u64 = 1 << 30;

pub(super) fn placement(request: &RegistrationRequest<'_>) -> Placement {
    let binaries = request.registrations.iter().flat_map(|registration| &registration.binaries);
    let images: u64 = binaries.map(|binary| binary.bytes.len() as u64).sum();
    let (host, usual) = match request.purpose {
        RegistrationPurpose::Link { host_size } => (host_size.saturating_add(MARGIN), Placement::Usual),
        RegistrationPurpose::Relocatable => (UNSEEN_HOST, Placement::Relocatable),
        RegistrationPurpose::Wrap | RegistrationPurpose::NvccDeviceLink => (UNSEEN_HOST, Placement::Usual),
    };
    let has_large_sections = request.machine.format == ObjectFormat::Elf && request.machine.cpu == Cpu::X86_64;
    if has_large_sections && host.saturating_add(images) > REACH { Placement::Far } else { usual }
}
