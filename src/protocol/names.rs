//! The rules for node names, labels and tokens.

use std::collections::BTreeMap;

use crate::base::text::{clip, trim};

pub type Labels = BTreeMap<String, String>;

/// A node's name in its one spelling: trimmed and in lower case, as host names compare.
pub fn node_name(text: &str) -> Result<String, String> {
    let name = trim(text).to_lowercase();
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if !plain || name.len() > 128 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        let rule = "1 to 128 letters, digits, `-`, `_` and `.`, starting with a letter or digit";
        return Err(format!("{:?} is not a node name: use {rule}", clip(text, 140)));
    }
    Ok(name)
}

pub fn check_labels(labels: &Labels) -> Result<(), String> {
    if labels.len() > 64 {
        return Err("a node takes at most 64 labels".into());
    }
    let plain =
        |text: &str| text.len() <= 128 && text.chars().all(|c| c.is_alphanumeric() || "-_./:".contains(c));
    match labels.iter().find(|(key, value)| key.is_empty() || !plain(key) || !plain(value)) {
        Some((key, value)) => Err(format!(
            "label {:?} is not allowed: key and value each take up to 128 letters, digits and `-_./:`",
            clip(&format!("{key}={value}"), 140)
        )),
        None => Ok(()),
    }
}

/// Reads a token or a fingerprint: 64 hex digits in either case, with colons or a `sha256:` if you like.
pub fn hex_256(text: &str) -> Result<[u8; 32], String> {
    let digits = trim(text).to_lowercase().trim_start_matches("sha256:").replace(':', "");
    let mut bytes = [0; 32];
    hex::decode_to_slice(&digits, &mut bytes).map_err(|error| match error {
        hex::FromHexError::InvalidHexCharacter { .. } => {
            "expected 64 hex digits, and found other characters".into()
        }
        _ => format!("expected 64 hex digits, and found {} characters", digits.chars().count()),
    })?;
    Ok(bytes)
}
