//! Puts device images into containers, takes them out, and drops the images that are not needed.
//!
//! An image is the device code for one target. A container is an offload binary (LLVM), a bundle (HIP) or a fatbin
//! (CUDA).
//!
//! ```
//! use fatlink::package::{self, Destination, ExtractOptions, Input, PackOptions, PruneOptions};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let folder = tempfile::tempdir()?;
//! let path = |name: &str| folder.path().join(name);
//! let ptx = |gpu: &str| format!(".version 8.0\n.target {gpu}\n.address_size 64\n");
//! std::fs::write(path("old.ptx"), ptx("sm_80"))?;
//! std::fs::write(path("new.ptx"), ptx("sm_90"))?;
//!
//! // The targets, and with them the container, are taken from the images.
//! let inputs = [Input::new(path("old.ptx")), Input::new(path("new.ptx"))];
//! let packed = package::pack(&inputs, &path("all.fatbin"), &PackOptions::default())?;
//! assert_eq!((packed.container, packed.images), (package::Container::Fatbin, 2));
//!
//! let mut options = PruneOptions::default();
//! options.keep.push("h100".into());
//! let pruned = package::prune(&path("all.fatbin"), &path("h100.fatbin"), &options)?;
//! assert_eq!((pruned.kept, pruned.removed), (1, 1));
//!
//! package::extract(&[path("h100.fatbin")], &Destination::File(path("out.ptx")), &ExtractOptions::default())?;
//! assert_eq!(std::fs::read_to_string(path("out.ptx"))?, ptx("sm_90"));
//! # Ok(())
//! # }
//! ```

mod extract;
mod pack;
mod prune;

#[cfg(feature = "cli")]
pub(crate) use self::prune::NOTABLE_ZEROS;
pub use self::{
    extract::{Destination, ExtractOptions, Extracted, Extraction, extract},
    pack::{Input, PackOptions, Packed, pack},
    prune::{
        PruneOptions, Pruned, PrunedFile, PrunedGpu, Split, SplitOptions, WheelVariant, prune, prune_in_place, split,
    },
};
use crate::base::{Error, ErrorKind, text};
pub use crate::format::{
    compress::Codec,
    container::{Container, Storage},
};

/// Returns the error for a filter that picks nothing. `present` describes the code that the input does have.
fn nothing_matches<T: std::fmt::Display>(present: impl IntoIterator<Item = T>) -> Error {
    let present = text::join(present, ", ");
    if present.is_empty() {
        return Error::new(ErrorKind::Check, "there is no device code");
    }
    Error::new(ErrorKind::Check, "no image matches").note(format!("there is code for {present}"))
}
