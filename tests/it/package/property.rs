//! Random sets of images and random lists of GPUs. After `prune`, each chosen GPU must get all that it got before.
//!
//! For NVIDIA the oracle is written out here, and shares nothing with fatlink. For AMD it is ROCm's own runtime.

use std::collections::BTreeSet;

use fatlink::{
    ErrorKind, ImageFormat, inspect,
    package::{self, Input, PackOptions, PruneOptions},
};

use crate::support::{HIP_RUNTIME, Project, on_gpu};

const NVIDIA_CASES: u64 = 400;
const AMD_CASES: u64 = 40;

/// The targets of the images, and the GPUs that a list may name.
const CODES: [&str; 13] = ["75", "80", "86", "87", "90", "90a", "100", "100f", "100a", "101", "103a", "120", "120f"];
const GPUS: [u32; 11] = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121];
const FUTURE_GPU: u32 = 200;

/// The cubins that each GPU runs, best first, with a `?` after those that it runs only from CUDA 13.2 on.
fn cubins_for(gpu: u32) -> &'static [&'static str] {
    match gpu {
        75 => &["75"],
        80 => &["80"],
        86 => &["86", "80"],
        87 => &["87", "86?", "80?"],
        89 => &["87?", "86", "80"],
        90 => &["90a", "90"],
        100 => &["100a", "100f", "100"],
        103 => &["103a", "100f", "100"],
        110 => &["101?"],
        120 | 121 => &["120f", "120"],
        _ => &[],
    }
}

#[derive(Clone, PartialEq)]
struct Image {
    code: String,
    is_ptx: bool,
    names: BTreeSet<&'static str>,
}

/// The names that a fat binary may define. An image that has the first is told by its bytes.
const NAMES: [&str; 3] = ["common_kernel", "extra_kernel", "extra_variable"];

/// Reads fatbins that lie end to end, and that are not compressed.
fn read_fatbins(mut bytes: &[u8]) -> Vec<Vec<Image>> {
    let number = |bytes: &[u8], at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize;
    let mut fatbins = Vec::new();
    while let Some(start) = bytes.iter().position(|&byte| byte != 0) {
        let (mut entries, rest) = bytes[start + 16..].split_at(number(bytes, start + 8));
        let images: &mut Vec<Image> = fatbins.push_mut(Vec::new());
        while !entries.is_empty() {
            let (entry, others) = entries.split_at(number(entries, 4) + number(entries, 8));
            let suffix = ["", "a", "f"][number(entry, 40) >> 20 & 3];
            let names =
                NAMES.into_iter().filter(|name| entry.windows(name.len()).any(|bytes| bytes == name.as_bytes()));
            images.push(Image {
                code: format!("{}{suffix}", number(entry, 28)),
                is_ptx: entry[0] == 1,
                names: names.collect(),
            });
            entries = others;
        }
        bytes = rest;
    }
    fatbins
}

/// The image that the driver loads.
fn loaded(fatbin: &[Image], gpu: u32, is_new_driver: bool) -> Option<&Image> {
    let cubins = cubins_for(gpu).iter().filter(|code| is_new_driver || !code.ends_with('?'));
    let mut cubins =
        cubins.filter_map(|code| fatbin.iter().find(|image| !image.is_ptx && image.code == code.trim_end_matches('?')));
    let number = |image: &Image| image.code.trim_end_matches(['a', 'f']).parse::<u32>().unwrap();
    let compiles = |image: &&Image| match image.code.chars().last() {
        Some('a' | 'f') => cubins_for(gpu).contains(&&*image.code),
        _ => number(image) <= gpu,
    };
    let suffix_rank = |image: &Image| ["f", "a"].iter().position(|suffix| image.code.ends_with(suffix));
    // From CUDA 13.2 on, 101 is another name for 110.
    let rank =
        |image: &&Image| (if is_new_driver && number(image) == 101 { 110 } else { number(image) }, suffix_rank(image));
    cubins.next().or_else(|| fatbin.iter().filter(|image| image.is_ptx).filter(compiles).max_by_key(rank))
}

/// A GPU that a list stands for.
struct Chosen {
    gpu: u32,
    /// Whether the list names it, and not a group that it is in.
    is_named: bool,
    keeps_machine_code: bool,
}

/// One name, and the GPUs that it stands for.
fn random_name(random: &mut fastrand::Rng) -> (String, Vec<Chosen>) {
    let gpu = GPUS[random.usize(..GPUS.len())];
    let named = |keeps_machine_code| Chosen { gpu, is_named: true, keeps_machine_code };
    let group = |is_member: &dyn Fn(u32) -> bool, keeps_machine_code| {
        let members = GPUS.into_iter().chain([FUTURE_GPU]).filter(|&gpu| is_member(gpu));
        members.map(|gpu| Chosen { gpu, is_named: false, keeps_machine_code }).collect::<Vec<Chosen>>()
    };
    match random.u8(..6) {
        0 => (format!("sm_{gpu}"), vec![named(true)]),
        1 => (format!("{}.{}", gpu / 10, gpu % 10), vec![named(true)]),
        2 => (format!("compute_{gpu}"), vec![named(false)]),
        3 => (format!("sm_{}?", gpu / 10), group(&|other| other / 10 == gpu / 10, true)),
        4 => ("ampere".to_owned(), group(&|other| [80, 86, 87].contains(&other), true)),
        _ => {
            let mut gpus = group(&|other| other > gpu, false);
            gpus.push(named(true));
            (format!("{}.{}+PTX", gpu / 10, gpu % 10), gpus)
        }
    }
}

fn pack(project: &Project, inputs: &[Input], file: &str) -> Vec<u8> {
    package::pack(inputs, &project.path(file), &PackOptions::default()).unwrap();
    project.read(file)
}

#[test]
fn nvidia_gpus_lose_nothing() {
    let project = Project::new();
    for code in CODES {
        let extras = ["", ".visible .entry extra_kernel() { ret; }", ".visible .global .u32 extra_variable;"];
        for (variant, extra) in extras.into_iter().enumerate() {
            let head = format!(".version 8.8\n.target sm_{code}\n.address_size 64");
            project.write(
                &format!("{code}-{variant}.ptx"),
                format!("{head}\n.visible .entry common_kernel() {{ ret; }}\n{extra}\n"),
            );
        }
    }
    project.sh("for f in *.ptx; do $CUDA/bin/ptxas -arch sm_${f%-*} $f -o ${f%.ptx}.cubin; done");

    let (mut pruned, mut refused_losses) = (0, 0);
    for seed in 0..NVIDIA_CASES {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut bytes = Vec::new();
        for _ in 0..random.usize(1..4) {
            let mut inputs = Vec::new();
            for (code, extension, chance) in CODES.into_iter().flat_map(|code| [(code, "cubin", 3), (code, "ptx", 7)]) {
                let variant = if random.u8(..4) == 0 { random.u8(1..3) } else { 0 };
                let mut input = Input::new(project.path(&format!("{code}-{variant}.{extension}")));
                input.arch = Some(format!("sm_{code}"));
                if random.u8(..chance) == 0 || (inputs.is_empty() && code == "120f") {
                    inputs.push(input);
                }
            }
            random.shuffle(&mut inputs);
            bytes.extend(pack(&project, &inputs, "one.fatbin"));
        }
        project.write("all", &bytes);
        let (names, chosen): (Vec<String>, Vec<Vec<Chosen>>) =
            (0..random.usize(1..4)).map(|_| random_name(random)).unzip();
        let mut options = PruneOptions::default();
        options.keep = vec![names.join([",", ";", " ", "\r\n"][random.usize(..4)])];
        options.formats.extend([ImageFormat::Cubin, ImageFormat::Ptx].get(random.usize(..8)));
        let case = format!("seed {seed}: {:?} {:?}", options.keep, options.formats);

        let outcome = package::prune(&project.path("all"), &project.path("all"), &options);
        let before = read_fatbins(&bytes);
        if let Err(error) = outcome {
            assert!(error.kind() == ErrorKind::Check && project.read("all") == bytes, "{case}: {error}");
            let has_code = |gpu| before.iter().any(|fatbin| loaded(fatbin, gpu, true).is_some());
            let all_have_code = chosen
                .iter()
                .all(|gpus| gpus.iter().all(|it| !it.is_named || (has_code(it.gpu) && it.keeps_machine_code)))
                && chosen.iter().flatten().any(|it| has_code(it.gpu));
            assert!(!all_have_code || !options.formats.is_empty(), "{case} was refused: {error}");
            refused_losses += usize::from(error.to_string().contains("would lose"));
            continue;
        }
        let after = read_fatbins(&project.read("all"));
        assert_eq!(before.len(), after.len(), "{case}");
        pruned += usize::from(before != after);
        for (&Chosen { gpu, keeps_machine_code, .. }, is_new_driver) in
            chosen.iter().flatten().flat_map(|it| [(it, false), (it, true)])
        {
            for (before, after) in before.iter().zip(&after) {
                let Some(had) = loaded(before, gpu, is_new_driver) else { continue };
                let has =
                    loaded(after, gpu, is_new_driver).unwrap_or_else(|| panic!("{case}: sm_{gpu} lost its image"));
                assert!(had.names.is_subset(&has.names), "{case}: sm_{gpu} lost a name");
                let may_get_ptx = had.is_ptx || !keeps_machine_code || options.formats == [ImageFormat::Ptx];
                assert!(may_get_ptx || !has.is_ptx, "{case}: sm_{gpu} lost its machine code");
            }
        }
    }
    assert!(pruned > 200 && refused_losses > 20, "{pruned} files were pruned, and {refused_losses} losses refused");
}

/// Loads each bundle that is named, and prints the number that its variable holds, or 0 if it cannot be loaded.
const LOADER: &str = r#"
#include <stdio.h>
#include <stdlib.h>
int hipInit(int), hipModuleLoadData(void **, void *), hipModuleGetGlobal(void **, long *, void *, const char *);
int hipMemcpyDtoH(void *, void *, long);
int main(int count, char **files) {
  hipInit(0);
  for (int index = 1; index < count; index++) {
    void *module, *variable, *bundle = aligned_alloc(4096, 1 << 20); long size; int number = 0;
    fread(bundle, 1, 1 << 20, fopen(files[index], "rb"));
    if (!hipModuleLoadData(&module, bundle) && !hipModuleGetGlobal(&variable, &size, module, "number"))
      hipMemcpyDtoH(&number, variable, 4);
    printf("%d ", number);
  }
}"#;

/// One bundle may hold only targets from one of these sets for a processor. ROCm 6.3 loads no generic processor.
const GFX942_SETS: [&[&str]; 4] = [
    &["gfx942"],
    &["gfx942:xnack+", "gfx942:xnack-"],
    &["gfx942:sramecc+", "gfx942:sramecc-"],
    &["gfx942:sramecc+:xnack+", "gfx942:sramecc+:xnack-", "gfx942:sramecc-:xnack+", "gfx942:sramecc-:xnack-"],
];
/// The bit of the driver's capabilities that says that SRAM ECC is on.
const SRAM_ECC_CAPABILITY: u32 = 1 << 26;

#[test]
fn amd_gpus_lose_nothing_and_load_what_verify_says() {
    let project = Project::new();
    let targets: Vec<&str> = GFX942_SETS.concat().into_iter().chain(["gfx1100", "gfx90a"]).collect();
    project.write("k.hip", "__device__ int number = NUMBER;\nextern \"C\" __global__ void k(int *p) { *p = number; }");
    project.write("load.c", LOADER);
    project.sh(&format!(
        "gcc load.c {HIP_RUNTIME} -o load; n=0
         for target in {}; do n=$((n + 1))
           clang-22 {} -DNUMBER=$n --offload-arch=$target --offload-device-only --no-gpu-bundle-output k.hip -o $target
         done",
        targets.join(" "),
        super::HIP_FLAGS
    ));

    let names = ["gfx942", "mi300x:xnack+", "gfx942:sramecc-", "gfx942:sramecc+:xnack-", "gfx1100", "gfx94*", "cdna2"];
    let mut lists = Vec::new();
    for seed in 0..AMD_CASES {
        let random = &mut fastrand::Rng::with_seed(seed);
        let present =
            GFX942_SETS[random.usize(..4)].iter().chain(&["gfx1100"]).filter(|_| random.u8(..3) > 0).chain(&["gfx90a"]);
        let mut inputs: Vec<Input> = present.map(|target| Input::new(project.path(target))).collect();
        random.shuffle(&mut inputs);
        let bytes = pack(&project, &inputs, &format!("{seed}.hipfb"));
        let mut options = PruneOptions::default();
        options.keep = random.choose_multiple(names.map(str::to_owned), 2);
        if package::prune(&project.path(&format!("{seed}.hipfb")), &project.path(&format!("{seed}.small")), &options)
            .is_err()
        {
            project.write(&format!("{seed}.small"), bytes);
        }
        lists.push(options.keep);
    }

    let settings =
        [(true, false), (true, true), (false, false), (false, true)].map(|(sramecc, xnack)| ("gfx942", sramecc, xnack));
    let mut losses_of_others = 0;
    for (processor, sramecc, xnack) in settings.into_iter().chain([("gfx1100", false, false)]) {
        let capability = if sramecc { SRAM_ECC_CAPABILITY } else { 0 };
        project.write(
            "machine",
            format!(
                "cp -r $SIM_TOPOLOGY/. topology; old=$(sed -n 's/^capability //p' topology/nodes/1/properties)
             sed -i \"s/^capability .*/capability $((old | {capability}))/\" topology/nodes/1/properties
             SIM_TOPOLOGY=topology HSA_XNACK={} LD_PRELOAD=$PRELOAD exec ./load \"$@\"",
                u8::from(xnack)
            ),
        );
        let files = format!("{{0..{}}}.{{hipfb,small}}", AMD_CASES - 1);
        let printed =
            project.sh(&on_gpu(processor, &format!("bash -c 'PRELOAD=$LD_PRELOAD LD_PRELOAD= bash machine {files}'")));
        let numbers: Vec<usize> = printed.split(' ').map(|number| number.parse().unwrap()).collect();

        let sign = |is_on| if is_on { '+' } else { '-' };
        let features = format!(":sramecc{}:xnack{}", sign(sramecc), sign(xnack));
        let gpu = if processor == "gfx942" { format!("gfx942{features}") } else { processor.to_owned() };
        let is_chosen_by = |name: &String| match &**name {
            "gfx1100" | "cdna2" => name == processor,
            _ => processor == "gfx942" && name.split(':').skip(1).all(|feature| features.contains(feature)),
        };
        for (seed, (&[before, after], list)) in numbers.as_chunks().0.iter().zip(&lists).enumerate() {
            let verdict =
                inspect::verify(project.path(&format!("{seed}.hipfb")), &inspect::Checks::default().gpu(&gpu)).unwrap();
            let foreseen = verdict.choices.first().map(|choice| &*choice.target);
            assert_eq!(foreseen, before.checked_sub(1).map(|index| targets[index]), "seed {seed} on {gpu}");
            if list.iter().any(is_chosen_by) {
                assert_eq!(after, before, "seed {seed} on {gpu}, pruned for {list:?}");
            }
            losses_of_others += usize::from(after != before);
        }
    }
    assert!(losses_of_others > 10, "only {losses_of_others} images that a GPU loads were dropped");
}
