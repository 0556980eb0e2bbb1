//! The agent's settings: flags, the environment, and a file that holds the same variables.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::{Arg, ArgMatches, Args, Command};

use crate::base::time::parse_duration;
use crate::base::{file, text, variables};
use crate::catalog::values::{AbsolutePath, Username};
use crate::handlers::Policy;
use crate::protocol::dial::Address;
use crate::protocol::{Digest, Keyring, names};

#[derive(Args, Clone)]
pub struct Settings {
    /// The controller, as HOST:PORT. Once enrolled, it overrides the address given then
    #[arg(long, env = "GPUAAS_CONTROLLER")]
    pub controller: Option<Address>,
    /// The fingerprint of the controller's certificate authority
    #[arg(long, env = "GPUAAS_CA_SHA256", value_parser = names::hex_256)]
    pub ca_sha256: Option<Digest>,
    /// A token from `gpuaas tokens create`
    #[arg(long, env = "GPUAAS_ENROLLMENT_TOKEN", hide_env_values = true)]
    pub enrollment_token: Option<String>,
    /// The first keyring: `[tasks=PATTERN+PATTERN] KEY [NAME]`, with commas between. Read only to enroll
    #[arg(long, env = "GPUAAS_TASK_SIGNING_PUBKEYS")]
    pub task_signing_pubkeys: Option<Keyring>,
    /// The name to enroll under [default: the host name]
    #[arg(long, env = "GPUAAS_NODE_NAME", value_parser = names::node_name)]
    pub node_name: Option<String>,
    /// Where the identity, keyring, journal and ledger are kept
    #[arg(long, env = "GPUAAS_STATE_DIR", default_value = "/var/lib/gpuaas/node-agent")]
    pub state_dir: PathBuf,
    /// Existing accounts whose keys tasks may change
    #[arg(long, env = "GPUAAS_ADOPT_USERS", default_value = "", value_parser = list::<Username>)]
    adopt_users: std::vec::Vec<Username>,
    /// Where tasks may put homes, besides /home
    #[arg(long, env = "GPUAAS_DATA_ROOTS", default_value = "/mnt,/data,/scratch", value_parser = list::<AbsolutePath>)]
    data_roots: std::vec::Vec<AbsolutePath>,
    /// How often to ask the driver about the GPUs' health
    #[arg(long, env = "GPUAAS_GPU_CHECK_INTERVAL", default_value = "30s", value_parser = parse_duration)]
    pub gpu_check_interval: Duration,
    /// Whether containers may be privileged, or have host namespaces, host devices or added capabilities
    #[arg(long, env = "GPUAAS_ALLOW_PRIVILEGED", default_value = "false", action = clap::ArgAction::Set, value_parser = flag)]
    allow_privileged: bool,
    /// error, warn, info or debug
    #[arg(long, env = "GPUAAS_LOG_LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
}

impl Settings {
    pub fn policy(&self) -> Policy {
        let data_roots = self.data_roots.iter().map(|root| root.to_path_buf()).collect();
        Policy { adopt_users: self.adopt_users.clone(), data_roots, allow_privileged: self.allow_privileged }
    }
}

fn flag(text: &str) -> Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" | "" => Ok(false),
        _ => Err("expected true or false"),
    }
}

fn list<T: TryFrom<String, Error: ToString>>(text: &str) -> Result<Vec<T>, String> {
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    words.map(|word| T::try_from(word.into()).map_err(|cause| cause.to_string())).collect()
}

pub fn file_path() -> PathBuf {
    std::env::var_os("GPUAAS_SETTINGS_FILE").map_or("/etc/gpuaas/node-agent.env".into(), PathBuf::from)
}

/// Parses the command line, with the file's values as its defaults.
pub fn parse(definition: Command) -> anyhow::Result<ArgMatches> {
    let path = file_path();
    let read = || {
        variables::parse(&file::if_exists(text::read_file(&path))?.unwrap_or_default())
            .map_err(anyhow::Error::msg)
    };
    let values = read().with_context(|| format!("cannot read {}", path.display()));
    // Parsing comes before the complaint, so that --help works for those who cannot read the file.
    let defaults = values.as_ref().cloned().unwrap_or_default();
    let with_default = |arg: Arg| match arg.get_env().and_then(|name| defaults.get(name.to_str()?)) {
        Some(value) if !value.is_empty() || !arg.get_default_values().is_empty() => {
            arg.default_value(value).hide_default_value(true)
        }
        _ => arg,
    };
    let matches = definition.mut_subcommands(|command| command.mut_args(with_default)).get_matches();

    let settings = Settings::augment_args(Command::new(""));
    let known: Vec<_> = settings.get_arguments().filter_map(|arg| arg.get_env()?.to_str()).collect();
    for name in values?.keys().filter(|name| !known.contains(&name.as_str())) {
        // Not an error: after a rollback, the file may hold a later release's settings.
        let nearest = text::suggestion(name, known.iter().copied());
        eprintln!("warning: {}: {name} is not a setting{nearest}", path.display());
    }
    Ok(matches)
}
