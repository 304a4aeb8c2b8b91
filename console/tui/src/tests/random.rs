//! Whatever happens, in whatever order, at whatever size.

use mcp_client::{
    Error,
    model::fleet::{Change, Rows},
};
use mcp_proto::{
    text::is_unprintable,
    v1::{LogSource, Outcome},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{RngSeed, TestRunner},
};
use ratatui::layout::{Position, Size};

use super::{Console, ago, answers, fleet, history, line};
use crate::{
    commands::actions,
    event::{Event, Input, LogNews},
    model::Request,
    view::view,
};

fn awkward_text() -> impl Strategy<Value = String> {
    let pieces = [
        "a",
        "word ",
        "日本",
        "👨‍👩‍👧",
        "e\u{301}",
        "\u{301}",
        "\x1b[31m",
        "\x1b[38;5m",
        "\x1b[2J",
        "\r\n\t\0",
        "\u{202e}",
        "ERROR ",
    ];
    vec(select(pieces.to_vec()), 0..30).prop_map(|pieces| pieces.concat())
}

fn input() -> impl Strategy<Value = Input> {
    let names =
        actions().flat_map(|action| action.keys.split_whitespace()).chain(["y", "y", "a", "日", "backspace"]);
    let position = || (0..100_u16, 0..40_u16).prop_map(Position::from);
    prop_oneof![
        12 => select(Vec::from_iter(names)).prop_map(|name| Input::Key(name.parse().unwrap())),
        1 => awkward_text().prop_map(Input::Paste),
        1 => position().prop_map(Input::Click),
        1 => (position(), -1..=1_isize).prop_map(|(position, notches)| Input::Wheel(position, notches)),
    ]
}

fn news(text: String, name: &str, choice: u8) -> Event {
    let (service, action) = (name.parse().unwrap(), Request::Act(answers::deploy(name)));
    let rows = |rows| Event::Fleet(Change::Rows(rows));
    match choice {
        0 => Event::LinkLost(text),
        1 => Event::Fleet(Change::Snapshot(Box::new(fleet::empty()))),
        2 => Event::Fleet(Change::Snapshot(Box::new(fleet::busy()))),
        3 => rows(Rows { removed_services: vec![service], ..Rows::default() }),
        4 => {
            let mut changed = fleet::service(name, "oak", &["db", "web"]);
            changed.placements[0].components[0].detail.clone_from(&text);
            (changed.comment, changed.operation) = (text, Some(fleet::deploy(Outcome::Running).into()));
            rows(Rows { services: vec![changed], ..Rows::default() })
        }
        5 => Event::Performed(action, Box::new(Err(Error::Local(text)))),
        6 => Event::Performed(action, Box::new(Ok(fleet::deploy(Outcome::Failed)))),
        7 => Event::Edited(service, Ok(Some(fleet::definition(name, &text)))),
        8 => Event::Diagnosed(service, Ok(fleet::diagnosis())),
        9 => Event::History(Err(text)),
        10 => Event::Performed(action, Box::new(Err(Error::PlanChanged(text)))),
        11 | 12 => {
            let mut plan = answers::plan("");
            plan.changes.push(answers::change("web", &text, Some(&text), Some(&text)));
            Event::Answered(Default::default(), Ok(answers::planned(answers::deploy(name), Ok(plan))))
        }
        13 => Event::Answered(Default::default(), Ok(answers::history())),
        14 => Event::Answered(Default::default(), Ok(answers::destinations())),
        15 => Event::Answered(Default::default(), Ok(answers::secrets())),
        16 => history::failing_traffic(),
        17 => history::served(&text),
        _ => Event::Definitions(vec![(service, None)]),
    }
}

fn event() -> impl Strategy<Value = Event> {
    let lines = vec(awkward_text().prop_map(|text| line(LogSource::Stdout, text.as_bytes())), 0..20);
    prop_oneof![
        14 => input().prop_map(Event::Input),
        1 => (0..6_u16, 0..6_u16).prop_map(|size| Event::Resize(Size::from(size))),
        2 => (0..210_u16, 0..40_u16).prop_map(|size| Event::Resize(Size::from(size))),
        6 => (awkward_text(), select(vec!["blog", "mail", "wiki"]), 0..19_u8).prop_map(|(text, name, choice)| news(text, name, choice)),
        3 => lines.prop_map(|lines| Event::Log(Default::default(), LogNews::Lines(lines))),
        1 => (-9_000_000..9_000_i64).prop_map(|seconds| Event::Tick(ago(seconds))),
    ]
}

#[test]
fn no_keys_news_or_size_cause_a_panic_or_put_a_control_character_on_screen() {
    // The default reads PROPTEST_CASES, for a longer search.
    let cases = ProptestConfig::default().cases / 4;
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&vec(event(), 0..80), |events| {
        let mut console = Console::busy(80, 24);
        for event in events {
            match event {
                Event::Log(_, news) => console.tell(news),
                Event::Answered(_, Ok(confirmation)) => console.answer(confirmation),
                event => console.send(event),
            };
            let cells = view(&console.model).cells;
            prop_assert!(!cells.content.iter().any(|cell| cell.symbol().contains(is_unprintable)));
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn the_timeline_takes_any_keys_text_and_size() {
    let config = ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let keys = select(vec!["left", "right", "k", "j", "g", "G", "pgup", "pgdn", "+", "-", "e"]);
    let outcome =
        TestRunner::new(config).run(&vec((keys, awkward_text(), (0..120_u16, 0..30_u16)), 0..30), |steps| {
            let mut console = Console::busy(80, 24);
            history::open_incident(&mut console);
            for (key, text, size) in steps {
                console.send(Event::Resize(size.into())).press(key).recall(&text);
                let cells = view(&console.model).cells;
                prop_assert!(!cells.content.iter().any(|cell| cell.symbol().contains(is_unprintable)));
            }
            Ok(())
        });
    outcome.unwrap();
}

#[test]
fn every_view_draws_at_every_small_size() {
    for keys in [
        "1", "2", "3", "4", "5", "?", "enter", "i", "H", "a", "1 enter", "3 enter", "w", "s", "d", "b", ":",
        "/ 日本",
    ] {
        let mut console = Console::busy(80, 24);
        let planned = answers::planned(answers::deploy("wiki"), Ok(answers::plan("")));
        console.log(["日本語 ".repeat(9)]).press(keys).answer(if keys == "b" {
            answers::history()
        } else {
            planned
        });
        for size in (0..9).flat_map(|width| (0..8).map(move |height| Size::new(width, height))) {
            view(&console.send(Event::Resize(size)).model);
        }
    }
}
