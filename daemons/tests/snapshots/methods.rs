//! `[snapshot] method`.

use std::{
    convert::Infallible,
    fs::{self, File, Permissions},
    io::Read,
    os::unix::fs::PermissionsExt,
    sync::Arc,
};

use http_body_util::{BodyExt, Full};
use hyper::{
    HeaderMap, Request, Response, body::Bytes, header::HeaderValue, server::conn::http2, service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use mcp_testkit::{Fleet, until_eq};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{deploy_app, newest_archive, snapshots, text};
use crate::IDLE;

/// A file of the newest snapshot.
fn archived(fleet: &Fleet, name: &str) -> Option<Vec<u8>> {
    let mut tar = tar::Archive::new(zstd::Decoder::new(File::open(newest_archive(fleet)).unwrap()).unwrap());
    let mut entry = tar.entries().unwrap().flatten().find(|entry| entry.path_bytes() == name.as_bytes())?;
    let mut contents = Vec::new();
    entry.read_to_end(&mut contents).unwrap();
    Some(contents)
}

#[test]
fn each_method_prepares_the_data_and_a_failed_hook_fails_the_snapshot() {
    let fleet = Fleet::of_processes();
    let program = fleet.home().join("app");
    fs::write(&program, "#!/bin/sh\nprintf \"$WHO $1\" > dump").unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
    let script = "trap 'printf stopped > state; exit 0' TERM; printf running > state; while :; do sleep 600 & wait; done";
    let variables = format!("env = ['WHO=side', 'PATH={}:/usr/bin:/bin']\n", fleet.home().display());
    let side = fleet.component("side", IDLE) + &variables;
    let with = |keys: &str| deploy_app(&fleet, script, &format!("{side}[snapshot]\n{keys}"));
    let snapshot = || fleet.mcp(&["snapshot", "app"]);

    let folder = with("method = 'live'");
    fs::write(folder.join("PG_VERSION"), "17").unwrap();
    fs::write(folder.join("bad.db"), "SQLite format 3\0".repeat(99)).unwrap();
    fs::write(folder.join("bad.db-wal"), "log").unwrap();
    let warned = snapshot().stderr;
    assert!(warned.contains("PostgreSQL") && warned.contains("could not copy bad.db"), "{warned}");
    assert_eq!(archived(&fleet, "bad.db").unwrap(), fs::read(folder.join("bad.db")).unwrap());
    assert_eq!(text(&folder, "bad.db-wal"), "log");
    fs::remove_file(folder.join("bad.db")).unwrap();

    with("method = 'stop'");
    until_eq(|| text(&folder, "state"), "running");
    assert!(!snapshot().stderr.contains("warning"));
    assert_eq!(archived(&fleet, "state").unwrap(), b"stopped");
    until_eq(|| text(&folder, "state"), "running");

    with("method = 'exec: printf \"by ${WHO:-main}\" > dump'");
    snapshot().ok();
    assert_eq!(archived(&fleet, "dump").unwrap(), b"by main");
    assert_eq!(snapshots(&fleet)[0]["method"], "exec");
    with("method = 'cli'\ncomponent = 'side'");
    snapshot().ok();
    assert_eq!(archived(&fleet, "dump").unwrap(), b"side snapshot");

    with("method = 'exec: cat; echo no room >&2; exit 3'");
    snapshot().fails_with("hook failed in app/main: it exited with 3\n  | no room");
    for hook in ["false | gzip > dump", "false; echo done"] {
        with(&format!("method = 'exec: {hook}'"));
        snapshot().fails_with("hook failed in app/main");
    }
    assert_eq!(snapshots(&fleet).len(), 4);
    fleet.mcp(&["stop", "app"]).ok();
    assert!(snapshot().ok().contains("skipped, since app/main is not running"));
}

async fn answer<B>(
    request: Request<B>,
) -> Result<Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>, Infallible> {
    let (status, reply): (_, &'static [u8]) = match request.uri().path() {
        "/app.v1.Admin/Snapshot" => ("0", b"\0\0\0\0\x05\x08\x01\x1a\x01p"),
        "/other.Keeper/Save" => ("0", b"\0\0\0\0\x06\x12\x04busy"),
        _ => ("12", b""),
    };
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), HeaderValue::from_static(status))]);
    let body = Full::new(Bytes::from(reply)).with_trailers(std::future::ready(Some(Ok(trailers))));
    Ok(Response::builder().header("content-type", "application/grpc").body(body).unwrap())
}

/// Answers on a port of its own, which it returns.
async fn serve(has_tls: bool) -> u16 {
    let made = rcgen::generate_simple_self_signed(["app.test".to_owned()]).unwrap();
    let key = PrivateKeyDer::try_from(made.signing_key.serialize_der()).unwrap();
    let config = ServerConfig::builder_with_provider(mcp_proto::tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key);
    let tls = TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            let (http, service) = (http2::Builder::new(TokioExecutor::new()), service_fn(answer));
            if !has_tls {
                tokio::spawn(http.serve_connection(TokioIo::new(tcp), service));
            } else if let Ok(stream) = tls.accept(tcp).await {
                tokio::spawn(http.serve_connection(TokioIo::new(stream), service));
            }
        }
    });
    port
}

#[tokio::test(flavor = "multi_thread")]
async fn the_grpc_method_calls_the_service_with_or_without_tls() {
    let (fleet, plain, secure) = (Fleet::of_processes(), serve(false).await, serve(true).await);
    let snapshot = |mode: &str, port: u16, keys: &str| {
        let route = format!("routes = [{{ port = 8443, mode = '{mode}', container_port = {port} }}]");
        deploy_app(&fleet, IDLE, &format!("{route}\n[snapshot]\nmethod = 'grpc'\n{keys}"));
        fleet.mcp(&["snapshot", "app"])
    };
    assert!(snapshot("l4", secure, "").ok().contains("hook: ok: ran in app/main"));
    snapshot("l7", plain, "grpc_method = 'other.Keeper/Save'").fails_with("with a failure\n  | busy");
    snapshot("l7", plain, "grpc_method = 'other.Keeper/Typo'")
        .fails_with("it has no method other.Keeper/Typo");
}
