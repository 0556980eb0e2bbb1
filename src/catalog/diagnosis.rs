//! Finding out what is wrong with a node.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{schema, word};
use super::{Effect, Task};
use crate::base::time::{Micros, parse_duration};

/// Says what each task family needs, whether this host has it, and the remedy.
///
/// The task succeeds whatever it finds.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Doctor {}

#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    /// No check has the status `problem`.
    pub ok: bool,
    pub checks: Vec<Check>,
}

#[derive(Serialize, JsonSchema)]
pub struct Check {
    /// The tasks that need this, or `agent` for all of them.
    pub family: &'static str,
    pub name: String,
    pub status: CheckStatus,
    /// What was found.
    pub detail: String,
    /// What to do, unless all is well.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    Ok,
    Warning,
    Problem,
}

impl From<Vec<Check>> for Diagnosis {
    fn from(checks: Vec<Check>) -> Self {
        Self { ok: checks.iter().all(|check| check.status != CheckStatus::Problem), checks }
    }
}

impl Task for Doctor {
    const TYPE: &str = "node.doctor";
    type Output = Diagnosis;

    fn effect(&self) -> Effect {
        Effect::Reads
    }
}

word!(UnitName, r"^[A-Za-z0-9_][A-Za-z0-9_.:@*\\-]{0,254}$", "a unit's name, with `*` for any part of it");

/// Reads the host's journal.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Logs {
    /// Only this unit's, such as `gpuaas-node-agent`.
    pub unit: Option<UnitName>,
    /// Only the kernel's, from this boot.
    #[serde(default)]
    pub kernel: bool,
    /// An RFC 3339 time, or how long ago, such as `2h`.
    pub since: Option<Since>,
    /// How many of the newest entries.
    #[serde(default = "default_tail")]
    pub tail: u16,
}

pub(super) fn default_tail() -> u16 {
    200
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Since(pub Micros);

schema!(Since, { "type": "string" });

impl TryFrom<String> for Since {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let ago = || parse_duration(text.trim_start_matches('-').trim_end_matches("ago")).ok();
        let time = text.parse::<Timestamp>().ok().or_else(|| Timestamp::now().checked_sub(ago()?).ok());
        time.map(|time| Self(Micros(time.as_microsecond())))
            .ok_or("expected a time with its zone, such as 2030-01-31T09:00:00Z, or how long ago, such as 2h")
    }
}

#[derive(Serialize, JsonSchema)]
pub struct LogLines {
    /// Oldest first.
    pub lines: Vec<String>,
    /// Older lines were dropped to fit the result.
    pub truncated: bool,
}

impl Task for Logs {
    const TYPE: &str = "node.logs";
    type Output = LogLines;

    fn validate(&self) -> Result<(), String> {
        if self.kernel && self.unit.is_some() {
            Err("kernel: give this or unit, not both".into())
        } else {
            Ok(())
        }
    }

    fn effect(&self) -> Effect {
        Effect::Reads
    }
}
