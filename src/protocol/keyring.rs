//! The keys whose tasks a node runs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Code, Failure, PublicKey, fail};

/// A task type, or the start of one followed by `*`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TaskPattern(String);

impl TaskPattern {
    pub fn matches(&self, task_type: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == task_type, |start| task_type.starts_with(start))
    }
}

impl TryFrom<String> for TaskPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let stem = text.strip_suffix('*').unwrap_or(&text);
        let plain = stem.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '_'));
        if text.is_empty() || text.len() > 128 || !plain {
            return Err("expected a task type, or a pattern that ends in `*` such as `workload.*`".into());
        }
        Ok(Self(text))
    }
}

impl fmt::Display for TaskPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// As text: `[tasks=PATTERN+PATTERN] KEY [NAME]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrustedKey {
    pub key: PublicKey,
    pub name: String,
    /// Empty for an unrestricted key.
    pub patterns: Vec<TaskPattern>,
}

impl TrustedKey {
    pub fn is_unrestricted(&self) -> bool {
        self.patterns.is_empty()
    }
}

impl FromStr for TrustedKey {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let (patterns, rest) = match line.trim().strip_prefix("tasks=") {
            Some(scoped) => {
                let (scope, rest) = scoped.split_once(char::is_whitespace).unwrap_or((scoped, ""));
                (
                    scope
                        .split('+')
                        .map(|pattern| pattern.to_owned().try_into())
                        .collect::<Result<_, _>>()?,
                    rest,
                )
            }
            None => (Vec::new(), line),
        };
        let (key, name) = PublicKey::parse_with_comment(rest)?;
        Ok(Self { key, name, patterns })
    }
}

impl fmt::Display for TrustedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.is_unrestricted() {
            let patterns: Vec<_> = self.patterns.iter().map(|pattern| pattern.0.as_str()).collect();
            write!(f, "tasks={} ", patterns.join("+"))?;
        }
        f.write_str(format!("{} {}", self.key, self.name).trim_end())
    }
}

/// As text: keys with commas or newlines between them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyring {
    keys: Vec<TrustedKey>,
}

impl Keyring {
    pub fn keys(&self) -> &[TrustedKey] {
        &self.keys
    }

    pub fn get(&self, key: &PublicKey) -> Option<&TrustedKey> {
        self.keys.iter().find(|trusted| trusted.key == *key)
    }

    pub fn require(&self, key: &PublicKey) -> Result<&TrustedKey, Failure> {
        self.get(key).ok_or_else(|| {
            Code::UnknownKey.with(format!("key {} is not on this node's keyring", key.fingerprint()))
        })
    }

    /// Adds a key, or replaces its name and patterns.
    pub fn insert(&mut self, trusted: TrustedKey) {
        match self.keys.iter_mut().find(|known| known.key == trusted.key) {
            Some(known) => *known = trusted,
            None => self.keys.push(trusted),
        }
    }

    pub fn remove(&mut self, key: &PublicKey) {
        self.keys.retain(|trusted| trusted.key != *key);
    }

    /// Whether `signer` may send `task_type`. No pattern reaches a type that is `unrestricted_only`.
    pub fn authorize(
        &self,
        signer: &PublicKey,
        task_type: &str,
        unrestricted_only: bool,
    ) -> Result<(), Failure> {
        let trusted = self.require(signer)?;
        if trusted.is_unrestricted() {
            return Ok(());
        }
        if unrestricted_only {
            fail!(OutOfScope, "only an unrestricted key may send {task_type}");
        }
        if !trusted.patterns.iter().any(|pattern| pattern.matches(task_type)) {
            let scope: Vec<_> = trusted.patterns.iter().map(ToString::to_string).collect();
            fail!(
                OutOfScope,
                "key {} may send only {}, not {task_type}",
                signer.fingerprint(),
                scope.join(", ")
            );
        }
        Ok(())
    }
}

impl FromStr for Keyring {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut keyring = Self::default();
        for (index, entry) in list.split([',', '\n']).filter(|entry| !entry.trim().is_empty()).enumerate() {
            let trusted: TrustedKey = entry.parse().map_err(|cause| format!("key {}: {cause}", index + 1))?;
            // Keys run together with spaces would otherwise be read as one key with a long name.
            if trusted.name.split(' ').any(|word| word == "ssh-ed25519" || word.parse::<PublicKey>().is_ok())
            {
                return Err(format!("key {}: put a comma between keys", index + 1));
            }
            keyring.insert(trusted);
        }
        if keyring.keys.is_empty() { Err("it holds no key".into()) } else { Ok(keyring) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::SigningKey;

    fn key(seed: u8) -> PublicKey {
        SigningKey::from_seed(&[seed; 32]).public_key()
    }

    #[test]
    fn patterns_limit_what_a_key_may_send() {
        let list =
            format!("{} admin, tasks=workload.*+node.inventory {} ci\ntasks=* {}", key(1), key(2), key(3));
        let keyring: Keyring = list.parse().unwrap();
        for (seed, task_type, unrestricted_only, refusal) in [
            (1, "node.trust_update", true, None),
            (2, "workload.oci_launch", false, None),
            (2, "node.inventory", false, None),
            (2, "node.inventory_x", false, Some(Code::OutOfScope)),
            (2, "allocation.revoke_user", false, Some(Code::OutOfScope)),
            (3, "node.trust_update", true, Some(Code::OutOfScope)),
            (4, "node.inventory", false, Some(Code::UnknownKey)),
        ] {
            let verdict = keyring.authorize(&key(seed), task_type, unrestricted_only);
            assert_eq!(verdict.err().map(|failure| failure.code), refusal, "{seed} {task_type}");
        }
        for trusted in keyring.keys() {
            assert_eq!(trusted.to_string().parse().as_ref(), Ok(trusted));
        }
    }

    #[test]
    fn no_key_or_scope_is_silently_dropped() {
        assert!(format!("{} {}", key(1), key(2)).parse::<Keyring>().unwrap_err().contains("comma"));
        assert!(format!("tasks= {}", key(1)).parse::<Keyring>().unwrap_err().contains("pattern"));
    }
}
