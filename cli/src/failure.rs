//! How a command ends badly: one message and an exit code.

use std::{fmt::Display, io, process::ExitCode};

use spanmq_api::Reason;

/// Why a command stopped.
#[derive(Debug)]
pub enum Failure {
    /// Exit code 1.
    Failed(String),
    /// Bad usage or a bad manifest. Exit code 2.
    Usage(String),
    /// Exit code 3.
    TimedOut(String),
    /// Whoever read stdout has left, as `head` does. Quiet, with exit code 0.
    PipeClosed,
}

impl Failure {
    pub fn failed(message: impl Display) -> Self {
        Self::Failed(message.to_string())
    }

    pub fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }

    pub fn timed_out(message: impl Display) -> Self {
        Self::TimedOut(message.to_string())
    }

    /// Adds a sentence to its message.
    pub fn followed_by(mut self, sentence: &str) -> Self {
        if let Self::Failed(message) | Self::Usage(message) | Self::TimedOut(message) = &mut self {
            *message += &format!(". {sentence}");
        }
        self
    }

    /// The message for stderr, if there is one, and the exit code.
    pub fn into_parts(self) -> (Option<String>, ExitCode) {
        match self {
            Self::Failed(message) => (Some(message), ExitCode::from(1)),
            Self::Usage(message) => (Some(message), ExitCode::from(2)),
            Self::TimedOut(message) => (Some(message), ExitCode::from(3)),
            Self::PipeClosed => (None, ExitCode::SUCCESS),
        }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

/// For errors in writing to stdout.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::PipeClosed,
            _ => Self::failed(error),
        }
    }
}

impl From<spanmq_api::Error> for Failure {
    fn from(error: spanmq_api::Error) -> Self {
        let message = format!("{error} ({})", error.reason().as_str());
        match error.reason() {
            Reason::InvalidCredentials
            | Reason::InvalidName
            | Reason::InvalidPattern
            | Reason::InvalidSelector
            | Reason::ReservedHeader => Self::Usage(message),
            Reason::TimedOut => Self::TimedOut(message),
            _ => Self::Failed(message),
        }
    }
}
