//! What a query gets. Deciding does no I/O.

mod forward;
pub mod transport;

use std::{collections::HashMap, net::IpAddr};

use anyhow::{Context, ensure};
use hickory_proto::{
    op::{Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{DNSClass, Name, RData, Record, RecordType, rdata::SOA},
    serialize::binary::BinDecodable,
};
use mcp_proto::{dial::ListenAddress, names::Hostname, store};

use self::{
    forward::{Forwarder, Question},
    transport::Transport,
};
use crate::{config::listen_address, failure::rejected};

/// In seconds, for absences too: a service that moves or appears is found this soon.
const TTL: u32 = 5;

/// The largest datagram that crosses any path unfragmented.
const LARGEST_DATAGRAM: u16 = 1232;

pub struct Zone {
    pub address: ListenAddress,
    pub forwarder: Forwarder,
    origin: Name,
    soa: Record,
    /// Every name that exists, which includes those that only have names below them. `Name` ignores case.
    names: HashMap<Name, Vec<IpAddr>>,
}

pub enum Verdict {
    Ignore,
    Answer(Vec<u8>),
    Forward(Question),
}

fn absolute(text: &str) -> anyhow::Result<Name> {
    Ok(Name::from_ascii(format!("{}.", text.parse::<Hostname>()?))?)
}

/// Whether a container may mean a component by it. A refusal sends its resolver on to the engine's server,
/// where an upstream's "no such name" would end the search.
fn is_the_engines(name: &Name) -> bool {
    let mut labels = name.iter().rev();
    match (labels.next(), labels.next()) {
        (Some(last), Some(before)) => {
            last.eq_ignore_ascii_case(b"podman") && before.eq_ignore_ascii_case(b"dns")
        }
        (only, _) => only.is_some(),
    }
}

impl Zone {
    pub fn parse(wire: store::Zone) -> anyhow::Result<Self> {
        let (address, origin) = (listen_address(&wire.address)?, absolute(&wire.name)?);
        // Nothing transfers the zone, so only the last number matters.
        let soa = SOA::new(origin.clone(), origin.prepend_label("hostmaster")?, 1, 3600, 600, 86_400, TTL);
        let mut zone = Self {
            address,
            forwarder: Forwarder::parse(&wire, address)?,
            soa: Record::from_rdata(origin.clone(), TTL, RData::SOA(soa)),
            names: HashMap::from([(origin.clone(), Vec::new())]),
            origin,
        };
        for record in &wire.records {
            if let Err(error) = zone.add(record) {
                rejected(&record.name, &error);
            }
        }
        Ok(zone)
    }

    fn add(&mut self, record: &store::ZoneRecord) -> anyhow::Result<()> {
        let mut name = absolute(&record.name)?;
        ensure!(self.origin.zone_of(&name), "the name is outside the zone");
        let parse = |text: &String| text.parse().with_context(|| format!("{text:?} is not an IP address"));
        let parsed: Vec<IpAddr> = record.addresses.iter().map(parse).collect::<Result<_, _>>()?;
        let addresses = self.names.entry(name.clone()).or_default();
        for address in parsed {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        while name.num_labels() > self.origin.num_labels() {
            name = name.base_name();
            self.names.entry(name.clone()).or_default();
        }
        Ok(())
    }

    pub fn judge(&self, bytes: &[u8], client: IpAddr, transport: Transport) -> Verdict {
        // Answering an answer could start an endless exchange.
        let header = Header::from_bytes(bytes).ok().map(|header| header.metadata);
        let Some(asked) = header.filter(|asked| asked.message_type == MessageType::Query) else {
            return Verdict::Ignore;
        };
        let mut reply = Message::response(asked.id, asked.op_code);
        reply.metadata = Metadata::response_from_request(&asked);
        reply.metadata.recursion_available = self.forwarder.serves(client);
        let Ok(request) = Message::from_vec(bytes) else {
            reply.metadata.response_code = ResponseCode::FormErr;
            return reply.to_vec().map_or(Verdict::Ignore, Verdict::Answer);
        };
        if request.edns.is_some() {
            reply.edns.insert(Edns::new()).set_max_payload(LARGEST_DATAGRAM);
        }
        reply.queries.extend(request.queries.first().cloned());

        let is_transfer = |query: &Query| matches!(query.query_type, RecordType::AXFR | RecordType::IXFR);
        reply.metadata.response_code = match &request.queries[..] {
            _ if asked.op_code != OpCode::Query => ResponseCode::NotImp,
            _ if request.version() != 0 => ResponseCode::BADVERS,
            [query] if query.query_class != DNSClass::IN || is_transfer(query) => ResponseCode::Refused,
            [query] if self.origin.zone_of(&query.name) => self.look_up(query, &mut reply),
            [query] if is_the_engines(&query.name) => ResponseCode::Refused,
            [_] if reply.metadata.recursion_available => {
                reply.metadata.response_code = ResponseCode::ServFail;
                let question = |failure| Verdict::Forward(self.forwarder.question(bytes, transport, failure));
                return reply.to_vec().map_or(Verdict::Ignore, question);
            }
            [_] => ResponseCode::Refused,
            _ => ResponseCode::FormErr,
        };
        let room = match transport {
            Transport::Udp => request.max_payload().min(LARGEST_DATAGRAM),
            Transport::Tcp => u16::MAX,
        };
        let whole = reply.to_vec().ok().filter(|whole| whole.len() <= room.into());
        whole.or_else(|| reply.truncate().to_vec().ok()).map_or(Verdict::Ignore, Verdict::Answer)
    }

    fn look_up(&self, query: &Query, reply: &mut Message) -> ResponseCode {
        reply.metadata.authoritative = true;
        let addresses = self.names.get(&query.name);
        let records = addresses.into_iter().flatten().map(|address| match *address {
            IpAddr::V4(address) => RData::A(address.into()),
            IpAddr::V6(address) => RData::AAAA(address.into()),
        });
        let soa = (query.name == self.origin).then(|| self.soa.data.clone());
        let wanted =
            |data: &RData| query.query_type == RecordType::ANY || query.query_type == data.record_type();
        // The name as it was asked, since some resolvers check its case.
        let answers = records.chain(soa).filter(wanted);
        reply.answers.extend(answers.map(|data| Record::from_rdata(query.name.clone(), TTL, data)));
        if reply.answers.is_empty() {
            reply.authorities.push(self.soa.clone());
        }
        if addresses.is_some() { ResponseCode::NoError } else { ResponseCode::NXDomain }
    }
}
