//! Numbered log lines, written by the benchmark through a service, so that one clock times both ends.

use std::{
    fs::File,
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::Result;
use mcp_testkit::Fleet;

use crate::{
    engine::{self, Container, Engine},
    sampling::wait,
};

/// Copies a named pipe to its output.
pub const ECHO: &str = "mkfifo /tmp/lines; exec cat /tmp/lines";
const PADDING: &str = "INFO GET /api/v1/orders?page=12&sort=newest 200 in 3ms for 192.0.2.17 by worker seven";

pub fn label(number: u64) -> String {
    format!("line {number:08}")
}

/// 100 bytes with its line feed.
pub fn line(number: u64) -> String {
    format!("{} {PADDING}", label(number))
}

/// The highest number in the text.
pub fn newest(text: &str) -> Option<u64> {
    text.split("line ").skip(1).filter_map(|rest| rest.get(..8)?.parse().ok()).max()
}

pub fn text(numbers: Range<u64>) -> String {
    numbers.map(|number| line(number) + "\n").collect()
}

pub struct Pipe(File);

impl Pipe {
    /// To the [`ECHO`] that runs with this root folder.
    pub fn open(root: &Path) -> Result<Self> {
        wait("the service's pipe", || Ok(Self(File::options().write(true).open(root.join("tmp/lines"))?)))
    }

    /// Deploys a container that runs [`ECHO`].
    pub fn deploy(fleet: &Fleet, engine: &Engine, service: &str) -> Result<(Self, Container)> {
        engine::define(fleet, service, &["sh", "-c", ECHO], "");
        fleet.mcp(&["deploy", service]).ok();
        let container = engine.container(service)?;
        Ok((Self::open(&PathBuf::from(format!("/proc/{}/root", container.pid)))?, container))
    }

    pub fn write(&mut self, text: &str) -> Result<()> {
        Ok(self.0.write_all(text.as_bytes())?)
    }
}

#[cfg(test)]
#[test]
fn lines_are_a_hundred_bytes_and_their_numbers_can_be_read_back() {
    assert_eq!(text(7..10).len(), 300);
    assert_eq!(newest(&text(7..10)), Some(9));
}
