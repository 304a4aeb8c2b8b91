//! The real proxy in this process, configured through its socket, with real TLS and backends on loopback.

mod backends;
mod certificates;
mod control;
mod draining;
mod holding;
mod hops;
mod limits;
mod listeners;
mod replicas;
mod requests;
mod rig;
mod streams;
mod zone;
