//! Why an image could not be had: the cause and the fix, in place of the engine's layers of wording.

use std::path::Path;

use mcp_proto::{spec::ImageRef, v1::ImageInfo};
use tonic::Code;

use super::Engine;
use mcp_proto::release::architecture;

use crate::runtime::engine::api::Refusal;

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Failure(Code, String);

impl Engine {
    /// Whether the engine answered, and said no.
    pub(crate) fn is_refusal(error: &anyhow::Error) -> bool {
        error.is::<Refusal>()
    }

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
    if mcp_proto::labels::runs_on(theirs, ours) {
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
    let is_wrong_password = login.is_some() && mentions(&["username/password", "username or password"]);
    let (code, why) = match (image.registry(), login) {
        _ if mentions(&["no matching manifest", "no image found in"]) => (
            Code::InvalidArgument,
            format!("it has no build for the architecture {}; {}", architecture(), rebuild()),
        ),
        // Docker Hub answers so for a repository that does not exist, whoever asks.
        _ if is_refusal && image.is_on_docker_hub() && !is_wrong_password => (
            Code::NotFound,
            "the repository was not found, or is private; check its name, or log in on the node".into(),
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

#[cfg(test)]
#[test]
fn docker_hubs_one_denial_means_not_found_unless_it_blames_the_password() {
    let by_docker = "pull access denied for me/app, repository does not exist or may require 'docker login': denied: \
                     requested access to the resource is denied";
    let by_containerd = "pull access denied, repository does not exist or may require authorization: server message: \
                         insufficient_scope: authorization failed";
    let by_podman = "reading manifest v1 in docker.io/me/app: requested access to the resource is denied";
    let login = Some(Path::new("auth.json"));
    let code = |image: &str, login, said: &str| {
        Engine::code_of(&of_pull(&image.parse().unwrap(), login, &anyhow::anyhow!("{said}")))
    };
    for said in [by_docker, by_containerd, by_podman] {
        for image in ["me/app:v1", "docker.io/me/app:v1"] {
            assert_eq!(
                [code(image, None, said), code(image, login, said)],
                [Code::NotFound; 2],
                "{image}: {said}"
            );
        }
        assert_eq!(code("r.example.test/me/app:v1", None, said), Code::PermissionDenied);
    }
    assert_eq!(
        code("docker.io/me/app", login, "unauthorized: incorrect username or password"),
        Code::PermissionDenied
    );
}
