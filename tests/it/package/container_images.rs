//! Container images, which skopeo must copy and umoci unpack once they are pruned.

use crate::support::{HIP_RUNTIME, Project, assert_mentions};

const MAKE_LAYOUT: &str = "$FIXTURES/packages/make-layout";
const SKOPEO: &str = "skopeo --insecure-policy --tmpdir tmp copy -q";

/// Unpacks an image, from any of skopeo's transports, into the folder `NAME/rootfs`.
fn unpack(project: &Project, source: &str, name: &str) {
    project.sh(&format!(
        "rm -rf {name} plain gzip; {SKOPEO} --dest-decompress {source} dir:plain; {SKOPEO} dir:plain oci:gzip:latest
         umoci unpack --rootless --image gzip:latest {name} 2>&1"
    ));
}

/// Layers with a library under a long name, links to it, attributes, and whiteouts.
fn layers(project: &Project) {
    project.wide_library("k.so");
    project.sh(&format!(
        "mkdir -p base/etc lower/{{lib,opaque,{long}}} upper/{{lib,opaque}}; echo text >base/etc/text
         cp k.so lower/{long}/k.so; ln lower/{long}/k.so lower/lib/hard.so; ln -s hard.so lower/lib/soft.so
         chmod 750 lower/lib/hard.so; setfattr -n user.origin -v 'build 7' lower/lib/hard.so; echo last >lower/z
         head -c 9000 k.so | tee lower/lib/{{hidden,replaced}}.so >lower/opaque/hidden.so
         cp k.so upper/lib/replaced.so; touch upper/lib/.wh.hidden.so upper/opaque/.wh..wh..opq
         tar -C base -czf base.tar.gz .
         tar -C lower --sort=name --format=pax --xattrs --owner=7 --group=8 -czf lower.tar.gz .
         tar -C upper --zstd -cf upper.tar.zst .
         {MAKE_LAYOUT} image amd64:base.tar.gz,lower.tar.gz,upper.tar.zst",
        long = "long".repeat(40)
    ));
}

#[test]
fn each_kind_of_image_stays_the_same_but_for_its_pruned_files() {
    let project = Project::new();
    layers(&project);
    unpack(&project, "oci:image:latest", "before");
    project.sh(&format!(
        "tar -C image -cf oci.tar .; {SKOPEO} oci:gzip:latest docker-archive:docker.tar:demo:1; gzip -k docker.tar
         $FATLINK prune k.so --gpu gfx90a -o small.so"
    ));
    let describe = |name: &str| {
        project.sh(&format!(
            "cd {name}/rootfs; find . -mindepth 1 -printf '%p %y %m %n %T@ %l\\n' | sort; getfattr -R -d -m - . | sort
             grep -c A=1 ../config.json; cat etc/text z"
        ))
    };
    for (input, transport) in [
        ("image", "oci"),
        ("oci.tar", "oci-archive"),
        ("docker.tar", "docker-archive"),
        ("docker.tar.gz", "docker-archive"),
    ] {
        let log = project.ok(&format!("$FATLINK prune {input} --gpu gfx90a -o small-{input}")).stderr;
        assert_mentions(&log, &["machine code in 2 files"]);
        assert!(!log.contains("warning"), "{log}");
        // skopeo 1.9 reads no compressed archive, whoever has made it.
        let plain = project.sh(&format!("f=small-{input}; [[ $f != *.gz ]] || gzip -dkf $f; echo ${{f%.gz}}"));
        unpack(&project, &format!("{transport}:{plain}"), "after");
        assert_eq!(describe("after"), describe("before"), "{input}");
        project.sh(&format!(
            "cmp small.so after/rootfs/lib/hard.so; cmp small.so after/rootfs/lib/replaced.so
             $FATLINK verify small-{input} --gpu gfx90a; $FATLINK diff {input} small-{input} --target gfx90a --exit-code
             RAYON_NUM_THREADS=1 $FATLINK prune {input} --gpu gfx90a -o again-{input} 2>&1; diff -r {{small,again}}-{input}"
        ));
        project.fails(&format!("$FATLINK verify small-{input} --gpu gfx942"));
    }
    project.sh("cmp base.tar.gz small-image/blobs/sha256/$(sha256sum base.tar.gz | cut -c -64)");
    let entries = |layer: &str| project.sh(&format!("tar --numeric-owner -tvf {layer} | awk '{{ $3 = \"\"; print }}'"));
    let pruned_layer =
        project.sh("for blob in small-image/blobs/sha256/*; do ! tar -tf $blob ./z &>/dev/null || echo $blob; done");
    assert_eq!(entries(&pruned_layer), entries("lower.tar.gz"));
    project.assert_no_temporaries();
}

#[test]
fn each_platform_of_an_index_is_pruned_and_judged() {
    let project = Project::new();
    project.sh("mkdir old new");
    project.cuda_library("old/k.so", "sm_70 sm_80");
    project.cuda_library("new/k.so", "sm_80 sm_90");
    project.sh(&format!(
        "tar -C old -czf old.tar.gz .; tar -C new -cf new.tar .; {MAKE_LAYOUT} image amd64:new.tar attestation arm64:old.tar.gz"
    ));
    assert_mentions(&project.sh("$FATLINK inspect image"), &["linux/amd64:/k.so", "linux/arm64:/k.so"]);
    assert_mentions(
        &project.fails("$FATLINK prune image --gpu h100 -o small"),
        &["sm_90", "the image for linux/arm64"],
    );
    project.wide_library("amd.so");
    project.sh(&format!("tar -cf amd.tar amd.so; {MAKE_LAYOUT} mixed amd64:new.tar arm64:amd.tar"));
    assert_mentions(&project.fails("$FATLINK prune mixed --gpu h100 -o small"), &["gfx90a", "linux/arm64"]);
    project.sh("$FATLINK prune mixed --gpu h100,gfx90a --dry-run");
    assert_mentions(&project.fails("$FATLINK prune image --gpu a100 --in-place"), &["name a new folder"]);
    let log = project.ok("$FATLINK prune image --gpu a100 -o small").stderr;
    assert_mentions(&log, &["attestations are for the old digests"]);
    assert_eq!(project.images_in("small"), "sm_80.cubin sm_80.cubin");
    assert_mentions(&project.fails("$FATLINK prune image --gpu a100 -o small"), &["small is already there"]);
    for platform in ["amd64", "arm64"] {
        unpack(&project, &format!("--override-arch {platform} oci:small:latest"), "after");
        assert_eq!(project.images_in("after/rootfs"), "sm_80.cubin");
    }
}

#[test]
fn verify_lets_no_platform_stand_in_for_another() {
    let project = Project::new();
    project.cuda_library("new.so", "sm_80 sm_90");
    project.cuda_library("old.so", "sm_80");
    project.wide_library("amd.so");
    project.sh(&format!(
        "echo >text; for file in *.so text; do tar -cf ${{file%.so}}.tar $file; done
         for other in old amd text; do {MAKE_LAYOUT} with-$other amd64:new.tar arm64:$other.tar; done"
    ));
    project.sh("$FATLINK verify with-old --gpu a100");
    for arguments in ["with-old --partial", "with-amd"] {
        let log = project.fails(&format!("$FATLINK verify {arguments} --gpu h100"));
        assert_mentions(&log, &["no device code runs on sm_90", "in the image for linux/arm64"]);
        assert!(!log.contains("linux/amd64"), "{log}");
    }
    let log = project.sh("$FATLINK verify with-text --gpu h100 2>&1");
    assert_mentions(&log, &["warning", "in the image for linux/arm64"]);
}

#[test]
fn a_damaged_image_leaves_no_output() {
    let project = Project::new();
    project.wide_library("k.so");
    project.sh(
        "tar -czf k.tar.gz k.so; head -c -100 k.tar.gz >cut.tar.gz; tar -cf k.tar k.so; head -c 20000 k.tar >cut.tar
                tar -P --transform 's|^|a/../../|' -cf outside.tar k.so
                truncate -s 2G zeros; tar -Sczf large.tar.gz zeros; rm zeros; cp k.tar.gz changed.tar.gz",
    );
    for (layer, complaint) in [
        ("cut.tar.gz", "damaged tar file"),
        ("cut.tar", "it ends within `k.so`"),
        ("outside.tar", "`a/../../k.so` lies outside"),
        ("large.tar.gz", "inflates to more than 1.0 GiB"),
        ("changed.tar.gz", "does not have that digest"),
    ] {
        project.sh(&format!(
            "rm -rf image; {MAKE_LAYOUT} image amd64:{layer}
             [ {layer} != changed.tar.gz ] || echo >>image/blobs/sha256/$(sha256sum {layer} | cut -c -64); tar -C image -cf image.tar ."
        ));
        for command in
            ["prune image --gpu gfx90a -o small", "prune image.tar --gpu gfx90a -o small", "verify image.tar"]
        {
            assert_mentions(&project.fails(&format!("$FATLINK {command}")), &[complaint]);
        }
        assert_eq!(project.sh("ls -A | grep -c 'small\\|fatlink-' || true"), "0");
    }
    assert_mentions(&project.fails("$FATLINK inspect k.tar.gz"), &["unpack it"]);
}

#[test]
fn dropping_a_file_uncovers_none_and_breaks_no_link() {
    let project = Project::new();
    project.cubins("80 90");
    project.sh(&format!(
        "mkdir lower upper; cp sm_90.cubin lower/replaced; cp sm_90.cubin upper/needed
         for name in replaced linked target unneeded; do cp sm_80.cubin upper/$name; done
         ln upper/linked upper/linked2; ln -s /target lower/soft
         tar -C lower -cf lower.tar .; tar -C upper -cf upper.tar .; {MAKE_LAYOUT} image amd64:lower.tar,upper.tar
         $FATLINK prune image --gpu h100 --drop-files -o small"
    ));
    unpack(&project, "oci:small:latest", "after");
    assert_eq!(
        project.sh("cd after/rootfs; cmp replaced linked; echo *"),
        "linked linked2 needed replaced soft target"
    );
}

/// `umoci insert` leaves out the padding at a layer's end, and writes no entry for the folder `lib`.
#[test]
fn a_layer_reaches_through_a_linked_folder() {
    let project = Project::new();
    project.sh("mkdir -p lower/usr/lib/p-1.dist-info; ln -s usr/lib lower/lib; echo k.so,,1 >lower/usr/lib/p-1.dist-info/RECORD");
    project.cuda_library("lower/usr/lib/k.so", "sm_80 sm_90");
    project.cuda_library("k.so", "sm_75 sm_80");
    project.sh(&format!(
        "tar -C lower -czf lower.tar.gz .; {MAKE_LAYOUT} image amd64:lower.tar.gz
         umoci insert --rootless --image image:latest k.so /lib/k.so; $FATLINK prune image --gpu a100 -o small"
    ));
    assert_mentions(&project.fails("$FATLINK prune image --gpu h100 -o none"), &["no image matches"]);
    unpack(&project, "oci:small:latest", "after");
    assert_eq!(project.images_in("after/rootfs"), "sm_80.cubin");
    assert_mentions(&project.sh("cat after/rootfs/lib/p-1.dist-info/RECORD"), &["k.so,sha256="]);
}

#[test]
fn a_hip_program_of_a_pruned_image_runs() {
    let project = Project::with_shims();
    project.real_hip(
        "main",
        "#include <hip/hip_runtime.h>\n#include <cstdio>
         __device__ int table[20000] = {41};
         __global__ void k(int *p) { *p = table[0] + 1; }
         int main() { int *p, r = 0; (void)hipMalloc(&p, 4); k<<<1, 1>>>(p);
                      (void)hipMemcpy(&r, p, 4, hipMemcpyDeviceToHost); printf(\"%d\", r); }",
        "--offload-arch=gfx90a",
    );
    project.sh(&format!(
        "g++ -B$SHIMS main.o {HIP_RUNTIME} -o app; tar -czf app.tar.gz app; {MAKE_LAYOUT} image amd64:app.tar.gz
         $FATLINK prune image --gpu gfx942,gfx1100 -o small; umoci unpack --rootless --image small:latest after"
    ));
    assert!(project.size_of("after/rootfs/app") < project.size_of("app"));
    assert_eq!(project.simulate("after/rootfs/app"), "42");
}
