//! The files that a container sees, once its layers lie on each other.
//!
//! An entry replaces what has its name in the layers below, unless both are folders. The entry `.wh.NAME`, a whiteout,
//! hides `NAME` there, and `.wh..wh..opq` hides all that is in its folder.

use std::{collections::BTreeMap, ops::Bound};

use super::{ContainerImage, Layout};
use crate::format::package::tarball::{TarEntry, TarEntryKind};

const WHITEOUT: &str = ".wh.";
const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";

/// Where a file's content lies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct VisibleFile {
    pub(crate) layer: usize,
    pub(crate) entry: usize,
}

impl<'a> Layout<'a> {
    pub(crate) fn entry(&self, file: VisibleFile) -> &TarEntry<'a> {
        &self.layers[file.layer].entries[file.entry]
    }

    /// What reports call a file. Among several images, the name of its own comes first.
    pub(crate) fn shown_name(&self, image: &ContainerImage, name: &str) -> String {
        if self.images.len() > 1 { format!("{}:/{name}", image.name) } else { name.to_owned() }
    }

    /// The regular files of an image, in the order of their layers. Each is there once, under one of its hard links.
    pub(crate) fn visible_files(&self, image: &ContainerImage) -> BTreeMap<VisibleFile, &str> {
        let mut by_name: BTreeMap<&str, VisibleFile> = BTreeMap::new();
        for &layer in &image.layers {
            let entries = &self.layers[layer].entries;
            // A whiteout acts only on the layers below, wherever it stands in its own.
            for entry in entries {
                let (folder, name) = split(&entry.name);
                if name == OPAQUE_WHITEOUT {
                    remove_all_in(folder, &mut by_name);
                } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
                    remove(&format!("{folder}{hidden}"), &mut by_name);
                }
            }
            for (index, entry) in entries.iter().enumerate().filter(|(_, it)| !split(&it.name).1.starts_with(WHITEOUT))
            {
                let file = match &entry.kind {
                    TarEntryKind::Folder => {
                        by_name.remove(&*entry.name);
                        continue;
                    }
                    TarEntryKind::File => Some(VisibleFile { layer, entry: index }),
                    TarEntryKind::HardLink(other) => by_name.get(&**other).copied(),
                    TarEntryKind::SymbolicLink(_) | TarEntryKind::Other => None,
                };
                remove(&entry.name, &mut by_name);
                by_name.extend(file.map(|file| (&*entry.name, file)));
            }
        }
        by_name.into_iter().rev().map(|(name, file)| (file, name)).collect()
    }
}

/// The folder with its slash, and the last part of the name.
fn split(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('/').map_or(0, |slash| slash + 1))
}

fn remove(name: &str, files: &mut BTreeMap<&str, VisibleFile>) {
    files.remove(name);
    remove_all_in(&format!("{name}/"), files);
}

fn remove_all_in(folder: &str, files: &mut BTreeMap<&str, VisibleFile>) {
    let from_folder = files.range::<str, _>((Bound::Included(folder), Bound::Unbounded));
    let inside: Vec<&str> = from_folder.map(|(&name, _)| name).take_while(|name| name.starts_with(folder)).collect();
    for name in inside {
        files.remove(name);
    }
}
