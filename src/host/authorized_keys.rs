//! Edits to the content of an `authorized_keys` file. Lines that an edit does not concern keep their bytes.

use serde::{Deserialize, Serialize};

use crate::catalog::ssh_key::Fingerprint;

const BEGIN: &str = "# BEGIN GPUAAS MANAGED SSH KEY: ";
const END: &str = "# END GPUAAS MANAGED SSH KEY: ";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    /// Outside managed blocks, leaves `lines` in place of `previous`, or in place of everything if `exclusive`.
    Install { lines: Vec<String>, previous: Vec<String>, exclusive: bool },
    /// Sets or removes one managed block.
    Manage { id: String, line: Option<String> },
    /// Removes a key wherever it stands.
    Revoke(Fingerprint),
    /// Removes all that the agent wrote.
    Withdraw { installed: Vec<String> },
}

impl Edit {
    /// The same edit for a file that sshd also reads, and that we take from but never add to.
    pub fn removals_only(&self) -> Self {
        match self.clone() {
            Self::Install { previous, exclusive, .. } => {
                Self::Install { lines: Vec::new(), previous, exclusive }
            }
            Self::Manage { id, .. } => Self::Manage { id, line: None },
            removal @ (Self::Revoke(_) | Self::Withdraw { .. }) => removal,
        }
    }

    pub fn adds_keys(&self) -> bool {
        *self != self.removals_only()
    }

    /// Taking lines out of a damaged file can bring stray markers together as a block, so this goes on until it settles.
    pub fn apply(&self, content: &[u8]) -> Vec<u8> {
        const MOST_PASSES: usize = 16;
        let changed = |content: &Vec<u8>| Some(self.pass(content)).filter(|edited| edited != content);
        std::iter::successors(Some(content.to_vec()), changed).take(MOST_PASSES).last().unwrap_or_default()
    }

    fn pass(&self, content: &[u8]) -> Vec<u8> {
        let mut entries = parse(content);
        let mut missing: Vec<String> = match self {
            Self::Install { lines, .. } => lines.clone(),
            Self::Manage { id, line: Some(line) } => vec![format!("{BEGIN}{id}\n{line}\n{END}{id}")],
            _ => Vec::new(),
        };
        entries.retain(|entry| {
            let text = entry.text();
            let wanted = missing.iter().position(|wanted| *wanted == text).map(|index| missing.remove(index));
            wanted.is_some() || !self.removes(entry)
        });
        let mut edited = entries.iter().flat_map(|entry| entry.lines.concat()).collect::<Vec<u8>>();
        for text in missing {
            if edited.last().is_some_and(|&last| last != b'\n') {
                edited.push(b'\n');
            }
            edited.extend(text.bytes().chain([b'\n']));
        }
        edited
    }

    fn removes(&self, entry: &Entry<'_>) -> bool {
        match (self, entry.kind) {
            (Self::Install { previous, exclusive, .. }, Kind::Line) => {
                *exclusive || previous.contains(&entry.text())
            }
            (Self::Install { exclusive, .. }, Kind::StrayMarker(_)) => *exclusive,
            (Self::Manage { id, .. }, Kind::Block(own) | Kind::StrayMarker(own)) if own == id => true,
            (Self::Manage { line: Some(line), .. }, Kind::Block(_)) => {
                entry.key_line() == Some(line.as_bytes())
            }
            (Self::Revoke(fingerprint), _) => entry.fingerprint().as_ref() == Some(fingerprint),
            (Self::Withdraw { installed }, Kind::Line) => installed.contains(&entry.text()),
            (Self::Withdraw { .. }, Kind::Block(_) | Kind::StrayMarker(_)) => true,
            (Self::Install { .. } | Self::Manage { .. }, _) => false,
        }
    }
}

/// A line, with the id of the managed block that it stands in.
pub struct KeyLine {
    pub managed_id: Option<String>,
    pub line: String,
    pub fingerprint: Fingerprint,
}

pub fn keys(content: &[u8]) -> Vec<KeyLine> {
    let key = |entry: Entry<'_>| {
        let managed_id = if let Kind::Block(id) = entry.kind { Some(id.into()) } else { None };
        let line = String::from_utf8_lossy(entry.key_line()?).into_owned();
        Some(KeyLine { managed_id, line, fingerprint: entry.fingerprint()? })
    };
    parse(content).into_iter().filter_map(key).collect()
}

/// The keys that directly follow a BEGIN of this id which opens no proper block. They may have been its key.
pub fn orphaned_keys(content: &[u8], id: &str) -> Vec<Fingerprint> {
    let opens = |entry: &Entry<'_>| {
        matches!(entry.kind, Kind::StrayMarker(_)) && entry.text() == format!("{BEGIN}{id}")
    };
    parse(content)
        .windows(2)
        .filter(|pair| opens(&pair[0]))
        .filter_map(|pair| pair[1].fingerprint())
        .collect()
}

#[derive(Clone, Copy)]
enum Kind<'a> {
    Line,
    /// Exactly BEGIN, one line, END. Anything looser could swallow the user's own keys.
    Block(&'a str),
    StrayMarker(&'a str),
}

struct Entry<'a> {
    kind: Kind<'a>,
    /// With their line ends.
    lines: Vec<&'a [u8]>,
}

impl Entry<'_> {
    fn text(&self) -> String {
        let lines: Vec<_> =
            self.lines.iter().map(|line| String::from_utf8_lossy(line.trim_ascii())).collect();
        lines.join("\n")
    }

    fn key_line(&self) -> Option<&[u8]> {
        match (self.kind, &self.lines[..]) {
            (Kind::Line, [line]) | (Kind::Block(_), [_, line, _]) => Some(line.trim_ascii()),
            _ => None,
        }
    }

    fn fingerprint(&self) -> Option<Fingerprint> {
        Fingerprint::of_line(self.key_line()?)
    }
}

fn parse(content: &[u8]) -> Vec<Entry<'_>> {
    fn marker<'a>(line: &'a [u8], start: &str) -> Option<&'a str> {
        str::from_utf8(line.trim_ascii()).ok()?.strip_prefix(start)
    }
    let any_marker = |line| marker(line, BEGIN).or(marker(line, END));
    let lines: Vec<_> = content.split_inclusive(|&byte| byte == b'\n').collect();
    let (mut entries, mut rest) = (Vec::new(), &lines[..]);
    while let [first, following @ ..] = rest {
        let (kind, length) = match (marker(first, BEGIN), following) {
            (Some(id), [key, end, ..]) if any_marker(key).is_none() && marker(end, END) == Some(id) => {
                (Kind::Block(id), 3)
            }
            _ => (any_marker(first).map_or(Kind::Line, Kind::StrayMarker), 1),
        };
        entries.push(Entry { kind, lines: rest[..length].to_vec() });
        rest = &rest[length..];
    }
    entries
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::catalog::ssh_key::tests::{key, key_line};

    /// `K1` stands for a key, `<a` and `a>` for markers, and `|` for a newline.
    fn file(sketch: &str) -> String {
        let line = |word: &str| match (word.strip_prefix('K'), word.strip_prefix('<'), word.strip_suffix('>'))
        {
            (Some(seed), ..) => key_line(seed.parse().unwrap()),
            (_, Some(id), _) => format!("{BEGIN}{id}"),
            (.., Some(id)) => format!("{END}{id}"),
            _ => word.into(),
        };
        sketch.split('|').map(line).collect::<Vec<_>>().join("\n")
    }

    fn install(lines: &[u8], previous: &[u8], exclusive: bool) -> Edit {
        let lines_of = |seeds: &[u8]| seeds.iter().copied().map(key_line).collect();
        Edit::Install { lines: lines_of(lines), previous: lines_of(previous), exclusive }
    }

    fn manage(id: &str, seed: Option<u8>) -> Edit {
        Edit::Manage { id: id.into(), line: seed.map(key_line) }
    }

    #[test]
    fn each_edit_changes_only_what_it_concerns() {
        for (before, edit, after) in [
            ("K9|# mine|K1|", install(&[2], &[1], false), "K9|# mine|K2|"),
            ("K9", install(&[1], &[], false), "K9|K1|"),
            ("K9|<a|K3|a>|K1|", install(&[1, 2], &[1], true), "<a|K3|a>|K1|K2|"),
            ("K9|<a|K1|a>|", manage("a", None), "K9|"),
            ("<a|K1|a>|K9|", manage("a", Some(2)), "K9|<a|K2|a>|"),
            ("<a|K1|a>|<b|K2|b>|", manage("c", Some(1)), "<b|K2|b>|<c|K1|c>|"),
            ("<a|K1|K9|", manage("a", None), "K1|K9|"),
            ("<a|K8|K9|<a|K1|a>|", manage("a", None), "K8|K9|"),
            ("<a|K1|K9|a>|", manage("a", None), "K1|K9|"),
            ("K1|<a|K1|a>|K2|", Edit::Revoke(key(1).fingerprint().clone()), "K2|"),
            ("K9|K1|<a|K2|a>|", Edit::Withdraw { installed: vec![key_line(1)] }, "K9|"),
        ] {
            assert_eq!(
                String::from_utf8(edit.apply(file(before).as_bytes())).unwrap(),
                file(after),
                "{before}"
            );
        }
    }

    #[test]
    fn bytes_that_are_not_text_survive() {
        assert_eq!(manage("a", None).apply(b"caf\xe9\r\n\n  x"), b"caf\xe9\r\n\n  x");
    }

    proptest! {
        #![proptest_config(crate::base::seeded_cases())]

        #[test]
        fn a_second_edit_changes_nothing_and_the_users_own_key_stays(
            words in prop::collection::vec(prop::sample::select(&["K1", "K2", "<a", "a>", "<b", "b>", "", "# c"][..]), 0..12),
            edit in prop::sample::select(vec![
                install(&[1], &[1, 2], false),
                manage("a", Some(1)),
                manage("a", None),
                Edit::Revoke(key(1).fingerprint().clone()),
            ]),
        ) {
            let once = edit.apply(file(&format!("{}|K9|# end|", words.join("|"))).as_bytes());
            prop_assert_eq!(&edit.apply(&once), &once);
            prop_assert!(keys(&once).iter().any(|key| key.line == key_line(9)));
        }
    }
}
