//! The log pane.

use mcp_proto::v1::LogSource;
use ratatui::style::Color;

use super::{Console, ago, fleet, line};
use crate::{
    event::{Effect, Event, LogNews},
    theme::Role,
    view::view,
};

fn numbered(numbers: std::ops::Range<usize>) -> impl Iterator<Item = String> {
    numbers.map(|number| format!("line {number}."))
}

/// Zoomed, with room for 20 of its 100 lines.
fn reading() -> Console {
    let mut console = Console::busy(80, 24);
    console.press("l").log(numbered(0..100)).tell(LogNews::CaughtUp);
    console
}

fn opened(console: &Console) -> Vec<String> {
    let target = |effect: &Effect| match effect {
        Effect::OpenLog(_, query) => Some(query.target.to_string()),
        _ => None,
    };
    console.effects.iter().filter_map(target).collect()
}

#[test]
fn it_follows_the_selection_and_ignores_a_stream_that_it_has_left() {
    let mut console = Console::busy(80, 24);
    let left = console.model.logs.last_id;
    console.press("k").send(Event::Log(left, LogNews::CaughtUp)).shows("Logs: mail · connecting");
    console.tell(LogNews::CaughtUp).shows("Connected. mail is quiet");
}

#[test]
fn it_begins_by_itself_once_the_service_is_deployed() {
    let mut console = Console::busy(80, 24);
    console.press("k k").tell(LogNews::Ended { why: None }).shows("blog is not deployed").effects.clear();
    console.change(fleet::service("blog", "oak", &["web"]));
    assert_eq!(opened(&console), ["blog"]);
}

#[test]
fn a_stream_that_ended_is_taken_up_after_its_last_line() {
    let mut console = reading();
    console.tell(LogNews::Ended { why: None }).wait(1).shows("line 99.");
    let Some(Effect::OpenLog(_, query)) = console.effects.last() else { panic!() };
    assert!(query.since > Some(ago(3)) && query.tail.is_none());
}

#[test]
fn marked_services_are_merged_under_their_names() {
    let mut console = Console::busy(80, 24);
    console.effects.clear();
    console.press("space k space").log(["hello"]).shows("Logs: mail, wiki").shows("wiki/web hello");
    assert_eq!(opened(&console), ["mail", "wiki"]);
}

#[test]
fn scrolling_up_holds_the_view_still_through_any_flood_and_counts_it() {
    let mut console = reading();
    console
        .press("k")
        .log(numbered(100..50_100))
        .shows("paused, 50000 new")
        .shows("line 98.")
        .hides("line 99.");
    console.press("g").shows("line 0.").shows("line 19.").press("k j").hides("line 0.");
    console.press("G").shows("following").shows("line 50099.");
    assert_eq!(console.model.logs.all_shown().count(), 20_000);
}

#[test]
fn long_lines_fill_the_scrollback_by_their_bytes() {
    let mut console = reading();
    console.log(vec![vec![b'x'; 64 << 10]; 200]);
    assert_eq!(console.model.logs.all_shown().count(), 128);
}

#[test]
fn a_search_steps_through_its_matches_and_can_hide_the_rest() {
    let mut console = reading();
    console.press(r"/ 5\. enter").shows(r"/5\. (10 lines)").shows("▶03:12:07 web line 95.");
    console.press("n n").shows("▶03:12:07 web line 75.").press("N").shows("▶03:12:07 web line 85.");
    console.press("&").effects.retain(|effect| matches!(effect, Effect::OpenLog(..)));
    let Some(Effect::OpenLog(_, query)) = console.effects.last() else { panic!() };
    assert!(query.grep.ends_with(r"5\."), "the nodes do the matching: {query:?}");
    console.press("G").log(numbered(0..100)).shows("line 5.").shows("line 95.").hides("line 84.");
    console.press("esc").log(numbered(0..100)).shows("line 84.");
}

#[test]
fn the_whole_of_a_line_taller_than_the_pane_can_be_read() {
    let mut console = reading();
    console.log([format!("start{}end", "-".repeat(3000))]).shows("start").hides("-end");
    console.press("w").shows("-end").hides("start").press("pgup pgup").shows("start").shows("line 99.");
    console.press("G w right").hides("start");
}

#[test]
fn a_line_keeps_its_own_colours_and_a_plain_one_gets_its_level_coloured() {
    let mut console = reading();
    console.log(["\x1b[35mERROR\x1b[0m own", "ERROR plain"]);
    let (cells, theme) = (view(&console.model).cells, &console.model.theme);
    let colours = [(15, 20), (21, 20), (15, 21)].map(|position| Some(cells[position].fg));
    assert_eq!(colours, [Some(Color::Magenta), theme.style(Role::Text).fg, theme.style(Role::Bad).fg]);
}

#[test]
fn copying_takes_the_view_and_saving_takes_all() {
    let mut console = reading();
    console.effects.clear();
    console.press("c ctrl-s");
    let [Effect::Copy(copied), Effect::Save { text, .. }] = &console.effects[..] else { panic!() };
    assert_eq!(*copied, Vec::from_iter(numbered(80..100)).join("\n"));
    assert_eq!(text.lines().count(), 100);
}

#[test]
fn json_and_logfmt_read_as_level_message_and_fields_until_shown_raw() {
    let mut console = reading();
    console.log([r#"{"path":"/a","msg":"failed","level":"error"}"#, r#"took=3ms level=info msg="all done""#]);
    console.shows("ERROR failed  path=/a").shows("INFO all done  took=3ms");
    console.press("v").shows(r#"{"path":"/a","msg":"failed""#);
}

#[test]
fn a_stack_trace_folds_under_its_first_line_and_enter_shows_it_whole() {
    let mut console = reading();
    console.log(["java.lang.IllegalStateException: shut", "\tat a.B.c(B.java:1)", "\tat a.B.d(B.java:2)"]);
    console.shows("2 more lines").hides("B.java").press("enter").shows("a.B.d(B.java:2)");
}

#[test]
fn a_line_with_no_end_shows_until_it_has_one() {
    let mut console = reading();
    console.tell(LogNews::Unfinished(vec![line(LogSource::Stdout, b"Waiting...")])).shows("Waiting...");
    assert_eq!(console.log(["Waiting... done"]).screen().matches("Waiting").count(), 1);
}
