//! The build's flags ask rustc for partial RELRO, so only the linker's keeps it full.

use std::process::Command;

use mcp_testkit::{program, run};

#[test]
fn each_program_is_position_independent_with_full_relro() {
    for name in ["mcp", "mcp-console", "mcp-master", "mcp-agent", "mcp-proxy"] {
        let mut readelf = Command::new("readelf");
        let headers =
            run(readelf.args(["--segments", "--dynamic"]).arg(program(name)).env("LC_ALL", "C")).ok();
        for sign in ["GNU_RELRO", "BIND_NOW", " PIE"] {
            assert!(headers.contains(sign), "{name} lacks {sign}:\n{headers}");
        }
    }
}
