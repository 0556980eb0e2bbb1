//! What each task takes and gives. No I/O happens here.
//!
//! A task is one type, and its schema, validation, docs and scheduling all come from that type.

pub mod diagnosis;
pub mod gpu;
pub mod lifecycle;
pub mod node;
pub mod params;
pub mod services;
pub mod ssh_key;
mod task;
pub mod trust;
pub mod users;
pub mod values;
pub mod workloads;

use std::time::Duration;

use schemars::Schema;
use serde_json::Value;

pub use task::{Effect, Precedence, Resource, Task};

use crate::base::text;
use crate::protocol::{Code, Failure};

/// Calls a generic function once for each task type. The CLI and the agent both start from this list.
macro_rules! each_task {
    ($call:ident) => {{
        use $crate::catalog::*;
        vec![
            $call::<users::ProvisionUser>(),
            $call::<users::InstallAuthorizedKeys>(),
            $call::<users::ReconcileManagedKey>(),
            $call::<users::RevokeUser>(),
            $call::<users::RevokeKey>(),
            $call::<services::WriteEnvFile>(),
            $call::<services::InstallServiceUnit>(),
            $call::<services::ServiceControl>(),
            $call::<workloads::OciRuntimeStatus>(),
            $call::<workloads::OciLaunch>(),
            $call::<workloads::Control<workloads::Oci>>(),
            $call::<workloads::Remove<workloads::Oci>>(),
            $call::<workloads::ComposeLaunch>(),
            $call::<workloads::Control<workloads::Compose>>(),
            $call::<workloads::Remove<workloads::Compose>>(),
            $call::<node::HeartbeatCheck>(),
            $call::<node::Inventory>(),
            $call::<diagnosis::Doctor>(),
            $call::<diagnosis::Logs>(),
            $call::<lifecycle::Drain>(),
            $call::<lifecycle::Resume>(),
            $call::<lifecycle::Reboot>(),
            $call::<trust::TrustUpdate>(),
            $call::<lifecycle::SelfUpdate>(),
            $call::<lifecycle::Uninstall>(),
        ]
    }};
}
pub(crate) use each_task;

/// A task type, for callers that know it only by name.
#[derive(Clone, Copy)]
pub struct Entry {
    pub task_type: &'static str,
    pub timeout: Duration,
    pub params_schema: fn() -> Schema,
    pub output_schema: fn() -> Schema,
    inspect: fn(Value) -> Result<Traits, Failure>,
}

/// What a client needs to know about one set of parameters.
pub struct Traits {
    pub effect: Effect,
    pub destructive: bool,
}

impl Entry {
    pub fn all() -> Vec<Self> {
        fn entry<T: Task>() -> Entry {
            Entry {
                task_type: T::TYPE,
                timeout: T::TIMEOUT,
                params_schema: params::schema::<T>,
                output_schema: params::output_schema::<T::Output>,
                inspect: |value| {
                    params::typed::<T>(value)
                        .map(|task| Traits { effect: task.effect(), destructive: task.destructive() })
                },
            }
        }
        each_task!(entry)
    }

    pub fn find(task_type: &str) -> Result<Self, Failure> {
        let wanted = text::trim(task_type).to_lowercase();
        Self::all().into_iter().find(|entry| entry.task_type == wanted).ok_or_else(|| unknown_type(task_type))
    }

    pub fn shape(&self) -> params::Shape {
        params::Shape::of(&(self.params_schema)())
    }

    pub fn description(&self) -> String {
        params::description((self.params_schema)().as_value())
    }

    /// Tidies and checks parameters as the agent will, so that a mistake is caught before anything is sent.
    pub fn check(&self, params: Value) -> Result<(Value, Traits), Failure> {
        let shape = self.shape();
        let params = shape.conform(params)?;
        let mut readable = params.clone();
        // What came sealed can be checked only by the node.
        shape.unseal(&mut readable, &|_| Ok(String::from("sealed")))?;
        Ok((params, (self.inspect)(readable)?))
    }
}

pub fn unknown_type(task_type: &str) -> Failure {
    let nearest = text::suggestion(task_type, Entry::all().iter().map(|entry| entry.task_type));
    Code::UnknownTaskType.with(format!("there is no task type `{}`{nearest}", text::clip(task_type, 128)))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Parses as the agent does.
    pub fn parse<T: Task>(json: Value) -> Result<T, Failure> {
        params::parse(&json.to_string(), &|_| Err("nothing is sealed here".into()))
    }

    #[track_caller]
    pub fn refused<T: Task>(json: Value, expected: &str) {
        let failure = parse::<T>(json.clone()).err().unwrap_or_else(|| panic!("{json} was taken"));
        assert_eq!(failure.code, Code::InvalidParams);
        assert!(failure.message.contains(expected), "{json} gave: {failure}");
    }

    #[test]
    fn every_task_and_field_is_described() {
        for entry in Entry::all() {
            assert!(!entry.description().is_empty(), "{}", entry.task_type);
            for (path, field) in entry.shape().fields() {
                assert!(!field.description.is_empty(), "{} {path}", entry.task_type);
            }
        }
    }
}
