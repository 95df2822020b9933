//! Through a series of edits, generated programs print the same after an incremental link as after a whole one, and
//! their kernels need no more of the GPU.
//!
//! `INCREMENTAL_SEEDS=100..160` runs other seeds. With `INCREMENTAL_EDITS=0`, each takes a third of the time.

use std::{env, ops::Range};

use super::{
    GPU_LINK, code,
    generator::{Device, MOST_UNITS, Program},
    kernels, part_count,
    pointers::ZERO_COUNTS,
};
use crate::support::{CUDA, HIP, HIP_RUNTIME, OPENMP, Outcome, Project, SIMULATED_GPUS, instructions_run, on_gpu};

/// The device memory that kernels leave their result in. Unoptimised recursion needs more than the default stack.
const HIP_HOST: &str =
    "int hipMalloc(long **, long), hipMemcpy(long *, long *, long, int), hipDeviceSetLimit(int, long);
long *cell(void) { static long *cell; if (!cell) hipDeviceSetLimit(0, 4096), hipMalloc(&cell, 8); return cell; }
long result(void) { long value; if (hipMemcpy(&value, cell(), 8, 2)) __builtin_trap(); return value; }\n";

fn seeds(default: Range<usize>) -> Range<usize> {
    let Ok(range) = env::var("INCREMENTAL_SEEDS") else { return default };
    let (first, end) = range.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

fn edits() -> usize {
    env::var("INCREMENTAL_EDITS").map_or(2, |count| count.parse().unwrap())
}

fn amd(seed: usize) -> Device {
    Device::Amd(SIMULATED_GPUS[seed % 2])
}

/// Runs every unit that there is, in three rounds.
fn write_main(project: &Project, device: Device) {
    let declarations: String = (0..MOST_UNITS).map(|n| format!("__attribute__((weak)) long run{n}(long);\n")).collect();
    let calls: String =
        (0..MOST_UNITS).map(|n| format!("if (run{n}) printf(\"%ld\\n\", run{n}(i + {n}));\n")).collect();
    let main = format!("int main(void) {{ for (int i = 0; i < 3; i++) {{ {calls} }} }}");
    let host = if device == Device::Cpu { "" } else { HIP_HOST };
    project.write("main.c", format!("int printf(const char *, ...);\n{host}{declarations}{main}"));
    project.sh("gcc -fPIC -c main.c");
}

/// Gives how many of its links were made in parts, or what went wrong. `options` are for the links in parts.
fn check(project: &Project, device: Device, seed: usize, options: &str) -> Result<usize, String> {
    write_main(project, device);
    let level = [2, 3, 2, 1, 3][seed / 4 % 5];
    let (compile, link, run) = match device {
        Device::Cpu => {
            let clang = format!("{OPENMP} --driver-mode=g++ -foffload-lto -fPIC");
            (clang.clone(), format!("{clang} -O{level} -B $SHIMS -fuse-ld=lld main.o unit*.o"), Some(String::new()))
        }
        // `scripts/check-versions newest` makes this folder. Its linker has no partitions and one level.
        Device::Amd(gpu) if let Ok(llvm) = env::var("NEWEST_LLVM") => {
            let link = format!("FATLINK_LLVM_DIR={llvm} gcc -B $SHIMS main.o unit*.o {HIP_RUNTIME}");
            let compile =
                format!("{} -B $SHIMS --offload-arch={gpu}", HIP.replace("clang-22", "$DEPS/clang23/bin/clang-23"));
            (compile, link, Some(on_gpu(gpu, "env SIM_COUNT=1")))
        }
        Device::Amd(gpu) => {
            // clang's HIP driver asks for 8 partitions, and no other driver for any.
            let partitions = [8, 1][seed / 2 % 2];
            let lto = format!("-Xlinker -Xoffload={gpu},--lto-partitions={partitions},--lto-O{level}");
            let link = format!("FATLINK_LINKER=lld gcc -B $SHIMS main.o unit*.o {HIP_RUNTIME} {lto}");
            (format!("{HIP} --offload-arch={gpu}"), link, Some(on_gpu(gpu, "env SIM_COUNT=1")))
        }
        Device::Nvidia => {
            (format!("{CUDA} -foffload-lto --offload-arch=sm_80"), format!("{GPU_LINK} -O{level} unit*.o"), None)
        }
    };
    // These programs are small, so most are cut as far as a large one would be.
    let part_size = [800, 20, 0][seed % 3];
    let in_parts = format!("{options} {link} -Wl,--fatlink-incremental,--fatlink-part-size={part_size}");
    let (mut program, mut compiled, mut cut) = (Program::new(device, seed), Vec::new(), 0);
    let mut link_whole = |program: &Program| {
        let sources = program.sources();
        for (index, source @ (text, flags)) in sources.iter().enumerate() {
            if compiled.get(index) != Some(source) {
                project.write(&format!("unit{index}.cpp"), text);
                project.sh(&format!("{compile} {flags} -c unit{index}.cpp"));
            }
        }
        compiled = sources;
        if device == Device::Nvidia {
            // ptxas would write their times and sizes into the debug data.
            project.sh("rm -f unit*.cpp");
        }
        project.run(&format!("{link} -o whole"))
    };
    for step in 0..=edits() {
        let mut linked = link_whole(&program);
        // A whole link refuses an exported function with shared memory once all its calls are inlined. Take the cure.
        if linked.stderr.contains("uses shared memory that no kernel") {
            program.hide_symbols();
            linked = link_whole(&program);
        }
        // LLVM crashes if it puts an alias of a variable and the variable into different partitions.
        if linked.stderr.contains("Alias must point to a definition") {
            program.remove_aliases();
            linked = link_whole(&program);
        }
        // ptxas refuses a kernel whose launch bound leaves too few registers for an exported function that it calls.
        if linked.stderr.contains("with max regcount of") {
            program.lower_launch_bounds();
            linked = link_whole(&program);
        }

        let explanation = project.ok(&format!("{in_parts} -Wl,--fatlink-explain -o parts")).stderr;
        let context = format!("{device:?}, seed {seed}, after {step} edits\n{explanation}");
        assert_eq!(linked.status, Some(0), "{context}{linked:?}");
        if let Some(run) = &run {
            let parts = project.run(&format!("{run} ./parts"));
            let whole = project.run(&format!("{run} ./whole"));
            assert_eq!(whole.status, Some(0), "{context}{whole:?}");
            if (parts.status, &parts.stdout) != (whole.status, &whole.stdout) {
                return Err(format!("{context}{parts:?}\n{whole:?}"));
            }
            if device != Device::Cpu {
                compare_instructions_run(&parts, &whole).map_err(|difference| format!("{context}{difference}"))?;
            }
        }
        if device != Device::Cpu {
            compare_code(project, device).map_err(|difference| format!("{context}{difference}"))?;
        }
        // A mistake that the link notices itself must not hide behind the whole program.
        let mut fallbacks = explanation.lines().filter(|line| line.contains("is linked whole"));
        let is_expected =
            |line: &str| line.contains("it is too small") || line.contains("LTO below -O2 has not folded");
        assert!(fallbacks.all(is_expected), "{context}");
        cut += usize::from(part_count(&explanation) > 1);
        program.edit();
    }
    if edits() > 0 {
        project.sh(&format!("FATLINK_CACHE=off {in_parts} -Wl,--fatlink-jobs=1 -o cold"));
        assert!(project.read("cold") == project.read("parts"), "{device:?}, seed {seed}: the cache changed the output");
    }
    Ok(cut)
}

/// Compares two runs on the simulator, launch by launch.
fn compare_instructions_run(parts: &Outcome, whole: &Outcome) -> Result<(), String> {
    let (parts, whole) = (instructions_run(parts, 1), instructions_run(whole, 1));
    assert!(!whole.is_empty() && parts.len() == whole.len(), "the launches differ: {parts:?}, {whole:?}");
    match parts.iter().zip(whole).find(|&(parts, whole)| 100 * parts > 102 * whole) {
        Some((parts, whole)) => Err(format!("a launch runs {parts} instructions, and {whole} after a whole link")),
        None => Ok(()),
    }
}

/// Compares the code for a GPU with a whole link's, since a kernel that runs well may yet be slower or harder to launch.
fn compare_code(project: &Project, device: Device) -> Result<(), String> {
    for (parts, whole) in kernels(project, "parts").iter().zip(kernels(project, "whole")) {
        // For an indirect call, a whole link also counts the registers of functions that no pointer leads to.
        let registers = ["registers", "accumulation_registers", "scalar_registers"];
        let needs_more = registers.iter().any(|&figure| parts[figure].as_u64() > whole[figure].as_u64());
        let others = ["symbol", "stack", "shared_memory", "spills", "scalar_spills"];
        if needs_more || others.iter().any(|&figure| parts[figure] != whole[figure]) {
            return Err(format!("a kernel's figures differ:\n{parts}\n{whole}"));
        }
    }
    let (count, longer) = code::longer_functions(project, "parts", "whole");
    if count == 0 || !longer.is_empty() {
        return Err(format!("of {count} functions, these are longer: {longer:?}"));
    }
    let dynamic_stacks = |file| {
        let notes = project.sh(&format!("$FATLINK extract {file} -o - | $LLVM/llvm-readelf --notes -"));
        notes.matches(".uses_dynamic_stack: true").count()
    };
    if device != Device::Nvidia && dynamic_stacks("parts") != dynamic_stacks("whole") {
        return Err("other kernels have a dynamic stack".to_owned());
    }
    Ok(())
}

fn check_seeds(seeds: Range<usize>, device: fn(usize) -> Device) {
    let mut cut = 0;
    let mut faulty = Vec::new();
    for seed in seeds.clone() {
        match check(&Project::with_shims(), device(seed), seed, "") {
            Ok(count) => cut += count,
            Err(fault) => {
                println!("{fault}");
                faulty.push(seed);
            }
        }
    }
    assert!(faulty.is_empty(), "these seeds break the contract: {faulty:?}");
    let links = seeds.len() * (edits() + 1);
    println!("{cut} of {links} links were made in parts");
    assert!(cut * 2 > links, "only {cut} of {links} links were made in parts");
}

#[test]
fn programs_on_the_cpu_device_behave_as_when_linked_whole() {
    check_seeds(seeds(0..3), |_| Device::Cpu);
}

#[test]
fn programs_on_the_simulated_gpus_behave_as_when_linked_whole() {
    check_seeds(seeds(0..3), amd);
}

#[test]
fn programs_for_nvidia_need_no_more_than_when_linked_whole() {
    check_seeds(seeds(2..3), |_| Device::Nvidia);
}

#[test]
fn without_the_counting_of_registers_the_simulator_stops_a_program() {
    let fault = (0..3).find_map(|seed| {
        let project = Project::with_shims();
        let options = project.device_linker_script(ZERO_COUNTS);
        check(&project, amd(seed), seed, &options).err()
    });
    assert!(fault.as_ref().is_some_and(|fault| fault.contains("registers but uses")), "{fault:?}");
}
