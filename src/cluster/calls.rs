//! What one daemon says to another.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::member::Member;
use super::saved::Known;
use crate::shared::peers::Id;
use crate::shared::peers::node::Node;
use crate::shared::peers::table::{NOWHERE, NodeRoute, Peer};
use crate::shared::peers::ticket::{Probed, Purpose, Ticket};

pub const TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_AT_ONCE: usize = 64;

/// Gives whether the node has answered.
pub async fn call(way: NodeRoute, purpose: Purpose) -> bool {
    let exchange = async {
        let mut stream = TcpStream::connect(way.node).await?;
        stream.write_all(&way.ticket(purpose, NOWHERE)).await?;
        stream.read_u8().await
    };
    matches!(timeout(TIMEOUT, exchange).await, Ok(Ok(byte)) if Probed::from_byte(byte).is_some())
}

/// Takes in another node's notice, or gives the one to send to a node whose ticket was out of date.
fn consider(member: &Member, ticket: Ticket) -> Option<(NodeRoute, Purpose)> {
    let (state, Ticket { purpose, sender, boot, server, container, .. }) = (&mut *member.state(), ticket);
    let known = state.peers.get(&sender)?;
    let way = |server, container| NodeRoute::new(&state.signer, &known.peer, server, container);
    if boot != member.boot {
        // If both have rebooted, neither can tell the other, and must not keep trying.
        return (purpose != Purpose::Booted).then(|| (way(NOWHERE, Some(Id(member.boot))), Purpose::Booted));
    }
    match (purpose, container) {
        (Purpose::Connect, _) => return Some((way(server, container), Purpose::Stale)),
        (Purpose::Stale, _) => known.peer.mark_stale(server, container),
        (Purpose::Booted, Some(Id(boot))) if boot > known.peer.node.boot => {
            let peer = Peer::new(sender, Node { boot, ..known.peer.node.clone() }, known.peer.health);
            let known = Known { peer: Arc::new(peer), ..*known };
            member.learn(state, sender, Some(known));
            member.spread(state);
        }
        _ => {}
    }
    None
}

/// Keeps nodes from acting on what is no longer so, also while Consul is down.
pub async fn exchange_notices(member: Arc<Member>, mut notices: mpsc::Receiver<Ticket>) {
    let (mut calls, mut under_way) = (JoinSet::new(), BTreeSet::new());
    loop {
        let ticket = tokio::select! {
            Some(Ok(told)) = calls.join_next() => {
                under_way.remove(&told);
                continue;
            }
            Some(ticket) = notices.recv() => ticket,
        };
        let subject = (ticket.sender, ticket.server);
        if let Some((way, purpose)) = consider(&member, ticket)
            && calls.len() < MAX_AT_ONCE
            && under_way.insert(subject)
        {
            calls.spawn(async move {
                call(way, purpose).await;
                subject
            });
        }
    }
}
