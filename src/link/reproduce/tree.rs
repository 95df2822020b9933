//! The part of the file system that a link needs. Folders and symbolic links are kept as they are, so that relative
//! paths, `..` and the members of thin archives lead to the same files in the copy.

use std::{
    collections::BTreeMap,
    fs, iter,
    path::{Component, Path, PathBuf},
};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum CapturedNode {
    Folder,
    File,
    /// Its target is always relative.
    Link(PathBuf),
}

pub(super) struct CapturedTree {
    cwd: PathBuf,
    /// By absolute path, free of symbolic links.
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

    /// A folder comes before what is in it.
    pub(super) fn nodes(&self) -> impl Iterator<Item = (&PathBuf, &CapturedNode)> {
        self.nodes.iter()
    }

    pub(super) fn holds(&self, path: &Path) -> bool {
        fs::canonicalize(path).is_ok_and(|real| self.nodes.contains_key(&real))
    }

    /// Adds as much of the path as exists. A folder is added without its content.
    pub(super) fn add(&mut self, path: &Path) {
        self.walk(&self.cwd.join(path), &mut 0);
    }

    /// Gives the real path.
    fn walk(&mut self, path: &Path, links: &mut usize) -> Option<PathBuf> {
        let mut real = PathBuf::new();
        for component in path.components() {
            let Component::Normal(name) = component else {
                if component == Component::ParentDir {
                    _ = real.pop()
                } else {
                    real.push(component)
                }
                continue;
            };
            let next = real.join(name);
            let kind = fs::symlink_metadata(&next).ok()?.file_type();
            let (node, resolved) = if kind.is_symlink() {
                *links += 1;
                let target = fs::read_link(&next).ok().filter(|_| *links <= MOST_LINKS)?;
                let resolved = self.walk(&real.join(target), links)?;
                (CapturedNode::Link(from(&real, &resolved)), resolved)
            } else if kind.is_dir() {
                (CapturedNode::Folder, next.clone())
            } else {
                (kind.is_file().then_some(CapturedNode::File)?, next.clone())
            };
            self.nodes.insert(next, node);
            real = resolved;
        }
        Some(real)
    }

    /// How the replay names the copy of an absolute path.
    pub(super) fn copy_of(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.cwd).map_or_else(|_| from(&self.cwd, path), |inside| Path::new(".").join(inside))
    }
}

/// The way from a real folder up to the root and down to an absolute path.
pub(super) fn from(folder: &Path, path: &Path) -> PathBuf {
    let up = iter::repeat_n(Component::ParentDir, unrooted(folder).components().count());
    iter::once(Component::CurDir).chain(up).collect::<PathBuf>().join(unrooted(path))
}

pub(super) fn unrooted(path: &Path) -> PathBuf {
    path.components().filter(|component| !matches!(component, Component::RootDir | Component::Prefix(_))).collect()
}
