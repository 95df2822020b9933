//! Wraps finished device images in a host object that registers them, and that any linker can use.
//!
//! To register an image is to tell its runtime about it when the program starts. The runtime is also given the entries,
//! which are the records that the compiler leaves in host objects for each kernel and device variable.
//!
//! fatlink stores that constructor's code, already compiled, for the common host CPUs. For any other CPU it runs a C
//! compiler. A `Machine` describes the host, and an `ObjectPlan` describes the object's content in no particular
//! format.
//!
//! ```no_run
//! use fatlink::{OffloadKind, wrap};
//!
//! let mut options = wrap::Options::new(OffloadKind::Cuda, "x86_64-unknown-linux-gnu");
//! options.images = vec!["kernels.sm_80.cubin".into(), "kernels.ptx".into()];
//! wrap::write(&options, "kernels.o".as_ref())?;
//! # Ok::<(), fatlink::Error>(())
//! ```

mod images;

use std::{
    env::consts,
    path::{Path, PathBuf},
};

use self::images::WrappedImages;
use crate::{
    backend::toolchain::{Hints, Llvm},
    base::{
        Arena, Diagnostic, Error, ErrorKind, OffloadKind, Origin, Pieces, Result,
        llvm::Release,
        machine::Machine,
        sys::{files, process::Scratch},
    },
    format::host::{
        self,
        read::OffloadEntry,
        write::{ObjectPlan, c_name},
    },
    jobs::exec::{self, Runner},
    registration::{self, Registration, RegistrationPurpose, RegistrationRequest},
};

/// The images to wrap, and the host that the object is for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The runtime to register with.
    pub kind: OffloadKind,
    /// The triple of the program that the object is for.
    pub host: String,
    /// The files to wrap. Each is a device image, or a container of images.
    pub images: Vec<PathBuf>,
    /// The GPU of the images that do not name their own.
    pub arch: Option<String>,
    /// The host objects whose kernels and variables the images hold. Without them, the images' symbols tell which
    /// entries to protect from the linker's garbage collection, and opaque images protect none.
    pub entries_from: Vec<PathBuf>,
    /// Whether the fatbin or bundle is compressed.
    pub compress: bool,
    /// The C compiler for a host CPU that fatlink has no stored code for. The default is clang.
    pub compiler: Option<PathBuf>,
}

impl Options {
    /// Creates options that name no image yet.
    pub fn new(kind: OffloadKind, host: impl Into<String>) -> Self {
        Self {
            kind,
            host: host.into(),
            images: Vec::new(),
            arch: None,
            entries_from: Vec::new(),
            compress: false,
            compiler: None,
        }
    }
}

/// The remarks of [`write()`] on the object that it wrote.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// A warning for each image that its runtime is unlikely to load.
    pub warnings: Vec<Diagnostic>,
}

/// Writes an object whose constructor registers the images, and with them all the program's entries of their kind.
pub fn write(options: &Options, output: &Path) -> Result<Report> {
    let machine = Machine::from_triple(&options.host)?;
    let arena = Arena::default();
    let images = WrappedImages::read(options, &arena)?;
    let entries = if options.entries_from.is_empty() {
        entries_from_symbols(&images, options.kind, &machine, &arena)?
    } else {
        entries_from_objects(options, &arena)?
    };
    let registration = Registration {
        kind: options.kind,
        binaries: images.for_runtime(options)?,
        entries,
        old_driver_symbols: Vec::new(),
        nvcc_modules: Vec::new(),
    };
    let request = RegistrationRequest {
        machine,
        purpose: RegistrationPurpose::Wrap,
        registrations: vec![registration],
        variable_records: Vec::new(),
    };
    let plan = registration::plan(&request)?;
    let object = match plan.code {
        Some(_) => host::write::object(&plan, &request.machine)?,
        None => compile(&plan, &request.machine, options, &arena)?,
    };
    files::write_atomically(output, |out| object.write_to(out))?;
    Ok(Report { warnings: images.warnings() })
}

/// Reads the entries of the runtime's kind from the host objects that the user has named.
fn entries_from_objects<'a>(options: &Options, arena: &'a Arena) -> Result<Vec<OffloadEntry<'a>>> {
    let mut entries = Vec::new();
    for path in &options.entries_from {
        let in_object =
            host::read::entries(arena.map(path)?, arena).map_err(|error| error.within(&Origin::file(path)))?;
        entries.extend(in_object.into_iter().filter(|entry| entry.kind == Some(options.kind)));
    }
    Ok(entries)
}

/// Makes an entry for each name that the images define, in the layout of the clang that made the images.
fn entries_from_symbols<'a>(
    images: &WrappedImages<'a>,
    kind: OffloadKind,
    machine: &Machine,
    arena: &'a Arena,
) -> Result<Vec<OffloadEntry<'a>>> {
    let layout = Release::of(images.llvm_major()).entry_layout;
    let mut names = images.defined_names()?;
    // A symbol that ends in `.kd` is the descriptor of an AMD kernel, and has no entry of its own.
    names.retain(|name| !name.ends_with(b".kd"));
    if kind == OffloadKind::OpenMp {
        names.insert(b".requires".to_vec());
    }
    let prefix = c_name(machine, ".offloading.entry.");
    let entry = |name: Vec<u8>| {
        let symbol = arena.keep([&prefix[..], &name].concat());
        OffloadEntry { symbol, name: &symbol[prefix.len()..], kind: Some(kind), layout, flags: 0, size: 0 }
    };
    Ok(names.into_iter().map(entry).collect())
}

/// Compiles the registration object with a C compiler, for a host CPU that fatlink has no stored code for.
fn compile<'p>(plan: &'p ObjectPlan<'_>, machine: &Machine, options: &Options, arena: &'p Arena) -> Result<Pieces<'p>> {
    let compiler = match &options.compiler {
        Some(name) => which::which(name).map_err(|_| {
            Error::new(ErrorKind::MissingTool, format!("cannot find the C compiler {}", name.display()))
        })?,
        None => Llvm::for_version(&Hints::default(), None)?.tool("clang")?,
    };
    let job = registration::compile_job(plan, machine, compiler, arena)?;
    let scratch = Scratch::new(None)?;
    let results = Runner::new(exec::RunnerSettings::default(), &scratch, &|_| ())?.run(&[job], arena)?;
    Ok(results[0].outputs[0].into())
}

/// Returns the triple of the machine that this program runs on, which suits [`Options::host`].
pub fn this_machine() -> String {
    let cpu = match consts::ARCH {
        "powerpc64" if cfg!(target_endian = "little") => "powerpc64le",
        "x86" => "i686",
        cpu => cpu,
    };
    match consts::OS {
        "windows" if cfg!(target_env = "gnu") => format!("{cpu}-w64-windows-gnu"),
        "windows" => format!("{cpu}-pc-windows-msvc"),
        "macos" => format!("{cpu}-apple-macos"),
        system => format!("{cpu}-unknown-{system}-gnu"),
    }
}
