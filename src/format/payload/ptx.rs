//! Reads the version, the target and the symbols of PTX, NVIDIA's virtual assembly language.
//!
//! At the top level, `.entry NAME(` defines a kernel, `.func` a function, and `.global`, `.const` or `.shared` a
//! variable, whose name follows its type. `.visible`, `.weak` or `.extern` comes first where a linker is to see the
//! name. See <https://docs.nvidia.com/cuda/parallel-thread-execution/>.

use indexmap::IndexMap;

use crate::base::{Symbol, SymbolState, target::Sm};

/// A kernel, function or variable that the text declares or defines at its top level.
pub(super) struct PtxItem<'a> {
    pub(super) name: &'a [u8],
    /// The directive that says what the item is, such as `.entry`.
    directive: &'a [u8],
    /// The token before the directive, which is the linkage if the item has one.
    linkage: &'a [u8],
}

/// The major and minor number of the `.version` directive.
pub(crate) fn version(text: &[u8]) -> Option<(u32, u32)> {
    super::leading_version(tokens(text).skip_while(|token| *token != b".version").nth(1)?)
}

/// The GPU, such as `sm_90`, that the `.target` directive names.
pub(super) fn sm(text: &[u8]) -> Option<Sm> {
    let operands = tokens(text).skip_while(|token| *token != b".target").skip(1).take_while(|token| token[0] != b'.');
    operands.filter_map(|token| str::from_utf8(token).ok()).find_map(Sm::parse)
}

/// The kernels and variables that the text defines.
pub(super) fn definitions(text: &[u8]) -> impl Iterator<Item = PtxItem<'_>> {
    items(text).filter(|item| item.linkage != b".extern" && item.directive != b".func")
}

/// Returns the names that the runtime can look up, which are those of all definitions but shared memory.
pub(super) fn kernels_and_variables(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    definitions(text).filter(|item| item.directive != b".shared").map(|item| item.name)
}

/// Each kernel's name, and its text from there to the end of its body. A declaration has no body.
pub(super) fn kernels(text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut open_kernel = None;
    let mut tokens = tokens(text);
    std::iter::from_fn(move || {
        loop {
            match tokens.next()? {
                b".entry" => open_kernel = tokens.next(),
                // A pragma may stand before the body, and its `;` must not end the kernel.
                b".pragma" => _ = tokens.next(),
                b";" | b".func" => open_kernel = None,
                end @ b"}" if let Some(name) = open_kernel.take() => {
                    return Some((name, &text[text.element_offset(&name[0])?..=text.element_offset(&end[0])?]));
                }
                _ => {}
            }
        }
    })
}

/// Returns the symbols that a linker sees, which are all but those that are private to the file.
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

/// Returns the kernels, functions and variables of the top level, in order.
fn items(text: &[u8]) -> impl Iterator<Item = PtxItem<'_>> {
    let mut tokens = tokens(text);
    std::iter::from_fn(move || {
        let mut linkage: &[u8] = b"";
        loop {
            let directive = tokens.next()?;
            if matches!(directive, b".entry" | b".func" | b".global" | b".const" | b".shared") {
                let name = tokens.find(|token| token[0] != b'.' && !token[0].is_ascii_digit())?;
                return Some(PtxItem { name, directive, linkage });
            }
            linkage = directive;
        }
    })
}

/// Splits the text into the tokens of its top level. They are the directives, names and numbers outside comments,
/// strings and brackets of any kind, and the `;` or `}` that ends each item.
fn tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut depth = 0;
    all_tokens(text).filter(move |token| {
        depth = depth_after(depth, token);
        depth == 0 && (is_in_word(token[0]) || b";}".contains(&token[0]))
    })
}

/// Returns the number of brackets that are open after the token, if `depth` were open before it.
pub(super) fn depth_after(depth: usize, token: &[u8]) -> usize {
    match token[0] {
        b'{' | b'(' | b'[' => depth + 1,
        b'}' | b')' | b']' => depth.saturating_sub(1),
        _ => depth,
    }
}

/// Splits the whole text into words, comments, strings and single other bytes. No token is empty.
pub(super) fn all_tokens(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length_through = |skip: usize, end: &[u8]| {
            memchr::memmem::find(&text[skip..], end).map_or(text.len(), |at| skip + at + end.len())
        };
        let length = match text {
            [] => return None,
            [b'/', b'/', ..] => length_through(2, b"\n"),
            [b'/', b'*', ..] => length_through(2, b"*/"),
            [b'"', ..] => length_through(1, b"\""),
            [first, ..] if is_in_word(*first) => word_length(text),
            _ => 1,
        };
        text.split_off(..length)
    })
}

/// Returns the length of the word that the text starts with. An opcode may have two colons in it, as in
/// `ld.param::func`.
fn word_length(text: &[u8]) -> usize {
    let mut length = 0;
    loop {
        match text[length..] {
            [byte, ..] if is_in_word(byte) => length += 1,
            [b':', b':', ..] => length += 2,
            _ => return length,
        }
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.')
}
