//! One compose service as one component.

use std::path::Path;

use anyhow::Result;
use mcp_proto::{
    duration::Period,
    spec::{Container, LONGEST_STOP, PortMapping, RestartPolicy},
};

use crate::{
    command, container,
    document::Key,
    environment::{self, Assignments},
    images::{self, Builds},
    left_over, limits,
    mounts::Storage,
    names::{Names, label},
    network::Network,
    passwords::{has_password, is_password},
    ports::{self, Ports},
    startup::{self, Check, Condition, Dependency},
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
    pub taken_ports: Vec<PortMapping>,
    pub has_route: bool,
}

impl<'a> Stack<'a> {
    /// Its keys and tables, less its header. `former` is its name in compose.
    pub fn component(&mut self, name: &str, former: &str, service: &Key<'a>) -> Result<String> {
        let image = images::read(service, self.folder, &format!("{}-{name}", self.name), &mut self.builds)?;
        let env = environment::read(service)?;
        let mounts = self.storage.mounts(service, name)?;
        let network = Network::of(service)?;
        let mut ports = ports::read(service, network == Network::Own, &mut self.taken_ports)?;
        let mut check = startup::check(service)?;
        let restart = self.startup(name, service, &mut ports, &mut check)?;
        let cap_add = container::cap_add(service, network == Network::Host)?;
        let container = Container {
            hostname: service.parsed("hostname")?,
            aliases: if network == Network::Own { self.names.aliases(former) } else { Vec::new() },
            tmpfs: [container::tmpfs(service)?, mounts.tmpfs].concat(),
            ..container::read(service, &cap_add, matches!(check, Check::Own(_)))?
        };
        self.point_out_passwords(&env);

        let mut table = Table::default();
        table.text("name", Some(name));
        table.text("image", Some(image));
        table.list("entrypoint", &command(service, "entrypoint")?);
        table.list("cmd", &command(service, "command")?);
        table.text("user", service.text_of("user")?);
        let own = self.dependencies.iter().filter(|(dependent, _)| *dependent == name);
        table.list("depends_on", &own.map(|(_, it)| &it.component).collect::<Vec<_>>());
        table.text("restart", Some(restart).filter(|policy| *policy != RestartPolicy::default()));
        table.text("network", network.name());
        table.list("ports", &ports.published);
        table.list("volumes", &mounts.volumes);
        table.map("files", &mounts.files);
        table.map("secret_files", &mounts.secret_files);
        table.map("env", &environment::values(&env));
        table.text("stop_signal", service.text_of("stop_signal")?);
        table.text("stop_timeout", stop_timeout(service)?);
        limits::write(service, &mut table)?;
        table.list("cap_add", &cap_add);
        table.map(
            "sysctls",
            &environment::values(&environment::assign(service, "sysctls", Default::default())?),
        );
        table.list("devices", &container::devices(service)?);
        table.container(&container);
        table.bare("health", matches!(check, Check::Off).then_some(false));
        left_over::name_all(service);

        let mut text = table.under("components").to_string();
        if let Check::Own(health) = check {
            text += &format!("\n[components.health]\n{}", health.under("components.health"));
        }
        if let Some(port) = ports.web {
            service.require("ports")?.remark(
                "looks like a web port; to serve it with TLS, use the route that is there as a comment",
            );
            text += &self.route(name, port);
        }
        Ok(text)
    }

    fn startup(
        &self,
        name: &str,
        service: &Key,
        ports: &mut Ports,
        check: &mut Check,
    ) -> Result<RestartPolicy> {
        let waiting = || self.dependencies.iter().map(|(_, it)| it).filter(|it| it.component == name);
        let awaited: Vec<_> = waiting().map(|it| it.condition).collect();
        if awaited.contains(&Condition::Completed) {
            const WHY: &str = "others wait for it to complete, and such a job has none";
            if matches!(std::mem::replace(check, Check::OfImage), Check::Own(_)) {
                service.require("healthcheck")?.leave(WHY);
            }
            if !std::mem::take(ports).published.is_empty() {
                service.require("ports")?.leave(WHY);
            }
        }
        startup::restart(service, &awaited, matches!(check, Check::Own(_)), !ports.published.is_empty())
    }

    fn point_out_passwords(&self, env: &Assignments) {
        for (variable, (_, key)) in env.iter().filter(|(variable, (value, _))| is_password(variable, value)) {
            let secret = format!("{}-{}", self.name, label(variable));
            key.named(variable).remark(format!(
                "looks like a password; store it as a secret, and move it from `env` to `secrets`\n\
                 mcp secret set {secret}    # then: secrets = {{ {variable} = \"{secret}\" }}"
            ));
        }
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

fn stop_timeout(service: &Key) -> Result<Option<Period>> {
    let wanted = service.parsed::<Period>("stop_grace_period")?;
    if wanted > Some(LONGEST_STOP) {
        service.require("stop_grace_period")?.note(format!("a stop waits at most {LONGEST_STOP}"));
    }
    Ok(wanted.map(|it| it.min(LONGEST_STOP)))
}

fn command(service: &Key, name: &str) -> Result<Vec<String>> {
    let words = command::read(service, name)?;
    if has_password(&words) {
        service
            .require(name)?
            .remark("seems to hold a password; pass it through `secrets` or `secret_files`");
    }
    Ok(words)
}
