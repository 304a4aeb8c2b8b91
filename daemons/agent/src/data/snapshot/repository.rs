//! The service's repository as the helper reaches it: through its agent, on the master.

use std::{collections::VecDeque, ops::Range, sync::Mutex};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use mcp_backup::{Files, Id, Kind, folder::Name};
use mcp_chassis::{
    database::lock,
    helper::{self, PIECE_BYTES},
};
use mcp_proto::internal::{RepositoryAnswer, SnapshotInput, archive_piece::Piece, snapshot_input::Input};

/// Only trees are read, one for each folder, so whole packs of them save a round trip each.
const PACKS_KEPT: usize = 4;

/// It is locked for the whole of a call.
#[derive(Default)]
pub struct OnMaster(Mutex<VecDeque<(Id, Bytes)>>);

fn call(piece: Piece) -> Result<(Bytes, RepositoryAnswer)> {
    helper::send_piece(piece)?;
    let mut contents = Vec::new();
    loop {
        match helper::receive::<SnapshotInput>()?.input {
            Some(Input::Data(data)) => contents.extend(data),
            Some(Input::Answer(answer)) => return Ok((contents.into(), answer)),
            _ => bail!("a message is out of place"),
        }
    }
}

impl Files for OnMaster {
    fn list(&self, kind: Kind) -> Result<Vec<(Id, u32)>> {
        let _turn = lock(&self.0);
        let sizes = call(Piece::List(kind.dirname().into()))?.1.sizes.into_iter();
        sizes.map(|(id, size)| Ok((id.parse().ok().context("it is not an id")?, size))).collect()
    }

    fn read(&self, kind: Kind, id: &Id, part: Option<Range<u32>>) -> Result<Bytes> {
        let mut packs = lock(&self.0);
        let whole = match packs.iter().find(|(it, _)| it == id) {
            Some((_, pack)) => pack.clone(),
            None => call(Piece::Read(Name(kind, *id).path()))?.0,
        };
        let Some(Range { start, end }) = part else { return Ok(whole) };
        packs.retain(|(it, _)| it != id);
        packs.push_front((*id, whole.clone()));
        packs.truncate(PACKS_KEPT);
        Ok(whole.slice_ref(whole.get(start as usize..end as usize).context("a pack is cut short")?))
    }

    fn write(&self, kind: Kind, id: &Id, pieces: &[Bytes]) -> Result<()> {
        let (_turn, mut gathered) = (lock(&self.0), Vec::new());
        for part in pieces.iter().flat_map(|piece| piece.chunks(PIECE_BYTES)) {
            gathered.extend_from_slice(part);
            if gathered.len() >= PIECE_BYTES {
                helper::send_piece(Piece::Data(std::mem::take(&mut gathered).into()))?;
            }
        }
        helper::send_piece(Piece::Data(gathered.into()))?;
        call(Piece::Write(Name(kind, *id).path())).map(drop)
    }

    fn remove(&self, _: Kind, _: &Id) -> Result<()> {
        bail!("a node deletes nothing from a repository")
    }
}
