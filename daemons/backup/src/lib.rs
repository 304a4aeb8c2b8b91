//! Repositories in restic's format, and the tar archives that go in and out of them. Everything here blocks.

pub mod archive;
mod backend;
mod export;
pub mod folder;
mod import;
pub mod keys;
pub mod node;
mod repository;
mod source;
#[cfg(test)]
mod tests;

pub use backend::Files;
pub use export::Compression;
pub use repository::{Described, Repository};
pub use rustic_core::{FileType as Kind, Id, TreeId};
pub use source::{Emit, Entry, Stored};

pub fn in_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[expect(clippy::boxed_local, reason = "rustic_core returns its errors boxed")]
fn plainly(error: Box<rustic_core::RusticError>) -> anyhow::Error {
    anyhow::anyhow!(error.display_log())
}
