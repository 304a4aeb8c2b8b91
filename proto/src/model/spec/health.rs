//! Health checks, and the rule for a component that declares none.

use std::time::Duration;

use serde::Serialize;

use super::{ComponentSpec, Protocol, RestartPolicy, Route, RouteMode, ServiceSpec};
use crate::{duration::Period, v1};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    /// A GET of this path has a status below 400.
    Http(String),
    #[serde(serialize_with = "as_true")]
    Tcp,
    /// The standard health service says that the server is serving.
    #[serde(serialize_with = "as_true")]
    Grpc,
    Exec(Vec<String>),
}

fn as_true<S: serde::Serializer>(serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(true)
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Health {
    #[serde(flatten)]
    pub probe: Probe,
    pub port: Option<u16>,
    pub interval: Period,
    pub timeout: Period,
    /// This many failures in a row make it unhealthy.
    pub retries: u32,
    pub start_within: Period,
}

impl Health {
    pub const INTERVAL: Period = Period::seconds(10);
    pub const TIMEOUT: Period = Period::seconds(5);
    pub const RETRIES: u32 = 3;
    pub const START_WITHIN: Period = Period::seconds(60);
}

impl Health {
    /// From a check as engines have it. They give up once `start_period` is over and it has then failed `retries`
    /// times. A zero is their default.
    pub fn of_engine(
        exec: Vec<String>,
        [interval, timeout, start_period]: [Duration; 3],
        retries: u32,
    ) -> Self {
        let or_usual = |it: Duration| if it.is_zero() { Period::seconds(30) } else { Period(it) };
        let (interval, retries) = (or_usual(interval), if retries == 0 { Self::RETRIES } else { retries });
        let patience =
            start_period.saturating_add(interval.0.saturating_mul(retries)).min(Duration::from_secs(86_400));
        Self {
            probe: Probe::Exec(exec),
            port: None,
            interval,
            timeout: or_usual(timeout),
            retries,
            start_within: Period(patience).max(Self::START_WITHIN),
        }
    }

    /// The command of an engine's `test`. `None` if that is not one.
    pub fn command_of(test: &[String]) -> Option<Vec<String>> {
        match test.split_first().map(|(kind, words)| (&**kind, words))? {
            ("CMD", words @ [_, ..]) => Some(words.to_vec()),
            ("CMD-SHELL", words @ [_, ..]) => Some([&["/bin/sh".into(), "-c".into()], words].concat()),
            _ => None,
        }
    }
}

impl Route {
    pub fn backend_speaks_tls(&self) -> bool {
        self.backend_tls || self.mode == RouteMode::L4
    }
}

impl ComponentSpec {
    /// Whether it is a command that serves nothing and is not restarted.
    pub fn may_run_to_an_end(&self) -> bool {
        self.restart == RestartPolicy::No
            && self.health.is_none()
            && self.routes.is_empty()
            && self.ports.is_empty()
    }

    /// A command that is meant to end often has the image of a server, whose check it would fail.
    pub fn takes_image_health(&self) -> bool {
        self.image_health && self.health.is_none() && self.schedule.is_none() && !self.may_run_to_an_end()
    }

    /// The route whose backend the health check asks, if it asks a route's.
    pub fn checked_route(&self) -> Option<&Route> {
        match self.health.as_deref() {
            None => self.routes.iter().find(|route| route.mode == RouteMode::L7),
            Some(Health { probe: Probe::Exec(_), .. }) => None,
            Some(Health { port: None, .. }) => self.first_tcp_route(),
            Some(Health { port, .. }) => {
                self.routes.iter().find(|route| route.container_port == *port && route.mode != RouteMode::Udp)
            }
        }
    }

    /// The port that the health check asks, if no route leads to it.
    pub fn checked_port(&self) -> Option<u16> {
        let health = self.health.as_ref().filter(|health| !matches!(health.probe, Probe::Exec(_)))?;
        let published = self.ports.iter().find(|port| port.protocol == Protocol::Tcp);
        health.port.or(published.map(|port| port.container)).filter(|_| self.checked_route().is_none())
    }

    pub fn start_within(&self) -> Period {
        self.health.as_ref().map_or(Health::START_WITHIN, |health| health.start_within)
    }
}

impl ServiceSpec {
    /// Whether others wait for the component to end well, as for a schema migration, and not to come up.
    pub fn is_job(&self, component: &ComponentSpec) -> bool {
        component.may_run_to_an_end()
            && self.components.iter().any(|other| other.depends_on.contains(&component.name))
    }
}

impl From<&Health> for v1::HealthSpec {
    fn from(health: &Health) -> Self {
        let timing = Self {
            port: health.port.unwrap_or_default().into(),
            interval: health.interval.to_string(),
            timeout: health.timeout.to_string(),
            retries: health.retries,
            start_within: health.start_within.to_string(),
            ..Self::default()
        };
        match health.probe.clone() {
            Probe::Http(http) => Self { http, ..timing },
            Probe::Tcp => Self { tcp: true, ..timing },
            Probe::Grpc => Self { grpc: true, ..timing },
            Probe::Exec(exec) => Self { exec, ..timing },
        }
    }
}
