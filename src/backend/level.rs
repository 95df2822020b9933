//! Finds the optimisation level for device LTO. A link whose own options name none inherits the level of the host's
//! link.
//!
//! A *line* is a command line. A link calls [`Level::inherited`] with the host linker's line and, where it can be seen,
//! that of the compiler driver.

use std::ffi::OsString;

use super::toolchain::real_linker::gcc_options;
use crate::linkers::line::{
    LinkLine,
    options::{self, Dialect},
};

/// An optimisation level from 0 to 3, and where it comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Level {
    pub(crate) number: u8,
    /// The origin of the level, in words that can follow "from" in a message.
    pub(crate) source: &'static str,
}

impl Level {
    /// The level that the user gave the compiler driver which started this link. `clang_args` is empty if clang's
    /// command line cannot be seen.
    pub(crate) fn inherited(host_line: &LinkLine, clang_args: &[OsString]) -> Option<Self> {
        let from = |source| move |number| Self { number, source };
        on_driver_line(clang_args)
            .map(from("clang's command line"))
            .or_else(|| on_driver_line(&gcc_options()).map(from("gcc's command line")))
            .or_else(|| on_linker_line(host_line.args()).map(from("the host linker's line")))
    }
}

/// The level of the last `-O` among a compiler driver's arguments, read as clang does for LTO.
fn on_driver_line(args: &[OsString]) -> Option<u8> {
    // In `-Xlinker -O1` and its like, the option is another program's.
    let is_for_driver = |index: &usize| *index == 0 || !args[index - 1].as_encoded_bytes().starts_with(b"-X");
    (0..args.len()).rev().filter(is_for_driver).find_map(|index| match args[index].to_str()?.strip_prefix("-O")? {
        "" | "g" => Some(1),
        "s" | "z" => Some(2),
        "fast" => Some(3),
        number => number.parse().ok().map(|number: u8| number.min(3)),
    })
}

/// The level that a linker's line gives its LTO.
pub(super) fn on_linker_line(args: &[OsString]) -> Option<u8> {
    let level = |option: options::ParsedOption<'_>| match (option.name?, option.value) {
        ("plugin-opt", Some([b'O', digit @ b'0'..=b'3'])) => Some(digit - b'0'),
        (name, _) => name.strip_prefix("lto-O")?.parse().ok(),
    };
    options::split(args, Dialect::Device).filter_map(level).last()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_level_counts() {
        let args = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
        let levels =
            ["-O0 -O3 a.o", "-Os", "-O", "-O9", "-O0 -Xlinker -O1", "-ObjC"].map(|line| on_driver_line(&args(line)));
        assert_eq!(levels, [Some(3), Some(2), Some(1), Some(3), Some(0), None]);
        assert_eq!(on_linker_line(&args("-plugin-opt=O3 --lto-O1 -O2")), Some(1));
    }
}
