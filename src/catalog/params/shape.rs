//! The part of a JSON schema that input handling and the docs need.

use std::fmt;

use schemars::Schema;
use serde_json::Value;

use super::child_path;

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    Flag,
    Integer,
    Number,
    /// A name, key or path: spaces around it mean nothing.
    Word,
    /// Free text, kept byte for byte.
    Text,
    Secret,
    Choice(Vec<String>),
    List(Box<Shape>),
    Map(Box<Shape>),
    Object(Vec<Field>),
    /// Left to the type's own parser, and known in the docs by this name.
    Custom(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub shape: Shape,
    pub required: bool,
    /// As JSON.
    pub default: Option<String>,
    pub description: String,
}

impl Shape {
    pub fn of(schema: &Schema) -> Self {
        Self::read(schema.as_value())
    }

    fn read(schema: &Value) -> Self {
        let list = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
        if schema["format"] == "secret" {
            return Self::Secret;
        }
        let alternatives: Vec<_> =
            list("anyOf").chain(list("oneOf")).filter(|one| one["type"] != "null").collect();
        let constants = alternatives.iter().flat_map(|one| match &one["enum"] {
            Value::Array(values) => &values[..],
            _ => std::slice::from_ref(&one["const"]),
        });
        let choices: Vec<_> =
            list("enum").chain(constants).filter_map(Value::as_str).map(String::from).collect();
        if let [only] = alternatives[..] {
            return Self::read(only);
        }
        if !choices.is_empty() {
            return Self::Choice(choices);
        }
        let kind =
            list("type").chain([&schema["type"]]).filter_map(Value::as_str).find(|kind| *kind != "null");
        match kind {
            Some("boolean") => Self::Flag,
            Some("integer") => Self::Integer,
            Some("number") => Self::Number,
            Some("string") if schema["format"] == "text" => Self::Text,
            Some("string") => Self::Word,
            Some("array") => Self::List(Box::new(Self::read(&schema["items"]))),
            Some("object") => Self::read_object(schema),
            _ => Self::Custom(schema["format"].as_str().unwrap_or("any").into()),
        }
    }

    fn read_object(schema: &Value) -> Self {
        let by_pattern =
            schema["patternProperties"].as_object().and_then(|patterns| patterns.values().next());
        if let Some(values) =
            by_pattern.or(Some(&schema["additionalProperties"]).filter(|rest| rest.is_object()))
        {
            return Self::Map(Box::new(Self::read(values)));
        }
        let required =
            |name: &str| schema["required"].as_array().is_some_and(|names| names.contains(&name.into()));
        let fields = schema["properties"].as_object().into_iter().flatten().map(|(name, schema)| Field {
            name: name.clone(),
            shape: Self::read(schema),
            required: required(name),
            default: Some(schema["default"].to_string())
                .filter(|json| !["null", "[]", "{}"].contains(&&**json)),
            description: description(schema),
        });
        Self::Object(fields.collect())
    }

    /// The shape of the member called `name`.
    pub fn member(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Object(fields) => fields.iter().find(|field| field.name == name).map(|field| &field.shape),
            Self::Map(values) => Some(values),
            Self::List(items) => items.member(name),
            _ => None,
        }
    }

    /// Every field at any depth, with its path.
    pub fn fields(&self) -> Vec<(String, &Field)> {
        match self {
            Self::List(items) | Self::Map(items) => items.fields(),
            Self::Object(fields) => (fields.iter())
                .flat_map(|field| {
                    let inner = field.shape.fields().into_iter();
                    let inner = inner.map(|(path, inner)| (child_path(&field.name, &path), inner));
                    [(field.name.clone(), field)].into_iter().chain(inner)
                })
                .collect(),
            _ => Vec::new(),
        }
    }
}

/// A doc comment, with its paragraphs unwrapped.
pub fn description(schema: &Value) -> String {
    let paragraphs = schema["description"].as_str().unwrap_or_default().split("\n\n");
    paragraphs.map(|paragraph| paragraph.replace('\n', " ")).collect::<Vec<_>>().join("\n\n")
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag => f.write_str("boolean"),
            Self::Integer => f.write_str("integer"),
            Self::Number => f.write_str("number"),
            Self::Word => f.write_str("string"),
            Self::Text => f.write_str("text"),
            Self::Secret => f.write_str("secret"),
            Self::Choice(choices) => f.write_str(&choices.join(", ")),
            Self::List(items) => write!(f, "list of {items}"),
            Self::Map(values) => write!(f, "map of {values}"),
            Self::Object(_) => f.write_str("object"),
            Self::Custom(name) => f.write_str(name),
        }
    }
}
