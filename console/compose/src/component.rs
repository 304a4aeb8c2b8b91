//! One compose service as one component.

use std::path::{Path, PathBuf};

use anyhow::Result;
use mcp_proto::{
    duration::Period,
    spec::{Device, RestartPolicy},
};

use crate::{
    command,
    document::Key,
    environment::{self, Assignments},
    images::{self, Builds},
    left_over, limits,
    mounts::Storage,
    names::{Names, label},
    passwords::{has_password, is_password},
    ports::{self, Ports},
    startup::{self, Condition, Dependency},
    writer::Table,
};

/// What the components of one file share.
pub struct Stack<'a> {
    pub name: &'a str,
    pub folder: &'a Path,
    pub names: &'a Names,
    /// Each component's name, with one of its dependencies.
    pub dependencies: Vec<(&'a str, Dependency)>,
    pub storage: Storage<'a>,
    pub builds: Builds,
    pub has_route: bool,
}

impl<'a> Stack<'a> {
    /// Its keys and tables, less its header.
    pub fn component(&mut self, name: &str, service: &Key<'a>) -> Result<String> {
        let image = images::read(service, self.folder, &format!("{}-{name}", self.name), &mut self.builds)?;
        let env = environment::read(service, self.folder)?;
        let mounts = self.storage.mounts(service, name)?;
        let on_host_network = network(service, name)?;
        let mut ports = ports::read(service, on_host_network)?;
        let mut health = startup::health(service)?;
        let restart = self.startup(name, service, &mut ports, &mut health)?;
        self.review(&env, &mounts.texts, service)?;

        let mut table = Table::default();
        table.text("name", Some(name));
        table.text("image", Some(image));
        table.list("entrypoint", &self.command(service, "entrypoint")?);
        table.list("cmd", &self.command(service, "command")?);
        table.text("user", service.text_of("user")?);
        let own = self.dependencies.iter().filter(|(dependent, _)| *dependent == name);
        table.list("depends_on", &own.map(|(_, it)| &it.component).collect::<Vec<_>>());
        table.text("restart", Some(restart).filter(|policy| *policy != RestartPolicy::default()));
        table.text("network", on_host_network.then_some("host"));
        table.list("ports", &ports.published);
        table.list("volumes", &mounts.volumes);
        table.map("files", &mounts.files);
        table.map("secret_files", &mounts.secret_files);
        table.map("env", &environment::values(&env));
        table.text("stop_signal", service.text_of("stop_signal")?);
        table.text("stop_timeout", service.parsed::<Period>("stop_grace_period")?);
        limits::write(service, &mut table)?;
        table.list("cap_add", &service.list("cap_add")?.iter().map(Key::text).collect::<Result<Vec<_>>>()?);
        table.map(
            "sysctls",
            &environment::values(&environment::assign(service, "sysctls", Default::default())?),
        );
        table.list("devices", &devices(service)?);
        left_over::name_all(service);

        let mut text = table.under("components").to_string();
        text.extend(health.map(|it| format!("\n[components.health]\n{}", it.under("components.health"))));
        if let Some(port) = ports.web {
            service.require("ports")?.note(format!(
                "{port} looks like a web port; to serve it with TLS through the edge, use the route below in its place"
            ));
            text += &self.route(name, port);
        }
        Ok(text)
    }

    fn startup(
        &self,
        name: &str,
        service: &Key,
        ports: &mut Ports,
        health: &mut Option<Table>,
    ) -> Result<RestartPolicy> {
        let waiting = || self.dependencies.iter().map(|(_, it)| it).filter(|it| it.component == name);
        let awaited: Vec<_> = waiting().map(|it| it.condition).collect();
        if awaited.contains(&Condition::Completed) {
            const WHY: &str = "others wait for it to complete, and such a job has none";
            if health.take().is_some() {
                service.require("healthcheck")?.leave(WHY);
            }
            if !std::mem::take(ports).published.is_empty() {
                service.require("ports")?.leave(WHY);
            }
        } else if health.is_none() && awaited.contains(&Condition::Healthy) {
            service.note("others wait for it to be healthy, but the image's own check is not run; add [components.health]");
        }
        startup::restart(service, &awaited, health.is_some() || !ports.published.is_empty())
    }

    fn command(&self, service: &Key, name: &str) -> Result<Vec<String>> {
        let words = command::read(service, name)?;
        if let Some(key) = service.get(name)? {
            self.names.point_out_former("this", &words.join(" "), &key);
            if has_password(&words) {
                key.note("this seems to hold a password; pass it through `secrets` or `secret_files`");
            }
        }
        Ok(words)
    }

    /// Points out passwords, and host names that no longer lead anywhere.
    fn review(&self, env: &Assignments, texts: &[(PathBuf, String)], service: &Key) -> Result<()> {
        for (variable, (value, key)) in env {
            if is_password(variable, value) {
                let secret = format!("{}-{}", self.name, label(variable));
                key.note(format!(
                    "{variable} looks like a password; move it from `env` to secrets = {{ {variable} = \"{secret}\" }}, \
                     and store it:\nmcp secret set {secret}"
                ));
            }
            self.names.point_out_former(variable, value, key);
        }
        for (file, text) in texts {
            self.names.point_out_former(&file.display().to_string(), text, service);
        }
        if let Some(test) = service.get("healthcheck")?.map(|check| check.get("test")).transpose()?.flatten()
        {
            let words = if test.is_list() { test.texts()? } else { vec![test.text()?] };
            self.names.point_out_former("this", &words.join(" "), &test);
        }
        Ok(())
    }

    /// As a comment: whether the world should reach it, and by what name, is the operator's to say.
    fn route(&mut self, component: &str, port: u16) -> String {
        let host = match std::mem::replace(&mut self.has_route, true) {
            true => format!("{component}.{}", self.name),
            false => self.name.into(),
        };
        format!(
            "\n# [[components.routes]]\n# port = 8443\n# mode = \"l7\"\n# container_port = {port}\n\
             # hostname = \"{host}.example.net\"\n# public = true\n"
        )
    }
}

/// Whether it is on the host's network.
fn network(service: &Key, name: &str) -> Result<bool> {
    for key in ["container_name", "hostname"] {
        if let Some(key) = service.get(key)? {
            key.leave(format!("other components reach it as {name}"));
        }
    }
    for (_, link) in service.names("links")?.into_iter().filter(|(link, _)| link.contains(':')) {
        link.note("the alias is not carried over; a component is reached by its own name");
    }
    let networks = service.names("networks")?;
    if networks.iter().any(|(network, key)| network != "default" || key.is_map()) {
        service
            .require("networks")?
            .leave(format!("all components share one network, on which this one is {name}"));
    }
    let Some(mode) = service.get("network_mode")? else { return Ok(false) };
    let is_host = mode.text()? == "host";
    if !is_host {
        mode.leave("it is on the service's own network");
    }
    Ok(is_host)
}

fn devices(service: &Key) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for key in service.list("devices")? {
        let parts = match key.is_map() {
            true => vec![
                Some(key.require("source")?.text()?),
                key.text_of("target")?,
                key.text_of("permissions")?,
            ],
            false => vec![Some(key.text()?)],
        };
        match Vec::from_iter(parts.into_iter().flatten()).join(":").parse() {
            Ok(device) => devices.push(device),
            Err(error) => key.leave(error),
        }
    }
    Ok(devices)
}
