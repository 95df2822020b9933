//! `prune --in-place` on a folder such as a virtual environment.

use crate::support::{Project, assert_mentions};

#[test]
fn links_into_a_shared_copy_are_not_written_through() {
    let project = Project::new();
    project.wide_library("shared.so");
    let log = project.ok("mkdir -p env/lib; cp shared.so original; cp shared.so env/lib/own.so; chmod 750 env/lib/own.so
         ln shared.so env/lib/hard.so; ln -s ../../shared.so env/lib/soft.so; ln -s own.so env/lib/own.so.1; ln -s .. env/loop
         cp /bin/sh env/; echo text >env/notes.so
         $FATLINK prune env --in-place --gpu gfx90a
         cmp shared.so original; cmp env/lib/{own,hard}.so; cmp env/sh /bin/sh; test -L env/lib/soft.so -a -L env/lib/own.so.1
         stat -c %a env/lib/own.so");
    assert_eq!(log.stdout, "750\n");
    assert_mentions(
        &log.stderr,
        &["soft.so: a symbolic link is not followed", "env/lib/own.so\n", "kept 4 of 12 images"],
    );
    assert_eq!(project.images_in("env/lib/own.so"), "gfx90a.hsaco gfx90a.hsaco");
}

#[test]
fn a_mistyped_gpu_changes_nothing() {
    let project = Project::new();
    project.wide_library("original");
    project.sh("mkdir env; cp original env/a.so");
    assert_mentions(&project.fails("$FATLINK prune env --in-place --gpu gfx90a,gfx942"), &["no image matches gfx942"]);
    project.sh("cmp original env/a.so");
}

/// Past the limit on a file's size, the system ends the process, or with that signal ignored fails the write.
#[test]
fn a_kill_or_a_full_disk_leaves_each_file_old_or_new() {
    let project = Project::new();
    project.wide_library("old");
    project.sh("$FATLINK prune old --gpu gfx90a -o new; mkdir env");
    let fill = "for n in {1..12}; do cp old env/$n.so; done";
    let prune = "$FATLINK prune env --in-place --gpu gfx90a";
    let check = "for f in env/*; do cmp -s $f old || cmp $f new; done";
    let message = project.fails(&format!("{fill}; trap '' XFSZ; ulimit -f 64; {prune}"));
    assert_mentions(&message, &["cannot write env/1.so"]);
    project.sh("for f in env/*; do cmp $f old; done");
    project.sh(&format!(
        "for n in 1 2 5; do
           {fill}; {prune} & until ! cmp -s old env/$n.so; do :; done; kill -KILL $! || true; wait $! || true; {check}
         done
         {prune}; for f in env/*; do cmp $f new; done"
    ));
}

#[test]
fn a_link_to_a_folder_is_not_followed_even_if_it_is_named() {
    let project = Project::new();
    project.wide_library("original");
    project.sh("mkdir store env; cp original store/k.so; ln -s ../store env/package; ln -s original link.so");
    for input in ["env", "env/*"] {
        let log =
            project.ok(&format!("$FATLINK prune {input} --in-place --gpu gfx90a; cmp original store/k.so")).stderr;
        assert_mentions(&log, &["env/package: a symbolic link is not followed"]);
    }
    assert_mentions(&project.ok("$FATLINK prune link.so --dry-run --gpu gfx90a").stderr, &["kept 2 of 6"]);
}

#[test]
fn a_fat_binary_that_was_emptied_is_named_as_such() {
    let project = Project::new();
    project.wide_library("hip.so");
    project.write("a.cu", "__global__ void a() {}");
    project.write("b.cu", "__global__ void b() {}");
    project.sh("nvcc=\"$CUDA/bin/nvcc -ccbin g++ -Xcompiler -fPIC -c\"; $nvcc -arch=sm_90 a.cu; $nvcc -gencode arch=compute_80,code=sm_80 b.cu
                mkdir env few; cp hip.so few/one.so; cp hip.so few/two.so; mv hip.so env; gcc -shared a.o b.o -o env/cuda.so
                $FATLINK prune env --in-place --gpu h100 --compress=lz4");
    assert_mentions(
        &project.ok("$FATLINK verify env/hip.so").stderr,
        &["warning: env/hip.so: a HIP fat binary is empty"],
    );
    assert_mentions(
        &project.fails("$FATLINK verify env --gpu h100"),
        &["error: env/cuda.so: a CUDA fat binary is empty"],
    );
    project.sh("$FATLINK verify env --gpu h100 --partial");
    assert_mentions(&project.sh("$FATLINK inspect env --runs-on --gpu h100"), &["partly"]);

    // A library that has no code left gets one message, whether that is a warning or an error.
    project.sh("cp env/hip.so few/empty.so");
    let warnings = project.ok("$FATLINK verify few --gpu gfx90a --partial").stderr;
    for (log, level) in [(warnings, "warning"), (project.fails("$FATLINK verify few --gpu gfx90a"), "error")] {
        assert_mentions(&log, &[&format!("{level}: few/empty.so: a HIP fat binary is empty")]);
        assert_eq!(log.matches("empty.so").count(), 1, "{log}");
    }
}
