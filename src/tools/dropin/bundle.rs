//! Writes bundles as LLVM's `clang-offload-bundler` does.
//!
//! A bundle holds one entry for each target. It is a binary file, a text file with comment lines between the entries,
//! or a host object with a section for each entry. See "Clang Offload Bundler" in clang's documentation.
//!
//! The caller is fatlink's replacement for that tool. An *entry* is an ID, which names the target, and that target's
//! code. In a host object, an entry's section is named `__CLANG_OFFLOAD_BUNDLE__` (`OLD_DRIVER_PREFIX`) and the ID.

use std::ffi::OsStr;

use super::{consuming_llvm_major, id::BundleId};
use crate::{
    base::{Error, Pieces, Result, llvm::Release},
    format::{
        compress::{Codec, Compression},
        container::bundle::{self, BundleCompression},
        host::{
            archive::File,
            edit::{self, EditSettings, SectionChange},
            read::{self, FileKind, OLD_DRIVER_PREFIX},
        },
    },
};

/// The largest `--bundle-align`. It is far more than a page, and still little enough to pad in memory.
const MAX_ALIGNMENT: usize = 1 << 24;

/// The kind of file that the bundler's `--type` names, which decides the form of the bundle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileType {
    /// The bundle is text. The string is what starts a comment in its language.
    Text(&'static str),
    /// The bundle is a binary file.
    Binary,
    /// The entries are sections in the host's object. If the host's file is no object, the bundle is a binary file.
    Object,
    /// The file is an archive whose members may be bundles.
    Archive,
}

impl FileType {
    pub(crate) fn parse(name: Option<&OsStr>) -> Result<Self> {
        let name = name.ok_or_else(|| Error::usage("--type is required"))?.to_string_lossy();
        Ok(match &*name {
            "i" | "ii" | "cui" | "hipi" => Self::Text("//"),
            "d" | "s" => Self::Text("#"),
            "ll" => Self::Text(";"),
            "bc" | "gch" | "ast" => Self::Binary,
            "o" => Self::Object,
            "a" => Self::Archive,
            _ => return Err(Error::unsupported(format!("'{name}': invalid file type specified"))),
        })
    }
}

/// The compression that the user has asked for.
#[derive(Clone, Copy)]
pub(crate) struct CompressionRequest {
    /// The level of zstd, if it is not the default.
    pub(crate) level: Option<i32>,
    /// The version of the compressed format. The default is the one that the reading release of LLVM writes.
    pub(crate) version: Option<u16>,
}

/// Bundles one input for each target. Returns the bundle and, if it was compressed, a report in LLVM's words.
pub(crate) fn write<'a>(
    targets: &[BundleId<'_>],
    inputs: &[File<'a>],
    file_type: FileType,
    alignment: usize,
    compress: Option<CompressionRequest>,
) -> Result<(Pieces<'a>, Option<String>)> {
    let contents = inputs.iter().map(|&(_, bytes)| bytes);
    let llvm_major = consuming_llvm_major(contents.clone());
    let entries: Vec<(String, &[u8])> = targets.iter().map(|id| id.spelled_for(llvm_major)).zip(contents).collect();

    let host = targets.iter().position(BundleId::is_host).filter(|&host| {
        let kind = read::identify(inputs[host].1);
        file_type == FileType::Object
            && matches!(kind, FileKind::Object | FileKind::SharedLibrary | FileKind::Executable)
    });
    if let Some(host) = host {
        // The object itself is the host's entry, so that section holds one zero byte.
        let section =
            |(index, (id, bytes))| (format!("{OLD_DRIVER_PREFIX}{id}"), if index == host { &[0][..] } else { bytes });
        let settings = EditSettings {
            added: entries.into_iter().enumerate().map(section).collect(),
            store_zeros: true,
            llvm_major,
        };
        let object = edit::edit(inputs[host].1, &mut |_| Ok(SectionChange::Keep), &settings);
        return Ok((object.map_err(|error| error.within(&inputs[host].0))?, None));
    }

    if !(1..=MAX_ALIGNMENT).contains(&alignment) {
        return Err(Error::usage(format!("--bundle-align lies between 1 and {MAX_ALIGNMENT}")));
    }
    let plain = match file_type {
        FileType::Text(comment) => bundle::text::write(&entries, comment),
        _ => bundle::write(&entries, alignment, None)?,
    };
    let Some(CompressionRequest { level, version }) = compress else { return Ok((plain, None)) };
    let version = version.unwrap_or(Release::of(llvm_major).writes_compressed_bundle);
    let packed =
        BundleCompression { version, compression: Compression { codec: Codec::Zstd, level } }.compress(&plain)?;
    let report = format!(
        "Compressed bundle format version: {version}\nCompression method used: zstd\nCompression level: {}\n\
         Binary size before compression: {} bytes\nTotal file size (including headers): {} bytes",
        level.unwrap_or(zstd::DEFAULT_COMPRESSION_LEVEL),
        plain.len(),
        packed.len()
    );
    Ok((packed, Some(report)))
}
