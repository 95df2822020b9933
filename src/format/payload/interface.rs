//! Lists the names by which host code, or other device code, can reach into an image, and the names that the image
//! needs from others. An image is device code for one target, such as a cubin, PTX or an AMD code object (`Hsaco`).
//! Comparing these lists shows whether one image can take the place of another.

use object::{Object, ObjectSymbol};

use super::{amd::KERNEL_DESCRIPTOR_SUFFIX, cubin, damaged, ptx};
use crate::{
    base::{ImageFormat, Result, Symbol, SymbolState},
    format::host,
};

/// The prefixes of the names that compilers make up for strings, tables of the maths library, and a function's own
/// static variables. Nothing outside the image can use those names, and they differ between the images of one source
/// file.
const PRIVATE_PREFIXES: [&[u8]; 7] =
    [b"$", b"__unnamed_", b"__const_", b"__cudart_", b"_ZZ", b"__nv_reservedSMEM", b"__hip_cuid"];
/// NVIDIA's driver defines the functions whose names start with these when it loads an image.
const SYSTEM_CALL_PREFIXES: [&[u8]; 2] = [b"__cuda_syscall", b"cnp"];
/// The other functions that NVIDIA's driver defines.
const SYSTEM_CALLS: [&[u8]; 6] = [b"vprintf", b"vfprintf", b"malloc", b"free", b"__assertfail", b"__profile"];

/// What an image offers, and what it needs from other images.
#[derive(Default)]
pub(crate) struct Interface<'a> {
    /// Its kernels and variables, and the functions that it alone defines for other files.
    pub(crate) offered: Vec<&'a [u8]>,
    /// Its weak definitions. Any other image that needs one of them may have inlined its own copy.
    pub(crate) weak: Vec<&'a [u8]>,
    /// What a link must find in another image.
    pub(crate) needed: Vec<&'a [u8]>,
}

impl<'a> Interface<'a> {
    /// Reads an image's interface. Returns `None` if the image's format does not tell.
    pub(crate) fn of(image: &'a [u8]) -> Result<Option<Self>> {
        let (runtime_names, symbols) = match ImageFormat::of(image) {
            ImageFormat::Cubin => (cubin::kernels_and_variables(image)?, cubin::linker_symbols(image)?),
            ImageFormat::Ptx => (ptx::kernels_and_variables(image).collect(), ptx::symbols(image)),
            ImageFormat::Hsaco | ImageFormat::Elf => (exported(image)?, host::read::symbols(image)?),
            ImageFormat::Bitcode => (Vec::new(), host::read::symbols(image)?),
            _ => return Ok(None),
        };
        let mut interface = Self { offered: runtime_names, ..Self::default() };
        for Symbol { name, state, weak, .. } in symbols {
            match state {
                SymbolState::Undefined if weak || is_system_call(name) => {}
                SymbolState::Undefined => interface.needed.push(name),
                _ if weak => interface.weak.push(name),
                _ => interface.offered.push(name),
            }
        }
        interface.offered.retain(|name| !is_private(name) && !name.ends_with(KERNEL_DESCRIPTOR_SUFFIX));
        Ok(Some(interface))
    }
}

/// The dynamic symbols that a linked image defines.
fn exported(image: &[u8]) -> Result<Vec<&[u8]>> {
    let file = object::File::parse(image).map_err(damaged)?;
    super::defined(file.dynamic_symbols().filter(ObjectSymbol::is_global)).map(Vec::from_iter)
}

fn is_private(name: &[u8]) -> bool {
    PRIVATE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn is_system_call(name: &[u8]) -> bool {
    SYSTEM_CALLS.contains(&name) || SYSTEM_CALL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
