//! Generates the client of etcd with a protobuf compiler written in Rust, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=etcd.proto");
    let builder = tonic_prost_build::configure().build_server(false).build_transport(false);
    Ok(builder.compile_fds(protox::compile(["etcd.proto"], ["."])?)?)
}
