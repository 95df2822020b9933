//! The recipe of `docs/guides/ci.md`.

use super::{RESULT, as_reader, compilers::WITH_ROCM};
use crate::support::*;

#[test]
fn a_second_machine_neither_compiles_nor_links_device_code() {
    let project = Project::new();
    let nginx = Nginx::start(&project);
    let recipe = blocks("docs/guides/ci.md", "sh").concat();
    let job = |checkout: &str, token: &str, upload: bool| {
        let server = nginx.url.strip_suffix("/fatlink").unwrap();
        as_reader(
            &project,
            &format!(
                "{WITH_ROCM}; cp -R \"$REPO\"/examples/hip {checkout}; cd {checkout}
                 export FATLINK_CACHE_DIR=$PWD/fatlink-cache CCACHE_DIR=$PWD/ccache FATLINK_CACHE_TIMEOUT=60
                 SERVER={server} TOKEN={token} UPLOAD={upload}
                 {recipe}
                 ccache --print-stats"
            ),
        )
    };
    let log = job("main", Nginx::WRITE_TOKEN, true);
    assert_mentions(&log, &["hits     0", "remote_storage_hit\t0"]);

    let log = job("branch", Nginx::READ_TOKEN, false);
    assert_mentions(&log, &["(100%)", "local  0\n", "misses   0\n", "\ncache_miss\t0\n"]);
    assert_mentions(&log, &["\npreprocessor_error\t0\n"]);
    assert!(!log.contains("compiles in parts"), "{log}");
    assert!(!log.contains("note:") && !log.contains("remote_storage_hit\t0"), "{log}");
    assert_eq!(project.sh(&on_gpu("gfx942", "branch/build/app")), RESULT);
}
