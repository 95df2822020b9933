//! Gives a file that fatlink makes from another file the right owner and permissions, so that it is open to no more
//! people than its source.
//!
//! Windows gives a new file the access list of its folder, and nothing is copied there.
//!
//! The new file is a `StagedFile`: it is complete, but still has a temporary name. The *access list* is the POSIX ACL,
//! which Linux keeps in an extended attribute.

use std::{fs, io, path::Path};

use super::files::StagedFile;

/// Tells a file from all others, whichever of its hard links names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    /// Returns the file's identity, and the number of its hard links.
    #[cfg(unix)]
    pub(crate) fn with_link_count(file: &fs::Metadata) -> Option<(Self, u64)> {
        use std::os::unix::fs::MetadataExt;
        Some((Self { device: file.dev(), inode: file.ino() }, file.nlink()))
    }

    #[cfg(not(unix))]
    pub(crate) fn with_link_count(_: &fs::Metadata) -> Option<(Self, u64)> {
        None
    }
}

/// Prepares `new` to take the place of `old`, of which no other copy exists. `new` is flushed to the disk, and gets the
/// owner, group, mode and extended attributes of `old`, which include the access list and the capabilities. It is an
/// error if any of them cannot be given.
pub(crate) fn inherit_all(new: &StagedFile, old: &Path) -> io::Result<()> {
    let file = fs::OpenOptions::new().write(true).open(new.path())?;
    file.sync_all()?;
    #[cfg(unix)]
    return unix::inherit_all(&file, old);
    #[cfg(not(unix))]
    file.set_permissions(fs::metadata(old)?.permissions())
}

/// Opens `new`, which is to become `output`, to the people who can use `input`. It stays closed to anyone whom the
/// umask excludes, or whom an earlier file at `output` excluded.
pub(crate) fn inherit_readers(new: &StagedFile, input: &Path, output: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return unix::inherit_readers(&fs::File::open(new.path())?, input, output);
    #[cfg(not(unix))]
    {
        let _ = (new, input, output);
        Ok(())
    }
}

/// Closes a new folder to the people who cannot use the folder `like`.
pub(super) fn narrow_to(folder: &Path, like: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return unix::narrow_to(folder, like);
    #[cfg(not(unix))]
    {
        let _ = (folder, like);
        Ok(())
    }
}

#[cfg(unix)]
mod unix {
    use std::{
        ffi::{OsStr, OsString},
        fs::{self, File, Permissions},
        io,
        os::unix::fs::{MetadataExt, PermissionsExt, fchown},
        path::Path,
    };

    use xattr::FileExt;

    use super::StagedFile;

    const ACCESS_LIST: &str = "system.posix_acl_access";
    /// The attributes that hold a hash or a signature of the content, and so would be wrong for the new file.
    const SIGNATURES: [&str; 2] = ["security.ima", "security.evm"];
    /// This and the next constants are masks of the bits in a Unix file mode.
    const ALL_MODE_BITS: u32 = 0o7777;
    const EVERYONE: u32 = 0o777;
    const OWNER: u32 = 0o700;
    const READ: u32 = 0o444;
    const READ_AND_WRITE: u32 = 0o666;

    pub(super) fn inherit_all(new: &File, old: &Path) -> io::Result<()> {
        let old = File::open(old)?;
        let metadata = old.metadata()?;
        // The owner is set first, because changing it clears the capabilities and the set-user-ID bit.
        fchown(new, Some(metadata.uid()), Some(metadata.gid())).map_err(|cause| not_kept("owner and group", &cause))?;
        for name in attribute_names(&old)? {
            let shown = format!("attribute {}", name.display());
            if SIGNATURES.iter().any(|signature| name == *signature) {
                return Err(not_kept(&shown, &io::Error::other("it signs the old content")));
            }
            if name != ACCESS_LIST {
                copy_attribute(&name, &old, new).map_err(|cause| not_kept(&shown, &cause))?;
            }
        }
        // The access list is set last, because it may take away the right to write, which setting attributes needs.
        copy_attribute(ACCESS_LIST.as_ref(), &old, new).map_err(|cause| not_kept("access list", &cause))?;
        new.set_permissions(metadata.permissions())?;
        if new.metadata()?.mode() & ALL_MODE_BITS != metadata.mode() & ALL_MODE_BITS {
            return Err(not_kept("mode", &io::ErrorKind::PermissionDenied.into()));
        }
        Ok(())
    }

    pub(super) fn inherit_readers(new: &File, input: &Path, output: &Path) -> io::Result<()> {
        // The mode of a new, empty file shows the umask, which cannot be read without being changed.
        let probe = StagedFile::stage(output, EVERYONE, |_| Ok(()))?;
        let mut mode = fs::metadata(probe.path())?.mode() & EVERYONE;
        mode &= fs::metadata(output).map_or(EVERYONE, |earlier| with_right_to_run(earlier.mode()) | OWNER);
        if !fs::metadata(input)?.is_file() {
            return new.set_permissions(Permissions::from_mode(mode & READ_AND_WRITE));
        }
        let input = File::open(input)?;
        let metadata = input.metadata()?;
        mode &= metadata.mode();
        if fchown(new, None, Some(metadata.gid())).is_err() {
            // The new file cannot have the input's group. The members of its own group may be anyone, and those of the
            // input's group now count as others. Both classes therefore get only the rights that both had.
            let for_both = mode >> 3 & mode & 0o7;
            mode = mode & OWNER | for_both << 3 | for_both;
            if attribute(&input, ACCESS_LIST.as_ref())?.is_some() {
                mode &= OWNER;
            }
        }
        if mode & !OWNER != 0 && copy_attribute(ACCESS_LIST.as_ref(), &input, new).is_err() {
            mode &= OWNER;
        }
        new.set_permissions(Permissions::from_mode(mode))
    }

    pub(super) fn narrow_to(folder: &Path, like: &Path) -> io::Result<()> {
        let mode = fs::metadata(folder)?.mode() & (fs::metadata(like)?.mode() | OWNER | !EVERYONE);
        fs::set_permissions(folder, Permissions::from_mode(mode & ALL_MODE_BITS))
    }

    /// Adds the right to run wherever `mode` has the right to read, since a reader could also have run a copy.
    fn with_right_to_run(mode: u32) -> u32 {
        mode | (mode & READ) >> 2
    }

    /// Gives `new` the value that `old` has for an attribute. The attribute is removed if only `new` has it, as happens
    /// with an access list that comes from the folder's default.
    fn copy_attribute(name: &OsStr, old: &File, new: &File) -> io::Result<()> {
        match (attribute(old, name)?, attribute(new, name)?) {
            (wanted, present) if wanted == present => Ok(()),
            (Some(value), _) => new.set_xattr(name, &value),
            (None, _) => new.remove_xattr(name),
        }
    }

    fn attribute(file: &File, name: &OsStr) -> io::Result<Option<Vec<u8>>> {
        none_if_unsupported(file.get_xattr(name))
    }

    fn attribute_names(file: &File) -> io::Result<Vec<OsString>> {
        none_if_unsupported(file.list_xattr().map(Iterator::collect))
    }

    /// Treats a file system without extended attributes as having none to keep.
    fn none_if_unsupported<T: Default>(result: io::Result<T>) -> io::Result<T> {
        match result {
            Err(cause) if cause.kind() == io::ErrorKind::Unsupported => Ok(T::default()),
            other => other,
        }
    }

    fn not_kept(what: &str, cause: &io::Error) -> io::Error {
        io::Error::new(cause.kind(), format!("its {what} cannot be kept: {cause}"))
    }
}
