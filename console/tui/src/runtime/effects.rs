//! Questions and requests on their way to the master. Each ends with an event.

use std::sync::{Mutex, PoisonError};

use mcp_client::{
    Client, Error, Result,
    actions::{
        alerts::Matcher,
        audit::AuditQuery,
        changes::Action,
        members::Invitee,
        moves::{Drain, Emptying},
        sync::{Item, News, Options, Verdict},
    },
};
use mcp_proto::{
    duration::Period,
    labels::{Labels, in_one_line},
    names::{NodeName, SecretName, ServiceName, Target},
    v1::{Operation, SetAside, SnapshotInfo},
};
use tokio::sync::mpsc::Sender;

use crate::{
    event::Event,
    model::{
        Confirmation, Health, Hidden, Invitation, MOST_AUDIT_RECORDS, Menu, Proposal, Purge, Question,
        Report, Request, SilenceChoice,
    },
};

pub async fn answer(client: &Client, question: Question) -> Result<Confirmation> {
    Ok(match question {
        Question::Plans { actions, again } => {
            let mut proposals = Vec::new();
            for action in actions {
                let plan = match client.plan(&action).await {
                    Err(error @ Error::Unreachable { .. }) => return Err(error),
                    answer => answer.map_err(|refusal| refusal.to_string()),
                };
                proposals.push(Proposal { action, plan });
            }
            Confirmation::Planned { proposals, again }
        }
        Question::History(service) => {
            let revisions = client.history(&service).await?;
            Confirmation::Choose(Menu::Revisions(service, revisions))
        }
        Question::Destinations(service) => {
            let destinations = client.destinations(&service).await?;
            Confirmation::Choose(Menu::Destinations(service, destinations))
        }
        Question::Snapshots(service) => {
            let snapshots = client.snapshots(Some(&service)).await?;
            Confirmation::Choose(Menu::Snapshots(service, snapshots))
        }
        Question::Drain(node) => {
            Confirmation::Drain(node.clone(), client.plan_drain(&Drain::of(node)).await?)
        }
        Question::Drill(service) => match client.snapshots(Some(&service)).await?.into_iter().next() {
            Some(newest) => Confirmation::Drill(service, Box::new(newest)),
            None => Confirmation::Choose(Menu::Snapshots(service, Vec::new())),
        },
        Question::Snapshot(service) => {
            Confirmation::Snapshot(Box::new(client.stored_definition(&service, None).await?.0))
        }
        Question::DataRollback(service) => {
            let (_, snapshot) = client.data_of_revision(&service, None).await?;
            Confirmation::DataRollback(service, Box::new(snapshot))
        }
        Question::SetAside => Confirmation::Choose(Menu::SetAside(client.set_aside(None).await?)),
        Question::Purgeable => {
            let mut purges = Vec::new();
            for found in client.purge(None, false, true).await? {
                let Ok(service) = found.service.parse() else { continue };
                let purge = Purge { service, data_nodes: found.data_nodes, deletes_data: false };
                let with_data =
                    (!purge.data_nodes.is_empty()).then(|| Purge { deletes_data: true, ..purge.clone() });
                purges.extend([purge].into_iter().chain(with_data));
            }
            Confirmation::Choose(Menu::Purges(purges))
        }
        Question::Secrets => Confirmation::Choose(Menu::Secrets(client.secrets().await?)),
        Question::Silences(matcher) => {
            let lengths = [3600, 8 * 3600, 86_400, 7 * 86_400].map(Period::seconds);
            let begin = lengths.into_iter().map(|length| SilenceChoice::Begin(matcher.clone(), length));
            let end = client.alerts().await?.1.into_iter().map(SilenceChoice::End);
            Confirmation::Choose(Menu::Silences(begin.chain(end).collect()))
        }
        Question::Sync => Confirmation::Sync(client.plan_sync(Options::default()).await?.items),
    })
}

/// The master's steps arrive with the fleet, as those of anyone else's operation do. Those taken on this
/// machine before the master has the operation, such as a build, are told from here. A full queue drops a
/// state, and the next one stands for it.
fn tell_of(news: &Sender<Event>, service: &ServiceName, operation: &Operation) {
    let own = (operation.id == 0).then(|| Box::new(operation.clone()));
    let _ = news.try_send(Event::Preparing(service.clone(), own));
}

pub async fn perform(client: Client, request: Request, news: Sender<Event>) -> Event {
    tracing::info!(%request, "asking for an operation");
    let result = match &request {
        Request::Act(action) => client.perform(action, |it| tell_of(&news, request.service(), it)).await,
        Request::Migrate(migration) => client.migrate(migration, |_| {}).await,
        Request::Snapshot(service) => client.take_snapshot(service, |_| {}).await,
        Request::Restore(service, restoration) => {
            client.restore_snapshot(service, restoration.clone(), |_| {}).await
        }
        Request::DataRollback(action, snapshot) => client.roll_back_with_data(action, snapshot, |_| {}).await,
        Request::Drill(service) => client.drill(service, |_| {}).await,
        Request::Cancel(service) => client.cancel(service, |_| {}).await,
    };
    Event::Performed(request, Box::new(result))
}

pub async fn sync(client: Client, items: Vec<Item>, news: Sender<Event>) -> Event {
    let endings = Mutex::new(Vec::new());
    let hear = |item: &Item, told: News| match (told, item.verdict) {
        (News::Progress(operation), _) => tell_of(&news, &item.service, operation),
        (News::Ended(ending), Verdict::Change(kind)) => {
            let request = Request::Act(Action::new(kind, item.service.clone().into()));
            endings.lock().unwrap_or_else(PoisonError::into_inner).push((request, ending.clone()));
        }
        (News::Ended(_), _) => {}
    };
    client.sync(&items, hear).await;
    Event::Synced(endings.into_inner().unwrap_or_else(PoisonError::into_inner))
}

pub async fn drain(client: Client, node: NodeName, news: Sender<Event>) -> Event {
    let tell = |told: Emptying| {
        if let Emptying::Turn { service, number, of } = told {
            let _ =
                news.try_send(Event::Emptying(node.clone(), format!("moving {service}, {number} of {of}")));
        }
    };
    let result = client.drain(&Drain::of(node.clone()), tell).await;
    Event::Drained(node, result)
}

fn settled(result: Result<String>, aim: String) -> Event {
    Event::Settled(
        result.map_err(|error| Report::new(Health::Bad, format!("cannot {aim}"), error.to_string())),
    )
}

pub async fn resume(client: Client, node: NodeName) -> Event {
    let done = client.set_draining(&node, false).await;
    settled(done.map(|()| format!("{node} takes services again")), format!("resume {node}"))
}

pub async fn label(client: Client, node: NodeName, labels: Labels) -> Event {
    let done = client.label_node(&node, labels).await.map(|all| match all.is_empty() {
        true => format!("{node} has no labels"),
        false => format!("{node} has {}", in_one_line(&all)),
    });
    settled(done, format!("label {node}"))
}

pub async fn run_now(client: Client, target: Target) -> Event {
    settled(
        client.run_now(&target).await.map(|()| format!("a run of {target} has begun")),
        format!("run {target}"),
    )
}

pub async fn remove_aside(client: Client, folder: SetAside) -> Event {
    let what = format!("{} on {}", folder.path, folder.node);
    settled(
        client.remove_set_aside(folder).await.map(|()| format!("{what} is deleted")),
        format!("delete {what}"),
    )
}

pub async fn remove_snapshot(client: Client, snapshot: Box<SnapshotInfo>) -> Event {
    let what = format!("the snapshot {} of {}", snapshot.id, snapshot.service);
    settled(
        client.remove_snapshot(&snapshot).await.map(|()| format!("{what} is deleted")),
        format!("delete {what}"),
    )
}

pub async fn set_secret(client: Client, name: SecretName, Hidden(value): Hidden) -> Event {
    let done =
        client.set_secret(&name, value.into_bytes()).await.map(|set| match &set.outdated_services[..] {
            [] => format!("{name} is set"),
            users => format!("{name} is set; deploy {} to use it", users.join(", ")),
        });
    settled(done, format!("set {name}"))
}

pub async fn silence(client: Client, matcher: Matcher, length: Option<Period>) -> Event {
    let done = client.silence(matcher.clone(), length.map(|length| length.0)).await;
    let (news, aim) = match length {
        Some(length) => (format!("{matcher} are silenced for {length}"), "silence"),
        None => (format!("the silence of {matcher} has ended"), "end the silence of"),
    };
    settled(done.map(|_| news), format!("{aim} {matcher}"))
}

pub async fn maintenance(client: Client, service: ServiceName, on: bool) -> Event {
    let (news, verb) =
        if on { ("shows the maintenance page", "begin") } else { ("serves its visitors", "end") };
    let done = client.set_maintenance(&service, on).await;
    settled(done.map(|()| format!("{service} {news}")), format!("{verb} maintenance of {service}"))
}

pub async fn forward(
    client: Client,
    target: Target,
    ports: mcp_client::actions::forward::Ports,
    news: tokio::sync::mpsc::Sender<Event>,
) {
    let failed = |error| settled(Err(error), format!("forward to port {} of {target}", ports.remote));
    match client.forward(&target, ports).await {
        Ok(forward) => {
            let said = format!("{} leads to port {}", forward.address, ports.remote);
            let _ = news.send(Event::Forwarding(target.service.clone(), said)).await;
            forward.serve(|error| drop(news.try_send(failed(error)))).await;
        }
        Err(error) => drop(news.send(failed(error)).await),
    }
}

pub async fn test_alerts(client: Client) -> Event {
    let done = client.test_alerts().await.and_then(|results| {
        let failed = results.iter().filter(|it| !it.error.is_empty());
        match Vec::from_iter(failed.map(|it| format!("{}: {}", it.receiver, it.error))) {
            failures if failures.is_empty() => Ok("each receiver took the test page".into()),
            failures => Err(Error::Local(failures.join("\n"))),
        }
    });
    settled(done, "deliver a test page".into())
}

pub async fn audit(client: Client, service: Option<ServiceName>) -> Event {
    let query =
        AuditQuery { service: service.clone(), tail: Some(MOST_AUDIT_RECORDS), ..AuditQuery::default() };
    Event::Audited(service, client.audit(query).await.map_err(|error| error.to_string()))
}

pub async fn purge(client: Client, Purge { service, deletes_data, .. }: Purge) -> Event {
    let done = client.purge(Some(&service), deletes_data, false).await.and_then(|purged| {
        match purged.into_iter().find(|it| !it.error.is_empty()) {
            Some(failed) => Err(Error::Local(failed.error)),
            None => Ok(format!("{service} is purged{}", if deletes_data { ", with its data" } else { "" })),
        }
    });
    settled(done, format!("purge {service}"))
}

pub async fn invite(client: Client, invitation: Invitation) -> Event {
    let (invitee, command) = match &invitation {
        Invitation::Node(name, role) => (Invitee::Node(name, *role), "mcp-agent join"),
        Invitation::User { name, role, services } => (Invitee::User { name, role, services }, "mcp login"),
    };
    let made = client.invite(invitee, Invitation::GOOD_FOR.0).await;
    Event::Invited(
        invitation,
        made.map(|made| Hidden(format!("{command} {}", made.invite))).map_err(|error| error.to_string()),
    )
}

pub async fn stored(client: Client, service: ServiceName) -> Event {
    let found = client.stored_definition(&service, None).await;
    Event::Stored(service, found.map(|(spec, _)| Box::new(spec)).map_err(|error| error.to_string()))
}
