use std::fmt;

use super::{Context, Handler, expect_nothing_left};
use crate::catalog::trust::{KeyringEntry, TrustUpdate, UpdatedTrust};
use crate::protocol::{Failure, Keyring, PublicKey, TrustedKey, fail};

pub enum Step {
    Trust(TrustedKey),
    Distrust(TrustedKey),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label =
            |key: &TrustedKey| format!("{} {}", key.key.fingerprint(), key.name).trim_end().to_owned();
        match self {
            Self::Trust(key) if key.is_unrestricted() => write!(f, "trust key {} for every task", label(key)),
            Self::Trust(key) => {
                let patterns: Vec<_> = key.patterns.iter().map(ToString::to_string).collect();
                write!(f, "trust key {} for {}", label(key), patterns.join(", "))
            }
            Self::Distrust(key) => write!(f, "stop trusting key {}", label(key)),
        }
    }
}

fn is_called(trusted: &TrustedKey, reference: &str) -> bool {
    trusted.name == reference
        || trusted.key.fingerprint() == reference
        || reference.parse::<PublicKey>() == Ok(trusted.key)
}

impl TrustUpdate {
    fn steps(&self, current: &Keyring) -> Result<Vec<Step>, Failure> {
        let mut wanted = current.clone();
        for trusted in current.keys().iter().filter(|key| self.remove.iter().any(|name| is_called(key, name)))
        {
            wanted.remove(&trusted.key);
        }
        for new in &self.add {
            let known_name = current.get(&new.key).map(|known| known.name.as_str());
            let name = new.name.as_deref().or(known_name).unwrap_or_default().into();
            wanted.insert(TrustedKey {
                key: new.key,
                name,
                patterns: new.patterns.clone().unwrap_or_default(),
            });
        }
        if !wanted.keys().iter().any(TrustedKey::is_unrestricted) {
            fail!(
                Policy,
                "this would leave no unrestricted key, and so no one who could change the keyring again"
            );
        }
        let mut added: Vec<_> =
            wanted.keys().iter().filter(|key| current.get(&key.key) != Some(key)).cloned().collect();
        // Unrestricted keys come first, so that the node has one at every moment.
        added.sort_by_key(|key| !key.is_unrestricted());
        let removed = current.keys().iter().filter(|key| wanted.get(&key.key).is_none()).cloned();
        Ok(added.into_iter().map(Step::Trust).chain(removed.map(Step::Distrust)).collect())
    }
}

impl Handler for TrustUpdate {
    type Step = Step;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        let keyring = cx.state().keyring()?;
        for reference in self.remove.iter().filter(|_| !cx.has_begun()) {
            if !keyring.keys().iter().any(|key| is_called(key, reference)) {
                cx.warn(format!("no key on the keyring is `{}`", &**reference));
            }
        }
        self.steps(&keyring)
    }

    async fn apply(&self, step: Step, cx: &Context) -> Result<(), Failure> {
        let mut keyring = cx.state().keyring()?;
        match step {
            Step::Trust(key) => keyring.insert(key),
            Step::Distrust(key) => keyring.remove(&key.key),
        }
        Ok(cx.state().put(&keyring)?)
    }

    async fn verify(&self, cx: &Context) -> Result<UpdatedTrust, Failure> {
        let keyring = cx.state().keyring()?;
        expect_nothing_left(&self.steps(&keyring)?)?;
        Ok(UpdatedTrust { keyring: KeyringEntry::list(&keyring) })
    }
}
