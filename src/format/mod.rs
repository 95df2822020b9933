//! Reads and writes every binary format that fatlink handles. A reader returns views that borrow from the file's bytes.
//!
//! `host` has the objects, archives and programs of the CPU. `payload` reads the inside of an image, which is device
//! code for one target, and `container` has the formats that hold images. `images` finds the images in any file.
//! `package` has wheels, conda packages and OCI images, and `part_object` has the device objects of an incremental
//! link. `address_flows` describes what device code does with the addresses of its variables.

pub(crate) mod address_flows;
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
