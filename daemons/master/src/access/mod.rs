//! Who belongs to the fleet, and the secrets that it keeps.

pub mod membership;
pub mod secrets;
