//! Brings parameters as people write them to the one form that a task's type reads.

use serde_json::{Map, Number, Value};

use super::{Field, Shape, child_path, invalid};
use crate::base::text::{self, trim};
use crate::protocol::Failure;

impl Shape {
    pub fn conform(&self, value: Value) -> Result<Value, Failure> {
        self.conform_at("", if value.is_null() { Map::new().into() } else { value })
    }

    fn conform_at(&self, path: &str, value: Value) -> Result<Value, Failure> {
        let conformed = match (self, value) {
            (Self::Object(fields), Value::Object(members)) => return object(path, fields, members),
            (Self::Map(shape), Value::Object(members)) => {
                let conform = |(name, value): (String, Value)| {
                    Ok((name.clone(), shape.conform_at(&child_path(path, &name), value)?))
                };
                return trimmed_names(path, members)?.into_iter().map(conform).collect();
            }
            (Self::List(shape), value) => {
                let conform = |(index, item)| shape.conform_at(&format!("{path}[{index}]"), item);
                return items(shape, value).into_iter().enumerate().map(conform).collect();
            }
            (Self::Custom(_), value) => Ok(value),
            (Self::Secret, value) if super::secrets::sealed(&value).is_some() => Ok(value),
            (Self::Text | Self::Secret, Value::Number(number)) if number.is_f64() => {
                return Err(invalid(path, "put this text in quotes, so that it keeps its spelling"));
            }
            (shape, value) => scalar_text(&value).and_then(|text| shape.read_scalar(&text)).ok_or(value),
        };
        conformed.map_err(|found| invalid(path, self.mismatch(&found)))
    }

    fn read_scalar(&self, text: &str) -> Option<Value> {
        let word = trim(text);
        match self {
            Self::Text | Self::Secret => Some(text.into()),
            Self::Word => Some(word.into()),
            Self::Flag => match word.to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Some(true.into()),
                "false" | "no" | "off" | "0" => Some(false.into()),
                _ => None,
            },
            Self::Integer => {
                let (whole, fraction) = word.split_once('.').unwrap_or((word, ""));
                whole
                    .parse::<i64>()
                    .ok()
                    .filter(|_| fraction.bytes().all(|digit| digit == b'0'))
                    .map(Value::from)
            }
            Self::Number => word.parse().ok().and_then(Number::from_f64).map(Value::Number),
            Self::Choice(choices) => {
                let plain = |text: &str| text.to_lowercase().replace('_', "-");
                choices
                    .iter()
                    .find(|choice| plain(choice) == plain(word))
                    .map(|choice| choice.as_str().into())
            }
            Self::List(_) | Self::Map(_) | Self::Object(_) | Self::Custom(_) => None,
        }
    }

    fn mismatch(&self, found: &Value) -> String {
        let expected = match self {
            Self::Flag => "true or false".into(),
            Self::Integer => "a whole number".into(),
            Self::Number => "a number".into(),
            Self::Choice(_) => format!("one of {self}"),
            Self::Map(_) | Self::Object(_) => "names with values".into(),
            _ => "text".into(),
        };
        // Text where a map belongs may be a secret, so it is not quoted.
        let found = match (found, self) {
            (Value::Null, _) => "null".into(),
            (Value::Array(_), _) => "a list".into(),
            (Value::Object(_), _) => "names with values".into(),
            (_, Self::Map(_) | Self::Object(_)) => "a single value".into(),
            (scalar, _) => text::clip(&scalar.to_string(), 40),
        };
        format!("expected {expected}, found {found}")
    }
}

fn object(path: &str, fields: &[Field], members: Map<String, Value>) -> Result<Value, Failure> {
    let mut conformed = Map::new();
    for (name, value) in trimmed_names(path, members)? {
        let path = child_path(path, &name);
        let Some(field) = fields.iter().find(|field| field.name == name) else {
            let nearest = text::suggestion(&name, fields.iter().map(|field| field.name.as_str()));
            return Err(invalid(&path, format!("unknown field{nearest}")));
        };
        if !value.is_null() {
            conformed.insert(name, field.shape.conform_at(&path, value)?);
        }
    }
    match fields.iter().find(|field| field.required && !conformed.contains_key(&field.name)) {
        Some(missing) => Err(invalid(&child_path(path, &missing.name), "this field is required")),
        None => Ok(conformed.into()),
    }
}

fn trimmed_names(path: &str, members: Map<String, Value>) -> Result<Map<String, Value>, Failure> {
    let mut trimmed = Map::new();
    for (name, value) in members {
        if trimmed.insert(trim(&name).into(), value).is_some() {
            return Err(invalid(&child_path(path, trim(&name)), "given twice"));
        }
    }
    Ok(trimmed)
}

/// One value stands for a list of one, and numbers may share a string with commas between them.
fn items(shape: &Shape, value: Value) -> Vec<Value> {
    let items = if let Value::Array(items) = value { items } else { vec![value] };
    let split = |item: Value| match (shape, &item) {
        (Shape::Integer, Value::String(text)) => text.split_terminator(',').map(Value::from).collect(),
        _ => vec![item],
    };
    items.into_iter().flat_map(split).collect()
}

fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}
