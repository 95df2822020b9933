//! Random links whose forecast is wrong on purpose: a script in front of the linker changes the line behind fatlink's back.
//!
//! Every member gives its own number, on the host and on the device. The program is right if both sides agree.
//! `SELECTION_LINES` sets the number of lines for each linker.

use std::env;

use fastrand::Rng;

use crate::support::*;

const FUNCTIONS: usize = 3;
const ARCHIVES: [&str; 3] = ["libx.a", "liby.a", "libz.a"];

/// Every archive has a member for each function, and all these members have one name. They call the next function, and
/// compete with weak definitions of `chosen`.
fn project() -> Project {
    let project = Project::with_shims();
    for (place, archive) in ARCHIVES.iter().enumerate() {
        for function in 0..FUNCTIONS {
            let number = place * FUNCTIONS + function + 1;
            let next = format!("f{}()", function + 1);
            let rest = if function + 1 < FUNCTIONS { format!("10 * {next}") } else { "0".to_owned() };
            let code = format!(
                "int {next}; int f{function}() {{ return {number} + {rest}; }}
                 __attribute__((weak)) int chosen() {{ return {number}; }}"
            );
            project.openmp_library_code("member", &code);
            project.sh(&format!("ar qc {archive} member.o"));
        }
    }
    let declarations = on_device("int f0(), chosen();");
    let on_host = "int on_host() { return 10000 * chosen() + f0(); }";
    project.openmp_kernel("on_device", "DEV(10000 * chosen() + f0())", &format!("{declarations}{on_host}"));
    project.main_calling(&["on_host", "on_device"]);
    project
}

/// Some of the archives in any order, perhaps behind an option that asks for one of the functions early.
fn libraries(rng: &mut Rng) -> String {
    let mut words = ARCHIVES.to_vec();
    rng.shuffle(&mut words);
    words.truncate(rng.usize(1..=ARCHIVES.len()));
    let early = ["", "-uf1 libz.a", "-uf2 liby.a", "-uf2 -uf1 libx.a"];
    format!("{} on_device.o {}", early[rng.usize(..early.len())], words.join(" "))
}

#[test]
fn programs_are_right_whatever_was_foreseen() {
    let project = project();
    let lines = env::var("SELECTION_LINES").map_or(3, |lines| lines.parse().unwrap());
    let mut rng = Rng::with_seed(1);
    for linker in ["ld.bfd", "ld.gold", "ld.lld-22", "ld.mold"] {
        let script = r#"words=(); for word; do case $word in
            lib?.a | on_device.o | -uf?) ;; main.o) words+=(main.o $REAL) ;; *) words+=("$word") ;; esac; done"#;
        project.write("draft", format!("#!/bin/bash\n{script}\nexec {linker} \"${{words[@]}}\"\n"));
        project.sh(&format!("install draft lying-{linker}"));
        let mut corrected = 0;
        for _ in 0..lines {
            let (claimed, real) = (libraries(&mut rng).replace("-u", "-Wl,-u"), libraries(&mut rng));
            let link =
                format!("REAL='{real}' {OPENMP} -B$SHIMS main.o {claimed} -Wl,--fatlink-linker=./lying-{linker}");
            let outcome = project.ok(&format!("{link},--fatlink-explain -o app; ./app"));
            let (on_host, on_device) = outcome.stdout.trim().split_once(' ').unwrap();
            assert_eq!(on_host, on_device, "{link}\n{}", outcome.stderr);
            corrected += usize::from(outcome.stderr.contains("linking again"));
        }
        assert!(corrected > 0, "no forecast was wrong for {linker}");
    }
}
