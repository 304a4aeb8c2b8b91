//! Snapshots of format 1: `<id>.tar.zst`, with `<id>.json` beside it. Each can be restored as it lies, until it has
//! been taken into the repository.

use std::{
    fs::{self, File},
    io::Read,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use mcp_backup::{
    folder::{Folder, entries},
    in_hex,
};
use mcp_chassis::helper::PIECE_BYTES;
use mcp_proto::files;
use serde::Deserialize;
use tracing::warn;

use super::catalog::{Label, time_of};

const FORMAT: u32 = 1;
const ENDING: &str = ".tar.zst";

#[derive(Clone, Deserialize)]
pub struct Archive {
    format: u32,
    pub sha256: String,
    #[serde(flatten)]
    pub label: Label,
    #[serde(skip)]
    pub path: PathBuf,
}

impl Archive {
    fn label_file(&self) -> PathBuf {
        self.path.with_file_name(format!("{}.json", self.label.id))
    }

    /// Oldest first. One that can't be read hides no other, and is never deleted.
    pub fn all_in(folder: &Folder) -> Result<Vec<Self>> {
        let read = |id: &str| {
            let mut archive: Self =
                serde_json::from_str(&files::read_text(&folder.0.join(format!("{id}.json")))?)?;
            ensure!(
                archive.format == FORMAT,
                "its format is {}, and this release reads {FORMAT}",
                archive.format
            );
            (archive.label.id, archive.path) = (id.into(), folder.0.join(format!("{id}{ENDING}")));
            archive.label.sha256 = Some(archive.sha256.clone());
            Ok(archive)
        };
        let mut names =
            Vec::from_iter(entries(&folder.0)?.iter().filter_map(|it| it.file_name().into_string().ok()));
        names.sort();
        let ids =
            names.iter().filter_map(|name| name.strip_suffix(ENDING)).filter(|id| time_of(id).is_some());
        Ok(ids
            .filter_map(|id| {
                read(id)
                    .inspect_err(|error| warn!(id, error = format!("{error:#}"), "unreadable snapshot"))
                    .ok()
            })
            .collect())
    }

    /// Returns its CRC-32, which goes with it to a node.
    pub fn verify(&self) -> Result<u32> {
        let mut file =
            File::open(&self.path).with_context(|| format!("cannot read {}", self.path.display()))?;
        let (mut hash, mut piece) = (digest::Context::new(&digest::SHA256), vec![0; PIECE_BYTES]);
        let mut crc32 = crc32fast::Hasher::new();
        while let count @ 1.. = file.read(&mut piece)? {
            crc32.update(&piece[..count]);
            hash.update(&piece[..count]);
        }
        ensure!(
            in_hex(hash.finish().as_ref()) == self.sha256,
            "{} does not match its checksum",
            self.path.display()
        );
        Ok(crc32.finalize())
    }

    pub fn delete(&self) -> Result<()> {
        fs::remove_file(&self.path)
            .and_then(|()| fs::remove_file(self.label_file()))
            .with_context(|| format!("cannot delete {}", self.path.display()))
    }
}
