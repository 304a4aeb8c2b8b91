//! From one picture to the next in few bytes, using only what the terminal can show.
//!
//! Ratatui's own backend writes to the terminal even when nothing has changed, sends the 16 colours in
//! their 256-colour form, and asks the terminal a question in order to clear it.

use std::fmt::Write;

use ratatui::{
    buffer::Cell,
    layout::Position,
    style::{Color, Modifier},
};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::abilities::{Abilities, in_ascii};
use crate::view::Picture;

const MODIFIERS: [(Modifier, u8); 6] = [
    (Modifier::BOLD, 1),
    (Modifier::DIM, 2),
    (Modifier::ITALIC, 3),
    (Modifier::UNDERLINED, 4),
    (Modifier::REVERSED, 7),
    (Modifier::CROSSED_OUT, 9),
];

pub struct Painter {
    abilities: Abilities,
    shown: Option<Picture>,
    pen: Pen,
}

/// How the terminal will draw the next character.
#[derive(Default, PartialEq)]
struct Pen {
    colours: [Color; 2],
    modifier: Modifier,
}

impl Painter {
    pub fn new(abilities: Abilities) -> Self {
        Self { abilities, shown: None, pen: Pen::default() }
    }

    pub fn forget(&mut self) {
        self.shown = None;
    }

    /// Empty if nothing has changed.
    pub fn paint(&mut self, mut picture: Picture) -> String {
        picture.cells.content.iter_mut().for_each(|cell| self.simplify(cell));
        let shown = self.shown.take().filter(|shown| shown.cells.area == picture.cells.area);
        let mut out = String::new();
        if shown.is_none() {
            out += "\x1b[?25l\x1b[0m\x1b[2J";
            self.pen = Pen::default();
        }
        let mut cursor = None;
        for row in picture.cells.area.rows() {
            // Cells under a wide character: in the new picture, and in the one on screen.
            let (mut covered_until, mut damaged_until) = (0, 0);
            for position in row.positions() {
                let (cell, old) = (&picture.cells[position], shown.as_ref().map(|it| &it.cells[position]));
                let is_intact = old == Some(cell) && position.x >= damaged_until;
                if old.is_some_and(|old| width(old) > 1) {
                    damaged_until = position.x.saturating_add(2);
                }
                if position.x < covered_until {
                    continue;
                }
                covered_until = position.x.saturating_add(width(cell));
                if is_intact {
                    continue;
                }
                if cursor != Some(position) {
                    move_to(&mut out, position);
                }
                self.change_pen(&mut out, cell);
                out += cell.symbol();
                // Terminals disagree about wide characters, so the cursor is placed afresh after one.
                cursor = (width(cell) == 1).then_some(Position { x: covered_until, ..position });
            }
        }
        match (shown.and_then(|shown| shown.cursor), picture.cursor) {
            (Some(_), None) => out += "\x1b[?25l",
            (before, Some(position)) if before != picture.cursor || !out.is_empty() => {
                move_to(&mut out, position);
                out += "\x1b[?25h";
            }
            _ => {}
        }
        self.shown = Some(picture);
        out
    }

    /// A sequence such as a family of emoji is one wide character to some terminals and several to
    /// others. Its first character alone is the same to all.
    fn simplify(&self, cell: &mut Cell) {
        let symbol = cell.symbol();
        let Some(first) = symbol.chars().next().filter(|_| !symbol.is_ascii()) else { return };
        if !self.abilities.has_unicode {
            cell.set_char(in_ascii(first));
        } else if symbol.chars().filter_map(UnicodeWidthChar::width).sum::<usize>() != symbol.width() {
            cell.set_char(if first.width() > Some(0) { first } else { ' ' });
        }
    }

    fn change_pen(&mut self, out: &mut String, cell: &Cell) {
        let wanted = Pen { colours: [cell.fg, cell.bg], modifier: cell.modifier };
        if wanted == self.pen {
            return;
        }
        let mut codes = Vec::new();
        if wanted.modifier != self.pen.modifier {
            let set = MODIFIERS.iter().filter(|(modifier, _)| wanted.modifier.contains(*modifier));
            codes.extend([0].into_iter().chain(set.map(|(_, code)| *code)));
            self.pen = Pen::default();
        }
        for (layer, base) in [30, 40].into_iter().enumerate() {
            let [old, new] = [&self.pen, &wanted].map(|pen| self.abilities.depth.reduce(pen.colours[layer]));
            match new {
                _ if new == old => {}
                Color::Indexed(index @ ..8) => codes.push(base + index),
                Color::Indexed(index @ ..16) => codes.push(base + 52 + index),
                Color::Indexed(index) => codes.extend([base + 8, 5, index]),
                Color::Rgb(red, green, blue) => codes.extend([base + 8, 2, red, green, blue]),
                _ => codes.push(base + 9),
            }
        }
        if !codes.is_empty() {
            let _ = write!(out, "\x1b[{}m", Vec::from_iter(codes.iter().map(u8::to_string)).join(";"));
        }
        self.pen = wanted;
    }
}

fn width(cell: &Cell) -> u16 {
    if cell.symbol().len() > 1 && cell.symbol().width() > 1 { 2 } else { 1 }
}

fn move_to(out: &mut String, Position { x, y }: Position) {
    let _ = write!(out, "\x1b[{};{}H", u32::from(y) + 1, u32::from(x) + 1);
}

#[cfg(test)]
mod tests {
    use ratatui::buffer::Buffer;

    use super::*;
    use crate::theme::Depth;

    fn painted(has_unicode: bool, before: &str, after: &str) -> String {
        let picture = |text| Picture { cells: Buffer::with_lines([text]), cursor: None };
        let mut painter = Painter::new(Abilities { depth: Depth::Sixteen, has_unicode });
        painter.paint(picture(before));
        painter.paint(picture(after))
    }

    #[test]
    fn only_what_has_changed_is_sent() {
        assert_eq!(painted(true, "beat 日 1s", "beat 日 1s"), "");
        assert_eq!(painted(true, "beat 日 1s", "beat 日 2s"), "\x1b[1;9H2");
    }

    #[test]
    fn both_cells_of_a_wide_character_are_painted_over() {
        assert_eq!(painted(true, "日│", "a │"), "\x1b[1;1Ha ");
        assert_eq!(painted(false, "ab│", "日│"), "\x1b[1;1H? ");
    }
}
