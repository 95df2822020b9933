//! Parses GNU linker scripts (the "Scripts" chapter of GNU ld's manual), as far as they name inputs or symbols.
//!
//! A script is a list of commands such as `GROUP ( libc.so.6 AS_NEEDED ( -lm ) )`, of assignments such as `a = b + 4;`,
//! and of blocks in braces that lay out sections. A file name may hold nearly any character, while an expression is cut
//! at each operator, so the context decides how text is cut into words. Commands of no interest are stepped over.
//!
//! The result is a list of `Directive`s, the form in which fatlink also holds a linker's options. It needs them to
//! predict which objects the linker loads.

use bstr::ByteSlice;

use super::{Assignment, Directive, is_listed, path, text};
use crate::base::{Error, Result, sys::files::os_string};

/// The built-in functions whose arguments are sections, regions or questions rather than uses of symbols.
const NOT_ABOUT_SYMBOLS: &str = "ADDR ALIGNOF CONSTANT DEFINED LENGTH LOADADDR ORIGIN SEGMENT_START SIZEOF";

/// Returns the directives of a script, in order.
pub(crate) fn parse(script: &[u8]) -> Result<Vec<Directive>> {
    let mut parser = ScriptParser { rest: script, directives: Vec::new() };
    match parser.commands() {
        Ok(()) => Ok(parser.directives),
        Err(problem) => {
            Err(Error::damaged(format!("damaged linker script: {problem}")).at(script.len() - parser.rest.len()))
        }
    }
}

/// Returns the script with each word replaced by the text that `replacement` gives for it, if any. `replacement` is
/// called with the previous word, not counting `(`, and the word itself.
pub(crate) fn replace_words(script: &[u8], replacement: impl Fn(&[u8], &[u8]) -> Option<Vec<u8>>) -> Vec<u8> {
    let mut parser = ScriptParser { rest: script, directives: Vec::new() };
    let mut replaced = Vec::new();
    let mut copied = 0;
    let mut previous: &[u8] = &[];
    while let Ok(Some(word)) = parser.word(in_file_name) {
        let word = word.trim_with(|c| c == ',');
        if let Some(new) = replacement(previous, word)
            && !word.is_empty()
        {
            let start = word.as_ptr().addr() - script.as_ptr().addr();
            replaced.extend(script[copied..start].iter().chain(&new));
            copied = start + word.len();
        }
        previous = if word == b"(" { previous } else { word };
    }
    [&replaced, &script[copied..]].concat()
}

/// The result of a step of the parser. The error describes the damage.
type Parsed<T> = Result<T, &'static str>;

struct ScriptParser<'s> {
    /// The text that has not been read yet.
    rest: &'s [u8],
    directives: Vec<Directive>,
}

/// Whether the byte can be part of a file name that has no quotes.
fn in_file_name(byte: u8) -> bool {
    !byte.is_ascii_whitespace() && !b"();\"{}".contains(&byte)
}

/// Whether the byte can be part of a symbol's name or a keyword.
fn in_symbol(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.$@".contains(&byte) || !byte.is_ascii()
}

impl<'s> ScriptParser<'s> {
    /// Reads the script to its end, and collects the directives.
    fn commands(&mut self) -> Parsed<()> {
        use Directive::*;
        while let Some(word) = self.word(in_symbol)? {
            match word {
                b"INPUT" if self.eat(b"(")? => self.files()?,
                b"GROUP" if self.eat(b"(")? => self.enclosed_files(StartGroup, EndGroup)?,
                b"LIB" if self.eat(b"(")? => self.enclosed_files(StartLib, EndLib)?,
                b"SEARCH_DIR" => self.each_argument(|dir| SearchDir(path(dir)))?,
                b"STARTUP" => self.each_argument(|file| Startup(path(file)))?,
                b"EXTERN" => self.each_argument(|symbol| Undefined(symbol.to_vec()))?,
                b"ENTRY" => self.each_argument(|symbol| Entry(symbol.to_vec()))?,
                b"OUTPUT_FORMAT" => self.each_argument(|format| OutputFormat(text(format)))?,
                b"INCLUDE" => {
                    let file = self.word(in_file_name)?.ok_or("INCLUDE names no file")?;
                    self.directives.push(Include(path(file)));
                }
                b"VERSION" | b"MEMORY" | b"PHDRS" if self.eat(b"{")? => self.skip_to_closing(b"{", b"}")?,
                b"PROVIDE" | b"PROVIDE_HIDDEN" if self.eat(b"(")? => {
                    let name = self.word(in_symbol)?.unwrap_or_default();
                    self.assignment(name, true)?;
                }
                // In a pattern such as `dir/*.o`, `/*` opens no comment.
                _ if (in_symbol(word[0]) || word == b"*")
                    && self.rest.starts_with(b"/*")
                    && !self.rest[2..].starts_with(b" ") =>
                {
                    self.rest = &self.rest[2..];
                }
                _ => self.assignment(word, false)?,
            }
        }
        Ok(())
    }

    /// Reads a list of inputs, and puts `start` before its directives and `end` after them.
    fn enclosed_files(&mut self, start: Directive, end: Directive) -> Parsed<()> {
        self.directives.push(start);
        self.files()?;
        self.directives.push(end);
        Ok(())
    }

    /// Reads a list of inputs, with its closing `)`. The list may hold nested `AS_NEEDED ( … )` lists.
    fn files(&mut self) -> Parsed<()> {
        let mut depth = 0_usize;
        loop {
            match self.list_item()? {
                None if depth == 0 => return Ok(()),
                None => {
                    depth -= 1;
                    self.directives.push(Directive::PopState);
                }
                Some(b"AS_NEEDED") if self.eat(b"(")? => {
                    depth += 1;
                    self.directives.extend([Directive::PushState, Directive::AsNeeded(true)]);
                }
                Some([b'-', b'l', name @ ..]) => self.directives.push(Directive::Library(os_string(name))),
                Some(file) => self.directives.push(Directive::File(path(file))),
            }
        }
    }

    /// Reads a list in parentheses, if one follows, and makes a directive of each item.
    fn each_argument(&mut self, directive: impl Fn(&[u8]) -> Directive) -> Parsed<()> {
        if self.eat(b"(")? {
            while let Some(argument) = self.list_item()? {
                self.directives.push(directive(argument));
            }
        }
        Ok(())
    }

    /// Reads the next name of a list in parentheses. Returns `None` once it has read the closing `)`. Commas between
    /// names are optional.
    fn list_item(&mut self) -> Parsed<Option<&'s [u8]>> {
        while self.eat(b",")? {}
        if self.eat(b")")? {
            return Ok(None);
        }
        let quoted = self.rest.starts_with(b"\"");
        let item = self.word(in_file_name)?.ok_or("a `(` is not closed")?;
        Ok(Some(if quoted { item } else { item.strip_suffix(b",").unwrap_or(item) }))
    }

    /// Reads `= EXPRESSION`, if that follows `name`.
    fn assignment(&mut self, name: &[u8], provide: bool) -> Parsed<()> {
        self.skip_space()?;
        let is_name = name.len() > 1 || name.first().is_some_and(|byte| in_symbol(*byte));
        if !is_name || self.rest.starts_with(b"==") || !self.eat(b"=")? {
            return Ok(());
        }
        let mut uses = Vec::new();
        let mut depth = 0_usize;
        while let Some(word) = self.word(in_symbol)? {
            match word {
                b";" | b"}" => break,
                b")" | b"," if depth == 0 => break,
                b"(" => depth += 1,
                b")" => depth -= 1,
                // The location counter, a built-in constant, a number and an operator are no symbols.
                b"." | b"SIZEOF_HEADERS" | [b'0'..=b'9', ..] => {}
                _ if !in_symbol(word[0]) => {}
                // A name is a symbol unless `(` follows, which makes it a function.
                _ if !self.eat(b"(")? => uses.push(word.to_vec()),
                _ if is_listed(NOT_ABOUT_SYMBOLS, word) => self.skip_to_closing(b"(", b")")?,
                _ => depth += 1,
            }
        }
        if name != b"." || !uses.is_empty() {
            self.directives.push(Directive::Assign(Assignment { name: name.to_vec(), uses, provide }));
        }
        Ok(())
    }

    fn skip_to_closing(&mut self, open: &[u8], close: &[u8]) -> Parsed<()> {
        let mut depth = 1_usize;
        while depth > 0 {
            let word = self.word(in_symbol)?.ok_or("a bracket is not closed")?;
            depth = depth + usize::from(word == open) - usize::from(word == close);
        }
        Ok(())
    }

    /// Consumes `sign` if it comes next, and says whether it did.
    fn eat(&mut self, sign: &[u8]) -> Parsed<bool> {
        self.skip_space()?;
        let Some(rest) = self.rest.strip_prefix(sign) else { return Ok(false) };
        self.rest = rest;
        Ok(true)
    }

    /// Reads the next word: a quoted string, a run of characters that `belongs` accepts, or one other character. A word
    /// is never empty.
    fn word(&mut self, belongs: fn(u8) -> bool) -> Parsed<Option<&'s [u8]>> {
        self.skip_space()?;
        let (word, rest) = match self.rest {
            [] => return Ok(None),
            [b'"', b'"', ..] => self.rest.split_at(2),
            [b'"', quoted @ ..] => quoted.split_once_str("\"").ok_or("a quote is not closed")?,
            plain => plain.split_at(plain.iter().take_while(|byte| belongs(**byte)).count().max(1)),
        };
        self.rest = rest;
        Ok(Some(word))
    }

    /// Skips white space and comments.
    fn skip_space(&mut self) -> Parsed<()> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            self.rest = match self.rest {
                [b'/', b'*', comment @ ..] => comment.split_once_str("*/").ok_or("a comment is not closed")?.1,
                [b'#', comment @ ..] => comment.split_once_str("\n").unwrap_or_default().1,
                _ => return Ok(()),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Directive::*, *};

    #[test]
    fn inputs_are_listed_in_order() {
        let script = b"/* GROUP(no.a) */ SEARCH_DIR(\"=/a b\");\r\nGROUP(/x/c.so.6, \"d e.a\" AS_NEEDED ( -lm ))\nINCLUDE f-1.ld";
        let expected = [
            SearchDir("=/a b".into()),
            StartGroup,
            File("/x/c.so.6".into()),
            File("d e.a".into()),
            PushState,
            AsNeeded(true),
            Library("m".into()),
            PopState,
            EndGroup,
            Include("f-1.ld".into()),
        ];
        assert_eq!(parse(script).unwrap(), expected);
    }

    #[test]
    fn assignments_are_found_in_any_block() {
        let script =
            b"SECTIONS { .t : { o/*.o(.t) */*.o(.u) PROVIDE(a = ALIGN(b+1, 8)); } =0x90 . = ADDR(.t); c = DEFINED(d) ? e : 0; }";
        let assign = |name: &str, used: &str, provide| {
            Assign(Assignment { name: name.into(), uses: vec![used.into()], provide })
        };
        assert_eq!(parse(script).unwrap(), [assign("a", "b", true), assign("c", "e", false)]);
    }

    #[test]
    fn words_are_replaced_in_place() {
        let absolute = |before: &[u8], word: &[u8]| word.starts_with(b"/").then(|| [b".", word, before].concat());
        let replaced = replace_words(b"/* /c */ INPUT(/a, x \"/b c\") INCLUDE /d", absolute);
        assert_eq!(replaced.as_bstr(), "/* /c */ INPUT(./aINPUT, x \"./b cx\") INCLUDE ./dINCLUDE");
    }

    #[test]
    fn an_unclosed_list_is_an_error() {
        assert!(parse(b"GROUP ( a.o").unwrap_err().to_string().contains("not closed"));
    }
}
