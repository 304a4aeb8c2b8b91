//! Records kept in MCNS, against a stand-in for its REST API.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fs,
    path::Path,
    sync::{Arc, Mutex},
};

use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use mcp_proto::tls;
use mcp_testkit::Fleet;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::visitor::{Authority, INTERNAL, ip, reconfigure, web};

#[derive(Default)]
struct Records {
    /// By id, the addresses of the name `app`.
    values: BTreeMap<u64, String>,
    writes: Vec<String>,
    is_down: bool,
}

async fn answer(
    records: Arc<Mutex<Records>>,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    let (head, body) = request.into_parts();
    let body: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
    let mut records = records.lock().unwrap();
    let rest = head
        .uri
        .path_and_query()
        .unwrap()
        .as_str()
        .strip_prefix("/v1/zones/svc.mcp.metacircular.net/records")
        .unwrap();
    let id = rest.strip_prefix('/').map(|id| id.parse::<u64>().unwrap());
    let (status, reply) = match (head.method.as_str(), id) {
        _ if records.is_down || head.headers["authorization"] != "Bearer sesame" => {
            (503, json!({ "error": "closed" }))
        }
        ("GET", None) => {
            assert_eq!(rest, "?name=app&type=A");
            let listed = records.values.iter().map(
                |(id, value)| json!({ "ID": id, "Name": "app", "Type": "A", "Value": value, "TTL": 300 }),
            );
            (200, json!({ "records": Some(listed.collect::<Vec<_>>()).filter(|listed| !listed.is_empty()) }))
        }
        ("POST", None) | ("PUT", Some(_)) => {
            assert_eq!(
                (&body["name"], &body["type"], &body["ttl"]),
                (&json!("app"), &json!("A"), &json!(300))
            );
            records.values.insert(id.unwrap_or(7), body["value"].as_str().unwrap().into());
            (if id.is_some() { 200 } else { 201 }, json!({}))
        }
        ("DELETE", Some(id)) => (records.values.remove(&id).map_or(404, |_| 200), json!({})),
        _ => (405, json!({})),
    };
    if head.method != "GET" && status < 300 {
        records.writes.push(format!("{} {rest}", head.method));
    }
    Ok(Response::builder().status(status).body(reply.to_string()).unwrap())
}

async fn serve(listener: TcpListener, [chain, key]: [String; 2], records: Arc<Mutex<Records>>) {
    let (chain, key) =
        (tls::read_certificates(Path::new(&chain)).unwrap(), tls::read_key(Path::new(&key)).unwrap());
    let config = rustls::ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    loop {
        let (stream, records) =
            (acceptor.accept(listener.accept().await.unwrap().0).await.unwrap(), records.clone());
        tokio::spawn(
            http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service_fn(move |it| answer(records.clone(), it))),
        );
    }
}

#[test]
fn records_are_made_equal_to_the_services_addresses_and_a_failure_fails_the_deploy() {
    let (runtime, mut fleet) = (tokio::runtime::Runtime::new().unwrap(), Fleet::of_processes());
    let (root, token) = (fleet.home().join("mcns-ca.pem"), fleet.home().join("mcns-token"));
    fs::write(&token, "sesame\n").unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let section = format!(
        "\n[mcns]\nserver_url = 'https://{}/'\nca_cert = {root:?}\ntoken_path = {token:?}\n",
        listener.local_addr().unwrap()
    );
    let records = Arc::new(Mutex::new(Records::default()));
    runtime.spawn(serve(
        listener,
        Authority::new(&root).issue(fleet.home(), "127.0.0.1", 2999),
        records.clone(),
    ));
    reconfigure(&mut fleet, "master", |config| config + &section);

    let hub = ip(&fleet, "hub").to_owned();
    let after = |verb: &str| {
        fleet.mcp(&[verb, "app"]).ok();
        let mut records = records.lock().unwrap();
        (std::mem::take(&mut records.writes), records.values.values().cloned().collect::<Vec<_>>())
    };
    fleet.define("app", &(web("app") + INTERNAL));
    assert_eq!(after("deploy"), (vec!["POST ".into()], vec![hub.clone()]));
    assert_eq!(fleet.mcp(&["dns", "--json"]).json()[0]["name"], "app.svc.mcp.metacircular.net");
    assert_eq!(after("deploy"), (vec![], vec![hub.clone()]));

    records.lock().unwrap().values = [(1, "192.0.2.1".into()), (2, "192.0.2.2".into())].into();
    assert_eq!(after("deploy"), (vec!["PUT /2".into(), "DELETE /1".into()], vec![hub]));

    records.lock().unwrap().is_down = true;
    let failed = fleet.mcp(&["deploy", "app"]).fails_with("in MCNS: it answered GET with 503");
    assert!(failed.stdout.contains("deploy: ok\ndns: failed"), "{failed:?}");

    records.lock().unwrap().is_down = false;
    assert_eq!(after("undeploy"), (vec!["DELETE /2".into()], vec![]));
}
