use std::net::{Ipv4Addr, SocketAddr};

use hickory_proto::{
    op::{Edns, Message, Query, ResponseCode},
    rr::{Name, RData, Record, RecordType},
};
use mcp_proto::store::{ProxyTable, Zone, ZoneRecord};
use tokio::net::UdpSocket;

use super::rig::*;
use crate::zone::transport::{read_framed, write_framed};

fn record(name: &str, addresses: &[&str]) -> ZoneRecord {
    ZoneRecord { name: name.into(), addresses: addresses.iter().map(ToString::to_string).collect() }
}

fn zone(rig: &Rig) -> Zone {
    Zone {
        address: rig.address.to_string(),
        name: "svc.test".into(),
        records: vec![
            record("web.wiki.svc.test", &["100.64.0.1", "100.64.0.2", "fd00::1"]),
            record("x", &["y"]),
        ],
        forward_for: vec![],
        // Never none, which would mean the machine's.
        upstreams: vec![free_address().to_string()],
    }
}

async fn serve(rig: &Rig, zone: Zone) -> String {
    rig.set(ProxyTable { zone: Some(zone), ..table(vec![]) }).await.dns_error
}

fn query(name: &str, kind: RecordType) -> Message {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    query
}

async fn over_udp(visitor: &Visitor, datagrams: &[&[u8]]) -> Message {
    let socket = UdpSocket::bind((visitor.from, 0)).await.unwrap();
    for datagram in datagrams {
        socket.send_to(datagram, visitor.to).await.unwrap();
    }
    let mut answer = Vec::with_capacity(4096);
    soon(socket.recv_buf(&mut answer)).await.unwrap();
    Message::from_vec(&answer).unwrap()
}

/// The answers over UDP and over TCP.
async fn ask(visitor: &Visitor, query: Message) -> [Message; 2] {
    let bytes = query.to_vec().unwrap();
    let mut tcp = visitor.tcp().await.unwrap();
    write_framed(&mut tcp, &bytes).await.unwrap();
    let over_tcp = Message::from_vec(&soon(read_framed(&mut tcp)).await.unwrap()).unwrap();
    let answers = [over_udp(visitor, &[&bytes]).await, over_tcp];
    assert!(answers.iter().all(|answer| answer.id == query.id && answer.queries == query.queries));
    answers
}

fn data(answer: &Message) -> Vec<String> {
    answer.answers.iter().map(|record| record.data.to_string()).collect()
}

/// Gives 192.0.2.1 for every name.
async fn upstream() -> SocketAddr {
    fn answer(query: &[u8]) -> Vec<u8> {
        let mut message = Message::from_vec(query).unwrap().into_response();
        let address = RData::A(Ipv4Addr::new(192, 0, 2, 1).into());
        message.add_answer(Record::from_rdata(message.queries[0].name.clone(), 60, address));
        message.to_vec().unwrap()
    }
    let address = tcp_backend(|mut tcp, _| async move {
        let query = read_framed(&mut tcp).await.unwrap();
        write_framed(&mut tcp, &answer(&query)).await.unwrap();
    })
    .await;
    let socket = UdpSocket::bind(address).await.unwrap();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query).await {
            socket.send_to(&answer(&query[..length]), client).await.unwrap();
        }
    });
    address
}

#[tokio::test]
async fn names_resolve_with_authority_in_any_case_and_follow_the_table() {
    let rig = Rig::start();
    assert_eq!(serve(&rig, zone(&rig)).await, "");
    for answer in ask(&rig.visitor(), query("WEB.wiki.Svc.test.", RecordType::A)).await {
        assert_eq!(data(&answer), ["100.64.0.1", "100.64.0.2"]);
        assert!(answer.authoritative && !answer.recursion_available);
        assert_eq!(
            (answer.answers[0].name.to_ascii().as_str(), answer.answers[0].ttl),
            ("WEB.wiki.Svc.test.", 5)
        );
    }
    serve(&rig, Zone { records: vec![record("web.wiki.svc.test", &["fd00::2"])], ..zone(&rig) }).await;
    for answer in ask(&rig.visitor(), query("web.wiki.svc.test.", RecordType::AAAA)).await {
        assert_eq!(data(&answer), ["fd00::2"]);
    }
}

#[tokio::test]
async fn a_missing_name_and_a_missing_type_are_told_apart() {
    let rig = Rig::start();
    serve(&rig, zone(&rig)).await;
    for (name, kind, code) in [
        ("gone.svc.test.", RecordType::A, ResponseCode::NXDomain),
        ("web.wiki.svc.test.", RecordType::MX, ResponseCode::NoError),
        ("wiki.svc.test.", RecordType::A, ResponseCode::NoError),
        ("svc.test.", RecordType::A, ResponseCode::NoError),
    ] {
        for answer in ask(&rig.visitor(), query(name, kind)).await {
            assert_eq!((answer.response_code, answer.answers.len()), (code, 0), "{name}");
            assert_eq!(answer.authorities[0].record_type(), RecordType::SOA);
        }
    }
    let [apex, _] = ask(&rig.visitor(), query("svc.test.", RecordType::SOA)).await;
    assert_eq!(apex.answers[0].record_type(), RecordType::SOA);
}

#[tokio::test]
async fn an_answer_too_large_for_a_datagram_is_whole_over_tcp() {
    let rig = Rig::start();
    let addresses = (0..50).map(|host| format!("100.64.0.{host}")).collect();
    serve(&rig, Zone { records: vec![ZoneRecord { name: "big.svc.test".into(), addresses }], ..zone(&rig) })
        .await;
    let mut big = query("big.svc.test.", RecordType::A);
    let [udp, tcp] = ask(&rig.visitor(), big.clone()).await;
    assert_eq!((udp.truncation, tcp.truncation, tcp.answers.len()), (true, false, 50));
    big.edns.insert(Edns::new()).set_max_payload(1232);
    assert_eq!(ask(&rig.visitor(), big).await[0].answers.len(), 50);
}

#[tokio::test]
async fn other_names_are_forwarded_for_listed_clients_alone() {
    let rig = Rig::start();
    let (container, stranger) = (rig.visitor(), rig.visitor());
    let upstreams = [free_address(), upstream().await].map(|address| address.to_string()).into();
    serve(&rig, Zone { forward_for: vec![format!("{}/32", container.from)], upstreams, ..zone(&rig) }).await;
    for answer in ask(&container, query("notsvc.test.", RecordType::A)).await {
        assert_eq!(data(&answer), ["192.0.2.1"]);
    }
    for answer in ask(&container, query("gone.svc.test.", RecordType::A)).await {
        assert_eq!(answer.response_code, ResponseCode::NXDomain);
    }
    for answer in ask(&stranger, query("notsvc.test.", RecordType::A)).await {
        assert_eq!((answer.response_code, answer.answers.len()), (ResponseCode::Refused, 0));
    }
}

#[tokio::test]
async fn names_that_the_engine_may_know_are_refused_so_that_it_is_asked_next() {
    let rig = Rig::start();
    let (forward_for, upstreams) = (vec!["127.0.0.0/8".into()], vec![upstream().await.to_string()]);
    serve(&rig, Zone { forward_for, upstreams, ..zone(&rig) }).await;
    for (names, code) in [
        (["db.", "db.dns.podman.", "a.DB.Dns.Podman."], ResponseCode::Refused),
        (["db.podman.", "dns.podman.test.", "."], ResponseCode::NoError),
    ] {
        for name in names {
            for answer in ask(&rig.visitor(), query(name, RecordType::A)).await {
                assert_eq!(answer.response_code, code, "{name}");
            }
        }
    }
}

#[tokio::test]
async fn the_proxy_never_forwards_to_itself() {
    let rig = Rig::start();
    let (forward_for, upstreams) = (vec!["127.0.0.0/8".into()], vec![rig.address.to_string()]);
    serve(&rig, Zone { forward_for, upstreams, ..zone(&rig) }).await;
    for answer in ask(&rig.visitor(), query("example.test.", RecordType::A)).await {
        assert_eq!(answer.response_code, ResponseCode::ServFail);
    }
    assert!(rig.log().contains("other than the proxy itself"), "{}", rig.log());
}

#[tokio::test]
async fn rubbish_and_answers_get_no_answer_and_a_broken_query_gets_an_error() {
    let rig = Rig::start();
    serve(&rig, zone(&rig)).await;
    let good = query("svc.test.", RecordType::A);
    let (answer, query) = (good.clone().into_response().to_vec().unwrap(), good.to_vec().unwrap());
    let first = over_udp(&rig.visitor(), &[b"x", &answer, &query[..query.len() - 3]]).await;
    assert_eq!(first.response_code, ResponseCode::FormErr);
}

#[tokio::test]
async fn a_failed_bind_is_the_dns_error_until_it_mends_itself() {
    let rig = Rig::start();
    let squatter = UdpSocket::bind(rig.address).await.unwrap();
    assert!(serve(&rig, zone(&rig)).await.contains("in use"));
    drop(squatter);
    until(async || rig.status().await.dns_error.is_empty()).await;
    assert!(ask(&rig.visitor(), query("svc.test.", RecordType::SOA)).await[0].authoritative);
    assert!(
        serve(&rig, Zone { name: "no name".into(), ..zone(&rig) }).await.contains("not a valid hostname")
    );
}
