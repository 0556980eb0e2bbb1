//! Asking NVML, in a child: its calls can hang on a sick GPU, and a client that stays blocks every reset.

use std::time::Duration;

use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::field_id::{NVML_FI_DEV_REMAPPED_FAILURE, NVML_FI_DEV_REMAPPED_PENDING};
use serde::{Deserialize, Serialize};

use crate::catalog::gpu::{Answer, DriverState, GpuDriver, PciAddress, Reading};
use crate::host::isolated::Job;
use crate::protocol::Failure;

#[derive(Serialize, Deserialize)]
pub struct Ask;

#[derive(Serialize, Deserialize)]
pub struct Answers {
    pub driver: GpuDriver,
    /// A lost GPU gives no answer, not even its address.
    pub gpus: Vec<(PciAddress, Answer)>,
}

impl Answers {
    pub(super) fn none(state: DriverState, problem: String) -> Self {
        Self { driver: GpuDriver { state, version: None, problem: Some(problem) }, gpus: Vec::new() }
    }
}

impl Job for Ask {
    const NAME: &str = "ask-nvml";
    /// Without persistence mode, the driver takes seconds to wake each GPU.
    const DEADLINE: Duration = Duration::from_secs(60);
    type Output = Answers;

    fn action(&self) -> String {
        "ask NVML about the GPUs".into()
    }

    fn perform(self) -> Result<Answers, Failure> {
        Ok(ask().unwrap_or_else(|error| {
            let (state, problem) = diagnose(&error);
            Answers::none(state, problem)
        }))
    }
}

fn ask() -> Result<Answers, NvmlError> {
    let nvml = Nvml::init()?;
    let count = nvml.device_count()?;
    let (state, problem) = match count {
        0 => (DriverState::NoGpus, Some("the NVIDIA driver is loaded, and finds no GPU".into())),
        _ => (DriverState::Ready, None),
    };
    let ask_one = |index| answer(&nvml.device_by_index(index).ok()?, index);
    Ok(Answers {
        driver: GpuDriver { state, version: nvml.sys_driver_version().ok(), problem },
        gpus: (0..count).filter_map(ask_one).collect(),
    })
}

fn diagnose(error: &NvmlError) -> (DriverState, String) {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => (
            DriverState::NoDriver,
            "there is no NVIDIA driver: libnvidia-ml.so.1 cannot be loaded; install the driver".into(),
        ),
        NvmlError::DriverNotLoaded => (
            DriverState::NoDriver,
            "the NVIDIA driver's kernel module is not loaded; `modprobe nvidia` will say why".into(),
        ),
        NvmlError::LibRmVersionMismatch => (
            DriverState::VersionMismatch,
            "the NVIDIA library and the loaded kernel module differ in version, as after an upgrade; reboot"
                .into(),
        ),
        other => (DriverState::Failed, format!("NVML failed: {other}")),
    }
}

fn answer(device: &Device<'_>, index: u32) -> Option<(PciAddress, Answer)> {
    let reading = Reading {
        index,
        minor: device.minor_number().ok()?,
        memory_bytes: unless_lost(device.memory_info())?.map(|memory| memory.total),
        uncorrected_ecc_errors: unless_lost(
            device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile),
        )?,
        row_remap_pending: unless_lost(flag(device, NVML_FI_DEV_REMAPPED_PENDING))?,
        row_remap_failed: unless_lost(flag(device, NVML_FI_DEV_REMAPPED_FAILURE))?,
    };
    let answer = Answer { uuid: device.uuid().ok()?, model: device.name().ok(), reading };
    Some((device.pci_info().ok()?.bus_id.parse().ok()?, answer))
}

/// A model or driver may lack any of these values. A GPU that fails halfway must not pass for one that does.
fn unless_lost<T>(value: Result<T, NvmlError>) -> Option<Option<T>> {
    match value {
        Err(NvmlError::GpuLost | NvmlError::ResetRequired) => None,
        value => Some(value.ok()),
    }
}

fn flag(device: &Device<'_>, field: u32) -> Result<bool, NvmlError> {
    let sample = device.field_values_for(&[FieldId(field)])?.pop().ok_or(NvmlError::NotSupported)??;
    Ok(!matches!(sample.value?, SampleValue::U32(0) | SampleValue::U64(0) | SampleValue::I64(0)))
}
