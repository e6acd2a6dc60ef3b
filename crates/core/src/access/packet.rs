//! The start of an IP packet, as far as a policy looks at it.

use std::net::{IpAddr, SocketAddr};

use crate::bytes::field;
use crate::ports::Transport;

/// Ports are 0 for other protocols than TCP and UDP. No address is IPv4-mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub protocol: u8,
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Flow {
    pub fn transport(&self) -> Option<Transport> {
        match i32::from(self.protocol) {
            libc::IPPROTO_TCP => Some(Transport::Tcp),
            libc::IPPROTO_UDP => Some(Transport::Udp),
            _ => None,
        }
    }

    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    pub fn protocol_name(&self) -> String {
        match (self.transport(), i32::from(self.protocol)) {
            (Some(transport), _) => transport.name().into(),
            (_, libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6) => "icmp".into(),
            (_, number) => format!("ip-{number}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Of(Flow),
    /// An ICMP error, which the container's kernel sends by itself.
    Error(Flow),
    /// It has no header of its protocol, and is of no use without the first fragment.
    LaterFragment,
}

/// The protocol and the payload of an IPv6 packet, after its extension headers. `None` inside for a later fragment.
fn skip_extensions(mut protocol: u8, mut rest: &[u8]) -> Option<Payload<'_>> {
    loop {
        let length = match i32::from(protocol) {
            libc::IPPROTO_HOPOPTS | libc::IPPROTO_ROUTING | libc::IPPROTO_DSTOPTS => {
                8 * (1 + usize::from(*rest.get(1)?))
            }
            libc::IPPROTO_FRAGMENT if u16::from_be_bytes(field(rest, 2)) >> 3 != 0 => return Some(None),
            libc::IPPROTO_FRAGMENT => 8,
            _ => return Some(Some((protocol, rest))),
        };
        (protocol, rest) = (*rest.first()?, rest.get(length..)?);
    }
}

type Payload<'a> = Option<(u8, &'a [u8])>;

/// The addresses, and what [`skip_extensions`] gives inside.
fn split(bytes: &[u8]) -> Option<([IpAddr; 2], Payload<'_>)> {
    Some(match (bytes.first()? >> 4, usize::from(bytes[0] & 15) * 4) {
        (4, length @ 20..) => {
            let (rest, is_first) = (bytes.get(length..)?, u16::from_be_bytes(field(bytes, 6)) & 0x1fff == 0);
            ([12, 16].map(|at| field::<4>(bytes, at).into()), is_first.then_some((bytes[9], rest)))
        }
        (6, _) => ([8, 24].map(|at| field::<16>(bytes, at).into()), skip_extensions(*bytes.get(6)?, bytes.get(40..)?)?),
        _ => return None,
    })
}

/// Its source and its destination, as they are.
pub fn addresses(bytes: &[u8]) -> Option<[IpAddr; 2]> {
    split(bytes).map(|(ends, _)| ends)
}

/// Whether the packet opens a connection: a TCP SYN, or a datagram that is as long as QUIC's first and has its header.
pub fn opens_connection(bytes: &[u8]) -> bool {
    match split(bytes).and_then(|(_, payload)| payload).map(|(protocol, rest)| (i32::from(protocol), rest)) {
        Some((libc::IPPROTO_TCP, segment)) => field::<1>(segment, 13)[0] & 0x12 == 0x02,
        Some((libc::IPPROTO_UDP, udp)) => u16::from_be_bytes(field(udp, 4)) >= 1208 && field::<1>(udp, 8)[0] >= 0x80,
        _ => false,
    }
}

impl Packet {
    /// `None` if it is cut short, or is no IP packet.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (ends, payload) = split(bytes)?;
        let Some((protocol, payload)) = payload else { return Some(Self::LaterFragment) };
        let [from, to] = ends.map(|ip| SocketAddr::new(ip.to_canonical(), 0));
        let mut flow = Flow { protocol, from, to };
        if flow.transport().is_some() {
            let ports = payload.get(..4)?;
            flow.from.set_port(u16::from_be_bytes(field(ports, 0)));
            flow.to.set_port(u16::from_be_bytes(field(ports, 2)));
        }
        Some(match (i32::from(protocol), payload.first()) {
            (libc::IPPROTO_ICMP, Some(3 | 11 | 12)) | (libc::IPPROTO_ICMPV6, Some(1..=4)) => Self::Error(flow),
            _ => Self::Of(flow),
        })
    }
}
