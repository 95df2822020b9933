//! This file tells what fatlink needs to know about a unit (one object with its device code) that comes from
//! `nvcc -rdc=true`.
//!
//! Each compilation by nvcc is a *module* with an ID. Its host code has a constructor that calls
//! `__cudaRegisterLinkedBinary_ID`, which the device link defines. The host code also has a *shadow* for each device
//! variable: a host variable that stands for it in calls to the runtime.
//!
//! `REGISTER_MODULE` is the prefix of that function's name. An *image* is a unit's device code for one GPU, and
//! *LTO-IR* is the intermediate code of `nvcc -dlto`. Most of this file is methods of [`Unit`], which is defined in
//! `link/units/unit.rs`.

use foldhash::HashSet;

use super::{modules_in, modules_linked_by};
use crate::{
    base::{ImageFormat, Result, Symbol, Target},
    format::{
        container::{self, Container},
        host::{
            nvcc::{self, REGISTER_MODULE},
            read,
        },
        payload::names,
    },
    link::units::unit::{DeviceCode, Unit, is_identifying, is_named},
};

/// The first of `units` whose module has been linked by the output of `nvcc -dlink` that has these `symbols`. CUDA's
/// device runtime does not count, since it is not the user's.
pub(in crate::link) fn first_linked_by<'u, 'a>(symbols: &[Symbol<'_>], units: &'u [Unit<'a>]) -> Option<&'u Unit<'a>> {
    let linked: HashSet<&[u8]> = modules_linked_by(symbols).collect();
    let mut users_units = units.iter().filter(|unit| !linked.is_empty() && !unit.is_cuda_device_runtime());
    users_units.find(|unit| modules_in(&unit.host_symbols).any(|id| linked.contains(id)))
}

/// The source names of the `const` device variables of a unit from nvcc. A cubin does not show whether a variable is
/// `const`, but its shadow on the host does.
pub(in crate::link) struct ConstVariables(HashSet<String>);

impl ConstVariables {
    pub(in crate::link) fn of(unit: &Unit<'_>) -> Self {
        let shadows = if unit.is_from_nvcc() { read::variables(unit.bytes) } else { Vec::new() };
        let (constant, writable): (Vec<_>, Vec<_>) = shadows.iter().partition(|shadow| shadow.is_constant);
        let mut names: HashSet<String> = constant.iter().map(|shadow| name_in_source(shadow.name)).collect();
        // An object that `ld -r` has merged may have several static variables of one name.
        for shadow in writable {
            names.remove(&name_in_source(shadow.name));
        }
        Self(names)
    }

    pub(in crate::link) fn contains(&self, device_symbol: &[u8]) -> bool {
        self.0.contains(&name_in_source(device_symbol))
    }
}

/// The name of a variable as the source spells it. Symbols cannot be compared, since host and device spell that of a
/// static variable differently.
fn name_in_source(symbol: &[u8]) -> String {
    names::without_build_namespaces(&names::readable(symbol))
}

impl<'a> Unit<'a> {
    /// The `__cudaRegisterLinkedBinary_ID` of each module in the unit. An object has several modules only after `ld
    /// -r`.
    pub(crate) fn nvcc_modules(&self) -> impl Iterator<Item = &'a [u8]> {
        let awaited = self.constructor.iter().flat_map(|constructor| &constructor.awaited);
        awaited.copied().filter(|name| is_named(name, REGISTER_MODULE))
    }

    pub(super) fn is_from_nvcc(&self) -> bool {
        self.nvcc_modules().next().is_some()
    }

    /// Whether the unit is a fatbin or LTO-IR file with no host object around it. nvlink takes such a file as it is.
    pub(super) fn is_bare_library(&self) -> bool {
        container::recognise(self.bytes) == Some(Container::Fatbin) || ImageFormat::of(self.bytes) == ImageFormat::LtoIr
    }

    /// Whether the unit is part of CUDA's device runtime (`libcudadevrt`). Every image has its own copy of that, with
    /// its own state.
    pub(in crate::link) fn is_cuda_device_runtime(&self) -> bool {
        nvcc::is_device_runtime(self.origin.path())
    }

    /// The option that makes the unit's compiler, nvcc or clang, add code for `target`.
    pub(crate) fn compile_flag(&self, target: &Target) -> String {
        let code = if self.code.iter().any(|code| code.is_lto_ir) { "lto" } else { "sm" };
        if (self.is_from_nvcc() || self.is_bare_library())
            && let Some(flag) = target.nvcc_flag(code)
        {
            return flag;
        }
        target.compile_flag()
    }

    /// The symbols of one of the unit's images. LTO-IR cannot be read, so its symbols are guessed from the host's: nvcc
    /// gives the host a stub for each device function and a shadow for each variable, under the same names.
    pub(crate) fn likely_symbols(&self, code: &DeviceCode<'a>) -> Result<Vec<Symbol<'a>>> {
        if !code.is_lto_ir {
            return code.symbols();
        }
        let may_be_on_device = |symbol: &&Symbol<'a>| {
            symbol.function || !symbol.is_defined() || nvcc::may_register(self.bytes, symbol.name)
        };
        Ok(self.host_symbols.iter().filter(may_be_on_device).copied().collect())
    }

    /// The host symbols of the unit that no other compilation defines.
    pub(crate) fn identifying_symbols(&self) -> impl Iterator<Item = &'a [u8]> {
        let defined = self.host_symbols.iter().filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name);
        defined.filter(|name| is_identifying(name))
    }
}
