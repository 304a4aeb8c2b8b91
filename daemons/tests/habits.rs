//! How `mcp` behaves towards scripts, pipes, terminals and slips of the finger.

use std::{fs, process::Stdio};

use mcp_testkit::{Fleet, Terminal, until};
use serde_json::Value;

use crate::IDLE;

#[test]
fn scripts_get_json_closed_pipes_get_silence_and_slips_get_a_suggestion() {
    let fleet = Fleet::of_processes();
    fleet.define("wiki", &format!("comment = \"a\\u009bb\"{}", fleet.component("web", IDLE)));
    for kind in ["deploy", "stop", "start", "restart"] {
        let operation = fleet.mcp(&[kind, "wiki", "--json"]).json();
        assert_eq!([&operation["kind"], &operation["outcome"], &operation["nodes"][0]], [kind, "ok", "hub"]);
    }
    fleet.define("broken", &fleet.component("web", "exit 3"));
    let failed = fleet.mcp(&["deploy", "broken", "--json"]).fails_with("cannot deploy broken");
    assert_eq!(serde_json::from_str::<Value>(&failed.stdout).unwrap()["outcome"], "failed");
    let line = until(|| fleet.mcp(&["logs", "wiki", "-n", "1", "--json"]).ok(), |it| it.contains("ready"));
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["stream"], "stdout");
    assert!(fleet.mcp(&["list", "--json"]).ok().contains(r"a\u009bb"));
    for (words, key) in [
        ("version", "version"),
        ("user invite bob", "invite"),
        ("user revoke bob --yes", "name"),
        ("node invite elm", "expires_at"),
        ("route add 127.0.0.1:1 a.example.test 127.0.0.1:2 -n edge", "hostname"),
    ] {
        let port = format!("127.0.0.1:{}", mcp_testkit::free_port());
        let words = words.replace("127.0.0.1:1", &port) + " --json";
        assert!(fleet.mcp(&Vec::from_iter(words.split(' '))).json()[key].is_string(), "{words}");
    }

    for words in [
        "list",
        "status",
        "ps --json",
        "events",
        "events -f",
        "logs wiki",
        "service show wiki",
        "completions zsh",
        "sync --dry-run --json",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ran =
            fleet.command("mcp").args(words.split(' ')).stdin(Stdio::null()).stdout(writer).output().unwrap();
        let said = String::from_utf8_lossy(&ran.stderr);
        assert!(ran.status.success() && said.lines().all(|line| line.starts_with("--- ")), "{words}: {said}");
    }

    let (good, bad) = (fleet.dir().join("services/wiki.toml"), fleet.dir().join("missing.toml"));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let checked = fleet.command("mcp").arg("check").args([good, bad]).stdout(writer).output().unwrap();
    assert_eq!(checked.status.code(), Some(1), "a closed pipe must not hide a failure");

    for (words, meant) in [
        ("events wiik", "wiki"),
        ("events wiik -f", "wiki"),
        ("status wiik", "wiki"),
        ("logs wiik", "wiki"),
        ("edit wiik", "wiki"),
        ("service show wiik", "wiki"),
        ("--direct stop wiik", "wiki"),
        ("deploy brokn", "broken"),
        ("stop wiki/wbe", "web"),
        ("edge list -n egde", "edge"),
        ("--direct sync -n hbu", "hub"),
    ] {
        fleet.mcp(&Vec::from_iter(words.split(' '))).fails_with(&format!("id you mean \"{meant}\"?"));
    }
}

#[test]
fn a_terminal_gets_colour_and_progress_that_leaves_no_trace() {
    let fleet = Fleet::of_processes();
    // Its stop, and so its replacement, lasts until the test lets it end.
    let slow = |word| {
        let script = format!(
            "trap 'until [ -e go ]; do sleep 0.05; done; exit' TERM; echo {word}; while :; do sleep 600 & wait; done"
        );
        format!("node = 'hub'\ncomment = '日本'{}", fleet.component("web", &script).replace("'1s'", "'50s'"))
    };
    fleet.deploy("wiki", &slow("v1"));
    fleet.define("wiki", &slow("v2"));
    let mut terminal = Terminal::start(fleet.command("mcp").arg("sync"), 100, 24);
    terminal.until_line(&["wiki", "..."]);
    until(|| fleet.mcp(&["list"]).ok(), |text| text.contains("deploy under way"));
    fs::write(fleet.dir().join("hub/data/wiki/go"), "").unwrap();
    assert_eq!(terminal.until_exit(), 0);
    terminal.until(|text| text.trim() == "wiki  ok         deploy    its file has changed");

    let is_coloured = |no_color| {
        let terminal = Terminal::start(fleet.command("mcp").arg("list").env("NO_COLOR", no_color), 100, 24);
        let text = terminal.until_line(&["wiki", "日本"]);
        let column = |row, word| text.lines().nth(row).unwrap().rfind(word).unwrap();
        assert_eq!(column(0, "OBSERVED"), column(1, "running"));
        terminal.bytes().contains(&0x1b)
    };
    assert_eq!(["", "1"].map(is_coloured), [true, false]);
    assert!(!fleet.mcp(&["status"]).ok().contains('\x1b'));
}

#[test]
fn a_newcomers_slips_lose_nothing_and_get_the_right_advice() {
    let fleet = Fleet::of_processes();
    let mcp = |words: &str| fleet.mcp(&Vec::from_iter(words.split(' ')));
    for (keys, said) in [
        ("one\recho two\recho three", "< FILE"),
        ("\x04", "\nerror: nothing was set"),
        ("\r", "is empty"),
        ("s3creé\x7ft\r", "word is set"),
    ] {
        assert_eq!(mcp("secret list --json").ok(), "[]\n");
        let mut terminal = Terminal::start(fleet.command("mcp").args(["secret", "set", "word"]), 200, 24);
        terminal.until_line(&["The value of word"]);
        terminal.press(keys);
        let text = terminal.until(|text| text.contains(said));
        assert!(!text.contains("echo") && !text.contains("s3cre"), "{text}");
        assert_eq!(terminal.until_exit() == 0, said == "word is set");
    }

    fleet.define("notes", &fleet.component("web", IDLE));
    let kv = |comment| {
        let web = fleet.component("web", &format!("echo $WORD {comment} >seen; {IDLE}"));
        format!("node = 'hub'{web}secrets.WORD = 'word'")
    };
    fleet.deploy("kv", &kv("one"));
    let seen = || fs::read_to_string(fleet.dir().join("hub/data/kv/seen")).unwrap_or_default();
    until(seen, |text| text == "s3cret one\n");
    fleet.deploy("kv", &kv("two"));
    assert!(mcp("plan --rollback kv --to 1").ok().contains("rollback to revision 1"));
    let back = mcp("rollback kv");
    assert!(back.stderr.contains("back to revision 1") && back.stderr.contains("skips kv"), "{back:?}");
    let again = mcp("rollback kv --to 3");
    assert!(again.code == Some(0) && !again.stderr.contains("skips"), "{again:?}");

    for (words, code, advice) in [
        ("secret remove word", 1, "is used by kv"),
        ("start notes", 1, "`mcp deploy notes`"),
        ("rollback kv --to 0", 2, "revisions start at 1"),
        ("deploy path/kv.toml", 2, "`mcp deploy kv -f path/kv.toml`"),
        ("restore kv", 2, "`mcp snapshot restore`"),
        ("export kv", 2, "`mcp service export`"),
        ("secret get word", 2, "cannot be read back"),
        ("exec kv ls", 2, "after `--`"),
        ("push kv index.html", 2, "FILE SERVICE"),
        ("ps --node hub", 2, "needs --direct\n"),
        ("deploy kv --node hub", 2, "to pin a service"),
        ("check kv", 0, ""),
    ] {
        let ran = mcp(words);
        assert!(ran.code == Some(code) && ran.stderr.contains(advice), "{words}: {ran:?}");
    }
    mcp("node drain worker").ok();
    let nodes = mcp("node list --json").json();
    assert!(nodes.as_array().unwrap().iter().all(|it| it["draining"] == (it["name"] == "worker")), "{nodes}");
    assert!(mcp("node list").ok().contains("healthy, draining"));
    assert!(mcp("status").ok().contains("`mcp node resume worker`"));

    let other = fleet.home().join("other.toml");
    fs::copy(fleet.define("kv", &kv("two")), &other).unwrap();
    assert!(fleet.mcp(&["check", other.to_str().unwrap()]).stderr.contains("must be kv.toml"));
}
