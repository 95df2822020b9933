//! The fuzz targets for text that people and build systems write: linker scripts, linkers' command lines, and fatlink's
//! own options.
//!
//! `TARGETS` in `mod.rs` lists these functions. None may panic or hang, whatever its input. `attempt` formats an error
//! and drops it, and `as_file` writes the input to a temporary file.

use std::{ffi::OsString, hint::black_box, path::Path};

use super::{as_file, attempt};
use crate::{
    base::{
        Target,
        target::{self, Selector, alias::Alias},
    },
    format::container::bundle,
    link::{Options, nvcc_flags, options::targets::TargetSpec},
    linkers::{
        line::{self, Flavor, LinkLine, Quoting, script},
        report,
    },
    tools::loading::{Driver, GpuSelection},
};

pub(super) fn scripts(input: &[u8]) {
    attempt(script::parse(input));
}

/// Reads the input as a response file, and its arguments as a line for each kind of linker and for nvcc. Also reads the
/// input as a linker's trace and as a dependency file.
pub(super) fn lines(input: &[u8]) {
    let text = line::decode_text(input);
    for flavor in [Flavor::Gnu, Flavor::Msvc, Flavor::Darwin] {
        let args = Quoting::of_line(&[], flavor).split(&text);
        black_box((Flavor::guess(Path::new("linker"), &args), line::response_file(&args, flavor)));
        attempt(nvcc_flags(&args));
        let line = LinkLine::new(args, flavor);
        black_box((
            line.output(),
            line.dependency_file(),
            line.search_dirs(),
            line.only_prints_info(),
            line.is_static(),
        ));
        black_box(line.with_output(Path::new("out")).with_additions(&["first.o".into()], &[OsString::from("last")]));
    }
    black_box(report::read_as_every_linker(input));
    black_box(line::edit_dependency_file(input, &["a.o".into()], &["b c.o".into()]));
}

/// Reads the whole input as an option file, which cannot include another, and each line as the name of a GPU.
pub(super) fn options(input: &[u8]) {
    let mut options = Options::default();
    as_file(input, |path| _ = attempt(options.set("offload-options", path)));
    attempt(
        GpuSelection::parse(&[String::from_utf8_lossy(input).into_owned()])
            .map(|selections| selections.map(|selection| selection.gpus(&[]))),
    );
    let known = ["gfx90a:xnack+", "sm_90a"].map(|arch| Target::from_arch(arch).expect("a known GPU"));
    for name in String::from_utf8_lossy(input).lines().take(4) {
        attempt(TargetSpec::parse(name, &options.choice.aliases));
        attempt(Alias::parse(name));
        attempt(name.parse::<Driver>());
        let selector = attempt(Selector::parse(name));
        let named = [attempt(target::gpu(name)), Target::from_arch(name), bundle::target_of_id(name).map(|id| id.1)];
        for target in named.iter().flatten().chain(&known) {
            black_box((target.to_string(), selector.as_ref().map(|selector| selector.matches(target))));
            black_box(known.each_ref().map(|gpu| (target.fits(gpu), target.cmp(gpu), target.with_features_of(gpu))));
        }
    }
}
