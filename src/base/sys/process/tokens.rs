//! The client of the jobserver, through which make, ninja and cargo limit how many jobs a whole build runs at once. A
//! process may run one job, and needs a token from the jobserver for each further one.
//!
//! The tokens themselves are kept in `pending`, the table that is cleaned up if a signal ends fatlink. A `Token` only
//! stands for one of them.

use std::sync::OnceLock;

use jobserver::{Client, FromEnvErrorKind};

use super::pending;

/// Whether the build that started fatlink has a jobserver that fatlink can use.
pub(crate) enum Jobserver {
    Absent,
    /// The build has a jobserver, but did not hand it down. make before 4.4 withholds it unless the rule's command
    /// starts with `+`.
    Withheld,
    Present(Client),
}

/// The right to run one more job. It goes back to the jobserver when it is dropped, or when a signal ends the process.
pub(crate) struct Token(());

impl Jobserver {
    /// Returns the jobserver that the environment names.
    pub(crate) fn inherited() -> &'static Self {
        static INHERITED: OnceLock<Jobserver> = OnceLock::new();
        // SAFETY: the descriptors that the environment names are only duplicated, and only if they are open pipes.
        INHERITED.get_or_init(|| match unsafe { Client::from_env_ext(true) }.client {
            Ok(client) => Self::Present(client),
            Err(cause) => match cause.kind() {
                FromEnvErrorKind::NoEnvVar | FromEnvErrorKind::NoJobserver => Self::Absent,
                _ => Self::Withheld,
            },
        })
    }

    /// Takes a token, if one is free now.
    pub(crate) fn try_take(&self) -> Option<Token> {
        let Self::Present(client) = self else { return None };
        let mut pending = pending::lock();
        pending.tokens.push(client.try_acquire().ok()??);
        Some(Token(()))
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        pending::lock().tokens.pop();
    }
}
