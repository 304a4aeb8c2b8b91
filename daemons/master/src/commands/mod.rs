//! The subcommands other than `server`.

pub mod backup;
pub mod etcd;
pub mod init;
pub mod local;
