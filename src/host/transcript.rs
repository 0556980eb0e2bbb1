//! What a command printed, cut down to what explains its failure.

use std::collections::VecDeque;
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::base::text::clip;
use crate::protocol::{Code, Failure, limits};

const TAIL_LINES: usize = 80;

#[derive(Default)]
pub struct Transcript {
    tail: VecDeque<String>,
    last_error: Option<String>,
}

impl Transcript {
    pub fn of(text: &str) -> Self {
        let mut transcript = Self::default();
        text.lines().for_each(|line| drop(transcript.push(line)));
        transcript
    }

    /// Returns the line as it may be shown.
    pub fn push(&mut self, line: &str) -> Option<String> {
        let line = clip(&redact(line.trim_end()), limits::PROGRESS_LINE_BYTES);
        if line.is_empty() {
            return None;
        }
        let lower = line.to_lowercase();
        let signs = [
            "error",
            "fatal",
            "fail",
            "denied",
            "cannot",
            "can't",
            "unable",
            "no such",
            "not found",
            "invalid",
        ];
        if line.starts_with("E: ") || signs.iter().any(|sign| lower.contains(sign)) {
            self.last_error = Some(line.clone());
        }
        if self.tail.len() == TAIL_LINES {
            self.tail.pop_front();
        }
        self.tail.push_back(line.clone());
        Some(line)
    }

    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.tail.iter().map(String::as_str)
    }

    /// The last line that looks like an error, or else the last line.
    pub fn most_telling(&self) -> Option<&str> {
        self.last_error.as_ref().or(self.tail.back()).map(|line| line.trim_start())
    }

    /// A failure that leads with the most telling line, and puts `circumstance` after it.
    pub fn failure(&self, code: Code, circumstance: &str) -> Failure {
        let room = limits::MESSAGE_BYTES.saturating_sub(circumstance.len() + 3);
        let message = match self.most_telling() {
            Some(line) => format!("{} ({circumstance})", clip(line, room)),
            None => circumstance.into(),
        };
        Failure { code, message, log_tail: self.tail.iter().cloned().collect() }
    }
}

/// Blanks the user information and the query of every URL, where tokens travel.
pub fn redact(text: &str) -> String {
    static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        [r"(?-u)(://)[^/\s]+(@)", r#"(?-u)(://[^\s?"']+\?)[^\s"')]+()"#]
            .map(|pattern| Regex::new(pattern).expect("the pattern is a constant"))
    });
    if !text.contains("://") {
        return text.into();
    }
    let blank = |text: Vec<u8>, pattern: &Regex| pattern.replace_all(&text, b"${1}REDACTED${2}").into_owned();
    String::from_utf8_lossy(&PATTERNS.iter().fold(text.into(), blank)).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_leads_however_much_noise_follows() {
        let text = format!(
            "Pulling\nError: denied at https://u:pw@r.example/v2?token=abc\n{}",
            "a1: Waiting\n".repeat(200)
        );
        let failure = Transcript::of(&text).failure(Code::CommandFailed, "docker exited with 1");
        assert_eq!(
            failure.message,
            "Error: denied at https://REDACTED@r.example/v2?REDACTED (docker exited with 1)"
        );
        assert_eq!(failure.log_tail.len(), 80);
    }

    #[test]
    fn a_long_line_is_cut_to_fit_the_message() {
        let message =
            Transcript::of(&"é".repeat(5000)).failure(Code::CommandFailed, "x exited with 1").message;
        assert!(message.len() <= 800 && message.ends_with("é… (x exited with 1)"), "{message}");
    }
}
