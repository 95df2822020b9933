//! PTX, NVIDIA's virtual assembly language.
//!
//! At the top level, `.entry NAME(` defines a kernel, `.func` a function, and `.global`, `.const` or `.shared` a
//! variable, whose name follows its type. `.visible`, `.weak` or `.extern` comes first where a linker is to see the
//! name. See <https://docs.nvidia.com/cuda/parallel-thread-execution/>.

use indexmap::IndexMap;

use crate::base::{Symbol, SymbolState, target::Sm};

pub(super) struct Item<'a> {
    pub(super) name: &'a [u8],
    directive: &'a [u8],
    /// The word before the directive.
    linkage: &'a [u8],
}

/// The major and minor number of the `.version` directive.
pub(crate) fn version(text: &[u8]) -> Option<(u32, u32)> {
    super::leading_version(words(text).skip_while(|word| *word != b".version").nth(1)?)
}

/// The GPU that the `.target` directive names.
pub(super) fn sm(text: &[u8]) -> Option<Sm> {
    let operands = words(text).skip_while(|word| *word != b".target").skip(1).take_while(|word| word[0] != b'.');
    operands.filter_map(|word| str::from_utf8(word).ok()).find_map(Sm::parse)
}

/// The kernels and variables that the text defines.
pub(super) fn definitions(text: &[u8]) -> impl Iterator<Item = Item<'_>> {
    items(text).filter(|item| item.linkage != b".extern" && item.directive != b".func")
}

/// The names of those definitions that the runtime can look up, which shared memory is not.
pub(super) fn kernels_and_variables(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    definitions(text).filter(|item| item.directive != b".shared").map(|item| item.name)
}

/// Each kernel's name, and its text from there to the end of its body. A declaration has no body.
pub(super) fn kernels(text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut open = None;
    let mut words = words(text);
    std::iter::from_fn(move || {
        loop {
            match words.next()? {
                b".entry" => open = words.next(),
                // It may stand before the body, and has a `;` of its own.
                b".pragma" => _ = words.next(),
                b";" | b".func" => open = None,
                end @ b"}" if let Some(name) = open.take() => {
                    return Some((name, &text[text.element_offset(&name[0])?..=text.element_offset(&end[0])?]));
                }
                _ => {}
            }
        }
    })
}

/// What a linker sees: everything but the names that are private to the file.
pub(crate) fn symbols(text: &[u8]) -> Vec<Symbol<'_>> {
    let mut symbols: IndexMap<&[u8], Symbol<'_>> = IndexMap::new();
    for item in items(text) {
        let state = match item.linkage {
            // External shared memory is sized at the launch, and defined nowhere.
            b".extern" if item.directive == b".shared" => continue,
            b".extern" => SymbolState::Undefined,
            b".common" => SymbolState::Common,
            b".visible" | b".weak" => SymbolState::Defined,
            _ => continue,
        };
        let function = matches!(item.directive, b".entry" | b".func");
        symbols.insert(
            item.name,
            Symbol { name: item.name, state, weak: item.linkage == b".weak", function, hidden: false },
        );
    }
    symbols.into_values().collect()
}

fn items(text: &[u8]) -> impl Iterator<Item = Item<'_>> {
    let mut words = words(text);
    std::iter::from_fn(move || {
        let mut linkage: &[u8] = b"";
        loop {
            let directive = words.next()?;
            if matches!(directive, b".entry" | b".func" | b".global" | b".const" | b".shared") {
                let name = words.find(|word| word[0] != b'.' && !word[0].is_ascii_digit())?;
                return Some(Item { name, directive, linkage });
            }
            linkage = directive;
        }
    })
}

/// Directives, names and numbers outside comments, strings and brackets of any kind, and the `;` or `}` that ends each item.
fn words(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_$%.".contains(byte);
    let mut depth = 0_usize;
    std::iter::from_fn(move || {
        loop {
            let through = |skip: usize, end: &[u8]| {
                memchr::memmem::find(&text[skip..], end).map_or(text.len(), |at| skip + at + end.len())
            };
            let length = match text {
                [] => return None,
                [b'/', b'/', ..] => through(2, b"\n"),
                [b'/', b'*', ..] => through(2, b"*/"),
                [b'"', ..] => through(1, b"\""),
                [first, ..] if is_word(first) => text.iter().take_while(|byte| is_word(byte)).count(),
                _ => 1,
            };
            let word;
            (word, text) = text.split_at(length);
            match word[0] {
                b'{' | b'(' | b'[' => depth += 1,
                b'}' | b')' | b']' => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth == 0 && (is_word(&word[0]) || b";}".contains(&word[0])) {
                return Some(word);
            }
        }
    })
}
