//! A random sequence of what operators do and what befalls machines, and then the healing.

use std::{rc::Rc, sync::Arc, time::Duration};

use mcp_agent::service;
use mcp_definition::Definition;
use mcp_master::{
    model::{fleet::Fleet, node::Link, operation::Drain, records::Write},
    plan::{self, Relocation, Request, data, drain, machine},
};
use mcp_proto::{Refusal, assignment::Change, spec::ServiceSpec, v1::Operation};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    agent::Node,
    master, oracle,
    world::{Shape, World, until},
};

const HAPPENINGS: usize = 30;
/// After this long without an answer, a connection counts as broken.
const KEEPALIVE: Duration = Duration::from_secs(15);
const ELECTION: Duration = Duration::from_secs(3);
const HEALING: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy)]
enum Happening {
    Change,
    Migrate,
    Drain,
    Snapshot,
    Restore,
    Cancel,
    DirectChange,
    KillInstances,
    CrashAgent,
    FreezeAgent,
    CutOffNode,
    CrashMaster,
    LoseLeaderInCommit,
    FreezeLeader,
    FillMasterDisk,
    BackUpMaster,
    RestoreMaster,
}

const WEIGHTS: [(Happening, usize); 17] = [
    (Happening::Change, 8),
    (Happening::Migrate, 6),
    (Happening::Drain, 1),
    (Happening::Snapshot, 2),
    (Happening::Restore, 3),
    (Happening::Cancel, 3),
    (Happening::DirectChange, 3),
    (Happening::KillInstances, 1),
    (Happening::CrashAgent, 2),
    (Happening::FreezeAgent, 2),
    (Happening::CutOffNode, 2),
    (Happening::CrashMaster, 2),
    (Happening::LoseLeaderInCommit, 2),
    (Happening::FreezeLeader, 2),
    (Happening::FillMasterDisk, 1),
    (Happening::BackUpMaster, 1),
    (Happening::RestoreMaster, 1),
];

struct Story<'a> {
    world: &'a Rc<World>,
    template: ServiceSpec,
    backups: Vec<Vec<Write>>,
    /// Each ends a fault in time.
    repairs: JoinSet<()>,
}

pub async fn tell(world: &Rc<World>) {
    let (replicas, keys) = match world.shape {
        Shape::Database => (1, "volumes = ['./data:/data']"),
        Shape::Web { replicas } => (replicas, "routes = [{ port = 443, mode = 'l7' }]"),
    };
    let text = format!(
        "name = 'app'\nreplicas = {replicas}\n[[components]]\nname = 'web'\nimage = 'app:1'\nhealth = {{ exec = ['true'] }}\n{keys}"
    );
    let template = Definition::parse("app.toml".as_ref(), &text).unwrap().spec;
    let mut story = Story { world, template, backups: Vec::new(), repairs: JoinSet::new() };
    world.nodes.iter().for_each(|node| node.boot(world));
    master::boot(world);
    story.deploy_in_peace().await;
    story.happen(Happening::BackUpMaster);

    world.lost_calls.set(world.pick([0, 0, 3, 10]).unwrap());
    for _ in 0..HAPPENINGS {
        world.check(world.oracle.borrow_mut().write(world));
        let all = WEIGHTS.iter().flat_map(|(happening, weight)| std::iter::repeat_n(*happening, *weight));
        story.happen(world.pick(all).unwrap());
        world.pause(world.pick([11, 16]).unwrap()).await;
    }
    world.lost_calls.set(0);
    sleep(HEALING).await;
    world.check(world.oracle.borrow_mut().check_healed(world));
    // Whatever was stopped or undeployed must come back with its data.
    story.deploy_in_peace().await;
}

impl Story<'_> {
    async fn deploy_in_peace(&mut self) {
        let world = self.world;
        master::until_all_tried(world).await;
        self.submit(Request::Change(Change::Deploy { spec: self.version(""), pull: false }, None));
        sleep(HEALING).await;
        world.check(world.oracle.borrow_mut().check_healed(world));
    }

    fn version(&self, suffix: &str) -> Arc<ServiceSpec> {
        let mut spec = self.template.clone();
        spec.components[0].image = Some(format!("app:{}{suffix}", self.world.next_id()).parse().unwrap());
        Arc::new(spec)
    }

    fn change(&self) -> Change {
        match self.world.random(0..9) {
            0..3 => Change::Deploy { spec: self.version(""), pull: false },
            3 => Change::Deploy { spec: self.version("-broken"), pull: false },
            4 => Change::Stop,
            5 | 6 => Change::Start,
            7 => Change::Restart,
            _ => Change::Undeploy,
        }
    }

    /// A request that is refused, or that finds no master, changes nothing.
    fn ask(
        &self,
        decide: impl FnOnce(&Fleet) -> Result<(Operation, Vec<Write>), Refusal>,
    ) -> Option<Operation> {
        let (world, master) = (self.world, &self.world.master);
        let is_ready =
            master.is_up() && master.fleet.borrow().nodes.values().all(|it| it.link != Link::Untried);
        let decided = is_ready.then(|| decide(&master.fleet.borrow()))?;
        let (operation, writes) =
            decided.inspect_err(|refusal| world.log(format!("  refused: {refusal}"))).ok()?;
        world.log(format!("  {} {} on {}", operation.kind(), operation.id, operation.node));
        master::commit(world, writes).then_some(operation)
    }

    fn submit(&self, request: Request) {
        let (world, now) = (self.world, self.world.now());
        let begun = self.ask(|fleet| {
            let intent = plan::intend(fleet, &request, &world.service.clone().into(), now)?;
            Ok(plan::begin(fleet, intent, "ada", now))
        });
        if let (Some(begun), Request::Change(Change::Deploy { spec, .. }, _)) = (begun, request) {
            let image = spec.components[0].image.as_ref().unwrap().to_string();
            world.oracle.borrow_mut().images.insert(oracle::serial(&begun), image);
        }
    }

    fn happen(&mut self, happening: Happening) {
        let (world, service, now) = (self.world, &self.world.service, self.world.now());
        let has_it = |node: &&Rc<Node>| node.machine.borrow().record.assignment.spec.is_some();
        let (any, home) = (world.pick(&world.nodes).unwrap(), world.pick(world.nodes.iter().filter(has_it)));
        let node = world.pick([any, home.unwrap_or(any)]).unwrap().clone();
        world.log(format!("{happening:?} ({})", node.name));
        match happening {
            Happening::Change => self.submit(Request::Change(self.change(), None)),
            Happening::Migrate => {
                let (from, force) = (home.map(|it| it.name.clone()), world.random(0..2) == 0);
                let from = from.filter(|_| world.shape == Shape::Web { replicas: 2 });
                self.submit(Request::Migrate(Relocation {
                    from,
                    to: Some(any.name.clone()),
                    force,
                    ..Default::default()
                }));
            }
            Happening::Drain => {
                let wish = Drain { node: node.name.clone(), to: None, force: false };
                self.ask(|fleet| drain::begin(fleet, wish, false, "ada", now));
            }
            Happening::Snapshot | Happening::Restore if world.shape != Shape::Database => {}
            Happening::Snapshot => drop(self.ask(|fleet| data::begin_snapshot(fleet, service, "ada", now))),
            Happening::Restore => {
                if let Some(snapshot) = world.pick(0..world.master.snapshots.borrow().len()) {
                    let wish = data::Wish { snapshot: snapshot.to_string(), ..Default::default() };
                    self.ask(|fleet| data::begin_restore(fleet, service, wish, "ada", now));
                }
            }
            Happening::Cancel => drop(self.ask(|fleet| machine::cancel(fleet, service, "ada", now))),
            Happening::DirectChange => home.into_iter().for_each(|node| self.change_directly(node)),
            Happening::KillInstances => node.kill_instances(),
            Happening::CrashAgent => {
                node.crash();
                self.repair(move |world| node.boot(world));
            }
            Happening::FreezeAgent => self.freeze(node),
            Happening::CutOffNode => {
                node.is_cut_off.set(true);
                node.break_connection();
                self.repair(move |_| {
                    node.is_cut_off.set(false);
                    node.changed.notify_waiters();
                });
            }
            Happening::CrashMaster => {
                master::crash(world);
                self.repair(master::boot);
            }
            Happening::LoseLeaderInCommit => {
                let world = world.clone();
                world.master.is_doomed.set(true);
                self.world.spawn(&mut self.repairs, async move {
                    let _ = timeout(
                        KEEPALIVE,
                        until(&world.master.changed, || (!world.master.is_up()).then_some(())),
                    )
                    .await;
                    world.master.is_doomed.set(false);
                    sleep(ELECTION).await;
                    master::boot(&world);
                });
            }
            Happening::FreezeLeader => self.freeze_leader(),
            Happening::FillMasterDisk => {
                world.master.is_full.set(true);
                self.repair(|world| {
                    world.master.is_full.set(false);
                    master::commit(world, Vec::new());
                });
            }
            Happening::BackUpMaster => self.backups.push(world.master.store.borrow().clone()),
            Happening::RestoreMaster => {
                let backup = world.pick(0..self.backups.len()).unwrap();
                world.log(format!("  backup {backup}"));
                world.oracle.borrow_mut().master_restored(world);
                master::crash(world);
                master::restore(world, &self.backups[backup]);
                self.repair(master::boot);
            }
        }
    }

    fn repair(&mut self, repair: impl FnOnce(&Rc<World>) + 'static) {
        let world = self.world.clone();
        self.world.spawn(&mut self.repairs, async move {
            sleep(Duration::from_millis(100 << world.random(0..10))).await;
            world.log("a fault ends");
            repair(&world);
        });
    }

    fn freeze(&mut self, node: Rc<Node>) {
        node.is_frozen.set(true);
        let frozen = node.clone();
        self.world.spawn(&mut self.repairs, async move {
            sleep(KEEPALIVE).await;
            frozen.is_frozen.get().then(|| frozen.break_connection());
        });
        self.repair(move |_| {
            node.is_frozen.set(false);
            node.changed.notify_waiters();
        });
    }

    /// Another is elected. The old one wakes at any later time, and sends the order that it had in hand.
    fn freeze_leader(&mut self) {
        let world = self.world.clone();
        let (stale, term) = (master::order_in_hand(&world), world.master.term.get());
        master::crash(&world);
        self.world.spawn(&mut self.repairs, async move {
            sleep(ELECTION).await;
            master::boot(&world);
            world.pause(15).await;
            let Some((name, order, operation)) = stale else { return };
            let node = world.node(&name).clone();
            if node.answers() && node.newest_term.get() <= term {
                world.log(format!("{name} takes an order of the old leader's"));
                let terms =
                    service::Terms { operation, awaits_promotion: operation.is_some(), ..Default::default() };
                let (own_world, own_node) = (world.clone(), node.clone());
                world.spawn(&mut node.agent().tasks, async move {
                    own_node
                        .carry_out(
                            &own_world,
                            service::Request::Order(Box::new(order), terms),
                            async |_, _| {},
                        )
                        .await
                });
            }
        });
    }

    fn change_directly(&self, node: &Rc<Node>) {
        let (world, own_node, change) = (self.world.clone(), node.clone(), self.change());
        world.log(format!("  {} on {}", change.kind(), node.name));
        let (target, caller) = (world.service.clone().into(), "ada".into());
        let request = service::Request::Direct { change, target, caller, patience: HEALING };
        if let Some(agent) = &mut *node.agent.borrow_mut() {
            self.world.spawn(&mut agent.tasks, async move {
                own_node.carry_out(&world, request, async |_, _| {}).await
            });
        }
    }
}
