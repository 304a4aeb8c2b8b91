//! A pane's rows in columns. Where they don't all fit, the least needed columns go.

use ratatui::layout::Rect;

use super::{
    canvas::{Canvas, Spans, cells, width_of},
    layout::rows_of,
    pane,
};
use crate::{
    model::{Health, Model, Pane, Row, Sort},
    theme::{Coloured, Role},
};

/// The pointer, the glyph and a space.
const GUTTER: usize = 3;
/// One long name must not push out every other column.
const WIDEST_CELL: usize = 32;

#[derive(Clone, Copy)]
pub struct Column {
    title: &'static str,
    /// The column with the least goes first. One with none is left out.
    need: u8,
    /// Keeps it from twitching as its figures change.
    least: usize,
    is_figure: bool,
    sort: Option<Sort>,
}

impl Column {
    pub const fn words(title: &'static str, need: u8, least: usize) -> Self {
        Self { title, need, least, is_figure: false, sort: None }
    }

    pub const fn figures(title: &'static str, need: u8, least: usize) -> Self {
        Self { is_figure: true, ..Self::words(title, need, least) }
    }

    /// Otherwise it has no place, however much room there is.
    pub const fn only_if(self, is_shown: bool) -> Self {
        Self { need: if is_shown { self.need } else { 0 }, ..self }
    }

    pub const fn sorted(self, sort: Sort) -> Self {
        Self { sort: Some(sort), ..self }
    }
}

pub struct Entry {
    pub health: Health,
    pub is_marked: bool,
    pub cells: Vec<Spans>,
    /// Follows the last column.
    pub note: Spans,
    /// If the note does not fit, it may take the place of the cells from this one on.
    pub spare_from: Option<usize>,
}

pub struct Table<'a> {
    pub pane: Pane,
    pub columns: &'a [Column],
    /// Its heading, and the room that is kept for it.
    pub note: Column,
}

/// A column's place in the row.
struct Slot {
    column: usize,
    x: usize,
    width: usize,
}

impl Table<'_> {
    /// Returns the selected row's note if that was cut short.
    pub fn draw(
        &self,
        canvas: &mut Canvas,
        model: &Model,
        area: Rect,
        entry: impl Fn(&Row) -> Option<Entry>,
    ) -> Spans {
        let (list, rows) = (model.list(self.pane), rows_of(self.pane, area));
        let in_view = list.in_view(rows.height.into());
        let entries: Vec<_> = list.rows[in_view.clone()].iter().map(entry).collect();
        let (slots, note_x) = self.place(&entries, rows.width.into());
        let part = |row: Rect, x: usize, width: usize| {
            Rect { x: row.x.saturating_add(cells(x)), width: cells(width), ..row }.intersection(row)
        };
        if rows.height > 0 {
            let heading = Rect { y: rows.y - 1, height: 1, ..rows };
            self.draw_headings(canvas, model, &slots, note_x, |x, width| part(heading, x, width));
        }
        pane::draw_position(canvas, model, self.pane, area, rows.height);

        let mut cut_note = Vec::new();
        for ((row, index), entry) in rows.rows().zip(in_view).zip(entries) {
            let Some(mut entry) = entry else { continue };
            let room = |x| usize::from(row.width).saturating_sub(x);
            let spare = entry.spare_from.filter(|_| width_of(&entry.note) > room(note_x));
            let first_spare = spare.and_then(|first| slots.iter().find(|slot| slot.column >= first));
            let note_x = first_spare.map_or(note_x, |slot| slot.x);
            for slot in slots.iter().take_while(|slot| slot.x < note_x) {
                let cell = std::mem::take(&mut entry.cells[slot.column]);
                self.draw_cell(canvas, slot, part(row, slot.x, slot.width), cell);
            }
            let is_selected = index == list.cursor;
            if is_selected && width_of(&entry.note) > room(note_x) {
                cut_note = entry.note.clone();
            }
            // A word or two is no use.
            if room(note_x) >= 6 {
                canvas.line(part(row, note_x, room(note_x)), entry.note);
            }
            draw_gutter(canvas, model, self.pane, row, entry.health, is_selected, entry.is_marked);
        }
        cut_note
    }

    fn draw_cell(&self, canvas: &mut Canvas, slot: &Slot, area: Rect, cell: Spans) {
        if self.columns[slot.column].is_figure {
            canvas.line_at_right(area, cell)
        } else {
            canvas.line(area, cell)
        }
    }

    fn draw_headings(
        &self,
        canvas: &mut Canvas,
        model: &Model,
        slots: &[Slot],
        note_x: usize,
        part: impl Fn(usize, usize) -> Rect,
    ) {
        let list = model.list(self.pane);
        for slot in slots {
            let column = self.columns[slot.column];
            let is_sorted = column.sort == Some(list.sort()) && !list.has_own_order();
            let title = model.theme.span(if is_sorted { Role::Accent } else { Role::Muted }, column.title);
            self.draw_cell(canvas, slot, part(slot.x, slot.width), vec![title]);
            if is_sorted {
                let arrow = model.theme.span(Role::Accent, if list.is_reversed { "↑" } else { "↓" });
                let end = if column.is_figure { slot.width } else { column.title.len() };
                canvas.line(part(slot.x + end, 1), vec![arrow]);
            }
        }
        let note = part(note_x, usize::MAX);
        if usize::from(note.width) >= self.note.least {
            canvas.line(note, vec![model.theme.span(Role::Muted, self.note.title)]);
        }
    }

    /// The columns that fit, and where the note starts.
    fn place(&self, entries: &[Option<Entry>], room: usize) -> (Vec<Slot>, usize) {
        let natural = |(index, column): (usize, &Column)| {
            let widest =
                entries.iter().flatten().map(|entry| width_of(&entry.cells[index])).max().unwrap_or(0);
            let most = WIDEST_CELL.max(room / 3).min(room * 3 / 5);
            Slot { column: index, x: 0, width: widest.min(most).max(column.least).max(column.title.len()) }
        };
        let mut slots: Vec<_> =
            self.columns.iter().enumerate().filter(|(_, column)| column.need > 0).map(natural).collect();
        let mut note_room = self.note.least;
        let needed =
            |slots: &[Slot], gap: usize| GUTTER + slots.iter().map(|slot| slot.width + gap).sum::<usize>();
        while needed(&slots, 1) + note_room > room && slots.len() > 1 {
            let need = |index: &usize| self.columns[slots[*index].column].need;
            match (1..slots.len()).min_by_key(need) {
                Some(index) if note_room == 0 || need(&index) < self.note.need => drop(slots.remove(index)),
                _ => note_room = 0,
            }
        }
        let gap = [3, 2].into_iter().find(|gap| needed(&slots, *gap) + note_room * gap <= room).unwrap_or(1);
        let mut x = GUTTER;
        for slot in &mut slots {
            slot.x = x;
            x += slot.width + gap;
        }
        (slots, x)
    }
}

/// Drawn last, since it also lights up the selected row.
pub fn draw_gutter(
    canvas: &mut Canvas,
    model: &Model,
    pane: Pane,
    row: Rect,
    health: Health,
    is_selected: bool,
    is_marked: bool,
) {
    let is_focused = model.focus == pane;
    // The logs and the keys follow the selected service wherever the focus is.
    let is_pointed_at = is_selected && (is_focused || pane == Pane::Services);
    let pointer = match (is_marked, is_pointed_at) {
        (true, _) => "*",
        (false, true) => "▶",
        (false, false) => " ",
    };
    canvas.line(
        row,
        vec![model.theme.span(Role::Accent, pointer), model.theme.span(health.role(), health.glyph())],
    );
    if is_selected && is_focused {
        canvas.select(row);
    }
}
