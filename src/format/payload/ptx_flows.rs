//! Finds where the addresses of variables go in PTX. [`crate::format::address_flows`] explains the result.
//!
//! An instruction is an opcode and its operands, as in `add.s64 %rd3, %rd1, 4;`, and the first operand takes the
//! result. Arguments and results of calls pass through `.param` variables: `st.param` fills one, `call` names it, and
//! `ld.param` reads it. Each call declares these variables anew, inside braces of its own.

use foldhash::HashMap;

use super::{ptx, references::is_nvidia_literal};
use crate::format::address_flows::{AddressFlows, BodyFlows, BodyPlace, Place};

/// The instructions whose only effect is a result that is computed from their other operands.
const COMPUTING_OPCODES: [&[u8]; 9] = [b"mov", b"cvta", b"cvt", b"add", b"sub", b"mad", b"selp", b"and", b"or"];
/// The instructions that only read through an address, or only test it.
const READING_OPCODES: [&[u8]; 5] = [b"ld", b"ldu", b"prefetch", b"setp", b"isspacep"];
/// The directives in a body that declare a new name, and use none.
const DECLARATIONS: [&[u8]; 4] = [b".reg", b".local", b".shared", b".callprototype"];

type Token<'a> = &'a [u8];

/// A value in a function's body.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Value<'a> {
    Register(&'a [u8]),
    /// A `.param` variable, by the number of those that the function has declared before it.
    Param(usize),
}

/// The place to which an address flows if code writes through it, or uses it in a way that is not followed.
const WRITTEN: BodyPlace<'static, Value<'static>> = BodyPlace::Outer(Place::Written);

/// Reads the flows in a PTX file. Returns `None` if the structure of the text is not understood.
pub(super) fn address_flows(text: &[u8]) -> Option<AddressFlows<'_>> {
    let mut reader = FileReader { tokens: tokens(text), symbols: HashMap::default(), file: AddressFlows::default() };
    let mut is_extern = false;
    while let Some(token) = reader.tokens.next() {
        match token {
            b".entry" | b".func" => reader.function()?,
            b".global" | b".const" | b".shared" => reader.variable(is_extern)?,
            b".alias" => names(&reader.up_to(b";")?).for_each(|name| reader.file.may_write(name)),
            // A section holds only debug data.
            b".section" => _ = reader.tokens.find(|token| *token == b"}")?,
            b"{" | b"}" => return None,
            _ => {}
        }
        is_extern = token == b".extern";
    }
    Some(reader.file)
}

/// Returns the tokens without spaces, comments, strings, and the debug directives that end with their line.
fn tokens(text: &[u8]) -> impl Iterator<Item = Token<'_>> {
    let mut is_in_debug_line = false;
    ptx::all_tokens(text).filter(move |&token| {
        is_in_debug_line = (is_in_debug_line || token == b".loc" || token == b".file") && !token.ends_with(b"\n");
        !is_in_debug_line && !token[0].is_ascii_whitespace() && !matches!(token, [b'/', b'/' | b'*', ..] | [b'"', ..])
    })
}

fn is_name(token: Token<'_>) -> bool {
    token[0].is_ascii_alphabetic() || b"_$%".contains(&token[0])
}

/// Returns a word without its modifiers, such as `ld` for `ld.global.u32` and `%v` for `%v.x`.
fn stem(word: Token<'_>) -> Token<'_> {
    word.split(|&byte| byte == b'.').next().unwrap_or(word)
}

fn names<'a>(tokens: &[Token<'a>]) -> impl Iterator<Item = Token<'a>> {
    tokens.iter().copied().filter(|token| is_name(token)).map(stem)
}

/// Splits the tokens at each comma that is outside all brackets.
fn operands<'t, 'a>(tokens: &'t [Token<'a>]) -> Vec<&'t [Token<'a>]> {
    let mut depth = 0;
    let is_separator = |token: &Token<'a>| {
        depth = ptx::depth_after(depth, token);
        depth == 0 && *token == b","
    };
    tokens.split(is_separator).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SymbolKind {
    Function,
    Variable,
}

struct FileReader<'a, T> {
    tokens: T,
    /// The functions and variables that have been declared so far.
    symbols: HashMap<&'a [u8], SymbolKind>,
    file: AddressFlows<'a>,
}

impl<'a, T: Iterator<Item = Token<'a>>> FileReader<'a, T> {
    /// Returns the tokens before the next `end`, and drops that one.
    fn up_to(&mut self, end: &[u8]) -> Option<Vec<Token<'a>>> {
        let mut tokens = Vec::new();
        loop {
            match self.tokens.next()? {
                token if token == end => return Some(tokens),
                // The numbers of a large table are not worth keeping.
                token if token[0].is_ascii_digit() && tokens.last() == Some(&&b","[..]) => _ = tokens.pop(),
                token => tokens.push(token),
            }
        }
    }

    /// Reads the rest of a variable's declaration, with its initial value.
    fn variable(&mut self, is_extern: bool) -> Option<()> {
        let tokens = self.up_to(b";")?;
        let mut names = names(&tokens);
        let name = names.next()?;
        self.symbols.insert(name, SymbolKind::Variable);
        if !is_extern {
            self.file.define(name, 0);
        }
        // `generic(x)` is the address of `x`.
        for target in names.filter(|name| *name != b"generic") {
            let is_function = self.symbols.get(target) == Some(&SymbolKind::Function);
            self.file.hold_address(name, target, !is_function && !is_nvidia_literal(target));
        }
        Some(())
    }

    /// Reads the rest of a function: `(RESULTS) NAME (PARAMETERS)`, and then a body or a semicolon.
    fn function(&mut self) -> Option<()> {
        let mut results = Vec::new();
        let mut name = None;
        let mut parameters = Vec::new();
        let mut depth = 0;
        let has_body = loop {
            let token = self.tokens.next()?;
            if token == b"{" || token == b";" {
                break token == b"{";
            }
            depth = ptx::depth_after(depth, token);
            match name {
                _ if !is_name(token) => {}
                None if depth == 0 => name = Some(token),
                None => results.push(token),
                Some(_) => parameters.push(token),
            }
        };
        let name = name?;
        self.symbols.insert(name, SymbolKind::Function);
        if has_body {
            self.file.define(name, parameters.len());
            let mut body = BodyReader { symbols: &self.symbols, flows: BodyFlows::new(), params: Params::default() };
            body.add_signature(name, &results, &parameters);
            body.read(&mut self.tokens)?;
            body.flows.finish(&mut self.file);
        }
        Some(())
    }
}

/// The `.param` variables of one function.
#[derive(Default)]
struct Params<'a> {
    /// The name and the number of each variable that is in scope, with the innermost last.
    in_scope: Vec<(&'a [u8], usize)>,
    count: usize,
}

impl<'a> Params<'a> {
    fn declare(&mut self, name: &'a [u8]) -> BodyPlace<'a, Value<'a>> {
        let number = self.count;
        self.count += 1;
        self.in_scope.push((name, number));
        BodyPlace::Value(Value::Param(number))
    }

    fn find(&self, name: &[u8]) -> Option<BodyPlace<'a, Value<'a>>> {
        let (_, number) = self.in_scope.iter().rfind(|(declared, _)| *declared == name)?;
        Some(BodyPlace::Value(Value::Param(*number)))
    }
}

struct BodyReader<'f, 'a> {
    symbols: &'f HashMap<&'a [u8], SymbolKind>,
    flows: BodyFlows<'a, Value<'a>>,
    params: Params<'a>,
}

impl<'a> BodyReader<'_, 'a> {
    fn add_signature(&mut self, function: &'a [u8], results: &[Token<'a>], parameters: &[Token<'a>]) {
        for result in results {
            self.flows.add(self.params.declare(result), BodyPlace::Outer(Place::Symbol(function)));
        }
        for (position, parameter) in parameters.iter().enumerate() {
            self.flows.add(BodyPlace::Outer(Place::Parameter(function, position)), self.params.declare(parameter));
        }
    }

    /// Reads the statements up to the brace that closes the body.
    fn read(&mut self, tokens: &mut impl Iterator<Item = Token<'a>>) -> Option<()> {
        // For each inner scope that is open, the number of `.param` variables that were in scope before it.
        let mut scopes = Vec::new();
        let mut statement = Vec::new();
        loop {
            match (tokens.next()?, &statement[..]) {
                (b"{", []) => scopes.push(self.params.in_scope.len()),
                (b"}", []) => match scopes.pop() {
                    Some(outer_count) => self.params.in_scope.truncate(outer_count),
                    None => return Some(()),
                },
                // The one token before a colon is a label.
                (b":", [_]) => statement.clear(),
                (b";", _) => {
                    self.follow(&statement);
                    statement.clear();
                }
                (token, _) => statement.push(token),
            }
        }
    }

    /// Notes the flows of one statement.
    fn follow(&mut self, statement: &[Token<'a>]) {
        // An instruction may start with a predicate.
        let ([b"@", b"!", _, opcode, rest @ ..] | [b"@", _, opcode, rest @ ..] | [opcode, rest @ ..]) = statement
        else {
            return;
        };
        let is_on_param = || opcode.split(|byte| b".:".contains(byte)).any(|modifier| modifier == b"param");
        match (stem(opcode), &operands(rest)[..]) {
            _ if *opcode == b".param" => names(rest).for_each(|name| _ = self.params.declare(name)),
            _ if DECLARATIONS.contains(opcode) => {}
            (b"call", operands) => self.follow_call(operands),
            (b"ld", [result, param]) if is_on_param() => {
                for (source, register) in names(param).flat_map(|name| names(result).map(move |to| (name, to))) {
                    self.flows.add(self.place_of(source), self.place_of(register));
                }
            }
            (b"st", [param, value]) if is_on_param() => {
                let target = names(param).next().and_then(|name| self.params.find(name));
                self.flow(value, target.unwrap_or(WRITTEN));
            }
            (opcode, _) if READING_OPCODES.contains(&opcode) => self.expose_params(rest),
            (opcode, [result, ..]) if COMPUTING_OPCODES.contains(&opcode) => {
                names(result).for_each(|register| self.flow(&rest[result.len()..], self.place_of(register)));
            }
            _ => self.flow(statement, WRITTEN),
        }
    }

    /// Notes the flows of `call (RESULTS), CALLEE, (ARGUMENTS)`, in which both lists are optional.
    fn follow_call(&mut self, operands: &[&[Token<'a>]]) {
        let (results, rest): (&[Token<'a>], _) = match operands {
            [results @ [b"(", ..], rest @ ..] => (results, rest),
            _ => (&[], operands),
        };
        match rest {
            [[callee], arguments @ ..] if self.symbols.get(callee) == Some(&SymbolKind::Function) => {
                // An argument may be a number, so the position of each name is found by its commas.
                let arguments = arguments.iter().flat_map(|list| list.split(|token| *token == b","));
                for (position, argument) in arguments.enumerate() {
                    let parameter = BodyPlace::Outer(Place::Parameter(callee, position));
                    names(argument).for_each(|name| self.flows.add(self.place_of(name), parameter));
                }
                for result in names(results) {
                    self.flows.add(BodyPlace::Outer(Place::Symbol(callee)), self.place_of(result));
                }
            }
            _ => rest.iter().for_each(|operand| self.flow(operand, WRITTEN)),
        }
    }

    /// Notes that an address in any of the names among `tokens` may get to `target`.
    fn flow(&mut self, tokens: &[Token<'a>], target: BodyPlace<'a, Value<'a>>) {
        self.expose_params(tokens);
        names(tokens).for_each(|name| self.flows.add(self.place_of(name), target));
    }

    /// Notes that each `.param` variable among `tokens` has its own address taken, so that any load may give its
    /// content.
    fn expose_params(&mut self, tokens: &[Token<'a>]) {
        for param in names(tokens).filter_map(|name| self.params.find(name)) {
            self.flows.add(param, WRITTEN);
        }
    }

    fn place_of(&self, name: &'a [u8]) -> BodyPlace<'a, Value<'a>> {
        match self.params.find(name) {
            Some(param) => param,
            None if self.symbols.contains_key(name) => BodyPlace::Outer(Place::Symbol(name)),
            None => BodyPlace::Value(Value::Register(name)),
        }
    }
}
