//! The first bytes of every connection to a node port. Neither program ever sees them.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bypassd_core::bytes::field;
use ring::hmac;

use super::Id;

/// The last byte is the format's version.
const MAGIC: [u8; 4] = *b"bpd\x01";
const BODY: usize = 89;
pub const LENGTH: usize = BODY + 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The program's bytes follow.
    Connect = 1,
    /// Asks whether the port is open. The answer is a [`Probed`].
    Probe,
    /// Asks whether the node is alive. The answer is one byte.
    Ping,
    /// Says that the sender has no such endpoint any more.
    Stale,
    /// Says that the sender's boot number has grown to the one that stands in the place of the container.
    Booted,
}

impl Purpose {
    const ALL: [Self; 5] = [Self::Connect, Self::Probe, Self::Ping, Self::Stale, Self::Booted];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probed {
    Open = b'o' as isize,
    Closed = b'c' as isize,
    NoContainer = b'n' as isize,
}

impl Probed {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Open, Self::Closed, Self::NoContainer].into_iter().find(|&answer| answer as u8 == byte)
    }
}

/// The cluster's secret, ready to sign with.
#[derive(Clone, Debug)]
pub struct Key {
    /// Names the secret without giving it away.
    pub id: Id,
    key: hmac::Key,
}

impl Key {
    pub fn new(secret: &str) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        Self { id: Id::digest_of(hmac::sign(&key, b"key ID").as_ref()), key }
    }
}

/// No two tickets of one node have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Serial {
    /// Grows at each start of the sender's daemon.
    pub run: u64,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub purpose: Purpose,
    pub sender: Id,
    pub receiver: Id,
    /// The receiver's, which changes whenever it forgets the serials that it has seen.
    pub boot: u64,
    pub serial: Serial,
    /// Port 0 stands for the connection's real source port.
    pub client: SocketAddr,
    pub server: SocketAddr,
    /// The container that the sender believes to have the server's address.
    pub container: Option<Id>,
}

fn wide(address: SocketAddr) -> [u8; 16] {
    match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

impl Ticket {
    pub fn seal(&self, key: &Key) -> [u8; LENGTH] {
        let Serial { run, count } = self.serial;
        let numbers = [self.sender.0, self.receiver.0, self.boot, run, count, self.container.unwrap_or_default().0];
        let parts: [&[u8]; 7] = [
            &MAGIC,
            &[self.purpose as u8],
            &numbers.map(u64::to_be_bytes).concat(),
            &wide(self.client),
            &self.client.port().to_be_bytes(),
            &wide(self.server),
            &self.server.port().to_be_bytes(),
        ];
        let (body, mut bytes) = (parts.concat(), [0; LENGTH]);
        bytes[..BODY].copy_from_slice(&body);
        bytes[BODY..].copy_from_slice(hmac::sign(&key.key, &body).as_ref());
        bytes
    }

    /// Whether these can be the first bytes of a ticket.
    pub fn may_start(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, wanted)| byte == wanted)
    }

    /// `None` unless one of the keys has sealed it.
    pub fn open(bytes: &[u8; LENGTH], keys: &[Key]) -> Option<Self> {
        let (body, tag) = bytes.split_at(BODY);
        if !Self::may_start(body) || !keys.iter().any(|key| hmac::verify(&key.key, body, tag).is_ok()) {
            return None;
        }
        let number = |place: usize| u64::from_be_bytes(field(body, 5 + 8 * place));
        let address = |at| {
            SocketAddr::new(Ipv6Addr::from(field(body, at)).to_canonical(), u16::from_be_bytes(field(body, at + 16)))
        };
        Some(Self {
            purpose: Purpose::ALL.into_iter().find(|&purpose| purpose as u8 == body[4])?,
            sender: Id(number(0)),
            receiver: Id(number(1)),
            boot: number(2),
            serial: Serial { run: number(3), count: number(4) },
            container: Some(Id(number(5))).filter(|id| id.0 != 0),
            client: address(53),
            server: address(71),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn tickets() -> impl Strategy<Value = Ticket> {
        let address = || any::<(IpAddr, u16)>().prop_map(|(ip, port)| SocketAddr::new(ip.to_canonical(), port));
        let purposes = select(Purpose::ALL.to_vec());
        (purposes, any::<[u64; 5]>(), address(), address(), proptest::option::of(1u64..)).prop_map(
            |(purpose, [sender, receiver, boot, run, count], client, server, container)| Ticket {
                purpose,
                sender: Id(sender),
                receiver: Id(receiver),
                boot,
                serial: Serial { run, count },
                client,
                server,
                container: container.map(Id),
            },
        )
    }

    proptest! {
        #[test]
        fn a_ticket_opens_with_its_own_key_alone(ticket in tickets()) {
            let keys = ["old", "new"].map(Key::new);
            prop_assert_eq!(Ticket::open(&ticket.seal(&keys[1]), &keys), Some(ticket));
            prop_assert_eq!(Ticket::open(&ticket.seal(&keys[1]), &keys[..1]), None);
        }

        #[test]
        fn no_bit_of_a_ticket_can_be_changed(ticket in tickets(), bit in 0..8 * LENGTH) {
            let key = Key::new("secret");
            let mut bytes = ticket.seal(&key);
            bytes[bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(Ticket::open(&bytes, &[key]), None);
        }
    }
}
