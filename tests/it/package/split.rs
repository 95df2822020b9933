//! `split`, whose wheels pip and uv must install, and the lists of what they have installed.

use crate::support::{Project, assert_mentions};

const WHEEL: &str = "demo-1.0-py3-none-any.whl";
const UV: &str = "$DEPS/uv/bin/uv pip install -q --offline --no-cache --no-index --python python3";
/// Prints the installed version, and fails unless each file is as `RECORD` says.
const CHECK_RECORD: &str = "import base64, hashlib, importlib.metadata, sys
[package] = importlib.metadata.distributions(name='demo', path=sys.argv[1:])
record = package.read_text('RECORD').splitlines()
for name, digest, size in (line.split(',') for line in record):
    content = package.locate_file(name).read_bytes()
    own = 'sha256=' + base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip('=')
    assert not digest or (digest, size) == (own, str(len(content))), name
print(package.version)";

fn wheel(project: &Project) {
    project.cuda_library("k.so", "sm_75 sm_80 sm_90 compute_90");
    project.cubins("80 90");
    project.wheel(WHEEL, "k.so *.cubin");
    project.write("check.py", CHECK_RECORD);
}

#[test]
fn pip_and_uv_install_each_variant() {
    let project = Project::new();
    wheel(&project);
    let table = project
        .sh(&format!("$FATLINK split {WHEEL} --variant hopper=h100 --variant Old-GPUs=a100,8.6 -d out | tr -s ' '"));
    assert_mentions(
        &table,
        &["sm_80 sm_86 sm_89 out/demo-1.0+old.gpus-py3-none-any.whl", "which no variant does: sm_75"],
    );
    project.sh(&format!(
        "python3 -m pip install -q --no-index --no-compile --target by-pip --find-links out demo==1.0+hopper 2>&1
         {UV} --target by-uv out/*old*"
    ));
    assert_eq!(project.sh("python3 check.py by-pip; python3 check.py by-uv"), "1.0+hopper\n1.0+old.gpus");
    assert_eq!(project.images_in("by-pip/demo/k.so"), "sm_90.ptx sm_90.cubin");
    assert_eq!(project.images_in("by-uv/demo/k.so"), "sm_80.cubin");

    project.sh("$FATLINK split out/*hopper* --variant b=b200 -d again");
    assert_eq!(project.sh("unzip -Z1 again/demo-1.0+hopper.b-* '*/RECORD'"), "demo-1.0+hopper.b.dist-info/RECORD");
}

#[test]
fn a_variant_has_the_same_bytes_on_any_number_of_cores_and_beside_any_others() {
    let project = Project::new();
    project.cuda_library("k.so", "sm_80 sm_90");
    // The tail makes the library long enough for many pieces, some of which do not compress.
    project.sh("{ seq 60000; python3 -c 'import random, sys; sys.stdout.buffer.write(random.Random(1).randbytes(200000))'; } >tail
         objcopy --add-section .tail=tail k.so");
    project.wheel(WHEEL, "k.so");
    project.sh(&format!(
        "RAYON_NUM_THREADS=4 $FATLINK split {WHEEL} --variant a=a100 --variant h=h100 -d both
         RAYON_NUM_THREADS=1 $FATLINK split {WHEEL} --variant h=h100 -d one; cmp both/*+h-* one/*
         unzip -tq both/*+a-*; unzip -tq one/*
         $FATLINK prune k.so --gpu h100 -o small.so; unzip -p one/* demo/k.so | cmp - small.so"
    ));
}

#[test]
fn by_default_each_family_with_machine_code_gets_a_wheel() {
    let project = Project::new();
    wheel(&project);
    assert_mentions(
        &project.sh(&format!("$FATLINK split {WHEEL} -d out")),
        &["Every GPU that it serves has a variant"],
    );
    assert_eq!(project.sh("ls out | cut -d - -f 2 | xargs"), "1.0+ampere 1.0+hopper 1.0+turing");
    for (flags, complaint) in [
        ("--variant a=a100 --variant v=v100", "no image matches sm_70"),
        ("--variant a=a100 --variant A=h100", "two variants are called `a`"),
        ("--variant ../a=a100", "cannot be part of a version"),
    ] {
        assert_mentions(&project.fails(&format!("$FATLINK split {WHEEL} {flags} -d none")), &[complaint]);
        assert!(!project.path("none").exists());
    }
}

#[test]
fn the_record_of_an_installed_package_stays_true() {
    let project = Project::new();
    wheel(&project);
    project
        .sh(&format!("python3 -m pip install -q --no-index --no-compile --target site {WHEEL} 2>&1; cp -r site dry"));
    // This library makes the last step fail for `k.so` alone, after a whole file has been dropped.
    project.write(
        "busy.c",
        r#"#include <errno.h>
           #include <fcntl.h>
           #include <stdio.h>
           #include <string.h>
           int rename(const char *from, const char *to) {
               if (!strstr(to, "/k.so")) return renameat(AT_FDCWD, from, AT_FDCWD, to);
               errno = EBUSY;
               return -1;
           }"#,
    );
    project.sh("gcc -shared -fPIC busy.c -o busy.so; cp -r site busy");
    let error = project.fails("LD_PRELOAD=$PWD/busy.so $FATLINK prune busy --gpu h100 --drop-files --in-place");
    assert_mentions(&error, &["cannot write busy/demo/k.so"]);
    project.sh("cmp site/demo/k.so busy/demo/k.so; test ! -e busy/demo/sm_80.cubin; python3 check.py busy");

    project.sh("$FATLINK prune dry --gpu h100 --drop-files --in-place --dry-run; diff -r site dry");
    let log = project.ok("$FATLINK prune site/demo --gpu h100 --drop-files --in-place; python3 check.py site").stderr;
    assert_mentions(&log, &["dropped 1 whole file"]);
    assert_eq!(project.images_in("site"), "sm_90.ptx sm_90.cubin sm_90.cubin");

    project.sh(&format!(
        "$FATLINK prune {WHEEL} --gpu h100 --drop-files --in-place; {UV} --target new {WHEEL}; python3 check.py new"
    ));
    assert_eq!(project.sh("cd new/demo; echo *"), "__init__.py k.so sm_90.cubin");
}

#[test]
fn a_wheel_of_bare_images_is_split_by_dropping_files() {
    let project = Project::new();
    project.cubins("80 90");
    project.wheel(WHEEL, "*.cubin");
    let table = project.sh(&format!("$FATLINK split {WHEEL} --drop-files --variant hopper=h100 -d one"));
    assert_mentions(&table, &["which no variant does: sm_80 sm_86 sm_89"]);
    project.sh(&format!("$FATLINK split {WHEEL} --drop-files -d all"));
    assert_eq!(project.images_in("all"), "sm_80.cubin sm_90.cubin");
}

#[test]
fn a_file_for_an_earlier_gpu_goes_only_if_each_gpu_has_its_own() {
    let project = Project::new();
    for number in [75, 80, 90] {
        project.write(
            &format!("k_sm_{number}.ptx"),
            format!(".version 8.0\n.target sm_{number}\n.entry k() {{ ret; }}\n"),
        );
    }
    project.wheel(WHEEL, "*.ptx");
    for (gpus, kept) in [("h100", "sm_90.ptx"), ("a100,h100", "sm_80.ptx sm_90.ptx"), ("l4", "sm_75.ptx sm_80.ptx")] {
        project.sh(&format!("$FATLINK prune {WHEEL} --gpu {gpus} --drop-files -o small.whl"));
        assert_eq!(project.images_in("small.whl"), kept);
    }
}
