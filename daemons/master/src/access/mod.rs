//! Who belongs to the fleet, and the secrets that it keeps.

pub mod identity;
pub mod masters;
pub mod membership;
pub mod peers;
pub mod secrets;
