//! Several masters, on a real etcd.

mod leaders;
mod local;
mod outside;

use mcp_testkit::{Ran, until};
use serde_json::Value;

/// The leader's name, once so many masters are healthy.
#[track_caller]
pub fn until_leader(mcp: impl Fn(&[&str]) -> Ran, healthy: usize) -> String {
    let masters =
        || serde_json::from_str::<Vec<Value>>(&mcp(&["master", "list", "--json"]).stdout).unwrap_or_default();
    let all = until(masters, |all| all.iter().filter(|it| it["status"] == "healthy").count() == healthy);
    all.iter().find(|it| it["is_leader"] == true).unwrap()["name"].as_str().unwrap().into()
}
