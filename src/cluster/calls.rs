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
use super::table::{NOWHERE, Way};
use super::ticket::{Probed, Purpose, Ticket};

pub const PATIENCE: Duration = Duration::from_millis(1500);
const MOST_AT_ONCE: usize = 64;

/// Gives whether the node has answered.
pub async fn call(way: Way, purpose: Purpose) -> bool {
    let exchange = async {
        let mut stream = TcpStream::connect(way.node).await?;
        stream.write_all(&way.ticket(purpose, NOWHERE)).await?;
        stream.read_u8().await
    };
    matches!(timeout(PATIENCE, exchange).await, Ok(Ok(byte)) if Probed::from_byte(byte).is_some())
}

/// Tells a node whose client has found nobody here, and takes such notices in. Neither needs Consul.
pub async fn exchange_notices(member: Arc<Member>, mut notices: mpsc::Receiver<Ticket>) {
    let (mut calls, mut under_way) = (JoinSet::new(), BTreeSet::new());
    loop {
        let Ticket { purpose, sender, server, container, .. } = tokio::select! {
            Some(Ok(told)) = calls.join_next() => {
                under_way.remove(&told);
                continue;
            }
            Some(ticket) = notices.recv() => ticket,
        };
        let state = member.state();
        let Some(known) = state.peers.get(&sender) else { continue };
        if purpose == Purpose::Stale {
            known.peer.mark_stale(server, container);
        } else if calls.len() < MOST_AT_ONCE && under_way.insert((sender, server)) {
            let told = call(Way::new(&state.signer, &known.peer, server, container), Purpose::Stale);
            calls.spawn(async move {
                told.await;
                (sender, server)
            });
        }
    }
}
