//! Scheduled components, labels and importing.

use mcp_client::model::fleet::Service;
use mcp_proto::v1::{ComponentState, Job, Outcome, Run};

use super::{Console, ago, fleet};
use crate::{
    event::{Effect, Event},
    model::{Fetch, Program},
};

/// The wiki, with a cleanup whose second run ended so.
pub fn wiki(last: Outcome) -> Service {
    let run = |number, hours: i64, outcome: Outcome| Run {
        number,
        started_at: ago(hours * 3600).to_string(),
        finished_at: ago(hours * 3600 - 42).to_string(),
        outcome: outcome.into(),
        error: if outcome == Outcome::Failed { "exited with status 3" } else { "" }.into(),
        ..Run::default()
    };
    let runs = vec![run(1, 27, Outcome::Ok), run(2, 3, last)];
    let job =
        Job { schedule: "12 0 * * *".into(), next_run: ago(-21 * 3600).to_string(), runs, ..Job::default() };
    let mut wiki = fleet::service("wiki", "oak", &["cleanup", "web"]);
    let cleanup = &mut wiki.placements[0].components[0];
    (cleanup.state, cleanup.detail) = (ComponentState::Waiting, job.trouble().unwrap_or_default());
    (cleanup.job, cleanup.started_at, cleanup.cpu_millicores, cleanup.memory_bytes) =
        (Some(job.into()), None, None, None);
    wiki
}

#[test]
fn a_row_has_the_last_and_the_next_run_and_a_failure_is_a_problem() {
    let mut console = Console::busy(220, 40);
    let health = |console: &Console| console.model.whole_service(&"wiki".parse().unwrap()).health();
    console.change(wiki(Outcome::Ok)).shows("cleanup ✓ 3h ago, next in 21h");
    assert!(!health(&console).is_problem());
    assert_eq!(console.model.whole_service(&"wiki".parse().unwrap()).ready(), Some((1, 1)));
    console.change(wiki(Outcome::Failed)).shows("run 2 exited with status 3");
    assert!(health(&console).is_problem());

    let mut under_way = wiki(Outcome::Running);
    under_way.placements[0].components[0].started_at = Some(ago(1));
    let up_since = console.change(under_way).model.whole_service(&"wiki".parse().unwrap()).started_at();
    assert_eq!(up_since, Some(ago(7300)));

    let (before, mut only_a_job) = (console.model.tally.running, wiki(Outcome::Ok));
    only_a_job.placements[0].components.pop();
    assert_eq!(console.change(only_a_job).model.tally.running, before);
}

#[test]
fn the_list_of_runs_follows_the_fleet_starts_a_run_and_opens_a_log() {
    let mut console = Console::busy(80, 24);
    console.press("J").shows("nothing of wiki has a `schedule`");
    console
        .change(wiki(Outcome::Ok))
        .press("J")
        .hides("status 3")
        .change(wiki(Outcome::Failed))
        .shows("status 3");
    console.press("enter").shows("Run wiki/cleanup now?").press("y");
    assert!(matches!(console.effects.last(), Some(Effect::RunNow(it)) if it.to_string() == "wiki/cleanup"));
    console.press("J j j enter");
    let asks_for_it = |effect: &Effect| {
        matches!(effect, Effect::FetchLog(_, queries, Fetch::Around(time))
            if *time == ago(27 * 3600) && queries[0].target.to_string() == "wiki/cleanup")
    };
    console.wait(1);
    assert!(console.effects.iter().any(asks_for_it), "{:?}", console.effects);

    let mut reader = Console::busy(80, 24);
    reader.model.settings.readonly = true;
    reader.change(wiki(Outcome::Ok)).press("J enter").hides("now?").shows("read-only");
}

#[test]
fn a_command_is_run_once_and_a_node_is_labelled() {
    let mut console = Console::busy(80, 24);
    console.press(": run enter migrate space --all enter y");
    let wanted = Program::Mcp(["run", "wiki", "--", "migrate", "--all"].map(Into::into).into());
    assert!(matches!(console.effects.last(), Some(Effect::Run(program)) if *program == wanted));
    console
        .press(": label space oak enter disk enter")
        .shows("write KEY=VALUE")
        .press("=ssd space gpu- enter y");
    let wanted = [("disk".into(), "ssd".into()), ("gpu".into(), String::new())].into();
    assert!(matches!(console.effects.last(), Some(Effect::Label(_, labels)) if *labels == wanted));
}

#[test]
fn a_path_in_place_of_a_new_name_is_imported_and_then_edited() {
    let mut console = Console::busy(80, 24);
    console.press("n shop/compose.yaml enter");
    assert!(matches!(console.effects.last(), Some(Effect::Import(path)) if path == "shop/compose.yaml"));
    console
        .send(Event::Imported(Ok(("shop".parse().unwrap(), "secrets.key: store it".into()))))
        .shows("store it");
    assert!(console.effects.iter().any(|it| matches!(it, Effect::Edit(name) if name.as_str() == "shop")));
}
