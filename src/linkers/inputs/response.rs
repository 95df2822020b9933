//! Expands the response files of a linker's command line: each `@FILE` is replaced by the arguments in FILE.
//!
//! A relative name counts from the current folder, even inside another response file.

use std::{
    ffi::OsString,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use super::{nesting::Nesting, opening::identity};
use crate::{
    base::{Error, Origin, Result, sys::files::os_string},
    linkers::line::{Flavor, Quoting, decode_text},
};

/// The most arguments that a command line may expand to.
const MAX_ARGS: usize = 1_000_000;

/// The state of one expansion.
struct ResponseFileExpander {
    quoting: Quoting,
    /// The expanded arguments so far.
    args: Vec<OsString>,
    /// The response files that are being read, with the limits on their depth, number and total size.
    files: Nesting,
}

/// Returns the arguments with all response files expanded. As in every linker, an argument that names no readable file
/// stays as it is: `@rpath/libfoo.dylib` is no response file. `flavor` is the linker's syntax, which decides the usual
/// quoting.
pub(crate) fn expand_response_files(args: &[OsString], flavor: Flavor) -> Result<Vec<OsString>> {
    let quoting = Quoting::of_line(args, flavor);
    let mut expansion = ResponseFileExpander { quoting, args: Vec::new(), files: Nesting::new("response file", 256) };
    args.iter().try_for_each(|arg| expansion.add(arg.clone()))?;
    Ok(expansion.args)
}

impl ResponseFileExpander {
    fn add(&mut self, arg: OsString) -> Result<()> {
        let path = arg.as_encoded_bytes().strip_prefix(b"@").map(|name| PathBuf::from(os_string(name)));
        let file = path.as_ref().filter(|path| !path.is_dir()).and_then(|path| File::open(path).ok());
        match path.zip(file) {
            Some((path, file)) => self.add_file(&path, file).map_err(|error| error.within(&Origin::file(path))),
            None if self.args.len() == MAX_ARGS => {
                Err(Error::limit(format!("the line has more than {MAX_ARGS} words")))
            }
            None => {
                self.args.push(arg);
                Ok(())
            }
        }
    }

    fn add_file(&mut self, path: &Path, file: File) -> Result<()> {
        self.files.enter(identity(path))?;
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        self.files.spend(size)?;
        // A pipe or a device holds more than its size says.
        let mut bytes = Vec::new();
        let mut limited = file.take(size + self.files.bytes_left + 1);
        limited.read_to_end(&mut bytes).map_err(|cause| Error::io("read", path, &cause))?;
        self.files.spend((bytes.len() as u64).saturating_sub(size))?;
        let text = decode_text(&bytes);
        if text.get(..2).is_some_and(|start| start.contains(&0)) {
            return Err(Error::damaged("this response file is not text, or is UTF-16 without a byte-order mark")
                .help("save it as UTF-8"));
        }
        self.quoting.args(&text).try_for_each(|arg| self.add(arg))?;
        self.files.open.pop();
        Ok(())
    }
}

/// Whether an argument can be read a second time. The only kind that cannot is a response file that is no regular file,
/// such as the pipe of `@<(...)`, which the first reading empties.
pub(crate) fn can_reread(arg: &OsString) -> bool {
    arg.as_encoded_bytes().strip_prefix(b"@").is_none_or(|name| Path::new(&os_string(name)).is_file())
}
