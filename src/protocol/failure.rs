//! Why a task did not succeed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::text::with_causes;

macro_rules! codes {
    ($($(#[doc = $doc:literal])+ $variant:ident = $name:literal, retryable: $retryable:literal;)+) => {
        /// The stable `error` of a result.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Code { $($(#[doc = $doc])+ #[serde(rename = $name)] $variant,)+ }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Self::$variant => concat!($($doc),+).trim(),)+ }
            }

            /// Whether the same task, issued anew, may succeed with nothing else changed.
            pub fn retryable(self) -> bool {
                match self { $(Self::$variant => $retryable,)+ }
            }
        }
    };
}

codes! {
    /// The signature does not match the payload.
    BadSignature = "bad_signature", retryable: false;
    /// The signer is not on the node's keyring.
    UnknownKey = "unknown_key", retryable: false;
    /// The signer may not send this task type.
    OutOfScope = "out_of_scope", retryable: false;
    /// The task names another node.
    WrongNode = "wrong_node", retryable: false;
    /// The task reached the node after its expiry, or never did.
    Expired = "expired", retryable: false;
    /// The task was issued more than 5 minutes ahead of the node's clock.
    ClockSkew = "clock_skew", retryable: false;
    /// The payload is malformed, has an unknown field, or is valid for more than 30 days.
    InvalidTask = "invalid_task", retryable: false;
    /// This agent has no such task type.
    UnknownTaskType = "unknown_task_type", retryable: false;
    /// A parameter is wrong. The message gives its path and the cause.
    InvalidParams = "invalid_params", retryable: false;
    /// A change issued later has already been applied to the same object.
    Superseded = "superseded", retryable: false;
    /// Something that the task needs is someone else's, or the task id is taken.
    Conflict = "conflict", retryable: false;
    /// What the task names does not exist.
    NotFound = "not_found", retryable: false;
    /// What the task names exists, and the agent did not make it.
    NotManaged = "not_managed", retryable: false;
    /// The node's own settings or a safety rule forbid it.
    Policy = "policy", retryable: false;
    /// Something is in use or locked for now.
    Busy = "busy", retryable: true;
    /// The node is drained, and takes no new tenant work.
    Drained = "drained", retryable: false;
    /// The host lacks a program or a feature, which the message names.
    Unsupported = "unsupported", retryable: false;
    /// A command on the host failed. `output.log_tail` holds its last lines.
    CommandFailed = "command_failed", retryable: false;
    /// A file or system call on the host failed.
    HostError = "host_error", retryable: false;
    /// A file could not be fetched.
    DownloadFailed = "download_failed", retryable: true;
    /// A file was fetched, and its hash, name, version or architecture is not the expected one.
    BadDownload = "bad_download", retryable: false;
    /// An update did not hold, and the previous version is back. `output.log_tail` holds the updater's log.
    RolledBack = "rolled_back", retryable: false;
    /// The steps ran, but what was read back from the host is not what was asked for.
    VerificationFailed = "verification_failed", retryable: false;
    /// The task, or a command within it, ran out of time.
    Timeout = "timeout", retryable: true;
    /// A signed cancel ended the task.
    Cancelled = "cancelled", retryable: false;
    /// The agent stopped three times while running the task.
    Interrupted = "interrupted", retryable: true;
    /// The node was revoked, removed or replaced before it answered.
    NodeRemoved = "node_removed", retryable: false;
}

impl Code {
    pub fn with(self, message: impl Into<String>) -> Failure {
        Failure { code: self, message: message.into(), log_tail: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// The last lines of whatever failed.
    pub log_tail: Vec<String>,
}

/// Returns a [`Failure`] with this code and a formatted message.
macro_rules! fail {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::protocol::Code::$code.with(format!($($message)+)))
    };
}
pub(crate) use fail;

/// Turns an error from the host into a [`Failure`] that names the object and keeps the cause.
pub trait Because<T> {
    /// Gives "cannot `action`: cause".
    fn cannot(self, action: impl fmt::Display) -> Result<T, Failure>;
}

impl<T, E: std::error::Error> Because<T> for Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T, Failure> {
        self.map_err(|error| Code::HostError.with(format!("cannot {action}: {}", with_causes(&error))))
    }
}
