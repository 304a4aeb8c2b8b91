//! Naming every key that was not carried over, with what to do about it where there is something.

use mcp_proto::text::nearest;

use crate::{FLATTEN, document::Key};

/// Those that are read, for telling a slip in one.
const READ: [&str; 21] = [
    "build",
    "cap_add",
    "command",
    "condition",
    "configs",
    "container_name",
    "depends_on",
    "deploy",
    "devices",
    "entrypoint",
    "env_file",
    "environment",
    "healthcheck",
    "image",
    "interval",
    "networks",
    "ports",
    "restart",
    "secrets",
    "services",
    "volumes",
];

/// `x-` keys are the file's own, and mean nothing to compose either.
pub fn name_all(below: &Key) {
    for (name, key) in below.left_over().into_iter().filter(|(name, _)| !name.starts_with("x-")) {
        key.note(format!("not carried over{}", advice(name).map(|it| format!("; {it}")).unwrap_or_default()));
    }
}

fn advice(name: &str) -> Option<String> {
    let advice = match name {
        "version" => "it has no effect in compose either",
        "extends" | "include" => FLATTEN,
        "expose" => "components reach all of each other's ports",
        "working_dir" => "it starts in the image's folder",
        "privileged" => "name what it needs in `cap_add` and `devices`",
        "labels" => "if they set up a proxy, add a route",
        "tmpfs" => "what is written there goes to the container's disk",
        "volumes_from" => "name the same volume in both components",
        "pull_policy" => "`mcp deploy --pull` pulls again",
        "restart_policy" => "set `restart`",
        "external" | "driver_opts" => "for data that is on the node already, mount its path",
        "cap_drop" | "read_only" | "security_opt" => "the container is less confined without it",
        _ => {
            let near =
                nearest(name, READ).filter(|near| *near != name && near.len().abs_diff(name.len()) < 3);
            return near.map(|near| format!("did you mean {near:?}?"));
        }
    };
    Some(advice.into())
}
