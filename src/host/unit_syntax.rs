//! Writing values so that systemd reads back exactly what was meant.

/// A value that systemd takes to the end of the line, such as `Description=`.
pub fn plain(text: &str) -> String {
    text.replace('%', "%%")
}

/// One word of a list.
pub fn word(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '"' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", plain(text).chars().map(escape).collect::<String>())
}

/// The value of `ExecStart=`. The `:` before the program turns off the expansion of `$`.
pub fn command<'a>(argv: impl IntoIterator<Item = &'a str>) -> String {
    let quote =
        |(index, argument): (usize, &str)| word(&format!("{}{argument}", if index == 0 { ":" } else { "" }));
    argv.into_iter().enumerate().map(quote).collect::<Vec<_>>().join(" ")
}

/// A line of an `EnvironmentFile`, where a newline stands for itself and `\n` is no escape.
pub fn variable(name: &str, value: &str) -> String {
    let escape = |c: char| matches!(c, '"' | '\\' | '`' | '$').then_some('\\').into_iter().chain([c]);
    format!("{name}=\"{}\"\n", value.chars().flat_map(escape).collect::<String>())
}
