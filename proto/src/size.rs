//! Amounts of bytes as people write them: `512MiB`, `1.5G`.

use std::{fmt, str::FromStr};

use crate::BadValue;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = BadValue;

    /// `K`, `KiB` and the like are powers of 1024, as container engines have them. `KB` and the like, of 1000.
    fn from_str(text: &str) -> Result<Self, BadValue> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let factor = || match unit.as_bytes() {
            [] | [b'b'] => Some(1.0),
            [prefix, rest @ ..] => {
                let base: f64 = [(&b""[..], 1024.0), (b"ib", 1024.0), (b"b", 1000.0)]
                    .into_iter()
                    .find(|(it, _)| *it == rest)?
                    .1;
                Some(base.powi(b"kmgtp".iter().position(|known| known == prefix)? as i32 + 1))
            }
        };
        let bytes = number.trim().parse::<f64>().ok().zip(factor()).map(|(number, factor)| number * factor);
        let bytes = bytes.filter(|bytes| (0.0..i64::MAX as f64).contains(bytes));
        bytes
            .map(|bytes| Self(bytes as u64))
            .ok_or_else(|| BadValue(format!("{text:?} is not a size; write it like \"512MiB\"")))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)];
        let (unit, shift) = units
            .into_iter()
            .find(|(_, shift)| self.0 > 0 && self.0.trailing_zeros() >= *shift)
            .unwrap_or(("B", 0));
        write!(f, "{}{unit}", self.0 >> shift)
    }
}

crate::serde_as_text!(Size);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_back_what_they_print() {
        for (text, bytes) in [("256MiB", 256 << 20), ("1.5 g", 3 << 29), ("2kB", 2000), ("0", 0), ("7b", 7)] {
            assert_eq!((text.parse(), Size(bytes).to_string().parse()), (Ok(Size(bytes)), Ok(Size(bytes))));
        }
        for bad in ["", "MiB", "-1G", "1X", "1e3", "99999999P"] {
            assert!(bad.parse::<Size>().is_err(), "{bad}");
        }
    }
}
