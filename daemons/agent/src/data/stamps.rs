//! Knowing that a file is as it was when it was read, without reading it again.

use std::{
    collections::HashSet,
    fs::{self, Metadata},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::Path,
};

use aws_lc_rs::digest::{self, SHA256};
use jiff::Timestamp;

/// A file's times are coarse, and are set before a write is made.
const SETTLES_WITHIN_SECONDS: i64 = 2;

pub fn short_hash(bytes: &[u8]) -> u128 {
    digest::digest(&SHA256, bytes).as_ref().first_chunk().map_or(0, |half| u128::from_le_bytes(*half))
}

/// Differs once the file has been written to, or another has taken its place.
pub fn stamp(path: &Path, file: &Metadata) -> u128 {
    let facts = [
        file.ino() as i64,
        file.len() as i64,
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec(),
    ];
    short_hash(&[facts.map(i64::to_le_bytes).as_flattened(), path.as_os_str().as_bytes()].concat())
}

/// The files that can change and keep their stamps.
pub struct Unsettled {
    /// By inode alone, since a file's device has two numbers on some file systems. `None`: it could be any.
    mapped: Option<HashSet<u64>>,
}

fn mapped_for_writing(pid: &str) -> Option<Vec<u64>> {
    let inode = |line: &str| {
        let mut fields = line.split(' ');
        matches!(fields.nth(1)?.as_bytes(), [_, b'w', _, b's']).then(|| fields.nth(2)?.parse().ok())?
    };
    Some(
        String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps")).ok()?)
            .lines()
            .filter_map(inode)
            .collect(),
    )
}

impl Unsettled {
    /// A write through a mapping need not change the file's times. `pids` are the service's instances' own, to learn
    /// whether its mappings can be seen from here.
    pub fn now(pids: &[Option<u32>]) -> Self {
        let is_hidden = |pid: u32| {
            Path::new(&format!("/proc/{pid}")).exists() && mapped_for_writing(&pid.to_string()).is_none()
        };
        let all = fs::read_dir("/proc").ok().filter(|_| !pids.iter().any(|pid| pid.is_none_or(is_hidden)));
        let of_process = |entry: fs::DirEntry| mapped_for_writing(entry.file_name().to_str()?);
        Self { mapped: all.map(|all| all.flatten().filter_map(of_process).flatten().collect()) }
    }

    pub fn has(&self, file: &Metadata) -> bool {
        (Timestamp::now().as_second() - file.ctime()).abs() <= SETTLES_WITHIN_SECONDS
            || self.mapped.as_ref().is_none_or(|mapped| mapped.contains(&file.ino()))
    }
}
