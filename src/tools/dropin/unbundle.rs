//! Lists and extracts the entries of a bundle, as `clang-offload-bundler` does with `--list` and `--unbundle`.
//!
//! A bundle holds one entry for each target. It is a binary file, a text file, or a host object with a section for each
//! entry.
//!
//! An *entry* is an ID, which names the target, and that target's code. Its section is named `__CLANG_OFFLOAD_BUNDLE__`
//! (`OLD_DRIVER_PREFIX`) and the ID. An entry *serves* a requested ID if its kind and target are compatible with it.
//! The caller is fatlink's replacement for the tool, which writes the bytes that are returned here.

use std::path::{Path, PathBuf};

use super::{
    bundle::FileType,
    consuming_llvm_major,
    id::{self, BundleId},
};
use crate::{
    base::{Arena, Error, ErrorKind, Origin, Pieces, Result, text},
    format::{
        container::{self, Container, bundle},
        host::{
            archive::{Archive, File},
            edit::{self, EditSettings, EditedSection, SectionChange},
            read::{self, OLD_DRIVER_PREFIX},
        },
    },
};

/// A file that may be a bundle. A file that is no bundle has no entries.
struct BundleFile<'a> {
    origin: Origin,
    bytes: &'a [u8],
    entries: Vec<(BundleId<'a>, &'a [u8])>,
}

impl<'a> BundleFile<'a> {
    fn read(file: &File<'a>, file_type: FileType, arena: &'a Arena) -> Result<Self> {
        let (origin, bytes) = file.clone();
        let entries = match file_type {
            FileType::Text(comment) => {
                bundle::unwrapped(bytes, arena).and_then(|text| bundle::text::read(text, comment))
            }
            FileType::Object | FileType::Archive if edit::can_edit(bytes) => section_entries(bytes),
            _ => binary_entries(bytes, arena),
        };
        let entries = entries.map_err(|error| error.within(&origin))?;
        Ok(Self {
            origin,
            bytes,
            entries: entries.iter().map(|entry| (BundleId::new(entry.id), entry.bytes)).collect(),
        })
    }

    /// Returns the content of an entry. The host's entry in an object is the object itself, less the sections of the
    /// bundle.
    fn content(&self, &(id, bytes): &(BundleId<'a>, &'a [u8])) -> Result<Pieces<'a>> {
        if !(id.is_host() && edit::can_edit(self.bytes)) {
            return Ok(bytes.into());
        }
        let mut strip = |section: EditedSection<'_>| {
            Ok(if section.name.starts_with(OLD_DRIVER_PREFIX.as_bytes()) {
                SectionChange::Remove
            } else {
                SectionChange::Keep
            })
        };
        let settings = EditSettings {
            llvm_major: consuming_llvm_major(self.entries.iter().map(|&(_, bytes)| bytes)),
            store_zeros: true,
            added: Vec::new(),
        };
        edit::edit(self.bytes, &mut strip, &settings).map_err(|error| error.within(&self.origin))
    }
}

/// Returns the entries that a host object holds as sections.
fn section_entries(object: &[u8]) -> Result<Vec<bundle::BundleEntry<'_>>> {
    let sections = read::sections_named(object, |name| name.starts_with(OLD_DRIVER_PREFIX))?.into_iter();
    Ok(sections.map(|(name, bytes)| bundle::BundleEntry { id: &name[OLD_DRIVER_PREFIX.len()..], bytes }).collect())
}

/// Returns the entries of all the bundles that lie end to end in `bytes`. Anything after the last bundle is ignored.
fn binary_entries<'a>(bytes: &'a [u8], arena: &'a Arena) -> Result<Vec<bundle::BundleEntry<'a>>> {
    let mut entries = Vec::new();
    container::for_each(bytes, |start| {
        if container::recognise(&bytes[start..]) != Some(Container::Bundle) {
            return Ok(bytes.len() - start);
        }
        let bundle = bundle::read(&bytes[start..], arena)?;
        entries.extend(bundle.entries);
        Ok(bundle.length)
    })?;
    Ok(entries)
}

/// Returns the IDs of a bundle's entries.
pub(crate) fn list<'a>(file: &File<'a>, file_type: FileType, arena: &'a Arena) -> Result<Vec<&'a str>> {
    Ok(BundleFile::read(file, file_type, arena)?.entries.iter().map(|(id, _)| id.text).collect())
}

/// The entries to take out of a file.
pub(crate) struct UnbundleRequest<'r> {
    pub(crate) targets: &'r [BundleId<'r>],
    /// Whether a target without an entry gets an empty output, rather than an error.
    pub(crate) allow_missing: bool,
    /// Whether HIP entries serve OpenMP targets, and the reverse.
    pub(crate) hip_is_openmp: bool,
}

impl UnbundleRequest<'_> {
    /// Returns the content of the entry for each target.
    pub(crate) fn file<'a>(&self, file: &File<'a>, file_type: FileType, arena: &'a Arena) -> Result<Vec<Pieces<'a>>> {
        let input = BundleFile::read(file, file_type, arena)?;
        let best = |request: &BundleId<'_>| {
            let serving = input.entries.iter().filter(|(id, _)| id.serves(request, self.hip_is_openmp));
            // An entry for exactly the requested target wins, since `false` sorts first.
            serving.min_by_key(|(id, _)| id.target() != request.target())
        };
        let chosen: Vec<_> = self.targets.iter().map(best).collect();
        let missing: Vec<&str> =
            self.targets.iter().zip(&chosen).filter(|(_, entry)| entry.is_none()).map(|(id, _)| id.text).collect();
        if !missing.is_empty() && !self.allow_missing {
            let error = Error::new(ErrorKind::Check, format!("Can't find bundles for {}", missing.join(", ")));
            let stored = text::join(input.entries.iter().map(|(id, _)| id.text), ", ");
            let note = if stored.is_empty() {
                "it is not a bundle of this type".to_owned()
            } else {
                format!("it holds {stored}")
            };
            return Err(error.within(&input.origin).note(note));
        }
        let content = |(id, entry): (&BundleId<'_>, &Option<_>)| match *entry {
            Some(entry) => input.content(entry),
            // A file with none of the entries is taken to be plain host code.
            None if id.is_host() && missing.len() == chosen.len() => Ok(bundle::unwrapped(input.bytes, arena)?.into()),
            None => Ok(Pieces::default()),
        };
        self.targets.iter().zip(&chosen).map(content).collect()
    }

    /// Returns one archive of device code for each target, made from the members of the input archive. `outputs` has
    /// the path under which each will be saved.
    pub(crate) fn archive<'a>(
        &self,
        (origin, bytes): &File<'a>,
        refuse_conflicts: bool,
        outputs: &[PathBuf],
        arena: &'a Arena,
    ) -> Result<Vec<Pieces<'a>>> {
        let mut archives = vec![Vec::new(); self.targets.len()];
        for member in Archive::open(origin, bytes, arena)?.files(origin, arena) {
            let input = BundleFile::read(&member?, FileType::Archive, arena)?;
            if refuse_conflicts && let Some(pair) = id::conflict(input.entries.iter().map(|(id, _)| id)) {
                return Err(Error::new(ErrorKind::Check, format!("conflicting TargetIDs {pair}")).within(&input.origin));
            }
            for (request, archive) in self.targets.iter().zip(&mut archives) {
                for entry in input.entries.iter().filter(|(id, _)| id.serves(request, self.hip_is_openmp)) {
                    let name = member_name(Path::new(input.origin.member().unwrap_or_default()), &entry.0);
                    archive.push((name, input.content(entry)?));
                }
            }
        }
        let write = |((id, members), path): ((&BundleId<'_>, &Vec<_>), &PathBuf)| {
            if members.is_empty() && !self.allow_missing {
                let message = format!("no compatible code object found for the target '{}'", id.text);
                return Err(Error::new(ErrorKind::Check, message).within(origin));
            }
            Ok(super::archive_bytes(members, path)?.into())
        };
        self.targets.iter().zip(&archives).zip(outputs).map(write).collect()
    }
}

/// Returns the name that LLVM gives to an extracted member. It has the object's stem both before and after the ID.
fn member_name(object: &Path, id: &BundleId<'_>) -> String {
    let stem = object.file_stem().unwrap_or_default().display();
    let extension = match id.arch {
        arch if arch.contains("gfx") => ".bc".to_owned(),
        arch if arch.contains("sm_") => ".cubin".to_owned(),
        _ => object.extension().map(|extension| format!(".{}", extension.display())).unwrap_or_default(),
    };
    format!("{stem}-{}{stem}{extension}", id.text).replace([':', '/', '\\', '\n'], "_")
}
