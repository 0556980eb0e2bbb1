//! A project's files on the host.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::base::file::{self, if_exists};
use crate::catalog::workloads::{ComposeLaunch, WorkloadName, variables};
use crate::host::containers::labels::fingerprint;
use crate::protocol::{Because, Failure};

/// What services mount, read-only.
pub const INSTALLED: &str = "/var/lib/gpuaas/workloads";
/// In memory, since the variables pass through it.
const SCRATCH: &str = "/run/gpuaas/compose";

/// Named after its content, so that new files make new containers, and a failed launch leaves the old alone.
pub fn folder(task: &ComposeLaunch) -> Result<PathBuf, Failure> {
    Ok(Path::new(INSTALLED).join(&*task.name).join(&fingerprint(&task.files)?[..16]))
}

pub(super) fn install(task: &ComposeLaunch) -> Result<(), Failure> {
    let folder = folder(task)?;
    if task.files.is_empty() || folder.exists() {
        return Ok(());
    }
    let unfinished = folder.with_file_name("unfinished");
    let install = || {
        file::create_private_folder(Path::new(INSTALLED))?;
        if_exists(fs::remove_dir_all(&unfinished))?;
        write_all(task, &unfinished)?;
        fs::rename(&unfinished, &folder)
    };
    install().cannot(format!("write {}", folder.display()))
}

/// Deletes the versions of a project's files that hold none of these paths.
pub fn prune(name: &WorkloadName, in_use: &[&Path]) -> Result<(), Failure> {
    if_exists(fs::remove_dir_all(Path::new(SCRATCH).join(&**name))).cannot("delete a scratch folder")?;
    let versions = Path::new(INSTALLED).join(&**name);
    let prune = || {
        for version in if_exists(fs::read_dir(&versions))?.into_iter().flatten() {
            let version = version?.path();
            if !in_use.iter().any(|path| path.starts_with(&version)) {
                fs::remove_dir_all(version)?;
            }
        }
        match fs::remove_dir(&versions) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(None),
            removed => if_exists(removed),
        }
    };
    prune().map(drop).cannot(format!("tidy {}", versions.display()))
}

/// Any user in a container may read them. On the host, the folder above keeps others out.
fn write_all(task: &ComposeLaunch, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for (name, content) in &task.files {
        let path = folder.join(&**name);
        fs::create_dir_all(file::folder_of(&path))?;
        for above in path.ancestors().skip(1).take_while(|above| above.starts_with(folder)) {
            fs::set_permissions(above, Permissions::from_mode(0o755))?;
        }
        file::replace(&path, &content.0, if content.0.starts_with("#!") { 0o755 } else { file::PUBLIC })?;
    }
    Ok(())
}

/// A folder for one run of Compose.
pub(super) struct Scratch(PathBuf);

impl Scratch {
    pub fn empty(task: &ComposeLaunch) -> Result<Self, Failure> {
        let scratch = Self(Path::new(SCRATCH).join(&*task.name));
        let create = || {
            if_exists(fs::remove_dir_all(&scratch.0))?;
            file::create_private_folder(&scratch.0)?;
            fs::create_dir(scratch.project())
        };
        create().cannot(format!("create {}", scratch.0.display()))?;
        Ok(scratch)
    }

    /// With the task's files, and its variables at the end of `.env`.
    pub fn with_files(task: &ComposeLaunch) -> Result<Self, Failure> {
        let scratch = Self::empty(task)?;
        let given =
            task.files.iter().filter(|(name, _)| &***name == ".env").map(|(_, text)| format!("{}\n", text.0));
        let lines = variables(&task.env, &task.secret_env).map(|(name, value)| dotenv_line(name, value));
        let dotenv: String = given.chain(lines).collect();
        write_all(task, &scratch.project())
            .and_then(|()| file::replace(&scratch.project().join(".env"), dotenv, file::PRIVATE))
            .cannot(format!("write to {}", scratch.0.display()))?;
        Ok(scratch)
    }

    pub fn project(&self) -> PathBuf {
        self.0.join("project")
    }

    pub fn no_settings(&self) -> PathBuf {
        self.0.join("docker")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Compose's dialect: unlike systemd it expands `$` and `\n` in double quotes, and unlike Docker it drops the quotes.
fn dotenv_line(name: &str, value: &str) -> String {
    let escapes = [('\\', r"\\"), ('"', "\\\""), ('$', r"\$"), ('\n', r"\n"), ('\r', r"\r")];
    let escaped = escapes.into_iter().fold(value.to_owned(), |value, (from, to)| value.replace(from, to));
    format!("{name}=\"{escaped}\"\n")
}
