//! OpenMP regions that clang gives one name, though each object has its own.

use crate::support::*;

/// `one.o`, `two.o` and `three.o`, whose functions of those names run a header's region with `VALUE` 1, 2 and 3.
fn project(extension: &str, flags: &str) -> Project {
    let project = Project::with_shims();
    let region = kernel_source("inner", "DEV(VALUE) + offset", "static int inner(void);");
    project.write("region.h", format!("static int offset;\n#pragma omp declare target link(offset)\n{region}"));
    for (index, name) in ["one", "two", "three"].iter().enumerate() {
        let linkage = if extension == "c" { "" } else { "extern \"C\"" };
        let value = index + 1;
        let source =
            format!("#include \"region.h\"\n{linkage} int {name}(void) {{ offset = 10 * VALUE; return inner(); }}");
        project.openmp(&format!("{name}.{extension}"), &source, &format!("-DVALUE={value} {flags}"));
    }
    project.main_calling(&["one", "two", "three"]);
    project
}

const VALUES: &str = "11 22 33";

fn prints(project: &Project, inputs: &str) -> String {
    let outcome = project.ok(&format!("{OPENMP} -B$SHIMS main.o {inputs} -o app; LD_LIBRARY_PATH=. ./app"));
    assert_eq!(outcome.stderr, "", "{inputs}");
    outcome.stdout.trim().to_owned()
}

#[test]
fn each_runs_its_own_kernel_from_objects_and_libraries() {
    let project = project("c", "-g");
    let before =
        project.sh("cp two.o twö.o; ar rcs libfull.a twö.o three.o; ar rcsT libthin.a two.o three.o; cksum *.o *.a");
    for inputs in ["two.o three.o -fuse-ld=mold", "-L. -lfull -fuse-ld=bfd", "libthin.a -fuse-ld=lld"] {
        assert_eq!(prints(&project, &format!("one.o {inputs}")), VALUES, "{inputs}");
    }
    assert_eq!(project.sh("cksum *.o *.a"), before);

    project.sh(&format!("for name in two three; do {OPENMP} -B$SHIMS -shared $name.o -o lib$name.so; done"));
    assert_eq!(prints(&project, "one.o -L. -ltwo -lthree"), VALUES);
}

#[test]
fn each_runs_its_own_kernel_under_host_lto() {
    for flags in ["-O2 -flto", "-O2 -flto=thin"] {
        let project = project("cpp", flags);
        assert_eq!(prints(&project, &format!("one.o two.o three.o -fuse-ld=lld {flags}")), VALUES, "{flags}");
    }
}

#[test]
fn merging_keeps_them_apart_or_is_refused() {
    let project = project("c", "");
    project.sh("$FATLINK link -- -r one.o two.o -o first.o; $FATLINK link -- -r three.o -o second.o");
    assert_eq!(prints(&project, "first.o second.o"), VALUES);
    let message =
        project.fails(&format!("ld -r one.o two.o -o merged.o; {OPENMP} -B$SHIMS main.o three.o merged.o -o app"));
    assert_mentions(&message, &["merged.o", "under one name"]);
}

#[test]
fn a_static_operator_and_a_strong_override_run_their_own() {
    let project = Project::with_shims();
    let body = "{\n  int r = 0;\n#pragma omp target map(from: r)\n  r = DEV(VALUE);\n  return r;\n}\n";
    let source = format!(
        "struct A {{}};\nstatic int operator-(A) {body}LINKAGE int chosen() {body}extern \"C\" int NAME() {{ return 10 * -A() + chosen(); }}"
    );
    project.openmp("both.cpp", &source, "-DVALUE=1 -DNAME=one '-DLINKAGE=[[gnu::weak]]' -o one.o");
    project.openmp("both.cpp", &source, "-DVALUE=2 -DNAME=two -DLINKAGE= -o two.o");
    project.main_calling(&["one", "two"]);
    assert_eq!(prints(&project, "one.o two.o -fuse-ld=lld"), "12 22");
}

#[test]
fn they_are_refused_if_llvms_wrapper_has_linked_them() {
    let project = project("c", "");
    // LLVM's wrapper leaves its temporary files behind when the host link fails.
    let link = format!("TMPDIR=$PWD {OPENMP} --ld-path=$SHIMS/ld.fatlink main.o one.o two.o three.o -o app");
    assert_mentions(&project.fails(&link), &["one.o and two.o", "under one name", "add -B"]);
}
