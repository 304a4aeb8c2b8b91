//! Counts of a route's responses, by status and by delay.

use std::sync::atomic::AtomicU64;

pub const CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];
/// The upper bounds of the histogram's buckets, in seconds.
pub const BOUNDS: [f64; 9] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

/// The responses of one route.
#[derive(Default)]
pub struct Responses {
    pub by_class: [AtomicU64; CLASSES.len()],
    /// The last has those beyond every bound.
    pub by_delay: [AtomicU64; BOUNDS.len() + 1],
    pub microseconds: AtomicU64,
}
