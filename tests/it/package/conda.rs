//! conda packages, which micromamba must install once they are pruned, and the environments that it makes.

use crate::support::{Project, assert_mentions};

/// micromamba then checks the size and the hash of each file against `paths.json`.
const INSTALL: &str =
    "listed() { echo -e \"@EXPLICIT\\nfile://$PWD/$1#$(md5sum $1 | cut -c -32)\" >list.txt; echo list.txt; }
                       $DEPS/micromamba/bin/micromamba create -y --no-rc --offline -r mamba --safety-checks enabled \
                       --extra-safety-checks";

/// `k-1-0.conda`, with a library and a symbolic link to it.
fn package(project: &Project) {
    project.sh("mkdir -p lib/k-1.dist-info info; echo k.so.1,,1 >lib/k-1.dist-info/RECORD");
    project.cuda_library("lib/k.so.1", "sm_80 sm_90");
    project.write(
        "info/index.json",
        r#"{"name": "k", "version": "1", "build": "0", "build_number": 0, "subdir": "linux-64"}"#,
    );
    project.write("metadata.json", r#"{"conda_pkg_format_version": 2}"#);
    project.sh(r#"ln -s k.so.1 lib/k.so; facts="\"sha256\": \"$(sha256sum lib/k.so | cut -c -64)\", \"size_in_bytes\": $(wc -c <lib/k.so)"
        echo "{\"paths\": [{\"_path\": \"lib/k.so\", \"path_type\": \"softlink\", $facts},
                           {\"_path\": \"lib/k-1.dist-info/RECORD\", \"path_type\": \"hardlink\", \"size_in_bytes\": 10,
                            \"sha256\": \"$(sha256sum lib/*/RECORD | cut -c -64)\"},
                           {\"_path\": \"lib/k.so.1\", \"path_type\": \"hardlink\", $facts}], \"paths_version\": 1}" >info/paths.json
        tar --zstd -cf pkg-k-1-0.tar.zst lib; tar --zstd -cf info-k-1-0.tar.zst info; zip -q -0 k-1-0.conda metadata.json *.tar.zst"#);
}

/// The hashes and sizes in the environment's lists must be those of the installed files.
fn assert_listed_truly(project: &Project) {
    let list: serde_json::Value = serde_json::from_slice(&project.read("env/conda-meta/k-1-0.json")).unwrap();
    for name in ["lib/k.so.1", "lib/k-1.dist-info/RECORD"] {
        let item = list["paths_data"]["paths"].as_array().unwrap().iter().find(|it| it["_path"] == name).unwrap();
        let hash = project.sh(&format!("sha256sum env/{name} | cut -c -64"));
        assert_eq!([&item["sha256"], &item["sha256_in_prefix"]], [&*hash; 2], "{name}");
        assert_eq!(item["size_in_bytes"], project.size_of(&format!("env/{name}")));
    }
    assert_eq!(project.sh("cut -d , -f 3 env/lib/*/RECORD"), project.size_of("env/lib/k.so").to_string());
}

#[test]
fn micromamba_installs_a_pruned_package() {
    let project = Project::new();
    package(&project);
    project.sh("$FATLINK verify k-1-0.conda --gpu a100,h100; mkdir small");
    assert_mentions(
        &project.fails("$FATLINK prune k-1-0.conda --gpu v100 -o small/k-1-0.conda"),
        &["no image matches sm_70"],
    );
    project.sh(&format!(
        "$FATLINK prune k-1-0.conda --gpu h100 -o small/k-1-0.conda; {INSTALL} -p $PWD/env -f $(listed small/k-1-0.conda)"
    ));
    assert_eq!(project.images_in("env"), "sm_90.cubin");
    assert_listed_truly(&project);
    let hashes = "unzip -p small/*.conda 'info-*' | tar --zstd -xO info/paths.json | grep -c $(sha256sum env/lib/k.so | cut -c -64)";
    assert_eq!(project.sh(hashes), "2");
}

#[test]
fn conda_meta_stays_true_and_the_cache_untouched() {
    let project = Project::new();
    package(&project);
    project.sh(&format!("{INSTALL} -p $PWD/env -f $(listed k-1-0.conda); $FATLINK prune env --in-place --gpu h100"));
    assert_eq!(project.images_in("env"), "sm_90.cubin");
    assert_listed_truly(&project);
    project.sh("cmp lib/k.so $(find mamba -name k.so.1)");
}
