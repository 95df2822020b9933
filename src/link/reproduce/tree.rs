//! This file lists the part of the file system that `--reproduce` copies into the tar file of a bug report. Callers add
//! the paths of the link's inputs to a [`CapturedTree`], and `reproduce/mod.rs` then archives its nodes. Folders and
//! symbolic links are kept as they are, so that relative paths, `..` and the members of thin archives lead to the same
//! files in the copy.

use std::{
    collections::BTreeMap,
    fs, iter,
    path::{Component, Path, PathBuf},
};

/// The most symbolic links that are followed for one path, which is Linux's own limit.
const MOST_LINKS: usize = 40;

/// One folder, file or symbolic link to copy.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum CapturedNode {
    Folder,
    File,
    /// A symbolic link with its target. The target is always relative, so that it stays inside the copy.
    Link(PathBuf),
}

/// The folders, files and symbolic links to copy.
pub(super) struct CapturedTree {
    /// The working folder of the link.
    cwd: PathBuf,
    /// The nodes by their absolute paths. No folder in such a path is a symbolic link.
    nodes: BTreeMap<PathBuf, CapturedNode>,
}

impl CapturedTree {
    pub(super) fn new(cwd: PathBuf) -> Self {
        let mut tree = Self { cwd, nodes: BTreeMap::new() };
        tree.add(Path::new("."));
        tree
    }

    pub(super) fn cwd(&self) -> &Path {
        &self.cwd
    }

    /// Every node with its path. A folder comes before what is in it.
    pub(super) fn nodes(&self) -> impl Iterator<Item = (&PathBuf, &CapturedNode)> {
        self.nodes.iter()
    }

    /// Whether the file or folder that `path` leads to has been added.
    pub(super) fn holds(&self, path: &Path) -> bool {
        fs::canonicalize(path).is_ok_and(|real| self.nodes.contains_key(&real))
    }

    /// Adds as much of the path as exists. A folder is added without its content.
    pub(super) fn add(&mut self, path: &Path) {
        self.walk(&self.cwd.join(path), &mut 0);
    }

    /// Adds each component of an absolute path, following symbolic links, and returns the path's *real* form, which has
    /// no symbolic link or `..` in it. `symlinks` counts the links followed. The result is `None` if a component is
    /// missing or is a special file, or if there are too many links.
    fn walk(&mut self, path: &Path, symlinks: &mut usize) -> Option<PathBuf> {
        let mut real = PathBuf::new();
        for component in path.components() {
            let name = match component {
                Component::Normal(name) => name,
                Component::ParentDir => {
                    real.pop();
                    continue;
                }
                Component::Prefix(_) | Component::RootDir | Component::CurDir => {
                    real.push(component);
                    continue;
                }
            };
            let next = real.join(name);
            let kind = fs::symlink_metadata(&next).ok()?.file_type();
            let (node, resolved) = if kind.is_symlink() {
                *symlinks += 1;
                if *symlinks > MOST_LINKS {
                    return None;
                }
                let target = fs::read_link(&next).ok()?;
                let resolved = self.walk(&real.join(target), symlinks)?;
                (CapturedNode::Link(relative_path(&real, &resolved)), resolved)
            } else if kind.is_dir() {
                (CapturedNode::Folder, next.clone())
            } else {
                if !kind.is_file() {
                    return None;
                }
                (CapturedNode::File, next.clone())
            };
            self.nodes.insert(next, node);
            real = resolved;
        }
        Some(real)
    }

    /// The relative path that leads from the copy of the working folder to the copy of an absolute path.
    pub(super) fn copy_of(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.cwd)
            .map_or_else(|_| relative_path(&self.cwd, path), |inside| Path::new(".").join(inside))
    }
}

/// The relative path from a real folder to an absolute path. It always goes up to the root and down again.
pub(super) fn relative_path(folder: &Path, path: &Path) -> PathBuf {
    let up = iter::repeat_n(Component::ParentDir, unrooted(folder).components().count());
    iter::once(Component::CurDir).chain(up).collect::<PathBuf>().join(unrooted(path))
}

/// The path without its root, and on Windows without its drive.
pub(super) fn unrooted(path: &Path) -> PathBuf {
    path.components().filter(|component| !matches!(component, Component::RootDir | Component::Prefix(_))).collect()
}
