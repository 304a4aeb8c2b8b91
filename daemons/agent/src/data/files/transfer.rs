//! One file's way in or out, in the helper. After an `Opening` come its bytes, in pieces, and then an empty piece.

use std::io::{Read, Write};

use anyhow::Result;
use mcp_chassis::helper::{receive, send};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::folder::Location;

const PIECE: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
pub enum Transfer {
    Push { place: Location, mode: u32 },
    Pull(Location),
}

/// The file's facts, or the status that it is refused with.
#[derive(prost::Message)]
pub struct Opening {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    refusal: String,
    #[prost(uint32, tag = "3")]
    pub mode: u32,
    #[prost(uint64, tag = "4")]
    pub size: u64,
}

impl Opening {
    pub fn accepted(self) -> Result<Self, Status> {
        if self.code == 0 { Ok(self) } else { Err(Status::new(self.code.into(), self.refusal)) }
    }
}

fn refuse(status: &Status) -> Result<()> {
    Ok(send(&Opening { code: status.code().into(), refusal: status.message().into(), ..Opening::default() })?)
}

impl Transfer {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Push { place, mode } => {
                let (draft, mut file) = match place.draft() {
                    Ok(opened) => opened,
                    Err(status) => return refuse(&status),
                };
                send(&Opening::default())?;
                loop {
                    match receive::<Vec<u8>>()? {
                        piece if piece.is_empty() => return Ok(draft.commit(&file, mode)?),
                        piece => file.write_all(&piece)?,
                    }
                }
            }
            Self::Pull(place) => {
                let (file, mode, size) = match place.open() {
                    Ok(opened) => opened,
                    Err(status) => return refuse(&status),
                };
                send(&Opening { mode, size, ..Opening::default() })?;
                loop {
                    let mut piece = Vec::new();
                    (&file).take(PIECE).read_to_end(&mut piece)?;
                    send(&piece)?;
                    if piece.is_empty() {
                        return Ok(());
                    }
                }
            }
        }
    }
}
