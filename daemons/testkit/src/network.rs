//! A network namespace with nothing in it.

use std::{fs::File, process::Command};

use nix::sched::{CloneFlags, setns, unshare};

use crate::run;

pub struct Network(File);

fn own() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

impl Network {
    /// Needs root.
    pub fn make() -> Self {
        let outer = own();
        unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root; run deploy/test");
        run(Command::new("ip").args(["link", "set", "lo", "up"])).ok();
        let network = Self(own());
        setns(outer, CloneFlags::CLONE_NEWNET).unwrap();
        network
    }

    /// Whatever `work` starts is in it, threads too.
    pub fn inside<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = own();
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
        let value = work();
        setns(outer, CloneFlags::CLONE_NEWNET).unwrap();
        value
    }
}
