//! x
use crate::{
    master::Master,
    plan::{Facts, Intent},
};
use mcp_proto::{assignment::Trial, names::NodeName, v1::Step};
pub async fn gather(_: &Master, _: &Intent) -> Facts {
    Facts::default()
}
pub async fn supply_images(_: &Master, _: &NodeName, _: &Trial, _: &impl Fn(Step)) {}
