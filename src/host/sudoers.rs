//! A user's passwordless sudo rule.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::exec::{self, Command};
use crate::base::file::{self, Staged};
use crate::catalog::values::Username;
use crate::protocol::{Because, Failure, fail};

const MODE: u32 = 0o440;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Absent,
    InPlace,
    /// The file is there with other content, another owner or another mode.
    Altered,
}

fn path(user: &Username) -> PathBuf {
    format!("/etc/sudoers.d/80-gpuaas-allocation-{user}").into()
}

/// Without the quotes, a name such as `sha256` or `sudoedit` would be read as a word of sudo's own.
fn content(user: &Username) -> String {
    format!("# Managed by gpuaas.\n\"{user}\" ALL=(ALL:ALL) NOPASSWD: ALL\n")
}

pub fn require_sudo() -> Result<(), Failure> {
    if exec::find("visudo").is_none() {
        fail!(
            Unsupported,
            "the program `visudo` is not installed on this host; install sudo, or set sudo=false"
        );
    }
    Ok(())
}

pub fn rule(user: &Username) -> Result<Rule, Failure> {
    let path = path(user);
    let file = match path.symlink_metadata() {
        // Only an agent without root is ever denied, and it can have written no rule.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            return Ok(Rule::Absent);
        }
        other => other.cannot(format!("read {}", path.display()))?,
    };
    let sound = file.is_file() && file.uid() == 0 && file.mode() & 0o7777 == MODE;
    let same =
        sound && std::fs::read(&path).cannot(format!("read {}", path.display()))? == content(user).as_bytes();
    Ok(if same { Rule::InPlace } else { Rule::Altered })
}

/// The file takes its name only once visudo has passed it.
pub async fn grant(user: &Username) -> Result<(), Failure> {
    let path = path(user);
    let action = format!("write {}", path.display());
    let staged = Staged::new(&path, content(user).as_bytes(), MODE).cannot(&action)?;
    Command::new("visudo").args(["--check", "--file"]).arg(staged.path()).read().await?;
    staged.commit().cannot(action)
}

pub fn withdraw(user: &Username) -> Result<(), Failure> {
    let path = path(user);
    file::remove(&path).cannot(format!("remove {}", path.display()))
}

/// Confirms that sudo reads the rule. Returns visudo's complaint about someone else's file, if it has one.
pub async fn confirm(user: &Username) -> Result<Option<String>, Failure> {
    let path = path(user);
    let check = Command::new("visudo").arg("--check").finish().await?;
    let complaint = check.transcript.most_telling().filter(|_| check.code() != Some(0)).map(String::from);
    let read = match complaint {
        None => check.stdout.contains(&format!("{}: parsed OK", path.display())),
        // visudo lists nothing then, though sudo itself may pass over the fault.
        Some(_) => {
            Command::new("sudo").args(["-n", "-l", "-U", user]).read().await?.contains("NOPASSWD: ALL")
        }
    };
    if !read {
        fail!(
            VerificationFailed,
            "sudo does not read {}; /etc/sudoers needs `@includedir /etc/sudoers.d`",
            path.display()
        );
    }
    Ok(complaint)
}
