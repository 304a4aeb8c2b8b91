//! How long a certificate is good for, and when it should be renewed.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use mcp_proto::tls;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Validity {
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Validity {
    /// Of the first certificate in the file.
    pub fn read(path: &Path) -> Result<Self> {
        let chain = tls::read_certificates(path)?;
        let (_, leaf) =
            x509_parser::parse_x509_certificate(chain.first().context("there is no certificate")?)?;
        let time = |time: x509_parser::time::ASN1Time| Timestamp::from_second(time.timestamp());
        Ok(Self { from: time(leaf.validity().not_before)?, until: time(leaf.validity().not_after)? })
    }

    pub fn life(self) -> Duration {
        self.until.duration_since(self.from).unsigned_abs()
    }

    /// When a third of its life is left.
    pub fn renewal(self) -> Timestamp {
        self.until.checked_sub(self.life() / 3).unwrap_or(self.from)
    }
}
