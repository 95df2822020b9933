//! This folder holds what all others build on: errors, text for messages, readers and writers of bytes, GPU targets,
//! and access to the operating system. It imports from no other folder.

mod bytes;
mod error;
mod event;
mod image;
pub(crate) mod llvm;
pub(crate) mod machine;
mod origin;
mod phrase;
mod prevailing;
mod symbol;
pub(crate) mod sys;
pub(crate) mod target;
pub(crate) mod text;

pub(crate) use self::{
    bytes::{Cursor, Pieces, ReadAllowance},
    image::Image,
    phrase::Phrase,
    prevailing::{Prevailing, Strength},
    symbol::{Symbol, SymbolState},
    sys::Arena,
    target::{Target, Vendor},
};
pub use self::{
    error::{Diagnostic, Error, ErrorKind, Result},
    event::{Event, Observer},
    image::{ImageFormat, OffloadKind},
    origin::Origin,
};
