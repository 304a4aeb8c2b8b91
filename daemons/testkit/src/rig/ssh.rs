//! Machines as a provider rents them out, with nothing but sshd.

use std::fs;

use mcp_proto::files::write_atomically;

use super::{Debian, Machine, Rig, Uplink};

impl Rig {
    /// The operator's key gets in as root.
    pub fn server(&self, name: &str, number: u8, debian: Debian, uplink: Uplink) -> Machine {
        let machine = Machine::new(name, number, debian, self.wiring, uplink);
        machine.write("/root/.ssh/authorized_keys", &self.public_key());
        machine.sh("DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends openssh-server sudo").ok();
        machine.until_prints("systemctl is-active ssh", "active");
        let key = fs::read_to_string(machine.path("/etc/ssh/ssh_host_ed25519_key.pub")).unwrap();
        self.sh(&format!("echo '{} {}' >>.ssh/known_hosts", machine.public_address(), key.trim())).ok();
        machine
    }

    /// `ssh` looks for its files in the account's home, whatever $HOME says, so a wrapper names them.
    fn public_key(&self) -> String {
        let folder = self.home().join(".ssh");
        if !folder.exists() {
            let ssh = folder.display();
            let config = format!("IdentityFile {ssh}/key\nUserKnownHostsFile {ssh}/known_hosts\n");
            write_atomically(&folder.join("config"), config, 0o600).unwrap();
            let wrapper = format!("#!/bin/sh\nexec /usr/bin/ssh -F {ssh}/config \"$@\"\n");
            write_atomically(&self.home().join("bin/ssh"), wrapper, 0o755).unwrap();
            self.sh("ssh-keygen -q -t ed25519 -N '' -f .ssh/key").ok();
        }
        fs::read_to_string(folder.join("key.pub")).unwrap()
    }
}
