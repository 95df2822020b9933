//! Through a series of edits, generated programs print the same after an incremental link as after a whole one, and
//! their kernels need no more of the GPU.
//!
//! `INCREMENTAL_SEEDS=100..160` runs other seeds.

use std::{env, ops::Range};

use super::{
    GPU_LINK, code,
    generator::{Device, MOST_UNITS, Program},
    kernels, part_count,
    pointers::ZERO_COUNTS,
};
use crate::support::{CUDA, HIP, HIP_RUNTIME, OPENMP, Project, SIMULATED_GPUS, on_gpu};

const EDITS: usize = 2;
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
    let (compile, link, run) = match device {
        Device::Cpu => {
            let clang = format!("{OPENMP} --driver-mode=g++ -foffload-lto -fPIC");
            (clang.clone(), format!("{clang} -O2 -B $SHIMS -fuse-ld=lld main.o unit*.o"), Some(String::new()))
        }
        Device::Amd(gpu) => {
            // clang's HIP driver asks for 8 partitions, and no other driver for any.
            let partitions = format!("-Xlinker -Xoffload={gpu},--lto-partitions={}", [8, 1][seed / 2 % 2]);
            let link = format!("FATLINK_LINKER=lld gcc -B $SHIMS main.o unit*.o {HIP_RUNTIME} {partitions}");
            (format!("{HIP} --offload-arch={gpu}"), link, Some(on_gpu(gpu, "")))
        }
        Device::Nvidia => (format!("{CUDA} -foffload-lto --offload-arch=sm_80"), format!("{GPU_LINK} unit*.o"), None),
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
    for step in 0..=EDITS {
        let mut linked = link_whole(&program);
        // A whole link refuses an exported function with shared memory once all its calls are inlined. Take the cure.
        if linked.stderr.contains("uses shared memory that no kernel") {
            program.hide_symbols();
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
        }
        if device != Device::Cpu {
            compare_code(project, device).map_err(|difference| format!("{context}{difference}"))?;
        }
        // A mistake that the link notices itself must not hide behind the whole program.
        let mut fallbacks = explanation.lines().filter(|line| line.contains("is linked whole"));
        assert!(fallbacks.all(|line| line.ends_with("it is too small to gain from parts")), "{context}");
        cut += usize::from(part_count(&explanation) > 1);
        program.edit();
    }
    project.sh(&format!("FATLINK_CACHE=off {in_parts} -Wl,--fatlink-jobs=1 -o cold"));
    assert!(project.read("cold") == project.read("parts"), "{device:?}, seed {seed}: the cache changed the output");
    Ok(cut)
}

/// Compares the code for a GPU with a whole link's, since a kernel that runs well may yet be slower or harder to launch.
fn compare_code(project: &Project, device: Device) -> Result<(), String> {
    // ptxas may allocate registers differently for the same PTX. The GPU hands them out in blocks of eight.
    let block = if device == Device::Nvidia { 8 } else { 1 };
    let blocks = |registers: &serde_json::Value| registers.as_u64().map(|count| count.div_ceil(block));
    for (parts, whole) in kernels(project, "parts").iter().zip(kernels(project, "whole")) {
        // For an indirect call, a whole link also counts the registers of functions that no pointer leads to.
        let registers = ["registers", "accumulation_registers", "scalar_registers"];
        let needs_more = registers.iter().any(|&figure| blocks(&parts[figure]) > blocks(&whole[figure]));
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
    let check = |seed| check(&Project::with_shims(), device(seed), seed, "").unwrap_or_else(|fault| panic!("{fault}"));
    let (cut, links): (usize, _) = (seeds.clone().map(check).sum(), seeds.len() * (EDITS + 1));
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
    assert!(fault.as_ref().is_some_and(|fault| fault.contains("vector registers but uses")), "{fault:?}");
}
