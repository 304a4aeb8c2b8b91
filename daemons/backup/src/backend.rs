//! Where a repository's files are, as rustic wants to see that.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use rustic_core::{BytesList, ErrorKind, ReadBackend, RusticError, RusticResult, WriteBackend};

use crate::{Id, Kind};

pub trait Files: Send + Sync + 'static {
    /// Each with its size.
    fn list(&self, kind: Kind) -> Result<Vec<(Id, u32)>>;
    fn read(&self, kind: Kind, id: &Id, part: Option<Range<u32>>) -> Result<Bytes>;
    fn write(&self, kind: Kind, id: &Id, pieces: &[Bytes]) -> Result<()>;
    fn remove(&self, kind: Kind, id: &Id) -> Result<()>;
}

/// rustic leaves out of a snapshot what it can't read or store, and says so only in its log.
#[derive(Clone, Default)]
pub struct FirstFailure(Arc<OnceLock<String>>);

impl FirstFailure {
    pub fn note(&self, error: &anyhow::Error) -> Box<RusticError> {
        let text = self.0.get_or_init(|| format!("{error:#}"));
        RusticError::new(ErrorKind::Backend, "{cause}").attach_context("cause", text.clone())
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |text| Err(anyhow::anyhow!(text.clone())))
    }
}

pub struct Backend {
    pub files: Arc<dyn Files>,
    /// If present, snapshot files go here instead, so that none exists until it is committed.
    pub drafts: Option<Mutex<BTreeMap<Id, Bytes>>>,
    pub failure: FirstFailure,
}

impl Backend {
    fn on<T>(
        &self,
        kind: Kind,
        drafts: impl FnOnce(&mut BTreeMap<Id, Bytes>) -> Result<T>,
        files: impl FnOnce(&dyn Files) -> Result<T>,
    ) -> RusticResult<T> {
        match self.drafts.as_ref().filter(|_| kind == Kind::Snapshot) {
            Some(all) => drafts(&mut all.lock().unwrap_or_else(PoisonError::into_inner)),
            None => files(&*self.files),
        }
        .map_err(|error| self.failure.note(&error))
    }
}

impl ReadBackend for Backend {
    fn location(&self) -> String {
        "mcp".into()
    }

    fn list_with_size(&self, kind: Kind) -> RusticResult<Vec<(Id, u32)>> {
        self.on(
            kind,
            |all| Ok(all.iter().map(|(id, it)| (*id, it.len() as u32)).collect()),
            |it| it.list(kind),
        )
    }

    fn read_full(&self, kind: Kind, id: &Id) -> RusticResult<Bytes> {
        self.on(kind, |all| all.get(id).cloned().context("no such draft"), |it| it.read(kind, id, None))
    }

    fn read_partial(&self, kind: Kind, id: &Id, _: bool, offset: u32, length: u32) -> RusticResult<Bytes> {
        let part = offset..offset.saturating_add(length);
        self.files.read(kind, id, Some(part)).map_err(|error| self.failure.note(&error))
    }

    fn warmup_path(&self, _: Kind, _: &Id) -> String {
        String::new()
    }
}

impl WriteBackend for Backend {
    fn write_bytes(&self, kind: Kind, id: &Id, _: bool, content: BytesList) -> RusticResult<()> {
        let draft = |all: &mut BTreeMap<_, _>| {
            all.insert(*id, content.slice().concat().into());
            Ok(())
        };
        self.on(kind, draft, |it| it.write(kind, id, content.slice()))
    }

    fn remove(&self, kind: Kind, id: &Id, _: bool) -> RusticResult<()> {
        self.files.remove(kind, id).map_err(|error| self.failure.note(&error))
    }
}
