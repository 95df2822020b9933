//! Tests that fatlink predicts which objects and archive members each real linker loads. Random inputs (a `World`) and
//! random command lines ("lines") go both to the linker and to `Inputs::select`, whose result is the *forecast* or
//! *selection*. Each forecast is then made wrong on purpose, and the linker's report, its `--trace` output, must
//! correct it.
//!
//! Each object holds its own label as data, so the linker's output shows what was loaded, and a symbol's address shows
//! whose definition won. The environment variable `SELECTION_LINES` sets the number of lines for each linker, and
//! `SELECTION_SEED` the first seed; with the latter, the files are kept.

mod lines;
mod mistakes;
mod world;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use bstr::ByteSlice;
use fastrand::Rng;
use object::{Object, ObjectSection, ObjectSymbol};

use self::world::World;
use super::HostSelection;
use crate::{
    base::{Arena, SymbolState, sys::process::CapturedStreams},
    format::host::read,
    linkers::{
        LinkerProgram,
        line::{self, Flavor, LinkLine},
        model::LinkerKind,
        report::TraceRequest,
    },
};

const LINES_PER_WORLD: usize = 10;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Returns the labels of the objects whose marks, such as `<<o07>>`, are in `bytes`.
fn marks(bytes: &[u8]) -> impl Iterator<Item = String> {
    bytes.find_iter("<<o").map(|at| bytes[at + 2..at + 5].to_str_lossy().into_owned())
}

/// Maps each symbol that has only weak definitions to the label of the first object in the selection that defines it.
fn weak_winners(selection: &HostSelection<'_>) -> BTreeMap<Vec<u8>, String> {
    let mut winners = BTreeMap::new();
    let mut strong = BTreeSet::new();
    for loaded in &selection.loaded {
        for symbol in read::symbols(loaded.bytes).unwrap().into_iter().filter(|symbol| symbol.is_defined()) {
            if symbol.weak && symbol.state == SymbolState::Defined {
                winners.entry(symbol.name.to_vec()).or_insert_with(|| marks(loaded.bytes).next().unwrap());
            } else {
                strong.insert(symbol.name.split_str("@").next().unwrap());
            }
        }
    }
    winners.retain(|name, _| !strong.contains(&name[..]));
    winners
}

/// Returns the label of the object whose definition of `name` is in the linker's output.
fn definer(output: &[u8], name: &[u8]) -> Option<String> {
    let file = object::File::parse(output).unwrap();
    let symbol = file.symbols().find(|symbol| symbol.name_bytes() == Ok(name))?;
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    marks(section.data_range(symbol.address(), 8).ok()??).next()
}

/// How a selection differs from what the linker has put in its output.
fn difference(selection: &HostSelection<'_>, output: &[u8], checks_order: bool) -> Option<String> {
    let ours: BTreeSet<String> = selection.loaded.iter().flat_map(|loaded| marks(loaded.bytes).next()).collect();
    let theirs: BTreeSet<String> = marks(output).collect();
    if ours != theirs {
        return Some(format!("only ours: {:?}, only theirs: {:?}", &ours - &theirs, &theirs - &ours));
    }
    if !checks_order {
        return None;
    }
    weak_winners(selection).into_iter().find_map(|(name, ours)| {
        let theirs = definer(output, &name).filter(|theirs| *theirs != ours)?;
        Some(format!("weak {} is from {theirs}, not {ours}", name.as_bstr()))
    })
}

/// Links one line with the real linker, and compares the output with the forecast.
///
/// Returns `None` if the linker refuses the command line, as it may for two definitions of one symbol. Returns
/// `Some(None)` if the two agree, and a description of the difference if they do not.
fn compare(linker: &Path, args: Vec<String>, output: &Path, rng: &mut Rng) -> Option<Option<String>> {
    let keeps_names = !args.iter().any(|arg| arg.contains("wrap") || arg.contains("defsym"));
    let args: Vec<OsString> = args.into_iter().map(Into::into).collect();
    let line = LinkLine::new(args.clone(), Flavor::guess(linker, &args));
    let program = LinkerProgram::new(linker, &line);
    let arena = Arena::default();
    let selection = super::open(&line, &program, &arena).and_then(|inputs| inputs.select());
    let traced_symbols = || selection.as_ref().map(HostSelection::traced_symbols).unwrap_or_default();
    let trace_request =
        TraceRequest::new(&program, &line).map(|trace_request| trace_request.with_traced_symbols(traced_symbols));

    let _ = fs::remove_file(output);
    let trace_args = trace_request.as_ref().map(TraceRequest::args).unwrap_or_default();
    let run = Command::new(linker).args(line::with_options_first(&args, &trace_args)).output();
    let run = run.unwrap_or_else(|cause| panic!("{}: {cause}", linker.display()));
    let output = fs::read(output).ok()?;
    let selection = selection.unwrap();

    let mut printed = CapturedStreams { output: run.stdout, errors: run.stderr };
    let report = trace_request.map(|trace_request| trace_request.read(&mut printed, Path::is_file));
    let reports_order = program.kind() != LinkerKind::Ld64Lld;
    let fault_in_correction = || {
        mistakes::uncorrected(&selection, &report?, rng, |corrected| {
            difference(corrected, &output, keeps_names && reports_order)
        })
    };
    Some(difference(&selection, &output, keeps_names).or_else(fault_in_correction))
}

/// Compares the forecasts with the program `linker` on random command lines, and panics if any differs.
fn agrees_with(kind: LinkerKind, linker: impl AsRef<Path>, is_mingw: bool) {
    let wanted = setting("SELECTION_LINES", 60);
    let mut compared = 0;
    let mut refused = 0;
    let mut differences = Vec::new();
    for seed in setting("SELECTION_SEED", 0).. {
        let mut rng = Rng::with_seed(seed);
        let mut folder = tempfile::tempdir().unwrap();
        folder.disable_cleanup(env::var_os("SELECTION_SEED").is_some());
        let world = World::new(&mut rng, kind, is_mingw, folder.path());
        for _ in 0..LINES_PER_WORLD {
            let args = lines::random(&mut rng, &world);
            let shown = args.join(" ").replace(folder.path().to_str().unwrap(), ".");
            match compare(linker.as_ref(), args, &folder.path().join("out.exe"), &mut rng.clone()) {
                None => refused += 1,
                Some(difference) => {
                    compared += 1;
                    let report = |what| {
                        format!(
                            "seed {seed} in {}: {what}\n{shown}\n{}",
                            folder.path().display(),
                            world.describe(&shown)
                        )
                    };
                    differences.extend(difference.map(report));
                }
            }
        }
        assert!(refused < 100 + 3 * compared, "the linker refuses too many lines");
        if compared >= wanted {
            break;
        }
    }
    println!(
        "{}: {compared} lines compared, {} differ, {refused} refused",
        linker.as_ref().display(),
        differences.len()
    );
    differences.sort_by_key(String::len);
    assert!(differences.is_empty(), "{}", differences[..differences.len().min(2)].join("\n"));
}

#[test]
fn gnu_ld() {
    agrees_with(LinkerKind::Bfd, "ld.bfd", false);
}

#[test]
fn gold() {
    agrees_with(LinkerKind::Gold, "ld.gold", false);
}

#[test]
fn lld() {
    agrees_with(LinkerKind::Lld, "ld.lld-22", false);
}

#[test]
fn mold() {
    agrees_with(LinkerKind::Mold(0, 0), "ld.mold", false);
}

#[test]
fn lld_link() {
    agrees_with(LinkerKind::LldLink, "lld-link-22", false);
}

#[test]
fn mingw_lld() {
    agrees_with(LinkerKind::LldLink, "ld.lld-22", true);
}

#[test]
fn mingw_gnu_ld() {
    agrees_with(LinkerKind::MinGwBfd, "x86_64-w64-mingw32-ld", true);
}

#[test]
fn ld64_lld() {
    agrees_with(LinkerKind::Ld64Lld, "ld64.lld-22", false);
}

#[test]
fn apple_ld64() {
    let home = || PathBuf::from(env::var_os("HOME").unwrap()).join(".cache/fatlink-deps");
    let deps = env::var_os("FATLINK_DEPS").map_or_else(home, PathBuf::from);
    agrees_with(LinkerKind::Ld64, deps.join("ld64/bin/x86_64-apple-darwin13.4.0-ld"), false);
}
