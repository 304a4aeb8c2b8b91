//! What must hold for every definition, on its way to the wire and to a file, and back.

use mcp_proto::{files, spec::ServiceSpec, v1};
use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use prost::Message;

use crate::{Definition, writer};

const LABEL: &str = "[a-z0-9]([a-z0-9-]{0,20}[a-z0-9])?";
const HOSTNAME: &str = "([a-z0-9]{1,9}\\.){1,3}[a-z]{2,6}";
const IMAGE: &str = "([a-z]{1,6}\\.net(:[1-9][0-9]{0,3})?/|localhost/|\\[::1\\]:5000/)?\
                     ([a-z0-9]{1,5}(\\.|_|__|-|--|/)){0,3}[a-z0-9]{1,5}\
                     (:[A-Za-z0-9_][A-Za-z0-9_.-]{0,9})?(@sha256:[0-9a-f]{64})?";
const VOLUME: &str = "(/srv/|\\./|)[a-zé]{1,5}( [a-z])?:/v[a-z]{1,5}(:ro|:rw|:ro,Z|:z)?";
const DEVICE: &str = "/dev/[a-z]{1,5}(:/dev/[a-z]{1,5})?(:rw|:r|:rwm)?";
/// Anything but NUL, with plenty of what TOML must escape.
const TEXT: &str = "([^\\x00]|[\"'\\\\\n\r\t #=\\x1b\\x7f]){0,12}";

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Half of the time, empty: the key is left out.
fn maybe(pattern: &'static str) -> impl Strategy<Value = String> {
    option::of(pattern).prop_map(Option::unwrap_or_default)
}

prop_compose! {
    fn health()(probe in 0..4, words in vec(TEXT, 1..3), path in "/[!-~]{0,9}", port in 1..=65535, retries in 0..9_u32,
                [interval, timeout, start_within] in [(); 3].map(|()| maybe("[1-9][0-9]{1,2}(ms|s|m)"))) -> v1::HealthSpec {
        let asking = v1::HealthSpec { port, retries, interval, timeout, start_within, ..Default::default() };
        match probe {
            0 => v1::HealthSpec { http: path, ..asking },
            1 => v1::HealthSpec { tcp: true, ..asking },
            2 => v1::HealthSpec { grpc: true, ..asking },
            _ => v1::HealthSpec { exec: words, port: 0, ..asking },
        }
    }
}

prop_compose! {
    fn route()(name in maybe("[a-z]{9}"), port in 1..=65535, hostname in maybe(HOSTNAME), mode in maybe("l4|l7"),
               [public, tls] in any::<[bool; 2]>(), container_port in option::of(1..=65535),
               path in maybe("(/[a-z]{1,5}){1,2}"), rate_limit in maybe("[1-9]/[smh]"), header in "[ -~]{0,120}") -> v1::RouteSpec {
        let (public, backend_tls) = (public && !hostname.is_empty(), tls && mode == "l7");
        let headers = [("X-Policy".into(), header)].into();
        let rules = if mode == "l7" { v1::RouteSpec { path, rate_limit, headers, ..Default::default() } } else { Default::default() };
        v1::RouteSpec { name, port, hostname, mode, public, backend_tls, container_port: container_port.unwrap_or(0), ..rules }
    }
}

prop_compose! {
    fn process()(cmd in vec(TEXT, 1..12), env in btree_map("[A-Za-z_.é\"]{1,9}", TEXT, 0..9), routes in vec(route(), 0..3),
                 secrets in btree_map("S[0-9]", LABEL, 0..3), health in option::of(health()),
                 restart in maybe("always|On-Failure|no"), stop_timeout in maybe("[0-9]{1,3}s")) -> v1::ComponentSpec {
        let env = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        v1::ComponentSpec { runtime: "process".into(), cmd, env, routes, secrets, health, restart, stop_timeout, ..Default::default() }
    }
}

prop_compose! {
    fn container()(
        base in process(), image in IMAGE, entrypoint in vec(TEXT, 0..3),
        (volumes, ports, devices) in (vec(VOLUME, 0..3), vec("(\\[::1\\]:)?[1-9][0-9]{3}:80(/udp)?", 0..3), vec(DEVICE, 0..2)),
        (network, user, stop_signal) in (maybe("net[a-z]"), maybe("[0-9]{1,4}:[a-z]{1,4}"), maybe("SIGINT|quit")),
        (memory, log_max_size, millicores) in (maybe("[1-9]\\.[0-9]G"), maybe("[1-9]0MB"), option::of(10..64_000)),
        cap_add in vec("net_admin|CAP_CHOWN", 0..3), sysctls in btree_map("net\\.[a-z]{1,30}", "[0-9 ]{0,20}", 0..5),
        (hostname, aliases, extra_hosts) in (maybe("[a-zA-Z_]{1,9}"), vec("[a-z_]{1,9}(\\.b)?", 0..3), vec("nas[:=](::1|host-gateway)", 0..2)),
        (init, read_only, no_image_health, pids_limit) in (any::<Option<bool>>(), any::<bool>(), any::<bool>(), 0..3_u32),
        (shm_size, working_dir, tmpfs) in (maybe("[1-9]00M"), maybe("/[a-z]{1,5}"), vec("/T[a-z]{9}(:size=[1-9]m,exec)?", 0..3)),
        (ulimits, cap_drop, group_add) in (vec("(nofile|memlock)=(-1|7|7:9)", 0..2), vec("all|kill", 0..2), vec("44|video", 0..3)),
        security_opt in vec("no-new-privileges:true|label:disable", 0..2),
        secret_files in btree_map("/run/[a-z.]{3}x", LABEL, 0..2), mounted in option::of(any::<(Vec<u8>, bool)>()),
    ) -> v1::ComponentSpec {
        let files = mounted.map(|(data, executable)| {
            let source = mcp_proto::spec::digest(&[&data[..], &[executable.into()]].concat());
            let entries = [(String::new(), v1::FileContents { data, executable })].into();
            ("/etc/app \"é\".yml".to_owned(), v1::MountedFiles { source, entries })
        });
        v1::ComponentSpec {
            runtime: String::new(), cpus: f64::from(millicores.unwrap_or(0)) / 1000.0, files: files.into_iter().collect(),
            image, entrypoint, volumes, ports, devices, network, user, stop_signal, memory, log_max_size, cap_add,
            privileged: cap_drop.is_empty() && read_only, hostname, aliases, extra_hosts, init, read_only, no_image_health,
            pids_limit, shm_size, working_dir, tmpfs, ulimits, cap_drop, group_add, security_opt, sysctls, secret_files, ..base
        }
    }
}

prop_compose! {
    fn service()(
        name in LABEL, comment in TEXT, active in any::<bool>(), placing in 0..5,
        mut components in vec(prop_oneof![1 => process().boxed(), 3 => container().boxed()], 1..4),
        (strategy, on_failure) in (maybe("rolling|recreate"), maybe("rollback|hold")),
        (method, component, grpc_method) in (maybe("stop|cli|grpc|exec: [a-z\"]{1,5}"), maybe("c0"), maybe("a\\.B/C")),
        excludes in vec(TEXT, 0..3),
    ) -> v1::ServiceSpec {
        for (index, component) in components.iter_mut().enumerate() {
            component.name = format!("c{index}");
            if index == 1 && component.routes.is_empty() {
                (component.schedule, component.timezone, component.timeout) = ("0 3 * * MON".into(), "Asia/Tokyo".into(), "90m".into());
                (component.health, component.restart, component.ports) = Default::default();
            }
            component.depends_on.extend((index == 2).then(|| "c0".into()));
        }
        v1::ServiceSpec {
            tier: if placing == 0 { "core" } else { "" }.into(),
            node: if placing == 1 { "oak" } else { "" }.into(),
            replicas: if placing == 2 { 3 } else { 0 },
            all_nodes: placing == 3,
            require: (placing > 2).then(|| ("zone.a/b".into(), "x-1".into())).into_iter().collect(),
            failover: placing % 2 == 0 && placing > 1 && components.iter().all(|it| it.volumes.is_empty()),
            snapshot: Some(v1::SnapshotConfig { not_before_deploy: excludes.len() == 1, drill: "7d".into(), max_pause: "5s".into(), method, component, grpc_method, excludes }),
            verify: if placing == 4 && on_failure != "hold" { "90s" } else { "" }.into(),
            logs: (placing == 3).then(|| v1::LogRetention { keep: "36h".into(), max_size: "5MiB".into() }),
            name, comment, active, components, strategy, on_failure,
        }
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_definition_comes_back_the_same_from_the_wire_and_from_its_file(wire in service()) {
        let active = wire.active;
        // Now and then two ports or paths happen to clash.
        let spec = ServiceSpec::try_from(wire).map_err(|invalid| TestCaseError::reject(invalid.to_string()))?;
        let sent = v1::ServiceSpec::decode(&v1::ServiceSpec::from(&spec).encode_to_vec()[..]).unwrap();
        let received = ServiceSpec::try_from(sent).unwrap();
        prop_assert_eq!(&received, &spec);

        let folder = tempfile::tempdir().unwrap();
        for mounted in received.components.iter().flat_map(|it| it.files.values()) {
            let v1::FileContents { data, executable } = &mounted.entries[""];
            let mode = if *executable { 0o755 } else { files::PUBLIC };
            files::write_atomically(&folder.path().join(&mounted.source), data, mode).unwrap();
        }
        let text = writer::to_toml(&received, active);
        let read = Definition::parse(&folder.path().join("it.toml"), &text).unwrap();
        prop_assert_eq!((&read.spec, read.spec.digest(), read.active), (&spec, spec.digest(), active));
    }
}
