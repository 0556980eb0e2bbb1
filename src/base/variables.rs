//! Files of `NAME=VALUE` lines, as people write them.

use std::collections::BTreeMap;

use super::text;

/// Names come back in upper case. The last of a name wins, as in a shell.
pub fn parse(content: &str) -> Result<BTreeMap<String, String>, String> {
    let mut values = BTreeMap::new();
    for (number, line) in (1..).zip(lines(content).map(text::trim)) {
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        let (name, value) = split(line).ok_or_else(|| format!("line {number}: expected NAME=VALUE"))?;
        let value = match value.trim_start().split_at_checked(1) {
            Some((quote @ ("\"" | "'"), rest)) => match rest.split_once(quote) {
                Some((inner, after)) if after.is_empty() || after.trim_start().starts_with('#') => inner,
                _ => return Err(format!("line {number}: the quotes do not enclose the whole value")),
            },
            _ => value.split_once(" #").map_or(value, |(value, _comment)| value).trim(),
        };
        values.insert(name, value.to_owned());
    }
    Ok(values)
}

/// The content with one variable set, and every other line kept.
pub fn with(content: &str, name: &str, value: &str) -> String {
    let others = lines(content).filter(|line| split(line).is_none_or(|(other, _)| other != name));
    others.map(|line| format!("{line}\n")).chain([format!("{name}={value}\n")]).collect()
}

/// A lone carriage return ends a line too, or the whole file would be one value, token and all.
fn lines(content: &str) -> impl Iterator<Item = &str> {
    content.lines().flat_map(|line| line.split('\r'))
}

fn split(line: &str) -> Option<(String, &str)> {
    let line = text::trim(line);
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    Some((name.trim().to_uppercase(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_write_it() {
        for line in
            ["A=b c", " export a = \"b c\" # why\r", "A='b c'", "A=x\rA=b c\r", "A=x\n; note\n\nA=b c  # why"]
        {
            assert_eq!(parse(line).unwrap(), [("A".into(), "b c".into())].into(), "{line}");
        }
        assert_eq!(parse("A=1\noops").unwrap_err(), "line 2: expected NAME=VALUE");
        assert!(parse("A=\"b").is_err());
    }

    #[test]
    fn setting_one_variable_keeps_the_rest() {
        assert_eq!(with("#A=0\nexport a=1\nB=2", "A", "3"), "#A=0\nB=2\nA=3\n");
    }
}
