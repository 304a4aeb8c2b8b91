//! Which of the host's folders a service may have, and making those that are missing.

use std::{
    fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use mcp_proto::{names::ServiceName, spec::ServiceSpec};

use crate::config::{AgentConfig, FIGURES_FOLDER, FILES_FOLDER, LOGS_FOLDER};

/// Folders of the data root in which, by custom, other daemons on this node keep their state.
const DAEMON_FOLDERS: [&str; 4] = ["mcp", "mcp-master", "mcp-agent", "mcp-proxy"];

pub struct MountRules {
    data_root: PathBuf,
    allowed: Vec<PathBuf>,
    devices: Vec<PathBuf>,
    protected: Vec<PathBuf>,
}

/// With symbolic links followed, as far as the path exists.
fn real(path: &Path) -> PathBuf {
    let resolve = |known: &Path| {
        let rest = path.strip_prefix(known).ok()?;
        Some(known.canonicalize().ok()?.components().chain(rest.components()).collect())
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}

impl MountRules {
    pub fn of(config: &AgentConfig) -> Self {
        let data_root = real(&config.agent.data_root);
        let state = config.database.path.parent().map(real).filter(|state| !data_root.starts_with(state));
        let protected = [config.database.path.clone(), config.server.tls_key.clone()]
            .into_iter()
            .chain(
                ["processes", "certs", FILES_FOLDER, LOGS_FOLDER, FIGURES_FOLDER]
                    .map(|folder| config.database.beside(folder)),
            )
            .chain(config.master.token_path.clone())
            .chain(config.master.key_path.clone())
            .chain(config.edge.cert_dir.clone())
            .chain([config.proxy_socket()])
            .chain(DAEMON_FOLDERS.map(|folder| data_root.join(folder)))
            .chain(state);
        Self {
            allowed: config.agent.allowed_mounts.iter().map(|path| real(path)).collect(),
            devices: config.agent.allowed_devices.iter().map(|path| real(path)).collect(),
            protected: protected.map(|path| real(&path)).collect(),
            data_root,
        }
    }

    pub fn data_folder(&self, service: &ServiceName) -> PathBuf {
        self.data_root.join(service.as_str())
    }

    /// The real path that `host`, as a definition has it, stands for.
    pub fn resolve(&self, service: &ServiceName, host: &Path) -> anyhow::Result<PathBuf> {
        let path = real(&self.data_folder(service).join(host));
        let shown = path.display();
        ensure!(
            !self.protected.iter().any(|state| state.starts_with(&path) || path.starts_with(state)),
            "{shown} may hold a daemon's own state, which no service can have; choose another path or name"
        );
        ensure!(
            self.allowed.iter().chain([&self.data_root]).any(|root| path.starts_with(root)),
            "{shown} is outside the data root {}; add it to the node's [agent] allowed_mounts",
            self.data_root.display()
        );
        // The service's own containers can make links in its data folder.
        let own = self.data_folder(service);
        ensure!(
            !own.join(host).starts_with(&own) || path.starts_with(real(&own)),
            "{} is a link that leads out of the data folder of {service}; if that is meant, write where it leads",
            host.display()
        );
        Ok(path)
    }

    /// A container that has the outer volume could swap a folder in it for a link, just as the inner is mounted.
    pub fn check_apart(&self, spec: &ServiceSpec) -> anyhow::Result<()> {
        let (own, volumes) =
            (self.data_folder(&spec.name), spec.components.iter().flat_map(|it| &it.volumes));
        let paths =
            Vec::from_iter(volumes.map(|it| own.join(&it.host)).map(|written| (real(&written), written)));
        for (inner, written) in paths.iter().filter(|(_, written)| written.starts_with(&own)) {
            let holds_it = |(outer, as_written): &(PathBuf, PathBuf)| {
                inner != outer && inner.starts_with(outer) && !written.starts_with(as_written)
            };
            ensure!(
                !paths.iter().any(holds_it),
                "{} is a link into another volume; write where it leads",
                written.display()
            );
        }
        Ok(())
    }

    /// A disk would open every file on it, the daemons' own among them.
    pub fn check_device(&self, device: &Path) -> anyhow::Result<()> {
        let shown = device.display();
        let metadata = device.metadata().with_context(|| format!("this node has no device {shown}"))?;
        let is_disk = |it: &fs::Metadata| it.file_type().is_block_device();
        let mut inside =
            fs::read_dir(device).into_iter().flatten().flatten().flat_map(|it| it.path().metadata());
        ensure!(
            !(is_disk(&metadata) || inside.any(|it| is_disk(&it)))
                || self.allowed.iter().chain(&self.devices).any(|root| real(device).starts_with(root)),
            "{shown} is a disk; add it to the node's [agent] allowed_devices"
        );
        Ok(())
    }
}

/// The folders that one attempt made, so that a failure can take them away again.
#[derive(Default)]
pub struct MadeFolders(Vec<PathBuf>);

impl MadeFolders {
    pub fn ensure(&mut self, folder: &Path) -> anyhow::Result<()> {
        let missing: Vec<_> = folder.ancestors().take_while(|path| !path.exists()).collect();
        for path in missing.into_iter().rev() {
            fs::create_dir_all(path)
                .with_context(|| format!("cannot create the folder {}", path.display()))?;
            self.0.push(path.to_owned());
        }
        Ok(())
    }

    pub fn note(&mut self, folder: &Path) {
        self.0.push(folder.to_owned());
    }

    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// A folder that has gained contents stays.
    pub fn undo(self) {
        for folder in self.0.iter().rev() {
            let _ = fs::remove_dir(folder);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_stays_inside_what_is_allowed_even_through_a_link() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        let rules = MountRules {
            devices: Vec::new(),
            data_root: root.join("srv"),
            allowed: vec![root.join("media")],
            protected: vec![root.join("srv/mcp")],
        };
        fs::create_dir_all(root.join("srv/wiki")).unwrap();
        std::os::unix::fs::symlink(&root, root.join("srv/wiki/up")).unwrap();
        let resolve = |host: &Path| rules.resolve(&"wiki".parse().unwrap(), host).map_err(|e| e.to_string());

        assert_eq!(resolve("./db".as_ref()), Ok(root.join("srv/wiki/db")));
        assert_eq!(resolve(&root.join("media/films")), Ok(root.join("media/films")));
        assert!(resolve(&root.join("media2")).unwrap_err().contains("allowed_mounts"));
        assert!(resolve("up/etc".as_ref()).unwrap_err().contains("allowed_mounts"));
        assert!(resolve(&root.join("srv")).unwrap_err().contains("own state"));
        assert!(resolve(&root.join("srv/mcp/agent.db")).unwrap_err().contains("own state"));
    }
}
