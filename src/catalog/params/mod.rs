//! The boundary at which untyped parameters become a task's own type.

mod conform;
pub mod document;
mod secrets;
mod shape;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

pub use secrets::Cipher;
pub use shape::{Field, Shape, description};

use super::Task;
use crate::protocol::{Code, Failure, limits};

pub fn schema<T: JsonSchema>() -> Schema {
    settings().into_generator().into_root_schema_for::<T>()
}

pub fn output_schema<T: JsonSchema>() -> Schema {
    settings().for_serialize().into_generator().into_root_schema_for::<T>()
}

fn settings() -> SchemaSettings {
    SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true)
}

/// Reads a task's `params_json`, opening its secrets with `open`.
pub fn parse<T: Task>(json: &str, open: Cipher<'_>) -> Result<T, Failure> {
    limits::check_params(json)?;
    let shape = Shape::of(&schema::<T>());
    let mut value = shape.conform(document::from_json(json)?)?;
    shape.unseal(&mut value, open)?;
    typed(value)
}

pub(super) fn typed<T: Task>(value: Value) -> Result<T, Failure> {
    let task: T =
        serde_path_to_error::deserialize(value).map_err(|error| match error.path().iter().len() {
            0 => invalid("", error.inner()),
            _ => invalid(&error.path().to_string(), error.inner()),
        })?;
    task.validate().map_err(|cause| invalid("", cause))?;
    Ok(task)
}

pub fn invalid(path: &str, cause: impl std::fmt::Display) -> Failure {
    Code::InvalidParams.with(if path.is_empty() { cause.to_string() } else { format!("{path}: {cause}") })
}

fn child_path(parent: &str, name: &str) -> String {
    let name = crate::base::text::clip(name, 64);
    if parent.is_empty() { name } else { format!("{parent}.{name}") }
}
