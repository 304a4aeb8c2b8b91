//! Serving a node while it stores a snapshot. It can read and add to that one repository, and can delete nothing.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use mcp_backup::{
    Files, Kind, Stored,
    folder::{Folder, KINDS, Name},
};
use mcp_chassis::helper::PIECE_BYTES;
use mcp_proto::{
    internal::{RepositoryAnswer, SnapshotInput, SnapshotOrder, archive_piece::Piece, snapshot_input::Input},
    names::{NodeName, ServiceName, or_empty},
    v1::SnapshotConfig,
};
use tokio::{io::AsyncReadExt, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Progress,
    pool::failure,
    transfer::{Meter, bulk_data, has_processes, next_piece},
};
use crate::{state::Master, store::snapshots::blocking};

const WRITABLE: [Kind; 2] = [Kind::Pack, Kind::Index];
const READABLE: [Kind; 3] = [Kind::Config, Kind::Pack, Kind::Index];

fn allowed(path: &str, kinds: &[Kind]) -> Result<Name> {
    Name::parse(path)
        .filter(|name| kinds.contains(&name.0))
        .context("the node asked for more than a snapshot needs")
}

struct Answers(mpsc::Sender<SnapshotInput>);

impl Answers {
    /// If the node has gone, the stream from it says why.
    async fn send(&self, input: Input) {
        let _ = self.0.send(SnapshotInput { input: Some(input) }).await;
    }

    async fn send_file(&self, folder: &Folder, name: Name) -> Result<()> {
        let path = folder.path(name);
        let mut file =
            tokio::fs::File::open(&path).await.with_context(|| format!("cannot read {}", path.display()))?;
        loop {
            let mut data = Vec::with_capacity(PIECE_BYTES);
            if file.read_buf(&mut data).await? == 0 {
                return Ok(());
            }
            self.send(Input::Data(data)).await;
        }
    }
}

/// Returns what is in the repository and has yet to be committed, with any warnings.
pub async fn store(
    master: &Master,
    service: &ServiceName,
    node: &NodeName,
    config: SnapshotConfig,
    progress: Progress<'_>,
) -> Result<(Stored, Vec<String>)> {
    let (store, name, (sender, inputs)) = (&master.snapshots, service.as_str(), mpsc::channel(4));
    let (folder, answers) = (store.folder(name), Answers(sender));
    let order = SnapshotOrder {
        service: name.into(),
        config: Some(config),
        has_processes: has_processes(master, name),
        key: store.key.of_repository(name).0,
        parent_tree: or_empty(store.newest_tree(name).await?.map(|tree| tree.to_hex().to_string())),
    };
    answers.send(Input::Order(order)).await;
    let opened = bulk_data(master, node).await?.snapshot(ReceiverStream::new(inputs)).await;
    let mut pieces = opened.map_err(|status| failure(node, status))?.into_inner();
    let (mut meter, mut draft) = (Meter::new("archive", progress), None);
    loop {
        let mut answer = RepositoryAnswer::default();
        match next_piece(node, &mut pieces).await? {
            Piece::Progress(so_far) => meter.advance(so_far.done, so_far.total),
            Piece::Step(step) => progress(step),
            Piece::LastWords(said) => master.observe(|fleet| fleet.record_last_lines(service, &said)),
            Piece::Data(data) => {
                store.check_room()?;
                let mut file = draft.take().map_or_else(|| folder.draft(), Ok)?;
                draft = Some(
                    blocking(move || {
                        file.write_all(&data).context("cannot store the snapshot").map(|()| file)
                    })
                    .await?,
                );
            }
            Piece::End(end) => {
                ensure!(draft.is_none(), "a message is out of place");
                meter.conclude(end.data_bytes, &end.warnings);
                let tree = end.tree.parse().ok().context("the node named no tree")?;
                return Ok((
                    Stored { tree, data_bytes: end.data_bytes, added_bytes: end.added_bytes },
                    end.warnings,
                ));
            }
            call => {
                match call {
                    Piece::List(kind) => {
                        let kind = KINDS.into_iter().find(|it| it.dirname() == kind && READABLE.contains(it));
                        let sizes =
                            folder.list(kind.context("the node asked for more than a snapshot needs")?)?;
                        answer.sizes =
                            sizes.into_iter().map(|(id, size)| (id.to_hex().to_string(), size)).collect();
                    }
                    Piece::Read(path) => answers.send_file(&folder, allowed(&path, &READABLE)?).await?,
                    Piece::Write(path) => {
                        let (folder, name, file) = (
                            folder.clone(),
                            allowed(&path, &WRITABLE)?,
                            draft.take().context("it is empty")?,
                        );
                        blocking(move || folder.keep(file, name)).await?;
                    }
                    _ => bail!("a message is out of place"),
                }
                answers.send(Input::Answer(answer)).await;
            }
        }
    }
}
