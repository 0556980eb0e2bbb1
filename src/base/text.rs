//! Text as people save it, and text fit to show them.

use std::error::Error;
use std::io::{self, Read};
use std::path::Path;

/// Decodes UTF-8 or UTF-16, dropping a byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks::<2>() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit))
            .collect::<Result<String, _>>()
            .map_err(|_| "it is not valid UTF-16"),
        _ => Err("it is UTF-16 that ends in half a character"),
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [1..=0x7F, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => {
            String::from_utf8(rest.to_vec()).map_err(|_| "it is not UTF-8 or UTF-16 text")
        }
    }
}

/// Reads and decodes text, giving up as soon as it passes `limit` bytes.
pub fn read(source: impl Read, limit: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    // UTF-16 may take twice the room of the text that it holds.
    let ceiling = limit * 2 + 2;
    source.take(ceiling as u64 + 1).read_to_end(&mut bytes)?;
    let too_large = || io::Error::other(format!("it is larger than the limit of {limit} bytes"));
    if bytes.len() > ceiling {
        return Err(too_large());
    }
    let text = decode(&bytes).map_err(io::Error::other)?;
    if text.len() > limit { Err(too_large()) } else { Ok(text) }
}

/// Reads a settings or key file.
pub fn read_file(path: &Path) -> io::Result<String> {
    read(std::fs::File::open(path)?, 16 << 20)
}

/// Drops the white space and invisible marks that copying and pasting leave around a word.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'))
}

/// Cuts to at most `limit` bytes on a character boundary, marking the cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(limit.saturating_sub('…'.len_utf8()))])
}

/// Keeps text from another machine from steering the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() && !matches!(c, '\n' | '\t') { '\u{fffd}' } else { c }).collect()
}

/// "; did you mean `x`?" for the known word nearest to `word`, or nothing if none is near.
pub fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let word = clip(word, 128).to_lowercase();
    let likeness = |known: &str| {
        let known = known.to_lowercase();
        let part = word.len() > 2 && (known.contains(&word) || word.contains(&known));
        strsim::normalized_damerau_levenshtein(&word, &known) + if part { 0.5 } else { 0.0 }
    };
    let nearest = known.into_iter().map(|known| (likeness(known), known)).max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, known)) if likeness >= 0.4 => format!("; did you mean `{known}`?"),
        _ => String::new(),
    }
}

/// An error followed by its causes, each said once.
pub fn with_causes(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// "1 key", "2 keys".
pub fn count(n: usize, noun: &str) -> String {
    match (n, noun.ends_with('s')) {
        (1, _) => format!("1 {noun}"),
        (_, true) => format!("{n} {noun}es"),
        (_, false) => format!("{n} {noun}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        let text = "name: é𝄞";
        let units = |order: fn(u16) -> [u8; 2], text: &str| text.encode_utf16().flat_map(order).collect();
        let marked = format!("\u{feff}{text}");
        for bytes in [
            text.as_bytes().to_vec(),
            marked.as_bytes().to_vec(),
            units(u16::to_le_bytes, &marked),
            units(u16::to_be_bytes, &marked),
            units(u16::to_le_bytes, text),
        ] {
            assert_eq!(decode(&bytes).as_deref(), Ok(text));
        }
        assert!(decode(b"caf\xe9").is_err());
    }

    #[test]
    fn an_endless_source_is_refused() {
        assert!(read(io::repeat(b'x'), 100).unwrap_err().to_string().contains("limit of 100 bytes"));
    }

    #[test]
    fn clipping_never_splits_a_character() {
        assert_eq!(clip("ééééé", 8), "éé…");
        assert_eq!(clip("éé", 4), "éé");
    }

    #[test]
    fn only_a_near_word_is_suggested() {
        let known = ["username_on_node", "uid", "sudo"];
        assert_eq!(suggestion("username", known), "; did you mean `username_on_node`?");
        assert_eq!(suggestion("SUOD", known), "; did you mean `sudo`?");
        assert_eq!(suggestion("zebra", known), "");
    }
}
