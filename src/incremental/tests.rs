//! Tests how an incremental link divides small modules, written as LLVM IR, into groups. No linker is run.
//!
//! A *group* is the code that one job optimises apart from the rest, and this division is the *first cut*. The job gets
//! a *slice* of each module (or *unit*): a copy with only what the job needs. A [`Refusal`] says why the program gets
//! an ordinary link instead. `part_size` is the number of instructions that are worth a job, so 0 divides as finely as
//! possible.

use super::{CutSettings, IncrementalLink, Refusal};
use crate::{
    backend::LtoTraits,
    base::{Arena, Origin, Target, text},
    format::{bitcode::tests::run, host::read},
    jobs::cache::Memo,
};

/// A file with a kernel that shares nothing. It adds a second group, without which the link would be refused as too
/// small.
const BYSTANDER: &str = "define protected amdgpu_kernel void @bystander() { ret void }";

/// What a group with code holds. The files are named by their indexes: `0.o`, `1.o` and so on.
struct FoundGroup {
    files: String,
    reasons: Vec<String>,
    /// Its slices, disassembled.
    text: String,
}

fn settings(part_size: usize) -> CutSettings {
    let lto = LtoTraits { level: 2, ..LtoTraits::default() };
    CutSettings { target: Target::from_arch("gfx942").unwrap(), lto, part_size, is_dry_run: false }
}

fn groups_with(settings: CutSettings, sources: &[&str]) -> Result<Vec<FoundGroup>, Refusal> {
    let assemble = |(index, source)| {
        let text = format!("source_filename = \"{index}.c\"\n{source}");
        (Origin::file(format!("{index}.o")), run("llvm-as-22", text.as_bytes()))
    };
    let files: Vec<_> = sources.iter().enumerate().map(assemble).collect();
    let inputs: Vec<_> = files.iter().map(|(origin, bytes)| (origin, &bytes[..])).collect();
    let arena = Arena::default();
    let link = IncrementalLink::new(&inputs, settings, Memo::default(), &arena)?;
    let groups = link.groups.list.iter().zip(&link.group_tasks);
    let with_code = groups.filter(|(group, _)| group.functions(&link.program).next().is_some());
    let grouping = with_code.map(|(group, task)| FoundGroup {
        files: text::join(&task.title.files, " "),
        reasons: link.groups.reasons(&link.program, group),
        text: task.modules.iter().map(|(_, bytes)| String::from_utf8(run("llvm-dis-22", bytes)).unwrap()).collect(),
    });
    Ok(grouping.collect())
}

fn groups(sources: &[&str]) -> Vec<FoundGroup> {
    groups_with(settings(0), sources).unwrap()
}

fn kernel(name: &str, body: &str) -> String {
    format!("define protected amdgpu_kernel void @{name}(ptr %p, i32 %n) {{\n{body}\nret void\n}}\n")
}

fn files(groups: &[FoundGroup]) -> Vec<&str> {
    groups.iter().map(|group| &*group.files).collect()
}

/// A variable that the host can see, which groups may share.
const TOTAL: &str = "@total = protected global i64 0, align 8";

/// Two kernels call `f`, which a third file defines.
fn callers_of(definition: &str, argument: &str) -> Vec<FoundGroup> {
    let caller = |name| kernel(name, &format!("call void @f(i32 {argument})")) + "declare hidden void @f(i32)";
    groups(&[&caller("a"), &caller("b"), BYSTANDER, definition])
}

#[track_caller]
fn assert_has(group: &FoundGroup, lines: &[&str]) {
    lines.iter().for_each(|line| assert!(group.text.contains(line), "{line} in {}", group.text));
}

#[test]
fn kernels_that_share_only_what_is_in_the_list_are_optimised_apart() {
    let grouping = callers_of(
        "@total = protected global i32 0, align 4
         @table = hidden constant [2 x i32] [i32 7, i32 8]
         define hidden void @unused() { ret void }
         define hidden void @f(i32 %n) { %v = load i32, ptr @table %sum = add i32 %v, %n
                                         store i32 %sum, ptr @total ret void }",
        "%n",
    );
    assert_eq!(files(&grouping), ["0.o", "1.o", "2.o"]);
    assert_has(&grouping[0], &["define hidden void @f(", "@table = hidden constant", "@total = available_externally"]);
    assert!(!grouping[0].text.contains("@unused") && !grouping[0].text.contains("@b("));
}

#[test]
fn all_else_connects_its_users() {
    let with = |body: &str| format!("define hidden void @f(i32 %n) {{\n{body}\nret void\n}}\n{TOTAL}\n");
    let large = "store volatile i32 1, ptr @total\n".repeat(300);
    let rows = [
        (with("store i32 1, ptr @count") + "@count = internal global i32 0", "%n", "uses `count`"),
        (with("").replace(") {", ") noinline {"), "%n", "may not be inlined everywhere"),
        (with(&large), "%n", "may not be inlined everywhere"),
        (with("call void @f(i32 %n)"), "%n", "has a caller that may be inlined itself"),
        (with("store ptr @f, ptr @total"), "%n", "has its address taken"),
        (with("") + "@twin = protected alias void (i32), ptr @f", "%n", "is an alias or has one"),
        (with("store i32 %n, ptr @total"), "0", "may be optimised for what all its calls have in common"),
    ];
    for (definition, argument, reason) in rows {
        let grouping = callers_of(&definition, argument);
        assert_eq!(grouping.len(), 2, "{definition}");
        assert_eq!(grouping[0].reasons, [format!("`f` in 3.o {reason}")]);
    }
}

#[test]
fn an_unknown_argument_counts_only_if_lto_cannot_find_it_to_be_dead() {
    let library =
        "define hidden void @f(i32 %n) { store i32 %n, ptr @total ret void } define hidden i1 @off() { ret i1 0 }";
    let declarations = "declare hidden void @f(i32) declare hidden i1 @off()";
    let constant = kernel("a", "call void @f(i32 0)") + declarations;
    let guarded = |condition: &str, inside: &str, after: &str| {
        format!("%c = {condition} br i1 %c, label %in, label %out\nin: {inside} br label %out\nout: {after}")
    };
    let call = "call void @f(i32 %n)";
    let (known, unknown) = ("call i1 @off()", "load i1, ptr %p");
    let through = |condition| guarded(condition, "call void @between(i32 %n)", "");
    let rows = [
        (guarded(unknown, call, ""), true),
        (guarded(known, "", call), true),
        (through(unknown), false),
        (guarded(known, call, ""), false),
        (through(known), false),
        (guarded(known, "", "%q = phi i32 [%n, %in], [0, %0] call void @f(i32 %q)"), false),
        (format!("%c = {known} %q = select i1 %c, i32 %n, i32 0 call void @f(i32 %q)"), false),
    ];
    for (body, is_apart) in rows {
        let between = format!("define internal void @between(i32 %n) {{ {call} ret void }}");
        let grouping = groups(&[
            &constant,
            &(kernel("b", &body) + declarations + &between),
            BYSTANDER,
            &format!("{library} {TOTAL}"),
        ]);
        assert_eq!(grouping.len(), if is_apart { 3 } else { 2 }, "{body}");
    }
}

#[test]
fn each_group_has_its_own_function_that_ends_the_program() {
    let end = "define linkonce_odr hidden void @__clang_call_terminate(ptr %p) noinline { unreachable }";
    let caller = |name| kernel(name, "call void @__clang_call_terminate(ptr %p)") + end;
    let grouping = groups(&[&caller("a"), &caller("b")]);
    assert_eq!(files(&grouping), ["0.o", "1.o"]);
    assert_has(&grouping[1], &["define linkonce_odr hidden void @__clang_call_terminate("]);
}

#[test]
fn constructors_stay_together_and_so_do_the_two_ends_of_a_pointer() {
    let takes = kernel("takes", "store ptr @f, ptr %p") + "define internal void @f() { ret void }";
    let constructs = "define internal void @init() { ret void }
        @llvm.global_ctors = appending global [1 x {i32, ptr, ptr}] [{i32, ptr, ptr} {i32 1, ptr @init, ptr null}]";
    let calls = kernel("calls", "call void %p()");
    assert_eq!(files(&groups(&[&takes, BYSTANDER, &calls])), ["0.o 2.o", "1.o"]);
    assert_eq!(files(&groups(&[constructs, BYSTANDER, constructs])), ["0.o 2.o", "1.o"]);
}

#[test]
fn the_functions_of_a_table_are_optimised_apart_if_the_result_can_be_reviewed() {
    let table = "@table = protected global [2 x ptr] [ptr @f, ptr @g], align 8
                 declare hidden void @f() declare hidden void @g()";
    let caller = kernel("calls", "%f = load ptr, ptr %p call void %f()") + table;
    let sources = [&caller, "define hidden void @f() { ret void }", "define hidden void @g() { ret void }", BYSTANDER];
    assert_eq!(files(&groups(&sources)), ["0.o", "1.o", "2.o", "3.o"]);

    let mut old_llvm = settings(0);
    old_llvm.lto.obstacle_to_second_cut = Some("it is old".to_owned());
    assert_eq!(files(&groups_with(old_llvm, &sources).unwrap()), ["0.o 1.o 2.o", "3.o"]);
}

#[test]
fn tiny_units_are_batched_and_a_new_one_disturbs_only_its_bucket() {
    // Without a name of its own, one module serves for all of them.
    let bytes =
        run("llvm-as-22", b"define internal void @f() { ret void } @llvm.used = appending global [1 x ptr] [ptr @f]");
    let origin = Origin::file("tiny.o");
    let arena = Arena::default();
    let batches = |count: usize| -> Vec<Vec<usize>> {
        let inputs = vec![(&origin, &bytes[..]); count];
        let link = IncrementalLink::new(&inputs, settings(super::DEFAULT_PART_SIZE), Memo::default(), &arena).unwrap();
        link.group_tasks.iter().map(|task| task.modules.iter().map(|&(unit, _)| unit).collect()).collect()
    };
    assert_eq!(batches(4).len(), 4);
    let (before, after) = (batches(300), batches(301));
    assert_eq!(before.len(), 16);
    assert_eq!(after.iter().filter(|batch| !before.contains(batch)).count(), 1);
}

#[test]
fn bitcode_from_a_newer_llvm_is_refused() {
    // The producer's name has six bits for each letter. At one place, changing these turns `LLVM22` into `LLVM24`.
    const FROM_TWO_TO_FOUR: u16 = 0b1110;
    let bytes = run("llvm-as-22", BYSTANDER.as_bytes());
    let changed_at = |bit: usize| {
        let mut changed = bytes.clone();
        let flipped = (FROM_TWO_TO_FOUR << (bit % 8)).to_le_bytes();
        changed[bit / 8..].iter_mut().zip(flipped).for_each(|(byte, flip)| *byte ^= flip);
        changed
    };
    let is_from_24 = |changed: &Vec<u8>| read::producer(changed).is_some_and(|producer| producer.llvm_major == 24);
    let newer = (0..256).map(changed_at).find(is_from_24).unwrap();

    let (origin, arena) = (Origin::file("new.o"), Arena::default());
    let refusal = IncrementalLink::new(&[(&origin, &newer)], settings(0), Memo::default(), &arena).err();
    assert_eq!(refusal.unwrap().to_string(), "new.o: it is from LLVM 24, which is newer than those tested");
}

#[test]
fn what_cannot_be_cut_is_refused_with_the_reason() {
    for (source, reason) in [
        ("@v = global i8 0", "0.o and 1.o both define `v`"),
        ("module asm \"nop\"", "1.o: it has assembly outside any function"),
        ("@c = global i8 0, section \"__llvm_prf_cnts\"", "1.o: it uses the section __llvm_prf_cnts"),
        ("@__start_list = external global i8", "1.o: it uses `__start_list`, which concerns the whole image"),
        (
            "@f = ifunc void (), ptr @r define ptr @r() { ret ptr null }",
            "1.o: it has a function that is chosen at load time",
        ),
    ] {
        let refusal = groups_with(settings(0), &["@v = global i8 0", source]).err();
        assert_eq!(refusal, Some(Refusal::Expected(reason.to_owned())));
    }
    assert_eq!(groups_with(settings(0), &[BYSTANDER]).err(), Some(Refusal::Small));
}
