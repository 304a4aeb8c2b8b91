//! Amounts of bytes as people write them: `512MiB`, `1.5G`.

use std::{fmt, str::FromStr};

use crate::BadValue;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = BadValue;

    /// `K`, `Ki` and `KiB` are powers of 1024, as container engines have them. `KB` and the like, of 1000.
    fn from_str(text: &str) -> Result<Self, BadValue> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let bytes = factor(unit).and_then(|factor| times(number.trim(), factor));
        bytes
            .and_then(|bytes| i64::try_from(bytes).ok())
            .map(|bytes| Self(bytes.unsigned_abs()))
            .ok_or_else(|| BadValue(format!("{text:?} is not a size; write it like \"512MiB\"")))
    }
}

fn factor(unit: &str) -> Option<u128> {
    let (prefix, base): (_, u128) = match unit.as_bytes() {
        [] | [b'b'] => return Some(1),
        [prefix] | [prefix, b'i'] | [prefix, b'i', b'b'] => (prefix, 1024),
        [prefix, b'b'] => (prefix, 1000),
        _ => return None,
    };
    Some(base.pow(b"kmgtp".iter().position(|known| known == prefix)? as u32 + 1))
}

/// In whole numbers, since floating point would be a byte out now and then.
fn times(decimal: &str, factor: u128) -> Option<u128> {
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let digits =
        Some([whole, fraction].concat()).filter(|it| it.bytes().all(|byte| byte.is_ascii_digit()))?;
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some(digits.parse::<u128>().ok()?.checked_mul(factor)? / scale)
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
