//! What a lab has left on the host, found without trusting the code that removes it.

use std::fs;

use super::cgroup::Cgroup;
use super::registry;

/// Describes each folder, cgroup, process and mount of the named lab. Empty once the lab is down.
///
/// A lab's namespaces have no names, so none outlasts these.
pub fn leftovers(name: &str) -> Vec<String> {
    search(name).unwrap_or_else(|error| vec![format!("cannot tell: {error:#}")])
}

fn search(name: &str) -> anyhow::Result<Vec<String>> {
    let (folder, cgroup) = (registry::folder(name)?, Cgroup::of_lab(name)?);
    let mut found = Vec::new();
    for (kind, path) in [("folder", folder.as_path()), ("cgroup", cgroup.path())] {
        if path.try_exists()? {
            found.push(format!("{kind} {}", path.display()));
        }
    }

    let in_folder = format!("{}/", folder.display());
    let in_cgroup = format!("/{}/", cgroup.path().file_name().unwrap_or_default().display());
    for entry in fs::read_dir("/proc")? {
        let process = entry?.path();
        let read = |file| fs::read_to_string(process.join(file));
        // Unreadable for what is no process, or has ended and so holds nothing.
        let (Ok(mounts), Ok(cgroups), Ok(command)) = (read("mountinfo"), read("cgroup"), read("comm")) else {
            continue;
        };
        let who = format!("{} ({})", process.display(), command.trim());
        if cgroups.contains(&in_cgroup) {
            found.push(format!("process {who}"));
        }
        if mounts.contains(&in_folder) {
            found.push(format!("mount in {who}"));
        }
    }
    Ok(found)
}
