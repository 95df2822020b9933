//! Reads the inside of a device image: its target, the names that it defines, and its kernels with their use of
//! resources.
//!
//! An image is device code for one target, such as a cubin, an AMD code object, PTX or bitcode. The functions here tell
//! the formats apart, and the other files each know one format or answer one question.
//!
//! A code object (`Hsaco`) is AMD's machine code in an ELF file, and `ImageFormat::Elf` is an image for the CPU as an
//! OpenMP device. A target is a triple and a processor, such as `sm_90`. A finished image is one that the device link
//! has made.

mod amd;
mod amd_calls;
mod contents;
pub(crate) mod cubin;
mod elf;
mod fingerprint;
mod interface;
mod linked;
mod lto_ir;
pub(crate) mod names;
mod ptx;
mod ptx_flows;
mod references;

use foldhash::HashSet;
use object::{Object, ObjectSymbol};

pub(crate) use self::{
    amd::{LaunchBound, check_loadable, launch_bounds as amd_launch_bounds},
    amd_calls::unreachable_functions,
    contents::ImageHashes,
    cubin::virtual_sm_number,
    elf::Overhead,
    interface::Interface,
    linked::{ImageVariable, LinkedImage},
    ptx::{symbols as ptx_symbols, version as ptx_version},
    references::{Access, SymbolNode, address_flows, strength_of, symbol_graph},
};
use super::{bitcode::Bitcode, host};
use crate::base::{
    Error, ImageFormat, Result, Target,
    target::{NVIDIA_TRIPLE, Sm},
};

/// The major and minor number of the version follow Tile IR's magic number, as one byte each.
const TILE_IR_VERSION_AT: usize = 8;

/// A kernel and what it needs of the GPU. A figure is `None` where the image's format does not state it.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Kernel {
    /// The name in the source.
    pub name: String,
    /// The name as it is stored.
    pub symbol: String,
    /// The registers of each thread, which on AMD GPUs are the vector registers.
    pub registers: Option<u64>,
    /// AMD's scalar registers.
    pub scalar_registers: Option<u64>,
    /// AMD's accumulation registers.
    pub accumulation_registers: Option<u64>,
    /// Vector registers that are spilled to memory. A cubin counts spills only as part of the stack.
    pub spills: Option<u64>,
    /// AMD's scalar registers that are spilled.
    pub scalar_spills: Option<u64>,
    /// Bytes of static shared memory (AMD's LDS) of each block.
    pub shared_memory: Option<u64>,
    /// Bytes of stack (AMD's scratch memory) of each thread.
    pub stack: Option<u64>,
    /// Bytes of parameters.
    pub parameters: Option<u64>,
    /// The bytes of machine code, as its symbol states them, or in PTX the bytes of text.
    pub size: Option<u64>,
    /// A hash that tells whether two kernels have the same code.
    #[serde(skip)]
    pub(crate) code_hash: Option<[u8; 16]>,
}

/// A kernel and its code.
type KernelWithCode<'a> = (Kernel, Option<&'a [u8]>);

impl Kernel {
    fn with_symbol(symbol: &[u8]) -> Self {
        Self { symbol: String::from_utf8_lossy(symbol).into_owned(), ..Self::default() }
    }

    /// Returns the figures of what the kernel needs of the GPU, each with its heading in tables.
    pub(crate) fn figures(&self) -> [(&'static str, Option<u64>); 8] {
        [
            ("Registers", self.registers),
            ("SGPRs", self.scalar_registers),
            ("AGPRs", self.accumulation_registers),
            ("Spills", self.spills),
            ("SGPR spills", self.scalar_spills),
            ("Shared", self.shared_memory),
            ("Stack", self.stack),
            ("Parameters", self.parameters),
        ]
    }
}

/// The target that an image names itself. Bitcode names a processor only if its functions agree on one.
pub(crate) fn target(image: &[u8]) -> Result<Option<Target>> {
    let nvidia = |sm: Option<_>| sm.map(|sm: Sm| Target::new(NVIDIA_TRIPLE, &sm.to_string()));
    Ok(match ImageFormat::of(image) {
        ImageFormat::Cubin => nvidia(Some(cubin::sm(image)?)),
        ImageFormat::Ptx => nvidia(ptx::sm(image)),
        ImageFormat::LtoIr => nvidia(lto_ir::sm(image)),
        ImageFormat::Hsaco => amd::target(image)?,
        ImageFormat::Bitcode => {
            let Some(module) = Bitcode::parse(image)?.modules().next().transpose()? else { return Ok(None) };
            let processor = module.function_attribute(b"target-cpu")?.unwrap_or_default();
            let is_gpu = Target::from_arch(&processor).is_some();
            (!module.triple.is_empty()).then(|| Target::new(&module.triple, if is_gpu { &processor } else { "" }))
        }
        ImageFormat::Elf => host::read::machine(image).ok().map(|machine| Target::new(&machine.triple, "")),
        _ => None,
    })
}

/// The release of CUDA that made a cubin or Tile IR, the version of PTX, or that of an AMD code object.
pub(crate) fn version(image: &[u8]) -> Option<(u32, u32)> {
    match ImageFormat::of(image) {
        ImageFormat::Cubin => cubin::toolkit(image),
        ImageFormat::Ptx => ptx::version(image),
        ImageFormat::Hsaco => Some((amd::version(image)?, 0)),
        ImageFormat::TileIr => match *image.get(TILE_IR_VERSION_AT..)? {
            [major, minor, ..] => Some((major.into(), minor.into())),
            _ => None,
        },
        _ => None,
    }
}

/// The `MAJOR.MINOR` at the start of a text.
fn leading_version(text: &[u8]) -> Option<(u32, u32)> {
    let number = text.split(|byte| !byte.is_ascii_digit() && *byte != b'.').next()?;
    let (major, minor) = str::from_utf8(number).ok()?.split_once('.')?;
    major.parse().ok().zip(minor.parse().ok())
}

/// Refuses the target that the user has `given`, if code in this format that was `built_for` another does not run
/// there.
pub(crate) fn check_runs_on(format: ImageFormat, built_for: &Target, given: &Target) -> Result<()> {
    let runs = match built_for.sm().zip(given.sm()) {
        Some((code, gpu)) if format == ImageFormat::Ptx => code.compiles_for(gpu),
        _ => built_for.fits(given),
    };
    if runs {
        Ok(())
    } else {
        Err(Error::usage(format!("this is code for {built_for}, which does not run on {given}")))
    }
}

/// Returns the kernels in the order of their symbols, with the hashes of their code if those are wanted. Returns `None`
/// if the format cannot tell.
pub(crate) fn described_kernels(image: &[u8], with_hashes: bool) -> Result<Option<Vec<Kernel>>> {
    let format = ImageFormat::of(image);
    let described = |(kernel, code): KernelWithCode<'_>| Kernel {
        name: names::readable(kernel.symbol.as_bytes()),
        size: code.map(|code| code.len() as u64),
        code_hash: match code {
            Some(code) if with_hashes => fingerprint::of(image, format, &kernel.symbol, code),
            _ => None,
        },
        ..kernel
    };
    Ok(kernels_with_code(image)?.map(|kernels| kernels.into_iter().map(described).collect()))
}

/// Returns the kernels' symbols. It spares the demangling, which takes most of the time of [`described_kernels`].
pub(crate) fn kernel_symbols(image: &[u8]) -> Result<Vec<Vec<u8>>> {
    Ok(kernels_with_code(image)?.into_iter().flatten().map(|(kernel, _)| kernel.symbol.into_bytes()).collect())
}

/// Whether a code object has functions besides its kernels, even local ones.
pub(crate) fn has_device_functions(image: &[u8]) -> bool {
    let Ok(file) = object::File::parse(image) else { return true };
    let functions = file.symbols().filter(|symbol| symbol.is_definition() && symbol.kind() == object::SymbolKind::Text);
    functions.count() > kernel_symbols(image).map_or(0, |kernels| kernels.len())
}

/// Returns the kernels with their code, sorted by symbol and still without their readable names.
fn kernels_with_code(image: &[u8]) -> Result<Option<Vec<KernelWithCode<'_>>>> {
    let mut kernels = match ImageFormat::of(image) {
        ImageFormat::Cubin => elf::with_code(image, cubin::kernels(image)?)?,
        ImageFormat::Hsaco => elf::with_code(image, amd::kernels(image)?)?,
        ImageFormat::Elf => elf::with_code(image, bitcode_or_cpu_kernels(image)?)?,
        ImageFormat::Ptx => ptx::kernels(image).map(|(name, text)| (Kernel::with_symbol(name), Some(text))).collect(),
        ImageFormat::Bitcode => bitcode_or_cpu_kernels(image)?.into_iter().map(|kernel| (kernel, None)).collect(),
        _ => return Ok(None),
    };
    kernels.sort_by(|(a, _), (b, _)| a.symbol.cmp(&b.symbol));
    kernels.dedup_by(|(a, _), (b, _)| a == b);
    Ok(Some(kernels))
}

/// Returns the kernels of bitcode, or of an image for the CPU. Bitcode marks a GPU kernel by its calling convention. On
/// the CPU only the name tells that a function is an OpenMP target region.
fn bitcode_or_cpu_kernels(image: &[u8]) -> Result<Vec<Kernel>> {
    let mut kernel_names: HashSet<&[u8]> = HashSet::default();
    let symbols = host::read::symbols(image)?.into_iter().filter(|symbol| symbol.function && symbol.is_defined());
    kernel_names.extend(symbols.map(|symbol| symbol.name).filter(|name| names::is_target_region(name)));
    if ImageFormat::of(image) == ImageFormat::Bitcode {
        for module in Bitcode::parse(image)?.modules() {
            let module = module?;
            let kernels = module.globals.iter().filter(|global| global.is_kernel && !global.is_declaration);
            kernel_names.extend(kernels.map(|global| global.name));
        }
    }
    Ok(kernel_names.into_iter().map(Kernel::with_symbol).collect())
}

/// Returns the names that a runtime can look up in a finished image, or `None` if the format cannot tell.
pub(crate) fn defined_names(image: &[u8]) -> Result<Option<HashSet<&[u8]>>> {
    Ok(match ImageFormat::of(image) {
        // CUDA also finds local symbols, which is what `static` kernels and variables are.
        ImageFormat::Cubin => Some(defined(object::File::parse(image).map_err(damaged)?.symbols())?),
        ImageFormat::Hsaco | ImageFormat::Elf => {
            let file = object::File::parse(image).map_err(damaged)?;
            let symbols = if file.dynamic_symbol_table().is_some() { file.dynamic_symbols() } else { file.symbols() };
            Some(defined(symbols.filter(ObjectSymbol::is_global))?)
        }
        ImageFormat::Ptx => Some(ptx::definitions(image).map(|definition| definition.name).collect()),
        ImageFormat::Bitcode => {
            let mut names = HashSet::default();
            for module in Bitcode::parse(image)?.modules() {
                names.extend(module?.globals.iter().filter(|global| !global.is_declaration).map(|global| global.name));
            }
            Some(names)
        }
        _ => None,
    })
}

fn defined<'a>(symbols: impl Iterator<Item = impl ObjectSymbol<'a>>) -> Result<HashSet<&'a [u8]>> {
    symbols.filter(|symbol| !symbol.is_undefined()).map(|symbol| symbol.name_bytes().map_err(damaged)).collect()
}

fn damaged(cause: object::read::Error) -> Error {
    Error::damaged(format!("damaged device image: {cause}"))
}
