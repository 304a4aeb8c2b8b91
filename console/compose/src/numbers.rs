//! Numbers without quotes, which compose reads as YAML 1.1 does.

/// As Go reads and prints it.
pub fn respelled(typed: &str) -> Option<String> {
    let digits = typed.replace('_', "").to_ascii_lowercase();
    let unsigned = digits.strip_prefix(['+', '-']).unwrap_or(&digits);
    if typed.starts_with('_') || !unsigned.starts_with(|it: char| it.is_ascii_digit() || it == '.') {
        return None;
    }
    let (radix, rest) = [(16, "0x"), (8, "0o"), (2, "0b"), (8, "0")]
        .into_iter()
        .find_map(|(radix, prefix)| Some((radix, unsigned.strip_prefix(prefix)?)))
        .unwrap_or((10, unsigned));
    if let Some(whole) = u64::from_str_radix(rest, radix).ok().filter(|_| !rest.starts_with('+')) {
        return Some(format!("{}{whole}", if digits.starts_with('-') { "-" } else { "" }));
    }
    let real = digits.parse::<f64>().ok().filter(|real| real.is_finite())?;
    let scientific = format!("{real:e}");
    let (mantissa, exponent) = scientific.split_once('e')?;
    let exponent: i32 = exponent.parse().ok()?;
    Some(if (-4..6).contains(&exponent) { real.to_string() } else { format!("{mantissa}e{exponent:+03}") })
}
