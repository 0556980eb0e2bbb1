//! How tasks name GPUs, and how a node describes them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{AllocationId, schema};
use crate::base::text::{clip, trim};

/// Far more than any host has.
const MOST_GPUS: u32 = 256;

/// Read as NVML (`00000000:1A:00.0`), Xid lines (`PCI:0000:1a:00`) or sysfs spell it, and written as sysfs does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

schema!(PciAddress, { "type": "string" });

impl FromStr for PciAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let hex = |digits: &str, most: u32| {
            u32::from_str_radix(digits, 16).ok().filter(|number| *number <= most && !digits.starts_with('+'))
        };
        let parse = |text: &str| {
            let (slot, function) = text.split_once('.').unwrap_or((text, "0"));
            let (domain, bus, device) = match slot.split(':').collect::<Vec<_>>()[..] {
                ["pci", domain, bus, device] | [domain, bus, device] => (domain, bus, device),
                [bus, device] => ("0", bus, device),
                _ => return None,
            };
            Some(Self {
                domain: hex(domain, u32::MAX)?,
                bus: hex(bus, 0xff)?,
                device: hex(device, 0x1f)?,
                function: hex(function, 7)?,
            })
        };
        parse(&trim(text).to_lowercase())
            .ok_or_else(|| format!("{:?} is not a PCI address such as 0000:1a:00.0", clip(text, 64)))
    }
}

impl TryFrom<String> for PciAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<PciAddress> for String {
    fn from(address: PciAddress) -> Self {
        address.to_string()
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

/// One GPU, as a task names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuName {
    Uuid(uuid::Uuid),
    /// NVML's, which `nvidia-smi` shows. It may change at a reboot.
    Index(u32),
    Address(PciAddress),
}

impl FromStr for GpuName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = trim(text).to_lowercase();
        let uuid = word.strip_prefix("gpu-").unwrap_or(&word).parse().ok().map(Self::Uuid);
        (uuid.or(whole_number(&word).map(Self::Index)).or(word.parse().ok().map(Self::Address)))
            .ok_or_else(|| format!("{:?} is not a GPU's UUID, index or PCI address", clip(text, 64)))
    }
}

impl fmt::Display for GpuName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uuid(uuid) => write!(f, "GPU-{uuid}"),
            Self::Index(index) => write!(f, "GPU {index}"),
            Self::Address(address) => write!(f, "GPU {address}"),
        }
    }
}

/// The `gpus` parameter. A lone number is a count, so one index is written `[3]`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Written")]
pub enum Gpus {
    Count(u32),
    All,
    Named(Vec<GpuName>),
}

schema!(Gpus, {
    "format": "count, \"all\" or list",
    "anyOf": [
        { "type": "integer", "minimum": 0 },
        { "type": "string" },
        { "type": "array", "items": { "type": ["string", "integer"] } },
    ],
});

impl Default for Gpus {
    fn default() -> Self {
        Self::Count(0)
    }
}

impl Gpus {
    pub fn is_none(&self) -> bool {
        *self == Self::Count(0)
    }

    pub fn named<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let words = words.into_iter().flat_map(|word| word.split(',')).filter(|word| !trim(word).is_empty());
        let names: Vec<_> = words.map(str::parse).collect::<Result<_, _>>()?;
        Ok(if names.is_empty() { Self::Count(0) } else { Self::Named(names) })
    }
}

impl FromStr for Gpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = trim(text);
        match whole_number(word) {
            Some(count @ ..=MOST_GPUS) => Ok(Self::Count(count)),
            Some(count) => Err(format!("{count} is more than the limit of {MOST_GPUS}")),
            None if word.eq_ignore_ascii_case("all") => Ok(Self::All),
            None => Self::named([word]).map_err(|cause| format!("{cause}, nor a count or \"all\"")),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a count, \"all\", or a list of UUIDs, indexes or PCI addresses")]
enum Written {
    Number(serde_json::Number),
    Word(String),
    List(Vec<Written>),
}

impl Written {
    fn spelling(&self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Word(word) => word.clone(),
            Self::List(items) => items.iter().map(Self::spelling).collect::<Vec<_>>().join(","),
        }
    }
}

impl TryFrom<Written> for Gpus {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let text = written.spelling();
        match written {
            Written::List(_) if !trim(&text).eq_ignore_ascii_case("all") => Self::named([&*text]),
            _ => text.parse(),
        }
    }
}

fn whole_number(word: &str) -> Option<u32> {
    word.strip_suffix(".0").unwrap_or(word).parse().ok()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuDriver {
    pub state: DriverState,
    pub version: Option<String>,
    /// What is wrong and what to do, unless the state is `ready`.
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DriverState {
    Ready,
    /// NVML is not installed, or the kernel module is not loaded.
    NoDriver,
    /// NVML and the loaded kernel module are from different releases.
    VersionMismatch,
    /// The driver answers, and counts no GPU.
    NoGpus,
    /// NVML hung, crashed or gave some other error.
    Failed,
}

/// What the host shows at one moment.
#[derive(Clone)]
pub struct Survey {
    pub driver: GpuDriver,
    pub gpus: BTreeMap<PciAddress, Sighting>,
}

/// A GPU that the bus lists, or NVML, or both.
#[derive(Clone, Debug, Default)]
pub struct Sighting {
    pub numa_node: Option<u32>,
    pub kernel_driver: Option<String>,
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub uuid: String,
    pub model: Option<String>,
    pub reading: Reading,
}

/// What NVML says of a GPU that answers. A counter is absent on a model that does not keep it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reading {
    pub index: u32,
    /// The N of `/dev/nvidiaN`, which need not be the index.
    pub minor: u32,
    pub memory_bytes: Option<u64>,
    /// Since the GPU was last reset.
    pub uncorrected_ecc_errors: Option<u64>,
    pub row_remap_pending: Option<bool>,
    pub row_remap_failed: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Healthy,
    Faulty,
    /// It has left the bus, or does not answer a driver that works.
    Lost,
    /// It is bound to vfio-pci, where the host cannot ask it.
    Assigned,
    /// It is on the bus, with no working driver to ask.
    Unknown,
}

/// Why a GPU goes to nobody.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fault {
    pub cause: String,
    pub advice: String,
    pub xid: Option<u32>,
}

impl Fault {
    pub fn new(cause: impl Into<String>, advice: &str) -> Self {
        Self { cause: cause.into(), advice: advice.into(), xid: None }
    }
}

/// What has a GPU. The kind is text, so that a release can read the holders of a later one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Holder {
    /// The kind of ledger entry, such as `workload`.
    pub kind: String,
    pub name: String,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

/// One GPU: what the host shows now, joined with what the ledger remembers.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Gpu {
    pub pci_address: PciAddress,
    /// Absent if the GPU has never answered NVML.
    pub uuid: Option<String>,
    pub model: Option<String>,
    pub numa_node: Option<u32>,
    /// The kernel driver that it is bound to.
    pub driver: Option<String>,
    #[serde(flatten)]
    pub reading: Option<Reading>,
    pub health: Health,
    pub fault: Option<Fault>,
    pub holder: Option<Holder>,
    /// The allocation that holds it or has claimed it.
    pub allocation_id: Option<AllocationId>,
    /// It has been used, so it goes to no other owner until it is scrubbed.
    pub needs_scrub: bool,
}

impl Gpu {
    pub fn is_called(&self, name: &GpuName) -> bool {
        match name {
            GpuName::Uuid(_) => self.uuid.as_ref().is_some_and(|uuid| *uuid == name.to_string()),
            GpuName::Index(index) => self.reading.as_ref().is_some_and(|reading| reading.index == *index),
            GpuName::Address(address) => self.pci_address == *address,
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.uuid {
            Some(uuid) => write!(f, "{uuid} ({})", self.pci_address),
            None => write!(f, "GPU {}", self.pci_address),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn one_address_has_three_spellings() {
        for text in ["00000000:1A:00.0", "PCI:0000:1a:00", "0000:1a:00", "0000:1a:00.0", " 1a:00.0"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), "0000:1a:00.0", "{text}");
        }
        assert_eq!("00010002:C1:00.1".parse::<PciAddress>().unwrap().to_string(), "10002:c1:00.1");
        for text in ["", "1a", "0000:1a:20.0", "0000:1a:00.8", "0000:100:00.0", "../1a:00.0"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_lone_number_counts_and_a_list_names() {
        let uuid = uuid::Uuid::from_u128(0xabc);
        let indexes = |list: &[u32]| Gpus::Named(list.iter().copied().map(GpuName::Index).collect());
        for (written, meant) in [
            (json!(2), Gpus::Count(2)),
            (json!(2.0), Gpus::Count(2)),
            (json!(" 2 "), Gpus::Count(2)),
            (json!("ALL"), Gpus::All),
            (json!(["all"]), Gpus::All),
            (json!([]), Gpus::Count(0)),
            (json!([2]), indexes(&[2])),
            (json!(["0", 1]), indexes(&[0, 1])),
            (json!("0, 1"), indexes(&[0, 1])),
            (json!(format!("GPU-{uuid}").to_uppercase()), Gpus::Named(vec![GpuName::Uuid(uuid)])),
            (json!(["1A:00.0"]), Gpus::Named(vec![GpuName::Address("0:1a:0.0".parse().unwrap())])),
        ] {
            assert_eq!(from_value::<Gpus>(written.clone()).unwrap(), meant, "{written}");
        }
        for written in [json!(-1), json!(1.5), json!(true), json!("two"), json!(["all", 1]), json!(9999)] {
            assert!(from_value::<Gpus>(written.clone()).is_err(), "{written}");
        }
    }
}
