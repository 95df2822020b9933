//! Works out which files are there once tar files have been unpacked over each other, as an OCI (Docker) image's layers
//! are. Nothing is written to disk. The result tells which files a container sees, and which of them `prune` must not
//! remove.
//!
//! An entry replaces what has its name in the layers below, unless both are folders. The entry `.wh.NAME`, a whiteout,
//! hides `NAME` there, and `.wh..wh..opq` hides all that is in its folder.

use std::{collections::BTreeMap, ops::Bound};

use foldhash::HashSet;

use super::tarball::{self, TarEntryKind, Tarball};

const WHITEOUT: &str = ".wh.";
const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";
/// Linux follows no more symbolic links than this in one path.
const MAX_LINKS: usize = 40;

/// Which entry of which layer holds a file's content.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct EntryId {
    pub(crate) layer: usize,
    pub(crate) entry: usize,
}

/// The files that a container sees.
pub(crate) struct RootFilesystem {
    /// The regular files, each under one of its hard links.
    pub(crate) files: BTreeMap<EntryId, String>,
    /// The files that must stay, since removing one would change other paths: a link leads to it, or it covers
    /// something of a lower layer.
    pub(crate) needed: HashSet<EntryId>,
}

impl RootFilesystem {
    /// Unpacks the layers over each other. They come from the bottom up, each with its number.
    pub(crate) fn of<'l>(layers: impl IntoIterator<Item = (usize, &'l Tarball<'l>)>) -> Self {
        let mut tree = FileTree::default();
        let mut needed = HashSet::default();
        for (layer, tarball) in layers {
            // A whiteout acts only on the layers below, wherever it stands in its own.
            tarball.entries.iter().for_each(|entry| tree.apply_whiteout(&entry.name));
            for (index, entry) in tarball.entries.iter().enumerate() {
                if !tarball::split(&entry.name).1.starts_with(WHITEOUT) {
                    tree.add(&entry.name, &entry.kind, EntryId { layer, entry: index }, &mut needed);
                }
            }
        }
        let links = tree.nodes.iter().filter(|(_, node)| matches!(node, FileNode::Link(_)));
        needed.extend(links.filter_map(|(name, _)| tree.file(&tree.resolved(name))));
        let names = tree.nodes.keys().rev();
        Self { files: names.filter_map(|name| Some((tree.file(name)?, name.clone()))).collect(), needed }
    }
}

enum FileNode {
    File(EntryId),
    /// A symbolic link, with the path from the root that it leads to.
    Link(String),
}

/// The files and links so far, by path. Folders are implied by the paths.
#[derive(Default)]
struct FileTree {
    nodes: BTreeMap<String, FileNode>,
}

impl FileTree {
    /// Removes what the entry hides, if it is a whiteout.
    fn apply_whiteout(&mut self, name: &str) {
        let (folder, last) = tarball::split(name);
        if last == OPAQUE_WHITEOUT {
            self.remove_all_in(&self.resolved(folder));
        } else if let Some(hidden) = last.strip_prefix(WHITEOUT).filter(|hidden| !hidden.is_empty()) {
            self.remove(&tarball::joined(&self.resolved(folder), hidden));
        }
    }

    /// Puts an entry into the tree, in the place of whatever had its path. See [`RootFilesystem::needed`] for `needed`.
    fn add(&mut self, name: &str, kind: &TarEntryKind, id: EntryId, needed: &mut HashSet<EntryId>) {
        let path = self.destination_of(name);
        let node = match kind {
            TarEntryKind::Folder => {
                self.nodes.remove(&path);
                return;
            }
            TarEntryKind::File | TarEntryKind::SparseFile => Some(FileNode::File(id)),
            TarEntryKind::HardLink(target) => {
                let file = self.file(&self.destination_of(target));
                needed.extend(file);
                file.map(FileNode::File)
            }
            TarEntryKind::SymbolicLink(target) => {
                Some(FileNode::Link(tarball::joined(tarball::split(&path).0, target)))
            }
            TarEntryKind::Other => None,
        };
        if self.remove(&path) {
            needed.insert(id);
        }
        if let Some(node) = node {
            self.nodes.insert(path, node);
        }
    }

    fn file(&self, path: &str) -> Option<EntryId> {
        match self.nodes.get(path)? {
            FileNode::File(id) => Some(*id),
            FileNode::Link(_) => None,
        }
    }

    /// Returns the path at which an entry lands. A folder on its way may be a symbolic link, as `lib` is in Debian.
    fn destination_of(&self, name: &str) -> String {
        let (folder, last) = tarball::split(name);
        tarball::joined(&self.resolved(folder), last)
    }

    /// The path with no symbolic link in it.
    fn resolved(&self, path: &str) -> String {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            let mut ends = path.match_indices('/').map(|(slash, _)| slash).chain([path.len()]);
            let behind_first_link = ends.find_map(|end| match self.nodes.get(&path[..end])? {
                FileNode::Link(target) => Some(tarball::joined(target, path[end..].trim_start_matches('/'))),
                FileNode::File(_) => None,
            });
            match behind_first_link {
                Some(followed) => path = followed,
                None => break,
            }
        }
        path
    }

    /// Removes the path and all below it, and returns whether anything was there.
    fn remove(&mut self, path: &str) -> bool {
        let count = self.nodes.len();
        self.nodes.remove(path);
        self.remove_all_in(path);
        self.nodes.len() < count
    }

    fn remove_all_in(&mut self, folder: &str) {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        let from_folder = self.nodes.range::<str, _>((Bound::Included(&*prefix), Bound::Unbounded));
        let inside = from_folder.map(|(path, _)| path).take_while(|path| path.starts_with(&prefix));
        for path in inside.cloned().collect::<Vec<String>>() {
            self.nodes.remove(&path);
        }
    }
}
