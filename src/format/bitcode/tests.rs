//! Tests of the bitcode reader on files that clang and `llvm-as` write.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use super::*;
use crate::base::{Symbol, SymbolState};

const SOURCE: &str = r#"
int data = 1, tentative;
static int private_data;
extern int missing, optional __attribute__((weak));
__attribute__((weak)) int replaceable(void) { return private_data++; }
__attribute__((visibility("hidden"))) int inner(void) { return missing + optional; }
"#;

/// Runs a command line with `input` on its standard input, checks that it succeeds, and returns its standard output.
pub(crate) fn run(line: &str, input: &[u8]) -> Vec<u8> {
    let mut args = line.split_whitespace();
    let mut command = Command::new(args.next().unwrap());
    let mut child = command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{line}");
    output.stdout
}

/// Compiles [`SOURCE`] to bitcode. `clang` is the compiler's name, and any options.
fn compile(clang: &str) -> Vec<u8> {
    run(&format!("{clang} -fcommon -x c -c -emit-llvm - -o -"), SOURCE.as_bytes())
}

/// One line of text for each symbol, sorted.
fn described(symbols: Vec<Symbol<'_>>) -> Vec<String> {
    let describe = |symbol: Symbol<'_>| {
        let marks = [(symbol.weak, " weak"), (symbol.function, " function"), (symbol.hidden, " hidden")];
        let marks: String = marks.into_iter().filter(|mark| mark.0).map(|mark| mark.1).collect();
        format!("{} {:?}{marks}", symbol.name.escape_ascii(), symbol.state)
    };
    let mut lines: Vec<_> = symbols.into_iter().map(describe).collect();
    lines.sort();
    lines
}

#[test]
fn the_symbols_are_the_same_with_and_without_a_table() {
    let expected = [
        "data Defined",
        "inner Defined function hidden",
        "missing Undefined",
        "optional Undefined weak",
        "replaceable Defined weak function",
        "tentative Common",
    ];
    for clang in ["clang-19", "clang-22 -g", "clang-22 -flto=thin"] {
        let bytes = compile(clang);
        let file = Bitcode::parse(&bytes).unwrap();
        assert!(file.symbol_table.is_some());
        assert_eq!(described(file.symbols().unwrap()), expected, "{clang}");
        assert_eq!(described(Bitcode { symbol_table: None, ..file }.symbols().unwrap()), expected, "{clang}");
    }
}

#[test]
fn a_module_with_no_target_has_symbols_too() {
    let bytes = run("llvm-as-22", b"declare void @f()");
    let file = Bitcode::parse(&bytes).unwrap();
    assert!(file.symbol_table.is_none() && file.triple().unwrap().is_empty());
    assert_eq!(file.symbols().unwrap()[0].state, SymbolState::Undefined);
}

#[test]
fn an_ifunc_takes_a_value_number_before_the_constants() {
    let text = br#"@s = constant [2 x i8] c"hi" @f = ifunc void (), ptr @r define ptr @r() { ret ptr null }"#;
    let bytes = run("llvm-as-22", text);
    let module = Bitcode::parse(&bytes).unwrap().modules().next().unwrap().unwrap();
    assert_eq!(module.globals[2].kind, Kind::IFunc);
    assert_eq!(module.constants().unwrap().bytes(module.globals[0].initializer.unwrap()).unwrap().1, b"hi");
}

#[test]
fn darwins_wrapper_is_looked_through() {
    let bytes = compile("clang-19 --target=arm64-apple-macos13");
    assert!(bytes.starts_with(WRAPPER_MAGIC));
    let file = Bitcode::parse(&bytes).unwrap();
    assert_eq!(file.triple().unwrap(), "arm64-apple-macosx13.0.0");
    assert!(file.producer().unwrap().starts_with("LLVM19."));
    assert_eq!(described(file.symbols().unwrap())[0], "_data Defined");
}

#[test]
fn a_file_that_is_cut_short_is_an_error_or_whole() {
    let bytes = compile("clang-22");
    let whole = Bitcode::parse(&bytes).unwrap().symbols().unwrap();
    for length in 0..bytes.len() {
        if let Ok(symbols) = Bitcode::parse(&bytes[..length]).and_then(|file| file.symbols()) {
            assert_eq!(symbols, whole, "{length}");
        }
    }
}
