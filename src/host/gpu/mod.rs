//! The host's GPUs, as NVML and the PCI bus show them.

pub mod bus;
pub mod nvml;
pub mod xid;

use std::cell::RefCell;

use self::nvml::Answers;
use super::isolated::Job;
use crate::catalog::gpu::{DriverState, Survey};
use crate::protocol::Failure;

thread_local! {
    static LATEST: RefCell<Option<Survey>> = const { RefCell::new(None) };
}

/// A driver that is missing, broken or hung is a finding, not a failure.
pub async fn survey() -> Result<Survey, Failure> {
    let Answers { driver, gpus: answers } = nvml::Ask.run().await.unwrap_or_else(|failure| {
        Answers::none(DriverState::Failed, format!("{failure}; look for Xid lines in the kernel's log"))
    });
    let mut gpus = bus::gpus()?;
    for (address, answer) in answers {
        gpus.entry(address).or_default().answer = Some(answer);
    }
    let survey = Survey { driver, gpus };
    LATEST.set(Some(survey.clone()));
    Ok(survey)
}

/// The last survey, whoever asked for it.
pub fn latest() -> Option<Survey> {
    LATEST.with_borrow(Clone::clone)
}
