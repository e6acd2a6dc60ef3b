//! The ticket: a signed header that starts every connection from one node to another, and says who is connecting to
//! which container. The daemons write and read it, so the programs at both ends never see it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bypassd_core::bytes::field;
use bypassd_tunnel::keys::{PrivateKeys, PublicKeys};
use parking_lot::RwLock;
use ring::hmac;

use super::Id;
use super::node::Node;

/// The last byte is the format's version.
const MAGIC: [u8; 4] = *b"bpd\x01";
const BODY_LENGTH: usize = 89;
pub const LENGTH: usize = BODY_LENGTH + 32;
/// Fills an address field that the ticket's purpose does not use.
pub(crate) const NO_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The program's bytes follow.
    Connect = 1,
    /// Asks whether the port is open. The answer is a [`ProbeReply`].
    Probe,
    /// Asks whether the node is alive. The answer is one byte.
    Ping,
    /// Says that the sender has no such endpoint any more.
    Stale,
    /// Says that the sender's boot number has grown. The `container` field carries the new number.
    Booted,
}

impl Purpose {
    const ALL: [Self; 5] = [Self::Connect, Self::Probe, Self::Ping, Self::Stale, Self::Booted];
}

/// The one-byte answer to a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeReply {
    Open = b'o' as isize,
    Closed = b'c' as isize,
    NoContainer = b'n' as isize,
    /// The container's clients have to take the tunnel.
    Unswitched = b'u' as isize,
}

impl ProbeReply {
    pub(crate) fn from_byte(byte: u8) -> Option<Self> {
        [Self::Open, Self::Closed, Self::NoContainer, Self::Unswitched].into_iter().find(|&answer| answer as u8 == byte)
    }
}

/// Two nodes' secret, or for a node without keys the cluster's, ready to sign with.
#[derive(Clone, Debug)]
pub struct Key {
    id: Id,
    key: hmac::Key,
}

impl Key {
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_ref());
        Self { id: Id::digest_of(hmac::sign(&key, b"key ID").as_ref()), key }
    }

    /// Identifies the secret without revealing it.
    pub(crate) fn id(&self) -> Id {
        self.id
    }
}

/// This node's identity, keys and ticket counter.
#[derive(Debug)]
pub(crate) struct Signer {
    node: Id,
    run: u64,
    /// Shared by all signers of one run: receivers refuse a serial number that they have seen.
    count: Arc<AtomicU64>,
    keys: Vec<Key>,
    /// `None` until Consul has the public ones.
    own: Option<PrivateKeys>,
    /// What this node shares with each other.
    pairs: RwLock<HashMap<PublicKeys, Key>>,
    /// In an encrypted cluster, the socket of the tunnel's process.
    pub(crate) tls: Option<PathBuf>,
}

impl Signer {
    /// `keys` must not be empty. The first is the cluster's secret, and some nodes still use the others.
    pub(crate) fn new(node: Id, run: u64, keys: Vec<Key>) -> Self {
        Self { node, run, count: Arc::default(), keys, own: None, pairs: RwLock::default(), tls: None }
    }

    pub(crate) fn with_keys(&self, keys: Vec<Key>, own: Option<PrivateKeys>, tls: Option<PathBuf>) -> Self {
        Self { count: Arc::clone(&self.count), own, tls, ..Self::new(self.node, self.run, keys) }
    }

    /// The key that only this node and that one have, if both have keys of their own.
    fn pair_key(&self, other: &Node) -> Option<Key> {
        let (own, theirs) = self.own.as_ref().zip(other.keys)?;
        let known = self.pairs.read().get(&theirs).cloned();
        known.or_else(|| Some(self.pairs.write().entry(theirs).or_insert(Key::new(own.shared_with(&theirs))).clone()))
    }

    /// Both nodes have a tunnel.
    pub(crate) fn has_tunnel_to(&self, other: &Node) -> bool {
        self.own.is_some() && other.keys.is_some()
    }

    /// Parses a ticket that this node claims to have sent. The cluster's secret counts only for want of a better key.
    pub(crate) fn verify(&self, bytes: &[u8; LENGTH], sender: &Node) -> Option<Ticket> {
        self.pair_key(sender).map_or_else(|| Ticket::verify(bytes, &self.keys), |key| Ticket::verify(bytes, &[key]))
    }

    pub(crate) fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// Signs what `ticket` builds from this node's ID and a new serial number.
    pub(crate) fn sign(&self, receiver: &Node, ticket: impl FnOnce(Id, Serial) -> Ticket) -> [u8; LENGTH] {
        let serial = Serial { run: self.run, count: self.count.fetch_add(1, Ordering::Relaxed) };
        let secret = self.keys.iter().find(|found| found.id == receiver.key).unwrap_or(&self.keys[0]);
        ticket(self.node, serial).sign(self.pair_key(receiver).as_ref().unwrap_or(secret))
    }
}

/// Unique among the tickets of one sender, so that the receiver can refuse a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Serial {
    /// Grows at each start of the sender's daemon.
    pub(crate) run: u64,
    pub(crate) count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub(crate) purpose: Purpose,
    pub(crate) sender: Id,
    pub(crate) receiver: Id,
    /// The receiver's boot number, which changes whenever it forgets the serial numbers that it has seen.
    pub(crate) boot: u64,
    pub(crate) serial: Serial,
    /// Port 0 stands for the connection's real source port.
    pub(crate) client: SocketAddr,
    pub(crate) server: SocketAddr,
    /// The container that the sender believes to have the server's address.
    pub(crate) container: Option<Id>,
}

fn ipv6_octets(address: SocketAddr) -> [u8; 16] {
    match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

impl Ticket {
    pub fn sign(&self, key: &Key) -> [u8; LENGTH] {
        let Serial { run, count } = self.serial;
        let numbers = [self.sender.0, self.receiver.0, self.boot, run, count, self.container.unwrap_or_default().0];
        let parts: [&[u8]; 7] = [
            &MAGIC,
            &[self.purpose as u8],
            &numbers.map(u64::to_be_bytes).concat(),
            &ipv6_octets(self.client),
            &self.client.port().to_be_bytes(),
            &ipv6_octets(self.server),
            &self.server.port().to_be_bytes(),
        ];
        let (body, mut bytes) = (parts.concat(), [0; LENGTH]);
        bytes[..BODY_LENGTH].copy_from_slice(&body);
        bytes[BODY_LENGTH..].copy_from_slice(hmac::sign(&key.key, &body).as_ref());
        bytes
    }

    /// The node that it claims to be from.
    pub(crate) fn sender(bytes: &[u8; LENGTH]) -> Id {
        Id(u64::from_be_bytes(field(bytes, 5)))
    }

    pub fn is_valid_prefix(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(&byte, wanted)| byte == wanted)
    }

    /// Parses a ticket. Gives `None` unless one of `keys` has signed it.
    pub fn verify(bytes: &[u8; LENGTH], keys: &[Key]) -> Option<Self> {
        let (body, tag) = bytes.split_at(BODY_LENGTH);
        if !Self::is_valid_prefix(body) || !keys.iter().any(|key| hmac::verify(&key.key, body, tag).is_ok()) {
            return None;
        }
        let number = |index: usize| u64::from_be_bytes(field(body, 5 + 8 * index));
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
    use crate::shared::peers::node::tests::node;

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
        fn the_clusters_secret_does_not_speak_for_a_node_with_keys(ticket in tickets()) {
            let signer = |seed| Signer::new(Id(1), 1, Vec::new()).with_keys(vec![Key::new("secret")], Some(PrivateKeys::new(seed)), None);
            let record = |seed| Node { keys: Some(PrivateKeys::new(seed).public), ..node(1) };
            let (receiver, forged) = (signer("receiver"), ticket.sign(&Key::new("secret")));
            let signed_by = |seed| signer(seed).sign(&record("receiver"), |_, _| ticket);
            let verified = [forged, signed_by("third"), signed_by("sender")].map(|bytes| receiver.verify(&bytes, &record("sender")));
            prop_assert_eq!(verified, [None, None, Some(ticket)]);
            // A node of the first release has nothing better.
            prop_assert_eq!(receiver.verify(&forged, &node(1)), Some(ticket));
        }

        #[test]
        fn a_ticket_verifies_with_its_own_key_alone(ticket in tickets()) {
            let keys = ["old", "new"].map(Key::new);
            prop_assert_eq!(Ticket::verify(&ticket.sign(&keys[1]), &keys), Some(ticket));
            prop_assert_eq!(Ticket::verify(&ticket.sign(&keys[1]), &keys[..1]), None);
        }

        #[test]
        fn no_bit_of_a_ticket_can_be_changed(ticket in tickets(), bit in 0..8 * LENGTH) {
            let key = Key::new("secret");
            let mut bytes = ticket.sign(&key);
            bytes[bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(Ticket::verify(&bytes, &[key]), None);
        }
    }
}
