//! Where everything goes. Drawing, paging and the mouse all ask here, so they agree.

use ratatui::layout::{Position, Rect};

use super::{
    canvas::{cells, inside},
    header, page, report,
};
use crate::model::{Model, Pane};

/// Below either, one pane shows at a time.
const DASHBOARD_WIDTH: u16 = 72;
const DASHBOARD_HEIGHT: u16 = 20;
/// From here the selection's details and the events stand beside the logs.
const WIDE: u16 = 132;
/// From here they have a column of the screen's whole height.
const VERY_WIDE: u16 = 200;
/// Below this, nodes and routes that are well give their rows to the services.
const SHORT: u16 = 32;
/// A table's frame and its headings.
const TABLE_TRIM: usize = 3;
/// What a report leaves to these two: two rows each.
const LEAST_SERVICES: u16 = 5;
const LEAST_LOGS: u16 = 4;

#[derive(Default)]
pub struct Layout {
    pub header: Rect,
    /// Why the link is lost.
    pub banner: Rect,
    pub body: Rect,
    pub panes: Vec<(Pane, Rect)>,
    /// One line in place of Nodes and Edge routes.
    pub hosts: Rect,
    pub preview: Rect,
    pub report: Rect,
    pub page: Rect,
    pub footer: Rect,
}

fn take_top(area: &mut Rect, height: u16) -> Rect {
    let taken = Rect { height: height.min(area.height), ..*area };
    (area.y, area.height) = (taken.bottom(), area.height - taken.height);
    taken
}

fn take_bottom(area: &mut Rect, height: u16) -> Rect {
    let height = height.min(area.height);
    area.height -= height;
    Rect { y: area.bottom(), height, ..*area }
}

fn take_right(area: &mut Rect, width: u16) -> Rect {
    let width = width.min(area.width);
    area.width -= width;
    Rect { x: area.right(), width, ..*area }
}

fn share(length: u16, percent: usize) -> u16 {
    cells(usize::from(length) * percent / 100)
}

impl Layout {
    pub fn of(model: &Model) -> Self {
        let mut rest = Rect::from((Position::ORIGIN, model.size));
        let header = take_top(&mut rest, 1);
        let footer = take_bottom(&mut rest, 1);
        let banner = take_top(&mut rest, cells(header::banner(model).len()));
        let page = page::area(model, rest);
        let mut layout = Self { header, banner, body: rest, page, footer, ..Self::default() };
        if Self::is_compact(model) || model.zoomed_from.is_some() {
            let height = report::height(model, rest.width).min(share(rest.height, 60));
            layout.report = take_bottom(&mut rest, height);
            layout.panes.push((model.focus, rest));
        } else {
            layout.arrange_dashboard(model, rest);
        }
        layout
    }

    pub fn is_compact(model: &Model) -> bool {
        model.size.width < DASHBOARD_WIDTH || model.size.height < DASHBOARD_HEIGHT
    }

    fn arrange_dashboard(&mut self, model: &Model, mut rest: Rect) {
        let (width, height) = (rest.width, rest.height);
        if width >= VERY_WIDE {
            self.arrange_side(take_right(&mut rest, share(width, 32)));
        }
        // Sizes follow how many rows there are, not how many match, so that typing a filter moves nothing.
        let top_rows = model.fleet.nodes.len().max(model.tally.routes).max(3);
        let top_height = cells(top_rows + TABLE_TRIM).min(share(height, 28).max(6));
        let routes_width = share(rest.width, if (WIDE..VERY_WIDE).contains(&width) { 43 } else { 47 });
        let opened: usize =
            model.expanded.iter().map(|it| model.whole_service(it).component_names().len()).sum();
        let needed = cells(model.tally.listed + opened + TABLE_TRIM);
        let is_cramped = height < SHORT && needed > share(height.saturating_sub(top_height), 60);
        if is_cramped && model.tally.are_hosts_well && !matches!(model.focus, Pane::Nodes | Pane::Routes) {
            self.hosts = take_top(&mut rest, 1);
        } else {
            let mut nodes = take_top(&mut rest, top_height);
            let routes = take_right(&mut nodes, routes_width);
            self.panes.extend([(Pane::Nodes, nodes), (Pane::Routes, routes)]);
        }

        let spare = rest.height.saturating_sub(LEAST_SERVICES + LEAST_LOGS).min(share(rest.height, 45));
        let report_height = report::height(model, rest.width).min(spare);
        let wanted = needed.max(share(rest.height, 20)).max(6);
        let most = share(rest.height - report_height, if self.hosts.is_empty() { 60 } else { 70 })
            .max(LEAST_SERVICES);
        self.panes.push((Pane::Services, take_top(&mut rest, wanted.min(most))));
        self.report = take_top(&mut rest, report_height);

        if (WIDE..VERY_WIDE).contains(&width) {
            self.arrange_side(take_right(&mut rest, routes_width));
        }
        let shows_events = width < WIDE && model.focus == Pane::Events;
        self.panes.push((if shows_events { Pane::Events } else { Pane::Logs }, rest));
    }

    fn arrange_side(&mut self, mut side: Rect) {
        if side.height >= 20 {
            let height = share(side.height, 58);
            self.preview = take_top(&mut side, height);
        }
        self.panes.push((Pane::Events, side));
    }

    pub fn pane_at(&self, position: Position) -> Option<Pane> {
        self.panes.iter().find(|(_, area)| area.contains(position)).map(|(pane, _)| *pane)
    }

    /// Where a pane's rows go, if it is on screen.
    pub fn rows(&self, pane: Pane) -> Option<Rect> {
        self.panes.iter().find(|(shown, _)| *shown == pane).map(|(_, area)| rows_of(pane, *area))
    }
}

pub fn rows_of(pane: Pane, area: Rect) -> Rect {
    let mut rows = inside(area);
    take_top(&mut rows, (!matches!(pane, Pane::Logs | Pane::Events)).into());
    rows
}
