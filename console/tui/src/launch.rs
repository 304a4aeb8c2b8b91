//! Before the full screen and after it: finding the fleet, or starting and stopping the local one.

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use mcp_client::{
    local::{LocalFleet, UpOptions},
    workspace::{
        config::{OperatorConfig, default_file, user_folders},
        fleets,
    },
};
use mcp_proto::{config::Loaded, text::printable_lines};

use crate::{
    Arguments, diagnostics,
    keymap::Keymap,
    model::{Health, Model, Notice, Report, Settings},
    runtime::{self, Ending, Signals},
    terminal::{self, Abilities, Screen},
    theme::{self, Themes},
};

const GREETING_TIME: SignedDuration = SignedDuration::from_secs(30);
const HANG_UP_SETTLES: Duration = Duration::from_millis(250);

/// A line on the ordinary screen. There is nowhere to report a failure to write it.
pub fn say(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable_lines(text));
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let is_on_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    ensure!(is_on_terminal, "mcp-console needs a terminal; over SSH use `ssh -t`, and in scripts use `mcp`");
    let mut launch = Launch::prepare(&arguments)?;
    let _diagnostics = diagnostics::start()
        .inspect_err(|error| launch.warnings.push(format!("the console keeps no log of its own: {error:#}")));
    diagnostics::end_on_panic();

    let file = match &arguments.fleet {
        _ if arguments.local => None,
        Some(name) => Some(fleets::existing(name)?),
        None => OperatorConfig::locate(arguments.config.as_deref())?,
    };
    if file.is_none() && !arguments.local {
        offer_local_fleet()?;
    }
    let mut signals = Signals::catch().context("cannot catch signals")?;
    match file {
        Some(file) => launch.open(&file, &mut signals).await.map(drop),
        None => launch.open_local_fleet(&mut signals).await,
    }
}

fn offer_local_fleet() -> Result<()> {
    let file = default_file()?;
    say(&format!("There is no fleet to talk to: {} does not exist.", file.display()));
    say("For a real fleet, run `mcp up USER@HOST`, or `mcp login` with an invite from its admin.");
    say("The local fleet is three real nodes on this machine, with example services. It needs no root.");
    write!(io::stderr(), "Start the local fleet? [Y/n] ")?;
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer)? == 0 || !["", "y", "yes"].contains(&&*answer.trim().to_lowercase())
    {
        bail!("no fleet; run `mcp login`, name a configuration with --config, or write {}", file.display());
    }
    Ok(())
}

struct Launch<'a> {
    arguments: &'a Arguments,
    abilities: Abilities,
    themes: Themes,
    warnings: Vec<String>,
    greeting: Option<String>,
}

impl<'a> Launch<'a> {
    /// Finds a mistake in the arguments before anything is started.
    fn prepare(arguments: &'a Arguments) -> Result<Self> {
        let abilities = Abilities::detect();
        let mut themes = Themes::built_in(abilities.depth)?;
        let own = user_folders().map(|folders| themes.add_folder(&folders.config_dir().join("themes")));
        let warnings = own.unwrap_or_default();
        if let Some(Err(error)) = arguments.theme.as_ref().map(|name| themes.get(name)) {
            warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
            return Err(error);
        }
        Ok(Self { arguments, abilities, themes, warnings, greeting: None })
    }

    async fn open_local_fleet(mut self, signals: &mut Signals) -> Result<()> {
        let local = LocalFleet::at(None)?;
        let is_ours = !local.is_running();
        say(if is_ours { "Starting the local fleet" } else { "The local fleet is running" });
        let narrate = |news: &str| say(&format!("  {news}"));
        let started = tokio::select! {
            summary = local.up(UpOptions::default(), &narrate) => Some(summary?),
            () = signals.ended(true) => None,
            () = terminal::until_hung_up() => None,
        };
        self.greeting = started.as_ref().map(|summary| summary.runtime_reason.clone());
        let ending = match started {
            Some(summary) => self.open(&summary.config, signals).await,
            None => Ok(Ending::CutOff),
        };
        match ending {
            _ if !is_ours => {}
            Ok(Ending::CutOff) => stop_in_background(&local).await?,
            Ok(Ending::Quit | Ending::Switch(_)) | Err(_) => stop(&local, signals).await?,
        }
        ending.map(drop)
    }

    /// And each fleet that is switched to from there.
    async fn open(&mut self, file: &Path, signals: &mut Signals) -> Result<Ending> {
        let mut ending = Ending::Switch(file.into());
        while let Ending::Switch(file) = ending {
            ending = self.open_one(&file, signals).await?;
        }
        Ok(ending)
    }

    async fn open_one(&mut self, file: &Path, signals: &mut Signals) -> Result<Ending> {
        let Loaded { mut config, warnings } = OperatorConfig::load(file)?;
        config.direct |= self.arguments.direct;
        let (mut keymap, mistakes) = Keymap::new(&config.console.keys);
        self.warnings.extend(
            warnings.into_iter().chain(mistakes).chain(keymap.bind_user_commands(&config.console.commands)),
        );
        let title = config.title();
        let title_style = theme::fleet_style(&title, config.console.colour.as_deref()).or_else(|error| {
            self.warnings.push(format!("[console] colour: {error}"));
            theme::fleet_style(&title, None)
        })?;
        let name =
            self.arguments.theme.as_deref().or(config.console.theme.as_deref()).unwrap_or(theme::DEFAULT);
        let theme = self.themes.get(name).or_else(|error| {
            self.warnings.push(error.to_string());
            self.themes.get(theme::DEFAULT)
        })?;
        tracing::info!(version = mcp_proto::VERSION, config = %file.display(), abilities = ?self.abilities, "starting");

        let screen = Screen::new(self.abilities, config.console.mouse.unwrap_or(true));
        let (time_zone, readonly) = (TimeZone::system(), self.arguments.readonly);
        let settings = Settings {
            config,
            title,
            title_style,
            fleets: fleets::list(),
            keymap,
            themes: self.themes.clone(),
            time_zone,
            readonly,
        };
        let mut model = Model::new(settings, theme, Timestamp::now());
        if !self.warnings.is_empty() {
            model.report(Report::new(
                Health::Warning,
                "check the configuration",
                std::mem::take(&mut self.warnings).join("\n"),
            ));
        }
        let until = model.now.saturating_add(GREETING_TIME)?;
        model.notice = self.greeting.take().map(|text| Notice { health: Health::Idle, text, until });
        runtime::run(model, screen, signals).await
    }
}

async fn stop(local: &LocalFleet, signals: &mut Signals) -> Result<()> {
    say("Stopping the local fleet");
    tokio::select! {
        stopped = local.down() => stopped.map(|()| say(&format!("  its state is kept in {}", local.dir.display()))),
        () = signals.ended(true) => stop_in_background(local).await,
        () = terminal::until_hung_up() => stop_in_background(local).await,
    }
}

/// After a hang-up the dying shell signals the console's whole process group. That would kill a child
/// that was started just then, and had yet to leave the group.
async fn stop_in_background(local: &LocalFleet) -> Result<()> {
    tokio::time::sleep(HANG_UP_SETTLES).await;
    local.down_in_background()
}
