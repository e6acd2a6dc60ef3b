//! Writes the names of other nodes' containers to a file for aardvark-dns, Podman's resolver.
//!
//! aardvark-dns takes each file in its directory for a network, and answers a container from every network that
//! lists its ID. So the names get a file of their own, which netavark never rewrites.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_ipc::resolver;
use tracing::warn;

use crate::cluster::member::Member;
use crate::shared::peers::{Id, Peer};

/// `local` has the IDs of this node's containers, which may resolve the names.
fn render<'a>(node: Id, local: impl Iterator<Item = &'a str>, peers: impl Iterator<Item = &'a Peer>) -> String {
    // Each file must name an address to listen at. This one is in Podman's namespace, and nobody asks there.
    let mut text = format!("{}\n", Ipv4Addr::from_bits(0x7f40_0001 | (node.0 as u32 & 0x3f_fffc)));
    text.extend(local.map(|id| format!("{id}   -\n")));
    for peer in peers.filter(|peer| peer.is_live()) {
        for container in peer.node.containers.iter().filter(|container| !container.names.is_empty()) {
            let addresses = |v4| {
                let of_family = container.ports.keys().filter(|address| address.is_ipv4() == v4);
                of_family.map(IpAddr::to_string).collect::<Vec<_>>().join(",")
            };
            let (v4, v6, names) = (addresses(true), addresses(false), container.names.join(","));
            let _ = writeln!(text, "{}-{} {v4} {v6} {names}", peer.id, container.id);
        }
    }
    text
}

pub(crate) fn refresh(member: &Member) {
    let state = member.state();
    let records = state.containers().records();
    let Some(directory) = records.first().map(|first| &first.resolver) else { return };
    let local = records.iter().map(|record| record.owner.as_str());
    let peers = state.peers().values().map(|known| &*known.peer).filter(|_| !state.has_lease_conflict());
    if let Err(error) = resolver::write(directory, &member.network, &render(member.id, local, peers)) {
        warn!("network {}: cannot write other nodes' names to {}: {error}", member.network, directory.display());
    }
}

/// Logs each name of a container here that another node has too, unless that is `known`. Gives all such.
fn report_shared(member: &Member, known: &BTreeSet<(String, Id)>) -> BTreeSet<(String, Id)> {
    let (state, mut found) = (member.state(), BTreeSet::new());
    let lower = |peer: &Peer| {
        peer.node.containers.iter().flat_map(|one| &one.names).map(|name| name.to_ascii_lowercase()).collect()
    };
    let own: BTreeSet<_> = lower(&state.own());
    for peer in state.live_peers().filter(|_| !own.is_empty()) {
        for name in own.intersection(&lower(peer)) {
            if found.insert((name.clone(), peer.id)) && !known.contains(&(name.clone(), peer.id)) {
                let (network, node) = (&member.network, &peer.node.name);
                warn!("network {network}: a container of node {node} has the name {name} too, so it leads to both");
            }
        }
    }
    found
}

pub(crate) async fn run(member: Arc<Member>) {
    let mut shared = BTreeSet::new();
    loop {
        let started = Instant::now();
        refresh(&member);
        shared = report_shared(&member, &shared);
        // aardvark-dns reads all its files again at each change, which takes it longer than writing them takes us.
        tokio::time::sleep((started.elapsed() * 2).min(Duration::from_millis(50))).await;
        member.signals.names.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::peers::node::Health;
    use crate::shared::peers::node::tests::node;

    #[test]
    fn live_nodes_containers_are_named_for_the_local_containers() {
        let peers =
            [(1, Health::Suspect), (2, Health::Down)].map(|(n, health)| Peer::new(Id(n.into()), node(n), health));
        assert_eq!(
            render(Id(4), ["c1"].into_iter(), peers.iter()),
            "127.64.0.5\nc1   -\n0000000000000001-00000000000000db 10.90.1.2 fd90:0:0:1::2 db,cache\n"
        );
    }
}
