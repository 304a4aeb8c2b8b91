//! Data.

use std::sync::Arc;

use tonic::service::Routes;

use crate::node::Node;

pub fn serve(routes: Routes, _node: &Arc<Node>) -> Routes {
    routes
}

/// Work on files that may need another user namespace, and so another process.
#[derive(clap::Subcommand)]
pub enum Chore {}

impl Chore {
    pub fn run(self) -> anyhow::Result<()> {
        match self {}
    }
}
