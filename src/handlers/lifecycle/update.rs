//! The agent's side of a self-update. One task spans two processes: the old agent starts it, and
//! whichever agent the updater leaves running takes it up from the journal and answers.

use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

use tokio::time::{Instant, sleep};

use super::real_paths;
use crate::base::{file, text, variables};
use crate::catalog::Task;
use crate::catalog::lifecycle::{SelfUpdate, Updated};
use crate::handlers::{Context, Handler, expect_nothing_left};
use crate::host::download::Download;
use crate::host::installation::{self, PACKAGE, Phase, UPDATE_LOG, Update, UpdateFolder};
use crate::host::transcript::Transcript;
use crate::host::{exec, packages, progress, repack};
use crate::protocol::{Because, Code, Failure, Keyring, fail, names};

const PACKAGE_BYTES: u64 = 1 << 30;
/// Beyond the trial: time for two installations and their waits for the lock.
const UPDATER_PATIENCE: Duration = Duration::from_secs(3600);
const TOKEN_SETTING: &str = "GPUAAS_ENROLLMENT_TOKEN";
const PREVIOUS_VERSION: &str = "previous_version";

pub enum Step {
    InstallRuntime(String),
    Install {
        from: String,
        to: String,
        /// `None` once the updater has it.
        download: Option<Incoming>,
    },
    ReplaceKeys(Keyring),
    StoreToken(String),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InstallRuntime(package) => write!(f, "install {package}"),
            Self::Install { from, to, .. } => write!(f, "install {PACKAGE} {to} in place of {from}"),
            Self::ReplaceKeys(_) => f.write_str("replace the unrestricted keys"),
            Self::StoreToken(_) => f.write_str("store the enrollment token"),
        }
    }
}

/// An update that is being put together. It is deleted unless it gets the real folder's name.
pub struct Incoming(UpdateFolder);

impl Drop for Incoming {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0.0);
    }
}

impl SelfUpdate {
    /// This task's update, once the updater has been given it.
    fn under_way(cx: &Context) -> Result<Option<Update>, Failure> {
        Ok(UpdateFolder::of(&cx.node.state_folder).read()?.filter(|update| update.task_id == cx.task_id))
    }

    /// Downloading is part of the plan, so that a wrong package is rejected with nothing touched.
    async fn plan_install(&self, cx: &Context) -> Result<Option<Step>, Failure> {
        let to = self.expected_version.to_string();
        if let Some(update) = Self::under_way(cx)? {
            return Ok(Some(Step::Install { from: update.previous_version, to, download: None }));
        }
        let installed = installation::require_packaged().await?;
        let from = cx.remember(PREVIOUS_VERSION, installed.version)?;
        if from == to && installed.configured && installation::runs_installed_program(std::process::id()) {
            return Ok(None);
        }
        if !self.allow_downgrade && packages::is_older(&to, &from).await? {
            fail!(
                Policy,
                "{to} is older than the installed {from}; allow_downgrade=true installs it all the same"
            );
        }
        let download = self.fetch(cx).await?;
        if !cx.dry_run {
            packages::wait_for_lock(cx.timeout(Self::TIMEOUT) / 2).await?;
            wait_for_earlier_updater().await?;
        }
        Ok(Some(Step::Install { from, to, download: Some(download) }))
    }

    async fn fetch(&self, cx: &Context) -> Result<Incoming, Failure> {
        let incoming = Incoming(UpdateFolder(cx.node.state_folder.join("update.new")));
        fs::create_dir_all(&incoming.0.0).cannot("make room for the download")?;
        let download = Download {
            url: &self.package_url,
            sha256: self.package_sha256,
            most_bytes: PACKAGE_BYTES,
            ca_bundle: self.ca_bundle_path.as_deref(),
            credentials: self.registry_env_file.as_deref(),
        };
        download.to(&incoming.0.new_package()).await?;
        let (found, architecture) =
            (packages::identify(&incoming.0.new_package()).await?, packages::architecture().await?);
        let fields = [
            ("name", found.name, PACKAGE),
            ("version", found.version, &*self.expected_version),
            ("architecture", found.architecture, &architecture),
        ];
        match fields.iter().find(|(_, found, expected)| found != expected) {
            Some((field, found, expected)) => {
                fail!(BadDownload, "the package's {field} is {found}, not {expected}")
            }
            None => Ok(incoming),
        }
    }

    fn missing_runtime(&self) -> Option<Step> {
        let wanted = self.install_container_runtime && &*self.container_runtime_package != "none";
        let present =
            ["dockerd", "docker", "podman", "nerdctl"].iter().any(|program| exec::find(program).is_some());
        (wanted && !present).then(|| Step::InstallRuntime(self.container_runtime_package.to_string()))
    }

    /// What follows an update that has held.
    fn plan_settings(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        let (current, new_keys) =
            (cx.state().keyring()?, self.new_keys().map_err(|cause| Code::InvalidParams.with(cause))?);
        let mut keyring = current.clone();
        let replaced = current.keys().iter().filter(|key| key.is_unrestricted() && !new_keys.is_empty());
        replaced
            .filter(|old| new_keys.iter().all(|new| new.key != old.key))
            .for_each(|old| keyring.remove(&old.key));
        let added =
            new_keys.into_iter().filter(|new| current.get(&new.key).is_none_or(|old| !old.is_unrestricted()));
        added.for_each(|new| keyring.insert(new));

        let token = self.enrollment_token.as_ref().map(|token| names::hex_256(token.expose())).transpose();
        let token = token
            .map_err(|cause| Code::InvalidParams.with(format!("enrollment_token: {cause}")))?
            .map(hex::encode);
        let stored = variables::parse(&read_settings(cx)?).unwrap_or_default().remove(TOKEN_SETTING);
        let store = token.filter(|token| Some(token) != stored.as_ref()).map(Step::StoreToken);
        Ok((keyring != current).then_some(Step::ReplaceKeys(keyring)).into_iter().chain(store).collect())
    }

    async fn give_to_updater(
        &self,
        incoming: Incoming,
        previous_version: String,
        cx: &Context,
    ) -> Result<(), Failure> {
        repack::repack(PACKAGE, &incoming.0.previous_package()).await?;
        installation::copy_self_as_updater()?;
        incoming.0.write(&Update {
            task_id: cx.task_id.clone(),
            version: self.expected_version.to_string(),
            previous_version,
            reconnect_seconds: self.reconnect_timeout_seconds,
            starts: 0,
            phase: Phase::Installing,
        })?;
        cx.hand_over()?;
        let (folder, log) = (UpdateFolder::of(&cx.node.state_folder).0, Path::new(UPDATE_LOG));
        let replace = || {
            file::if_exists(fs::rename(log, log.with_extension("log.1")))?;
            file::if_exists(fs::remove_dir_all(&folder))?;
            fs::rename(&incoming.0.0, &folder)?;
            fs::File::open(&cx.node.state_folder)?.sync_all()
        };
        replace().cannot("hand the update over")
    }

    async fn see_through(&self, cx: &Context) -> Result<(), Failure> {
        let (folder, start) = (UpdateFolder::of(&cx.node.state_folder), Instant::now());
        // In this order: an updater that is not live and has not finished has never been started.
        if !installation::updater_is_live().await?
            && Self::under_way(cx)?.is_some_and(|update| !update.phase.is_final())
        {
            installation::start_updater("update", &cx.node.state_folder).await?;
        }
        let mut confirmed = false;
        while let Some(update) = Self::under_way(cx)? {
            let with_log = |code: Code, message: String| {
                let log = Transcript::of(&text::read_file(Path::new(UPDATE_LOG)).unwrap_or_default());
                Err(Failure { code, message, log_tail: log.lines().map(String::from).collect() })
            };
            match update.phase {
                Phase::Held => return Ok(()),
                Phase::RolledBack { cause } => {
                    return with_log(
                        Code::RolledBack,
                        format!("{cause}, so {} is back", update.previous_version),
                    );
                }
                Phase::NotStarted { cause } => fail!(Busy, "{cause}"),
                _ if start.elapsed()
                    > UPDATER_PATIENCE + Duration::from_secs(update.reconnect_seconds.into()) =>
                {
                    return with_log(
                        Code::Timeout,
                        "the updater has not finished, and goes on by itself".into(),
                    );
                }
                Phase::OnTrial
                    if cx.node.connected.get()
                        && installation::runs_installed_program(std::process::id()) =>
                {
                    if !folder.confirmation().exists() {
                        file::replace(&folder.confirmation(), "", file::PRIVATE)
                            .cannot("confirm the update")?;
                    }
                    if !std::mem::replace(&mut confirmed, true) {
                        progress::report(&format!("{} has reconnected", cx.node.version));
                    }
                }
                Phase::Installing | Phase::OnTrial | Phase::RollingBack { .. } => {}
            }
            sleep(Duration::from_millis(100)).await;
        }
        fail!(HostError, "the update's state has gone from {}", folder.0.display())
    }
}

/// The last one may still be tidying up after an outcome that has been reported.
async fn wait_for_earlier_updater() -> Result<(), Failure> {
    for _ in 0..120 {
        if !installation::updater_is_live().await? {
            return Ok(());
        }
        sleep(Duration::from_millis(250)).await;
    }
    fail!(Busy, "an earlier update is still at work; see {UPDATE_LOG}")
}

fn read_settings(cx: &Context) -> Result<String, Failure> {
    let path = &cx.node.settings_file;
    Ok(file::if_exists(text::read_file(path)).cannot(format!("read {}", path.display()))?.unwrap_or_default())
}

impl Handler for SelfUpdate {
    type Step = Step;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        let settings = self.plan_settings(cx)?;
        let runtime = self.missing_runtime().filter(|_| !cx.is_handed_over());
        Ok(runtime.into_iter().chain(self.plan_install(cx).await?).chain(settings).collect())
    }

    async fn apply(&self, step: Step, cx: &Context) -> Result<(), Failure> {
        match step {
            Step::InstallRuntime(package) => packages::install(&[&package]).await,
            Step::Install { from, download, .. } => {
                if let Some(incoming) = download {
                    self.give_to_updater(incoming, from, cx).await?;
                }
                self.see_through(cx).await
            }
            Step::ReplaceKeys(keyring) => Ok(cx.state().put(&keyring)?),
            Step::StoreToken(token) => {
                let (path, content) =
                    (&cx.node.settings_file, variables::with(&read_settings(cx)?, TOKEN_SETTING, &token));
                file::replace(path, content, file::PRIVATE).cannot(format!("write {}", path.display()))
            }
        }
    }

    async fn verify(&self, cx: &Context) -> Result<Updated, Failure> {
        expect_nothing_left(&self.plan_settings(cx)?)?;
        let installed = installation::require_packaged().await?.version;
        if installed != *self.expected_version {
            fail!(VerificationFailed, "dpkg lists version {installed}, not {}", self.expected_version);
        }
        if cx.node.version != installed {
            cx.warn(format!("the program in package {installed} calls itself {}", cx.node.version));
        }
        Ok(Updated {
            update_scheduled: Self::under_way(cx)?.is_some(),
            expected_version: self.expected_version.clone(),
            previous_version: cx.recall(PREVIOUS_VERSION)?.unwrap_or_default(),
            agent_version: cx.node.version.into(),
            enrollment_token_refreshed: self.enrollment_token.is_some(),
            task_signing_verifier_count: cx.state().keyring()?.keys().len(),
            log_path: UPDATE_LOG.into(),
            reason: self.reason.clone(),
            paths: real_paths(&self.expected, cx),
        })
    }
}
