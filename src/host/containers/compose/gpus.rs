//! The ways in which a Compose file asks for GPUs.

use serde::{Deserialize, Serialize};

use super::project::{Rest, Service};
use crate::catalog::gpu::Gpus;
use crate::host::containers::cdi::{self, Attachment};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Deploy {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u32>,
    resources: Resources,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Resources {
    reservations: Reservations,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Reservations {
    devices: Vec<DeviceRequest>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct DeviceRequest {
    driver: String,
    capabilities: Vec<String>,
    /// -1 for all.
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<i32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    device_ids: Vec<String>,
}

/// An entry of `devices`, which releases of Compose resolve to one form or the other.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Device {
    Short(String),
    Long {
        source: String,
        #[serde(flatten)]
        rest: Rest,
    },
}

fn cdi_gpu(name: &str) -> Option<&str> {
    name.strip_prefix(cdi::KIND)?.strip_prefix('=')
}

impl Device {
    fn gpu(&self) -> Option<&str> {
        let (Self::Short(source) | Self::Long { source, .. }) = self;
        cdi_gpu(source)
    }
}

impl DeviceRequest {
    fn is_for_gpus(&self) -> bool {
        match &*self.driver {
            "nvidia" => true,
            "cdi" => self.device_ids.iter().all(|id| cdi_gpu(id).is_some()),
            // Under `gpus`, the capability goes without saying.
            "" => {
                self.capabilities.is_empty() || self.capabilities.iter().any(|capability| capability == "gpu")
            }
            _ => false,
        }
    }
}

impl Deploy {
    pub fn attach(&mut self, gpus: &Attachment) {
        self.resources.reservations.devices.push(DeviceRequest {
            driver: "cdi".into(),
            capabilities: vec!["gpu".into()],
            count: None,
            device_ids: gpus.cdi_names.clone(),
        });
    }
}

impl Service {
    pub(super) fn wants_other_devices(&self) -> bool {
        let mut requests = self.deploy.resources.reservations.devices.iter().chain(&self.gpus);
        self.devices.iter().any(|device| device.gpu().is_none())
            || requests.any(|request| !request.is_for_gpus())
    }

    /// Takes every request for GPUs out of the service, so that only the ledger's grant is left to attach.
    pub fn take_gpu_requests(&mut self) -> Result<Gpus, String> {
        let devices: Vec<_> = self.devices.extract_if(.., |device| device.gpu().is_some()).collect();
        let lists = [&mut self.deploy.resources.reservations.devices, &mut self.gpus];
        let requests: Vec<_> =
            lists.into_iter().flat_map(|list| list.extract_if(.., |it| it.is_for_gpus())).collect();

        let mut names: Vec<_> = devices.iter().filter_map(Device::gpu).collect();
        let mut count = 0_u32;
        for request in &requests {
            match (&request.device_ids[..], request.count) {
                ([], Some(more @ 0..)) => count = count.saturating_add(more.unsigned_abs()),
                ([], _) => names.push("all"),
                (ids, _) => names.extend(ids.iter().map(|id| cdi_gpu(id).unwrap_or(id))),
            }
        }
        match count {
            _ if names.contains(&"all") => Ok(Gpus::All),
            0 => Gpus::named(names),
            _ if names.is_empty() => Ok(Gpus::Count(count)),
            _ => Err("it asks for GPUs both by count and by name".into()),
        }
    }
}
