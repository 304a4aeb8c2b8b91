//! The real proxy in this process, configured through its socket, with real TLS and backends on loopback.

mod backends;
mod certificates;
mod clients;
mod control;
mod differential;
mod draining;
mod handover;
mod holding;
mod hops;
mod limits;
mod listeners;
mod paths;
mod ports;
mod replicas;
mod requests;
mod rig;
mod rules;
mod stalls;
mod streams;
mod uploads;
mod zone;
