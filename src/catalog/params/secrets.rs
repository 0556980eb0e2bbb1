//! Finds the secrets in conformed parameters, to seal or open them.

use serde_json::{Value, json};

use super::{Shape, child_path, invalid};
use crate::protocol::Failure;

/// Seals or opens one secret.
pub type Cipher<'a> = &'a dyn Fn(&str) -> Result<String, String>;

pub(super) fn sealed(value: &Value) -> Option<&str> {
    value.as_object().filter(|members| members.len() == 1)?.get("sealed")?.as_str()
}

impl Shape {
    pub fn seal(&self, params: &mut Value, seal: Cipher<'_>) -> Result<(), Failure> {
        self.each_secret("", params, &|secret| match secret.as_str() {
            Some(plain) => Ok(json!({ "sealed": seal(plain)? })),
            None => Ok(secret.clone()),
        })
    }

    pub fn unseal(&self, params: &mut Value, open: Cipher<'_>) -> Result<(), Failure> {
        self.each_secret("", params, &|secret| {
            sealed(secret).map_or(Ok(secret.clone()), |it| open(it).map(Value::from))
        })
    }

    /// The parameters with every secret blanked, for showing and comparing.
    pub fn redacted(&self, mut params: Value) -> Value {
        let _ = self.each_secret("", &mut params, &|_| Ok("(secret)".into()));
        params
    }

    fn each_secret(
        &self,
        path: &str,
        value: &mut Value,
        change: &dyn Fn(&Value) -> Result<Value, String>,
    ) -> Result<(), Failure> {
        match (self, value) {
            (Self::Secret, value) => *value = change(value).map_err(|cause| invalid(path, cause))?,
            (Self::List(shape), Value::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    shape.each_secret(&format!("{path}[{index}]"), item, change)?;
                }
            }
            (_, Value::Object(members)) => {
                for (name, member) in members {
                    if let Some(shape) = self.member(name) {
                        shape.each_secret(&child_path(path, name), member, change)?;
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}
