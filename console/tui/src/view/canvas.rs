//! The few strokes that every view is made of. Each clips itself, so any size will do.

use ratatui::{
    buffer::Buffer,
    layout::{Margin, Position, Rect, Size},
    style::{Modifier, Style},
    symbols::border,
    text::Span,
    widgets::{Block, Widget},
};
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use crate::theme::{Role, Theme};

/// One line of styled text.
pub type Spans = Vec<Span<'static>>;

pub fn width_of(spans: &[Span]) -> usize {
    spans.iter().map(Span::width).sum()
}

pub fn cells(count: usize) -> u16 {
    count.try_into().unwrap_or(u16::MAX)
}

/// Within a frame.
pub fn inside(area: Rect) -> Rect {
    area.inner(Margin::new(1, 1))
}

pub fn padded(area: Rect) -> Rect {
    area.inner(Margin::new(1, 0))
}

/// The longest start of `text` that fits, in whole graphemes.
pub fn head(text: &str, width: usize) -> &str {
    let mut used = 0;
    let overflowing = text.grapheme_indices(true).find(|(_, grapheme)| {
        used += grapheme.width();
        used > width
    });
    overflowing.map_or(text, |(end, _)| &text[..end])
}

/// With an ellipsis if anything was cut.
pub fn fit(spans: Spans, width: usize) -> Spans {
    if width_of(&spans) <= width {
        return spans;
    }
    let (mut fitted, Some(mut room)) = (Vec::new(), width.checked_sub(1)) else { return Vec::new() };
    for span in spans {
        if span.width() > room {
            fitted.push(Span::styled(format!("{}…", head(&span.content, room)), span.style));
            break;
        }
        room -= span.width();
        fitted.push(span);
    }
    fitted
}

pub struct Canvas<'a> {
    pub cells: Buffer,
    theme: &'a Theme,
}

impl<'a> Canvas<'a> {
    pub fn new(size: Size, theme: &'a Theme) -> Self {
        let mut cells = Buffer::empty(Rect::from((Position::ORIGIN, size)));
        cells.set_style(cells.area, theme.style(Role::Text));
        Self { cells, theme }
    }

    /// On the first row of `area`.
    pub fn line(&mut self, area: Rect, spans: Spans) {
        let area = area.intersection(self.cells.area);
        if area.is_empty() {
            return;
        }
        let mut x = area.x;
        for span in fit(spans, area.width.into()) {
            let room = area.right().saturating_sub(x).into();
            x = self.cells.set_stringn(x, area.y, &span.content, room, span.style).0;
        }
    }

    pub fn line_at_right(&mut self, area: Rect, spans: Spans) {
        let width = cells(width_of(&spans)).min(area.width);
        self.line(Rect { x: area.right() - width, width, ..area }, spans);
    }

    pub fn lines(&mut self, area: Rect, lines: impl IntoIterator<Item = Spans>) {
        area.rows().zip(lines).for_each(|(row, spans)| self.line(row, spans));
    }

    pub fn clear(&mut self, area: Rect) {
        let area = area.intersection(self.cells.area);
        for row in area.rows() {
            // A wide character just to the left would reach in.
            let neighbour = row.x.checked_sub(1).and_then(|x| self.cells.cell_mut((x, row.y)));
            if let Some(cell) = neighbour.filter(|cell| cell.symbol().width() > 1) {
                cell.set_symbol(" ");
            }
        }
        area.positions().for_each(|position| self.cells[position].reset());
        self.cells.set_style(area, self.theme.style(Role::Text));
    }

    pub fn frame(&mut self, area: Rect, role: Role, title: Spans) {
        let style = self.theme.style(role).remove_modifier(Modifier::BOLD);
        Block::bordered().border_set(border::ROUNDED).border_style(style).render(area, &mut self.cells);
        self.inlay(Rect { height: area.height.min(1), ..padded(area) }, title, false);
    }

    /// In the top right of a frame, if that is clear of its title.
    pub fn corner(&mut self, area: Rect, spans: Spans) {
        let edge = Rect { height: area.height.min(1), ..padded(area) };
        let start = edge.right().saturating_sub(cells(width_of(&spans) + 3));
        let is_border = |x| self.cells.cell((x, edge.y)).is_some_and(|cell| cell.symbol() == "─");
        if (start..edge.right()).all(is_border) {
            self.inlay(edge, spans, true);
        }
    }

    /// In the bottom edge of a frame.
    pub fn caption(&mut self, area: Rect, spans: Spans) {
        if area.height > 1 {
            self.inlay(Rect { y: area.bottom() - 1, height: 1, ..padded(area) }, spans, false);
        }
    }

    fn inlay(&mut self, edge: Rect, spans: Spans, is_at_right: bool) {
        let spans = fit(spans, edge.width.saturating_sub(2).into());
        if width_of(&spans) > 0 {
            let width = cells(width_of(&spans) + 2);
            let x = if is_at_right { edge.right().saturating_sub(width) } else { edge.x };
            let place = Rect { x, width, ..edge };
            self.clear(place);
            self.line(padded(place), spans);
        }
    }

    pub fn select(&mut self, row: Rect) {
        let mut style = self.theme.style(Role::Selected).remove_modifier(Modifier::DIM);
        if style.add_modifier.contains(Modifier::REVERSED) {
            // Each cell's own colour would become its background.
            style = style.fg(self.theme.style(Role::Text).fg.unwrap_or_default());
        }
        self.cells.set_style(row, style);
    }

    /// For what is out of date, or behind something else.
    pub fn fade(&mut self, area: Rect) {
        let faded = Style::reset().patch(self.theme.style(Role::Text)).patch(self.theme.style(Role::Muted));
        self.cells.set_style(area, faded);
    }
}
