//! Fuzz checks for multinode networks: tickets from other hosts, values in Consul, and the files that a node saves.

use bypassd::cluster::Snapshot;
use bypassd::cluster::saved::{KnownPeer, Membership};
use bypassd::shared::peers::node::{Node, is_name};
use bypassd::shared::peers::ticket::{Key, LENGTH, Ticket};
use bypassd_core::lease::{free_part, overlap};
use bypassd_ipc::consul::Access;
use ring::hmac;

const SECRET: &str = "secret";

/// The input is a ticket without its signature, which no fuzzer would guess.
pub fn ticket(input: &[u8]) -> bool {
    let (keys, mut bytes) = ([Key::new("another"), Key::new(SECRET)], input.to_vec());
    bytes.resize(LENGTH, 0);
    assert_eq!(Ticket::verify(bytes[..].try_into().unwrap(), &keys[..1]), None, "a ticket verifies under another key");
    let (body, signature) = bytes.split_at_mut(LENGTH - 32);
    signature.copy_from_slice(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), body).as_ref());
    let Some(ticket) = Ticket::verify(bytes[..].try_into().unwrap(), &keys) else { return false };
    assert!((0..=LENGTH).all(|length| Ticket::is_valid_prefix(&bytes[..length])), "a slow sender would be cut off");
    assert_eq!(ticket.sign(&keys[1])[..], bytes, "a second encoding of one ticket");
    true
}

pub fn node(input: &[u8]) -> bool {
    let ranges = ["10.200.0.0/16", "fd20::/48"].map(|range| range.parse().unwrap());
    let Ok(node) = Node::parse(input, &ranges) else { return false };
    assert!(is_name(&node.name) && !node.address.ip().to_canonical().is_loopback());
    for container in &node.containers {
        assert!(container.names.iter().all(|name| is_name(name)), "these go into a resolver's file");
        let in_cluster = |ip| ranges.iter().any(|range| range.contains(&ip));
        assert!(
            container.endpoints().all(|endpoint| in_cluster(endpoint.ip())),
            "a node would attract traffic from outside the cluster"
        );
    }
    assert_eq!(Node::parse(&serde_json::to_vec(&node).unwrap(), &ranges), Ok(node));
    true
}

/// Consul's list of a cluster's keys, from which a new node picks its lease.
pub fn consul_keys(input: &[u8]) -> bool {
    let Ok(snapshot) = Snapshot::parse("bypassd/mesh/", input) else { return false };
    let taken: Vec<_> = snapshot.leases().flat_map(|(_, lease)| lease.subnets).collect();
    for &range in snapshot.cluster.iter().flat_map(|(cluster, _)| &cluster.subnets) {
        let Some(part) = free_part(range, &taken, input.len() as u64) else { continue };
        assert!(range.contains(&part) && !taken.iter().any(|&other| overlap(part, other)));
    }
    snapshot.generation().is_some() && !taken.is_empty()
}

pub fn consul_url(input: &[u8]) -> bool {
    let from_env = |url: &str| Access::from_env(Some(url), |_| None);
    let Ok(access) = from_env(&String::from_utf8_lossy(input)) else { return false };
    let shown = from_env(&access.address.to_string()).expect("the URL that we show can be given again");
    assert_eq!((shown.token(), &shown.basic), (None, &None), "the URL that we show holds a credential");
    true
}

pub fn membership(input: &[u8]) -> bool {
    match Membership::parse(input) {
        Ok(membership) => {
            assert!(!membership.secrets.is_empty());
            assert_eq!(Membership::parse(&serde_json::to_vec(&membership).unwrap()), Ok(membership));
            true
        }
        Err(why) => {
            assert!(!why.contains("sample-"), "the log would quote the seed's token or secret: {why}");
            false
        }
    }
}

pub fn peer(input: &[u8]) -> bool {
    let Some(KnownPeer { peer, .. }) = KnownPeer::parse(input) else { return false };
    assert_eq!(peer.endpoints, peer.node.containers.iter().flat_map(|container| container.endpoints()).count());
    true
}
