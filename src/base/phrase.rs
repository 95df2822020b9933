//! The sentences of diagnostics that refer to an option or an operation.
//!
//! A caller of the library sets `PruneOptions::force` where a user of the program passes a flag, so advice must be
//! worded differently for the two. Each sentence of this kind is kept as a `Phrase`. Its `Display` form has the
//! library's names, and `cli/wording.rs` has the program's.
//!
//! A variant is named after what its sentence says, and the `Display` implementation below has the full text. The
//! comments in the enum name the commands of fatlink that use the variants.

use std::fmt;

/// A message, or a line of advice after `help:`, that the library and the program word differently.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Phrase {
    // These belong to `pack`.
    NameTheTarget,
    AlreadyLinked { target: String },
    WrapTheContainer,
    WrapTheImages,
    ExtractFirst,
    LeaveOutTheVersion,

    // These belong to `wrap`.
    NameTheGpu,
    CheckTheKind,
    LinkOrPack,

    // These belong to `prune` and `split`.
    PruneInPlace,
    NameANewFolder,
    ForceThePlatform,
    ForceThePackage,
    DoNotCompress,
    CompressWithLz4,
    NameTheVariants,

    // These belong to `verify`. A `flag` is the option of the user's compiler that adds the GPU.
    AcceptEmptyFatBinaries,
    CompileOrAcceptGaps { flag: String },
    NameTheDriver { flag: String },
    NameTheGpuSettings { assumed: String, other: String },

    // This belongs to `cache`.
    NameTheCache,
}

impl fmt::Display for Phrase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NameTheTarget => write!(f, "name one in `Input::arch` or `Input::triple`"),
            Self::AlreadyLinked { target } => {
                write!(f, "the image for {target} is already linked, and a host object carries only unlinked code")
            }
            Self::WrapTheContainer => write!(f, "`wrap::write` puts a finished container into an object"),
            Self::WrapTheImages => write!(f, "`wrap::write` puts finished images into an object"),
            Self::ExtractFirst => write!(f, "take its images out with `package::extract`, and pack those"),
            Self::LeaveOutTheVersion => write!(f, "leave `PackOptions::version` unset"),
            Self::NameTheGpu => write!(f, "name it in `wrap::Options::arch`"),
            Self::CheckTheKind => write!(f, "check `wrap::Options::kind`"),
            Self::LinkOrPack => {
                write!(f, "link it with `ld.lld -shared`, or carry it to a link with `PackOptions::host`")
            }
            Self::PruneInPlace => write!(f, "call `package::prune_in_place`"),
            Self::NameANewFolder => write!(f, "call `package::prune` with a new folder as the output"),
            Self::ForceThePlatform => write!(f, "copy only the platform that you need, or set `PruneOptions::force`"),
            Self::ForceThePackage => write!(f, "if those libraries are never used there, set `PruneOptions::force`"),
            Self::DoNotCompress => write!(f, "if it must load on older ones, leave `PruneOptions::storage` unset"),
            Self::CompressWithLz4 => {
                write!(f, "if it must load on older ones, choose `Codec::Lz4` in `PruneOptions::storage`")
            }
            Self::NameTheVariants => write!(f, "name the variants in `SplitOptions::variants`"),
            Self::NameTheCache => write!(f, "set `CacheOptions::dir`"),
            Self::AcceptEmptyFatBinaries => write!(f, "set `Checks::partial` if those are never launched"),
            Self::CompileOrAcceptGaps { flag } => write!(
                f,
                "compile their source files with {flag} too, or set `Checks::partial` if they are never launched there"
            ),
            Self::NameTheDriver { flag } => {
                write!(f, "give 13.2 to `Checks::driver` if yours is that new, or compile with {flag}")
            }
            Self::NameTheGpuSettings { assumed, other } => {
                write!(f, "{assumed} was assumed; if the GPU is set up otherwise, give {other} to `Checks::gpu`")
            }
        }
    }
}
