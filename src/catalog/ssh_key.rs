//! Lines of an `authorized_keys` file, as sshd(8) describes them.

use std::fmt;

use base64::prelude::*;
use serde::{Deserialize, Serialize};

use super::values::schema;
use crate::base::text::{self, trim};
use crate::protocol::sha256;

const LINE_BYTES: usize = 8192;
const MOST_KEYS: usize = 20;
const KEY_TYPES: [&str; 7] = [
    "ssh-ed25519",
    "ssh-rsa",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "sk-ssh-ed25519@openssh.com",
    "sk-ecdsa-sha2-nistp256@openssh.com",
];
/// Each also has a `no-` form.
const SWITCHES: [&str; 7] = [
    "agent-forwarding",
    "port-forwarding",
    "pty",
    "touch-required",
    "user-rc",
    "verify-required",
    "x11-forwarding",
];
const VALUED_OPTIONS: [&str; 8] =
    ["command", "environment", "expiry-time", "from", "permitlisten", "permitopen", "principals", "tunnel"];

/// One line that sshd will honour, kept exactly as given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AuthorizedKey {
    line: String,
    fingerprint: Fingerprint,
}

schema!(AuthorizedKey, { "type": "string", "format": "ssh-public-key" });

impl AuthorizedKey {
    pub fn line(&self) -> &str {
        &self.line
    }

    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }
}

impl TryFrom<String> for AuthorizedKey {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let line = trim(&text);
        if let Some(mistake) = wrong_kind_of_text(line) {
            return Err(mistake.into());
        }
        let parts = Parts::of(line).ok_or("expected a public key such as `ssh-ed25519 AAAA… comment`")?;
        if !KEY_TYPES.contains(&parts.key_type) {
            let key_type = text::clip(parts.key_type, 48);
            return Err(format!(
                "sshd does not take a key of type {key_type} here; use one of {}",
                KEY_TYPES.join(", ")
            ));
        }
        parts.options.iter().try_for_each(|option| check_option(option))?;
        let damaged = "the key's data is cut short or damaged; was it broken over lines?";
        let blob = BASE64_STANDARD.decode(parts.data).map_err(|_| damaged)?;
        let key = ssh_key::PublicKey::from_bytes(&blob).map_err(|_| damaged)?;
        if key.algorithm().as_str() != parts.key_type {
            return Err(format!(
                "the line says {}, but its data is a {} key",
                parts.key_type,
                key.algorithm()
            ));
        }
        if key.key_data().rsa().is_some_and(|rsa| rsa.key_size() < 1024) {
            return Err("sshd refuses an RSA key of fewer than 1024 bits".into());
        }
        Ok(Self { line: line.into(), fingerprint: Fingerprint::of_blob(&blob) })
    }
}

impl From<AuthorizedKey> for String {
    fn from(key: AuthorizedKey) -> Self {
        key.line
    }
}

fn wrong_kind_of_text(text: &str) -> Option<&'static str> {
    Some(if text.starts_with("PuTTY-User-Key-File") {
        "this is a PuTTY private key file; give the one-line public key that PuTTYgen shows for OpenSSH"
    } else if text.starts_with("---") && text.contains("PRIVATE KEY") {
        "this is a private key; give the public one, from the .pub file"
    } else if text.starts_with("---- BEGIN SSH2") {
        "this is an RFC 4716 block; `ssh-keygen -i -f FILE` turns it into one line"
    } else if text.starts_with("-----BEGIN") {
        "this is a PEM block; `ssh-keygen -i -m PKCS8 -f FILE` turns a public key into one line"
    } else if text.contains(['\n', '\r']) {
        "the key is broken over lines; give each key as one line, and as an entry of its own"
    } else if text.contains(|c: char| c.is_control() && c != '\t') {
        "the key holds a control character"
    } else if text.len() > LINE_BYTES {
        "the line is longer than the 8192 bytes that sshd reads"
    } else {
        return None;
    })
}

/// sshd ignores a whole line for one option that it does not know.
fn check_option(option: &str) -> Result<(), String> {
    let (name, value) = option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
    let name = name.to_lowercase();
    let switch = SWITCHES.contains(&name.strip_prefix("no-").unwrap_or(&name))
        || ["restrict", "cert-authority"].contains(&name.as_str());
    let quoted = |value: &str| {
        let inner = value.strip_prefix('"').and_then(|value| value.strip_suffix('"'));
        inner.is_some_and(|inner| !inner.replace("\\\"", "").contains('"'))
    };
    match (VALUED_OPTIONS.contains(&name.as_str()), value) {
        (true, Some(value)) if quoted(value) => Ok(()),
        (true, _) => Err(format!("the option `{name}` needs a value in double quotes")),
        (false, None) if switch => Ok(()),
        (false, _) => Err(format!("sshd has no key option `{}`", text::clip(&name, 48))),
    }
}

struct Parts<'a> {
    options: Vec<&'a str>,
    key_type: &'a str,
    data: &'a str,
}

impl<'a> Parts<'a> {
    fn of(line: &'a str) -> Option<Self> {
        let is_type =
            |text: &str| ["ssh-", "ecdsa-", "sk-", "rsa-"].iter().any(|start| text.starts_with(start));
        let line = line.trim_ascii();
        let (options, rest) = if is_type(line) { (Vec::new(), line) } else { split_options(line)? };
        let mut words = rest.split_ascii_whitespace();
        let parts = Self { options, key_type: words.next()?, data: words.next()? };
        (is_type(parts.key_type) && !line.starts_with('#')).then_some(parts)
    }
}

/// Splits at commas, up to the first space, both outside quotes.
fn split_options(line: &str) -> Option<(Vec<&str>, &str)> {
    let (mut options, mut start, mut quoted) = (Vec::new(), 0, false);
    for (at, character) in line.char_indices() {
        match character {
            '"' if !line[..at].ends_with('\\') => quoted = !quoted,
            ',' | ' ' | '\t' if !quoted => {
                options.push(&line[start..at]);
                start = at + 1;
                if character != ',' {
                    return Some((options, &line[start..]));
                }
            }
            _ => {}
        }
    }
    None
}

/// 1 to 20 keys, after blanks and repeats are dropped.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct AuthorizedKeys(Vec<AuthorizedKey>);

schema!(AuthorizedKeys, { "type": "array", "items": { "type": "string", "format": "ssh-public-key" }, "minItems": 1 });

impl TryFrom<Vec<String>> for AuthorizedKeys {
    type Error = String;

    fn try_from(lines: Vec<String>) -> Result<Self, String> {
        let mut keys = Vec::new();
        for (index, line) in lines.into_iter().enumerate().filter(|(_, line)| !trim(line).is_empty()) {
            let key = AuthorizedKey::try_from(line).map_err(|cause| format!("key {}: {cause}", index + 1))?;
            if !keys.contains(&key) {
                keys.push(key);
            }
            if keys.len() > MOST_KEYS {
                return Err(format!("there are more than the limit of {MOST_KEYS} keys"));
            }
        }
        if keys.is_empty() { Err("at least one key is required".into()) } else { Ok(Self(keys)) }
    }
}

impl std::ops::Deref for AuthorizedKeys {
    type Target = [AuthorizedKey];

    fn deref(&self) -> &[AuthorizedKey] {
        &self.0
    }
}

/// `SHA256:…`, as `ssh-keygen -l` prints it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Fingerprint(String);

schema!(Fingerprint, { "type": "string", "format": "ssh-fingerprint" });

impl Fingerprint {
    /// The key on any line of a file, whoever wrote it.
    pub fn of_line(line: &[u8]) -> Option<Self> {
        let line = String::from_utf8_lossy(line);
        BASE64_STANDARD.decode(Parts::of(&line)?.data).ok().map(|blob| Self::of_blob(&blob))
    }

    fn of_blob(blob: &[u8]) -> Self {
        Self(format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(sha256(blob))))
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let digits = text.split_whitespace().find_map(|word| {
            let digits = match word.split_once(':') {
                Some((hash, digits)) if hash.eq_ignore_ascii_case("sha256") => digits,
                _ => word,
            };
            let digits = digits.trim_end_matches('=');
            BASE64_STANDARD_NO_PAD.decode(digits).is_ok_and(|hash| hash.len() == 32).then_some(digits)
        });
        digits
            .map(|digits| Self(format!("SHA256:{digits}")))
            .ok_or("expected `SHA256:…`, as `ssh-keygen -l` prints it")
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::protocol::SigningKey;

    pub fn key_line(seed: u8) -> String {
        SigningKey::from_seed(&[seed; 32]).public_key().to_string()
    }

    pub fn key(seed: u8) -> AuthorizedKey {
        key_line(seed).try_into().unwrap()
    }

    #[test]
    fn options_and_comments_are_kept_and_do_not_change_the_key() {
        let plain = key(1);
        for line in [
            format!("{} \"it's\" $(reboot) `id` 100%", plain.line),
            format!("restrict,No-Pty,from=\"10.0.0.0/8,::1\" {}", plain.line),
            format!("command=\"echo \\\"a b\\\" ssh-rsa x\"\t{} c", plain.line),
        ] {
            let parsed = AuthorizedKey::try_from(format!(" {line}\r\n")).unwrap();
            assert_eq!((parsed.line(), parsed.fingerprint()), (line.as_str(), plain.fingerprint()));
            assert_eq!(Fingerprint::of_line(line.as_bytes()).as_ref(), Some(plain.fingerprint()));
        }
        assert_eq!(Fingerprint::of_line(format!("# {}", plain.line).as_bytes()), None);
    }

    #[test]
    fn a_security_key_is_taken() {
        let field = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
        let public = SigningKey::from_seed(&[1; 32]).public_key();
        let blob = [field(b"sk-ssh-ed25519@openssh.com"), field(public.as_bytes()), field(b"ssh:")].concat();
        AuthorizedKey::try_from(format!("sk-ssh-ed25519@openssh.com {}", BASE64_STANDARD.encode(blob)))
            .unwrap();
    }

    #[test]
    fn each_mistake_is_named() {
        let line = key_line(1);
        for (text, expected) in [
            ("-----BEGIN OPENSSH PRIVATE KEY-----\nb3Blbn".into(), "this is a private key"),
            ("PuTTY-User-Key-File-3: ssh-ed25519\n".into(), "PuTTY"),
            ("---- BEGIN SSH2 PUBLIC KEY ----\nAAAA".into(), "RFC 4716"),
            (format!("{}\n{}", &line[..40], &line[40..]), "broken over lines"),
            (format!("{line}\n{line}"), "broken over lines"),
            (line[..40].into(), "cut short"),
            (line.replace("ssh-ed25519", "ssh-rsa"), "its data is a ssh-ed25519 key"),
            (line.replace("ssh-ed25519", "ssh-dss"), "does not take a key of type ssh-dss"),
            (format!("no-ptty {line}"), "no key option `no-ptty`"),
            (format!("from=10.0.0.1 {line}"), "double quotes"),
            (format!("command=\"open {line}"), "expected a public key"),
            (format!("{line} \u{1b}[2J"), "control character"),
            (format!("{line} {}", "x".repeat(LINE_BYTES)), "longer than"),
        ] {
            let refusal = AuthorizedKey::try_from(text).unwrap_err();
            assert!(refusal.contains(expected), "{expected}: {refusal}");
        }
    }
}
