//! `network_mode` and `networks`.

use anyhow::Result;

use crate::document::Key;

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    Own,
    Host,
    None,
}

impl Network {
    pub fn of(service: &Key) -> Result<Self> {
        let Some(mode) = service.get("network_mode")? else { return Ok(Self::Own) };
        match &*mode.text()? {
            "host" => return Ok(Self::Host),
            "none" => return Ok(Self::None),
            "" | "bridge" | "default" => mode.leave("it is on the service's own network"),
            _ => mode.lose("it gets a network of its own, so its traffic bypasses any VPN in the other, whose ports and localhost no longer reach it"),
        }
        Ok(Self::Own)
    }

    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Own => None,
            Self::Host => Some("host"),
            Self::None => Some("none"),
        }
    }
}

/// Says what is lost now that the project's networks are one.
pub fn review(root: &Key, services: &[(&str, Key)]) -> Result<()> {
    let mut memberships = Vec::new();
    for (_, service) in services {
        let mut joined = Vec::from_iter(service.names("networks")?.into_iter().map(|(name, _)| name));
        joined.extend(joined.is_empty().then(|| "default".into()));
        memberships.extend((Network::of(service)? == Network::Own).then_some(joined));
    }
    let are_apart =
        |a: &Vec<String>| memberships.iter().any(|b| !a.iter().any(|network| b.contains(network)));
    let Some(networks) = root.get("networks")? else { return Ok(()) };
    if memberships.iter().any(are_apart) {
        networks.note("components that were kept apart now share one network, and reach each other");
    }
    for (name, network) in networks.entries()? {
        if !memberships.iter().flatten().any(|joined| joined == name) {
            network.pass_over();
            continue;
        }
        if let Some(given) = network.get("name")? {
            given.leave("if other stacks join it, set `network` in the components of both");
        }
        if let Some(external) = network
            .get("external")?
            .filter(|it| it.is_map() || network.flag("external").is_ok_and(|it| it == Some(true)))
        {
            external.lose("to share a network with another service, set `network` in the components of both");
        }
        if network.flag("internal")? == Some(true) {
            network.require("internal")?.leave("its components can now reach the internet");
        }
        if network.text_of("driver")?.is_some_and(|driver| !["bridge", "overlay"].contains(&&*driver)) {
            network.lose("a service's network is a bridge; for one that the engine has, set `network`");
        }
    }
    Ok(())
}
