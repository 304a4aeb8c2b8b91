//! MCP against Nomad. Both run at once, on one podman.

use std::{
    process::Command,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mcp_testkit::Fleet;

use crate::{
    engine::{self, Engine},
    http1,
    peers::nomad::Nomad,
    process::{costs, count_running, output},
    report::{Report, Target},
    sampling::{Samples, Size, joined, retry},
};

const POLL: Duration = Duration::from_millis(2);
/// For what the last sample left to be tidied up.
const QUIET: Duration = Duration::from_millis(500);
/// As process 1, the server would ignore SIGTERM.
const SERVER: &str = "trap exit TERM; httpd -f -h /www -p 127.0.0.1:$0 & wait";
const SLEEPER: &[&str] = &["sleep", "86400"];

/// In the order in which they must be dropped.
struct Both {
    nomad: Nomad,
    fleet: Fleet,
    podman: mcp_testkit::Engine,
}

impl Both {
    fn start() -> Result<Self> {
        let podman = mcp_testkit::Engine::podman();
        Ok(Self { fleet: Fleet::on(&podman), nomad: Nomad::start(&podman)?, podman })
    }

    fn run_on_each(&self, name: &str) -> Result<()> {
        engine::define(&self.fleet, name, SLEEPER, "");
        self.fleet.mcp(&["deploy", name]).ok();
        output(&mut self.nomad.define(name, SLEEPER)?)?;
        self.nomad.until_status(name, "running")
    }
}

/// Times from the call of `start` to the first page, whether or not `start` has returned by then.
fn time_to_page<T: Send>(
    samples: &mut Samples,
    port: u16,
    start: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    sleep(QUIET);
    thread::scope(|scope| {
        let (began, starting) = (Instant::now(), scope.spawn(start));
        let answered = retry("the page", POLL, || http1::get(port, "/"));
        samples.time(began, Instant::now());
        let started = joined(starting)?;
        answered.map(|_| started)
    })
}

pub fn deploy(size: &Size, report: &mut Report) -> Result<()> {
    let Both { nomad, fleet, podman } = &Both::start()?;
    let engine = Engine(podman);
    let [mut ours, mut theirs, mut bare] = <[Samples; 3]>::default();
    let [mut returned, mut routed] = <[Samples; 2]>::default();
    for round in 0..=u16::try_from(size.of(9))? {
        let name = format!("web-{round}");
        let ports = [8100, 8200, 8300].map(|first| first + round);
        let words = ports.map(|port| port.to_string());
        let servers = words.each_ref().map(|port| ["sh", "-c", SERVER, port]);

        engine::define(fleet, &name, &servers[0], "");
        let mut command = fleet.command("mcp");
        time_to_page(&mut ours, ports[0], || time_command(&mut returned, command.args(["deploy", &name])))?;
        fleet.mcp(&["undeploy", &name]).ok();

        let route = "[[components.routes]]\nport = 8443\nmode = 'l7'";
        engine::define(fleet, &name, &["sh", "-c", &SERVER.replace("127.0.0.1:$0", "$PORT")], route);
        sleep(QUIET);
        time_command(&mut routed, &mut command)?;
        fleet.mcp(&["undeploy", &name]).ok();

        let mut submit = nomad.define(&name, &servers[1])?;
        time_to_page(&mut theirs, ports[1], || output(&mut submit))?;
        nomad.until_status(&name, "running")?;
        nomad.stop(&name)?;

        engine.remove(&time_to_page(&mut bare, ports[2], || engine.run(&servers[2]))?)?;
        // The first round only warms the caches.
        if round == 0 {
            [ours, theirs, bare, returned, routed] = Default::default();
        }
    }
    let (work, ours) = ("`mcp deploy` to HTTP 200", ours.median());
    report.against(work, "ms", ours, ("Nomad", theirs.median()), Target::Part(4));
    report.against(work, "ms", ours, ("the engine", bare.median()), Target::AtMostOver(40.0));
    let work = "`mcp deploy` of a service with a route, to the command's end";
    report.against(work, "ms", routed.median(), ("the engine", bare.median()), Target::AtMostOver(100.0));
    report.note(format!("`deploy`: with no route, the command returns after {:.0} ms.", returned.median()));
    Ok(())
}

fn time_command(samples: &mut Samples, command: &mut Command) -> Result<String> {
    let began = Instant::now();
    let said = output(command)?;
    samples.time(began, Instant::now());
    Ok(said)
}

pub fn ps(size: &Size, report: &mut Report) -> Result<()> {
    let both = Both::start()?;
    both.run_on_each("web")?;
    sleep(size.seconds(2));
    let mut commands = [both.fleet.command("mcp"), both.nomad.command(&["job", "status", "web"])];
    commands[0].arg("ps");
    let mut times = <[Samples; 2]>::default();
    for _ in 0..size.of(31) {
        for (command, samples) in commands.iter_mut().zip(&mut times) {
            let said = time_command(samples, command)?;
            ensure!(said.contains("web") && said.contains("running"), "{command:?} said:\n{said}");
        }
    }
    report.against(
        "`mcp ps`",
        "ms",
        times[0].median(),
        ("`nomad job status`", times[1].median()),
        Target::Part(10),
    );
    Ok(())
}

pub fn memory(size: &Size, report: &mut Report) -> Result<()> {
    const CONTAINERS: u32 = 10;
    let both = Both::start()?;
    let Both { nomad, fleet, .. } = &both;
    let before = [count_running("mcp")?, count_running("nomad")?];
    (0..CONTAINERS).try_for_each(|number| both.run_on_each(&format!("idle-{number}")))?;
    let each = |prefix, before: usize| {
        count_running(prefix).map(|now| (now as f64 - before as f64) / f64::from(CONTAINERS))
    };
    let (ours, theirs) = (each("mcp", before[0])?, each("nomad", before[1])?);
    report.against("Processes of its own for each container", "", ours, ("Nomad", theirs), Target::Zero);

    let pids = ["master", "worker/agent", "worker/proxy"].map(|daemon| fleet.pid(daemon));
    let [master, agent, proxy, server, client] =
        costs([pids[0], pids[1], pids[2], nomad.server.pid(), nomad.client.pid()], size.seconds(30))?
            .map(|cost| cost.resident_mib);
    report.against(
        "Idle master, 10 services: resident memory",
        "MiB",
        master,
        ("Nomad's server", server),
        Target::Part(5),
    );
    report.against(
        "Idle agent, 10 services: resident memory",
        "MiB",
        agent,
        ("Nomad's client", client),
        Target::Part(5),
    );

    report.note(format!(
        "`memory`: a node's idle proxy, which Nomad does not have, takes {proxy:.1} MiB more."
    ));
    Ok(())
}
