//! This folder has everything that a link does for the objects of `nvcc -rdc=true`.
//!
//! Each such compilation is a *module* with an ID. An object holds one module, or several if `ld -r` has merged
//! objects. A module has none of the offload entries with which clang lists kernels and variables. Its constructor
//! calls `__cudaRegisterLinkedBinary_ID`, which the device link defines, and the linked code is registered once every
//! module has called. The *registration object*, which fatlink adds to the host link, refers to each module's
//! `__fatbinwrap_ID`, so that the host linker loads them all. `REGISTER_MODULE` and `DESCRIPTOR` are the prefixes of
//! those two symbols.
//!
//! The table follows the stages of `link/stages.rs`. The *host selection* predicts which objects the host linker loads,
//! a *unit* is one object with its device code, a *recipe* is a device linker's final command, and an *image* is device
//! code for one GPU.
//!
//! | Stage | State | File |
//! |---|---|---|
//! | Host selection | [`Modules`]: the modules in archives and in shared libraries | `archives.rs`, `shared.rs` |
//! | Units | | `unit.rs` |
//! | Targets, commands | [`NvccLine`] and `NvccFlags`: nvcc's options, and what they mean | `command_line.rs`, `flags.rs`, `inputs.rs` |
//! | Recipes | [`Nvlink`]: how one device link differs from a link of images | `nvlink.rs` |
//! | Check, register | [`LinkedModules`]: the modules that the images hold | `linked.rs` |
//! | Host link | | `host_lto.rs` |
//!
//! `dlink.rs` runs the stages from units to register with no host link.

mod archives;
mod command_line;
mod dlink;
pub(super) mod flags;
mod host_lto;
mod inputs;
mod linked;
mod nvlink;
mod shared;
mod unit;

pub(crate) use self::dlink::dlink;
use self::shared::SharedModules;
pub(super) use self::{
    command_line::NvccLine,
    host_lto::host_lto_fault,
    linked::{LinkedModules, dropped_kernel},
    nvlink::Nvlink,
    unit::{ConstVariables, first_linked_by},
};
use crate::{
    base::{Arena, Symbol},
    format::host::nvcc::{DESCRIPTOR, REGISTER_MODULE},
    linkers::inputs::HostSelection,
};

/// The ID of a module, as it stands at the end of the module's symbols.
type ModuleId<'a> = &'a [u8];

/// The modules on the host linker's command line that the host linker alone would not bring into the program.
#[derive(Default)]
pub(super) struct Modules<'a> {
    /// The modules in archives that nvcc's own link would load.
    archived: Vec<ModuleId<'a>>,
    /// The modules whose host code is in shared libraries.
    shared: SharedModules<'a>,
}

impl<'a> Modules<'a> {
    /// Looks through the archives and shared libraries on the host's line. A module is *waiting* if nothing on the
    /// command line holds its device link.
    pub(super) fn find(selection: &HostSelection<'a>, arena: &'a Arena) -> Self {
        let mut archived = archives::modules(&selection.inputs, arena);
        let has_runtime = selection.provides(b"__cudaRegisterFatBinary");
        if archived.is_empty() && !has_runtime {
            return Self::default();
        }
        let mut shared = SharedModules::read(selection, arena);
        let has_waiting_object = !archived.is_empty() && archives::has_waiting_module(selection);
        if has_waiting_object {
            shared.adopt_twins(&archived);
        }
        archived.retain(|id| !is_linked(id, selection) && !shared.is_finished(id));

        // A program that has nothing to do with CUDA must get no member that it did not ask for. The archived modules
        // are therefore kept only if some module waits for this link, or if the program has CUDA's runtime and the user
        // has not run `nvcc -dlink`.
        let is_left_to_fatlink = || has_runtime && !archives::has_device_link(selection);
        let are_wanted = || has_waiting_object || shared.has_waiting_library() || is_left_to_fatlink();
        if !archived.is_empty() && !are_wanted() {
            archived.clear();
        }
        Self { archived, shared }
    }

    /// The `__fatbinwrap_ID` of each archived module. The registration object refers to these symbols, so the host
    /// linker will load those members.
    pub(super) fn wanted_symbols(&self) -> Vec<Vec<u8>> {
        self.archived.iter().map(|id| [DESCRIPTOR, id].concat()).collect()
    }
}

/// Whether some file on the command line holds the device link of the module, and so defines its
/// `__cudaRegisterLinkedBinary_ID`.
fn is_linked(id: ModuleId<'_>, selection: &HostSelection<'_>) -> bool {
    selection.provides(&[REGISTER_MODULE, id].concat())
}

/// The modules whose constructors are in a file with these symbols.
fn modules_in<'a>(symbols: &[Symbol<'a>]) -> impl Iterator<Item = ModuleId<'a>> {
    symbols.iter().filter(|symbol| !symbol.is_defined()).filter_map(|symbol| symbol.name.strip_prefix(REGISTER_MODULE))
}

/// The modules of which a file with these symbols holds the device link.
fn modules_linked_by<'a>(symbols: &[Symbol<'a>]) -> impl Iterator<Item = ModuleId<'a>> {
    symbols.iter().filter(|symbol| symbol.is_defined()).filter_map(|symbol| symbol.name.strip_prefix(REGISTER_MODULE))
}
