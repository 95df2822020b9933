//! The fuzz targets for binary formats.
//!
//! Each target gives arbitrary bytes to the readers and editors of one family of formats. An error is a fine result,
//! and a panic is a fault.
//!
//! `TARGETS` in `mod.rs` lists the targets. `attempt` formats an error and drops it, and `as_file` writes the input to
//! a temporary file. An *image* is GPU code for one target, except in `layers`, which is about Docker's images.
//! `inspect`, `verify` and `prune` are fatlink's commands that list, check and remove the images in a file.

use std::{hint::black_box, path::Path};

use bstr::ByteSlice;

use super::{as_file, attempt};
use crate::{
    base::{Arena, Origin, Target},
    format::{
        bitcode,
        compress::Codec,
        container::{self, bundle, offload_binary},
        host::{
            archive::Archive,
            edit::{self, EditSettings, SectionChange},
            nvcc, read,
            variable_record::VariableRecord,
        },
        package::{PackageKind, sha256, tarball},
        payload,
    },
    incremental,
    link::units::{self, unit::UnitSource},
    linkers::line::msvc,
    registration,
    tools::{
        inspect::{self, Checks, Kernels},
        package::{self, PruneOptions, Storage},
    },
};

/// Fuzzes offload binaries, bundles and fatbins.
pub(super) fn containers(input: &[u8]) {
    let arena = Arena::default();
    for image in attempt(container::parse(input, &arena)).into_iter().flatten() {
        attempt(image.read());
        attempt(container::ImageReader::default().check_hash(&image));
        black_box(image.target.to_string());
    }
    attempt(bundle::host_entry(input, &arena));
    attempt(bundle::unwrapped(input, &arena));
    attempt(bundle::text::read(input, "//"));
    attempt(offload_binary::padded_to(input, input.len() + 8));
    if container::recognise(input).is_some() {
        commands(input);
    }
}

/// Fuzzes the bitcode reader and the code that splits a program's bitcode for `--incremental`. Several modules may lie
/// end to end, and are then taken for the translation units of one program.
pub(super) fn bitcode(input: &[u8]) {
    if !bitcode::is_bitcode(input) {
        return;
    }
    let arena = Arena::default();
    host_file(input, &arena);
    payloads(input);
    if let Some(file) = attempt(bitcode::Bitcode::parse(input)) {
        attempt(file.without_source_folder(input));
        attempt(file.optimisation());
    }

    let origin = Origin::file("input");
    let files = attempt(bitcode::split(input)).into_iter().flatten();
    let inputs: Vec<_> = files.map(|(_, bytes)| (&origin, bytes)).collect();
    for arch in ["gfx942", "sm_80"] {
        incremental::cut_without_tools(&inputs, Target::from_arch(arch).expect("a known GPU"), &arena);
    }
}

/// Fuzzes the readers of single images, such as cubins, code objects and PTX.
pub(super) fn payloads(input: &[u8]) {
    attempt(payload::target(input));
    attempt(payload::described_kernels(input, true));
    attempt(payload::defined_names(input));
    attempt(payload::Interface::of(input));
    attempt(payload::check_loadable(input, &Target::new("", "")));
    black_box(payload::symbol_graph(input, &payload::ptx_symbols(input)));
    black_box(payload::virtual_sm_number(input));
    black_box(payload::address_flows(input, Some(input), &[]));
    black_box(payload::unreachable_functions(input));
    black_box(payload::LinkedImage::read(input).map(|image| image.reached_from(|node| node.is_kernel)));
    for symbol in attempt(payload::kernel_symbols(input)).into_iter().flatten() {
        black_box(payload::names::without_build_ids(&payload::names::readable(&symbol)));
    }
}

/// Fuzzes the readers and editors of objects, linked files, universal files and archives.
pub(super) fn objects(input: &[u8]) {
    if let Some(archive) = attempt(Archive::parse(input)) {
        attempt(archive.index());
        attempt(archive.members());
    }
    black_box(crate::format::host::nested::without_places(input));
    host_file(input, &Arena::default());
    black_box((VariableRecord::all_in(input), VariableRecord::in_notes(input), VariableRecord::parse(input)));
    attempt(read::slices(input));
    attempt(read::names(input));
    attempt(nvcc::device_part(input));
    attempt(edit::seal_relocatable(input));
    black_box(edit::macho::with_entries_in_data(input));
    black_box(msvc::exports(input));
    let settings = EditSettings { added: vec![(".added".into(), b"text")], store_zeros: true, llvm_major: None };
    attempt(edit::edit(input, &mut |_| Ok(SectionChange::Keep), &settings));
    commands(input);
}

/// Fuzzes the editor of linked ELF files, through `prune`.
pub(super) fn linked(input: &[u8]) {
    if input.starts_with(b"\x7fELF") {
        as_file(input, |path| {
            // The second run meets the layout that the first has made.
            if attempt(package::prune(path, path, &pruning())).is_some() {
                let storage = Some(Storage::Compressed { codec: Some(Codec::Zstd), level: Some(1) });
                attempt(package::prune(path, path, &PruneOptions { storage, drop_unlinked: true, ..pruning() }));
            }
        });
    }
}

/// Fuzzes the commands on Python wheels, which are ZIP files.
pub(super) fn wheels(input: &[u8]) {
    if input.starts_with(b"PK\x03\x04") {
        commands(input);
    }
}

/// Fuzzes the commands on container images. Few mutations of an image keep its digests true, so the input is also
/// wrapped as the one layer of a valid image.
pub(super) fn layers(input: &[u8]) {
    if PackageKind::of(Path::new("input"), input) != Some(PackageKind::Tar) {
        return;
    }
    commands(input);
    let configuration = format!(r#"{{"rootfs": {{"diff_ids": ["sha256:{}"]}}}}"#, sha256(input));
    let manifest = br#"[{"Config": "config.json", "Layers": ["layer.tar"]}]"#;
    let mut image = tar::Builder::new(Vec::new());
    for (name, bytes) in [("layer.tar", input), ("config.json", configuration.as_bytes()), ("manifest.json", manifest)]
    {
        let mut header = tarball::header(tar::EntryType::Regular, 0o644, bytes.len());
        image.append_data(&mut header, name, bytes).expect("cannot write to memory");
    }
    commands(image.get_ref());
}

/// The options for `prune`. They name families of GPUs, since `prune` fails if a single GPU that it is to keep is
/// absent.
fn pruning() -> PruneOptions {
    PruneOptions { keep: vec!["cdna2".into(), "ampere".into()], ..PruneOptions::default() }
}

/// Reads all that a link reads of each of its objects.
fn host_file<'a>(input: &'a [u8], arena: &'a Arena) {
    attempt(read::symbols(input));
    attempt(read::machine(input));
    attempt(read::all_entries(input, arena));
    attempt(registration::already_registered(input));
    black_box(read::producer(input));
    for unit in
        attempt(units::read::all(&[(Origin::file("input"), input)], UnitSource::Host, arena)).into_iter().flatten()
    {
        unit.code.iter().for_each(|code| drop(attempt(code.symbols())));
    }
}

/// Runs `inspect`, `verify` and `prune` on the input.
fn commands(input: &[u8]) {
    // A thin archive, at any depth, names other files, which the fuzzer must not touch.
    if input.contains_str("!<thin>") {
        return;
    }
    as_file(input, |path| {
        attempt(inspect::list(path, &inspect::Options::default().kernels(Kernels::Always).entries(true)));
        attempt(inspect::verify(path, &Checks::default().gpu("gfx90a").gpu("sm_80")));
        attempt(package::prune(path, path, &pruning()));
    });
}
