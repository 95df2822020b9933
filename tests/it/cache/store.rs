//! The cache folder: damage, limits, sharing, and `fatlink cache`.

use std::{
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Stdio,
};

use super::*;
use crate::support::{OPENMP, assert_mentions};

pub(super) fn statistic(project: &Project, name: &str) -> u64 {
    let report: serde_json::Value = serde_json::from_str(&project.sh("$FATLINK cache --json")).unwrap();
    report[name].as_u64().unwrap()
}

#[test]
fn damage_costs_one_relink() {
    let project = hip_project("gfx90a");
    project.sh("./link k.o; mv out.so good.so");
    for damage in [
        "for f in cache/*/*.job; do printf xx | dd of=$f bs=1 seek=900 conv=notrunc; done",
        "truncate -s 40 cache/*/*",
        "rm -r cache/*",
    ] {
        project.sh(damage);
        assert_miss(&project, LINK);
        assert_hit(&project, "./link k.o; cmp good.so out.so");
    }
}

#[test]
fn a_cache_that_cannot_be_written_costs_a_relink_and_no_message() {
    let project = hip_project("gfx90a");
    project.sh("FATLINK_CACHE=off ./link k.o; mv out.so good.so; touch file; mkdir stuck; ln -s /proc/self stuck/v1");
    // Permissions would not stop root.
    for setting in ["FATLINK_CACHE_DIR=$PWD/file/cache", "FATLINK_CACHE_DIR=$PWD/stuck", "FATLINK_CACHE_SIZE=1"] {
        assert_eq!(project.ok(&format!("{setting} ./link k.o; cmp good.so out.so")).stderr, "");
    }
    project.assert_no_temporaries();
}

#[test]
fn the_default_is_the_users_cache_folder() {
    let project = hip_project("gfx90a");
    let report = project.sh("unset FATLINK_CACHE_DIR; export XDG_CACHE_HOME=$PWD/xdg; ./link k.o; $FATLINK cache");
    assert_mentions(&report, &["xdg/fatlink", "entries  1", "misses   1"]);
}

#[test]
fn the_default_folder_and_one_that_fatlink_makes_are_private() {
    let project = hip_project("gfx90a");
    let in_default = "env -u FATLINK_CACHE_DIR XDG_CACHE_HOME=$PWD/xdg ./link k.o; stat -c %a xdg/fatlink";
    assert_eq!(project.sh(&format!("umask 002; {in_default}")), "700");
    assert_eq!(project.sh(&format!("chmod 775 xdg/fatlink; {in_default}")), "700");
    assert_eq!(project.sh("umask 002; ./link k.o; stat -c %a cache"), "700");
}

#[test]
fn in_a_sticky_folder_each_user_has_private_entries() {
    let project = hip_project("gfx90a");
    project.sh("mkdir -m 1777 cache; umask 000; ./link k.o");
    assert_hit(&project, LINK);
    assert_eq!(statistic(&project, "entries"), 1);
    assert_eq!(project.sh("stat -c '%n %a' cache/*"), project.sh("echo cache/v1-$(id -u) 700"));
    // Anybody could have put such a link there.
    project.sh("mv cache/v1-* elsewhere; ln -s ../elsewhere cache/v1-$(id -u)");
    assert_mentions(&verbose(&project, LINK), &["the cache is not used", "not this user's own folder"]);
}

#[test]
fn the_entry_unused_for_longest_is_evicted() {
    let project = hip_project("gfx90a");
    project.hip("k", "gfx90a", "__device__ char table[100000] = {1}; __global__ void k(char *p) { *p = table[*p]; }");
    let link =
        |variant: u32| format!("FATLINK_CACHE_SIZE=280kB ./link k.o -Xoffload-linker --defsym=variant={variant}");
    assert_miss(&project, &link(1));
    assert_miss(&project, &link(2));
    assert_hit(&project, &link(1));
    assert_miss(&project, &link(3));
    assert!(statistic(&project, "size") <= 280_000);
    assert_hit(&project, &link(1));
    assert_miss(&project, &link(2));
}

#[test]
fn the_command_counts_and_cleans_only_its_own_files() {
    let project = hip_project("gfx90a,gfx942");
    assert_eq!(statistic(&project, "entries"), 0);
    project.sh("test ! -e cache; ./link k.o; ./link k.o; echo mine | tee cache/notes >cache/v1/notes");
    assert_eq!(["entries", "hits", "misses"].map(|name| statistic(&project, name)), [2, 2, 2]);
    project.sh("$FATLINK cache clean --keep 1GiB");
    assert_eq!(statistic(&project, "entries"), 2);
    project.sh("$FATLINK cache clean; test -s cache/notes -a -s cache/v1/notes");
    assert_eq!(["entries", "size", "hits"].map(|name| statistic(&project, name)), [0, 0, 0]);
    assert_mentions(&project.fails("FATLINK_CACHE_SIZE=lots $FATLINK cache"), &["FATLINK_CACHE_SIZE", "lots"]);
}

#[test]
fn in_a_team_folder_the_umask_shuts_nobody_out() {
    let project = hip_project("gfx90a");
    project.sh("mkdir -m 2770 cache; umask 077; ./link k.o");
    assert_eq!(project.path("cache/v1").metadata().unwrap().mode() & 0o7777, 0o2770);
    assert_eq!(project.sh("stat -c %a cache/v1/{ledger,*.job,*.query} | sort -u"), "660");
}

#[test]
fn links_that_need_the_same_jobs_run_each_once() {
    let project = hip_project(THREE_GPUS);
    before_device_linker(&project, "echo ran >>TOP/calls; sleep 1");
    project.sh("for n in 1 2 3 4; do ./link k.o -o $n.so & done; wait; cmp 1.so 2.so; cmp 1.so 3.so; cmp 1.so 4.so");
    assert_eq!(lines(&project, "calls").len(), 3);
    assert_eq!(project.sh("find cache -name '*.lock'"), "");
}

#[test]
fn a_job_is_taken_over_from_a_link_that_is_killed_or_suspended() {
    for signal in ["KILL", "STOP"] {
        let project = hip_project("gfx90a");
        before_device_linker(&project, "echo $PPID >>TOP/callers; mkdir TOP/first 2>/dev/null && exec sleep 60");
        let mut first = project.command(LINK).stderr(Stdio::null()).spawn().unwrap();
        wait_until("the first link runs the job", || project.path("first").exists());
        let mut second = project.command("FATLINK_VERBOSE=1 ./link k.o -o second.so 2>log").spawn().unwrap();
        wait_until("the second link waits", || {
            lines(&project, "log").iter().any(|line| line.contains("waiting for another link"))
        });
        let holder = &lines(&project, "callers")[0];
        project.sh(&format!("kill -{signal} {holder}"));
        let finished = second.wait().unwrap();
        if signal == "STOP" {
            project.sh(&format!("kill -KILL {holder}"));
        }
        assert!(finished.success() && !first.wait().unwrap().success());
        assert_hit(&project, LINK);
    }
}

#[test]
fn sixteen_links_share_a_small_cache_while_some_are_killed() {
    const PROGRAMS: u64 = 4;
    let project = Project::with_shims();
    project.main_calling(&["k"]);
    for n in 0..PROGRAMS {
        project.openmp(&format!("k{n}.c"), &crate::support::kernel_source("k", &format!("DEV({n} + 10)"), ""), "");
    }
    let link = |n: u64| format!("{OPENMP} -B$SHIMS -fuse-ld=lld main.o k{}.o -o prog{n}", n % PROGRAMS);
    project.sh(&link(0));
    // Room for two of the four results.
    let limit = statistic(&project, "size") + 3 * project.sh("cat cache/*/*.job | wc -c").parse::<u64>().unwrap() / 2;
    project.sh("rm prog0 cache/*/*.job");
    let link = |n| format!("export FATLINK_CACHE_SIZE={limit}; {}", link(n));

    let start = |n| {
        project.command(&format!("export FATLINK_VERBOSE=1; {} 2>log{n}", link(n))).process_group(0).spawn().unwrap()
    };
    let mut links: Vec<_> = (0..16).map(start).collect();
    // Each victim dies at another point: while it waits, while it holds a job, or as it moves on to the host link.
    let mut victims = vec![
        (0, "(query)"),
        (3, "cache miss"),
        (5, "device jobs"),
        (6, "linked.img"),
        (9, "waiting"),
        (14, "cache hit"),
    ];
    let mut killed = Vec::new();
    wait_until("all links are over", || {
        victims.retain(|&(n, moment)| {
            let is_due = lines(&project, &format!("log{n}")).iter().any(|line| line.contains(moment));
            if is_due && links[n].try_wait().unwrap().is_none() {
                project.run(&format!("kill -KILL -- -{}", links[n].id()));
                killed.push(n);
            }
            !is_due
        });
        links.iter_mut().all(|link| link.try_wait().unwrap().is_some())
    });

    assert!(!killed.is_empty());
    for (n, link) in (0..).zip(&mut links) {
        let survived = link.wait().unwrap().success();
        assert!(
            survived || killed.contains(&usize::try_from(n).unwrap()),
            "{:#?}",
            lines(&project, &format!("log{n}"))
        );
        if survived {
            assert_eq!(project.sh(&format!("./prog{n}")), (n % PROGRAMS + 10).to_string());
        }
    }
    for n in 0..PROGRAMS {
        assert_eq!(project.sh(&format!("{}; ./prog{n}", link(n))), (n + 10).to_string());
    }
    assert_hit(&project, &link(PROGRAMS - 1));
    assert!(statistic(&project, "size") <= limit);
}
