//! This file makes the device link of HIP's old driver, which is clang without `--offload-new-driver`. That driver
//! calls `lld` once for each GPU, and fatlink stands in for `lld`.
//!
//! Before the call, the driver has chosen the GPU and copied each object's device code to a temporary file. After the
//! call, it makes and registers the fat binary itself. fatlink therefore runs only the *device pipeline*, which
//! selects, links and checks device code, with the one command that it is given. A *unit* is the device code of one
//! object.
//!
//! The caller parses lld's arguments with [`LldInvocation::of`], and passes the result to [`link`], which writes the
//! AMD code object.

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
    backend::device_line::PLACEHOLDER,
    base::{
        Arena, Diagnostic, ImageFormat, Observer, OffloadKind, Origin, Result, Target, sys::files, target::AMD_TRIPLE,
    },
    format::host::{
        edit,
        read::{FileKind, identify, source_name},
    },
    linkers::line::{
        Flavor, LinkLine,
        options::{self, Dialect},
    },
};

/// The driver's call of lld for one GPU.
pub(crate) struct LldInvocation {
    target: Target,
    /// The files with device code.
    inputs: Vec<PathBuf>,
    /// lld's arguments, with one placeholder in the place of all the inputs.
    args: Vec<OsString>,
}

impl LldInvocation {
    /// Parses lld's arguments if they ask for a link of relocatable HIP code, and returns `None` for any other use of
    /// lld.
    pub(crate) fn of(args: &[OsString], arena: &Arena) -> Option<Self> {
        let args = args.strip_prefix(&["-flavor", "gnu", "-m", "elf64_amdgpu"].map(OsString::from))?;
        let mut inputs = Vec::<PathBuf>::new();
        let mut lld_args = ["-m", "elf64_amdgpu"].map(OsString::from).to_vec();
        let mut processor = None;
        let mut features = String::new();
        let mut is_past_output = false;
        for option in options::split(args, Dialect::Device) {
            let lto_option =
                option.value_if("plugin-opt").and_then(|value| value.into_string().ok()).unwrap_or_default();
            if let Some(name) = lto_option.strip_prefix("mcpu=") {
                processor = Some(name.to_owned());
            }
            if let Some(attributes) = lto_option.strip_prefix("-mattr=") {
                features += &target_id_features(attributes);
            }
            // The driver puts its inputs after `-o`. A file before `-o` is the user's, from `-Xoffload-linker`.
            is_past_output |= option.name == Some("output");
            if option.name.is_some() || !is_past_output {
                lld_args.extend_from_slice(option.args);
            } else {
                if inputs.is_empty() {
                    lld_args.push(PLACEHOLDER.into());
                }
                inputs.push(option.args[0].clone().into());
            }
        }
        let kinds: Vec<FileKind> =
            inputs.iter().map(|path| arena.map(path).ok().map(identify)).collect::<Option<_>>()?;
        // The driver also calls lld while it compiles code that is not relocatable. That call has one input, which is
        // machine code or is named `*.bc`.
        let is_link = match kinds[..] {
            [FileKind::Bitcode] => inputs[0].extension().is_some_and(|extension| extension != "bc"),
            _ => kinds.iter().any(|kind| matches!(kind, FileKind::Bitcode | FileKind::Archive)),
        };
        let target = Target::new(AMD_TRIPLE, &(processor? + &features));
        (is_link && target.amd().is_some()).then_some(Self { target, inputs, args: lld_args })
    }
}

/// Spells the features of a `-mattr=` list as in an AMD target ID, so that `+xnack` becomes `:xnack+`. Features that
/// are no part of a target ID are left out.
fn target_id_features(attributes: &str) -> String {
    let mut features = String::new();
    for attribute in attributes.split(',') {
        if let Some((sign, name @ ("sramecc" | "xnack"))) = attribute.split_at_checked(1) {
            features += &format!(":{name}{sign}");
        }
    }
    features
}

/// Makes the device link and writes the code object. It returns `false`, and writes no output, if no input has code for
/// the GPU.
pub(crate) fn link(options: &Options, call: LldInvocation, arena: &Arena, observer: Observer<'_>) -> Result<bool> {
    super::in_session(options, observer, |options, observer| link_in_session(options, call, arena, observer))
}

/// The body of [`link`], which runs once the trace and the remote cache are set up.
fn link_in_session(options: &Options, call: LldInvocation, arena: &Arena, observer: Observer<'_>) -> Result<bool> {
    let line = &LinkLine::new(call.args, Flavor::Gnu);
    let log = Log::new(options, line, observer);
    log.stage("scan");
    if !options.choice.rules.is_empty() {
        let note = format!("HIP's old driver links for {} whatever --offload and --no-offload say", call.target);
        log.note(&Diagnostic::new(note).help("choose the GPUs with the link's --offload-arch options"));
    }
    reproduce::write_if_asked(options, line, || call.inputs.clone())?;
    let output = options.clang.as_ref().map_or_else(|| line.output(), |clang| clang.as_link_line().output());

    let mut units = Vec::new();
    for path in &call.inputs {
        units.extend(read::file(path, UnitSource::Host, arena)?);
    }
    if !units.iter().any(|unit| unit.serves(&call.target)) {
        return Ok(false);
    }
    // The checks and their messages need the user's own objects, of which the driver's temporary files show nothing.
    let users_files = options.clang.as_ref().map(|clang| clang.input_files(arena)).unwrap_or_default();
    let originals = users_files.iter().flat_map(|path| read::file(path, UnitSource::Host, arena).unwrap_or_default());
    let originals: Vec<Unit<'_>> = originals.collect();
    restore_host_sides(&mut units, &originals);
    units.extend(originals.into_iter().filter_map(|unit| omitted_by_driver(unit, &call.target)));
    for (index, unit) in units.iter_mut().enumerate() {
        unit.id = UnitId { source: UnitSource::Host, index };
    }

    // Shared libraries and the outputs of fatlink's `-r` links may have had device links of their own.
    let mapped = users_files.iter().filter_map(|path| Some((Origin::file(path), arena.map(path).ok()?)));
    let is_separately_linked = |bytes| identify(bytes) == FileKind::SharedLibrary || edit::is_sealed(bytes);
    let separately_linked: Vec<_> = mapped.filter(|(_, bytes)| is_separately_linked(bytes)).collect();

    let scratch = &options.scratch(&output)?;
    let pipeline = DevicePipeline {
        options,
        line,
        hints: &options.hints(line),
        units: &units,
        host: None,
        runtimes: &[],
        separately_linked: &separately_linked,
        commands: CommandSource::Given(&call.target, line.args()),
        // The driver links one GPU after another into one output.
        record_name: output.with_added_extension(call.target.to_string()),
        runner: &options.runner(scratch, observer)?,
        arena,
        log,
    };
    let linked = pipeline.run()?;
    log.report(check::variables::in_any_library(&linked.second_copies))?;
    let (_, code_object) = linked.images[0];
    files::write_atomically(&line.output(), |out| out.write_all(code_object))?;
    Ok(true)
}

/// Gives each unit from a temporary file the name, host symbols and constructor (the host code that registers its
/// kernels) of the user's object that holds the same code. A unit with no such object among `originals` is named after
/// its source file.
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

/// Returns the user's object if it has HIP code, but none for `target`. The driver leaves such an object out of the
/// device link without a word, so the checks must be told of it.
fn omitted_by_driver<'a>(mut original: Unit<'a>, target: &Target) -> Option<Unit<'a>> {
    // The host linker may not load an archive member, so its kernels must not count as registered.
    if original.origin.member().is_some() {
        original.constructor = None;
        original.host_symbols.clear();
    }
    (original.is_bundled && !original.serves(target)).then_some(original)
}
