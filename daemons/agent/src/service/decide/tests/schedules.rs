//! Scheduled runs, with both clocks in the test's hands.

use mcp_proto::v1::{self, Outcome};

use super::*;

fn definition(version: &str, keys: &str) -> String {
    format!("name = 'app'\n[[components]]\nname = 'job'\nruntime = 'process'\ncmd = ['{version}']\n{keys}")
}

const HOURLY: &str = "schedule = '0 * * * *'";

impl Rig {
    fn scheduled(keys: &str, from: &str) -> Self {
        let mut rig = Self { time: from.parse().unwrap(), ..Self::new() };
        rig.request(order_of(&definition("v1", keys), 10, &[]));
        rig.reconciler.set_schedules(Some(mcp_proto::store::Schedules { term: 1, ..Default::default() }));
        assert_eq!(rig.settle().outcomes.pop(), Some(Ok(())));
        assert_eq!(rig.log, [""; 0], "a deploy starts no run");
        rig
    }

    fn exit(&mut self, exit: Exit) -> &mut Self {
        for instance in self.instances.iter_mut().filter(|it| it.phase.is_alive()) {
            (instance.phase, instance.ended_at) = (Phase::Exited(exit), Some(self.time));
        }
        self.reconciler.look_again();
        self.settle()
    }

    /// A minute at a time, with each run ending well at once.
    fn pass(&mut self, minutes: u64) -> &mut Self {
        (0..minutes).fold(self, |rig, _| rig.wait(60).exit(Exit::Status(0)))
    }

    /// The agent is away for so long, and then starts from what it had stored.
    fn restart(&mut self, minutes: u64) -> &mut Self {
        self.reconciler = reconciler(&self.disk);
        self.wait(minutes * 60)
    }

    fn set_clock(&mut self, time: &str) -> &mut Self {
        self.time = time.parse().unwrap();
        self.settle()
    }

    fn job(&self) -> v1::Job {
        let spec = self.disk.spec_of(&"job".parse().unwrap()).unwrap();
        self.reconciler.describe_job(spec).unwrap().0
    }

    /// In UTC, as "day hour:minute".
    fn starts(&self) -> Vec<String> {
        self.job().runs.iter().map(|run| run.started_at[8..16].replace('T', " ")).collect()
    }

    fn alive(&self) -> usize {
        self.instances.iter().filter(|it| it.phase.is_alive()).count()
    }
}

#[test]
fn a_daily_time_comes_once_a_day_across_both_changes_of_daylight_saving() {
    for (schedule, zone, from, starts) in [
        // 02:30 does not exist on the 29th, and comes twice on the 25th.
        ("30 2 * * *", "Europe/Berlin", "2026-03-28T00:00:00Z", ["28 01:30", "29 01:00", "30 00:30"]),
        ("30 2 * * *", "Europe/Berlin", "2026-10-24T00:00:00Z", ["24 00:30", "25 00:30", "26 01:30"]),
        ("0 9 * * *", "America/New_York", "2026-03-07T00:00:00Z", ["07 14:00", "08 13:00", "09 13:00"]),
        ("30 1 * * *", "America/New_York", "2026-10-31T00:00:00Z", ["31 05:30", "01 05:30", "02 06:30"]),
        // Here midnight is skipped, and there the change is of half an hour.
        ("@daily", "America/Santiago", "2026-09-05T00:00:00Z", ["05 04:00", "06 04:00", "07 03:00"]),
        ("15 2 * * *", "Australia/Lord_Howe", "2026-10-02T00:00:00Z", ["02 15:45", "03 15:30", "04 15:15"]),
    ] {
        let mut rig = Rig::scheduled(&format!("schedule = '{schedule}'\ntimezone = '{zone}'"), from);
        assert_eq!(rig.pass(3 * 24 * 60).starts(), starts, "{zone}");
        assert_eq!(rig.job().trouble(), None, "{zone}");
    }
}

#[test]
fn an_hourly_one_comes_each_real_hour_across_both_changes() {
    for (from, day) in [("2026-03-28T23:30:00Z", 29), ("2026-10-24T23:30:00Z", 25)] {
        let mut rig = Rig::scheduled(&format!("{HOURLY}\ntimezone = 'Europe/Berlin'"), from);
        assert_eq!(rig.pass(4 * 60).starts(), [0, 1, 2, 3].map(|hour| format!("{day} 0{hour}:00")));
        assert_eq!(rig.job().trouble(), None);
    }
}

#[test]
fn a_restart_in_the_repeated_hour_repeats_nothing_and_one_over_the_gap_loses_nothing() {
    let nightly = "schedule = '30 2 * * *'\ntimezone = 'Europe/Berlin'";
    let mut rig = Rig::scheduled(nightly, "2026-10-25T00:00:00Z");
    assert_eq!(rig.pass(40).restart(55).pass(120).starts(), ["25 00:30"]);
    let mut rig = Rig::scheduled(nightly, "2026-10-25T00:00:00Z");
    assert_eq!(rig.restart(70).pass(120).starts(), ["25 01:10"]);
    let mut rig = Rig::scheduled(nightly, "2026-03-29T00:00:00Z");
    assert_eq!(rig.restart(70).pass(120).starts(), ["29 01:10"]);
    assert_eq!(rig.job().trouble(), None);
}

#[test]
fn the_next_agent_takes_up_a_run_under_way_and_learns_how_one_ended() {
    let mut rig = Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z");
    assert_eq!(rig.wait(60).restart(5).alive(), 1);
    rig.instances[0].phase = Phase::Exited(Exit::Status(3));
    let runs = rig.restart(5).job().runs;
    assert_eq!(
        Vec::from_iter(runs.iter().map(|run| (run.outcome(), run.exit_code))),
        [(Outcome::Failed, Some(3))]
    );
    assert_eq!(rig.log, ["run v1", "remove v1"]);
    assert_eq!(rig.job().trouble().unwrap(), "run 1 exited with status 3");
    assert_eq!(rig.pass(50).job().trouble(), None);
}

#[test]
fn after_a_reboot_the_cut_run_has_failed_and_one_run_catches_up() {
    let mut rig = Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z");
    rig.wait(60).instances[0].phase = Phase::Exited(Exit::Unseen);
    rig.restart(5 * 60 + 20).exit(Exit::Status(0)).pass(10);
    assert_eq!(rig.starts(), ["01 01:00", "01 06:20"]);
    let job = rig.job();
    assert_eq!((job.runs[0].outcome(), job.runs[0].exit_code), (Outcome::Failed, None));
    assert_eq!((&*job.runs[1].due_at, job.missed.unwrap().count), ("2026-05-01T06:00:00Z", 4));
    assert_eq!(rig.pass(30).job().trouble(), None, "a run on time ends the alert");
}

#[test]
fn a_clock_that_steps_back_repeats_nothing_and_one_that_leaps_gets_one_run() {
    let mut rig = Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z");
    rig.pass(70).set_clock("2026-05-01T00:30:00Z").pass(160);
    assert_eq!(rig.starts(), ["01 01:00", "01 02:00", "01 03:00"]);
    rig.set_clock("2036-05-09T00:30:00Z").pass(1);
    assert_eq!(rig.starts()[3..], ["09 00:30"]);
    rig.set_clock("2026-05-01T03:20:00Z").pass(45);
    assert_eq!(rig.starts()[4..], ["01 04:00"], "once the clock is mended, it does not wait ten years");
}

#[test]
fn a_run_that_overruns_is_alone_and_one_past_its_timeout_is_stopped_whatever_the_wall_clock_says() {
    let mut rig = Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z");
    assert_eq!(rig.wait(60).wait(3600).wait(3600).alive(), 1);
    assert!(
        rig.reconciler.run_now(&"job".parse().unwrap(), "ada").unwrap_err().contains("run 1 is under way")
    );
    assert_eq!(rig.wait(60).exit(Exit::Status(0)).starts(), ["01 01:00"]);
    assert!(rig.job().trouble().unwrap().starts_with("missed 2 runs"));

    let mut rig = Rig::scheduled("schedule = '0 1 1 5 *'\ntimeout = '10m'", "2026-05-01T00:59:00Z");
    assert_eq!(rig.wait(60).set_clock("2026-05-02T00:00:00Z").wait(599).alive(), 1);
    assert_eq!(rig.wait(1).alive(), 0);
    assert_eq!(rig.job().trouble().unwrap(), "run 1 took over its timeout of 10m");
}

#[test]
fn a_deploy_lets_a_run_finish_and_the_next_is_of_the_new_version() {
    let mut rig = Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z");
    rig.wait(60).request(order_of(&definition("v2", HOURLY), 20, &[10])).wait(600);
    assert_eq!((&rig.outcomes[..], &rig.log[..]), (&[Ok(())][..], &["run v1".to_owned()][..]));
    rig.pass(50);
    assert_eq!(rig.log, ["run v1", "remove v1", "run v2", "remove v2"]);
    assert!(rig.job().runs.iter().all(|run| run.outcome() == Outcome::Ok));
}

#[test]
fn what_is_stopped_or_is_another_nodes_runs_nothing_and_misses_nothing() {
    let direct = |change| Request::Direct {
        change,
        target: "app".parse().unwrap(),
        caller: "ada".into(),
        patience: Duration::ZERO,
    };
    let mut rig = Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z");
    rig.wait(60).request(direct(Change::Stop)).pass(200).request(direct(Change::Start)).pass(45);
    assert_eq!((rig.starts(), rig.job().trouble()), (vec!["01 01:00".into(), "01 05:00".into()], None));
    assert_eq!(rig.job().runs[0].outcome(), Outcome::Warning);

    // The node that the schedules pass to goes on from the record that comes with them.
    rig.reconciler.set_schedules(None);
    let record = mcp_proto::store::Schedules { term: 2, ..rig.pass(70).disk.schedules.clone() };
    assert_eq!(rig.log.iter().filter(|it| it.starts_with("run")).count(), 2);
    let mut next = Rig { time: rig.time, ..Rig::new() };
    next.request(order_of(&definition("v1", HOURLY), 10, &[])).reconciler.set_schedules(Some(record));
    assert_eq!(next.settle().pass(50).starts(), ["01 01:00", "01 05:00", "01 06:15", "01 07:00"]);
}

#[test]
fn a_run_that_cannot_be_recorded_is_not_started() {
    let mut rig = Rig { is_full: true, ..Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z") };
    assert!(rig.pass(2).job().trouble().unwrap().ends_with("can't record it: the disk is full"));
    rig.is_full = false;
    assert_eq!(rig.pass(1).restart(1).starts(), ["01 01:00"]);
    assert_eq!(rig.log, [""; 0]);
}

#[test]
fn a_catch_up_that_happens_to_be_on_time_does_not_hide_what_was_missed() {
    let mut rig = Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z");
    assert!(rig.restart(121).pass(1).job().trouble().unwrap().starts_with("missed 2 runs"));
    assert_eq!(rig.pass(59).job().trouble(), None);
}

#[test]
fn a_run_has_the_timeout_that_it_began_with_whether_or_not_an_agent_sees_it_pass() {
    let mut rig = Rig::scheduled(HOURLY, "2026-05-01T00:59:00Z");
    let hasty = definition("v1", &format!("{HOURLY}\ntimeout = '1m'"));
    assert_eq!(rig.wait(60).request(order_of(&hasty, 20, &[10])).wait(600).alive(), 1);
    assert_eq!(rig.exit(Exit::Status(0)).job().trouble(), None);

    let ended_at = Some(rig.wait(3000).time + Duration::from_secs(90));
    rig.instances[0] =
        Instance { phase: Phase::Exited(Exit::Status(0)), ended_at, ..rig.instances[0].clone() };
    assert_eq!(rig.restart(5).job().trouble().unwrap(), "run 2 took over its timeout of 1m");
}
