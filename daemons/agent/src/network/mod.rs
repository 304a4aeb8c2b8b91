//! The fleet's own private network, on WireGuard.
//!
//! `mcp-agent network` runs in a unit of its own, which alone may change interfaces. It needs neither the agent nor the
//! master: the agent only leaves it the peer table, and reads its report.

mod device;
pub mod files;
mod firewall;
pub mod keeper;
mod paths;
