//! What keys and clicks do to rows, and what they ask of the master.

use mcp_client::{
    Error,
    model::fleet::{Change, Fleet, Rows},
};
use mcp_proto::v1::{Outcome, Step};
use ratatui::layout::Position;

use super::{Console, answers, fleet};
use crate::{
    event::{Effect, Event, Input},
    model::{Question, Request},
    update::update,
};

fn console() -> Console {
    Console::busy(120, 40)
}

fn removal(service: &str) -> Event {
    Event::Fleet(Change::Rows(Rows { removed_services: vec![service.parse().unwrap()], ..Rows::default() }))
}

#[test]
fn only_y_or_a_deliberate_enter_confirms() {
    let mut console = console();
    console.press("s enter s n s esc s s j d").shows("Stop wiki?").press("esc");
    assert_eq!(console.performed(), [""; 0]);
    console.press("s y r tab enter");
    assert_eq!(console.performed(), ["stop wiki", "restart wiki"]);
}

#[test]
fn rows_that_come_and_go_change_neither_the_selection_nor_a_dialog() {
    let mut console = console();
    console.press("g").change(fleet::service("aaa", "oak", &["web"])).send(removal("mail")).press("s");
    console
        .change(fleet::service("bbb", "oak", &["web"]))
        .send(removal("shop"))
        .shows("Stop shop?")
        .press("y");
    assert_eq!(console.performed(), ["stop shop"]);
}

#[test]
fn pasted_text_triggers_nothing() {
    let paste = || Event::Input(Input::Paste("stop wiki\ry\nq".into()));
    let mut console = console();
    console.effects.clear();
    console.send(paste()).press("s").send(paste()).press("n :").send(paste()).shows(":stop wikiyq");
    assert!(console.effects.is_empty());
}

#[test]
fn a_selected_component_is_acted_on_alone() {
    let mut console = console();
    console.press("k right j j r y U").shows("Undeploy mail?").press("n left").hides("smtp");
    assert_eq!(console.performed(), ["restart mail/smtp"]);
}

#[test]
fn marked_rows_are_acted_on_together_except_those_not_deployed() {
    let mut console = console();
    console.press("k k space space G space s").shows("Stop 2 services?").shows("mail, wiki").press("y");
    assert_eq!(console.performed(), ["stop mail", "stop wiki"]);
}

#[test]
fn a_name_on_the_command_line_outranks_marks_and_filters() {
    let mut console = console();
    console.press("space / wiki enter : restart space mai enter y : q enter");
    assert_eq!(console.performed(), ["restart mail"]);
    assert!(matches!(console.effects.last(), Some(Effect::Quit)));
}

#[test]
fn a_viewer_and_a_read_only_console_change_nothing() {
    let (mut flagged, mut viewer) = (console(), console());
    flagged.model.settings.readonly = true;
    viewer.send(Event::Fleet(Change::Snapshot(Box::new(Fleet { role: "viewer".into(), ..fleet::busy() }))));
    for mut console in [flagged, viewer] {
        console.effects.clear();
        console.hides("s stop").press("d y s y S y r y U y b m X y T y R = e x n 1 D y u");
        assert!(console.shows("this console is read-only").effects.is_empty());
        console.press("$").answer(answers::secrets()).shows("db-password").press("enter").hides("Value of");
    }
}

#[test]
fn nothing_is_sent_or_kept_for_later_while_the_link_is_lost() {
    let mut console = console();
    console.press("s").send(Event::LinkLost("gone".into())).press("y").shows("nothing was sent").press("r y");
    console.send(Event::Fleet(Change::Snapshot(Box::new(fleet::busy())))).shows("· live");
    assert_eq!(console.performed(), [""; 0]);
}

#[test]
fn refusals_and_warnings_stay_until_dismissed_one_by_one() {
    let action = Request::Act(answers::deploy("wiki"));
    let mut warned = fleet::deploy(Outcome::Ok);
    warned.record(Step::new("dns", None, Outcome::Warning, "it resolves nowhere"));
    let mut console = console();
    console.end(action.clone(), Ok(warned));
    console.end(action, Err(Error::Local("no such file".into())));
    console.wait(600).press("k 1 2").shows("deploy wiki was refused").shows("1 more");
    console.press("esc").shows("dns: it resolves nowhere").press("esc").hides("dismiss");
}

#[test]
fn filters_problems_and_sorting_choose_and_order_the_rows() {
    let mut console = console();
    console.press("/ OAK space run").hides("? queue").shows("(unseen: queue, shop)").shows("mail");
    console.press("esc").shows("? queue");
    console.press("!").hides("mail").hides("master").shows("queue").shows("shop").press("!");
    console.press("g").shows("▶✕ shop").press("o g").shows("▶○ blog").press("O g").shows("▶● wiki");
}

#[test]
fn an_edit_is_offered_for_deploy_or_for_another_try() {
    let edited = |rest| Event::Edited("blog".parse().unwrap(), Ok(Some(fleet::definition("blog", rest))));
    let mut console = console();
    console.send(edited("imgae = 'blog:v2'")).shows("blog.toml is invalid").shows("4 | imgae").press("y");
    assert!(matches!(console.effects.last(), Some(Effect::Edit(_))));
    console.send(edited("image = 'blog:v2'"));
    assert_eq!(console.question(), Question::Plans { actions: vec![answers::deploy("blog")], again: false });
}

#[test]
fn drift_removal_and_a_service_unknown_to_the_master_are_said() {
    let [mut drifted, mut leaving, mut stray] =
        ["a", "b", "c"].map(|name| fleet::service(name, "oak", &["web"]));
    (drifted.placements[0].drifted, leaving.placements[0].removing, stray.revision) = (true, true, 0);
    console()
        .change(drifted)
        .change(leaving)
        .change(stray)
        .shows("drifted")
        .shows("removing from oak")
        .shows("unmanaged");
}

#[test]
fn a_click_selects_and_a_second_one_opens_the_row() {
    let mut console = console();
    let y = console.screen().lines().position(|line| line.contains("queue")).unwrap();
    let click = || Event::Input(Input::Click(Position::new(9, y.try_into().unwrap())));
    console.send(click()).shows("▶? queue").send(click()).shows("queue · last");
}

#[test]
fn a_route_is_copied_as_its_hostname_or_as_a_command() {
    let mut console = console();
    console.effects.clear();
    console.press("3 c C");
    let [Effect::Copy(name), Effect::Copy(command)] = &console.effects[..] else {
        panic!("{:?}", console.effects)
    };
    assert_eq!(name, "shop.example.net");
    assert!(command.starts_with("curl ") && command.ends_with(" https://shop.example.net/"));
}

#[test]
fn fresh_figures_rearrange_the_rows_only_when_they_are_sorted_by_them() {
    let using = |millicores| {
        let mut wiki = fleet::service("wiki", "oak", &["web"]);
        wiki.placements[0].components[0].cpu_millicores = Some(millicores);
        wiki
    };
    let mut console = console();
    update(
        &mut console.model,
        Event::Fleet(Change::Rows(Rows { services: vec![using(10)], ..Rows::default() })),
    );
    assert!(!console.model.is_outdated);
    console.press("o o o o g").shows("▶● mail").change(using(900)).press("g").shows("▶● wiki");
}
