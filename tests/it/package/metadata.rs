//! Nothing about a pruned file changes but its device code.

use crate::support::{Project, assert_mentions};

/// Runs what follows as an ordinary user if the tests run as root, and else as the present user.
const AS_USER: &str = "$([ $(id -u) != 0 ] || echo setpriv --reuid 4242 --regid 4242 --clear-groups)";

fn is_root(project: &Project) -> bool {
    project.sh("id -u") == "0"
}

#[test]
fn owner_access_list_attributes_and_capabilities_stay() {
    let project = Project::new();
    project.wide_library("k.so");
    project.sh("mkdir env; mv k.so env; cp env/k.so env/plain.so; chmod 640 env/*.so; setfacl -d -m u:4321:rwx env
                setfattr -n user.origin -v 'build 7' env/k.so; setfacl -m u:1234:r,g::- env/k.so");
    if is_root(&project) {
        project.sh("chown 77:88 env/k.so; chmod u+s env/k.so; setcap cap_net_raw+p env/k.so");
    }
    let describe = "stat -c '%n %u %g %a' env/*; getfattr -d -m - env/*";
    let before = project.sh(describe);
    project.sh("$FATLINK prune env --in-place --gpu gfx90a");
    assert_eq!(project.images_in("env"), ["gfx90a.hsaco"; 4].join(" "));
    assert_eq!(project.sh(describe), before);
}

#[test]
fn a_file_whose_owner_cannot_be_kept_is_refused() {
    let project = Project::new();
    project.wide_library("original");
    // Only root can make a file that belongs to another, so any other user gets the case that works.
    let prune = format!(
        "chmod 777 . tmp; cp original k.so; cp $FATLINK fatlink; {AS_USER} ./fatlink prune k.so --in-place --gpu gfx90a"
    );
    if is_root(&project) {
        assert_mentions(&project.fails(&prune), &["cannot replace k.so: its owner and group cannot be kept"]);
        project.sh("cmp k.so original");
    } else {
        project.sh(&prune);
    }
}

#[test]
fn files_that_cannot_be_replaced_count_among_the_libraries() {
    let project = Project::new();
    project.sh("mkdir -p env/locked");
    project.cuda_library("env/old.so", "sm_80");
    project.cuda_library("env/new.so", "sm_80 sm_90");
    project.cuda_library("env/locked/a.so", "sm_80");
    project.sh("cp env/locked/a.so env/locked/b.so; cp -r env original; cp $FATLINK fatlink; chmod 777 . tmp
                [ $(id -u) != 0 ] || chown -R 4242:4242 env; chmod 555 env/locked");
    let message = project.fails(&format!("{AS_USER} ./fatlink prune env --in-place --gpu h100"));
    assert_mentions(&message, &["3 of the 4 libraries", "no file was changed"]);
    project.sh("chmod 755 env/locked; diff -r env original");
}

#[test]
fn a_thin_archive_does_not_grow_in_place() {
    let project = Project::new();
    project.hip("k", "gfx90a,gfx942", super::KERNEL);
    project.sh(
        "ar rcT thin.a k.o; cp thin.a original; $FATLINK prune thin.a --in-place --gpu gfx90a; cmp thin.a original",
    );
}

#[test]
fn an_output_is_open_to_no_more_people_than_its_input() {
    let project = Project::new();
    project.wide_library("k.so");
    project.wheel("demo-1.0-py3-none-any.whl", "k.so");
    for input in ["k.so", "k.o", "*.whl"] {
        for (mode, umask, expected) in [("600", "022", "600"), ("750", "022", "750"), ("666", "027", "640")] {
            let script = format!(
                "chmod {mode} {input}; umask {umask}; rm -f out; $FATLINK prune {input} --gpu gfx90a -o out; stat -c %a out"
            );
            assert_eq!(project.sh(&script), expected, "{input}");
        }
    }
    project.sh("chmod 600 k.so; setfacl -m u:1234:r k.so; rm out; $FATLINK prune k.so --gpu gfx90a -o out
                diff <(getfacl -c k.so) <(getfacl -c out)");

    // The limit on a file's size kills the process while its temporary file is there.
    project.run("chmod 644 k.so; ulimit -c 0 -f 8; $FATLINK prune k.so --gpu gfx90a -o out");
    assert_eq!(project.sh("find . -name '.fatlink-*' -perm /077"), "");
}

#[test]
fn hard_links_stay_linked_and_count_once() {
    let project = Project::new();
    project.wide_library("k.so");
    let size = project.size_of("k.so");
    let report = project.sh("mkdir -p env/sub; cp k.so env/a.so; ln env/a.so env/sub/b.so; ln k.so env/shared.so
                             $FATLINK prune env env/a.so --in-place --gpu gfx90a --json; test env/a.so -ef env/sub/b.so");
    assert_mentions(&report, &[&format!("\"size_before\": {}", 2 * size), &format!("\"size_still_linked\": {size}")]);
    assert_eq!(project.size_of("k.so"), size);
    assert!(project.size_of("env/sub/b.so") < size);
}

#[test]
fn a_symbolic_link_as_the_output_stays_one() {
    let project = Project::new();
    project.wide_library("k.so.1.0");
    project.sh("mkdir lib; ln -s ../k.so.1.0 lib/k.so.1; ln -s k.so.1 lib/k.so; ln -s absent.so new.so
                $FATLINK prune lib/k.so --gpu gfx90a -o new.so; $FATLINK prune lib/k.so --gpu gfx90a -o lib/k.so
                test -L lib/k.so -a -L lib/k.so.1 -a -L new.so; cmp absent.so k.so.1.0");
    assert_eq!(project.images_in("k.so.1.0"), "gfx90a.hsaco gfx90a.hsaco");
}

#[test]
fn a_file_that_would_not_shrink_is_not_rewritten() {
    let project = Project::new();
    project.wide_library("k.so");
    project.wheel("demo-1.0-py3-none-any.whl", "k.so");
    project.write("tiny.cu", "__global__ void k() {}");
    project.sh(&format!(
        "{} -shared -cudart none -gencode 'arch=compute_80,code=[sm_80,compute_80]' tiny.cu -o tiny.so",
        super::NVCC
    ));
    for (file, flags) in [("k.so", "--gpu gfx90a --compress"), ("*.whl", "--gpu gfx90a"), ("tiny.so", "--format cubin")]
    {
        let prune = format!("$FATLINK prune {file} --in-place {flags}; stat -c %i {file}");
        let first = if file == "tiny.so" { project.sh("stat -c %i tiny.so") } else { project.sh(&prune) };
        assert_eq!(project.sh(&prune), first, "{file}");
    }
}

#[test]
fn data_that_was_appended_keeps_its_offset() {
    let project = Project::new();
    project.wide_library("k.so");
    project.sh("echo text >note; zip -q extra.zip note; cat extra.zip >>k.so; zip -qA k.so
                $FATLINK prune k.so --gpu gfx90a -o small.so");
    assert_eq!(project.images_in("small.so"), "gfx90a.hsaco gfx90a.hsaco");
    let listing = project.ok("unzip -p small.so note");
    assert_eq!((&*listing.stdout, &*listing.stderr), ("text\n", ""));
}

#[test]
fn a_core_dump_tells_the_build_id() {
    let project = Project::new();
    project.wide_objects("");
    project.write("main.c", "int main(void) { __builtin_trap(); }");
    for linker in ["bfd", "lld"] {
        project.sh(&format!(
            "gcc -B$LLVM -fuse-ld={linker} -Wl,--build-id main.c k.o $FIXTURES/recorder/recorder.c -o wide
             $FATLINK prune wide --gpu gfx90a -o small
             gdb -q -batch -iex 'set debuginfod enabled off' -ex run -ex 'gcore core' ./small >/dev/null 2>&1
             eu-unstrip -n --core core | grep -c \"$(readelf -n wide | awk '/Build ID/ {{ print $3 }}')\""
        ));
        assert!(project.size_of("small") < project.size_of("wide"));
    }
}

/// The program finds its own note by a symbol, so the note cannot make way for more program headers.
#[test]
fn a_note_that_the_program_reads_keeps_its_address() {
    let project = Project::new();
    project.wide_objects("");
    project.write(
        "main.c",
        r#"__attribute__((section(".note.own"), aligned(4))) static const volatile int note[] = {4, 4, 1, 0x6e776f, 42};
           int main(void) { return note[4] != 42; }"#,
    );
    project.sh("gcc main.c k.o $FIXTURES/recorder/recorder.c -o wide 2>/dev/null; $FATLINK prune wide --gpu gfx90a -o small; ./small");
    assert_eq!(project.images_in("small"), "gfx90a.hsaco");
}
