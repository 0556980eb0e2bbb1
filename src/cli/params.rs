//! A task's parameters, from a file and from `KEY=VALUE` words.

use std::path::Path;

use serde_json::{Map, Value};

use crate::base::text;
use crate::catalog::params::{Shape, document, invalid};
use crate::protocol::names::{self, Labels};
use crate::protocol::{Failure, limits};

/// Words override the file, field by field. All is left as text for the schema to type.
pub fn gather(shape: &Shape, file: Option<&Path>, words: &[String]) -> Result<Value, Failure> {
    let mut params = match file {
        Some(path) => {
            let content = read(path).map_err(|cause| invalid("", cause))?;
            document::from_json_or_yaml(&content)
                .map_err(|failure| invalid(&path.to_string_lossy(), failure))?
        }
        None => Value::Null,
    };
    let mut given = Value::Null;
    for (position, word) in (1..).zip(words) {
        // The word is not quoted back: it may be a secret that lost its key.
        let (key, value) = word
            .split_once('=')
            .ok_or_else(|| invalid("", format!("parameter {position} is not KEY=VALUE")))?;
        assign(&mut given, Some(shape), text::trim(key), value)
            .map_err(|cause| invalid(&text::clip(key, 64), cause))?;
    }
    overlay(&mut params, given);
    Ok(params)
}

fn read(path: &Path) -> Result<String, String> {
    let content = match path.to_str() {
        Some("-") => text::read(std::io::stdin(), limits::PARAMS_BYTES),
        _ => std::fs::File::open(path).and_then(|file| text::read(file, limits::PARAMS_BYTES)),
    };
    content.map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn assign(target: &mut Value, shape: Option<&Shape>, key: &str, text: &str) -> Result<(), String> {
    let Some(members) = object(target) else { return Err("given both as a value and with fields".into()) };
    // The names in a map of plain values are free, and may hold dots.
    let nests = |_: &(&str, &str)| !matches!(shape, Some(Shape::Map(values)) if !matches!(**values, Shape::Object(_)));
    let (name, rest) =
        key.split_once('.').filter(nests).map_or((key, None), |(name, rest)| (name, Some(rest)));
    let (shape, slot) =
        (shape.and_then(|shape| shape.member(name)), members.entry(name).or_insert(Value::Null));
    match (rest, shape) {
        // An unknown field is refused later, by its name alone.
        (_, None) => *slot = text.into(),
        (Some(rest), _) => assign(slot, shape, rest, text)?,
        (None, Some(shape)) => match (value(shape, text)?, slot.take()) {
            (value, Value::Null) => *slot = value,
            (more, earlier) if matches!(shape, Shape::List(_) | Shape::Custom(_)) => {
                *slot = [items(earlier), items(more)].concat().into()
            }
            _ => return Err("given twice".into()),
        },
    }
    Ok(())
}

fn value(shape: &Shape, text: &str) -> Result<Value, String> {
    let structured = |text: &str| document::from_json_or_yaml(text).map_err(|failure| failure.message);
    if let Some(path) = text.strip_prefix('@').filter(|path| !path.starts_with('@')) {
        let in_home = path.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        let content = read(&in_home.unwrap_or_else(|| path.into()))?;
        return match shape {
            Shape::List(items) if **items == Shape::Word => {
                Ok(content.lines().filter(|line| !text::trim(line).starts_with('#')).collect())
            }
            Shape::List(items) if **items == Shape::Text => Ok(content.into()),
            Shape::List(_) | Shape::Map(_) | Shape::Object(_) => structured(&content),
            _ => Ok(without_lone_newline(&content).into()),
        };
    }
    let text = text.strip_prefix('@').unwrap_or(text);
    match shape {
        Shape::List(_) | Shape::Map(_) | Shape::Object(_) | Shape::Custom(_)
            if text.starts_with(['[', '{']) =>
        {
            // A command's argument or an IPv6 address may start with a bracket too.
            structured(text)
                .or_else(|cause| if matches!(shape, Shape::List(_)) { Ok(text.into()) } else { Err(cause) })
        }
        _ => Ok(text.into()),
    }
}

/// An editor ends a one-line file with a newline that its author did not mean. Any other file is kept whole.
fn without_lone_newline(content: &str) -> &str {
    let line = content.strip_suffix("\r\n").or(content.strip_suffix('\n'));
    line.filter(|line| !line.contains('\n')).unwrap_or(content)
}

fn items(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { vec![value] }
}

fn object(value: &mut Value) -> Option<&mut Map<String, Value>> {
    if value.is_null() {
        *value = Map::new().into();
    }
    value.as_object_mut()
}

fn overlay(base: &mut Value, top: Value) {
    match (base, top) {
        (_, Value::Null) => {}
        (Value::Object(base), Value::Object(top)) => {
            top.into_iter().for_each(|(name, value)| overlay(base.entry(name).or_insert(Value::Null), value));
        }
        (base, top) => *base = top,
    }
}

/// Reads `K=V` words, each of which may hold several with commas between.
pub fn labels(words: &[String]) -> Result<Labels, Failure> {
    let mut labels = Labels::new();
    for pair in words.iter().flat_map(|word| word.split(',')) {
        let (key, value) = pair
            .split_once('=')
            .ok_or_else(|| invalid("", format!("the label `{pair}` is not KEY=VALUE")))?;
        if labels.insert(text::trim(key).into(), text::trim(value).into()).is_some() {
            return Err(invalid("", format!("the label `{key}` is given twice")));
        }
    }
    names::check_labels(&labels).map_err(|cause| invalid("", cause))?;
    Ok(labels)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::Entry;

    fn gathered(task_type: &str, words: &[&str]) -> Result<Value, String> {
        let words: Vec<_> = words.iter().map(ToString::to_string).collect();
        gather(&Entry::find(task_type).unwrap().shape(), None, &words).map_err(|failure| failure.message)
    }

    #[test]
    fn words_nest_and_repeat() {
        assert_eq!(
            gathered(
                "node.trust_update",
                &["add.key=k=", "add.patterns=a.*", "add.patterns=[b.*, c]", "remove=@@x"]
            ),
            Ok(json!({"add": {"key": "k=", "patterns": ["a.*", "b.*", "c"]}, "remove": "@x"}))
        );
        assert_eq!(
            gathered("allocation.provision_user", &["sudo=false", "sudo=true"]),
            Err("sudo: given twice".into())
        );
        assert_eq!(
            gathered("allocation.provision_user", &["hunter2"]),
            Err("parameter 1 is not KEY=VALUE".into())
        );
    }

    #[test]
    fn only_a_one_line_file_loses_its_newline() {
        for (content, kept) in
            [(" a \n", " a "), ("a\r\n", "a"), ("a\nb\n", "a\nb\n"), ("a\n\n", "a\n\n"), ("a", "a")]
        {
            assert_eq!(without_lone_newline(content), kept);
        }
    }
}
