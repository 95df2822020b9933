//! The device link of HIP's old driver, which calls `lld` once for each GPU.
//!
//! By then the driver has chosen the GPU and copied each object's device code to a temporary file, and afterwards it
//! makes and registers the fat binary itself. So this is the device pipeline alone, for one given command.

use std::{ffi::OsString, path::PathBuf};

use foldhash::HashMap;

use super::{
    Log, Options, check,
    device_pipeline::{CommandSource, DevicePipeline},
    reproduce,
    units::{
        read,
        unit::{Unit, UnitId, UnitSource},
    },
};
use crate::{
    backend::driver::PLACEHOLDER,
    base::{Arena, ImageFormat, Observer, OffloadKind, Origin, Result, Target, sys::files, target::AMD_TRIPLE},
    format::host::{
        edit,
        read::{FileKind, identify, source_name},
    },
    linkers::line::{
        Flavor, LinkLine,
        options::{self, Dialect},
    },
};

/// lld's line for one GPU.
pub(crate) struct LldInvocation {
    target: Target,
    inputs: Vec<PathBuf>,
    /// With a placeholder for the inputs.
    words: Vec<OsString>,
}

impl LldInvocation {
    /// `None` for any other use of lld, such as compiling code that is not relocatable. That gives it one file, which
    /// is machine code or is called `.bc`.
    pub(crate) fn of(args: &[OsString], arena: &Arena) -> Option<Self> {
        let args = args.strip_prefix(&["-flavor", "gnu", "-m", "elf64_amdgpu"].map(OsString::from))?;
        let (mut inputs, mut words) = (Vec::<PathBuf>::new(), ["-m", "elf64_amdgpu"].map(OsString::from).to_vec());
        let (mut processor, mut features, mut past_output) = (None, String::new(), false);
        for option in options::split(args, Dialect::Device) {
            let value = option.value_if("plugin-opt").and_then(|value| value.into_string().ok()).unwrap_or_default();
            processor = value.strip_prefix("mcpu=").map(str::to_owned).or(processor);
            for feature in value.strip_prefix("-mattr=").into_iter().flat_map(|list| list.split(',')) {
                if let Some((sign, name @ ("sramecc" | "xnack"))) = feature.split_at_checked(1) {
                    features += &format!(":{name}{sign}");
                }
            }
            // What stands before the output is the user's, from -Xoffload-linker.
            past_output |= option.name == Some("output");
            if option.name.is_some() || !past_output {
                words.extend_from_slice(option.words);
            } else {
                words.extend(inputs.is_empty().then(|| PLACEHOLDER.into()));
                inputs.push(option.words[0].clone().into());
            }
        }
        let kinds: Vec<FileKind> =
            inputs.iter().map(|path| arena.map(path).ok().map(identify)).collect::<Option<_>>()?;
        let is_link = match kinds[..] {
            [FileKind::Bitcode] => inputs[0].extension().is_some_and(|extension| extension != "bc"),
            _ => kinds.iter().any(|kind| matches!(kind, FileKind::Bitcode | FileKind::Archive)),
        };
        let target = Target::new(AMD_TRIPLE, &(processor? + &features));
        (is_link && target.amd().is_some()).then_some(Self { target, inputs, words })
    }
}

/// Whether there was device code, and the output is written.
pub(crate) fn link(options: &Options, call: LldInvocation, arena: &Arena, observer: Observer<'_>) -> Result<bool> {
    super::in_session(options, observer, |options, observer| link_traced(options, call, arena, observer))
}

fn link_traced(options: &Options, call: LldInvocation, arena: &Arena, observer: Observer<'_>) -> Result<bool> {
    let line = &LinkLine::new(call.words, Flavor::Gnu);
    let log = Log::new(options, line, observer);
    log.stage("scan");
    reproduce::write_if_asked(options, line, || call.inputs.clone())?;
    let output = options.clang.as_ref().map_or_else(|| line.output(), |clang| clang.as_link_line().output());

    let mut units = Vec::new();
    for path in &call.inputs {
        units.extend(read::file(path, UnitSource::Host, arena)?);
    }
    if !units.iter().any(|unit| unit.serves(&call.target)) {
        return Ok(false);
    }
    let users_files = options.clang.as_ref().map(|clang| clang.input_files(arena)).unwrap_or_default();
    let originals = users_files.iter().flat_map(|path| read::file(path, UnitSource::Host, arena).unwrap_or_default());
    let originals: Vec<Unit<'_>> = originals.collect();
    restore_host_sides(&mut units, &originals);
    units.extend(originals.into_iter().filter_map(|unit| passed_over(unit, &call.target)));
    for (index, unit) in units.iter_mut().enumerate() {
        unit.id = UnitId { source: UnitSource::Host, index };
    }

    let mapped = users_files.iter().filter_map(|path| Some((Origin::file(path), arena.map(path).ok()?)));
    let is_linked_apart = |bytes| identify(bytes) == FileKind::SharedLibrary || edit::is_sealed(bytes);
    let linked_apart: Vec<_> = mapped.filter(|(_, bytes)| is_linked_apart(bytes)).collect();

    let scratch = &options.scratch(&output)?;
    let pipeline = DevicePipeline {
        options,
        line,
        hints: &options.hints(line),
        units: &units,
        host: None,
        runtimes: &[],
        linked_apart: &linked_apart,
        commands: CommandSource::Given(&call.target, line.words()),
        // The driver links one GPU after another into one output.
        record_name: output.with_added_extension(call.target.to_string()),
        runner: &options.runner(scratch, observer)?,
        arena,
        log,
    };
    let linked = pipeline.run()?;
    log.report(check::variables::in_any_library(&linked.second_copies))?;
    files::write_atomically(&line.output(), |out| out.write_all(linked.images[0].1)).map(|()| true)
}

/// Gives each unit the name and the host side of the user's object that holds the same code. Without one, it is called
/// after its source.
fn restore_host_sides<'a>(units: &mut [Unit<'a>], originals: &[Unit<'a>]) {
    let mut by_size: HashMap<usize, Vec<(&[u8], &Unit<'a>)>> = HashMap::default();
    for original in originals {
        for code in &original.code {
            by_size.entry(code.image.bytes.len()).or_default().push((code.image.bytes, original));
        }
    }
    for unit in units.iter_mut().filter(|unit| ImageFormat::of(unit.bytes) == ImageFormat::Bitcode) {
        unit.code.iter_mut().for_each(|code| code.kind = Some(OffloadKind::Hip));
        let mut same_size = by_size.get(&unit.bytes.len()).into_iter().flatten();
        if let Some((_, original)) = same_size.find(|(bytes, _)| *bytes == unit.bytes) {
            unit.origin = original.origin.clone();
            unit.host_symbols = original.host_symbols.clone();
            unit.constructor = original.constructor.clone();
        } else if let Some(source) = source_name(unit.bytes) {
            unit.origin = Origin::file(files::os_string(&source));
        }
    }
}

/// The user's object as the checks need it, if it lacks the GPU. The driver leaves such an object out, and says nothing.
fn passed_over<'a>(mut original: Unit<'a>, target: &Target) -> Option<Unit<'a>> {
    // It is not known whether the host loads a member, and so whether anything registers its kernels.
    if original.origin.member().is_some() {
        original.constructor = None;
        original.host_symbols.clear();
    }
    (original.is_bundled && !original.serves(target)).then_some(original)
}
