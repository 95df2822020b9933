//! Faulty programs, and those that must be linked whole.

use super::{FINEST, GPU_LINK, part_count};
use crate::support::{HIP, OPENMP, Project, assert_mentions, kernel_source, on_device};

fn two_units() -> Project {
    let project = Project::with_shims();
    project.amd("a", "__device__ int f(int); __global__ void a(int *p) { *p = f(*p); }");
    project.amd("b", "__device__ int f(int x) { return x + 1; } __global__ void b(int *p) { *p = 2; }");
    project
}

#[test]
fn missing_and_duplicate_symbols_name_the_users_objects() {
    let project = two_units();
    project.amd("other", "__global__ void other() {}");
    project.amd("twin", "__device__ int f(int x) { return x; }");
    let link = |objects: &str| project.fails(&format!("FATLINK_INCREMENTAL=1 {GPU_LINK} {objects} -o parts.so"));
    assert_mentions(&link("other.o a.o"), &["gfx90a", "a.o needs `f(int)`"]);
    assert_mentions(&link("a.o b.o twin.o"), &["gfx90a", "duplicate symbol", "f(int)", "b.o", "twin.o"]);
    assert!(!project.path("parts.so").exists());
}

#[test]
fn a_dry_run_shows_the_parts_and_the_join() {
    let project = two_units();
    let outcome = project.ok(&format!("FATLINK_INCREMENTAL=1 {GPU_LINK} a.o b.o -Wl,--fatlink-dry-run -o parts.so"));
    let shown = outcome.stdout + &outcome.stderr;
    assert_eq!(shown.matches("--lto-obj-path").count(), 3, "{shown}");
    assert_mentions(&shown, &["part-0.o part-1.o part-2.o"]);
    assert!(!project.path("parts.so").exists());
}

#[test]
fn what_cannot_be_analysed_is_linked_whole() {
    let project = two_units();
    assert_eq!(part_count(&project.link_in_parts("a.o b.o")), 2);
    let log = project.link_in_parts("a.o b.o -Xoffload-linker --wrap=g");
    assert_mentions(&log, &["gfx90a is linked whole: its linker is given --wrap=g"]);
    project.amd("asm", r#"__global__ void g() { asm(".pushsection .data\n.long 1\n.popsection"); }"#);
    assert_mentions(&project.link_in_parts("a.o b.o asm.o"), &["linked whole: asm.o", "assembly with .pushsection"]);
}

#[test]
fn a_constant_that_only_code_generation_would_fold_has_the_program_linked_whole() {
    let project = two_units();
    project.amd("hidden", "__device__ const char *text() { return \"text\"; }");
    project.amd("user", "__device__ const char *text(); __global__ void user(int *p) { *p = *text(); }");
    let link = |objects: &str, level: u8| project.link_in_parts(&format!("{objects} -O{level} {FINEST}"));
    assert_mentions(&link("a.o b.o hidden.o user.o", 1), &["linked whole: LTO below -O2 has not folded the constant"]);
    assert!(part_count(&link("a.o b.o hidden.o user.o", 2)) > 1);
    assert!(part_count(&link("a.o b.o", 1)) > 1);
}

#[test]
fn a_whole_link_gets_a_note_unless_parts_could_save_nothing() {
    let project = two_units();
    let printed = |words: &str| project.ok(&format!("FATLINK_INCREMENTAL=1 {GPU_LINK} {words} -o parts.so")).stderr;
    let note = "fatlink: note: gfx90a is linked whole: its linker is given --wrap=g\n";
    assert_eq!(printed("a.o b.o -Xoffload-linker --wrap=g"), note);
    assert_eq!(printed("b.o"), "");
    project.cuda("compiled", "sm_80", "__global__ void compiled() {}", "");
    assert_eq!(printed("compiled.o"), "");
}

#[test]
fn a_call_that_the_compiler_adds_reaches_the_programs_own_function() {
    let project = Project::with_shims();
    let flags = "-O1 -foffload-lto -Xarch_device -fvisibility=hidden";
    let own = "int calls; double fmod(double x, double y) { return x + y + ++calls; }";
    project.openmp("own.c", &on_device(own), &format!("{flags} -fno-builtin"));
    // The remainder is an instruction in bitcode, and becomes a call only in machine code.
    let declarations = on_device("static volatile double x = 40;");
    project.openmp(
        "a.c",
        &kernel_source("a", "__builtin_fmod(x, 7)", &declarations),
        &format!("{flags} -fno-math-errno"),
    );
    project.openmp("b.c", &kernel_source("b", "calls", &on_device("extern int calls;")), flags);
    project.main_calling(&["a", "b"]);
    let link = format!("{OPENMP} -foffload-lto -O1 -B $SHIMS -fuse-ld=lld main.o a.o b.o own.o -lm");
    let outcome = project.ok(&format!("{link} -Wl,--fatlink-incremental,--fatlink-explain {FINEST} -o parts; ./parts"));
    assert_eq!(outcome.stdout.trim(), project.sh(&format!("{link} -o whole; ./whole")));
    assert_mentions(&outcome.stderr, &["linked whole: the compiler added a use of `fmod`"]);
}

#[test]
fn code_that_knows_one_thing_by_two_names_stays_beside_it() {
    let project = Project::with_shims();
    let flags = "-O2 -foffload-lto -Xarch_device -fvisibility=hidden";
    let own = r#"int cell; extern int twin __attribute__((alias("cell"))); void set(int x) { cell = x; }
                 int one(void) { return 1; } int same(void) __attribute__((alias("one")));
                 int is_one(int (*f)(void)) { return f == one; }"#;
    project.openmp("own.c", &on_device(own), flags);
    let declarations = on_device("extern int twin; void set(int); int same(void), is_one(int (*)(void));");
    project.openmp("a.c", &kernel_source("a", "(twin = 1, set(7), twin)", &declarations), flags);
    project.openmp("b.c", &kernel_source("b", "is_one(same)", &declarations), flags);
    project.openmp("c.c", &kernel_source("c", "3", ""), flags);
    project.main_calling(&["a", "b", "c"]);
    let link = format!("{OPENMP} -foffload-lto -O2 -B $SHIMS -fuse-ld=lld main.o a.o b.o c.o own.o");
    let outcome = project.ok(&format!("{link} -Wl,--fatlink-incremental,--fatlink-explain {FINEST} -o parts; ./parts"));
    assert_eq!(outcome.stdout.trim(), project.sh(&format!("{link} -o whole; ./whole")));
    assert_mentions(&outcome.stderr, &["`same` in own.o is an alias or has one", "is linked in"]);
}

#[test]
fn module_flags_in_conflict_are_rejected_as_by_a_whole_link() {
    let project = two_units();
    project.write("c.hip", "__global__ void c() {}");
    project.sh(&format!("{HIP} --offload-arch=gfx90a -fshort-wchar -c c.hip"));
    assert_mentions(
        &project.fails(&format!("FATLINK_INCREMENTAL=1 {GPU_LINK} a.o b.o c.o -o parts.so")),
        &["wchar_size"],
    );
}

#[test]
fn a_tool_that_fails_by_accident_never_leads_to_a_whole_link() {
    let project = two_units();
    project.link_in_parts("a.o b.o");
    let link = |accident: &str| {
        let once = project.path("once").display().to_string();
        let script =
            format!("if [[ $* = *lto-obj-path* ]] && mkdir {once} 2>/dev/null; then {accident}; fi; lld \"$@\"");
        let llvm = project.device_linker_script(&script);
        format!("rm -rf once; {llvm} FATLINK_INCREMENTAL=1 {GPU_LINK} a.o b.o -o again.so")
    };
    assert_mentions(&project.run(&link("kill -KILL $$")).stderr, &["was killed by SIGKILL"]);
    assert_mentions(&project.fails(&link("echo No space left on device >&2; exit 1")), &["No space left"]);
    assert!(!project.path("again.so").exists());
    project.sh(&format!("{}; cmp again.so parts.so", link("exit 1")));
}
