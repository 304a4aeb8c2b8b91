//! Whole screens, as snapshots.

use mcp_client::model::fleet::{Change, Service};
use mcp_proto::v1::{LogSource, Outcome};

use super::{Console, answers, fleet, history, jobs, line};
use crate::{
    event::{Event, LogNews},
    model::Request,
};

const PHONE: (u16, u16) = (40, 12);
const NARROW: (u16, u16) = (45, 20);
const STANDARD: (u16, u16) = (80, 24);
const LARGE: (u16, u16) = (160, 48);
const VERY_WIDE: (u16, u16) = (220, 40);

/// From a busy fleet with some logs.
fn check(name: &str, sizes: &[(u16, u16)], act: impl Fn(&mut Console) -> &mut Console) {
    for &(width, height) in sizes {
        let mut console = Console::busy(width, height);
        console.log(["INFO GET /page/home 200 3ms", "WARN GET /page/日本 404 1ms"]);
        console.tell(LogNews::Lines(vec![line(LogSource::Marker, b"web replaced: v1.3.8 to v1.3.9")]));
        let screen = act(console.tell(LogNews::CaughtUp)).screen();
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(format!("{name}-{width}x{height}"), screen);
        });
    }
}

fn deploying(outcome: Outcome) -> Service {
    Service { operation: Some(fleet::deploy(outcome).into()), ..fleet::service("wiki", "oak", &["web"]) }
}

#[test]
fn the_dashboard_shows_what_is_wrong_at_every_size() {
    check("dashboard", &[PHONE, STANDARD, LARGE, VERY_WIDE], |console| {
        console.change(deploying(Outcome::Running))
    });
}

#[test]
fn an_empty_fleet_says_what_to_do_next() {
    check("empty", &[STANDARD, LARGE], |console| {
        *console = Console::connecting(console.model.size.width, console.model.size.height);
        console.send(Event::Fleet(Change::Snapshot(Box::new(fleet::empty()))))
    });
}

#[test]
fn a_lost_link_shows_its_cause_and_the_age_of_the_data() {
    let why = "cannot reach the master at oak:9555: connection refused";
    check("disconnected", &[STANDARD, LARGE], |console| console.send(Event::LinkLost(why.into())).wait(12));
}

#[test]
fn a_failed_deploy_shows_its_cause_and_last_lines() {
    check("failed-deploy", &[PHONE, STANDARD, LARGE], |console| {
        let action = Request::Act(answers::deploy("wiki"));
        console.change(deploying(Outcome::Failed)).end(action, Ok(fleet::deploy(Outcome::Failed)))
    });
}

#[test]
fn a_dialog_shows_its_target_effect_and_keys() {
    check("deploy-dialog", &[PHONE, STANDARD], |console| {
        console.model.settings.config.direct = true;
        console.press("d")
    });
}

#[test]
fn a_plan_leads_with_what_could_hurt() {
    let planned = || answers::planned(answers::deploy("wiki"), Ok(answers::plan("")));
    check("plan", &[PHONE, STANDARD, LARGE], |console| console.press("d").answer(planned()));
}

#[test]
fn menus_list_revisions_nodes_and_secrets() {
    check("history", &[PHONE, STANDARD], |console| console.press("b").answer(answers::history()));
    check("destinations", &[STANDARD], |console| console.press("m").answer(answers::destinations()));
    check("secrets", &[STANDARD], |console| console.press("$").answer(answers::secrets()));
}

#[test]
fn a_move_shows_its_bytes_and_rate() {
    let moving = || Service { operation: Some(answers::copying().into()), ..deploying(Outcome::Running) };
    check("moving", &[STANDARD], |console| console.change(moving()));
    check("moving-details", &[STANDARD], |console| {
        let snapshots = Event::Snapshots("wiki".parse().unwrap(), Ok(answers::snapshots()));
        console.change(moving()).press("i").send(snapshots)
    });
}

#[test]
fn why_leads_with_the_first_broken_hop() {
    let answer = || Event::Diagnosed("wiki".parse().unwrap(), Ok(fleet::diagnosis()));
    check("why", &[PHONE, STANDARD], |console| console.press("w").send(answer()));
}

#[test]
fn every_kind_of_row_has_details() {
    check("service-details", &[STANDARD], |console| console.change(deploying(Outcome::Ok)).press("i"));
    check("component-details", &[STANDARD], |console| console.press(": mail/smtp enter i"));
    check("node-details", &[STANDARD], |console| console.press(": oak enter i"));
    check("route-details", &[STANDARD], |console| console.press("3 j enter"));
}

#[test]
fn a_service_that_fails_its_users_is_not_green() {
    check("failing", &[NARROW, STANDARD, VERY_WIDE], |console| console.send(history::failing_traffic()));
}

#[test]
fn the_timeline_has_one_cursor_through_graphs_events_and_log() {
    check("timeline", &[NARROW, STANDARD, LARGE], |console| history::open_incident(console));
}

#[test]
fn requests_lead_with_the_paths_that_fail_most() {
    check("requests", &[NARROW, STANDARD], |console| {
        console.send(history::failing_traffic()).press("H").send(history::served("/api/items"))
    });
}

#[test]
fn runs_are_listed_newest_first_below_the_next() {
    check("runs", &[NARROW, STANDARD], |console| console.change(jobs::wiki(Outcome::Failed)).press("J"));
    check("job-details", &[STANDARD], |console| console.change(jobs::wiki(Outcome::Failed)).press("i"));
}

#[test]
fn events_come_after_alerts_and_newest_first() {
    check("events", &[STANDARD], |console| console.press("5"));
}

#[test]
fn help_and_the_command_line_come_from_the_table_of_actions() {
    check("help", &[LARGE], |console| console.press("?"));
    check("command-line", &[STANDARD], |console| console.press(": sh"));
}
