//! Notices that nodes send straight to each other's node port: that an endpoint has closed, or that the sender has
//! rebooted. They correct a node's outdated records even while Consul is down.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::cluster::member::{Member, State};
use crate::cluster::saved::KnownPeer;
use crate::shared::peers::node::Node;
use crate::shared::peers::table::NodeRoute;
use crate::shared::peers::ticket::{NO_ADDRESS, ProbeReply, Purpose, Ticket};
use crate::shared::peers::{Id, Peer};

pub(crate) const TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_IN_FLIGHT: usize = 64;

/// Sends a notice or a ping, and gives whether the node has answered.
pub(crate) async fn send(route: NodeRoute, purpose: Purpose) -> bool {
    let exchange = async {
        let mut stream = TcpStream::connect(route.node).await?;
        stream.write_all(&route.ticket(purpose, NO_ADDRESS)).await?;
        stream.read_u8().await
    };
    matches!(timeout(TIMEOUT, exchange).await, Ok(Ok(byte)) if ProbeReply::from_byte(byte).is_some())
}

/// Applies another node's notice, or gives the notice to send to a node whose ticket was out of date.
fn handle(state: &mut State, ticket: Ticket) -> Option<(NodeRoute, Purpose)> {
    let Ticket { purpose, sender, boot, server, container, .. } = ticket;
    let (known, own_boot) = (state.peers().get(&sender)?, state.own().node.boot);
    if boot != own_boot {
        // If both nodes have rebooted, neither accepts the other's notice, so do not answer one with another.
        let route = state.route_to(&known.peer, NO_ADDRESS, Some(Id(own_boot)));
        return (purpose != Purpose::Booted).then_some((route, Purpose::Booted));
    }
    match (purpose, container) {
        (Purpose::Connect, _) => return Some((state.route_to(&known.peer, server, container), Purpose::Stale)),
        (Purpose::Stale, _) => known.peer.mark_stale(server, container),
        (Purpose::Booted, Some(Id(boot))) if boot > known.peer.node.boot => {
            let peer = Peer::new(sender, Node { boot, ..known.peer.node.clone() }, known.peer.health);
            state.set_peer(sender, Some(KnownPeer { peer: Arc::new(peer), ..*known }));
            state.publish();
        }
        _ => {}
    }
    None
}

pub(crate) async fn run(member: Arc<Member>) {
    let (mut sends, mut in_flight) = (JoinSet::new(), BTreeSet::new());
    loop {
        let ticket = tokio::select! {
            Some(Ok(subject)) = sends.join_next() => {
                in_flight.remove(&subject);
                continue;
            }
            Some(ticket) = member.next_notice() => ticket,
        };
        let subject = (ticket.sender, ticket.server);
        if let Some((route, purpose)) = handle(&mut member.state(), ticket)
            && sends.len() < MAX_IN_FLIGHT
            && in_flight.insert(subject)
        {
            sends.spawn(async move {
                send(route, purpose).await;
                subject
            });
        }
    }
}
