//! Which NVIDIA GPU takes which cubin, by fatlink's rules and by nvlink's, for all pairs.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::Project;

const CUDA_12: &str = "$CUDA/bin";
const CUDA_13: &str = "$DEPS/cuda135/nvidia/cu13/bin";

/// Every target that the toolkit knows, such as `90a`, each with a cubin of that name.
fn cubins(project: &Project, tools: &str, ptx_version: &str) -> Vec<String> {
    let targets = project.sh(&format!(
        r#"for t in $({tools}/ptxas --help | sed -n '/^--gpu-name/,/Default/p' | grep -o 'sm_[0-9]\+[af]\?' | cut -c 4- | sort -uV); do
             printf ".version {ptx_version}\n.target sm_$t\n.address_size 64\n.visible .entry k() {{ ret; }}\n" >k.ptx
             {tools}/ptxas -c -arch sm_$t k.ptx -o $t.cubin; echo $t
           done"#
    ));
    targets.lines().map(str::to_owned).collect()
}

/// The pairs of cubin and GPU on which the two disagree.
fn disagreements(project: &Project, tools: &str, release: &str, cubins: &[String], targets: &[String]) -> Vec<String> {
    // A real GPU takes the code that is specific to it, so nvlink is asked about the target with `a`, if there is one.
    let gpus: Vec<&String> = targets.iter().filter(|target| !target.ends_with(['a', 'f'])).collect();
    let exact =
        |gpu: &&String| Some(format!("{gpu}a")).filter(|exact| targets.contains(exact)).unwrap_or(gpu.to_string());
    let exact_gpus = gpus.iter().map(exact).collect::<Vec<String>>().join(" ");
    let list = gpus.iter().map(|gpu| format!("sm_{gpu}")).collect::<Vec<String>>().join(",");
    let mut found = Vec::new();
    for cubin in cubins {
        let linked = project.sh(&format!(
            "for g in {exact_gpus}; do {tools}/nvlink -arch sm_$g {cubin}.cubin -o out 2>/dev/null && grep -q text.k out && echo sm_${{g%a}}; done; true"
        ));
        let verdict = project.run(&format!(
            "$FATLINK pack --image file={cubin}.cubin,arch=sm_{cubin} -o k.fatbin; $FATLINK verify k.fatbin --json --gpu {list} --driver {release}"
        ));
        let verdict: Value = serde_json::from_str(&verdict.stdout).unwrap();
        let served: BTreeSet<&str> =
            verdict["files"][0]["choices"].as_array().unwrap().iter().map(|it| it["gpu"].as_str().unwrap()).collect();
        assert!(!served.is_empty(), "{cubin} serves nothing");
        found.extend(served.symmetric_difference(&linked.lines().collect()).map(|gpu| format!("{cubin} on {gpu}")));
    }
    found
}

#[test]
fn the_rules_before_cuda_13_2_are_those_of_nvlink_12_9() {
    let project = Project::new();
    let targets = cubins(&project, CUDA_12, "8.8");
    // This nvlink overlooks that one suffix. ptxas 12.9 and all later tools refuse the pair.
    assert_eq!(disagreements(&project, CUDA_12, "12.9", &targets, &targets), ["120a on sm_121"]);
}

#[test]
fn the_rules_since_cuda_13_2_are_those_of_nvlink_13_5() {
    let project = Project::new();
    let mut all = cubins(&project, CUDA_12, "8.8");
    all.retain(|target| target.starts_with("101"));
    let targets = cubins(&project, CUDA_13, "9.5");
    all.extend(targets.iter().cloned());
    assert_eq!(disagreements(&project, CUDA_13, "13.5", &all, &targets), [""; 0]);
}
