//! Expands the response files of a linker's command line: each `@FILE` is replaced by the words in FILE.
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

const MAX_WORDS: usize = 1_000_000;

struct ResponseFileExpander {
    quoting: Quoting,
    words: Vec<OsString>,
    files: Nesting,
}

/// Returns the words with all response files expanded. As in every linker, a word that names no readable file stays as
/// it is: `@rpath/libfoo.dylib` is no response file.
pub(crate) fn expand_response_files(words: &[OsString], flavor: Flavor) -> Result<Vec<OsString>> {
    let quoting = Quoting::of_line(words, flavor);
    let mut expansion = ResponseFileExpander { quoting, words: Vec::new(), files: Nesting::new("response file", 256) };
    words.iter().try_for_each(|word| expansion.add(word.clone()))?;
    Ok(expansion.words)
}

impl ResponseFileExpander {
    fn add(&mut self, word: OsString) -> Result<()> {
        let path = word.as_encoded_bytes().strip_prefix(b"@").map(|name| PathBuf::from(os_string(name)));
        let file = path.as_ref().filter(|path| !path.is_dir()).and_then(|path| File::open(path).ok());
        match path.zip(file) {
            Some((path, file)) => self.add_file(&path, file).map_err(|error| error.within(&Origin::file(path))),
            None if self.words.len() == MAX_WORDS => {
                Err(Error::limit(format!("the line has more than {MAX_WORDS} words")))
            }
            None => {
                self.words.push(word);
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
        self.quoting.words(&text).try_for_each(|word| self.add(word))?;
        self.files.open.pop();
        Ok(())
    }
}
