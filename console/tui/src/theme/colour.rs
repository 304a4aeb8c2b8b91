//! Falling back to the colours that a terminal has.

use ratatui::style::Color;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    None,
    Sixteen,
    /// 256.
    Indexed,
    Full,
}

/// In the order of their numbers.
const NAMED: [Color; 16] = {
    use Color::*;
    [
        Black,
        Red,
        Green,
        Yellow,
        Blue,
        Magenta,
        Cyan,
        Gray,
        DarkGray,
        LightRed,
        LightGreen,
        LightYellow,
        LightBlue,
        LightMagenta,
        LightCyan,
        White,
    ]
};
const CUBE_LEVELS: [u8; 6] = [0, 95, 135, 175, 215, 255];

impl Depth {
    /// The nearest colour that there is: `Reset`, `Indexed` or `Rgb`.
    pub fn reduce(self, colour: Color) -> Color {
        let colour =
            (0..).zip(NAMED).find(|(_, named)| *named == colour).map_or(colour, |it| Color::Indexed(it.0));
        match (self, colour) {
            (Self::None, _) => Color::Reset,
            (Self::Indexed, Color::Rgb(red, green, blue)) => {
                Color::Indexed(nearest_of_256([red, green, blue]))
            }
            (Self::Sixteen, Color::Rgb(red, green, blue)) => Color::Indexed(alike_of_16([red, green, blue])),
            (Self::Sixteen, Color::Indexed(index @ 16..)) => Color::Indexed(alike_of_16(channels(index))),
            _ => colour,
        }
    }
}

/// Of an index from 16 up: a cube of colours, then a ramp of greys.
fn channels(index: u8) -> [u8; 3] {
    match index {
        232.. => [8 + (index - 232) * 10; 3],
        _ => [36, 6, 1].map(|step| CUBE_LEVELS[usize::from((index - 16) / step % 6)]),
    }
}

fn nearest_of_256(wanted: [u8; 3]) -> u8 {
    let level =
        |channel: u8| (0..6).min_by_key(|at| CUBE_LEVELS[usize::from(*at)].abs_diff(channel)).unwrap_or(0);
    let [red, green, blue] = wanted.map(level);
    let in_cube: u8 = 16 + 36 * red + 6 * green + blue;
    let mean: u8 = wanted.iter().map(|channel| channel / 3).sum();
    let grey = 232 + (mean.saturating_sub(3) / 10).min(23);
    let distance = |index: u8| -> u32 {
        channels(index).iter().zip(wanted).map(|(it, wanted)| u32::from(it.abs_diff(wanted)).pow(2)).sum()
    };
    if distance(grey) < distance(in_cube) { grey } else { in_cube }
}

/// By hue, not by distance, which would make every pastel grey.
fn alike_of_16([red, green, blue]: [u8; 3]) -> u8 {
    let (least, most) = (red.min(green).min(blue), red.max(green).max(blue));
    if most - least < 48 {
        return match most {
            ..64 => 0,
            64..150 => 8,
            150..235 => 7,
            235.. => 15,
        };
    }
    let is_lit = |channel: u8| u8::from(channel > least.midpoint(most));
    is_lit(red) + 2 * is_lit(green) + 4 * is_lit(blue) + 8 * u8::from(most > 200)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pastel_keeps_its_hue_as_colours_get_fewer() {
        let reduced = [Depth::Full, Depth::Indexed, Depth::Sixteen, Depth::None]
            .map(|depth| depth.reduce(Color::Rgb(255, 122, 133)));
        assert_eq!(
            reduced,
            [Color::Rgb(255, 122, 133), Color::Indexed(210), Color::Indexed(9), Color::Reset]
        );
    }
}
