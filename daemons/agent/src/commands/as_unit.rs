//! Running root's `join` or `doctor` as the agent's unit would be run: as its user, with its variables and rights,
//! and in its sandbox. So the keys are that user's, and what is checked is what the agent will meet.

use std::{
    env, fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::process::geteuid;

use super::join::USUAL_STATE;

const PROPERTIES: &str = "User,Environment,AmbientCapabilities,CapabilityBoundingSet,NoNewPrivileges,\
                          ProtectSystem,ProtectHome,ReadWritePaths,StateDirectory,StateDirectoryMode";

/// Its settings, each as `Key=value`.
pub struct Unit(Vec<String>);

impl Unit {
    /// `None` unless this is root, on a machine that install-agent has prepared.
    pub fn of_another_user() -> Option<Self> {
        if !geteuid().is_root() || fs::metadata(USUAL_STATE).ok()?.uid() == 0 {
            return None;
        }
        let shown =
            Command::new("systemctl").args(["show", "mcp-agent.service", "--property", PROPERTIES]).output();
        let settings = Vec::from_iter(String::from_utf8_lossy(&shown.ok()?.stdout).lines().map(String::from));
        let user = settings.iter().find_map(|line| line.strip_prefix("User="))?;
        (!["", "root"].contains(&user)).then_some(Self(settings))
    }

    /// Returns only if it can't.
    pub fn run_again(self) -> Result<()> {
        let mut command = Command::new("systemd-run");
        // Without a description, the journal would get the command line, and so the invite.
        command.args(["--quiet", "--pipe", "--wait", "--collect", "--description=MCP agent, setting up"]);
        let settings = self.0.iter().map(String::as_str).chain(["ReadWritePaths=-/etc/mcp/node"]);
        command.args(settings.map(|setting| format!("--property={setting}")));
        let error = command.arg(env::current_exe()?).args(env::args_os().skip(1)).exec();
        Err(error).context("cannot run systemd-run; run this as the user of mcp-agent.service")
    }
}
