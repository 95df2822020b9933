//! One object with device code, and which of its images serve a target.

use std::cmp::Reverse;

use foldhash::HashSet;

use crate::{
    base::{Image, ImageFormat, OffloadKind, Origin, Result, Symbol, Target},
    format::{
        host::{
            nvcc::DESCRIPTOR,
            read::{self, OffloadEntry},
        },
        payload,
    },
};

/// Where a unit was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum UnitSource {
    /// Among the objects that the host linker loads.
    Host,
    /// Among the members that the host left in this one of its libraries.
    Unextracted(usize),
    /// In this one of the files that only device linkers are given.
    Named(usize),
}

/// Tells units apart, which their names do not: an archive may have two members of one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UnitId {
    pub(crate) source: UnitSource,
    pub(crate) index: usize,
}

/// An object or archive member: what its host side registers, and the device code that it carries.
#[derive(Clone, Debug)]
pub(crate) struct Unit<'a> {
    pub(crate) id: UnitId,
    pub(crate) origin: Origin,
    pub(crate) bytes: &'a [u8],
    pub(crate) code: Vec<DeviceCode<'a>>,
    /// It comes from HIP's old driver.
    pub(crate) is_bundled: bool,
    pub(crate) entries: Vec<OffloadEntry<'a>>,
    pub(crate) constructor: Option<Constructor<'a>>,
    /// The LLVM version of its compiler.
    pub(crate) llvm_major: Option<u32>,
    /// Its global host symbols.
    pub(crate) host_symbols: Vec<Symbol<'a>>,
}

/// Objects from nvcc and from HIP's old driver have no entries, and register their kernels in a constructor of their own.
#[derive(Clone, Debug)]
pub(crate) struct Constructor<'a> {
    /// The symbols by which it reaches the linked device code. The device link's object defines them.
    pub(crate) awaited: Vec<&'a [u8]>,
    pub(crate) registers_kernels: bool,
    pub(crate) registers_variables: bool,
}

impl<'a> Constructor<'a> {
    /// The constructor of an object with these symbols, if it is that of HIP's old driver.
    pub(super) fn of_old_hip_driver(host_symbols: &[Symbol<'a>]) -> Option<Self> {
        let undefined = || host_symbols.iter().filter(|symbol| !symbol.is_defined()).map(|symbol| symbol.name);
        let calls = |function: &[u8]| undefined().any(|name| is_named(name, function));
        let awaited: Vec<&[u8]> = undefined().filter(|name| is_old_driver_symbol(name)).collect();
        (!awaited.is_empty()).then(|| Self {
            awaited,
            registers_kernels: calls(b"__hipRegisterFunction"),
            registers_variables: calls(b"__hipRegisterVar") || calls(b"__hipRegisterManagedVar"),
        })
    }
}

fn is_old_driver_symbol(name: &[u8]) -> bool {
    is_named(name, b"__hip_fatbin") || is_named(name, b"__hip_gpubin_handle")
}

#[derive(Clone, Debug)]
pub(crate) struct DeviceCode<'a> {
    /// `None` for code that any language may use.
    pub(crate) kind: Option<OffloadKind>,
    pub(crate) image: Image<'a>,
    /// The target features of bitcode, such as its PTX version: `+ptx88`.
    pub(crate) features: Option<String>,
    /// nvcc's LTO-IR is stored scrambled. Its symbols are unknown, and nvlink must read it from the object.
    pub(crate) is_lto_ir: bool,
}

impl<'a> DeviceCode<'a> {
    /// Whether the code can be linked for `target`. What is not yet machine code also serves later NVIDIA GPUs.
    pub(crate) fn serves(&self, target: &Target) -> bool {
        let own = &self.image.target;
        own.fits(target)
            || ((self.is_lto_ir || matches!(self.image.format(), ImageFormat::Bitcode | ImageFormat::Ptx))
                && own.same_triple(target)
                && own.sm().zip(target.sm()).is_some_and(|(code, gpu)| code.compiles_for(gpu)))
    }

    pub(crate) fn symbols(&self) -> Result<Vec<Symbol<'a>>> {
        match self.image.format() {
            _ if self.is_lto_ir => Ok(Vec::new()),
            ImageFormat::Ptx => Ok(payload::ptx_symbols(self.image.bytes)),
            _ => read::symbols(self.image.bytes),
        }
    }
}

impl<'a> Unit<'a> {
    pub(crate) fn empty(id: UnitId, origin: Origin, bytes: &'a [u8]) -> Self {
        let (code, entries, host_symbols) = (Vec::new(), Vec::new(), Vec::new());
        Self { id, origin, bytes, code, is_bundled: false, entries, constructor: None, llvm_major: None, host_symbols }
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

    /// Whether the program can launch its device code. Otherwise it only holds functions and variables for other units.
    pub(crate) fn has_kernels(&self, kind: OffloadKind) -> bool {
        let in_constructor = self.constructor.as_ref().is_some_and(|constructor| constructor.registers_kernels);
        self.has_code_of(kind) && (in_constructor || self.entries_of(kind).any(OffloadEntry::is_kernel))
    }

    /// Whether a runtime will look for a kernel or a variable of it in the image.
    pub(crate) fn registers(&self, kind: OffloadKind) -> bool {
        let has_variables = self.registers_variables_itself() || self.entries_of(kind).next().is_some();
        self.has_kernels(kind) || (self.has_code_of(kind) && has_variables)
    }

    pub(crate) fn registers_itself(&self) -> bool {
        self.constructor.is_some()
    }

    pub(crate) fn registers_variables_itself(&self) -> bool {
        self.constructor.as_ref().is_some_and(|constructor| constructor.registers_variables)
    }

    /// Whether the host can write to its variable in constant memory. It cannot if that is `const`, or not registered.
    pub(crate) fn lets_host_write(&self, variable: &[u8]) -> bool {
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

    /// The symbols of all its images of this kind, for whatever target. What cannot be read is left out.
    pub(crate) fn symbols_on_any_target(&self, kind: OffloadKind) -> Vec<Symbol<'a>> {
        let images = self.code.iter().filter(|code| code.kind == Some(kind));
        images.flat_map(|code| self.likely_symbols(code).unwrap_or_default()).collect()
    }

    pub(crate) fn needs_on_host(&self, symbol: &[u8]) -> bool {
        self.host_symbols.iter().any(|own| own.name == symbol && !own.is_defined())
    }

    pub(crate) fn serves(&self, target: &Target) -> bool {
        self.code.iter().any(|code| code.serves(target))
    }

    /// The images to link for `target`, each with its symbols.
    ///
    /// That is the closest one. But an object that `ld -r` made holds the images of several compilations, perhaps for
    /// different targets, so another one is added unless its symbols show it to be the same source again.
    pub(crate) fn code_for(
        &self,
        target: &Target,
        wanted: impl Fn(&DeviceCode<'a>) -> bool,
    ) -> Result<Vec<(&DeviceCode<'a>, Vec<Symbol<'a>>)>> {
        let closeness = |code: &DeviceCode<'a>| {
            let own = &code.image.target;
            let features = own.amd().map(|id| (!id.is_generic(), id.sramecc.iter().chain(&id.xnack).count()));
            (
                !code.is_lto_ir,
                own == target,
                own.fits(target),
                code.image.format() != ImageFormat::Ptx,
                own.sm(),
                features,
            )
        };
        let mut serving: Vec<&DeviceCode<'a>> =
            self.code.iter().filter(|code| wanted(code) && code.serves(target)).collect();
        serving.sort_by_cached_key(|code| Reverse(closeness(code)));

        let mut taken: Vec<(&DeviceCode<'a>, Vec<Symbol<'a>>)> = Vec::new();
        for code in serving {
            let symbols = code.symbols().map_err(|error| error.within(&self.origin))?;
            let is_closest = taken.first().is_none_or(|(first, _)| closeness(first) == closeness(code));
            if is_closest || !repeats(&symbols, taken.iter().flat_map(|(_, symbols)| symbols)) {
                taken.push((code, symbols));
            }
        }
        Ok(taken)
    }
}

/// Whether no other compilation has such a symbol: HIP's compilation-unit ID, or nvcc's record of a module.
pub(crate) fn is_identifying(symbol: &[u8]) -> bool {
    is_named(symbol, b"__hip_cuid_") || is_named(symbol, DESCRIPTOR)
}

/// With or without Mach-O's extra underscore.
pub(crate) fn is_named(symbol: &[u8], prefix: &[u8]) -> bool {
    symbol.starts_with(prefix) || symbol.strip_prefix(b"_").is_some_and(|rest| rest.starts_with(prefix))
}

fn repeats<'s, 'a: 's>(symbols: &[Symbol<'a>], taken: impl Iterator<Item = &'s Symbol<'a>>) -> bool {
    let taken: HashSet<&[u8]> = taken.filter(|symbol| symbol.is_defined()).map(|symbol| symbol.name).collect();
    let mut defined = symbols.iter().filter(|symbol| symbol.is_defined());
    defined.clone().any(|symbol| !symbol.weak && taken.contains(symbol.name))
        || defined.all(|symbol| taken.contains(symbol.name))
}
