//! Starts and stops child processes on Linux and macOS, through process groups and signals. The parent module imports
//! this file as `os`, and `windows.rs` has the same functions for Windows.

use std::{
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use libc::{SIGCONT, SIGKILL, SIGTERM, c_int};
use signal_hook::low_level;

use super::Ending;

/// How many bytes of arguments surely fit on a command line beside the environment.
pub(crate) const LONGEST_COMMAND: usize = 100_000;

/// The time between SIGTERM and SIGKILL, in which a child can tidy up, or a command such as `srun` can cancel its job.
const GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Makes the command's process lead a process group of its own, so that it can be stopped with all that it starts.
pub(super) fn isolate(command: &mut Command) {
    let prepare = || {
        // SAFETY: neither call takes a pointer.
        unsafe {
            // The child's group is not the terminal's foreground group, but the child must still be able to print.
            libc::signal(libc::SIGTTOU, libc::SIG_IGN);
            // If fatlink gets SIGKILL it cannot stop the child, so the kernel is asked to do that.
            #[cfg(target_os = "linux")]
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::c_ulong::from(SIGTERM.cast_unsigned()));
        }
        Ok(())
    };
    // SAFETY: `prepare` makes only calls that are allowed between `fork` and `exec`.
    unsafe { command.process_group(0).pre_exec(prepare) };
}

/// Ends the groups that these children lead, and waits until they are gone.
pub(super) fn stop(leaders: &[u32]) {
    if !signal_groups(leaders, SIGTERM) {
        return;
    }
    signal_groups(leaders, SIGCONT);
    let start = Instant::now();
    while leaders.iter().any(|&leader| group_lives(leader)) {
        if start.elapsed() > GRACE_PERIOD {
            signal_groups(leaders, SIGKILL);
            // A killed process may still complete the call that it is in, and so make one more file.
            return thread::sleep(Duration::from_millis(50));
        }
        thread::sleep(Duration::from_millis(2));
    }
}

/// Sends a signal to the groups that these children lead. Returns whether any process was there to get it.
pub(super) fn signal_groups(leaders: &[u32], signal: c_int) -> bool {
    // SAFETY: `killpg` takes no pointer, and the groups are those of our own children.
    leaders.iter().filter(|leader| unsafe { libc::killpg(leader.cast_signed(), signal) } == 0).count() > 0
}

/// Whether a process group still has a member that is not a zombie. Zombies must not count, because orphans stay in
/// their group until the init process reaps them, which in a container it may never do.
#[cfg(target_os = "linux")]
fn group_lives(leader: u32) -> bool {
    let is_live_member = |process: std::fs::DirEntry| {
        let stat = std::fs::read_to_string(process.path().join("stat")).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let state = fields.next()?;
        let group = fields.nth(1)?;
        Some(state != "Z" && group.parse() == Ok(leader))
    };
    signal_groups(&[leader], 0)
        && std::fs::read_dir("/proc")
            .map_or(true, |processes| processes.flatten().any(|process| is_live_member(process) == Some(true)))
}

#[cfg(not(target_os = "linux"))]
fn group_lives(leader: u32) -> bool {
    signal_groups(&[leader], 0)
}

pub(super) fn ending(status: ExitStatus) -> Ending {
    status.signal().map_or_else(|| Ending::Status(status.code().unwrap_or(1)), Ending::Signal)
}

pub(super) fn signal_name(signal: i32) -> String {
    low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

#[cfg(feature = "cli")]
pub(super) fn replace_process(command: &mut Command) -> std::io::Error {
    command.exec()
}
