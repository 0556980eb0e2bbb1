//! What the demo shows. Each command that it prints is the command that it runs.

use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::json;

use super::fleet::{Fleet, NODE};
use crate::base::{file, text};
use crate::catalog::Entry;
use crate::cli::output::{indent, say};
use crate::cli::watch;
use crate::client::signer::KeyFile;
use crate::client::{Client, Order, Report, Submitted, Targets, Update};
use crate::protocol::wire::Task;
use crate::protocol::{SigningKey, random_bytes};

struct Tour<'a> {
    fleet: &'a Fleet,
    /// Whether the tasks run for real.
    sandboxed: bool,
    user: String,
    uid: u32,
}

pub async fn give(fleet: &mut Fleet) -> anyhow::Result<()> {
    let client = fleet.start_controller().await?;
    let obstacle = fleet.sandbox_obstacle()?;
    fleet.start_node(&client, obstacle.is_none()).await?;
    say(&format!(
        "A controller is listening on {}, and a node has enrolled with it over mTLS.",
        client.controller
    ));
    say(&match &obstacle {
        None => "The node runs in private namespaces over an overlay: its tools are real, and this machine stays as it is.".into(),
        Some(obstacle) => format!("Every change below is a DRY RUN, because {obstacle}."),
    });
    let (user, uid) = unused_account().context("cannot find an unused account name")?;
    let tour = Tour { fleet, sandboxed: obstacle.is_none(), user, uid };
    tour.gpuaas("nodes list")?;
    tour.provision_and_rotate()?;
    tour.tamper(&client).await?;

    heading("Revoke the user");
    tour.run(&format!("allocation.revoke_user username_on_node={}", tour.user))?;
    tour.show_account()?;
    heading("Everything is on record");
    tour.gpuaas("events")
}

fn unused_account() -> Option<(String, u32)> {
    use nix::unistd::{Group, User};
    let name = |n| if n == 1 { "ana".into() } else { format!("ana{n}") };
    let unused = |(name, id): &(String, u32)| {
        let users = [User::from_name(name), User::from_uid((*id).into())];
        users.iter().all(|user| matches!(user, Ok(None)))
            && matches!(Group::from_gid((*id).into()), Ok(None))
            && !Path::new("/home").join(name).exists()
    };
    (1..100).map(|n| (name(n), 20_000 + n)).find(unused)
}

fn heading(text: &str) {
    say(&format!("\n== {text}"));
}

impl Tour<'_> {
    fn provision_and_rotate(&self) -> anyhow::Result<()> {
        let Self { user, uid, .. } = self;
        for device in ["laptop", "desktop", "new-laptop"] {
            let key = SigningKey::from_seed(&random_bytes()).public_key();
            file::replace(
                &self.fleet.folder.join(format!("{device}.pub")),
                format!("{key} {user}@{device}\n"),
                file::PUBLIC,
            )?;
        }
        heading("Provision a user with two keys");
        let has_sudo = ["/usr/sbin/visudo", "/usr/bin/visudo"].iter().any(|path| Path::new(path).exists());
        if !has_sudo {
            say("This machine has no sudo, so the user gets none.");
        }
        let provision =
            format!("allocation.provision_user username_on_node={user} uid={uid} gid={uid} sudo={has_sudo}");
        self.run(&format!("{provision} ssh_public_keys=@laptop.pub ssh_public_keys=@desktop.pub"))?;
        self.show_account()?;

        heading("Rotate a key");
        // After a dry run there is no account whose keys could be replaced.
        let rotate = if self.sandboxed {
            format!("allocation.install_authorized_keys username_on_node={user}")
        } else {
            provision
        };
        self.run(&format!("{rotate} ssh_public_keys=@new-laptop.pub ssh_public_keys=@desktop.pub"))?;
        self.show_account()
    }

    async fn tamper(&self, client: &Client) -> anyhow::Result<()> {
        heading("Tamper with a signed task, as a hostile controller might");
        let signer = KeyFile::read(&self.fleet.folder.join("signing_key"))?.unlock(|| Ok(String::new()))?;
        let node = client.resolve(Targets::Named(vec![NODE.into()])).await?.remove(0);
        let order =
            Order::new(Entry::find("allocation.revoke_user")?, json!({ "username_on_node": "someone" }))?;
        let mut task = order.sign(&node, &signer)?;
        let genuine: Task = task.peek()?;
        let params_json = genuine.params_json.replace("someone", &self.user);
        say(&format!("Signed:  {} {}\nSent:    {0} {params_json}", genuine.task_type, genuine.params_json));
        task.payload = prost::Message::encode_to_vec(&Task { params_json, ..genuine });

        let mut placed = vec![Submitted { report: Report::of_task(&task), task, online: true }];
        client.submit(&mut placed, &[0]).await?;
        let mut error = None;
        let show = |update: Update<'_>| {
            if let Update::Ended(report) = update {
                say(&watch::render(report));
                error.clone_from(&report.error);
            }
        };
        client.follow(placed, &client.pins()?, show).await?;
        ensure!(error.as_deref() == Some("bad_signature"), "the node did not refuse the tampered task");
        Ok(())
    }

    fn show_account(&self) -> anyhow::Result<()> {
        if !self.sandboxed {
            return Ok(());
        }
        let user = &self.user;
        say("\nOn the node:");
        for path in [
            "/etc/passwd".into(),
            format!("/home/{user}/.ssh/authorized_keys"),
            format!("/etc/sudoers.d/80-gpuaas-allocation-{user}"),
        ] {
            let content = file::if_exists(text::read_file(&self.fleet.node_path(&path)))?.unwrap_or_default();
            let hers = |line: &&str| {
                line.starts_with(&format!("{user}:")) || (path != "/etc/passwd" && !line.starts_with('#'))
            };
            match content.lines().filter(hers).collect::<Vec<_>>().join("\n") {
                lines if !lines.is_empty() => say(&indent(&format!("{path}\n{}", indent(&lines)))),
                _ if path == "/etc/passwd" => say(&format!("  /etc/passwd has no {user}")),
                _ => {}
            }
        }
        Ok(())
    }

    fn run(&self, task: &str) -> anyhow::Result<()> {
        self.gpuaas(&format!("run {task} --node {NODE}{}", if self.sandboxed { "" } else { " --dry-run" }))
    }

    fn gpuaas(&self, arguments: &str) -> anyhow::Result<()> {
        say(&format!("\n$ gpuaas {arguments}"));
        let status = self.fleet.command("gpuaas").args(arguments.split(' ')).status()?;
        ensure!(status.success(), "`gpuaas {arguments}` failed");
        Ok(())
    }
}
