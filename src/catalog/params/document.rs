//! Reads JSON and YAML without losing anything: no repeated key wins silently, and no YAML scalar is retyped.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::invalid;
use crate::base::text;
use crate::protocol::{Failure, limits};

pub fn from_json(json: &str) -> Result<Value, Failure> {
    let json = text::trim(json);
    if json.is_empty() {
        return Ok(Value::Null);
    }
    let mut source = serde_json::Deserializer::from_str(json);
    let value = Reader::default().deserialize(&mut source).and_then(|value| source.end().map(|()| value));
    value.map_err(|error| invalid("", format!("not valid JSON: {error}")))
}

/// YAML's scalars come back as they were spelled, so that `1.10` and `007` survive until the schema types them.
pub fn from_json_or_yaml(text: &str) -> Result<Value, Failure> {
    let read = |reader: Reader<'_>| {
        // A snippet in an error could quote a secret.
        let options = serde_saphyr::options! { with_snippet: false, strict_booleans: true };
        serde_saphyr::with_deserializer_from_str_with_options(text, options, |source| {
            reader.deserialize(source)
        })
    };
    from_json(text).or_else(|_| {
        // The YAML scanner has a limit of its own on brackets, and would not say what ours is.
        if text::trim(text).starts_with(['{', '[']) {
            limits::check_params(text)?;
        }
        let spelled =
            read(Reader::default()).and_then(|typed| read(Reader { typed: Some(&typed), depth: 0 }));
        spelled.map_err(|error| invalid("", format!("not valid JSON or YAML: {error}{}", likely_cause(text))))
    })
}

/// Names what pasting leaves behind, which a parser reports as something else, often on another line.
fn likely_cause(text: &str) -> String {
    let cause = |line: &str| match line.trim_start() {
        _ if line.contains('\u{a0}') => Some("a no-break space; type a plain one"),
        line if line.starts_with("//") => Some("a `//` comment; use `#`"),
        line if line.starts_with("```") => Some("a Markdown fence; remove it"),
        _ => None,
    };
    let found = (1..).zip(text.lines()).find_map(|(number, line)| Some((number, cause(line)?)));
    found.map(|(number, cause)| format!(" (line {number} has {cause})")).unwrap_or_default()
}

#[derive(Clone, Copy, Default)]
struct Reader<'a> {
    /// What an earlier pass found here. Where that was a scalar, this pass asks for its spelling.
    typed: Option<&'a Value>,
    /// How many lists and maps enclose this place.
    depth: usize,
}

impl Reader<'_> {
    fn at(self, index: impl serde_json::value::Index) -> Self {
        Self { typed: self.typed.and_then(|typed| typed.get(index)), depth: self.depth + 1 }
    }

    fn check_depth<E: de::Error>(self) -> Result<(), E> {
        match self.depth {
            ..limits::PARAMS_DEPTH => Ok(()),
            depth => Err(E::custom(format!("it nests deeper than the limit of {depth} levels"))),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Value, D::Error> {
        match self.typed {
            Some(Value::Bool(_) | Value::Number(_) | Value::String(_)) => source.deserialize_string(self),
            _ => source.deserialize_any(self),
        }
    }
}

macro_rules! scalars {
    ($($method:ident: $kind:ty),+) => {
        $(fn $method<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        })+
    };
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        self.check_depth()?;
        let mut items = Vec::new();
        while let Some(item) = source.next_element_seed(self.at(items.len()))? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        self.check_depth()?;
        let mut members = Map::new();
        while let Some(name) = source.next_key::<String>()? {
            let value = source.next_value_seed(self.at(&name))?;
            if members.insert(name.clone(), value).is_some() {
                return Err(de::Error::custom(format!("`{}` is given twice", text::clip(&name, 64))));
            }
        }
        Ok(members.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn yaml_scalars_keep_their_spelling() {
        let yaml = "a: 1.10\r\nb: [007, 0x1F, 1e3, no, True]\r\nc: ~\r\nd: &x {e: 5}\r\nf: *x\r\n";
        let expected = json!({"a": "1.10", "b": ["007", "0x1F", "1e3", "no", "True"], "c": null, "d": {"e": "5"}, "f": {"e": "5"}});
        assert_eq!(from_json_or_yaml(yaml), Ok(expected));
    }

    #[test]
    fn nothing_is_dropped_silently() {
        for text in [r#"{"sudo": false, "sudo": true}"#, "sudo: false\nsudo: true", "a: 1\n---\nb: 2"] {
            assert!(from_json_or_yaml(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_error_names_its_cause() {
        let nested = |levels: usize| format!("{}x", "- ".repeat(levels));
        assert!(from_json_or_yaml(&nested(32)).is_ok());
        for (text, cause) in [
            (&*nested(33), "32 levels"),
            ("a:\u{a0}1\nb: 2", "line 1 has a no-break space"),
            ("// mine\n{\n\"a\": 1\n}", "line 1 has a `//` comment"),
            ("```yaml\na: 1\n```", "line 1 has a Markdown fence"),
        ] {
            let failure = from_json_or_yaml(text).unwrap_err();
            assert!(failure.message.contains(cause), "{failure}");
        }
    }

    #[test]
    fn an_error_quotes_no_value() {
        let failure = from_json_or_yaml("password: hunter2\n  oops: [").unwrap_err();
        assert!(failure.message.contains("line") && !failure.message.contains("hunter2"), "{failure}");
    }
}
