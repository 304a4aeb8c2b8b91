//! Why an image could not be had: the cause and the fix, in place of the engine's layers of wording.

use std::path::Path;

use mcp_proto::{spec::ImageRef, v1::ImageInfo};
use tonic::Code;

use super::{Engine, credentials::registry_of};
use crate::machine::architecture;

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Failure(Code, String);

impl Engine {
    /// What kind of failure an error of a pull or a load is.
    pub(crate) fn code_of(error: &anyhow::Error) -> Code {
        error.downcast_ref().map_or(Code::FailedPrecondition, |Failure(code, _)| *code)
    }
}

fn rebuild() -> String {
    format!("build it with --platform linux/{}, or run it on another node", architecture())
}

pub fn check_architecture(name: &str, image: &ImageInfo) -> anyhow::Result<()> {
    let (theirs, ours) = (image.architecture.as_str(), architecture());
    if ["", ours].contains(&theirs) || (theirs, ours) == ("386", "amd64") {
        return Ok(());
    }
    let message =
        format!("{name} is built for the architecture {theirs}, and the node is {ours}; {}", rebuild());
    Err(Failure(Code::InvalidArgument, message).into())
}

/// `login` is the file whose credentials were offered.
pub fn of_pull(image: &ImageRef, login: Option<&Path>, error: &anyhow::Error) -> anyhow::Error {
    let said = format!("{error:#}");
    // The name is quoted in it, and may hold any word.
    let words = said.replace(image.repository(), "").to_lowercase();
    let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
    let is_refusal = mentions(&[
        "unauthorized",
        "authentication required",
        "invalid username/password",
        "no basic auth credentials",
        "access denied",
        "resource is denied",
    ]);
    let (code, why) = match (registry_of(image), login) {
        _ if mentions(&["no matching manifest", "no image found in"]) => (
            Code::InvalidArgument,
            format!("it has no build for the architecture {}; {}", architecture(), rebuild()),
        ),
        (registry, Some(file)) if is_refusal => (
            Code::PermissionDenied,
            format!(
                "authentication failed: {} refused the user name or password in {}, or that account may not \
                 read the image; log in again on the node",
                registry.unwrap_or("docker.io"),
                file.display()
            ),
        ),
        (Some(registry), None) if is_refusal => (
            Code::PermissionDenied,
            format!(
                "{registry} requires authentication, and the node has no credentials for it; run \
                 `podman login {registry}` there as the agent's user, or set [agent] auth_file"
            ),
        ),
        // Docker Hub answers so for a repository that does not exist.
        (None, None) if is_refusal => (
            Code::NotFound,
            "the repository was not found, or is private; check its name, or log in on the node".into(),
        ),
        (Some("localhost"), _) if mentions(&["pinging container registry", "dial tcp"]) => (
            Code::NotFound,
            "it is not on the node, and names no registry; check its name and tag, or build it where you run mcp".into(),
        ),
        _ if mentions(&["manifest unknown", "name unknown", "not found"]) => (
            Code::NotFound,
            format!("{} was not found in the registry; check the name and tag, or push it", image.selector()),
        ),
        _ => (
            Code::FailedPrecondition,
            format!("{said} (check its name and tag, and that the node can reach the registry)"),
        ),
    };
    Failure(code, format!("cannot pull {image}: {why}")).into()
}
