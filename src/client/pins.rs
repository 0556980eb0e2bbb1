//! Which identity goes with which node name: a file of `NAME KEY` lines that a team can share.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Error, Result};
use crate::base::{file, text};
use crate::protocol::PublicKey;

pub struct Pins {
    path: PathBuf,
    content: String,
    keys: HashMap<String, PublicKey>,
}

fn entry(line: &str) -> Option<(String, &str)> {
    let line = Some(text::trim(line)).filter(|line| !line.is_empty() && !line.starts_with('#'))?;
    let (name, key) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    Some((name.to_lowercase(), key))
}

impl Pins {
    pub fn load(path: &Path) -> Result<Self> {
        let unreadable = |cause: String| Error::Usage(format!("cannot read {}: {cause}", path.display()));
        let content = file::if_exists(text::read_file(path))
            .map_err(|error| unreadable(error.to_string()))?
            .unwrap_or_default();
        let mut keys = HashMap::new();
        for (number, (name, key)) in
            (1..).zip(content.lines()).filter_map(|(number, line)| Some((number, entry(line)?)))
        {
            let key = key.parse().map_err(|cause| unreadable(format!("line {number}: {cause}")))?;
            if keys.insert(name.clone(), key).is_some_and(|other| other != key) {
                return Err(unreadable(format!("line {number}: {name} has a second, different key")));
            }
        }
        Ok(Self { path: path.canonicalize().unwrap_or_else(|_| path.into()), content, keys })
    }

    pub fn get(&self, name: &str) -> Option<PublicKey> {
        self.keys.get(name).copied()
    }

    /// Pins the names that have no pin yet.
    pub fn learn(&mut self, nodes: &[(&str, PublicKey)]) -> Result<()> {
        if nodes.iter().all(|(name, _)| self.keys.contains_key(*name)) {
            return Ok(());
        }
        self.rewrite(|pins| {
            let new = nodes
                .iter()
                .filter(|(name, _)| pins.get(name).is_none())
                .map(|(name, key)| format!("{name} {key}"));
            pins.content.lines().map(String::from).chain(new).collect()
        })
    }

    pub fn forget(&mut self, name: &str) -> Result<()> {
        let others = |line: &&str| entry(line).is_none_or(|(pinned, _)| pinned != name);
        self.rewrite(|pins| pins.content.lines().filter(others).map(String::from).collect())
    }

    /// Starts from the file as it is under a lock, since other commands may be pinning too.
    fn rewrite(&mut self, lines: impl FnOnce(&Self) -> Vec<String>) -> Result<()> {
        let path = self.path.clone();
        let unwritable = |error| Error::Usage(format!("cannot write {}: {error}", path.display()));
        let folder = File::open(file::folder_of(&path)).map_err(unwritable)?;
        // Some network file systems cannot lock a folder. The file is still replaced whole.
        let _ = folder.lock();
        let content: String = lines(&Self::load(&path)?).into_iter().map(|line| line + "\n").collect();
        file::replace(&path, content, file::PUBLIC).map_err(unwritable)?;
        *self = Self::load(&path)?;
        Ok(())
    }
}
