//! A model of a connection's packet, on which firewall rules are evaluated. Each of its bits is known or unknown.

use std::net::{IpAddr, SocketAddr};

use super::rule::{Field, Operand, aligned, ones};

pub(crate) const SYN: u8 = 0x02;
pub(crate) const ACK: u8 = 0x10;
/// FIN, SYN, RST, ACK and URG. The others come and go on any connection.
const KNOWN_FLAGS: u8 = 0x37;

/// A value of which some bits are known. The others are 0 in `value`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bits {
    value: u128,
    unknown: u128,
}

impl Bits {
    pub(crate) fn exact(self) -> Option<u128> {
        (self.unknown == 0).then_some(self.value)
    }

    /// Whether the value lies in the range, if the known bits settle that.
    pub(crate) fn is_within(self, [low, high]: [u128; 2]) -> Option<bool> {
        let (least, most) = (self.value, self.value | self.unknown);
        if most < low || least > high || (low == high && low & !self.unknown != self.value) {
            return Some(false);
        }
        (low <= least && most <= high).then_some(true)
    }
}

/// The start of a header, each byte with the mask of its known bits.
#[derive(Clone, Copy)]
struct Header {
    bytes: [u8; 40],
    known: [u8; 40],
}

impl Default for Header {
    fn default() -> Self {
        Self { bytes: [0; 40], known: [0; 40] }
    }
}

impl Header {
    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.bytes[at..at + bytes.len()].copy_from_slice(bytes);
        self.known[at..at + bytes.len()].fill(u8::MAX);
    }

    fn get(&self, at: usize) -> (u128, u128) {
        let from = |bytes: &[u8]| aligned(bytes.get(at..).unwrap_or_default());
        (from(&self.bytes), from(&self.known))
    }
}

/// One end of a packet. NAT can leave either part unknown.
#[derive(Clone, Copy, Default)]
pub(crate) struct End {
    pub(crate) address: Option<IpAddr>,
    pub(crate) port: Option<u16>,
}

impl From<SocketAddr> for End {
    fn from(end: SocketAddr) -> Self {
        Self { address: Some(end.ip()), port: Some(end.port()) }
    }
}

/// Nothing is known of the default packet.
#[derive(Clone, Copy, Default)]
pub(crate) struct Packet {
    network: Header,
    transport: Header,
    protocol: Option<u8>,
    ether_type: Option<u16>,
    pub(crate) family: Option<u8>,
    pub(crate) state: Option<u32>,
}

impl Packet {
    /// Any packet of TCP's. Its family and state are left unknown.
    pub(crate) fn tcp(ipv6: bool) -> Self {
        let (ether_type, protocol_at) = if ipv6 { (libc::ETH_P_IPV6, 6) } else { (libc::ETH_P_IP, 9) };
        let protocol = libc::IPPROTO_TCP as u8;
        let mut packet = Self { protocol: Some(protocol), ether_type: Some(ether_type as u16), ..Self::default() };
        packet.network.put(protocol_at, &[protocol]);
        packet
    }

    /// A TCP segment with these flags. `ends` are its source and its destination.
    pub(crate) fn segment(ipv6: bool, ends: [End; 2], flags: u8) -> Self {
        let mut packet = Self::tcp(ipv6);
        for (side, end) in ends.into_iter().enumerate() {
            match end.address {
                Some(IpAddr::V4(address)) if !ipv6 => packet.network.put(12 + 4 * side, &address.octets()),
                Some(IpAddr::V6(address)) if ipv6 => packet.network.put(8 + 16 * side, &address.octets()),
                _ => {}
            }
            if let Some(port) = end.port {
                packet.transport.put(2 * side, &port.to_be_bytes());
            }
        }
        (packet.transport.bytes[13], packet.transport.known[13]) = (flags, KNOWN_FLAGS);
        packet
    }

    pub(crate) fn load(&self, operand: &Operand) -> Bits {
        fn whole<const N: usize>(bytes: Option<[u8; N]>) -> (u128, u128) {
            bytes.map_or((0, 0), |bytes| (aligned(&bytes), ones(N)))
        }
        let (value, known) = match operand.field {
            Field::Network(at) => self.network.get(at),
            Field::Transport(at) => self.transport.get(at),
            Field::Protocol => whole(self.protocol.map(u8::to_be_bytes)),
            Field::Family => whole(self.family.map(u8::to_be_bytes)),
            Field::EtherType => whole(self.ether_type.map(u16::to_be_bytes)),
            Field::State => whole(self.state.map(u32::to_ne_bytes)),
            Field::InputName | Field::OutputName | Field::Mark | Field::DestinationType => (0, 0),
        };
        let unknown = operand.mask & !known;
        Bits { value: (value & operand.mask ^ operand.xor) & !unknown, unknown }
    }
}
