//! From bytes to borrowed views, and back: host files, bitcode, containers, device images and packages.

pub(crate) mod bitcode;
pub(crate) mod compress;
pub(crate) mod container;
pub(crate) mod host;
pub(crate) mod images;
pub(crate) mod package;
pub(crate) mod part_object;
pub(crate) mod payload;

use crate::base::Error;

impl From<object::read::Error> for Error {
    fn from(cause: object::read::Error) -> Self {
        Self::damaged(cause.to_string())
    }
}
