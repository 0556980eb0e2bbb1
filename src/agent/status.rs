//! `status`: what the agent on this host is doing, read from its state folder.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};

use super::identity::{Enrollment, Identity, Stored};
use super::service::LOCK_FILE;
use super::settings::Settings;
use crate::base::time::Micros;
use crate::base::{file, process};
use crate::catalog::trust::KeyringEntry;
use crate::state::records::{Drained, TENANT_KINDS};
use crate::state::{Holding, State};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Link {
    connected: bool,
    last_error: Option<String>,
}

impl Stored for Link {
    const FILE: &str = "link.json";
}

/// Tells the log, systemd and `status` about the link, each time that something changes.
pub struct LinkLog {
    folder: PathBuf,
    last: Link,
}

impl LinkLog {
    pub fn new(folder: &Path) -> Self {
        let _ = file::remove(&folder.join(Link::FILE));
        Self { folder: folder.into(), last: Link::default() }
    }

    pub fn record(&mut self, state: Result<(), String>) {
        let link = Link { connected: state.is_ok(), last_error: state.err() };
        if link == self.last {
            return;
        }
        match &link.last_error {
            None => tracing::info!("connected"),
            Some(cause) => tracing::warn!("not connected: {cause}"),
        }
        process::notify(NotifyState::Status(&link.summary().replace('\n', " ")));
        // The file is only for `status`. A full disk must not cost the link.
        let _ = link.save(&self.folder);
        self.last = link;
    }
}

impl Link {
    fn summary(&self) -> String {
        match (self.connected, &self.last_error) {
            (true, _) => "connected".into(),
            (false, Some(cause)) => format!("not connected: {cause}"),
            (false, None) => "connecting".into(),
        }
    }
}

#[derive(Serialize)]
struct Report {
    agent_version: &'static str,
    running: bool,
    enrolled: bool,
    #[serde(flatten)]
    link: Link,
    #[serde(flatten)]
    node: Option<Member>,
}

#[derive(Serialize)]
struct Member {
    node_name: String,
    node_id: String,
    identity: String,
    controller: String,
    certificate_expires_at: Micros,
    keyring: Vec<KeyringEntry>,
    unfinished_tasks: usize,
    undelivered_results: usize,
    drain: Option<Drained>,
    holdings: Vec<Holding>,
}

pub fn command(settings: &Settings, json: bool, agent_version: &'static str) -> anyhow::Result<ExitCode> {
    let folder = &settings.state_dir;
    let node = Enrollment::load(folder)?.map(|enrollment| member(enrollment, settings)).transpose()?;
    let running = matches!(file::try_lock(&folder.join(LOCK_FILE)), Ok(None));
    let link = Link::load(folder)?.filter(|_| running).unwrap_or_default();
    let report = Report { agent_version, running, enrolled: node.is_some(), link, node };
    println!("{}", if json { serde_json::to_string(&report)? } else { report.render() });
    Ok(if report.link.connected { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn member(enrollment: Enrollment, settings: &Settings) -> anyhow::Result<Member> {
    let key = Identity::load(&settings.state_dir)?
        .context("the identity file is missing")?
        .signing_key()
        .public_key();
    let state = State::open(&settings.state_dir)?;
    Ok(Member {
        node_name: enrollment.node_name,
        node_id: key.node_id(),
        identity: key.fingerprint(),
        controller: settings.controller.as_ref().unwrap_or(&enrollment.controller).to_string(),
        certificate_expires_at: enrollment.credential.validity()?.expires,
        keyring: KeyringEntry::list(&state.keyring()?),
        unfinished_tasks: state.unfinished_ids()?.len(),
        undelivered_results: state.unacknowledged_ids()?.len(),
        drain: state.get("")?,
        holdings: state.holdings(TENANT_KINDS)?,
    })
}

impl Report {
    fn render(&self) -> String {
        let mut rows = vec![(
            "Agent",
            format!("{}, {}", self.agent_version, if self.running { "running" } else { "not running" }),
        )];
        match &self.node {
            None => {
                rows.push(("Node", "not enrolled; run the command that `gpuaas tokens create` prints".into()))
            }
            Some(node) => {
                let link = if self.running { self.link.summary() } else { "not connected".into() };
                rows.extend([
                    ("Node", format!("{} ({})", node.node_name, node.node_id)),
                    ("Identity", node.identity.clone()),
                    ("Controller", format!("{}, {link}", node.controller)),
                    ("Certificate", format!("valid until {}", node.certificate_expires_at)),
                    (
                        "Tasks",
                        format!(
                            "{} unfinished, {} waiting to be reported",
                            node.unfinished_tasks, node.undelivered_results
                        ),
                    ),
                ]);
                rows.extend(node.keyring.iter().map(|key| {
                    let patterns: Vec<_> = key.patterns.iter().map(ToString::to_string).collect();
                    let scope = if patterns.is_empty() { "every task".into() } else { patterns.join(", ") };
                    ("Trusts", format!("{} {} for {scope}", key.fingerprint, key.name))
                }));
                rows.extend(
                    node.drain
                        .iter()
                        .map(|drain| ("Drained", drain.reason.as_deref().unwrap_or("yes").into())),
                );
                rows.extend(
                    node.holdings
                        .iter()
                        .map(|holding| ("Holds", format!("{} {}", holding.kind, holding.name))),
                );
            }
        }
        rows.iter().map(|(label, value)| format!("{label:<12} {value}")).collect::<Vec<_>>().join("\n")
    }
}
