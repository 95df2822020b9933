//! Which members of a library bring their device code.

use super::kernels;
use crate::support::{OPENMP, Project, assert_mentions};

#[test]
fn a_plain_main_gets_the_kernels_of_used_members_only() {
    let project = kernels(&["a", "b"]);
    project.broken_kernel("unused");
    project.sh("ar rc libk.a a.o broken.o b.o");
    for linker in ["bfd", "gold", "lld", "mold"] {
        assert_eq!(project.prints(linker, "libk.a"), "1 2", "{linker}");
    }
}

#[test]
fn archives_of_every_make_are_read() {
    let project = kernels(&["a", "b"]);
    project.sh("mkdir p q sub; cp a.o p/u.o; cp b.o q/u.o
                ar qc twins.a p/u.o q/u.o; ar rcT sub/thin.a a.o b.o; ar rcS bare.a a.o b.o
                $LLVM/llvm-ar rc --format=bsd bsd.a a.o b.o; SYM64_THRESHOLD=0 $LLVM/llvm-ar rc wide.a a.o b.o");
    for archive in ["twins.a", "sub/thin.a", "bare.a", "bsd.a", "wide.a", "twins.a ./twins.a"] {
        assert_eq!(project.prints("lld", archive), "1 2", "{archive}");
    }
}

#[test]
fn a_thin_archive_may_hold_an_ordinary_one() {
    let project = kernels(&["a", "b"]);
    project.broken_kernel("unused");
    project.sh("mkdir sub; mv b.o a_long_name_for_b.o; ar rc sub/inner.a broken.o a_long_name_for_b.o; ar rcT outer.a a.o sub/inner.a");
    for linker in ["bfd", "gold"] {
        assert_eq!(project.prints(linker, "outer.a"), "1 2", "{linker}");
    }
    assert_mentions(&project.sh("$FATLINK inspect outer.a"), &["3 images"]);
    project.sh("$FATLINK prune outer.a --keep x86_64-pc-linux-gnu -o flat.a");
    assert_eq!(project.prints("lld", "flat.a"), "1 2");
    project.sh("$SHIMS/clang-offload-bundler -unbundle -type=a -allow-missing-bundles -input=outer.a -output=none.a \
                -targets=hip-amdgcn-amd-amdhsa--gfx90a");
    project.sh("gcc -B$SHIMS main.o outer.a -Wl,--fatlink-dry-run,--fatlink-reproduce=link.tar");
    assert_mentions(&project.sh("tar tf link.tar"), &["sub/inner.a"]);

    let stale = project.fails("rm sub/inner.a; ar rc sub/inner.a main.o; gcc -B$SHIMS main.o outer.a");
    assert_mentions(&stale, &["outer.a", "sub/inner.a"]);
}

#[test]
fn host_and_device_take_the_same_one_of_two_definitions() {
    let project = Project::with_shims();
    project.openmp_library_code("weak", "__attribute__((weak)) int f(void) { return 7; }");
    project.openmp_library_code("strong", "int f(void) { return 9; }");
    project.openmp_kernel("k", "DEV(f())", "int f(void);");
    project.main_calling(&["f", "k"]);
    project.sh("ar rc libweak.a weak.o; ar rc libstrong.a strong.o");
    assert_eq!(project.prints("lld", "k.o weak.o libstrong.a"), "7 7");
    assert_eq!(project.prints("lld", "k.o libweak.a libstrong.a"), "7 7");
    assert_eq!(project.prints("mold", "k.o libweak.a libstrong.a"), "9 9");
}

#[test]
fn each_linker_is_followed_whatever_it_is_called() {
    let project = kernels(&["a"]);
    project.sh(r#"ar rc first.a a.o; cp first.a second.a; mkdir link script
                  ln -s "$(which ld.lld-22)" link/ld
                  printf '#!/bin/sh\nexec ld.lld-22 "$@"\n' >script/ld; chmod +x script/ld"#);
    for (linker, expected) in
        [("bfd", "second"), ("gold", "second"), ("mold", "first"), ("link/ld", "first"), ("script/ld", "first")]
    {
        assert_eq!(project.selected(linker, "first.a main.o second.a"), format!("{expected}.a(a.o)"), "{linker}");
    }
}

#[test]
fn groups_whole_archives_and_lazy_objects() {
    let project = kernels(&["a"]);
    project.openmp_kernel("a", "DEV(1) + b2()", "int b2(void);");
    project.openmp_library_code("b2", "int a2(void); int b2(void) { return a2() + 1; }");
    project.openmp_library_code("a2", "int a2(void) { return DEV(3); }");
    project.broken_kernel("unused");
    project.sh("ar rc liba.a a.o a2.o; ar rc libb.a b2.o; ar rc libbroken.a broken.o");
    assert_eq!(project.prints("bfd", "-Wl,--start-group liba.a libb.a -Wl,--end-group"), "5");
    assert_eq!(project.prints("lld", "-Wl,--start-lib a2.o broken.o b2.o a.o -Wl,--end-lib"), "5");
    assert_eq!(
        project.prints("lld", "-Wl,--push-state,--whole-archive liba.a -Wl,--pop-state libb.a libbroken.a"),
        "5"
    );
    assert_eq!(
        project.explained("bfd", "-u b2 libb.a --whole-archive liba.a"),
        [
            "libb.a(b2.o): defines b2 for a linker option or script",
            "liba.a(a.o): its whole archive is linked",
            "liba.a(a2.o): its whole archive is linked"
        ]
    );
}

#[test]
fn a_shared_librarys_reference_loads_a_member() {
    let project = kernels(&["a"]);
    project.write("via.c", "int a(void); int via(void) { return a() + 10; }");
    project.main_calling(&["via"]);
    project.sh("gcc -fPIC -shared via.c -o libvia.so; ar rc liba.a a.o");
    assert_eq!(project.prints("lld", "./libvia.so liba.a"), "11");
    assert_eq!(project.explained("bfd", "libvia.so liba.a"), ["liba.a(a.o): defines a for libvia.so"]);
    assert_eq!(project.selected("bfd", "--as-needed libvia.so liba.a"), "");
}

#[test]
fn references_in_either_compilers_lto_objects_count() {
    let project = kernels(&["a", "b"]);
    project.sh("ar rc libk.a a.o b.o; gcc -flto -c main.c");
    assert_eq!(project.selected("bfd", "main.o libk.a"), "libk.a(a.o) libk.a(b.o)");

    // An index that lacks a member, as from an `ar` that cannot read its bitcode.
    project.openmp("b.c", &String::from_utf8(project.read("b.c")).unwrap(), "-flto");
    project.sh("clang-22 -flto -fPIC -c main.c; echo 'int plain;' | gcc -xc -c - -o plain.o
                cp b.o real.o; head -c $(stat -c%s real.o) /dev/zero >b.o; rm libk.a; $LLVM/llvm-ar rc libk.a plain.o b.o
                dd if=real.o of=libk.a conv=notrunc oflag=seek_bytes seek=$(($(stat -c%s libk.a) - $(stat -c%s b.o)))");
    assert_eq!(project.prints("lld", "-flto a.o libk.a"), "1 2");
    assert_eq!(project.selected("lld", "main.o libk.a"), "libk.a(b.o)");
}

#[test]
fn gnu_ld_searches_again_after_lto() {
    let project = kernels(&["a"]);
    project.write("via.c", "int a(void); int via(void) { return a() + 10; }");
    project.main_calling(&["via"]);
    project.sh("gcc -fPIC -c via.c; ar rc libvia.a via.o; ar rc liba.a a.o");
    assert_eq!(project.selected("bfd", "main.o liba.a libvia.a"), "");
    project.sh(
        "gcc -flto -c main.c; gcc -flto -B$SHIMS main.o liba.a libvia.a -L$LLVM/../lib -lomptarget -lomp -o program",
    );
    assert_eq!(project.sh("LD_LIBRARY_PATH=$LLVM/../lib ./program"), "11");
}

#[test]
fn lld_follows_a_library_that_an_object_names() {
    let project = kernels(&["a"]);
    project.sh(r#"ar rc libk.a a.o; sed -i '1i #pragma comment(lib, "k")' main.c; clang-22 -fPIC -c main.c"#);
    assert_eq!(project.prints("lld", "-L."), "1");
    assert_eq!(project.selected("lld", "main.o -L. --no-dependent-libraries"), "");
}

#[test]
fn every_kind_of_device_object_is_noticed_in_an_archive() {
    let project = kernels(&["a"]);
    project.write("k.hip", "__global__ void k() {}\nextern \"C\" int a() { return 0; }");
    project.write("k.cu", "__global__ void k() {}\nextern \"C\" int a() { return 0; }");
    let hip = "-x hip -fgpu-rdc -nogpulib -nogpuinc --offload-arch=gfx90a -include $FIXTURES/include/gpu.h -c k.hip";
    project.sh(&format!(
        "clang-19 --offload-new-driver {hip} -o new19.o; clang-22 --no-offload-new-driver {hip} -o old.o
         clang-22 --no-offload-new-driver -flto {hip} -o bundle.o; $CUDA/bin/nvcc -rdc=true -arch=sm_80 -c k.cu -o nvcc.o
         for name in new19 old bundle nvcc; do $LLVM/llvm-ar rc $name.a $name.o; done"
    ));
    for name in ["new19", "old", "bundle", "nvcc"] {
        for input in [format!("{name}.o"), format!("{name}.a")] {
            let outcome = project
                .run(&format!("$FATLINK link --explain --dry-run --cuda-path=$CUDA --linker=lld -- main.o {input}"));
            assert_mentions(&(outcome.stdout + &outcome.stderr), &[&format!("host links {input}")]);
        }
    }
    project.sh("$LLVM/llvm-objcopy -R .llvm.offloading a.o stripped.o; ar rc stripped.a stripped.o");
    assert_mentions(
        &project.fails(&format!("{OPENMP} -fuse-ld=lld -B$SHIMS main.o stripped.a")),
        &["stripped.a(stripped.o)"],
    );
}

#[test]
fn a_damaged_archive_is_named() {
    let project = kernels(&["a", "b"]);
    project.sh("ar rc libk.a b.o; truncate -s -100 libk.a");
    assert_mentions(&project.fails("$FATLINK link -- main.o a.o libk.a"), &["libk.a", "b.o is cut short"]);
}
