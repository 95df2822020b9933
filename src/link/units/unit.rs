//! This file defines a *unit*, which is one object or archive member with its device code. It also has the rules for
//! which of a unit's images *serve* a target, that is, can be linked for it. `read.rs` makes the units, and every later
//! stage of a link reads them.
//!
//! An object has one *image* for each GPU that it was compiled for. Its host code tells the runtime of its kernels and
//! device variables in one of two ways. clang's new offload driver leaves an *entry* for each, and code that fatlink
//! adds to the program later walks the entries. nvcc and HIP's old driver (clang without `--offload-new-driver`) give
//! the object a constructor that registers them itself.

use std::cmp::Reverse;

use foldhash::HashSet;

use crate::{
    base::{Image, ImageFormat, OffloadKind, Origin, Result, Symbol, Target, target::Sm},
    format::{
        host::{
            nvcc::{DESCRIPTOR, REGISTER_MODULE},
            read::{self, OffloadEntry},
        },
        payload,
    },
};

/// Where a unit was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum UnitSource {
    /// The unit is among the objects that the host linker loads.
    Host,
    /// The unit is an archive member that the host linker does not load. The number is the archive's index in
    /// `HostSelection::unextracted`, the list of archives with such members.
    Unextracted(usize),
    /// The unit is in a file that only device linkers are given. The number tells those files apart.
    Named(usize),
}

/// The identity of a unit. A name would not do, since an archive may have two members of one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UnitId {
    pub(crate) source: UnitSource,
    /// The object's position within its source.
    pub(crate) index: usize,
}

/// An object or archive member: what its host side registers, and the device code that it carries.
#[derive(Clone, Debug)]
pub(crate) struct Unit<'a> {
    pub(crate) id: UnitId,
    /// The object's name in messages, such as `main.o` or `libfoo.a(bar.o)`.
    pub(crate) origin: Origin,
    /// The whole object file.
    pub(crate) bytes: &'a [u8],
    /// The object's images that await a device link.
    pub(crate) code: Vec<DeviceCode<'a>>,
    /// Whether the object comes from HIP's old driver, which bundles the device code with the host code.
    pub(crate) is_bundled: bool,
    pub(crate) entries: Vec<OffloadEntry<'a>>,
    /// The object's own registration code, if it comes from nvcc or HIP's old driver.
    pub(crate) constructor: Option<Constructor<'a>>,
    /// The major LLVM version of the object's compiler, if it is known.
    pub(crate) llvm_major: Option<u32>,
    /// The global symbols of the object's host code.
    pub(crate) host_symbols: Vec<Symbol<'a>>,
}

/// The constructor in which an object from nvcc or from HIP's old driver registers its kernels and variables. Such an
/// object has no entries.
#[derive(Clone, Debug)]
pub(crate) struct Constructor<'a> {
    /// The undefined symbols through which the constructor reaches the linked device code. The object that holds the
    /// linked device code defines them.
    pub(crate) awaited: Vec<&'a [u8]>,
    pub(crate) registers_kernels: bool,
    pub(crate) registers_variables: bool,
}

impl<'a> Constructor<'a> {
    /// The constructor of the object that has these symbols, if the object comes from nvcc or from HIP's old driver. An
    /// object from nvcc has one even if it has no kernel.
    pub(super) fn of(host_symbols: &[Symbol<'a>]) -> Option<Self> {
        let of_nvcc = Self::find(host_symbols, "cuda", |name| is_named(name, REGISTER_MODULE));
        of_nvcc.or_else(|| Self::find(host_symbols, "hip", is_old_driver_symbol))
    }

    /// The constructor that refers to a symbol which `is_awaited`. It calls functions of the `runtime`, which
    /// is `cuda` or `hip`, such as `__cudaRegisterFunction` and `__hipRegisterManagedVar`.
    fn find(host_symbols: &[Symbol<'a>], runtime: &str, is_awaited: impl Fn(&[u8]) -> bool) -> Option<Self> {
        let undefined = || host_symbols.iter().filter(|symbol| !symbol.is_defined()).map(|symbol| symbol.name);
        let registers = |what: &str| {
            let function = format!("__{runtime}Register{what}");
            undefined().any(|name| is_named(name, function.as_bytes()))
        };
        let awaited: Vec<&[u8]> = undefined().filter(|name| is_awaited(name)).collect();
        (!awaited.is_empty()).then(|| Self {
            awaited,
            registers_kernels: registers("Function"),
            registers_variables: registers("Var") || registers("ManagedVar"),
        })
    }
}

/// Whether this is a symbol by which an object from HIP's old driver refers to the linked fat binary or to its handle.
fn is_old_driver_symbol(name: &[u8]) -> bool {
    is_named(name, b"__hip_fatbin") || is_named(name, b"__hip_gpubin_handle")
}

/// One image of a unit.
#[derive(Clone, Debug)]
pub(crate) struct DeviceCode<'a> {
    /// The language of the code, or `None` if any language may use it.
    pub(crate) kind: Option<OffloadKind>,
    pub(crate) image: Image<'a>,
    /// The target features of bitcode, such as its PTX version: `+ptx88`.
    pub(crate) features: Option<String>,
    /// Whether the image is nvcc's LTO-IR (`-dlto`). That format is stored scrambled, so its symbols are unknown, and
    /// nvlink must read it from the object.
    pub(crate) is_lto_ir: bool,
}

/// How well an image suits a target. A greater value is better, and the fields are compared in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TargetCloseness {
    is_not_lto_ir: bool,
    /// Whether the image was compiled for exactly this target.
    is_exact: bool,
    /// Whether machine code for the image's own target would work on this one.
    fits: bool,
    is_not_ptx: bool,
    /// The image's NVIDIA architecture, of which the newest is best.
    sm: Option<Sm>,
    /// Whether the image's AMD processor is a specific one and not a generic one, and how many features its target ID
    /// sets.
    amd_specificity: Option<(bool, usize)>,
}

impl TargetCloseness {
    fn of(code: &DeviceCode<'_>, target: &Target) -> Self {
        let compiled_for = &code.image.target;
        Self {
            is_not_lto_ir: !code.is_lto_ir,
            is_exact: compiled_for == target,
            fits: compiled_for.fits(target),
            is_not_ptx: code.image.format() != ImageFormat::Ptx,
            sm: compiled_for.sm(),
            amd_specificity: compiled_for
                .amd()
                .map(|id| (!id.is_generic(), id.sramecc.iter().chain(&id.xnack).count())),
        }
    }
}

impl<'a> DeviceCode<'a> {
    /// Whether the code can be linked for `target`.
    pub(crate) fn serves(&self, target: &Target) -> bool {
        let compiled_for = &self.image.target;
        if compiled_for.fits(target) {
            return true;
        }
        // Code that is not yet machine code also serves later NVIDIA GPUs.
        let is_intermediate = self.is_lto_ir || matches!(self.image.format(), ImageFormat::Bitcode | ImageFormat::Ptx);
        is_intermediate
            && compiled_for.same_triple(target)
            && compiled_for.sm().zip(target.sm()).is_some_and(|(code, gpu)| code.compiles_for(gpu))
    }

    /// The symbols of the image. The list is empty for LTO-IR, which cannot be read.
    pub(crate) fn symbols(&self) -> Result<Vec<Symbol<'a>>> {
        match self.image.format() {
            _ if self.is_lto_ir => Ok(Vec::new()),
            ImageFormat::Ptx => Ok(payload::ptx_symbols(self.image.bytes)),
            _ => read::symbols(self.image.bytes),
        }
    }
}

impl<'a> Unit<'a> {
    /// A unit with no device code and no entries.
    pub(crate) fn empty(id: UnitId, origin: Origin, bytes: &'a [u8]) -> Self {
        Self {
            id,
            origin,
            bytes,
            code: Vec::new(),
            is_bundled: false,
            entries: Vec::new(),
            constructor: None,
            llvm_major: None,
            host_symbols: Vec::new(),
        }
    }

    /// An object with HIP kernels for each of `gpus`.
    #[cfg(test)]
    pub(crate) fn sample(name: &str, gpus: &str, bytes: &'a str) -> Self {
        let image = |gpu| Image { target: Target::from_arch(gpu).unwrap(), bytes: bytes.as_bytes() };
        let code = gpus.split(' ').map(|gpu| DeviceCode {
            kind: Some(OffloadKind::Hip),
            image: image(gpu),
            features: None,
            is_lto_ir: false,
        });
        let constructor =
            Some(Constructor { awaited: Vec::new(), registers_kernels: true, registers_variables: false });
        Self {
            code: code.collect(),
            constructor,
            ..Self::empty(UnitId { source: UnitSource::Host, index: 0 }, Origin::file(name), &[])
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.code.is_empty() && self.entries.is_empty()
    }

    pub(crate) fn has_code_of(&self, kind: OffloadKind) -> bool {
        self.code.iter().any(|code| code.kind == Some(kind))
    }

    /// The entries that a runtime of this kind will look up in the image.
    pub(crate) fn entries_of(&self, kind: OffloadKind) -> impl Iterator<Item = &OffloadEntry<'a>> {
        self.entries.iter().filter(move |entry| entry.kind == Some(kind) && entry.needs_device_symbol())
    }

    /// Whether the unit has kernels in this language that the host can launch. A unit without kernels only holds
    /// functions and variables for other units.
    pub(crate) fn has_kernels(&self, kind: OffloadKind) -> bool {
        let in_constructor = self.constructor.as_ref().is_some_and(|constructor| constructor.registers_kernels);
        self.has_code_of(kind) && (in_constructor || self.entries_of(kind).any(OffloadEntry::is_kernel))
    }

    /// Whether the runtime of this language will look in the image for a kernel or a variable of this unit.
    pub(crate) fn registers(&self, kind: OffloadKind) -> bool {
        let has_variables = self.registers_variables_itself() || self.entries_of(kind).next().is_some();
        self.has_kernels(kind) || (self.has_code_of(kind) && has_variables)
    }

    /// Whether the unit has a [`Constructor`] in place of entries.
    pub(crate) fn registers_itself(&self) -> bool {
        self.constructor.is_some()
    }

    pub(crate) fn registers_variables_itself(&self) -> bool {
        self.constructor.as_ref().is_some_and(|constructor| constructor.registers_variables)
    }

    /// Whether the host can write to this variable, which the unit has in constant memory. The host cannot if the
    /// variable is `const`, or is not registered.
    pub(crate) fn lets_host_write(&self, variable: &[u8]) -> bool {
        /// LLVM's `OffloadGlobalConstant`, the flag of an entry for a `__constant__` variable.
        const DECLARED_CONSTANT: u32 = 0x10;
        let mut entries =
            self.entries.iter().filter(|entry| entry.name == variable && entry.kind != Some(OffloadKind::OpenMp));
        self.registers_variables_itself() || entries.any(|entry| entry.flags & DECLARED_CONSTANT != 0)
    }

    /// The `__hip_fatbin*` and `__hip_gpubin_handle*` that an object from HIP's old driver leaves undefined.
    pub(crate) fn old_driver_symbols(&self) -> impl Iterator<Item = &'a [u8]> {
        let awaited = self.constructor.iter().flat_map(|constructor| &constructor.awaited);
        awaited.copied().filter(|name| is_old_driver_symbol(name))
    }

    /// The symbols of all the unit's images in this language, for whatever target. An image that cannot be read is
    /// skipped.
    pub(crate) fn symbols_on_any_target(&self, kind: OffloadKind) -> Vec<Symbol<'a>> {
        let images = self.code.iter().filter(|code| code.kind == Some(kind));
        images.flat_map(|code| self.likely_symbols(code).unwrap_or_default()).collect()
    }

    /// Whether the unit's host code refers to `symbol` without defining it.
    pub(crate) fn needs_on_host(&self, symbol: &[u8]) -> bool {
        self.host_symbols.iter().any(|on_host| on_host.name == symbol && !on_host.is_defined())
    }

    /// Whether any image of the unit can be linked for `target`.
    pub(crate) fn serves(&self, target: &Target) -> bool {
        self.code.iter().any(|code| code.serves(target))
    }

    /// The images to link for `target`, each with its symbols. Only images that are `wanted` count.
    ///
    /// Usually the result is the one image that is closest to the target. But an object that `ld -r` made holds the
    /// images of several compilations, perhaps for different targets. Every image that ties with the closest is
    /// therefore taken, and so is any other whose symbols show that it comes from another source file.
    pub(crate) fn code_for(
        &self,
        target: &Target,
        wanted: impl Fn(&DeviceCode<'a>) -> bool,
    ) -> Result<Vec<(&DeviceCode<'a>, Vec<Symbol<'a>>)>> {
        let closeness = |code: &DeviceCode<'a>| TargetCloseness::of(code, target);
        let mut serving: Vec<&DeviceCode<'a>> =
            self.code.iter().filter(|code| wanted(code) && code.serves(target)).collect();
        serving.sort_by_cached_key(|code| Reverse(closeness(code)));

        let mut chosen: Vec<(&DeviceCode<'a>, Vec<Symbol<'a>>)> = Vec::new();
        for code in serving {
            let symbols = code.symbols().map_err(|error| error.within(&self.origin))?;
            let is_closest = chosen.first().is_none_or(|(first, _)| closeness(first) == closeness(code));
            if is_closest || !is_same_source(&symbols, chosen.iter().flat_map(|(_, symbols)| symbols)) {
                chosen.push((code, symbols));
            }
        }
        Ok(chosen)
    }
}

/// Whether this symbol is unique to one compilation. That holds for HIP's compilation-unit ID and for `__fatbinwrap_ID`
/// (`DESCRIPTOR`), which nvcc defines in each object.
pub(crate) fn is_identifying(symbol: &[u8]) -> bool {
    is_named(symbol, b"__hip_cuid_") || is_named(symbol, DESCRIPTOR)
}

/// Whether `symbol` starts with `prefix`, with or without the extra underscore that Mach-O puts before a name.
pub(crate) fn is_named(symbol: &[u8], prefix: &[u8]) -> bool {
    symbol.starts_with(prefix) || symbol.strip_prefix(b"_").is_some_and(|rest| rest.starts_with(prefix))
}

/// Whether an image with `symbols` repeats the images that have the `chosen` symbols. It does if it strongly defines a
/// symbol that they define, or if it defines nothing new.
fn is_same_source<'s, 'a: 's>(symbols: &[Symbol<'a>], chosen: impl Iterator<Item = &'s Symbol<'a>>) -> bool {
    let chosen: HashSet<&[u8]> = chosen.filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name).collect();
    let mut defined = symbols.iter().filter(|symbol| symbol.is_defined());
    defined.clone().any(|symbol| !symbol.weak && chosen.contains(symbol.name))
        || defined.all(|symbol| chosen.contains(symbol.name))
}
