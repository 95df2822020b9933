//! The optimisation level of device LTO, when the link's own options name none.

use std::ffi::OsString;

use super::toolchain::real_linker::gcc_options;
use crate::linkers::line::{
    LinkLine,
    options::{self, Dialect},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Level {
    pub(crate) number: u8,
    /// Completes "from …".
    pub(crate) source: &'static str,
}

impl Level {
    /// What the user gave the compiler driver that started this link. `clang_words` is empty where it cannot be seen.
    pub(crate) fn inherited(host_line: &LinkLine, clang_words: &[OsString]) -> Option<Self> {
        let from = |source| move |number| Self { number, source };
        of_driver(clang_words)
            .map(from("clang's command line"))
            .or_else(|| of_driver(&gcc_options()).map(from("gcc's command line")))
            .or_else(|| of_linker(host_line.words()).map(from("the host linker's line")))
    }
}

/// The last `-O`, read as clang does for LTO.
fn of_driver(words: &[OsString]) -> Option<u8> {
    // In `-Xlinker -O1` and its like, the option is another program's.
    let is_own = |index: &usize| *index == 0 || !words[index - 1].as_encoded_bytes().starts_with(b"-X");
    (0..words.len()).rev().filter(is_own).find_map(|index| match words[index].to_str()?.strip_prefix("-O")? {
        "" | "g" => Some(1),
        "s" | "z" => Some(2),
        "fast" => Some(3),
        number => number.parse().ok().map(|number: u8| number.min(3)),
    })
}

/// The level that a linker's line gives its LTO.
pub(super) fn of_linker(words: &[OsString]) -> Option<u8> {
    let level = |option: options::Opt<'_>| match (option.name?, option.value) {
        ("plugin-opt", Some([b'O', digit @ b'0'..=b'3'])) => Some(digit - b'0'),
        (name, _) => name.strip_prefix("lto-O")?.parse().ok(),
    };
    options::split(words, Dialect::Device).filter_map(level).last()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_level_counts() {
        let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
        let levels =
            ["-O0 -O3 a.o", "-Os", "-O", "-O9", "-O0 -Xlinker -O1", "-ObjC"].map(|line| of_driver(&words(line)));
        assert_eq!(levels, [Some(3), Some(2), Some(1), Some(3), Some(0), None]);
        assert_eq!(of_linker(&words("-plugin-opt=O3 --lto-O1 -O2")), Some(1));
    }
}
