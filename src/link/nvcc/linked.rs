//! Records which of nvcc's modules the linked images hold, and what that asks of the host link.
//!
//! A *module* is one compilation by `nvcc -rdc=true`. Its constructor calls `__cudaRegisterLinkedBinary_ID`, and this
//! file knows a module by the name of that function. The images are registered only when every module in them has made
//! its call, so the host linker must load the host code of all those modules.
//!
//! A *unit* is one object with its device code. It holds one module, or several if `ld -r` has merged objects.
//!
//! An *image* is the linked device code for one GPU, and a *plan* describes the link that made it. A module is *pulled*
//! if it was taken from a library only because other device code needs it. The *registration object* is the object that
//! fatlink adds to the host link to hand the images to CUDA's runtime.

use std::{ffi::OsString, path::PathBuf};

use foldhash::HashSet;
use indexmap::IndexSet;

use super::{Modules, nvlink::refers_to_any};
use crate::{
    base::{Pieces, Result, Target},
    format::{
        host::{
            nvcc::{self, REGISTER_MODULE},
            read,
        },
        payload,
    },
    link::{
        plan::DeviceLinkPlan,
        units::unit::{Unit, UnitSource},
    },
};

/// What the device links have taken, or left, of nvcc's modules beyond those that the host linker loads anyway.
#[derive(Default)]
pub(in crate::link) struct LinkedModules<'a> {
    /// The library modules that only device code needs. They must be registered too, which makes the host linker load
    /// them.
    pulled: IndexSet<&'a [u8]>,
    /// The libraries that hold pulled modules and that the host's line may lack.
    libraries: IndexSet<PathBuf>,
    /// The kernels and variables that nvlink was free to drop.
    droppable: HashSet<&'a [u8]>,
}

impl<'a> LinkedModules<'a> {
    /// Collects the modules of all device links. `images` has the result of each of `plans`, in the same order.
    pub(in crate::link) fn new(plans: &[DeviceLinkPlan<'_, 'a>], images: &[&'a [u8]]) -> Self {
        let mut linked = Self::default();
        for (plan, image) in plans.iter().zip(images) {
            linked.droppable.extend(&plan.nvlink.droppable);
            // nvlink chooses the members of the device runtime itself, and only the image shows which it took.
            for member in &plan.nvlink.device_runtime {
                let in_image = payload::defined_names(image).ok().flatten().unwrap_or_default();
                if member.names.iter().any(|name| in_image.contains(name)) {
                    linked.pulled.extend(&member.modules);
                    linked.libraries.insert(member.archive.clone());
                }
            }
            for unit in plan.members.linked.iter().filter(|member| member.pulled.is_some()).map(|member| member.unit) {
                linked.pulled.extend(unit.nvcc_modules());
                if unit.is_from_nvcc() && matches!(unit.id.source, UnitSource::Named(_)) {
                    linked.libraries.insert(unit.origin.path().to_owned());
                }
            }
        }
        linked
    }

    /// The libraries to add to the host's line.
    pub(in crate::link) fn host_args(&self) -> impl Iterator<Item = OsString> {
        self.libraries.iter().map(OsString::from)
    }

    /// The `__cudaRegisterLinkedBinary_ID` functions that the registration object must define, one for each module that
    /// it waits for.
    pub(in crate::link) fn to_register(&self, units: &[Unit<'a>], modules: &Modules<'a>) -> Vec<&'a [u8]> {
        // A module in a shared library that has its own device link would never call the program's function.
        let is_finished =
            |name: &[u8]| name.strip_prefix(REGISTER_MODULE).is_some_and(|id| modules.shared.is_finished(id));
        let pulled = self.pulled.iter().copied().filter(|name| !is_finished(name));
        let all: IndexSet<&[u8]> = units.iter().flat_map(Unit::nvcc_modules).chain(pulled).collect();
        all.into_iter().collect()
    }

    /// Whether this object is a pulled module, which the host linker loads only because the registration object refers
    /// to it.
    pub(in crate::link) fn has_pulled(&self, object: &[u8]) -> bool {
        let is_pulled = |name: &[u8]| self.pulled.contains(name);
        !self.pulled.is_empty()
            && read::symbols(object)
                .is_ok_and(|all| all.iter().any(|symbol| !symbol.is_defined() && is_pulled(symbol.name)))
    }

    /// Whether this host object, of which nvlink knew nothing, refers to a kernel or variable that nvlink may have
    /// dropped.
    pub(in crate::link) fn may_have_dropped_symbol_of(&self, object: &[u8]) -> bool {
        !self.droppable.is_empty() && refers_to_any(object, |name| self.droppable.contains(name))
    }
}

impl<'a> Modules<'a> {
    /// Exports the registration object's `__cudaRegisterLinkedBinary_ID` functions if shared libraries call them, and
    /// otherwise returns the object as it is.
    pub(in crate::link) fn finish_registration<'p>(
        &self,
        object: Pieces<'p>,
        units: &[Unit<'a>],
    ) -> Result<Pieces<'p>> {
        if !self.has_twins_among(units) {
            return Ok(object);
        }
        Ok(nvcc::with_modules_exported(object.joined().into_owned())?.into())
    }
}

/// Finds a kernel that the unit's host code launches and its device code for `target` defines, but that the linked
/// image lacks. `lacks` tells whether the image lacks a symbol.
pub(in crate::link) fn dropped_kernel<'a>(
    unit: &Unit<'a>,
    target: &Target,
    lacks: impl Fn(&[u8]) -> bool,
) -> Option<&'a [u8]> {
    let launched: HashSet<&[u8]> = nvcc::launched_kernels(unit.bytes).into_iter().collect();
    if launched.is_empty() {
        return None;
    }
    let images = unit.code_for(target, |_| true).into_iter().flatten();
    let symbols = images.flat_map(|(code, symbols)| if code.is_lto_ir { unit.host_symbols.clone() } else { symbols });
    let mut launched_kernels = symbols.filter(|symbol| symbol.is_defined() && launched.contains(symbol.name));
    launched_kernels.find(|symbol| lacks(symbol.name)).map(|symbol| symbol.name)
}
