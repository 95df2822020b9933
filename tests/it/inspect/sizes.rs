//! What makes a file large.

use serde_json::Value;

use super::{NVCC, OLD_HIP, report, rows};
use crate::support::{Project, assert_mentions};

const TEMPLATES: &str = "namespace lib { template <int N, class T> __global__ void fill(T *p) {
                           _Pragma(\"unroll\") for (int i = 0; i < N; i++) p[i * i] = p[i] + i; } }
                         void *NAME[] = {(void *)lib::fill<1, int>, (void *)lib::fill<COUNT, float>};\n";

/// Two files that both have `fill<1, int>`.
pub(super) fn library(project: &Project, flags: &str) {
    project.write("k.hip", TEMPLATES);
    project.sh(&format!(
        "for n in 20 40; do {OLD_HIP} -O2 -g --offload-arch=gfx90a,gfx1100 {flags} -DNAME=a$n -DCOUNT=$n -c k.hip -o $n.o; done
         gcc -shared 20.o 40.o -o k.so"
    ));
}

#[track_caller]
fn assert_adds_up(parts: &Value, whole: &Value) {
    let parts = parts.as_array().unwrap();
    assert_eq!(parts.iter().map(|row| row["stored_size"].as_u64().unwrap()).sum::<u64>(), whole.as_u64().unwrap());
    let split = parts.iter().filter(|row| row["rows"].as_array().is_some_and(|rows| !rows.is_empty()));
    split.for_each(|row| assert_adds_up(&row["rows"], &row["stored_size"]));
}

#[test]
fn every_breakdown_adds_up_to_the_file() {
    let project = Project::new();
    library(&project, "--offload-compress");
    project.sh("ar rcs k.a 20.o 40.o; mkdir folder; cp k.so k.a k.hip folder");
    project.wheel("folder/k.whl", "k.so");
    for input in ["k.so", "k.a", "folder", "folder/k.whl"] {
        for view in ["file,target,family,kernel", "kernel,file --top 1", "family --name float", "target -t gfx90a"] {
            let report = report(&project, &format!("{input} --by {view}"));
            assert_adds_up(&report["breakdown"], &report["size"]);
        }
    }
    let families = rows(&report(&project, "k.so --by family")["breakdown"], &["name", "kernels"]).join("\n");
    assert_mentions(&families, &["lib::fill 8", "[symbol names] 0", "[debug data] 0", "[host debug data] 0"]);
}

#[test]
fn kernels_are_ranked_searched_and_fitted_to_the_terminal() {
    let project = Project::new();
    library(&project, "");
    let largest = rows(&report(&project, "k.so -t gfx90a --top 2")["ranking"], &["name"]);
    assert_eq!(largest, ["void lib::fill<40, float>(float*)", "void lib::fill<20, float>(float*)"]);
    let found = project.sh("$FATLINK inspect k.so --name 'FILL<20*float'");
    assert_eq!((found.matches("fill<").count(), found.matches("Image ").count()), (2, 2), "{found}");
    assert!(!found.contains("No kernel"), "{found}");
    for view in ["", "--kernels", "--top 1"] {
        assert_mentions(&project.sh(&format!("$FATLINK inspect k.so --name absent {view}")), &["No kernel was found."]);
    }

    let copies = rows(&report(&project, "k.so --duplicates")["duplicates"], &["target", "images", "name"]);
    assert_eq!(copies.len(), 2);
    assert!(copies.contains(&"gfx90a [1,3] void lib::fill<1, int>(int*)".to_owned()), "{copies:?}");

    let narrow = project.sh("COLUMNS=38 $FATLINK inspect k.so --by kernel --top 9 -k | grep fill");
    assert!(narrow.lines().all(|line| line.chars().count() <= 38) && narrow.contains('…'), "{narrow}");
}

#[test]
fn nvccs_leftovers_are_a_row_and_no_duplicates() {
    let project = Project::with_shims();
    project.write("k.cu", "static __global__ void k(int *p) { *p = 1; } int main() { k<<<1, 1>>>(0); }");
    project.sh(&format!("{NVCC} -arch=sm_80 -rdc=true k.cu -L$CUDA/targets/x86_64-linux/lib -o program"));
    let text = project.sh("$FATLINK inspect program --by kernel --duplicates");
    assert_mentions(
        &text,
        &["[unlinked leftovers]", "1  k(int*)", "--drop-unlinked` would save", "No kernel is stored more"],
    );
}

#[test]
fn extract_writes_to_standard_output() {
    let project = Project::new();
    library(&project, "");
    project.sh(
        "$FATLINK extract 20.o --arch gfx90a -o a; $FATLINK extract 20.o --arch gfx90a -o - | cmp - a; test ! -e ./-",
    );
}

#[test]
fn an_image_has_one_number_in_every_view_and_in_its_extracted_name() {
    let project = Project::new();
    library(&project, "");
    let names = project.sh("$FATLINK extract 20.o k.so --arch gfx90a -d out | xargs");
    assert_eq!(names, "out/20.2.gfx90a.hsaco out/k.4.gfx90a.hsaco out/k.6.gfx90a.hsaco");

    let view = |options: &str| project.sh(&format!("$FATLINK inspect 20.o k.so -t gfx90a {options}"));
    let numbers =
        |options: &str| view(&format!("{options} | awk '$2 == \"gfx90a\" && $1 + 0 {{ print $1 }}' | sort -u | xargs"));
    assert_eq!(numbers("--images"), "2 4 6");
    assert_eq!(numbers("--sort name"), "2 4 6");
    assert_mentions(&view("--kernels"), &["Image 2, gfx90a", "Image 4, gfx90a", "Image 6, gfx90a"]);
    assert_mentions(&view("--duplicates"), &[" 4, 6 "]);

    // JSON refers to an image by its index in the report's list.
    let json = report(&project, "k.so -t gfx90a --duplicates");
    assert_eq!(rows(&json["images"], &["number"]), ["2", "4"]);
    assert_eq!(rows(&json["duplicates"], &["images"]), ["[0,1]"]);
}
