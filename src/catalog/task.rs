//! What every task type declares about itself.

use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::limits;

pub trait Task: DeserializeOwned + JsonSchema + 'static {
    const TYPE: &str;
    const TIMEOUT: Duration = Duration::from_secs(120);
    /// Whether the task can change whose tasks this node runs. Only an unrestricted key may send one,
    /// and the node admits nothing else until it has ended.
    const CHANGES_TRUST: bool = false;

    type Output: Serialize + JsonSchema;

    /// Checks what no single field can. The message starts with a field's name.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }

    fn effect(&self) -> Effect;

    /// Whether a person at a terminal is asked first.
    fn destructive(&self) -> bool {
        false
    }

    /// Tasks whose resources overlap run in the order submitted. Others run side by side.
    fn resources(&self) -> Vec<Resource> {
        Vec::new()
    }

    fn precedence(&self) -> Precedence {
        Precedence::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Reads,
    Changes,
    /// Brings new tenant work, which a drained node refuses.
    AddsWork,
    /// Takes away access or trust, so it never waits for a free slot and outlasts a long outage.
    RemovesAccess,
}

impl Effect {
    pub fn default_validity(self) -> Duration {
        match self {
            Self::RemovesAccess => limits::VALIDITY,
            Self::Reads | Self::Changes | Self::AddsWork => Duration::from_secs(3600),
        }
    }
}

/// A path such as `user/ana`. It overlaps itself and everything beneath it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resource(String);

impl Resource {
    pub fn one(kind: &str, name: impl fmt::Display) -> Self {
        Self(format!("{kind}/{name}"))
    }

    pub fn every(kind: &str) -> Self {
        Self(kind.into())
    }

    pub fn whole_node() -> Self {
        Self(String::new())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The paths above this one, starting from the empty path of the whole node.
    pub fn ancestors(&self) -> impl Iterator<Item = &str> {
        let root = (!self.0.is_empty()).then_some("");
        root.into_iter().chain(self.0.match_indices('/').map(|(end, _)| &self.0[..end]))
    }
}

/// Keeps a delayed task from undoing a later one. Objects are named as a person would read them.
#[derive(Debug, Default)]
pub struct Precedence {
    /// The task is superseded if one of these bears a later issue time.
    pub yields_to: Vec<String>,
    /// These take the task's issue time once it starts to apply.
    pub marks: Vec<String>,
}

impl Precedence {
    /// The newest change to this object wins.
    pub fn of(object: String) -> Self {
        Self { yields_to: vec![object.clone()], marks: vec![object] }
    }

    pub fn yielding_to(mut self, objects: impl IntoIterator<Item = String>) -> Self {
        self.yields_to.extend(objects);
        self
    }

    pub fn marking(mut self, objects: impl IntoIterator<Item = String>) -> Self {
        self.marks.extend(objects);
        self
    }
}
