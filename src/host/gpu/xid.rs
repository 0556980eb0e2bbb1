//! The driver's error reports, read from the kernel's log.
//!
//! NVML has events for these too, but only for a client that stays, which would block every reset. The log also
//! keeps what happened while the agent was down, and says whether an NVLink error was fatal.

use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use crate::catalog::gpu::PciAddress;
use crate::protocol::{Because, Failure};

const PATH: &str = "/dev/kmsg";
/// A read must have room for a whole record.
const RECORD_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Xid {
    /// The record's number, counted from this boot.
    pub sequence: u64,
    pub since_boot: Duration,
    pub gpu: PciAddress,
    pub code: u32,
    /// The driver's own words.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// The GPU is fine.
    Notice(&'static str),
    Warning(&'static str),
    /// The GPU is out of service.
    Fault(&'static str),
}

impl Xid {
    /// From a record such as `4,812,5061,-;NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.`
    pub fn parse(record: &str) -> Option<Self> {
        let (header, message) = record.split_once(';')?;
        let mut numbers = header.split(',').map(|number| number.parse::<u64>().ok());
        let (priority, sequence, micros) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let (gpu, rest) = message.strip_prefix("NVRM: Xid (")?.split_once("): ")?;
        let (code, text) = rest.split_once(',').unwrap_or((rest, ""));
        let from_the_kernel = priority < 8;
        let (gpu, code) = (gpu.parse().ok().filter(|_| from_the_kernel)?, code.trim().parse().ok()?);
        Some(Self {
            sequence,
            since_boot: Duration::from_micros(micros),
            gpu,
            code,
            text: text.trim().into(),
        })
    }

    /// After the immediate actions in NVIDIA's Xid catalog, with advice.
    pub fn verdict(&self) -> Verdict {
        // A process's name, which a tenant chooses, comes before the last comma. So this looks after it.
        let words = self.text.rsplit(", ").next().unwrap_or_default();
        let nonfatal = words.split_whitespace().any(|word| word.eq_ignore_ascii_case("nonfatal"));
        match self.code {
            79 => Verdict::Fault("restart the host"),
            54 => Verdict::Fault("check the GPU's power cables"),
            144..=150 if nonfatal => {
                Verdict::Warning("watch the NVLink; nothing is needed unless this recurs")
            }
            74 | 144..=150 => Verdict::Fault("reset the GPU, and check its NVLinks if this recurs"),
            46 | 48 | 62 | 64 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
                Verdict::Fault("reset the GPU")
            }
            8
            | 11
            | 13
            | 25
            | 31
            | 32
            | 39..=41
            | 60
            | 68..=72
            | 75..=77
            | 80
            | 82..=86
            | 88
            | 89
            | 94
            | 96..=105
            | 126..=135
            | 139 => Verdict::Notice("restart the application"),
            14
            | 37
            | 38
            | 43..=45
            | 63
            | 66
            | 67
            | 92
            | 93
            | 106..=108
            | 121
            | 137
            | 141
            | 152
            | 153
            | 157
            | 160
            | 161 => Verdict::Notice("nothing is needed"),
            78 => Verdict::Warning("update the driver"),
            151 => Verdict::Warning("restart the virtual machine"),
            _ => Verdict::Warning("look this Xid up in NVIDIA's catalog"),
        }
    }
}

pub struct KernelLog(File);

impl KernelLog {
    /// Starts at the oldest record that the kernel still has.
    pub fn open() -> Result<Self, Failure> {
        OpenOptions::new()
            .read(true)
            .custom_flags(nix::libc::O_NONBLOCK)
            .open(PATH)
            .map(Self)
            .cannot(format!("read {PATH}"))
    }

    /// The Xids that have come since the last call. Never waits.
    pub fn read(&mut self) -> Result<Vec<Xid>, Failure> {
        let (mut record, mut unread) = (vec![0; RECORD_BYTES], Vec::new());
        loop {
            match self.0.read(&mut record) {
                Ok(0) => break,
                Ok(length) => unread.extend(&record[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // Records were overwritten before we read them. The next read goes on from the oldest.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(error) => return Err(error).cannot(format!("read {PATH}")),
            }
        }
        Ok(String::from_utf8_lossy(&unread).lines().filter_map(Xid::parse).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(message: &str) -> Option<Verdict> {
        Xid::parse(&format!("4,7,1500000,-,caller=T9;{message}")).map(|xid| xid.verdict())
    }

    #[test]
    fn a_record_is_read_with_either_spelling_of_the_address() {
        for address in ["PCI:0001:b1:00", "0001:B1:00"] {
            let xid =
                Xid::parse(&format!("4,7,1500000,-;NVRM: Xid ({address}): 13, pid=5, name=a;b, Graphics"))
                    .unwrap();
            assert_eq!((xid.sequence, xid.since_boot.as_millis(), xid.code), (7, 1500, 13));
            assert_eq!(
                (xid.gpu.to_string().as_str(), xid.text.as_str()),
                ("0001:b1:00.0", "pid=5, name=a;b, Graphics")
            );
        }
    }

    #[test]
    fn only_the_driver_can_report_or_excuse_a_fault() {
        assert_eq!(Xid::parse("12,7,1,-;NVRM: Xid (PCI:0000:1a:00): 79, written from user space"), None);
        assert_eq!(verdict("x[1]: segfault NVRM: Xid (PCI:0000:1a:00): 79, in a name"), None);
        let link = |rest: &str| {
            verdict(&format!("NVRM: Xid (PCI:0000:1a:00): 145, {rest} XC0 i0 Link 00 (0x1 0x2)"))
        };
        assert!(matches!(link("RLW_SRC_TRACK Nonfatal"), Some(Verdict::Warning(_))));
        assert!(matches!(link("pid=1, name=a Nonfatal b, RLW_SRC_TRACK Fatal"), Some(Verdict::Fault(_))));
    }

    #[test]
    #[ignore = "needs root"]
    fn the_real_log_is_read_to_its_end_without_waiting() {
        let mut log = KernelLog::open().unwrap();
        log.read().unwrap();
        assert_eq!(log.read(), Ok(Vec::new()));
    }
}
