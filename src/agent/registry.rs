//! From a task type's name to its handler.

use futures_util::future::LocalBoxFuture;

use crate::catalog::params::{self, Cipher};
use crate::catalog::{self, Effect, Resource, each_task};
use crate::handlers::{self, Context, Handler};
use crate::protocol::{Because, Failure};

/// A task with typed, checked parameters, whose type is no longer in sight.
pub trait Runnable {
    fn effect(&self) -> Effect;
    fn resources(&self) -> Vec<Resource>;
    /// Gives the output as JSON, which is empty for a dry run.
    fn conduct<'a>(&'a self, cx: &'a Context) -> LocalBoxFuture<'a, Result<String, Failure>>;
    fn undo<'a>(&'a self, cx: &'a Context) -> LocalBoxFuture<'a, Result<(), Failure>>;
}

impl<T: Handler> Runnable for T {
    fn effect(&self) -> Effect {
        catalog::Task::effect(self)
    }

    fn resources(&self) -> Vec<Resource> {
        catalog::Task::resources(self)
    }

    fn conduct<'a>(&'a self, cx: &'a Context) -> LocalBoxFuture<'a, Result<String, Failure>> {
        Box::pin(async move {
            let Some(output) = handlers::conduct(self, cx).await? else { return Ok(String::new()) };
            serde_json::to_string(&output).cannot("encode the output")
        })
    }

    fn undo<'a>(&'a self, cx: &'a Context) -> LocalBoxFuture<'a, Result<(), Failure>> {
        Box::pin(Handler::undo(self, cx))
    }
}

type Parse = fn(&str, Cipher<'_>) -> Result<Box<dyn Runnable>, Failure>;

pub struct Registration {
    pub task_type: &'static str,
    pub timeout: std::time::Duration,
    pub changes_trust: bool,
    pub parse: Parse,
}

pub struct Registry(Vec<Registration>);

impl Registry {
    pub fn new() -> Self {
        fn register<T: Handler>() -> Registration {
            let parse: Parse = |json, open| Ok(Box::new(params::parse::<T>(json, open)?));
            Registration { task_type: T::TYPE, timeout: T::TIMEOUT, changes_trust: T::CHANGES_TRUST, parse }
        }
        Self(each_task!(register))
    }

    pub fn task_types(&self) -> Vec<String> {
        self.0.iter().map(|registration| registration.task_type.into()).collect()
    }

    pub fn get(&self, task_type: &str) -> Result<&Registration, Failure> {
        self.0
            .iter()
            .find(|known| known.task_type == task_type)
            .ok_or_else(|| catalog::unknown_type(task_type))
    }
}
