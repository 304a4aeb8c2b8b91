//! The engine's log stream: frames of an 8-byte header, a timestamp, a space and a piece of a line.

use anyhow::{Context, ensure};
use bytes::{Buf, BytesMut};
use jiff::Timestamp;
use mcp_proto::v1::{LogLine, LogSource};
use tokio_util::codec::Decoder;

use super::api::Product;

const HEADER: usize = 8;
const DOCKERS_PIECE: usize = 16 << 10;
/// Engines split lines at 8 or 16 KiB, so a frame near this size means that we lost our place.
const LARGEST_FRAME: usize = 1 << 20;

/// Yields all the whole frames that have arrived, so that a busy log moves in batches.
pub struct Frames(pub Product);

fn line(product: Product, stream: u8, payload: &[u8]) -> Option<LogLine> {
    let (stamp, text) = payload.split_at(payload.iter().position(|byte| *byte == b' ')?);
    let time: Timestamp = str::from_utf8(stamp).ok()?.parse().ok()?;
    let whole = text[1..].strip_suffix(b"\n");
    // Docker 20.10 leaves the newline off a long line's last piece, which is the only short one.
    let is_last = product == Product::Docker && text[1..].len() < DOCKERS_PIECE;
    Some(LogLine {
        unix_nanos: time.as_nanosecond().try_into().ok()?,
        source: if stream == 2 { LogSource::Stderr } else { LogSource::Stdout }.into(),
        text: whole.unwrap_or(&text[1..]).to_vec(),
        continues: whole.is_none() && !is_last,
    })
}

impl Decoder for Frames {
    type Item = Vec<LogLine>;
    type Error = anyhow::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> anyhow::Result<Option<Vec<LogLine>>> {
        let mut lines = Vec::new();
        while let Some(&[stream, _, _, _, a, b, c, d]) = buffer.first_chunk::<HEADER>() {
            let length = u32::from_be_bytes([a, b, c, d]) as usize;
            ensure!(length <= LARGEST_FRAME, "the container engine's log stream is not framed");
            let Some(payload) = buffer.get(HEADER..HEADER + length) else { break };
            let said = || format!("the container engine said: {}", String::from_utf8_lossy(payload));
            lines.push(line(self.0, stream, payload).with_context(said)?);
            buffer.advance(HEADER + length);
        }
        Ok((!lines.is_empty()).then_some(lines))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_read_however_the_bytes_arrive() {
        let mut wire = Vec::new();
        for (stream, payload) in
            [(1, &b"1970-01-01T00:00:01Z par"[..]), (2, b"1970-01-01T00:00:02.5Z \xff t\n")]
        {
            wire.extend([stream, 0, 0, 0, 0, 0, 0, payload.len() as u8]);
            wire.extend(payload);
        }
        let (mut buffer, mut lines) = (BytesMut::new(), Vec::new());
        for byte in wire {
            buffer.extend([byte]);
            lines.extend(
                Frames(Product::Podman { version: (4, 3) }).decode(&mut buffer).unwrap().unwrap_or_default(),
            );
        }
        let read: Vec<_> =
            lines.iter().map(|l| (l.unix_nanos, l.source(), &l.text[..], l.continues)).collect();
        assert_eq!(
            read,
            [
                (1_000_000_000, LogSource::Stdout, &b"par"[..], true),
                (2_500_000_000, LogSource::Stderr, &b"\xff t"[..], false)
            ]
        );
    }
}
