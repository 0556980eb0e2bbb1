//! What a host needs, and whether this one has it.

use std::path::Path;

use nix::sys::statvfs::statvfs;

use super::{Context, Policy, Query};
use crate::catalog::diagnosis::CheckStatus::{self, Problem, Warning};
use crate::catalog::diagnosis::{Check, Diagnosis, Doctor, LogLines, Logs};
use crate::catalog::workloads::Runtime;
use crate::host::accounts::{self, Account};
use crate::host::exec::{self, Command};
use crate::host::installation::PACKAGE;
use crate::host::key_files::KeyFiles;
use crate::host::systemd::Systemd;
use crate::host::{containers, gpu, journal, machine, packages};
use crate::protocol::{Because, Failure, fail};

const LEAST_FREE_MIB: u64 = 512;

impl Query for Logs {
    async fn answer(&self, _: &Context) -> Result<LogLines, Failure> {
        let since = self.since.map(|since| since.0);
        journal::Query { unit: self.unit.as_deref(), uid: None, kernel: self.kernel, since, tail: self.tail }
            .read()
            .await
    }
}

impl Query for Doctor {
    async fn answer(&self, cx: &Context) -> Result<Diagnosis, Failure> {
        Ok(examine(cx.policy(), &cx.node.state_folder).await.into())
    }
}

/// What was found, or what is wrong.
pub type Finding = Result<String, Failure>;

pub fn check(
    family: &'static str,
    name: &str,
    finding: Finding,
    otherwise: CheckStatus,
    remedy: &str,
) -> Check {
    let (status, detail, remedy) = match finding {
        Ok(detail) => (CheckStatus::Ok, detail, None),
        Err(failure) => (otherwise, failure.message, Some(remedy.into())),
    };
    Check { family, name: name.into(), status, detail, remedy }
}

pub async fn examine(policy: &Policy, state_folder: &Path) -> Vec<Check> {
    let shadow_tools = ["useradd", "usermod", "userdel", "groupadd", "groupmod", "groupdel", "getent"];
    let mut checks = vec![
        check("agent", "root", root(), Problem, "run the agent, and this command, as root"),
        check("agent", "system", system(), Warning, "use Debian 12 or 13, or Ubuntu 22.04 or 24.04"),
        check(
            "agent",
            "clock",
            clock().await,
            Warning,
            "run chrony or systemd-timesyncd; 5 minutes of drift rejects tasks",
        ),
        check(
            "agent",
            "disk",
            disk(state_folder),
            Problem,
            "free some space; no task runs without its journal",
        ),
        check("users", "shadow tools", programs(&shadow_tools), Problem, "apt-get install passwd"),
        check(
            "users",
            "sudo",
            sudo().await,
            Problem,
            "apt-get install sudo, and mend what `visudo -c` reports",
        ),
        check(
            "users",
            "sshd",
            sshd().await,
            Warning,
            "apt-get install openssh-server, with an AuthorizedKeysFile for each user",
        ),
        check("services", "systemd", systemd().await, Problem, "boot with systemd, and apt-get install dbus"),
        check("services", "journal", programs(&["journalctl"]), Problem, "apt-get install systemd"),
        check("containers", "runtime", container_runtime(), Warning, "apt-get install docker.io, or podman"),
        check(
            "updates",
            "package",
            package().await,
            Warning,
            "install the agent's .deb, and run `dpkg --configure -a`",
        ),
    ];
    if !gpu::bus::gpus().is_ok_and(|gpus| gpus.is_empty()) {
        checks.push(check(
            "gpus",
            "driver",
            gpu_driver().await,
            Problem,
            "install or reload the NVIDIA driver",
        ));
        checks.push(check(
            "gpus",
            "kernel log",
            kernel_log(),
            Warning,
            "let the agent read /dev/kmsg, or Xids go unseen",
        ));
    }
    for name in &policy.adopt_users {
        checks.push(check(
            "users",
            &format!("adopted user {name}"),
            adoptable(name).await,
            Warning,
            "correct GPUAAS_ADOPT_USERS",
        ));
    }
    checks
}

fn root() -> Finding {
    match nix::unistd::geteuid().as_raw() {
        0 => Ok("running as root".into()),
        uid => fail!(Unsupported, "running as uid {uid}"),
    }
}

fn system() -> Finding {
    let os = machine::operating_system();
    let (version, kernel) = (os.version.unwrap_or_default(), os.kernel.unwrap_or_default());
    let found = format!("{} {version}, Linux {kernel}", os.id);
    match (os.id.as_str(), version.as_str()) {
        ("debian", "12" | "13") | ("ubuntu", "22.04" | "24.04") => Ok(found),
        _ => fail!(Unsupported, "{found}"),
    }
}

async fn clock() -> Finding {
    match Command::new("timedatectl")
        .args(["show", "--value", "--property=NTPSynchronized"])
        .read()
        .await?
        .trim()
    {
        "yes" => Ok("synchronized".into()),
        _ => fail!(Unsupported, "not synchronized"),
    }
}

fn disk(folder: &Path) -> Finding {
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let usage = statvfs(nearest).cannot(format!("inspect {}", nearest.display()))?;
    match (usage.blocks_available() * usage.fragment_size()) >> 20 {
        free @ LEAST_FREE_MIB.. => Ok(format!("{free} MiB free for {}", folder.display())),
        free => fail!(HostError, "only {free} MiB free for {}", folder.display()),
    }
}

fn programs(names: &[&str]) -> Finding {
    match names.iter().find(|name| exec::find(name).is_none()) {
        Some(missing) => fail!(Unsupported, "{missing} is not installed"),
        None => Ok("installed".into()),
    }
}

async fn sudo() -> Finding {
    Command::new("visudo").arg("--check").read().await.map(|_| "visudo accepts every file".into())
}

async fn sshd() -> Finding {
    let example = Account { name: "USER".into(), uid: 20_001, gid: 20_001, home: "/home/USER".into() };
    match KeyFiles::locate(&example).await? {
        (_, Some(doubt)) => fail!(Unsupported, "{doubt}"),
        (files, None) => Ok(format!(
            "keys go in {}",
            files.paths.first().map(|path| path.to_string_lossy()).unwrap_or_default()
        )),
    }
}

async fn systemd() -> Finding {
    Ok(format!("version {}", Systemd::connect().await?.version().await?))
}

async fn package() -> Finding {
    match packages::installed(PACKAGE).await? {
        Some(installed) if installed.configured => Ok(format!("{PACKAGE} {}", installed.version)),
        Some(installed) => fail!(HostError, "{PACKAGE} {} is only half installed", installed.version),
        None => fail!(Unsupported, "{PACKAGE} is not installed as a package"),
    }
}

async fn adoptable(name: &str) -> Finding {
    match accounts::resolve_accounts(&[name.into()]).await?.pop() {
        Some(Account { uid: 0, .. }) => fail!(Policy, "it has uid 0, and is never adopted"),
        Some(account) => Ok(format!("uid {}", account.uid)),
        None => fail!(NotFound, "there is no such account"),
    }
}

async fn gpu_driver() -> Finding {
    let survey = gpu::survey().await?;
    match survey.driver.problem {
        Some(problem) => fail!(Unsupported, "{problem}"),
        None => Ok(format!("version {}", survey.driver.version.unwrap_or_default())),
    }
}

fn kernel_log() -> Finding {
    gpu::xid::KernelLog::open().map(|_| "readable".into())
}

/// Does not connect, which would start a daemon that waits on its socket.
fn container_runtime() -> Finding {
    match Runtime::ALL.into_iter().find(|runtime| containers::program(*runtime).is_some()) {
        Some(runtime) => {
            Ok(format!("{runtime} is installed; workload.oci_runtime_status says what it can do"))
        }
        None => fail!(Unsupported, "neither Docker nor Podman is installed"),
    }
}
