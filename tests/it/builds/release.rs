//! The release archive, made and installed with the commands of `docs/reference/installing.md`.

use super::as_reader;
use crate::support::*;

#[test]
fn the_archive_is_reproducible_and_installs_a_working_program() {
    let project = Project::new();
    let blocks = blocks("docs/reference/installing.md", "sh");
    let (unpack, afterwards) = blocks.split_first().unwrap();
    // Compressing a whole debug build would take most of this test's time.
    let settings = "export SOURCE_DATE_EPOCH=1000000000 FATLINK=$PWD/stripped";
    as_reader(&project, &format!("strip $FATLINK -o stripped; ln -s \"$REPO/scripts\" .\n{settings}\n{unpack}"));
    project.sh(&format!("{settings}; umask 077; touch stripped; TZ=EST5 scripts/release again; diff -r dist again"));
    project.assert_no_temporaries();

    for (file, words) in [
        ("man/man1/fatlink-link.1", "cuda\\-path"),
        ("bash-completion/completions/fatlink", "--cuda-path"),
        ("zsh/site-functions/_fatlink", "#compdef fatlink"),
        ("fish/vendor_completions.d/fatlink.fish", "complete -c fatlink"),
        ("doc/fatlink/README.md", "# fatlink"),
        ("doc/fatlink/docs/reference/installing.md", "# Installing"),
        ("doc/fatlink/LICENSE-MIT", "The fatlink developers"),
        ("doc/fatlink/LICENSE-APACHE", "Apache License"),
        ("doc/fatlink/dependencies/zstd-sys-*/zstd/LICENSE", "Zstandard"),
    ] {
        assert_mentions(&project.sh(&format!("cat prefix/share/{file}")), &[words]);
    }

    let log = as_reader(
        &project,
        &format!(
            "rm stripped; PATH=$PREFIX/bin:$PATH\n{}
             FATLINK_EXPLAIN=1 {OPENMP} -fuse-ld=lld -B $PREFIX/lib/fatlink \"$REPO\"/examples/hello/*.c -o hello
             ./hello",
            afterwards.concat()
        ),
    );
    assert_mentions(&log, &["x86_64-pc-linux-gnu links", "385, computed on the device"]);
}
