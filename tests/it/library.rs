//! The library as a Rust caller meets it. `builds/library.rs` runs the examples of the manual.

use std::{error::Error, io, path::PathBuf};

use fatlink::{
    ErrorKind,
    inspect::{
        self, Checks, CompareOptions, GateRule, HtmlPage, KernelOrder, Kernels, Options, SizeLevel, SupportLevel,
    },
    link,
    package::{self, Input, PackOptions, PruneOptions},
};

use crate::support::{Project, assert_mentions};

/// Writes PTX for `sm_80` with an empty kernel for each name.
fn ptx(project: &Project, file: &str, kernels: &[&str]) -> PathBuf {
    let entries: String = kernels.iter().map(|name| format!(".visible .entry {name}() {{ ret; }}\n")).collect();
    project.write(file, format!(".version 8.0\n.target sm_80\n.address_size 64\n{entries}"));
    project.path(file)
}

#[test]
fn a_missing_input_is_an_error() {
    let project = Project::new();
    let missing = project.path("missing.so");
    let errors = [
        inspect::list(&missing, &Options::default()).unwrap_err(),
        inspect::verify(&missing, &Checks::default()).unwrap_err(),
        inspect::runs_on(&missing, &[]).unwrap_err(),
        inspect::diff(&missing, &missing).unwrap_err(),
        link::dlink(&link::Options::default(), &["-arch=sm_80".into(), missing.into()], &|_| ()).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Io, "{error}");
        assert_mentions(&error.to_string(), &["missing.so"]);
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::NotFound), "{error}");
    }
}

#[test]
fn the_library_names_its_options_where_the_program_names_flags() {
    let project = Project::new();
    project.write("opaque", "no image");
    let inputs = [Input::new(project.path("opaque"))];
    let error = package::pack(&inputs, &project.path("out"), &PackOptions::default()).unwrap_err();
    assert_eq!(error.diagnostic().cures(), ["name one in `Input::arch` or `Input::triple`"]);
    assert_mentions(&project.fails("$FATLINK pack opaque -o out"), &["help: name one with --arch or --triple"]);

    let error = package::prune(&project.path("tmp"), &project.path("out"), &PruneOptions::default()).unwrap_err();
    assert_eq!(error.diagnostic().cures(), ["call `package::prune_in_place`"]);
    assert_mentions(&project.fails("$FATLINK prune tmp --gpu h100 -o out"), &["help: pass --in-place"]);
}

#[test]
fn the_programs_json_names_flags_too() {
    let project = Project::new();
    project.write("k.hip", "__attribute__((global)) void k() {}");
    project.sh(
        "clang-22 -x hip -nogpulib -nogpuinc --offload-device-only --no-gpu-bundle-output --offload-arch=gfx90a:xnack+ \
         k.hip -include $FIXTURES/include/gpu.h -o k.hsaco",
    );
    let verdict = inspect::verify(project.path("k.hsaco"), &Checks::default().gpu("gfx90a")).unwrap();
    assert_mentions(&verdict.problems[0].to_string(), &["give gfx90a:xnack+ to `Checks::gpu`"]);
    let json = project.run("$FATLINK verify k.hsaco --gpu gfx90a --json").stdout;
    assert_mentions(&json, &["pass --gpu gfx90a:xnack+"]);
}

#[test]
fn a_caller_gets_the_reports_and_the_gates_of_the_program() {
    let project = Project::new();
    let before = ptx(&project, "before.ptx", &["second", "first"]);
    let after = ptx(&project, "after.ptx", &["first"]);

    let report = inspect::list(&before, &Options::default().kernels(Kernels::Always)).unwrap();
    let ranking = inspect::ranking(&report, KernelOrder::Name, 1);
    assert_eq!(Vec::from_iter(ranking.iter().map(|ranked| &ranked.kernel.name)), ["first"]);
    let rows = inspect::breakdown(&report, &[SizeLevel::Kernel], usize::MAX, |_| true);
    assert_eq!(rows.iter().map(|row| row.stored_size).sum::<u64>(), report.size);

    let gpus = inspect::runs_on(&before, &["v100".into(), "h100".into()]).unwrap();
    assert_eq!(
        Vec::from_iter(gpus.iter().map(|row| row.outcome.runs)),
        [SupportLevel::No, SupportLevel::CompiledAtLoad]
    );
    let mut page = HtmlPage::default();
    page.add(&report, &gpus, |_| true);
    assert_mentions(&page.html(), &["before.ptx", "second", "sm_90"]);

    let mut options = CompareOptions::default();
    options.rules.push(GateRule::LostKernel);
    let breaches = inspect::compare(&before, &after, &options).unwrap().breaches;
    assert_eq!(Vec::from_iter(breaches.iter().map(|breach| breach.kernel.as_deref())), [Some("second")]);
    assert!(inspect::compare(&after, &before, &options).unwrap().breaches.is_empty());
}
