//! Parameter types that are checked once, when they are read.

use std::borrow::Cow;
use std::fmt;
use std::path::{Component, Path, PathBuf};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// Gives a type a hand-written schema.
macro_rules! schema {
    ($name:ident, $($schema:tt)+) => {
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($($schema)+)
            }
        }
    };
}
pub(super) use schema;

/// A string that matches a pattern. The schema and the check share it.
macro_rules! word {
    ($(#[$doc:meta])* $name:ident, $pattern:literal, $rule:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                static PATTERN: std::sync::LazyLock<regex::Regex> =
                    std::sync::LazyLock::new(|| regex::Regex::new($pattern).expect("the pattern is a constant"));
                if PATTERN.is_match(&text) {
                    return Ok(Self(text));
                }
                Err(format!("{:?} is not allowed: use {}", $crate::base::text::clip(&text, 64), $rule))
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&self.0)
            }
        }

        $crate::catalog::values::schema!($name, { "type": "string", "pattern": $pattern });
    };
}
pub(super) use word;

word!(
    Username,
    "^[a-z_][a-z0-9_-]{0,31}$",
    "1 to 32 lower-case letters, digits, `_` and `-`, starting with a letter or `_`"
);

word!(VariableName, "^[A-Za-z_][A-Za-z0-9_]{0,255}$", "letters, digits and `_`, not starting with a digit");

/// A uid or gid clear of the system's, of systemd's dynamic users and of `nobody`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct TenantId(u32);

schema!(TenantId, { "type": "integer", "minimum": 10_000, "maximum": 199_999 });

impl TenantId {
    pub fn get(self) -> u32 {
        self.0
    }
}

impl TryFrom<i64> for TenantId {
    type Error = String;

    fn try_from(id: i64) -> Result<Self, String> {
        match u32::try_from(id) {
            Ok(61_184..=65_535) => {
                Err(format!("{id} is among the ids that the system keeps, 61184 to 65535"))
            }
            Ok(id @ 10_000..=199_999) => Ok(Self(id)),
            _ => Err(format!("{id} is outside 10000 to 199999")),
        }
    }
}

impl fmt::Display for TenantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllocationId(uuid::Uuid);

schema!(AllocationId, { "type": "string", "format": "uuid" });

impl fmt::Display for AllocationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An absolute path other than `/`, with no `..`, in its shortest spelling.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct AbsolutePath(PathBuf);

schema!(AbsolutePath, { "type": "string", "format": "path" });

impl TryFrom<String> for AbsolutePath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let path: PathBuf = Path::new(&text).components().collect();
        if !path.is_absolute() || path.parent().is_none() {
            Err("expected an absolute path other than /")
        } else if path.components().any(|part| part == Component::ParentDir) {
            Err("a path may not hold `..`")
        } else if text.len() > 1024 || text.contains(char::is_control) {
            Err("a path is one line of at most 1024 bytes")
        } else {
            Ok(Self(path))
        }
    }
}

impl std::ops::Deref for AbsolutePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// One line of at most `MAX` characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Line<const MAX: usize>(String);

pub type Reason = Line<128>;

impl<const MAX: usize> Line<MAX> {
    pub fn constant(text: &'static str) -> Self {
        Self(text.into())
    }
}

impl<const MAX: usize> TryFrom<String> for Line<MAX> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.chars().count() {
            _ if text.contains(char::is_control) => {
                Err("a newline or other control character is not allowed".into())
            }
            0 => Err("it is empty".into()),
            length if length > MAX => Err(format!("it has {length} characters, and the limit is {MAX}")),
            _ => Ok(Self(text)),
        }
    }
}

impl<const MAX: usize> std::ops::Deref for Line<MAX> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl<const MAX: usize> JsonSchema for Line<MAX> {
    fn schema_name() -> Cow<'static, str> {
        format!("Line{MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "minLength": 1, "maxLength": MAX })
    }
}

/// Free text, never trimmed or retyped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text(pub String);

schema!(Text, { "type": "string", "format": "text" });

/// Free text that travels sealed. It can be neither printed nor serialized.
#[derive(Debug, Deserialize)]
pub struct Secret(secrecy::SecretString);

schema!(Secret, {
    "format": "secret",
    "oneOf": [
        { "type": "string" },
        { "type": "object", "properties": { "sealed": { "type": "string" } }, "required": ["sealed"] },
    ],
});

impl Secret {
    pub fn expose(&self) -> &str {
        secrecy::ExposeSecret::expose_secret(&self.0)
    }
}

/// For `#[serde(default)]`.
pub(super) fn yes() -> bool {
    true
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Sha256(pub crate::protocol::Digest);

schema!(Sha256, { "type": "string", "format": "sha256" });

impl TryFrom<String> for Sha256 {
    type Error = String;

    /// Also takes a whole line of `sha256sum`.
    fn try_from(text: String) -> Result<Self, String> {
        crate::protocol::names::hex_256(text.split_whitespace().next().unwrap_or_default()).map(Self)
    }
}

/// By http or https. It may hold a token, so it has no `Display`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Url(pub reqwest::Url);

schema!(Url, { "type": "string", "format": "uri", "maxLength": 2048 });

impl TryFrom<String> for Url {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match reqwest::Url::parse(&text) {
            _ if text.chars().count() > 2048 => Err("it is longer than the limit of 2048 characters".into()),
            Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(Self(url)),
            Ok(_) => Err("expected a URL that starts with http:// or https://".into()),
            Err(cause) => Err(format!("expected a URL that starts with http:// or https:// ({cause})")),
        }
    }
}
