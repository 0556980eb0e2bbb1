//! The parameter types of containers.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::LazyLock;

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::text::clip;
use crate::catalog::values::{schema, word};

word!(
    WorkloadName,
    "^[a-z0-9][a-z0-9_-]{1,62}$",
    "2 to 63 lower-case letters, digits, `_` and `-`, starting with a letter or digit"
);
word!(Capability, "^[A-Za-z_]{3,32}$", "the name of a capability, such as SYS_NICE");
word!(UrlPath, "^/[!-~]{0,1023}$", "a path that starts with `/` and has no spaces");
word!(
    ProjectFile,
    r"^(\.?[A-Za-z0-9_][A-Za-z0-9._-]{0,99}/){0,8}\.?[A-Za-z0-9_][A-Za-z0-9._-]{0,99}$",
    "a relative path of letters, digits and `._-`, with no `./` or `../`"
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Runtime {
    Docker,
    Podman,
}

impl Runtime {
    /// In order of preference.
    pub const ALL: [Self; 2] = [Self::Docker, Self::Podman];

    pub fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
        }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// An image reference that always has a tag or a digest, since a pull with neither takes every tag.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Image {
    pub repository: String,
    /// A tag, or a digest.
    pub version: String,
}

schema!(Image, { "type": "string" });

impl Image {
    pub const DEFAULT_REGISTRY: &str = "docker.io";

    pub fn registry(&self) -> &str {
        let first = self.repository.split_once('/').map(|(first, _)| first);
        first
            .filter(|host| host.contains(['.', ':']) || *host == "localhost")
            .unwrap_or(Self::DEFAULT_REGISTRY)
    }
}

impl TryFrom<String> for Image {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
            let (host, name) = ("[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?", "[a-z0-9]+(?:[._-]+[a-z0-9]+)*");
            let (tag, digest) = ("[A-Za-z0-9_][A-Za-z0-9._-]{0,127}", "sha256:[0-9a-fA-F]{64}");
            Regex::new(&format!("^((?:{host}/)?{name}(?:/{name})*)(?::({tag}))?(?:@({digest}))?$"))
                .expect("the pattern is a constant")
        });
        // It is not quoted back: people paste URLs with a password in them.
        let Some(parts) = PATTERN.captures(&text).filter(|_| text.len() <= 512) else {
            return Err(
                "expected an image as [registry/]name[:tag][@sha256:…], with a lower-case name".into()
            );
        };
        let digest = parts.get(3).map(|digest| digest.as_str().to_lowercase());
        let version = digest.unwrap_or_else(|| parts.get(2).map_or("latest", |tag| tag.as_str()).into());
        Ok(Self { repository: parts[1].into(), version })
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.version.contains(':') { '@' } else { ':' };
        write!(f, "{}{separator}{}", self.repository, self.version)
    }
}

impl From<Image> for String {
    fn from(image: Image) -> Self {
        image.to_string()
    }
}

/// `[ip:]host:container[/udp]`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Port {
    pub ip: Option<IpAddr>,
    pub host: NonZeroU16,
    pub container: NonZeroU16,
    pub protocol: String,
}

schema!(Port, { "type": "string" });

impl TryFrom<String> for Port {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = |text: &str| {
            let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
            let mut parts = ports.rsplitn(3, ':');
            Some(Self {
                container: parts.next()?.parse().ok()?,
                host: parts.next()?.parse().ok()?,
                ip: parts.next().map(|ip| ip.trim_matches(['[', ']']).parse()).transpose().ok()?,
                protocol: Some(protocol.to_lowercase()).filter(|known| known == "tcp" || known == "udp")?,
            })
        };
        parse(&text).ok_or_else(|| {
            format!("{:?} is not [ip:]host:container[/udp], with ports from 1 to 65535", clip(&text, 64))
        })
    }
}

/// Bytes. `8GiB`, `8Gi` and `8g` are powers of 1024, and `8GB` is a power of 1000.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

schema!(Size, { "type": "string" });

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = |text: &str| {
            let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
            let scale = match unit.split_at_checked(1) {
                None | Some(("b", "")) => 1.0,
                Some((prefix, suffix)) => {
                    let base = [("", 1024.0_f64), ("i", 1024.0), ("ib", 1024.0), ("b", 1000.0)];
                    let (_, base) = base.into_iter().find(|(known, _)| *known == suffix)?;
                    base.powi("kmgt".find(prefix)? as i32 + 1)
                }
            };
            Some(number.trim().parse::<f64>().ok()? * scale).filter(|bytes| (1.0..1e18).contains(bytes))
        };
        (parse(&text.to_ascii_lowercase()).filter(|_| text.is_ascii()).map(|bytes| Self(bytes as u64)))
            .ok_or_else(|| format!("{:?} is not a size such as 8GiB", clip(&text, 64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_port_is_not_a_tag() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, registry, full) in [
            ("reg.example:5000/ml/train", "reg.example:5000", "reg.example:5000/ml/train:latest"),
            ("vllm/vllm-openai:v0.8.5", "docker.io", "vllm/vllm-openai:v0.8.5"),
            ("busybox", "docker.io", "busybox:latest"),
            (&format!("localhost/a:1@{digest}"), "localhost", &format!("localhost/a@{digest}")),
        ] {
            let image = Image::try_from(text.to_owned()).unwrap();
            assert_eq!((image.registry(), &*image.to_string()), (registry, full));
        }
        for text in ["", "Busybox", "a/../b", "https://u:pw@reg.example/a", "a:", "a b", "-a", "a?x=1"] {
            assert!(Image::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn ports_and_sizes_are_read_as_people_write_them() {
        let port = |text: &str| {
            Port::try_from(text.to_owned())
                .ok()
                .map(|it| (it.ip, it.host.get(), it.container.get(), it.protocol))
        };
        assert_eq!(port("8080:80"), Some((None, 8080, 80, "tcp".into())));
        assert_eq!(port("[::1]:53:5353/UDP"), Some(("::1".parse().ok(), 53, 5353, "udp".into())));
        assert_eq!(["80", "0:80", "70000:80", "host:1:2", "1:2/sctp"].map(port), [const { None }; 5]);

        let size = |text: &str| Size::try_from(text.to_owned()).ok().map(|size| size.0);
        assert_eq!(["8GiB", "8g", "8 Gi", "8192m", "8589934592"].map(size), [Some(8 << 30); 5]);
        assert_eq!(size("1.5GB"), Some(1_500_000_000));
        assert_eq!(["", "0", "-1g", "8 gigs", "g", "8é"].map(size), [None; 6]);
    }
}
