//! Tests of slices, the modules that hold some of another's definitions. Slices of real bitcode are checked with LLVM's
//! verifier and compared with what `llvm-extract` makes. `scripts/check-versions` runs the tests with more releases of
//! LLVM.

use std::{borrow::Cow, collections::BTreeMap, env, sync::LazyLock};

use foldhash::HashMap;
use indexmap::IndexSet;
use regex::{Captures, Regex};

use super::{Presence, Selection, SliceMember};
use crate::format::bitcode::{Graph, Kind, Linkage, tests::run};

/// The arguments with which clang compiles the device code of a small GPU program.
const GPU: &str =
    "-nogpulib -nogpuinc --offload-device-only -fgpu-rdc -include fixtures/include/gpu.h fuzz/seeds/kernels.cu";

/// The folder in which the tools for the tests are installed.
fn deps() -> String {
    env::var("FATLINK_DEPS").unwrap_or(env::var("HOME").unwrap() + "/.cache/fatlink-deps")
}

/// The major version of each LLVM to test, with the folder of its programs.
fn releases() -> Vec<(String, String)> {
    let deps = deps();
    let more = env::var("MORE_CLANGS").unwrap_or_default();
    let more = more.split_whitespace().map(|major| (major.to_owned(), format!("{deps}/clang{major}/bin")));
    ["19", "22"].map(|major| (major.to_owned(), "/usr/bin".to_owned())).into_iter().chain(more).collect()
}

/// The bitcode of a slice that defines `functions`, and declares all that they mention.
fn slice(graph: &Graph<'_>, functions: &[usize]) -> Vec<u8> {
    let mentioned =
        functions.iter().flat_map(|&index| &graph.nodes[index].references).map(|reference| reference.global);
    let member = |index| {
        let presence = if functions.contains(&index) { Presence::Defined } else { Presence::Declared };
        SliceMember {
            presence,
            linkage: Linkage::External,
            ..SliceMember::unchanged(index, &graph.module.globals[index])
        }
    };
    write(
        graph,
        IndexSet::<usize>::from_iter(functions.iter().copied().chain(mentioned)).into_iter().map(member).collect(),
    )
}

/// The bitcode of a slice with these globals, no generated functions (scaffolds) and no renaming.
fn write(graph: &Graph<'_>, members: Vec<SliceMember>) -> Vec<u8> {
    graph.rewrite(&Selection { members, scaffolds: Vec::new() }, &|text| Cow::Borrowed(text)).unwrap()
}

/// Each function's text by its name, with its attributes spelled out, and all its metadata numbered in order of use.
fn functions(module: &str) -> BTreeMap<String, String> {
    let regex = |pattern: &str| Regex::new(&format!("(?m-u){pattern}")).unwrap();
    /// This pattern matches what a slice leaves out or numbers anew on purpose, and the comments.
    static DIFFERENT: LazyLock<Regex> = LazyLock::new(|| {
        let lists = r", (enums|retainedTypes|globals|imports|macros): ![0-9]+|, !srcloc ![0-9]+| !guid ![0-9]+|, atomGroup: [0-9]+";
        Regex::new(&format!(r#"(?-u){lists}|, checksumkind: [ -(]*\w+, checksum: "\w+"|\.[0-9]+\b| comdat(\([!-(*-~]+\))?| +; preds[ -~]*|@[0-9]+"#)).unwrap()
    });
    let module = DIFFERENT.replace_all(module, "");
    let definitions = module.lines().filter_map(|line| line.trim_start_matches("attributes ").split_once(" = "));
    let definitions: HashMap<&str, &str> = definitions.filter(|(name, _)| name.starts_with(['!', '#'])).collect();
    let reference = regex("[!#][0-9]+");
    let attachments = regex("(, ![a-z][a-z_.A-Z]* ![0-9]+)+$");
    let mut functions = BTreeMap::new();
    for text in module.split("\ndefine ").skip(1) {
        let text = &text[text.find('@').unwrap()..text.find("\n}\n").unwrap()];
        // The order of an instruction's attachments means nothing.
        let text = attachments.replace_all(text, |captures: &Captures<'_>| {
            let mut sorted_attachments: Vec<&str> = captures[0].split(", ").collect();
            sorted_attachments.sort_by_key(|attachment| attachment.split(' ').next());
            sorted_attachments.join(", ")
        });
        let mut nodes = IndexSet::<String>::new();
        let mut lines = Vec::new();
        let mut next = Some(&*text);
        while let Some(text) = next {
            lines.push(reference.replace_all(text, |captures: &Captures<'_>| {
                format!("<{}>", nodes.insert_full(captures[0].to_owned()).0)
            }));
            next = nodes.get_index(lines.len() - 1).map(|node| definitions.get(&**node).copied().unwrap_or_default());
        }
        functions.insert(text[..text.find('(').unwrap()].to_owned(), lines.join("\n"));
    }
    functions
}

#[test]
fn slices_pass_the_verifier_and_equal_what_llvm_extracts() {
    let sources = [
        "-w -O0 fixtures/bitcode/library.cpp".to_owned(),
        "-w -O2 -g fixtures/bitcode/library.cpp".to_owned(),
        format!("-O0 -g -x hip --offload-arch=gfx90a --no-gpu-bundle-output {GPU}"),
        format!("-O3 -g -ffast-math -x hip --offload-arch=gfx1100 --no-gpu-bundle-output {GPU}"),
        format!("-O2 -g -w -x cuda --cuda-feature=+ptx80 --offload-arch=sm_80 {GPU}"),
    ];
    for (major, folder) in releases() {
        // Without the option, LLVM would drop faulty debug data and go on.
        let verified = |bitcode: &[u8]| {
            let line = format!("{folder}/opt-{major} -passes=verify -disable-auto-upgrade-debug-info -S");
            String::from_utf8(run(&line, bitcode)).unwrap()
        };
        for source in &sources {
            let clang = format!("{folder}/clang-{major} --no-default-config --target=x86_64-pc-linux-gnu --sysroot=/");
            let bitcode = run(&format!("{clang} --gcc-toolchain=/usr -c -emit-llvm -o - {source}"), b"");
            let graph = Graph::read(&bitcode).unwrap();
            let globals = graph.module.globals.iter().enumerate();
            let whole =
                write(&graph, globals.clone().map(|(index, global)| SliceMember::unchanged(index, global)).collect());
            let defined = globals.filter(|(_, global)| global.kind == Kind::Function && !global.is_declaration);
            assert_eq!(verified(&whole).matches("\ndefine ").count(), defined.clone().count());

            let (chosen, names): (Vec<usize>, Vec<&[u8]>) =
                defined.step_by(2).map(|(index, global)| (index, global.name)).unzip();
            let options: String = names.iter().map(|name| format!(" --func={}", name.escape_ascii())).collect();
            let theirs = functions(&verified(&run(&format!("{folder}/llvm-extract-{major} -o -{options}"), &bitcode)));
            let ours = functions(&verified(&slice(&graph, &chosen)));
            assert_eq!((ours.len(), theirs.len()), (chosen.len(), chosen.len()), "clang {major} {source}");
            for (ours, theirs) in ours.values().zip(theirs.values()) {
                let difference = ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs);
                assert!(ours == theirs, "clang {major} {source}: {difference:#?}");
            }
        }
    }
}

/// Checks that a slice of every second function has those functions as the module does, and returns that slice.
///
/// `reader` is a command that verifies bitcode and prints it. It drops faulty debug data, which then shows as a
/// difference.
fn checked_slice(bitcode: &[u8], reader: &str) -> Vec<u8> {
    let read = |bitcode| functions(&String::from_utf8(run(reader, bitcode)).unwrap());
    let graph = Graph::read(bitcode).unwrap();
    let chosen: Vec<usize> =
        (0..graph.bodies.len()).filter(|&index| graph.bodies[index].is_some()).step_by(2).collect();
    let sliced = slice(&graph, &chosen);
    let (ours, theirs) = (read(&sliced), read(bitcode));
    assert_eq!(ours.len(), chosen.len());
    for (name, text) in &ours {
        let difference = text.lines().zip(theirs[name].lines()).find(|(ours, theirs)| ours != theirs);
        assert!(*text == theirs[name] && text.contains("DISubprogram"), "{name}: {difference:#?}");
    }
    sliced
}

#[test]
#[ignore = "`scripts/check-versions newest` installs the compilers and runs it"]
fn slices_from_clang_23_and_from_amds_fork_keep_their_functions() {
    let clang = format!("{}/clang23/bin/clang-23", deps());
    let amd = env::var("AMD_LLVM").unwrap();
    for level in ["-O0", "-O3"] {
        let args = format!("{level} -g -c -emit-llvm -o - -x hip --offload-arch=gfx90a --no-gpu-bundle-output {GPU}");
        let bitcode = run(&format!("{clang} --no-default-config {args}"), b"");
        checked_slice(
            &bitcode,
            &format!("{clang} -cc1 -triple amdgcn-amd-amdhsa -emit-llvm -disable-llvm-passes -x ir -"),
        );

        let from_clang_22 = run(&format!("clang-22 {args}"), b"");
        for source in [&from_clang_22[..], include_bytes!("../../../../fixtures/bitcode/amd_debug.ll")] {
            let sliced = checked_slice(&run(&format!("{amd} bitcode"), source), &format!("{amd} text"));
            assert!(run(&format!("{amd} object"), &sliced).starts_with(b"\x7fELF"));
        }
    }
}

#[test]
fn a_slice_does_not_depend_on_the_rest_of_its_module() {
    let kept = "struct Pair { int a; float b; }; float kept(struct Pair *p) { return p->a + p->b + \"text\"[p->a]; }";
    let other =
        "enum E { e }; struct Big { double d[9]; } big; const char *other(enum E x) { return big.d[x] ? \"a\" : 0; }";
    let sliced = |source: String| {
        let bitcode = run("clang-22 -O1 -g -x c -c -emit-llvm - -o -", source.as_bytes());
        let graph = Graph::read(&bitcode).unwrap();
        let index = graph.module.globals.iter().position(|global| global.name == b"kept").unwrap();
        let used = graph.nodes[index].references.iter().map(|reference| reference.global).chain([index]);
        write(&graph, used.map(|index| SliceMember::unchanged(index, &graph.module.globals[index])).collect())
    };
    assert!(sliced(format!("\n{kept}")) == sliced(format!("{other}\n{kept}\n// The end")));
}

#[test]
fn a_list_of_callees_goes_if_the_slice_lacks_one() {
    let bitcode = run(
        "llvm-as-22",
        b"define void @calls(ptr %f) { call void %f(), !callees !0 ret void }
          define void @one() { ret void } define void @two() { ret void } !0 = !{ptr @one, ptr @two}",
    );
    let graph = Graph::read(&bitcode).unwrap();
    let has_list =
        |functions| String::from_utf8(run("llvm-dis-22", &slice(&graph, functions))).unwrap().contains("!callees");
    assert!(has_list(&[0, 1, 2]) && !has_list(&[0, 1]));
}
