//! The cache on NFS and Lustre, whose ways a preloaded library gives to the local disk.

use super::{store::statistic, *};

/// As on NFS, `flock` gives an exclusive lock only for writing. With `NO_LOCKS` it fails as on Lustre without that option.
/// Every file system is said to be NFS.
const NETWORK_FILE_SYSTEM: &str = r#"
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

int flock(int file, int operation) {
  if (getenv("NO_LOCKS")) return errno = ENOSYS, -1;
  if ((operation & LOCK_EX) && (fcntl(file, F_GETFL) & O_ACCMODE) == O_RDONLY) return errno = EBADF, -1;
  return syscall(SYS_flock, file, operation);
}

int fstatfs(int file, struct statfs *found) {
  int status = syscall(SYS_fstatfs, file, found);
  found->f_type = 0x6969;
  return status;
}
"#;

fn project_on_network() -> Project {
    let project = hip_project("gfx90a");
    project.write("network.c", NETWORK_FILE_SYSTEM);
    project.sh(r#"gcc -shared -fPIC network.c -o network.so; sed -i "1a export LD_PRELOAD=$PWD/network.so" link"#);
    project
}

#[test]
fn links_are_cached_and_leave_no_lock_files() {
    let project = project_on_network();
    for locks in ["", "NO_LOCKS=1"] {
        project.sh(&format!("rm -rf cache; {locks} {LINK} & {locks} {LINK} -o other.so; wait $!; {locks} {LINK}"));
        assert_eq!(statistic(&project, "entries"), 1);
        assert!(statistic(&project, "hits") >= 1);
        assert_eq!(project.sh("find cache -name '*.lock'"), "");

        let left_by_killed_link = format!("cache/v1/{}.lock", "0".repeat(64));
        project.write(&left_by_killed_link, "");
        project
            .sh(&format!("{locks} LD_PRELOAD=$PWD/network.so $FATLINK cache clean; test ! -e {left_by_killed_link}"));
    }
}

/// A file's times come from the server's clock, which may be behind. Each large file first gets a record of when it was
/// seen, and only later one of its digest.
#[test]
fn a_tools_digest_is_remembered_only_once_this_machine_has_seen_it_unchanged() {
    let project = project_on_network();
    let count = |test: &str| project.sh(&format!("find cache -name '*.file' {test} | wc -l")).parse::<u32>().unwrap();
    let digests = || count("! -exec grep -q secs_since_epoch {} ';' -print");
    project.sh(LINK);
    let seen = count("");
    assert!(seen > 0 && digests() == 0);
    wait_until("the digests are remembered", || {
        assert_hit(&project, LINK);
        digests() == seen
    });
}
