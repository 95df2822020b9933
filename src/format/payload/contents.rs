//! Hashes a device image, which is the code for one target, so that `fatlink diff` can tell whether two images are the
//! same to a loader, and if not, in which function, variable or debug data they differ.
//!
//! nvlink leaves whatever was in memory in the value of a cubin's null symbol, and from CUDA 13 on it records its own
//! command line in a note. So a cubin is hashed section by section, without those two and without its file offsets.
//!
//! A `ReadAllowance` caps the bytes that a file's tables may refer to, since they can name the same bytes many times.

use object::{
    LittleEndian as Le, Object, ObjectSection, ObjectSymbol, SymbolKind,
    elf::{FileHeader64, Sym64},
    read::elf::{FileHeader, ProgramHeader, SectionHeader},
};

use super::{cubin, elf::is_debug_section, fingerprint};
use crate::base::{ImageFormat, ReadAllowance};

type Hash = [u8; 32];

/// The hashes of one image.
#[derive(Clone, Debug, Default)]
pub(crate) struct ImageHashes {
    /// The hash of all that a loader or a debugger reads.
    pub(crate) whole: Hash,
    /// The hash of the debug sections.
    pub(crate) debug: Hash,
    /// The hash of the options that the fatbin around the image gives to whatever compiles its PTX or LTO-IR.
    pub(crate) compiler_options: Hash,
    /// The functions and variables of an ELF image.
    pub(crate) definitions: Vec<HashedDefinition>,
}

/// A function or variable of an image.
#[derive(Clone, Debug)]
pub(crate) struct HashedDefinition {
    pub(crate) symbol: String,
    pub(crate) is_variable: bool,
    /// The hash of its size and its bytes.
    pub(crate) hash: Hash,
}

impl ImageHashes {
    /// Hashes an image. One whose sections cannot be read is known by its bytes alone.
    pub(crate) fn of(image: &[u8], compiler_options: &[u8]) -> Self {
        let options = compiler_options.split(|&byte| byte == b' ' || byte == 0).filter(|option| !option.is_empty());
        let compiler_options = blake3::hash(&Vec::from_iter(options).join(&b' ')).into();
        let format = ImageFormat::of(image);
        let by_sections = if format == ImageFormat::Cubin { cubin_hash(image) } else { None };
        let code = by_sections.unwrap_or_else(|| blake3::hash(image).into());
        let whole = blake3::hash([code, compiler_options].as_flattened()).into();
        let Ok(file) = object::File::parse(image) else { return Self { whole, compiler_options, ..Self::default() } };
        let debug = debug_hash(image, &file).unwrap_or_default();
        Self { whole, debug, compiler_options, definitions: definitions(image, format, &file).unwrap_or_default() }
    }
}

/// Hashes a cubin without what differs between two runs of nvlink. Returns `None` if the cubin is damaged.
fn cubin_hash(image: &[u8]) -> Option<Hash> {
    let header = FileHeader64::<Le>::parse(image).ok()?;
    let sections = header.sections(Le, image).ok()?;
    let mut allowance = ReadAllowance::new(image.len(), "image");
    let mut hasher = blake3::Hasher::new();
    // The identification, the type, the machine, the version and the entry point come before the first offset.
    hasher.update(image.get(..std::mem::offset_of!(FileHeader64<Le>, e_phoff))?);
    hasher.update(object::bytes_of(&header.e_flags));
    for segment in header.program_headers(Le, image).ok()? {
        hasher.update(object::bytes_of(&segment.p_type)).update(object::bytes_of(&segment.p_flags));
        // A segment's sizes include padding, which depends on the length of the note.
        hasher.update(&segment.p_vaddr(Le).to_le_bytes()).update(&segment.p_align(Le).to_le_bytes());
    }
    for section in sections.iter() {
        let name = allowance.count(sections.section_name(Le, section).ok()?).ok()?;
        let data = allowance.count(section.data(Le, image).ok()?).ok()?;
        let mut without_offset = *section;
        without_offset.sh_offset = Default::default();
        if name == cubin::TOOLKIT_NOTE {
            let (major, minor) = cubin::toolkit(image)?;
            hasher.update(&major.to_le_bytes()).update(&minor.to_le_bytes());
            continue;
        }
        let null_symbol_size = if name.ends_with(b".symtab") { size_of::<Sym64<Le>>() } else { 0 };
        hasher.update(object::bytes_of(&without_offset)).update(data.get(null_symbol_size..)?);
    }
    Some(hasher.finalize().into())
}

fn debug_hash(image: &[u8], file: &object::File<'_>) -> Option<Hash> {
    let mut allowance = ReadAllowance::new(image.len(), "image");
    let mut hasher = blake3::Hasher::new();
    for section in file.sections() {
        let name = allowance.count(section.name_bytes().ok()?).ok()?;
        if str::from_utf8(name).is_ok_and(is_debug_section) {
            hasher.update(name).update(allowance.count(section.data().ok()?).ok()?);
        }
    }
    Some(hasher.finalize().into())
}

/// Hashes each function and variable by itself. Returns `None` if the image is damaged.
fn definitions(image: &[u8], format: ImageFormat, file: &object::File<'_>) -> Option<Vec<HashedDefinition>> {
    let mut allowance = ReadAllowance::new(image.len(), "image");
    let mut definitions = Vec::new();
    for symbol in file.symbols().filter(|symbol| symbol.size() > 0) {
        let Some(section) = symbol.section_index().and_then(|index| file.section_by_index(index).ok()) else {
            continue;
        };
        let name = String::from_utf8_lossy(allowance.count(symbol.name_bytes().ok()?).ok()?).into_owned();
        // An AMD kernel's descriptor, and a cubin's shared memory and parameters, are left out. A difference in them
        // shows in the kernel's use of resources.
        let belongs_to_kernel =
            |section: &str| section.starts_with(".nv.shared") || section.starts_with(".nv.constant0");
        if name.ends_with(".kd") || section.name().is_ok_and(belongs_to_kernel) {
            continue;
        }
        // A variable without an initial value has no bytes.
        let bytes = section.data_range(symbol.address(), symbol.size()).ok().flatten().unwrap_or_default();
        let bytes = allowance.count(bytes).ok()?;
        let is_variable = symbol.kind() != SymbolKind::Text;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&symbol.size().to_le_bytes());
        if is_variable {
            hasher.update(bytes);
        } else {
            hasher.update(&fingerprint::of(image, format, &name, bytes)?);
        }
        definitions.push(HashedDefinition { symbol: name, is_variable, hash: hasher.finalize().into() });
    }
    Some(definitions)
}
