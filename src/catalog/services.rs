//! Environment files and systemd services.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::users::{DesiredState, user_revocation};
use super::values::{AbsolutePath, AllocationId, Line, Secret, Text, Username, VariableName, word, yes};
use super::{Effect, Precedence, Resource, Task};

word!(
    /// Safe as part of a file's name and of a unit's.
    RuntimeName,
    "^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$",
    "1 to 64 letters, digits, `_`, `.` and `-`, starting with a letter or digit"
);

/// The kernel starts no program with a longer argument or variable.
const STRING_BYTES: usize = 128 << 10;

/// Writes a systemd `EnvironmentFile` under `/etc/gpuaas/env/`, with mode 0600.
///
/// Every value reaches the process byte for byte. A running service reads the file when it next starts.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteEnvFile {
    /// What services call the file in `env_files`.
    pub name: RuntimeName,
    /// The variables.
    #[serde(default)]
    pub env: BTreeMap<VariableName, Text>,
    /// More variables, which travel sealed and appear in no log or result.
    #[serde(default)]
    pub secret_env: BTreeMap<VariableName, Secret>,
    /// The account that owns the file. Default root, which is enough for any service. Another account's file
    /// can be read only by services that run as that account, and goes when it is revoked.
    pub owner: Option<Username>,
    /// `absent` removes a file that no service uses.
    #[serde(default)]
    pub desired_state: DesiredState,
    /// The allocation that the file belongs to.
    pub allocation_id: Option<AllocationId>,
}

#[derive(Serialize, JsonSchema)]
pub struct WrittenEnvFile {
    pub applied: bool,
    /// The file's content, owner and mode were read back.
    pub verified: bool,
    pub name: RuntimeName,
    pub path: String,
    /// The names that it sets.
    pub variables: Vec<VariableName>,
    /// The services that read it.
    pub used_by: Vec<RuntimeName>,
}

impl WriteEnvFile {
    pub fn variables(&self) -> BTreeMap<&VariableName, &str> {
        let secret = self.secret_env.iter().map(|(name, value)| (name, value.expose()));
        self.env.iter().map(|(name, value)| (name, value.0.as_str())).chain(secret).collect()
    }
}

impl Task for WriteEnvFile {
    const TYPE: &str = "runtime.write_env_file";
    type Output = WrittenEnvFile;

    fn validate(&self) -> Result<(), String> {
        if let Some(name) = self.secret_env.keys().find(|name| self.env.contains_key(name)) {
            return Err(format!("secret_env.{name}: it is in env too"));
        }
        self.variables().into_iter().try_for_each(|(name, value)| {
            let field = if self.env.contains_key(name) { "env" } else { "secret_env" };
            check_string(value, name.len() + 1).map_err(|cause| format!("{field}.{name}: {cause}"))
        })
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn resources(&self) -> Vec<Resource> {
        let owner = self.owner.iter().map(|owner| of_user(owner, "env", &self.name));
        owner.chain([Resource::one("env", &self.name)]).collect()
    }

    fn precedence(&self) -> Precedence {
        Precedence::of(format!("environment file {}", self.name))
            .yielding_to(self.owner.iter().map(user_revocation))
    }
}

fn check_string(text: &str, more_bytes: usize) -> Result<(), String> {
    let noncharacter = |c: char| ('\u{fdd0}'..='\u{fdef}').contains(&c) || u32::from(c) & 0xfffe == 0xfffe;
    match text.chars().find(|&c| c == '\0' || c == '\u{feff}' || noncharacter(c)) {
        Some(c) => Err(format!("systemd cannot pass the character U+{:04X}", u32::from(c))),
        None if text.len() + more_bytes >= STRING_BYTES => Err("the kernel passes at most 128 KiB".into()),
        None => Ok(()),
    }
}

/// Installs `gpuaas-svc-<name>.service` and starts it, or removes it.
///
/// systemd is reloaded and the service restarted only when the unit changes. A service that ends within two
/// seconds fails the task with its log, and is left installed and stopped.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InstallServiceUnit {
    /// The service's name.
    pub name: RuntimeName,
    /// The program and its arguments, each passed as it is with no shell. Required unless `absent`.
    #[serde(default)]
    pub command: Vec<Text>,
    /// The account that it runs as. Required unless `absent`. Revoking the user removes the service.
    pub user: Option<Username>,
    /// For `systemctl status`.
    pub description: Option<Line<256>>,
    /// Names from `runtime.write_env_file`. A later file overrides an earlier one.
    #[serde(default)]
    pub env_files: Vec<RuntimeName>,
    /// Default `/`.
    pub working_directory: Option<AbsolutePath>,
    /// When systemd starts it again.
    #[serde(default)]
    pub restart: Restart,
    /// Paths whose mounts must be up before it starts.
    #[serde(default)]
    pub requires_mounts: Vec<AbsolutePath>,
    /// Whether it starts at boot.
    #[serde(default = "yes")]
    pub enable: bool,
    /// Whether to start it now. With false, one that is running is left as it is.
    #[serde(default = "yes")]
    pub start: bool,
    /// `absent` stops and removes it.
    #[serde(default)]
    pub desired_state: DesiredState,
    /// The allocation that the service belongs to.
    pub allocation_id: Option<AllocationId>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    No,
    #[default]
    OnFailure,
    OnAbnormal,
    Always,
}

#[derive(Serialize, JsonSchema)]
pub struct ServiceStatus {
    /// All of this was read from systemd.
    pub verified: bool,
    pub name: RuntimeName,
    pub unit: String,
    pub installed: bool,
    pub enabled: bool,
    /// systemd's word, such as `active`, `inactive` or `failed`.
    pub active_state: String,
    /// Such as `running`, `dead` or `auto-restart`.
    pub sub_state: String,
    pub main_pid: Option<u32>,
    /// How often systemd has started it again by itself.
    pub restarts: u32,
    /// For the action `logs`, oldest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logs: Option<Vec<String>>,
}

impl InstallServiceUnit {
    /// The account, unless the service is to be removed.
    pub fn wanted_as(&self) -> Option<&Username> {
        self.user.as_ref().filter(|_| self.desired_state == DesiredState::Present)
    }
}

impl Task for InstallServiceUnit {
    const TYPE: &str = "runtime.install_service_unit";
    const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);
    type Output = ServiceStatus;

    fn validate(&self) -> Result<(), String> {
        if self.desired_state == DesiredState::Absent {
            return Ok(());
        }
        let (Some(Text(program)), Some(_)) = (self.command.first(), &self.user) else {
            return Err(format!(
                "{}: this field is required",
                if self.user.is_some() { "command" } else { "user" }
            ));
        };
        let bare =
            program.starts_with(|c: char| c.is_alphanumeric() || c == '_') && !program.contains(['/', ' ']);
        if !(bare || program.starts_with('/'))
            || program.ends_with('/')
            || program.contains(|c: char| c.is_control() || "\"'\\".contains(c))
        {
            return Err("command[0]: expected an absolute path or a program's name, with each argument as an item of its own".into());
        }
        for (index, Text(argument)) in self.command.iter().enumerate() {
            check_string(argument, 0).map_err(|cause| format!("command[{index}]: {cause}"))?;
        }
        let folder = self.working_directory.as_ref().map(|path| path.to_string_lossy());
        let unquoted =
            [("description", self.description.as_deref()), ("working_directory", folder.as_deref())];
        match unquoted.into_iter().find(|(_, text)| text.is_some_and(|text| text.ends_with(['\\', ' ']))) {
            Some((field, _)) => {
                Err(format!("{field}: a unit file cannot hold a value that ends in a backslash or a space"))
            }
            None => Ok(()),
        }
    }

    fn effect(&self) -> Effect {
        self.wanted_as().map_or(Effect::Changes, |_| Effect::AddsWork)
    }

    fn destructive(&self) -> bool {
        self.wanted_as().is_none()
    }

    fn resources(&self) -> Vec<Resource> {
        let env_files =
            self.env_files.iter().map(|file| Resource::one("env", format!("{file}/{}", self.name)));
        let user = self.user.iter().map(|user| of_user(user, "service", &self.name));
        env_files.chain(user).chain([Resource::one("service", &self.name)]).collect()
    }

    fn precedence(&self) -> Precedence {
        Precedence::of(format!("service {}", self.name)).yielding_to(self.wanted_as().map(user_revocation))
    }
}

/// Starts, stops or looks at a service that `runtime.install_service_unit` made.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServiceControl {
    /// The service's name.
    pub name: RuntimeName,
    /// What to do. Each waits for systemd's job.
    pub action: ServiceAction,
    /// How many lines `logs` gives.
    #[serde(default = "super::diagnosis::default_tail")]
    pub tail: u16,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ServiceAction {
    Start,
    Stop,
    Restart,
    Enable,
    Disable,
    Status,
    Logs,
}

impl Task for ServiceControl {
    const TYPE: &str = "runtime.service_control";
    const TIMEOUT: std::time::Duration = InstallServiceUnit::TIMEOUT;
    type Output = ServiceStatus;

    fn effect(&self) -> Effect {
        match self.action {
            ServiceAction::Start | ServiceAction::Restart | ServiceAction::Enable => Effect::AddsWork,
            ServiceAction::Stop | ServiceAction::Disable => Effect::Changes,
            ServiceAction::Status | ServiceAction::Logs => Effect::Reads,
        }
    }

    fn resources(&self) -> Vec<Resource> {
        // Which files it reads is not known here, so it waits for any that is being written.
        let reads_env = matches!(self.action, ServiceAction::Start | ServiceAction::Restart);
        reads_env
            .then(|| Resource::every("env"))
            .into_iter()
            .chain([Resource::one("service", &self.name)])
            .collect()
    }

    fn precedence(&self) -> Precedence {
        match self.effect() {
            Effect::Reads => Precedence::default(),
            _ => Precedence::of(format!("service {}", self.name)),
        }
    }
}

/// Beneath the user's own resource: ordered with her provisioning and revocation, but not with her other things.
fn of_user(user: &Username, kind: &str, name: &RuntimeName) -> Resource {
    Resource::one("user", format!("{user}/{kind}/{name}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::tests::refused;

    #[test]
    fn what_systemd_would_misread_is_refused() {
        for (field, value, expected) in [
            ("description", json!("a\nExecStartPre=/bin/evil"), "description: a newline"),
            ("description", json!("a\\"), "description: a unit file cannot hold"),
            ("command", json!(["+/bin/true"]), "command[0]: expected an absolute path"),
            ("command", json!("sleep 600"), "each argument as an item of its own"),
            ("command", json!(["true", "a\u{0}"]), "command[1]: systemd cannot pass the character U+0000"),
            ("command", json!([]), "command: this field is required"),
            ("name", json!("../ssh"), "name: \"../ssh\" is not allowed"),
        ] {
            let mut params = json!({"name": "a", "user": "ana", "command": ["true"]});
            params[field] = value;
            refused::<InstallServiceUnit>(params, expected);
        }
        refused::<WriteEnvFile>(json!({"name": "a", "env": {"1A": ""}}), "\"1A\" is not allowed");
        refused::<WriteEnvFile>(json!({"name": "a", "env": {"A": 1.10}}), "env.A: put this text in quotes");
        refused::<WriteEnvFile>(
            json!({"name": "a", "env": {"A": ""}, "secret_env": {"A": ""}}),
            "in env too",
        );
        refused::<WriteEnvFile>(
            json!({"name": "a", "secret_env": {"A": {"sealed": "x"}}}),
            "secret_env.A: nothing is sealed",
        );
    }
}
