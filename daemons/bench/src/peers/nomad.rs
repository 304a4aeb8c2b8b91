//! One Nomad server and one client, whose docker driver uses the same podman as our agents.

use std::process::Command;

use anyhow::{Result, ensure};
use mcp_testkit::{Engine, IMAGE};
use serde_json::{Value, json};

use crate::{
    http1,
    process::{Daemon, output},
    sampling::wait,
    sandbox,
};

/// Its default, where the command looks for it.
const SERVER_PORT: u16 = 4646;
const CLIENT_PORT: u16 = 5646;

pub struct Nomad {
    pub client: Daemon,
    pub server: Daemon,
}

fn start_agent(name: &str, port: u16, role: &str) -> Result<Daemon> {
    let (rpc, serf) = (port + 1, port + 2);
    let common = json!({
        "name": name, "data_dir": sandbox::file(format!("nomad-{name}")), "disable_update_check": true,
        "bind_addr": "127.0.0.1", "ports": { "http": port, "rpc": rpc, "serf": serf },
        "advertise": { "http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1" },
        "consul": { "auto_advertise": false, "client_auto_join": false, "server_auto_join": false },
    });
    let mut command = Command::new("nomad");
    command.arg("agent");
    for (extension, text) in [("json", &*common.to_string()), ("hcl", role)] {
        command.arg("-config").arg(sandbox::write(format!("nomad-{name}.{extension}"), text)?);
    }
    Daemon::start(&format!("nomad-{name}"), &mut command)
}

fn ask(path: &str) -> Result<Value> {
    Ok(serde_json::from_reader(http1::get(SERVER_PORT, path)?)?)
}

impl Nomad {
    pub fn start(podman: &Engine) -> Result<Self> {
        let server = start_agent("server", SERVER_PORT, "server { enabled = true, bootstrap_expect = 1 }")?;
        wait("Nomad's leader", || ask("/v1/status/leader"))?;
        // Without the denylist it would look for a cloud's metadata service.
        let role = format!(
            r#"client {{
                enabled = true
                servers = ["127.0.0.1:{rpc}"]
                network_interface = "lo"
                cpu_total_compute = 4000
                options {{
                    "driver.allowlist" = "docker"
                    "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault"
                }}
            }}
            plugin "docker" {{
                config {{
                    endpoint = "unix://{socket}"
                    gc {{ image = false }}
                }}
            }}"#,
            rpc = SERVER_PORT + 1,
            socket = podman.socket().display(),
        );
        let client = start_agent("client", CLIENT_PORT, &role)?;
        wait("Nomad's client", || {
            let node = &ask("/v1/nodes")?[0];
            ensure!(
                node["Status"] == "ready" && node["Drivers"]["docker"]["Healthy"] == true,
                "it is {node}"
            );
            Ok(())
        })?;
        Ok(Self { client, server })
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("nomad");
        command.args(arguments).env("CHECKPOINT_DISABLE", "1");
        command
    }

    /// Writes a job of one container, and returns the command that submits it.
    pub fn define(&self, job: &str, command: &[&str]) -> Result<Command> {
        let text = format!(
            r#"job "{job}" {{
                group "main" {{
                    task "main" {{
                        driver = "docker"
                        kill_timeout = "1s"
                        config {{
                            image = "{IMAGE}"
                            network_mode = "host"
                            args = {}
                        }}
                        resources {{ memory = 64 }}
                    }}
                }}
            }}"#,
            json!(command)
        );
        let file = sandbox::write(format!("{job}.nomad"), text)?;
        let mut submit = self.command(&["job", "run", "-detach"]);
        submit.arg(file);
        Ok(submit)
    }

    pub fn until_status(&self, job: &str, status: &str) -> Result<()> {
        wait(&format!("the job {job}"), || {
            let allocation = &ask(&format!("/v1/job/{job}/allocations"))?[0];
            ensure!(allocation["ClientStatus"] == status, "it is {allocation}");
            Ok(())
        })
    }

    pub fn stop(&self, job: &str) -> Result<()> {
        output(&mut self.command(&["job", "stop", "-detach", job]))?;
        self.until_status(job, "complete")
    }
}
