//! Predicts which archive members the host linker loads, and in which order. The host linker is the ordinary one that
//! links the CPU code, and fatlink must take device code from the same objects before it runs.
//!
//! All linkers agree that a member is loaded when it defines a symbol that is needed. They differ in which member
//! that is when several could serve, so each has its own model here, and all use one symbol table.
//!
//! A *model* is a simulation of one linker's symbol resolution. `linkers::inputs` describes the link in a
//! `ResolutionInput`, and `select` returns the `Resolution`. "The line" is the linker's command line.

mod gnu;
mod ld64;
mod lld;
mod mold;
mod symbol_table;

use std::ops::Range;

pub(crate) use self::symbol_table::Resolution;
use self::symbol_table::{ResolutionState, SymbolTable};
use crate::{
    base::{Result, Symbol, SymbolState},
    format::host::read::SharedLibrary,
};

/// The linkers whose choice of members is modelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkerKind {
    /// GNU ld for ELF.
    Bfd,
    /// GNU ld for Windows.
    MinGwBfd,
    Gold,
    Lld,
    /// mold, with its major and minor version.
    Mold(u32, u32),
    LinkExe,
    /// lld for Windows, with either syntax.
    LldLink,
    Ld64,
    Ld64Lld,
}

impl LinkerKind {
    /// Whether the linker reads the symbols of every member instead of the archive's index.
    pub(crate) fn ignores_index(self) -> bool {
        matches!(self, Self::Lld | Self::Mold(..))
    }
}

/// The number of an object or archive member within a link.
pub(crate) type ObjectId = usize;

/// An archive, or the objects between `--start-lib` and `--end-lib`.
pub(crate) struct ResolutionLibrary<'a> {
    pub(crate) members: Range<ObjectId>,
    /// Each symbol that a member defines, in the order in which the linker meets them.
    pub(crate) index: Vec<(&'a [u8], ObjectId)>,
    pub(crate) is_archive: bool,
}

/// One thing that the linker meets on its line or in a script, as far as it bears on which members load.
#[derive(Clone)]
pub(crate) enum ResolutionStep<'a> {
    /// An object that is loaded unconditionally.
    Object(ObjectId),
    /// A static library, by its position in `ResolutionInput::libraries`. If `whole` is set, all members load.
    Library {
        library: usize,
        whole: bool,
    },
    /// A shared library, by its position in `ResolutionInput::shared`.
    Shared {
        library: usize,
        as_needed: bool,
    },
    StartGroup,
    EndGroup,
    /// The end of the command line. The steps after it are default libraries, and the libraries that objects name.
    EndOfLine,
    /// A symbol named by `-u`, or by `EXTERN` in the main script.
    Undefined(&'a [u8]),
    /// A symbol named by `EXTERN` in a script that stands where an input file would.
    Extern(&'a [u8]),
    /// An assignment to `name` of an expression with the symbols `uses`. `provide` is set for a `PROVIDE`.
    Assign {
        name: &'a [u8],
        uses: Vec<&'a [u8]>,
        provide: bool,
    },
}

/// The three names of `--wrap=NAME`: NAME, `__wrap_NAME` and `__real_NAME`.
#[derive(Clone, Copy)]
pub(crate) struct WrappedSymbol<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) wrapper: &'a [u8],
    pub(crate) real: &'a [u8],
}

/// All that a model needs to know about a link.
pub(crate) struct ResolutionInput<'a, 'r> {
    pub(crate) linker: LinkerKind,
    pub(crate) steps: Vec<ResolutionStep<'a>>,
    pub(crate) libraries: Vec<ResolutionLibrary<'a>>,
    pub(crate) shared: Vec<SharedLibrary<'a>>,
    pub(crate) object_count: usize,
    /// Reads an object's global symbols. It is asked only for the objects that matter.
    pub(crate) read: &'r dyn Fn(ObjectId) -> Result<Vec<Symbol<'a>>>,
    /// Whether an object is left to link-time optimisation.
    pub(crate) is_lto: &'r dyn Fn(ObjectId) -> bool,
    /// The entry symbol, which the linker looks for as if something referred to it.
    pub(crate) entry: Option<&'a [u8]>,
    /// The names that a Windows program exports, or takes if they are there. lld looks for them after it has read the
    /// line.
    pub(crate) exports: Vec<&'a [u8]>,
    pub(crate) wraps: Vec<WrappedSymbol<'a>>,
    /// The pairs of `/alternatename`: a name, and the symbol that stands in if nothing defines it.
    pub(crate) alternates: Vec<(&'a [u8], &'a [u8])>,
    /// The patterns of `--undefined-glob`.
    pub(crate) globs: Vec<String>,
    /// Whether lld's `--fortran-common` is on, so that a member's definition replaces a common symbol.
    pub(crate) fortran_common: bool,
}

impl<'a> ResolutionInput<'a, '_> {
    /// Returns the objects that every linker loads at this step, needed or not.
    fn loads(&self, step: &ResolutionStep<'a>) -> impl Iterator<Item = (ObjectId, Cause<'a>)> + use<'a> {
        let (objects, cause) = match *step {
            ResolutionStep::Object(object) => (object..object + 1, Cause::Named),
            ResolutionStep::Library { library, whole: true } => {
                (self.libraries[library].members.clone(), Cause::WholeArchive)
            }
            _ => (0..0, Cause::Named),
        };
        objects.map(move |object| (object, cause))
    }
}

/// What first needed a symbol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Referrer {
    /// The command line or a linker script, as with `-u` or the entry symbol.
    #[default]
    Line,
    Object(ObjectId),
    /// A shared library, by its position in `ResolutionInput::shared`.
    Shared(usize),
}

/// Why an object is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause<'a> {
    /// The command line or a script names the object itself.
    Named,
    WholeArchive,
    /// The member defines this symbol, which the referrer needs.
    Defines(&'a [u8], Referrer),
    /// The real linker has loaded the object, although the model did not.
    Reported,
}

/// Runs the model of the link's linker, and returns what it loads.
pub(crate) fn select<'a>(link: &ResolutionInput<'a, '_>) -> Result<Resolution<'a>> {
    let mut table = SymbolTable::new(link);
    match link.linker {
        LinkerKind::Bfd | LinkerKind::MinGwBfd | LinkerKind::Gold | LinkerKind::LinkExe => gnu::run(&mut table)?,
        LinkerKind::Lld | LinkerKind::LldLink | LinkerKind::Ld64Lld => lld::run(&mut table)?,
        LinkerKind::Mold(..) => mold::run(&mut table)?,
        LinkerKind::Ld64 => ld64::run(&mut table)?,
    }
    Ok(table.finish())
}

/// Returns the resolution in which exactly these objects are loaded, without running any model.
pub(crate) fn replay<'a>(link: &ResolutionInput<'a, '_>, loaded: &[(ObjectId, Cause<'a>)]) -> Result<Resolution<'a>> {
    let mut table = SymbolTable::new(link);
    for &(object, cause) in loaded {
        for symbol in table.load(object, cause)? {
            let id = table.id(symbol.name);
            table.symbols[id].state = table.symbols[id].state.max(ResolutionState::of(&symbol));
        }
    }
    Ok(table.finish())
}

/// Makes a strong reference to `name`, like the one that `-u` makes.
fn reference_to(name: &[u8]) -> Symbol<'_> {
    Symbol { name, state: SymbolState::Undefined, weak: false, function: false, hidden: false }
}
