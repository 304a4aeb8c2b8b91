//! Generates the gRPC code with a protobuf compiler written in Rust, so that no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PUBLIC: [&str; 8] = [
    "mcp/v1/master.proto",
    "mcp/v1/masters.proto",
    "mcp/v1/agent.proto",
    "mcp/v1/containers.proto",
    "mcp/v1/files.proto",
    "mcp/v1/history.proto",
    "mcp/v1/images.proto",
    "mcp/v1/snapshots.proto",
];
const PRIVATE: [&str; 4] = [
    "mcp/internal/v1/data.proto",
    "mcp/internal/v1/masters.proto",
    "mcp/internal/v1/node.proto",
    "mcp/internal/v1/proxy.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=mcp");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("public.bin"), protox::compile(PUBLIC, ["."])?.encode_to_vec())?;

    let everything = protox::compile(PUBLIC.iter().chain(&PRIVATE), ["."])?;
    fs::write(out.join("all.bin"), everything.encode_to_vec())?;
    tonic_prost_build::configure()
        .btree_map(".")
        // Whole folders pass through these, and `Bytes` is handed on without a copy.
        .bytes(".mcp.internal.v1.ArchivePiece.data")
        .bytes(".mcp.internal.v1.UnpackInput.data")
        .bytes(".mcp.internal.v1.RepositoryFile.contents")
        .boxed(".mcp.v1.ComponentInfo.job")
        .boxed(".mcp.internal.v1.ServiceReport.schedules")
        .boxed(".mcp.internal.v1.ServiceReport.direct")
        .boxed(".mcp.store.v1.Assignment.direct")
        .skip_debug([".mcp.v1.SetSecretRequest", ".mcp.store.v1.Secret"])
        .build_transport(false)
        .compile_fds(everything)?;
    Ok(())
}
