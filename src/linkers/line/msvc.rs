//! The options of link.exe and lld-link, which objects can also carry in their `.drectve` section.
//!
//! An option is one argument: `/` or `-`, a name in any case, and perhaps `:` and a value.
//!
//! `LinkLine::new` calls `read` for each argument. The result is `Directive`s, which say what the argument asks for in
//! a form that is the same for every linker. fatlink needs them to predict which objects the linker loads.

use bstr::ByteSlice;

use super::{Directive, is_listed, path};
use crate::base::sys::files::os_string;

/// The options without a value that have no bearing on the inputs. They must be listed because on Unix they look like
/// absolute paths.
const FLAGS: &str = "
    allowbind allowisolation appcontainer brepro build-id cetcompat debug dynamicbase fixed force functionpadmin
    highentropyva incremental integritycheck largeaddressaware lldmap lldmingw ltcg manifest map noimplib nologo
    nxcompat profile release safeseh time tsaware verbose";

/// Whether the argument is an option that only a Windows linker has.
pub(super) fn is_distinctive_option(arg: &[u8]) -> bool {
    let starts = ["out:", "libpath:", "defaultlib:", "machine:", "subsystem:"];
    let [b'/' | b'-', body @ ..] = arg else { return false };
    starts.iter().any(|start| body.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start.as_bytes())))
}

/// Returns the directives that one argument of a command line gives.
pub(super) fn read(arg: &[u8]) -> Vec<Directive> {
    use Directive::*;
    let [sign @ (b'/' | b'-'), body @ ..] = arg else { return vec![File(path(arg))] };
    let (name, value) = body.split_once_str(":").map_or((body, None), |(name, value)| (name, Some(value)));
    let name = name.to_ascii_lowercase();
    vec![match (&name[..], value) {
        (b"out", Some(file)) => Output(path(file)),
        (b"libpath", Some(dir)) => SearchDir(path(dir)),
        (b"winsysroot", Some(dir)) => Sysroot(path(dir)),
        (b"lldignoreenv", None) => NoDefaultDirs,
        (b"defaultlib", Some(name)) => DefaultLibrary(os_string(name)),
        (b"nodefaultlib" | b"nod", name) => NoDefaultLibrary(name.map(os_string)),
        (b"wholearchive", Some(file)) => WholeFile(path(file)),
        (b"wholearchive", None) => AllLoad,
        (b"start-lib", None) => StartLib,
        (b"end-lib", None) => EndLib,
        (b"includeoptional", Some(symbol)) => Wanted(symbol.to_vec()),
        (b"include", Some(symbol)) => Undefined(symbol.to_vec()),
        (b"export", Some(export)) => return exported_symbol(export).map(Export).into_iter().collect(),
        (b"def", Some(file)) => ModuleDefinition(path(file)),
        (b"entry", Some(symbol)) => Entry(symbol.to_vec()),
        (b"noentry", None) => NoEntry,
        (b"wrap", Some(symbol)) => Wrap(symbol.to_vec()),
        (b"alternatename", Some(pair)) => match pair.split_once_str("=") {
            Some((name, fallback)) => Alternate(name.to_vec(), fallback.to_vec()),
            None => return Vec::new(),
        },
        (b"machine", Some(cpu)) => Emulation(super::text(cpu).to_ascii_lowercase()),
        (b"dll", None) => Shared,
        (b"wx", value) => FatalWarnings(!value.is_some_and(|value| value.eq_ignore_ascii_case(b"no"))),
        (b"?" | b"help" | b"-help" | b"-version" | b"lib", None) => PrintInfo,
        // Any other option gives no directive. What remains is an absolute Unix path.
        _ if *sign == b'-' || is_listed(FLAGS, &name) || (value.is_some() && !name.contains(&b'/')) => {
            return Vec::new();
        }
        _ => File(path(arg)),
    }]
}

/// Returns the symbol that the export `NAME[=SYMBOL][,@ORDINAL][,DATA]` needs. An export that forwards to another DLL
/// needs none.
fn exported_symbol(export: &[u8]) -> Option<Vec<u8>> {
    let names = export.split_str(",").next()?;
    match names.split_once_str("=") {
        Some((_, symbol)) => (!symbol.contains(&b'.')).then(|| symbol.to_vec()),
        None => Some(names.to_vec()),
    }
}

/// Returns a directive for each symbol that the `EXPORTS` of a module-definition (`.def`) file need.
pub(crate) fn exports(text: &[u8]) -> Vec<Directive> {
    const STATEMENTS: &str = "DESCRIPTION EXPORTS HEAPSIZE IMPORTS LIBRARY NAME SECTIONS STACKSIZE STUB VERSION";
    let mut exporting = false;
    let mut needed = Vec::new();
    for line in text.lines() {
        let line =
            line.split_str(";").next().unwrap_or_default().replace("\"", "").replace("==", " ,").replace("=", " = ");
        let mut fields: Vec<&[u8]> = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty()).collect();
        if fields.first().is_some_and(|first| is_listed(STATEMENTS, first)) {
            exporting = fields.remove(0) == b"EXPORTS";
        }
        let names = if fields.get(1).is_some_and(|field| *field == b"=") { fields.get(..3) } else { fields.get(..1) };
        if exporting {
            needed.extend(names.and_then(|names| exported_symbol(&names.concat())));
        }
    }
    needed.into_iter().map(Directive::Export).collect()
}
