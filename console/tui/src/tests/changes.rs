//! Plans, rollbacks, moves, snapshots, drains and secrets.

use mcp_client::{Error, actions::changes::Action, model::fleet::Service};
use mcp_proto::v1::{ComponentState, Operation, OperationKind, Outcome, Plan, ServiceMove, Step};

use super::{
    Console,
    answers::{self, deploy, plan, planned},
    fleet,
};
use crate::{
    event::{Effect, Event, Input},
    model::{Confirmation, Menu, Proposal, Question, Request},
};

fn console() -> Console {
    Console::busy(80, 24)
}

fn wiki_with(operation: Operation) -> Service {
    Service { operation: Some(operation.into()), ..fleet::service("wiki", "oak", &["web"]) }
}

fn confirmed(service: &str, token: &str) -> Request {
    Request::Act(Action { plan_token: Some(token.into()), ..deploy(service) })
}

#[test]
fn only_a_plan_that_is_on_screen_can_be_confirmed_and_its_token_goes_along() {
    let mut console = console();
    let withdrawn = console.press("d").model.last_ticket;
    console
        .press("y tab enter d")
        .send(Event::Answered(withdrawn, Ok(planned(deploy("wiki"), Ok(plan("old"))))));
    console.press("y").shows("Preparing to deploy wiki");
    console.answer(planned(deploy("wiki"), Err("no node has room".into()))).press("y tab");
    console.shows("Cannot deploy wiki").shows("no node has room").press("esc d");
    console
        .answer(planned(deploy("wiki"), Ok(plan("new"))))
        .hides("is an edge")
        .press("G")
        .shows("is an edge");
    assert_eq!(console.press("y").requests(), [confirmed("wiki", "new")]);
}

#[test]
fn an_empty_plan_says_so_and_a_direct_console_asks_for_none() {
    let mut console = console();
    console.press("d").answer(planned(deploy("wiki"), Ok(Plan { empty: true, ..plan("") })));
    console.shows("No changes").press("esc").model.settings.config.direct = true;
    console.press("b").shows("rollback needs the master").press("d").shows("wiki.toml has changed");
    assert_eq!(console.press("y").requests(), [Request::Act(deploy("wiki"))]);
}

#[test]
fn a_changed_plan_is_asked_about_again_but_never_in_place_of_another_dialog() {
    let changed = || Err(Error::PlanChanged("the fleet has changed".into()));
    let mut console = console();
    console.end(confirmed("wiki", "old"), changed()).end(confirmed("blog", "old"), changed());
    let actions = vec![deploy("wiki"), deploy("blog")];
    assert_eq!(console.question(), Question::Plans { actions, again: true });
    let proposals = vec![
        Proposal { action: deploy("wiki"), plan: Ok(plan("new")) },
        Proposal { action: deploy("blog"), plan: Err("no node has room".into()) },
    ];
    console.answer(Confirmation::Planned { proposals, again: true }).shows("The plan changed");
    console.shows("Deploy 1 of 2 services?").shows("no node has room").press("y");
    assert_eq!(console.requests(), [confirmed("wiki", "new")]);

    console.press("s").end(confirmed("wiki", "new"), changed()).shows("Stop wiki?");
    console.press("esc").shows("deploy wiki was not begun");
}

#[test]
fn steps_taken_on_this_machine_show_and_make_quitting_ask() {
    let steps = vec![Step::new("build", None, Outcome::Running, "")];
    let building = Operation { id: 0, steps, ..fleet::deploy(Outcome::Running) };
    let news = || Event::Preparing("wiki".parse().unwrap(), Some(Box::new(building.clone())));
    let mut console = console();
    console.press("d").answer(planned(deploy("wiki"), Ok(plan("")))).press("y").send(news()).shows("◐build");
    console
        .press("q")
        .shows("Quit now?")
        .press("n")
        .end(confirmed("wiki", ""), Ok(fleet::deploy(Outcome::Ok)));
    console.send(news()).hides("◐build").press("q");
    assert!(matches!(console.effects.last(), Some(Effect::Quit)));
}

#[test]
fn the_history_offers_the_revision_before_and_declining_returns_to_it() {
    let mut console = console();
    console.press("b").answer(answers::history()).shows("▶3").press("y enter esc j enter");
    let action = Action { revision: Some(2), kind: OperationKind::Rollback, ..deploy("wiki") };
    assert_eq!(console.question(), Question::Plans { actions: vec![action.clone()], again: false });
    console
        .answer(planned(action.clone(), Ok(plan("back"))))
        .shows("Roll back wiki to revision 2?")
        .press("y");
    assert_eq!(
        console.hides("History").requests(),
        [Request::Act(Action { plan_token: Some("back".into()), ..action })]
    );
}

#[test]
fn cancelling_ends_only_the_operation_that_was_named() {
    let mut console = console();
    console.press("X").shows("no operation under way").change(wiki_with(answers::copying())).press("X");
    console.change(wiki_with(Operation { id: 10, ..fleet::deploy(Outcome::Running) })).press("y");
    console.shows("has ended already").press("X").shows("Cancel the deploy of wiki?").press("y");
    assert_eq!(console.performed(), ["cancel wiki"]);
    for (caller, is_news) in [("ada", false), ("grace", true)] {
        let mut ended = Operation { error: "it was cancelled".into(), ..fleet::deploy(Outcome::Failed) };
        ended.cancelled_by = caller.into();
        assert_eq!(
            console.end(confirmed("wiki", ""), Ok(ended)).screen().contains("deploy wiki failed"),
            is_news
        );
    }
}

#[test]
fn a_refused_node_cannot_be_chosen_and_data_in_the_way_offers_force() {
    let mut console = console();
    console
        .press("m")
        .answer(answers::destinations())
        .press("j enter y")
        .shows("Cannot move")
        .press("esc k enter y");
    let (plain, error) =
        (answers::migration("elm"), "elm already has data; let `mcp migrate --force` set it aside");
    let failed = || {
        Ok(Operation {
            error: error.into(),
            remedy: mcp_proto::v1::Remedy::Force.into(),
            ..fleet::deploy(Outcome::Failed)
        })
    };
    console
        .end(Request::Migrate(plain.clone()), failed())
        .shows("the data that elm has is set aside")
        .press("y");
    let forced = Request::Migrate(mcp_client::actions::moves::Migration { force: true, ..plain.clone() });
    assert_eq!(console.requests(), [Request::Migrate(plain), forced.clone()]);
    console.end(forced, failed()).shows("migrate wiki to elm failed");
}

#[test]
fn details_list_snapshots_afresh_after_each_operation_and_a_restore_names_one() {
    let asked = |console: &Console| {
        console.effects.iter().filter(|it| matches!(it, Effect::ListSnapshots(_))).count()
    };
    let mut console = console();
    console
        .press("i T")
        .answer(answers::snapshot())
        .press("y")
        .change(wiki_with(fleet::deploy(Outcome::Running)))
        .wait(5);
    assert_eq!(asked(&console), 1);
    assert_eq!(asked(console.change(wiki_with(fleet::deploy(Outcome::Ok))).wait(5)), 2);
    let wiki = || "wiki".parse().unwrap();
    console.press("R").answer(Confirmation::Choose(Menu::Snapshots(wiki(), answers::snapshots())));
    console.press("j enter").shows("replaced by what it was 3d ago").press("y");
    assert_eq!(
        console.requests(),
        [
            Request::Snapshot(wiki()),
            Request::Restore(
                wiki(),
                mcp_client::actions::snapshots::Restoration {
                    id: Some("20260226T031210Z".into()),
                    ..Default::default()
                }
            )
        ]
    );
}

#[test]
fn a_drain_shows_its_turn_and_names_what_could_not_move() {
    let (mut console, oak) = (console(), || "oak".parse().unwrap());
    let pinned = ServiceMove { service: "mail".into(), error: "it is pinned".into(), ..Default::default() };
    let moved = ServiceMove { service: "wiki".into(), node: "elm".into(), ..Default::default() };
    console
        .press("D")
        .shows("select a node")
        .press(": drain space oak enter")
        .answer(Confirmation::Drain(oak(), vec![pinned.clone(), moved]))
        .shows("mail")
        .shows("it is pinned")
        .shows("elm")
        .press("y");
    assert!(matches!(console.effects.last(), Some(Effect::Drain(node)) if *node == oak()));
    console.send(Event::Emptying(oak(), "moving mail, 1 of 3".into())).shows("moving mail");
    let stuck = vec![ServiceMove { outcome: Outcome::Failed.into(), ..pinned }];
    console.send(Event::Drained(oak(), Ok(stuck))).shows("mail: it is pinned").hides("moving mail");
}

#[test]
fn a_secret_is_never_shown_and_is_taken_whole_or_not_at_all() {
    let paste = |text: &str| Event::Input(Input::Paste(text.into()));
    let (mut console, long) = (console(), format!(" hunter{}", "2".repeat(300)));
    console
        .press("$")
        .answer(answers::secrets())
        .press("enter")
        .send(paste("two\nlines"))
        .shows("mcp secret set");
    console
        .press("$")
        .answer(answers::secrets())
        .press("j enter api-key enter")
        .send(paste(&format!("{long}\n")));
    console
        .shows("Value of api-key: ***")
        .hides("222")
        .press("enter")
        .shows("Set the secret api-key?")
        .press("y");
    let Some(effect @ Effect::SetSecret(_, value)) = console.effects.last() else { panic!() };
    assert!(value.0 == long && !format!("{effect:?}").contains("hunter"));
}

#[test]
fn a_service_that_has_lost_one_of_its_copies_is_degraded_and_says_which() {
    let mut wiki = fleet::service("wiki", "elm", &["db", "web"]);
    wiki.placements.extend(fleet::service("wiki", "oak", &["db", "web"]).placements);
    let mut console = Console::busy(120, 40);
    console.change(wiki.clone()).shows("elm,oak").shows("2/2");
    let web = &mut wiki.placements[0].components[1];
    (web.state, web.detail) = (ComponentState::Unhealthy, "it answers 500".into());
    console.change(wiki).shows("degraded").shows("1/2").shows("web@elm: it answers 500");
    console.press("i").shows("On elm").shows("On oak");
}

#[test]
fn a_missing_copy_a_passing_check_and_the_newest_snapshot_show() {
    let mut wiki = Service {
        replicas: 2,
        snapshot_at: Some(super::ago(7200)),
        ..fleet::service("wiki", "oak", &["web"])
    };
    wiki.placements[0].components[0].healthy = true;
    let mut console = Console::busy(160, 48);
    console
        .change(wiki)
        .shows("degraded")
        .shows("1/2")
        .shows("running · healthy")
        .shows("The newest is 2h old");
}

#[test]
fn a_shell_in_a_replicated_service_asks_which_copy() {
    let mut wiki = fleet::service("wiki", "oak", &["web"]);
    wiki.placements.extend(fleet::service("wiki", "elm", &["web"]).placements);
    wiki.placements[1].stale = true;
    let mut console = Console::busy(160, 48);
    console.change(wiki).press("/ wiki enter x").shows("A shell in which?").shows("elm   unreachable");
    console.press("j enter").hides("in which");
    let is_on_elm =
        |effect: &Effect| matches!(effect, Effect::Shell(_, Some(node)) if node.as_str() == "elm");
    assert!(console.effects.iter().any(is_on_elm));
}

#[test]
fn a_backups_age_remote_copy_and_drill_show_in_the_row() {
    use mcp_proto::v1::BackupState;
    let wiki = |backup| Service {
        snapshot_at: Some(super::ago(7200)),
        backup: Some(Box::new(backup)),
        ..fleet::service("wiki", "oak", &["web"])
    };
    let good =
        BackupState { off_machine: true, drilled_at: super::ago(60).to_string(), ..BackupState::default() };
    let mut console = Console::busy(200, 48);
    console.change(wiki(good.clone())).shows("BACKUP").shows("2h ↑ ✓");
    console
        .change(wiki(BackupState { off_machine: false, drill_failed: true, snapshot_failed: true, ..good }))
        .shows("2h! ✕");
}
