//! The demo's processes and files.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};
use tokio::time::{Instant, sleep};

use super::{AGENT, CONTROLLER, TIED, part, sandbox};
use crate::base::text;
use crate::cli::tokens::shell_word;
use crate::client::signer::KeyFile;
use crate::client::{self, Client};
use crate::protocol::wire::{CreateTokenRequest, ListNodesRequest};

pub const NODE: &str = "demo";
/// None of these can reach outside the sandbox, and none can widen this list.
const SCOPE: &str = "allocation.provision_user+allocation.install_authorized_keys+allocation.revoke_user\
                     +allocation.reconcile_managed_authorized_key+node.revoke_key+node.heartbeat_check+node.inventory";
const NOBODY: u32 = 65_534;
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Fleet {
    pub folder: PathBuf,
    /// Removes the folder when dropped, unless the user named it.
    temporary: Option<tempfile::TempDir>,
    keep: bool,
    /// The controller first. It leads the process group that all are in.
    children: Vec<Child>,
}

impl Fleet {
    pub fn new(folder: Option<PathBuf>, keep: bool) -> anyhow::Result<Self> {
        let (folder, temporary) = match folder {
            Some(folder) => {
                fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
                ensure!(folder.read_dir()?.next().is_none(), "{} is not empty", folder.display());
                (folder.canonicalize()?, None)
            }
            None => tempfile::Builder::new()
                .prefix("gpuaas-demo-")
                .tempdir()
                .map(|it| (it.path().to_owned(), Some(it)))?,
        };
        Ok(Self { folder, temporary, keep, children: Vec::new() })
    }

    pub fn config(&self) -> PathBuf {
        self.folder.join("config.toml")
    }

    /// One of the programs, with none of the caller's own settings.
    pub fn command(&self, name: &str) -> Command {
        let mut command = part(name);
        for (variable, _) in
            std::env::vars_os().filter(|(variable, _)| variable.as_encoded_bytes().starts_with(b"GPUAAS_"))
        {
            command.env_remove(variable);
        }
        command.env("GPUAAS_CONFIG", self.config()).env("GPUAAS_SETTINGS_FILE", "/dev/null");
        command
            .env("GPUAAS_DATA_DIR", self.folder.join("controller"))
            .current_dir(&self.folder)
            .stdin(Stdio::null());
        command
    }

    fn start(&mut self, mut command: Command, log: &str) -> anyhow::Result<()> {
        let log = File::create(self.folder.join(log))?;
        command.envs((!self.keep).then_some((TIED, "1"))).env_remove("JOURNAL_STREAM");
        command.process_group(self.children.first().map_or(0, |leader| leader.id().cast_signed()));
        self.children.push(command.stdout(log.try_clone()?).stderr(log).spawn()?);
        Ok(())
    }

    pub async fn start_controller(&mut self) -> anyhow::Result<Client> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        succeed(self.command(CONTROLLER).args(["init", "--address", &address]))?;
        let mut serve = self.command(CONTROLLER);
        serve.args(["serve", "--listen", &address]);
        self.start(serve, "controller.log")?;
        let config = self.config();
        self.wait_for("the controller", async || {
            Client::connect(client::load_profile(&config).ok()?).await.ok()
        })
        .await
    }

    /// Why the node cannot have a sandbox here, if it cannot.
    pub fn sandbox_obstacle(&self) -> anyhow::Result<Option<String>> {
        if !geteuid().is_root() {
            return Ok(Some("this is not running as root".into()));
        }
        fs::create_dir(self.folder.join("sandbox"))?;
        let probe = succeed(self.command(sandbox::OUTER).args(["sandbox", "--version"]));
        Ok(probe.err().map(|error| format!("this machine allows no sandbox ({error})")))
    }

    pub async fn start_node(&mut self, client: &Client, sandboxed: bool) -> anyhow::Result<()> {
        let key = KeyFile::create(&self.folder.join("signing_key"), "demo")?.public()?;
        let request =
            CreateTokenRequest { labels: [("site".into(), "demo".into())].into(), ..Default::default() };
        let token = client.call(async |api| api.create_token(request).await).await?.secret;

        let mut agent = self.command(if sandboxed { sandbox::OUTER } else { AGENT });
        if sandboxed {
            agent.args(["sandbox", "run"]);
        } else {
            let state = self.folder.join("node");
            fs::create_dir(&state)?;
            // With no sandbox, an agent that kept root could change this machine for real.
            if geteuid().is_root() {
                fs::set_permissions(&self.folder, fs::Permissions::from_mode(0o711))?;
                chown(&state, Some(NOBODY), Some(NOBODY))?;
                agent.uid(NOBODY).gid(NOBODY);
            }
            agent.args(["run", "--state-dir", "node"]);
        }
        agent.args(["--node-name", NODE, "--controller", &client.controller.to_string()]);
        agent.args([
            "--ca-sha256",
            &hex::encode(client.ca_sha256),
            "--task-signing-pubkeys",
            &format!("tasks={SCOPE} {key}"),
        ]);
        agent.env("GPUAAS_ENROLLMENT_TOKEN", token);
        self.start(agent, "node.log")?;
        let online =
            async || client.nodes(ListNodesRequest::default()).await.ok()?.pop().filter(|node| node.online);
        self.wait_for("the node", online).await.map(drop)
    }

    /// The sandbox's files, as seen from out here.
    pub fn node_path(&self, path: &str) -> PathBuf {
        Path::new(&format!("/proc/{}/root", self.children.last().map_or(0, Child::id)))
            .join(path.trim_start_matches('/'))
    }

    async fn wait_for<T>(
        &mut self,
        what: &str,
        mut ready: impl AsyncFnMut() -> Option<T>,
    ) -> anyhow::Result<T> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE
            && self.children.iter_mut().all(|child| matches!(child.try_wait(), Ok(None)))
        {
            if let Some(value) = ready().await {
                return Ok(value);
            }
            sleep(Duration::from_millis(20)).await;
        }
        bail!("{what} did not start")
    }

    pub fn with_logs(&self, error: anyhow::Error) -> anyhow::Error {
        let logs = ["controller.log", "node.log"]
            .map(|log| text::read_file(&self.folder.join(log)).unwrap_or_default());
        anyhow!("{error:#}\n{}", logs.concat().trim_end())
    }

    /// Lets go of it all, and says how to take it up.
    pub fn keep(&mut self) -> anyhow::Result<String> {
        let group = self.children.first().map_or(0, Child::id);
        self.children.clear();
        let folder = shell_word(&self.folder.to_string_lossy());
        let tidy = if self.temporary.take().map(tempfile::TempDir::keep).is_some() {
            format!("; rm -r {folder}")
        } else {
            String::new()
        };
        let gpuaas = shell_word(&std::env::current_exe()?.to_string_lossy());
        Ok(format!(
            "\nThe fleet is still running. To use it:\n\n  export GPUAAS_CONFIG={folder}/config.toml\n  \
             {gpuaas} run node.inventory --node {NODE}\n\nTo stop it:\n\n  kill -TERM -{group}{tidy}"
        ))
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if let Some(leader) = self.children.first() {
            let _ = killpg(Pid::from_raw(leader.id().cast_signed()), Signal::SIGKILL);
        }
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}

fn succeed(command: &mut Command) -> anyhow::Result<()> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("error: ")
    );
    Ok(())
}
