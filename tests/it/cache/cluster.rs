//! `--launcher`, with stand-ins and with a real Slurm of two nodes.

use std::{
    net::TcpListener,
    process::{Child, Stdio},
};

use super::*;
use crate::support::assert_mentions;

const LAUNCHED: &str = "FATLINK_LAUNCHER=./launcher ./link k.o";

#[test]
fn a_failed_node_is_retried_and_a_link_error_is_not() {
    let project = hip_project("gfx90a");
    project.sh("FATLINK_CACHE=off ./link k.o -o local.so");
    program(
        &project,
        "launcher",
        "echo call >>calls; mkdir failed-once 2>/dev/null && exit 1; cd /; exec env -i \"$@\"",
    );
    project.sh(&format!("{LAUNCHED}; cmp out.so local.so"));
    assert_hit(&project, LAUNCHED);
    assert_eq!(lines(&project, "calls").len(), 2);

    project.hip("k", "gfx90a", "__device__ int absent(); __global__ void k(int *p) { *p = absent(); }");
    assert_mentions(
        &project.fails(&format!("rm calls; {LAUNCHED}")),
        &["ld.lld failed with status 1", "absent()", "k.o"],
    );
    assert_eq!(lines(&project, "calls").len(), 1);
}

#[test]
fn a_launcher_that_never_works_is_reported() {
    let project = hip_project("gfx90a");
    assert_mentions(&project.fails(LAUNCHED), &["cannot find the launcher ./launcher"]);
    program(&project, "launcher", "echo no such partition >&2; exit 1");
    assert_mentions(&project.fails(LAUNCHED), &["launcher failed with status 1, in 4 attempts", "no such partition"]);
    for ending in [
        "exit 253",
        "echo 'srun: error: n1: task 0: Out Of Memory' >&2; exit 1",
        "echo 'slurmstepd: error: Detected 1 oom_kill event in StepId=7.0' >&2; exit 137",
    ] {
        program(&project, "launcher", &format!("echo call >>calls; {ending}"));
        assert_mentions(&project.fails(&format!("rm -f calls; {LAUNCHED}")), &["ran out of memory", "--mem="]);
        assert_eq!(lines(&project, "calls").len(), 1, "{ending}");
    }
}

#[test]
fn a_node_with_other_tools_does_not_fill_the_cache() {
    let project = hip_project("gfx90a");
    before_device_linker(&project, "");
    // The launcher plays a node on which the link leads to another linker.
    project.sh("mv llvm/bin/ld.lld ours; (cat ours; echo '# newer') | install /dev/stdin theirs; ln -s ../../ours llvm/bin/ld.lld");
    program(&project, "launcher", "ln -sf ../../theirs llvm/bin/ld.lld; \"$@\"; ln -sf ../../ours llvm/bin/ld.lld");
    assert_mentions(&verbose(&project, LAUNCHED), &["not cached: the node has another", "ld.lld"]);
}

/// A controller and the nodes `n1` and `n2`, all on the loopback interface and all run by the present user.
struct Slurm<'p> {
    project: &'p Project,
    daemons: Vec<Child>,
}

/// Slurm listens on the address of the machine's name. It has no authentication here, so that must be the loopback.
const SLURM_ENVIRONMENT: &str = "env SLURM_CONF=$PWD/slurm/slurm.conf LD_PRELOAD=$PWD/slurm/localhost.so";

impl<'p> Slurm<'p> {
    fn start(project: &'p Project) -> Self {
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [controller, first, second] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let (user, dir) = (project.sh("id -un"), project.path("slurm").display().to_string());
        let node = "NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=1";
        let settings = format!(
            "ClusterName=test SlurmctldHost=localhost(127.0.0.1) SlurmctldPort={controller} SlurmUser={user} SlurmdUser={user}
            AuthType=auth/none CredType=cred/none ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            CommunicationParameters=NoInAddrAny,NoCtldInAddrAny SlurmdParameters=config_overrides MailProg=/bin/true
            StateSaveLocation={dir}/state SlurmdSpoolDir={dir}/%n SlurmctldPidFile={dir}/controller.pid
            SlurmdPidFile={dir}/%n.pid KillWait=1"
        );
        let nodes = format!(
            "NodeName=n1 {node} Port={first}\nNodeName=n2 {node} Port={second}\nPartitionName=all Nodes=n1,n2 Default=YES"
        );
        project.write(
            "slurm/slurm.conf",
            format!("{}\n{nodes}\n", Vec::from_iter(settings.split_whitespace()).join("\n")),
        );
        project.write(
            "slurm/localhost.c",
            "#include <string.h>\nint gethostname(char *name, size_t size) { strncpy(name, \"localhost\", size); return 0; }",
        );
        project.sh("cd slurm; mkdir state n1 n2; gcc -shared -fPIC localhost.c -o localhost.so");

        let mut slurm = Self { project, daemons: Vec::new() };
        for (name, daemon) in [("controller", "slurmctld -D"), ("n1", "slurmd -D -N n1"), ("n2", "slurmd -D -N n2")] {
            let command = format!("PATH=$PATH:/usr/sbin exec {SLURM_ENVIRONMENT} {daemon} >slurm/{name}.log 2>&1");
            slurm.daemons.push(project.command(&command).stdin(Stdio::null()).spawn().unwrap());
        }
        wait_until("both nodes are up", || {
            let died = slurm.daemons.iter_mut().any(|daemon| daemon.try_wait().unwrap().is_some());
            assert!(!died, "{}", project.sh("tail slurm/*.log"));
            slurm.ask("sinfo -h -N -o %t") == "idle\nidle"
        });
        slurm
    }

    fn ask(&self, command: &str) -> String {
        self.project.run(&format!("{SLURM_ENVIRONMENT} {command}")).stdout.trim().to_owned()
    }
}

impl Drop for Slurm<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.project.run("tail -n 30 slurm/*.log log").stdout);
            self.ask("scancel --partition=all");
        }
        for daemon in &mut self.daemons {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
    }
}

fn parent_of(id: &str) -> String {
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(1).unwrap().to_owned()
}

#[test]
fn slurm_cancels_on_an_interrupt_and_survives_the_loss_of_a_node() {
    let project = hip_project(THREE_GPUS);
    let wait = "for _ in $(seq 900); do [ -e TOP/hold ] || break; sleep 0.1; done";
    before_device_linker(&project, &format!("echo $SLURMD_NODENAME $$ >>TOP/started; {wait}"));
    let link = "$FATLINK link --linker $LLVM/ld.lld --llvm-dir llvm --cache=off --verbose";
    project.sh(&format!("{link} -- -shared k.o -o local.so"));
    let mut slurm = Slurm::start(&project);
    let start_link = || {
        project.sh("touch hold; rm started");
        let launcher = format!("--jobs 2 --launcher \"{SLURM_ENVIRONMENT} srun -N1 -n1\"");
        let link = project.command(&format!("exec {link} {launcher} -- -shared k.o -o out.so 2>log")).spawn().unwrap();
        wait_until("both nodes link", || lines(&project, "started").len() == 2);
        let mut tools = lines(&project, "started");
        tools.sort();
        (link, [("n1 ", &tools[0]), ("n2 ", &tools[1])].map(|(node, line)| line.strip_prefix(node).unwrap().to_owned()))
    };

    let (mut interrupted, tools) = start_link();
    project.sh(&format!("kill {}", interrupted.id()));
    assert!(!interrupted.wait().unwrap().success());
    wait_until("the jobs are cancelled", || slurm.ask("squeue -h").is_empty());
    assert!(tools.iter().all(|tool| process_state(tool).is_none()));
    project.assert_no_temporaries();

    // The second node loses power: its daemon, the step's supervisor, the job's shell and the tool all vanish.
    let (mut link, [_, tool]) = start_link();
    let shell = parent_of(&tool);
    let supervisor = parent_of(&shell);
    assert_eq!(project.sh(&format!("cat /proc/{supervisor}/comm")), "slurmstepd");
    slurm.daemons[2].kill().unwrap();
    project.sh(&format!("kill -KILL {supervisor} {shell} {tool}"));
    slurm.ask("scontrol update nodename=n2 state=down reason=power");
    project.sh("rm hold");
    wait_until("the link is over", || link.try_wait().unwrap().is_some());
    assert!(link.wait().unwrap().success());
    assert_mentions(&lines(&project, "log").concat(), &["trying again"]);
    assert_eq!(lines(&project, "started").len(), 4);
    project.sh("cmp local.so out.so");
    project.assert_no_temporaries();
}
