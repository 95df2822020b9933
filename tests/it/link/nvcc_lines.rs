//! nvcc's own command lines: on a link that it drives, and given to `fatlink dlink`.

use std::collections::BTreeMap;

use super::{
    nvcc::{CALLEE, CALLER},
    *,
};
use crate::support::*;

const NVCC: &str = "$CUDA/bin/nvcc -ccbin g++ -arch=sm_80";
const DLINK: &str = "FATLINK_CUDA_PATH=$CUDA $FATLINK dlink -arch=sm_80";
const BOTH: &str = "-gencode 'arch=compute_80,code=[sm_80,lto_80]'";

/// A callee that needs over 24 registers, so that a limit shows in its code.
const GREEDY: &str = "__device__ float data[64];
    __device__ int f(int x) { float v[40], s = 0;
      _Pragma(\"unroll\") for (int i = 0; i < 40; i++) v[i] = ((volatile float *)data)[i + x];
      _Pragma(\"unroll\") for (int i = 0; i < 40; i++) s = s * v[39 - i] + v[i];
      return s; }
    __global__ void unused(int *p) { *p = 1; }";

/// `a.o` and `f.o`, each with a cubin and LTO-IR.
fn compiled() -> Project {
    let project = Project::recording(&["a"]);
    let compile = format!("$CUDA/bin/nvcc -ccbin g++ -Xcompiler -fPIC {BOTH} -dc a.cu f.cu");
    project.compile_once(&[("a.cu", CALLER), ("f.cu", GREEDY)], &compile);
    project
}

#[test]
fn a_link_that_nvcc_drives_keeps_its_options() {
    let project = compiled();
    let inputs = "-cudart shared main.o a.o f.o recorder.o";
    let ours = format!("{NVCC} -nodlink -Xcompiler -B$SHIMS {inputs} -o app");
    project.write("options", "-dlto\n-optf limit\n");
    project.write("limit", "-maxrregcount 24\n");
    project.sh(&format!("{NVCC} -dlto -maxrregcount=24 {inputs} -o limited; {NVCC} -dlto {inputs} -o free"));
    assert_eq!(project.run("$FATLINK diff --exit-code free limited").status, Some(1));
    for (link, same) in [
        (format!("{ours} -Xlinker -Xoffload=:sm_80:--dlto"), "free"),
        (format!("{ours} --options-file options"), "limited"),
        (format!("NVCC_APPEND_FLAGS='-dlto -Xnvlink -w,-maxrregcount=24' {ours}"), "limited"),
        (
            "FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS -Xlinker '--fatlink-nvcc-flags=-O2 -dlto -maxrregcount=24 -Xnvlink -ignore-host-info' \
             main.o a.o f.o recorder.o -o app"
                .to_owned(),
            "limited",
        ),
    ] {
        project.sh(&format!("{link}; $FATLINK diff --exit-code {same} app"));
    }
    assert_mentions(&project.fails(&format!("{ours} -Xlinker -Xoffload=sm_80,--dlto")), &["-Xoffload=:sm_80:--dlto"]);
    assert_mentions(&project.fails(&format!("{ours} -reloc-ptx")), &["--relocatable-ptx", "help:"]);
    let with_lost_file = format!("{ours} -Xlinker --fatlink-nvcc-flags=-optf=gone");
    assert_mentions(&project.fails(&with_lost_file), &["cannot read --options-file=gone"]);

    project.sh(&format!(
        "{ours} -dlto -DSECRET -Xlinker --fatlink-reproduce=case.tar; $FATLINK diff --exit-code free app"
    ));
    let flags = project.sh("tar xOf case.tar | grep -a FATLINK_NVCC_FLAGS");
    assert!(flags.contains("--dlink-time-opt") && !flags.contains("SECRET"), "{flags}");
}

#[test]
fn the_guides_flag_keeps_an_unused_kernel_when_nvcc_links() {
    let project = Project::with_shims();
    let source = "__global__ void k() {} __global__ void unused() {} int main() { k<<<1, 1>>>(); }";
    project.compile_once(&[("k.cu", source)], &format!("{NVCC} -dc k.cu"));
    let guide = std::fs::read_to_string(repo("docs/guides/missing-kernels.md")).unwrap();
    let flag = guide.split('`').find(|code| code.contains("ignore-host-info")).unwrap();
    let unused_after = |flags: &str| {
        project.sh(&format!(
            "{NVCC} -nodlink -Xcompiler -B$SHIMS -cudart shared k.o {flags} -o app
             $FATLINK inspect app --top 1 --name unused"
        ))
    };
    assert_mentions(&unused_after(""), &["No kernel was found"]);
    assert_mentions(&unused_after(flag), &["unused()"]);
}

/// Each option of `nvcc --help`, with a value that nvcc accepts if it takes one.
fn options_of(project: &Project, toolkit: &str) -> BTreeMap<String, String> {
    let table = std::fs::read_to_string(repo("src/link/nvcc/options.txt")).unwrap();
    let help = project.sh(&format!("{toolkit}/bin/nvcc --help"));
    let option = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let name = words[0].trim_start_matches('-').to_owned();
        let row = table.lines().find(|row| row.starts_with(&format!("{name} ")));
        let takes_value = row.unwrap_or_else(|| panic!("--{name} is not in the table")).ends_with('=');
        assert!(takes_value || !line.contains(['<', '{', '[']), "--{name} takes a value");
        let value = match name.as_str() {
            _ if !takes_value => "",
            "maxrregcount" => "24",
            "ptxas-options" => "-O1",
            "nvlink-options" => "-lto,-use-host-info,-Xptxas=-O1",
            "Werror" => "all-warnings",
            "compress-mode" => "size",
            "cudadevrt" => "none",
            "Ofast-compile" => "max",
            "dopt" => "on",
            "host-linker-script" => "use-lcs",
            "fdevice-sanitize" => "memcheck",
            "prec-div" | "prec-sqrt" | "fmad" => "false",
            _ if line.contains("{true") => "true",
            _ => "2",
        };
        (name, value.to_owned())
    };
    help.lines().filter(|line| line.starts_with("--")).map(option).collect()
}

/// The options that change only the names of files on the tools' lines.
const ONLY_ABOUT_FILES: [&str; 6] =
    ["output-file", "dont-use-profile", "keep", "save-temps", "threads", "library-path"];

/// Tries each option that changes what nvcc would give to nvlink or fatbinary, and gives their names.
fn compare_each(project: &Project, toolkit: &str, mode: &str, options: &BTreeMap<String, String>) -> Vec<String> {
    let words = format!("-arch=sm_80 {mode} a.o f.o");
    let nvcc = format!("{toolkit}/bin/nvcc -ccbin g++ -dlink {words}");
    let plan = |option: &str| {
        let commands = project.run(&format!("{nvcc} --dryrun -o planned.o {option}")).stderr;
        let is_device_tool = |line: &&str| line.starts_with("#$ nvlink") || line.starts_with("#$ fatbinary");
        let words = commands.lines().filter(is_device_tool).flat_map(str::split_whitespace);
        words.filter(|word| !word.contains("tmpxft")).collect::<Vec<_>>().join(" ")
    };
    let usual = plan("");
    let mut tried = Vec::new();
    for (name, value) in options.iter().filter(|(name, _)| !ONLY_ABOUT_FILES.contains(&name.as_str())) {
        let option = format!("--{name} {value}");
        if [usual.as_str(), ""].contains(&plan(&option).as_str()) {
            continue;
        }
        let ours = project.run(&format!("FATLINK_CUDA_PATH={toolkit} $FATLINK dlink {words} {option} -o ours.o"));
        if ours.status == Some(0) {
            project
                .sh(&format!("{nvcc} {option} -cubin -o theirs.cubin; $FATLINK diff --exit-code theirs.cubin ours.o"));
        } else {
            assert_mentions(&ours.stderr, &[&format!("with nvcc's --{name}")]);
        }
        tried.push(name.clone());
    }
    tried
}

#[test]
fn each_option_of_nvcc_gives_its_code_or_is_refused_by_name() {
    let project = compiled();
    let known = options_of(&project, "$CUDA");
    // nvlink's LTO fails without the device runtime.
    let mut with_lto = known.clone();
    with_lto.remove("cudadevrt");
    let tried = compare_each(&project, "$CUDA", "-dlto", &with_lto).join(" ");
    assert_mentions(&tried, &["maxrregcount", "ptxas-options", "nvlink-options", "split-compile", "relocatable-ptx"]);

    let mut without_lto = known.clone();
    without_lto.retain(|name, _| ["cudadevrt", "device-debug", "lto"].contains(&name.as_str()));
    assert_eq!(compare_each(&project, "$CUDA", "", &without_lto).len(), 3);

    let newest = "$DEPS/cuda135/nvidia/cu13";
    let mut newer = options_of(&project, newest);
    newer.retain(|name, _| !known.contains_key(name));
    assert_mentions(&compare_each(&project, newest, "", &newer).join(" "), &["concat", "relocatable-link"]);
}

#[test]
fn dlink_keeps_an_unused_kernel_where_nvlink_does() {
    let project = compiled();
    project.sh("ar rcs libmain.a main.o; ar rcs libf.a f.o");
    for (inputs, is_kept) in [("a.o libf.a", false), ("a.o f.o main.o", true), ("a.o f.o -L. -lmain", true)] {
        let kernels = project.sh(&format!(
            "{NVCC} -dlink -cubin {inputs} -o theirs.cubin; {DLINK} {inputs} -o ours.o
             $FATLINK diff --exit-code theirs.cubin ours.o; $FATLINK inspect -k ours.o"
        ));
        assert_eq!(kernels.contains("unused"), is_kept, "{inputs}");
    }
}

#[test]
fn the_fatbin_is_compressed_as_nvcc_is_told() {
    let project = compiled();
    for (options, codec) in [
        ("-compress-mode=speed", "null"),
        ("-Xfatbin -compress-all", "\"lz4\""),
        ("-Xfatbin=-compress-all,-compress-mode,balance", "\"zstd\""),
        ("-compress-mode=size", "\"zstd\""),
        ("-Xfatbin -compress-all -no-compress", "null"),
    ] {
        let listing = project.sh(&format!("{DLINK} {options} a.o f.o -o ours.o; $FATLINK inspect --json ours.o"));
        assert_mentions(&listing, &[&format!("\"compression\": {codec}")]);
    }
    let newer = project.sh("FATLINK_CUDA_PATH=$DEPS/cuda135/nvidia/cu13 $FATLINK dlink -Xfatbin -compress-all a.o f.o
                            $FATLINK inspect --json a_dlink.o");
    assert_mentions(&newer, &["\"compression\": \"zstd\""]);
    assert_mentions(&project.fails(&format!("{DLINK} -Xfatbin -no-asm a.o f.o")), &["-Xfatbin -no-asm"]);
}

#[test]
fn the_object_of_dlink_serves_in_an_archive_beside_other_images() {
    let project = Project::recording(&["a", "b", "d"]);
    project.write("a.cu", CALLER);
    project.write("f.cu", CALLEE);
    project.write("b.cu", launcher("b", "1", ""));
    project.cuda("d", "sm_80", &launcher("d", "1", ""), "");
    project.sh(&format!("{NVCC} -dc a.cu f.cu b.cu; ar rcs libf.a f.o"));
    for (who, dlink) in [("theirs", format!("{NVCC} -dlink")), ("app", DLINK.to_owned())] {
        // The second device link sees the first one's archive, and must leave its modules alone.
        project.sh(&format!(
            "{dlink} a.o -L. -lf -lm -o first.o; rm -f libfirst.a; ar rcs libfirst.a a.o f.o first.o
             {dlink} b.o libfirst.a -lcudadevrt
             FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS main.o b.o a_dlink.o d.o libfirst.a recorder.o -o {who}"
        ));
    }
    project.sh("$FATLINK diff --exit-code theirs app; $FATLINK verify app");
    assert_eq!(project.sh("./app | sort"), project.sh("./theirs | sort"));
    assert_eq!(project.launches(), "_Z1kPi in sm_80; k_b in sm_80; k_d in sm_80");

    let again = project.ok(&format!("{DLINK} -O 2 --fatlink-verbose a.o libf.a -o again.o; cmp first.o again.o"));
    assert_mentions(&again.stderr, &["cache hit"]);
    let visibility = |options: &str| {
        project.sh(&format!("{DLINK} {options} b.o; readelf -sW a_dlink.o | grep __cudaRegisterLinkedBinary"))
    };
    assert_mentions(&visibility(""), &["DEFAULT"]);
    assert_mentions(&visibility("--compiler-options '-fPIC -fvisibility=hidden'"), &["HIDDEN"]);
    project.sh(&format!("{DLINK} main.o -o empty.o
 FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS -Wl,--if-prelinked=error main.o b.o a_dlink.o empty.o d.o libfirst.a recorder.o -o both"));

    project.write("endless", "-optf endless,endless,endless,endless");
    for (words, message) in [
        ("b.o -optf endless", "does not name itself"),
        ("b.o -Xnvlink -keep-system-libraries", "-Xnvlink -keep-system-libraries"),
        ("b.o f.ptx -maxrregcount=24", "PTX with nvcc's --maxrregcount"),
        ("a.o", "f(int)"),
        ("a.cu", "nvcc -dc"),
        ("gone.o", "gone.o"),
        ("b.o -fPIC", "`-fPIC` is not an option of nvcc"),
        ("b.o -optf gone", "gone"),
        ("b.o -arch=sm_x", "sm_x"),
        ("b.o -arch=sm_75", "sm_75"),
    ] {
        assert_mentions(&project.fails(&format!("{DLINK} {words} -o failed.o")), &[message]);
        assert!(!project.path("failed.o").exists());
    }
}

#[test]
fn dlink_takes_the_device_runtime_where_a_kernel_launches_another() {
    let project = Project::new();
    project.write(
        "a.cu",
        "__global__ void child() {} __global__ void parent() { child<<<1, 1>>>(); } int main() { parent<<<1, 1>>>(); }",
    );
    project.sh(&format!(
        "{NVCC} -dc a.cu; {NVCC} a.o -o theirs; {DLINK} a.o -o dlink.o; {NVCC} -nodlink a.o dlink.o -o app
         ./app; $FATLINK verify app; $FATLINK diff --exit-code theirs app"
    ));
}

#[test]
fn bare_device_libraries_are_inputs() {
    let project = Project::recording(&["a"]);
    project.write("a.cu", CALLER);
    project.write("f.cu", "__device__ int f(int x) { return 3 * x + 1; }");
    let compile = "$CUDA/bin/nvcc -ccbin g++ -rdc=true";
    project.sh(&format!(
        "{compile} {BOTH} -c a.cu; {compile} -gencode arch=compute_80,code=lto_80 -fatbin f.cu -o lto.fatbin
         {compile} -arch=sm_80 -dlto -ltoir f.cu; {compile} -arch=sm_80 -ptx f.cu; {compile} -arch=sm_80 -cubin f.ptx
         {compile} -arch=sm_80 -fatbin f.ptx; {compile} -arch=sm_90a -dlto -ltoir f.cu -o newer.ltoir"
    ));
    let link = "FATLINK_CUDA_PATH=$CUDA g++ -B$SHIMS main.o a.o recorder.o -o app";
    for (library, mode) in
        [("lto.fatbin", "-dlto"), ("f.ltoir", "-dlto"), ("f.fatbin", ""), ("f.cubin", ""), ("f.ptx", "")]
    {
        project.sh(&format!(
            "{NVCC} {mode} -dlink -cubin a.o {library} -o theirs.cubin; {DLINK} {mode} a.o {library} -o ours.o
             $FATLINK diff --exit-code theirs.cubin ours.o; {link} {library}; $FATLINK verify app"
        ));
        assert_eq!(project.launches(), "_Z1kPi in sm_80", "{library}");
    }
    project.sh(&format!(
        "{NVCC} -nodlink -Xcompiler -B$SHIMS -cudart shared main.o a.o recorder.o -Xlinker lto.fatbin -o app"
    ));
    assert_eq!(project.launches(), "_Z1kPi in sm_80");
    assert_mentions(&project.fails(&format!("{link} newer.ltoir")), &["f(int)"]);
    for library in ["lto.fatbin", "f.ltoir"] {
        let failure = project.fails(&format!("$FATLINK pack {library} --host x86_64-linux-gnu -o packed.o"));
        assert_mentions(&failure, &[library, "on the link's line"]);
    }
}
