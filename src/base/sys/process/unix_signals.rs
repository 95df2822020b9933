//! The signal handlers of the `fatlink` program on Linux and macOS. A program that uses fatlink as a library gets none.
//!
//! Each child process leads a process group of its own, so the terminal's signals do not reach it and are passed on
//! here. `pending` is the process-wide table of children and of files to remove.

use std::{mem, ptr, sync::mpsc, thread};

use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGXFSZ, c_int};
use signal_hook::{iterator::Signals, low_level};

use super::{pending, unix::signal_groups};

/// Makes SIGINT, SIGTERM, SIGHUP and SIGQUIT stop the children, remove temporary files and unfinished outputs, and
/// then end the process by that signal. Ctrl-Z reaches the children too.
pub(crate) fn handle_signals() {
    // The handlers are installed only once their thread exists. Without it they would swallow the signals.
    let (sender, receiver) = mpsc::channel::<Signals>();
    let listener = thread::Builder::new().spawn(move || {
        if let Ok(mut signals) = receiver.recv() {
            signals.forever().for_each(react);
        }
    });
    // A signal that is already ignored, as under `nohup` or `&`, stays ignored.
    let wanted = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGXFSZ].into_iter().filter(|&signal| !is_ignored(signal));
    if let Ok(signals) = listener.and_then(|_| Signals::new(wanted)) {
        let _ = sender.send(signals);
    }
}

/// Handles one signal. This runs on an ordinary thread, and so may take locks.
fn react(signal: c_int) {
    match signal {
        // The write that passed `ulimit -f` fails, and is reported like a full disk.
        SIGXFSZ => {}
        SIGTSTP => {
            let pending = pending::lock();
            signal_groups(&pending.children, SIGSTOP);
            let _ = low_level::emulate_default_handler(signal);
            signal_groups(&pending.children, SIGCONT);
        }
        _ => {
            pending::abandon();
            let _ = low_level::emulate_default_handler(signal);
        }
    }
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads the present one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
