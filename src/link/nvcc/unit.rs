//! What only a unit from nvcc has.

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
    link::units::unit::{Constructor, DeviceCode, Unit, is_identifying, is_named},
};

/// The constructor of an object with these symbols, if it is nvcc's. Every object has one, even if it has no kernel.
pub(in crate::link) fn constructor<'a>(host_symbols: &[Symbol<'a>]) -> Option<Constructor<'a>> {
    let undefined = || host_symbols.iter().filter(|symbol| !symbol.is_defined()).map(|symbol| symbol.name);
    let calls = |function: &[u8]| undefined().any(|name| is_named(name, function));
    let awaited: Vec<&[u8]> = undefined().filter(|name| is_named(name, REGISTER_MODULE)).collect();
    (!awaited.is_empty()).then(|| Constructor {
        awaited,
        registers_kernels: calls(b"__cudaRegisterFunction"),
        registers_variables: calls(b"__cudaRegisterVar") || calls(b"__cudaRegisterManagedVar"),
    })
}

/// The first of the user's units whose device link is the object with these symbols, as `nvcc -dlink` writes it.
pub(in crate::link) fn first_linked_by<'u, 'a>(symbols: &[Symbol<'_>], units: &'u [Unit<'a>]) -> Option<&'u Unit<'a>> {
    let linked: HashSet<&[u8]> = modules_linked_by(symbols).collect();
    let mut own = units.iter().filter(|unit| !linked.is_empty() && !unit.is_cuda_device_runtime());
    own.find(|unit| modules_in(&unit.host_symbols).any(|id| linked.contains(id)))
}

/// The variables of a unit from nvcc that are `const`. A cubin does not show that, but each variable's shadow on the host does.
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

/// The two sides spell the symbol of a static variable differently.
fn name_in_source(symbol: &[u8]) -> String {
    names::without_build_namespaces(&names::readable(symbol))
}

impl<'a> Unit<'a> {
    /// The function that each of its modules calls. An object has several modules only after `ld -r`.
    pub(crate) fn nvcc_modules(&self) -> impl Iterator<Item = &'a [u8]> {
        let awaited = self.constructor.iter().flat_map(|constructor| &constructor.awaited);
        awaited.copied().filter(|name| is_named(name, REGISTER_MODULE))
    }

    pub(super) fn is_from_nvcc(&self) -> bool {
        self.nvcc_modules().next().is_some()
    }

    /// Whether it is a fatbin or LTO-IR with no object around it. nvlink takes such a file as it is.
    pub(super) fn is_bare_library(&self) -> bool {
        container::recognise(self.bytes) == Some(Container::Fatbin) || ImageFormat::of(self.bytes) == ImageFormat::LtoIr
    }

    /// Whether it is CUDA's device runtime, of which every image has a copy that keeps its own state.
    pub(in crate::link) fn is_cuda_device_runtime(&self) -> bool {
        nvcc::is_device_runtime(self.origin.path())
    }

    /// The option of its own compiler that adds a target.
    pub(crate) fn compile_flag(&self, target: &Target) -> String {
        let code = if self.code.iter().any(|code| code.is_lto_ir) { "lto" } else { "sm" };
        target
            .nvcc_flag(code)
            .filter(|_| self.is_from_nvcc() || self.is_bare_library())
            .unwrap_or_else(|| target.compile_flag())
    }

    /// The symbols of one of its images. LTO-IR shows none, but nvcc gives the host a stub for each device function and a
    /// shadow for each variable, under the same names.
    pub(crate) fn likely_symbols(&self, code: &DeviceCode<'a>) -> Result<Vec<Symbol<'a>>> {
        if !code.is_lto_ir {
            return code.symbols();
        }
        let may_be_on_device = |symbol: &&Symbol<'a>| {
            symbol.function || !symbol.is_defined() || nvcc::may_register(self.bytes, symbol.name)
        };
        Ok(self.host_symbols.iter().filter(may_be_on_device).copied().collect())
    }

    /// Its host symbols that no other compilation has.
    pub(crate) fn identifying_symbols(&self) -> impl Iterator<Item = &'a [u8]> {
        let defined = self.host_symbols.iter().filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name);
        defined.filter(|name| is_identifying(name))
    }
}
