//! Decides where in the program the device images go, so that they do not push the host's code and data apart.
//!
//! x86-64 code reaches its data with 32-bit offsets, and linkers put read-only sections between or before the two.
//! Images that would not fit are placed behind everything else. There they lose their usual section names, because GNU
//! ld places sections by name alone, so images are moved only when they must be.
//!
//! An *image* is the linked device code for one GPU. `registration/mod.rs` calls [`placement`] when it plans the object
//! that carries the images into the host link. The answer is `Usual` for the section in which the vendors' tools look,
//! `Relocatable` for the section of a `-r` link, or `Far` for one behind all host code and data.

use super::{RegistrationPurpose, RegistrationRequest};
use crate::{
    base::machine::{Cpu, ObjectFormat},
    format::host::write::Placement,
};

/// The furthest that a signed 32-bit offset reaches.
const REACH: u64 = 1 << 31;
/// The room that is left for what the linker adds: offset tables, dynamic symbols, relocations and alignment.
const MARGIN: u64 = 128 << 20;
/// The size that is assumed for the host's code and data when the program is linked later, out of fatlink's sight.
const UNSEEN_HOST: u64 = 1 << 30;

/// Where the images of this request go.
pub(super) fn placement(request: &RegistrationRequest<'_>) -> Placement {
    let binaries = request.registrations.iter().flat_map(|registration| &registration.binaries);
    let image_bytes: u64 = binaries.map(|binary| binary.bytes.len() as u64).sum();
    let (host_bytes, usual) = match request.purpose {
        RegistrationPurpose::Link { host_size } => (host_size.saturating_add(MARGIN), Placement::Usual),
        RegistrationPurpose::Relocatable => (UNSEEN_HOST, Placement::Relocatable),
        RegistrationPurpose::Wrap | RegistrationPurpose::NvccDeviceLink => (UNSEEN_HOST, Placement::Usual),
    };
    let has_large_sections = request.machine.format == ObjectFormat::Elf && request.machine.cpu == Cpu::X86_64;
    if has_large_sections && host_bytes.saturating_add(image_bytes) > REACH { Placement::Far } else { usual }
}
