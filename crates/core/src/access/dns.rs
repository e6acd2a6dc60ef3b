//! The DNS messages of a policy's forwarder. Of a container's query, only the name and the type go upstream.

use std::net::IpAddr;

use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};

pub use hickory_proto::op::ResponseCode;

/// What crosses any path without fragments.
const MAX_DATAGRAM: u16 = 1232;
const MAX_CHAIN: usize = 16;

/// A name as rules have it. Any other byte becomes `?`, so that a dot inside a label cannot pass for its end.
fn text(name: &Name) -> String {
    let plain = |byte: &u8| {
        if byte.is_ascii_alphanumeric() || b"-_".contains(byte) { byte.to_ascii_lowercase().into() } else { '?' }
    };
    name.iter().map(|label| label.iter().map(plain).collect::<String>()).collect::<Vec<_>>().join(".")
}

pub struct Question {
    pub name: String,
    request: Message,
}

pub struct Answer {
    /// The names that the question's is an alias of.
    pub aliases: Vec<String>,
    /// Those of the last of these names, never IPv4-mapped.
    pub addresses: Vec<IpAddr>,
    message: Message,
}

impl Answer {
    pub fn is_truncated(&self) -> bool {
        self.message.metadata.truncation
    }
}

impl Question {
    /// `None` unless it is one ordinary question.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let request = Message::from_vec(bytes).ok()?;
        let is_query = request.metadata.message_type == MessageType::Query && request.metadata.op_code == OpCode::Query;
        let [query] = &request.queries[..] else { return None };
        let name = (is_query && query.query_class == DNSClass::IN).then(|| text(&query.name))?;
        Some(Self { name, request })
    }

    fn query(&self) -> &Query {
        &self.request.queries[0]
    }

    fn edns() -> Edns {
        let mut edns = Edns::new();
        edns.set_max_payload(MAX_DATAGRAM);
        edns
    }

    /// The query for the upstream server. `id` must be random.
    pub fn upstream(&self, id: u16) -> Vec<u8> {
        let mut message = Message::new(id, MessageType::Query, OpCode::Query);
        message.metadata.recursion_desired = true;
        message
            .add_query(Query::query(self.query().name.to_lowercase(), self.query().query_type))
            .set_edns(Self::edns());
        message.to_vec().unwrap_or_default()
    }

    /// Reads the upstream server's reply, if these bytes are that.
    pub fn answer(&self, id: u16, bytes: &[u8]) -> Option<Answer> {
        let message = Message::from_vec(bytes).ok()?;
        let is_reply = message.metadata.message_type == MessageType::Response && message.metadata.id == id;
        let is_ours = |query: &Query| query.name == self.query().name && query.query_type == self.query().query_type;
        if !is_reply || !message.queries.iter().all(is_ours) {
            return None;
        }
        let (mut name, mut aliases) = (&self.query().name, Vec::new());
        let target = |name: &Name| {
            message.answers.iter().find_map(|record| match &record.data {
                RData::CNAME(target) if record.name == *name => Some(&target.0),
                _ => None,
            })
        };
        while let Some(next) = target(name).filter(|_| aliases.len() < MAX_CHAIN) {
            aliases.push(text(next));
            name = next;
        }
        let addresses =
            message.answers.iter().filter(|record| record.name == *name).filter_map(|record| record.data.ip_addr());
        Some(Answer { aliases, addresses: addresses.map(|address| address.to_canonical()).collect(), message })
    }

    fn encode(&self, code: ResponseCode, [answers, authorities]: [Vec<Record>; 2], is_stream: bool) -> Vec<u8> {
        let mut reply = Message::error_msg(self.request.metadata.id, OpCode::Query, code);
        reply.metadata.recursion_desired = self.request.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        (reply.queries, reply.answers, reply.authorities) = (self.request.queries.clone(), answers, authorities);
        reply.edns = self.request.edns.as_ref().map(|_| Self::edns());
        let room = if is_stream { u16::MAX } else { self.request.max_payload().min(MAX_DATAGRAM) };
        let whole = reply.to_vec().ok().filter(|bytes| bytes.len() <= room.into());
        whole.or_else(|| reply.truncate().to_vec().ok()).unwrap_or_default()
    }

    /// The reply that passes the upstream server's on.
    pub fn relay(&self, Answer { message, .. }: Answer, is_stream: bool) -> Vec<u8> {
        self.encode(message.metadata.response_code, [message.answers, message.authorities], is_stream)
    }

    pub fn fail(&self, code: ResponseCode) -> Vec<u8> {
        self.encode(code, Default::default(), false)
    }

    /// The reply for a container's name, which has these addresses.
    pub fn reply_with(&self, addresses: &[IpAddr], is_stream: bool) -> Vec<u8> {
        let data = addresses.iter().map(|&address| RData::from(address));
        let wanted = data.filter(|data| data.record_type() == self.query().query_type);
        let records = wanted.map(|data| Record::from_rdata(self.query().name.clone(), 0, data)).collect();
        self.encode(ResponseCode::NoError, [records, Vec::new()], is_stream)
    }

    /// The address whose name it asks for, if it is such a question.
    pub fn reversed(&self) -> Option<IpAddr> {
        let range = self.query().name.parse_arpa_name().ok().filter(|_| self.query().query_type == RecordType::PTR)?;
        (range.prefix_len() == range.max_prefix_len()).then(|| range.addr())
    }

    /// The reply to that.
    pub fn reply_with_name(&self, name: &str) -> Vec<u8> {
        let data = Name::from_ascii(format!("{name}.")).map(|name| RData::PTR(hickory_proto::rr::rdata::PTR(name)));
        let records = data.into_iter().map(|data| Record::from_rdata(self.query().name.clone(), 0, data)).collect();
        self.encode(ResponseCode::NoError, [records, Vec::new()], false)
    }
}
