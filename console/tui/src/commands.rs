//! The one table of actions. The keymap, the hints, the help, the command line and the manual's table of
//! keys all come from it.

use mcp_proto::v1::OperationKind;

use crate::model::Pane;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Motion {
    Up,
    Down,
    PageUp,
    PageDown,
    Top,
    Bottom,
}

impl Motion {
    /// Downwards.
    pub fn rows(self, page: usize) -> isize {
        let page = isize::try_from(page.max(1)).unwrap_or(isize::MAX);
        match self {
            Self::Up => -1,
            Self::Down => 1,
            Self::PageUp => -page,
            Self::PageDown => page,
            Self::Top => -isize::MAX,
            Self::Bottom => isize::MAX,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogCommand {
    Follow,
    Wrap,
    Timestamps,
    OlderMatch,
    NewerMatch,
    OnlyMatching,
    Raw,
    Save,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimelineCommand {
    ZoomIn,
    ZoomOut,
    NextError,
}

/// Where a key works. In its own place it comes before one that works anywhere.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Anywhere,
    Logs,
    Timeline,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Move(Motion),
    Left,
    Right,
    NextPane,
    PreviousPane,
    Focus(Pane),
    Zoom,
    Open,
    Details,
    Timeline,
    Requests,
    Actions,
    Back,
    Filter,
    Palette,
    Problems,
    Sort,
    Reverse,
    Mark,
    Operate(OperationKind),
    Rollback,
    Scale,
    Set,
    Forward,
    Maintenance,
    Purge,
    Aside,
    InviteUser,
    InviteNode,
    AddNode,
    RemoveNode,
    Lose,
    Masters,
    AddMaster,
    RemoveMaster,
    Upgrade,
    Mcp,
    /// By its place in `[[console.commands]]`.
    User(usize),
    Fleet,
    Migrate,
    Cancel,
    Snapshot,
    Restore,
    Drill,
    RollbackData,
    Drain,
    Resume,
    Sync,
    Secrets,
    Silence,
    TestAlerts,
    Audit,
    Edit,
    New,
    Shell,
    Run,
    Jobs,
    Label,
    Logs,
    Why,
    Copy,
    CopyCurl,
    Log(LogCommand),
    Time(TimelineCommand),
    Help,
    Redraw,
    Suspend,
    Quit,
}

impl Command {
    /// A read-only console refuses these.
    pub fn changes_something(self) -> bool {
        self.changes_service()
            || self.takes_node() && self != Self::Lose
            || matches!(
                self,
                Self::New
                    | Self::Sync
                    | Self::Silence
                    | Self::TestAlerts
                    | Self::Purge
                    | Self::Aside
                    | Self::InviteUser
                    | Self::InviteNode
                    | Self::AddNode
                    | Self::AddMaster
                    | Self::Upgrade
                    | Self::Mcp
                    | Self::User(_)
            )
    }

    fn changes_service(self) -> bool {
        use Command::*;
        matches!(
            self,
            Operate(_)
                | Rollback
                | Scale
                | Set
                | Migrate
                | Cancel
                | Snapshot
                | Restore
                | Drill
                | RollbackData
                | Edit
                | Forward
                | Maintenance
                | Shell
                | Run
        )
    }

    /// With `--direct` these are refused.
    pub fn needs_master(self) -> bool {
        use Command::*;
        matches!(
            self,
            Rollback
                | Migrate
                | Cancel
                | Snapshot
                | Restore
                | Drill
                | RollbackData
                | Drain
                | Resume
                | Sync
                | Secrets
                | Silence
                | TestAlerts
                | Audit
                | Scale
                | Set
                | Forward
                | Maintenance
                | InviteUser
                | InviteNode
                | AddNode
                | RemoveNode
                | Lose
                | Masters
                | AddMaster
                | RemoveMaster
                | Upgrade
                | Label
        )
    }

    /// On the command line, a node may follow these.
    pub fn takes_node(self) -> bool {
        matches!(
            self,
            Self::Drain | Self::Resume | Self::Label | Self::RemoveNode | Self::Lose | Self::RemoveMaster
        )
    }

    /// On the command line, a service may follow these.
    pub fn takes_service(self) -> bool {
        self.changes_service()
            || matches!(
                self,
                Self::Logs
                    | Self::Why
                    | Self::Details
                    | Self::Timeline
                    | Self::Requests
                    | Self::Jobs
                    | Self::Silence
                    | Self::Audit
            )
    }

    pub fn scope(self) -> Scope {
        match self {
            Self::Log(_) => Scope::Logs,
            Self::Time(_) => Scope::Timeline,
            _ => Scope::Anywhere,
        }
    }

    pub fn help(self) -> &'static str {
        actions().find(|action| action.command == self).map_or("", |action| action.help)
    }

    pub fn name(self) -> &'static str {
        actions().find(|action| action.command == self).map_or("", |action| action.name)
    }
}

#[derive(Debug)]
pub struct Action {
    pub command: Command,
    /// On the command line, in hints and in `[console.keys]`.
    pub name: &'static str,
    /// Separated by spaces.
    pub keys: &'static str,
    pub help: &'static str,
}

const fn action(command: Command, name: &'static str, keys: &'static str, help: &'static str) -> Action {
    Action { command, name, keys, help }
}

pub const GROUPS: &[(&str, &[Action])] = {
    use Command::*;
    use OperationKind::{Deploy, Restart, Start, Stop, Undeploy};
    &[
        (
            "Change",
            &[
                action(Operate(Deploy), "deploy", "d", "deploy the definition, else the stored revision"),
                action(Operate(Stop), "stop", "s", "stop the service or component"),
                action(Operate(Start), "start", "S", "start the service or component"),
                action(Operate(Restart), "restart", "r", "restart the service or component"),
                action(Operate(Undeploy), "undeploy", "U", "remove the service, and keep its data"),
                action(Rollback, "rollback", "b", "list the revisions, and go back to one"),
                action(Scale, "scale", "", "change the number of copies"),
                action(Set, "set", "", "change the image, a variable or a limit"),
                action(Migrate, "migrate", "m", "move the service and its data to another node"),
                action(Cancel, "cancel", "X", "end the operation under way, and put things back"),
                action(Snapshot, "snapshot", "T", "take a snapshot of the service's data"),
                action(Restore, "restore", "R", "list the snapshots, to restore or delete one"),
                action(Drill, "drill", "", "try the newest snapshot in an isolated copy"),
                action(RollbackData, "rewind", "", "go back to the last revision, and to its data"),
                action(Drain, "drain", "D", "move every service off the node"),
                action(Resume, "resume", "u", "let a drained node take services again"),
                action(Label, "label", "", "set or remove labels of the node"),
                action(Sync, "sync", "=", "make the fleet match the services folder"),
                action(Secrets, "secrets", "$", "list the secrets, and set one"),
                action(Silence, "silence", "M", "keep the row's alerts from paging, or let them"),
                action(TestAlerts, "test-alerts", "", "send a test page to each receiver"),
                action(Purge, "purge", "", "forget an undeployed service, or delete its data"),
                action(Aside, "aside", "", "list the data that was set aside, and delete some"),
                action(InviteUser, "invite-user", "", "make an invite for a person"),
                action(InviteNode, "invite-node", "", "make an invite for a machine"),
                action(AddNode, "add-node", "", "set a machine up over SSH, as a node"),
                action(RemoveNode, "remove-node", "", "put the node out of the fleet"),
                action(Lose, "lose", "", "show what the loss of the node would do"),
                action(Masters, "masters", "", "list the masters, and which leads"),
                action(AddMaster, "add-master", "", "make machines masters too, over SSH"),
                action(RemoveMaster, "remove-master", "", "take the node's master out"),
                action(Upgrade, "upgrade", "", "give every machine this console's release"),
                action(Mcp, "mcp", "", "run any mcp command on this fleet"),
                action(Edit, "edit", "e", "edit the definition, then offer to deploy it"),
                action(New, "new", "n", "write a new definition, or import a compose file"),
                action(Shell, "shell", "x", "open a shell in the component"),
                action(Run, "run", "", "run a scheduled component now, or a command once"),
                action(Forward, "forward", "", "reach a port of the service on this machine"),
                action(Maintenance, "maintenance", "", "show visitors a maintenance page, or stop that"),
                action(Mark, "mark", "space", "mark rows, to act on them and merge their logs"),
            ],
        ),
        (
            "Look",
            &[
                action(Open, "open", "enter", "open the timeline, the details or the log line"),
                action(Details, "details", "i", "show all about the row"),
                action(Timeline, "timeline", "t", "show graphs, events and log through time"),
                action(Requests, "requests", "H", "show recent and live requests"),
                action(Jobs, "jobs", "J", "list the scheduled runs, to read or start one"),
                action(Actions, "actions", "a", "list what can be done to the row"),
                action(Logs, "logs", "l", "show the logs, zoomed"),
                action(Why, "why", "w", "test each hop of a request, now"),
                action(Audit, "audit", "A", "list who did what, to the service or the fleet"),
                action(Filter, "filter", "/", "filter rows as you type; in the logs, search"),
                action(Problems, "problems", "!", "show only what is wrong"),
                action(Sort, "sort", "o", "sort by the next column"),
                action(Reverse, "reverse", "O", "reverse the order"),
                action(Copy, "copy", "c", "copy the name, hostname or log lines in view"),
                action(CopyCurl, "curl", "C", "copy a curl command that opens the route"),
            ],
        ),
        (
            "In the log pane",
            &[
                action(Log(LogCommand::Follow), "follow", "f", "follow new lines, or pause"),
                action(Log(LogCommand::Wrap), "wrap", "w", "wrap long lines"),
                action(Log(LogCommand::Timestamps), "times", "t", "show or hide timestamps"),
                action(Log(LogCommand::OlderMatch), "older", "n", "go to the next match, upwards"),
                action(Log(LogCommand::NewerMatch), "newer", "N", "go to the next match, downwards"),
                action(Log(LogCommand::OnlyMatching), "matching", "&", "show matching lines only"),
                action(Log(LogCommand::Raw), "raw", "v", "show lines as written, with traces unfolded"),
                action(Log(LogCommand::Save), "save", "ctrl-s", "save the lines to a file"),
            ],
        ),
        (
            "In the timeline",
            &[
                action(Time(TimelineCommand::ZoomIn), "zoom-in", "+", "show less time, in finer steps"),
                action(Time(TimelineCommand::ZoomOut), "zoom-out", "-", "show more time, up to a week"),
                action(Time(TimelineCommand::NextError), "error", "e", "go back to the next error"),
            ],
        ),
        (
            "Move",
            &[
                action(Move(Motion::Down), "down", "j down", "go down a row"),
                action(Move(Motion::Up), "up", "k up", "go up a row"),
                action(Move(Motion::PageDown), "page-down", "pgdn ctrl-f", "go down a page"),
                action(Move(Motion::PageUp), "page-up", "pgup ctrl-b", "go up a page"),
                action(Move(Motion::Top), "top", "g home", "go to the top"),
                action(Move(Motion::Bottom), "bottom", "G end", "go to the bottom"),
                action(Right, "right", "right", "show components; go right in the log or in time"),
                action(Left, "left", "left", "hide components; go left in the log or in time"),
                action(NextPane, "next-pane", "tab", "focus the next pane"),
                action(PreviousPane, "previous-pane", "shift-tab", "focus the previous pane"),
                action(Focus(Pane::Nodes), "nodes", "1", "focus Nodes"),
                action(Focus(Pane::Services), "services", "2", "focus Services"),
                action(Focus(Pane::Routes), "routes", "3", "focus Edge routes"),
                action(Focus(Pane::Logs), "log-pane", "4", "focus Logs"),
                action(Focus(Pane::Events), "events", "5", "focus Events and alerts"),
                action(Zoom, "zoom", "z", "give the pane the whole screen"),
                action(Back, "back", "esc", "close, dismiss, or clear the filter or marks"),
            ],
        ),
        (
            "Console",
            &[
                action(Palette, "command", ":", "run any action, or jump to anything, by name"),
                action(Fleet, "fleet", "", "switch to another fleet"),
                action(Help, "help", "?", "list the keys"),
                action(Redraw, "redraw", "ctrl-l", "draw the screen afresh"),
                action(Suspend, "suspend", "ctrl-z", "suspend to the shell"),
                action(Quit, "quit", "q ctrl-c", "quit; operations under way carry on"),
            ],
        ),
    ]
};

pub fn actions() -> impl Iterator<Item = &'static Action> {
    GROUPS.iter().flat_map(|(_, actions)| *actions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_exactly_the_table_of_actions() {
        let mut table = String::from("| Keys | Name | Action |\n|---|---|---|\n");
        for (group, actions) in GROUPS {
            table += &format!("| **{group}** | | |\n");
            for Action { name, keys, help, .. } in *actions {
                table += &format!(
                    "| `{}` | `{name}` | {help} |\n",
                    if keys.is_empty() { ":".into() } else { keys.replace(' ', "` `") }
                );
            }
        }
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/console.md")).unwrap();
        assert!(manual.contains(&format!("\n\n{table}\n")), "docs/console.md should hold:\n{table}");
    }
}
