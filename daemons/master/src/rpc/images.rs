//! Images.

use std::sync::Arc;

use tonic::service::Routes;

use crate::master::Master;

pub fn serve(routes: Routes, _master: &Arc<Master>) -> Routes {
    routes
}
