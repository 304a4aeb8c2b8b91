//! The master's and the agents' own decisions, run together on a paused clock through random operations and faults.
//!
//! The planner, the operations' state machine, the take-over rules and the reconciler are the real ones. Disks,
//! engines, the network, and the thin loops that connect them are stand-ins. Names and routes are left out.

mod agent;
mod calls;
mod master;
mod oracle;
mod story;
mod world;

use std::{env, rc::Rc, thread};

use tokio::{runtime::Builder, task::LocalSet};
use world::World;

const SEEDS: u64 = 2000;

/// What happened, and the first promise that was broken.
fn run(seed: u64) -> (Vec<String>, Option<String>) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let world = Rc::new(World::new(seed));
        story::tell(&world).await;
        world.finish()
    })
}

/// `MCP_SEED=7` replays one seed, and `MCP_SEEDS=100000` tries more.
#[test]
fn after_any_story_what_runs_is_what_was_acknowledged_on_its_newest_data() {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds = number("MCP_SEED").map_or(0..number("MCP_SEEDS").unwrap_or(SEEDS), |seed| seed..seed + 1);
    let try_half = |half| {
        Vec::from_iter(seeds.clone().skip(half).step_by(2).filter_map(|seed| Some((seed, run(seed).1?))))
    };
    let broken = thread::scope(|scope| {
        let odd = scope.spawn(|| try_half(1));
        [try_half(0), odd.join().unwrap()].concat()
    });
    if let Some((seed, promise)) = broken.first() {
        let others = Vec::from_iter(broken.iter().take(12).map(|(seed, why)| format!("{seed}: {why}")));
        let (trace, count) = (run(*seed).0.join("\n"), broken.len());
        panic!("{trace}\n{promise}; replay with MCP_SEED={seed}\n{count} seeds fail:\n{}", others.join("\n"));
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(run(seed), run(seed));
    }
    assert_ne!(run(0), run(1));
}
