//! The host's GPUs, as NVML and the PCI bus show them.

mod bus;
pub mod nvml;

use self::nvml::Answers;
use super::isolated::Job;
use crate::catalog::gpu::{DriverState, Survey};
use crate::protocol::Failure;

/// A driver that is missing, broken or hung is a finding, not a failure.
pub async fn survey() -> Result<Survey, Failure> {
    let Answers { driver, gpus: answers } = nvml::Ask.run().await.unwrap_or_else(|failure| {
        Answers::none(DriverState::Failed, format!("{failure}; look for Xid lines in the kernel's log"))
    });
    let mut gpus = bus::gpus()?;
    for (address, answer) in answers {
        gpus.entry(address).or_default().answer = Some(answer);
    }
    Ok(Survey { driver, gpus })
}
