//! The operator's own files: the configuration, and the folder of definitions.

pub mod config;
pub mod editor;
pub mod export;
pub mod fleets;
pub mod folder;
pub mod node_entries;
pub mod settings;
pub mod ssh_entries;
