//! Publishing services: their names in the zone, their public routes, and the certificates for both.

pub mod diagnose;
pub mod manual;
pub mod mcns;
pub mod public_dns;
pub mod publish;
pub mod rules;
