//! Recognising a process that outlived whoever started it, without mistaking a reused id for it.

use std::fs;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    start_ticks: u64,
    boot: String,
}

/// The part of `/proc/<pid>/stat` that we use.
pub struct ProcessStat {
    pub is_zombie: bool,
    pub is_stopped: bool,
    pub group: u32,
    /// Its own and its reaped children's.
    pub cpu_ticks: u64,
    pub resident_pages: u64,
    start_ticks: u64,
}

impl ProcessStat {
    pub fn of(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The command name comes before these, and may itself hold spaces and brackets.
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let number = |position: usize| fields.get(position - 3)?.parse::<u64>().ok();
        Some(Self {
            // A leader that has ended while its other threads still hold its sockets also shows as Z.
            is_zombie: matches!(*fields.first()?, "Z" | "X") && number(20)? <= 1,
            is_stopped: matches!(*fields.first()?, "T" | "t" | "Z" | "X"),
            group: number(5)?.try_into().ok()?,
            cpu_ticks: (14..=17).filter_map(number).sum(),
            resident_pages: number(24)?,
            start_ticks: number(22)?,
        })
    }
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

impl ProcessId {
    pub fn of(pid: u32) -> Option<Self> {
        Some(Self { pid, start_ticks: ProcessStat::of(pid)?.start_ticks, boot: boot_id() })
    }

    pub fn is_of_this_boot(&self) -> bool {
        self.boot == boot_id()
    }

    pub fn is_alive(&self) -> bool {
        ProcessStat::of(self.pid).is_some_and(|stat| stat.start_ticks == self.start_ticks && !stat.is_zombie)
            && self.boot == boot_id()
    }
}
