//! The rarer actions, which have no key.

use mcp_client::workspace::settings::Setting;

use super::Console;
use crate::{
    event::Effect,
    model::{Confirmation, Menu, Purge, Question},
};

fn settings_asked(console: &Console) -> (String, Vec<Setting>) {
    let Question::Plans { actions, .. } = console.question() else { panic!() };
    (actions[0].target.to_string(), actions[0].settings.clone())
}

#[test]
fn scale_and_set_are_planned_like_any_deploy() {
    let mut console = Console::busy(80, 24);
    console.press(": scale space mail space 3 enter");
    assert_eq!(settings_asked(&console), ("mail".into(), vec![Setting::replicas("3").unwrap()]));
    console.press("esc : set space wiki space image=wiki:v2 enter");
    assert_eq!(settings_asked(&console), ("wiki".into(), vec!["image=wiki:v2".parse().unwrap()]));
    assert_eq!(console.performed(), [""; 0]);
}

#[test]
fn a_purge_says_what_is_deleted_and_names_the_fleet() {
    let purge = |deletes_data| Purge {
        service: "old".parse().unwrap(),
        data_nodes: vec!["elm".into()],
        deletes_data,
    };
    let mut console = Console::busy(80, 24);
    console
        .press(": purge enter")
        .answer(Confirmation::Choose(Menu::Purges(vec![purge(false), purge(true)])));
    console.press("j enter").shows("Its data on elm is deleted for good").shows("on prod").press("y");
    assert!(matches!(console.effects.last(), Some(Effect::Purge(asked)) if *asked == purge(true)));
}

#[test]
fn the_menu_of_a_rows_actions_offers_a_reader_no_change() {
    let mut console = Console::busy(120, 40);
    console.press("a").shows("change the number of copies").press("esc");
    console.model.settings.readonly = true;
    console.press("a").hides("number of copies").press("enter").shows("wiki · last");
}

#[test]
fn another_fleet_is_chosen_by_name() {
    let mut console = Console::busy(80, 24);
    console.press(": fleet enter").shows("there is no other fleet");
    console.model.settings.fleets = vec![("lab".parse().unwrap(), "/home/ada/lab/mcp.toml".into())];
    console.press(": fleet space lab enter");
    assert!(
        matches!(console.effects.last(), Some(Effect::Switch(file)) if file.starts_with("/home/ada/lab"))
    );
}
