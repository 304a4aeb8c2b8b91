//! Containers.

use std::sync::Arc;

use tonic::service::Routes;

use crate::node::Node;

pub fn serve(routes: Routes, _node: &Arc<Node>) -> Routes {
    routes
}
