//! Finds which TCP ports listen in this node's containers, so that the node can list them in Consul.
//!
//! A `listen` is trapped, but a `close` never is, so all containers are also scanned at intervals. The kernel can
//! report closed sockets, but one subscriber makes it defer the end of every TCP socket on the host to a worker thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use crate::cluster::member::Member;

const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_secs(5);
/// Within those bounds, the interval between full scans is this many times the CPU time that one takes.
const INTERVAL_PER_COST: u32 = 400;

pub(crate) async fn run(member: Arc<Member>) {
    let mut next_full_scan = Instant::now();
    loop {
        let now = Instant::now();
        let cost = member.state().scan_ports(now >= next_full_scan, now);
        if now >= next_full_scan {
            next_full_scan = now + (cost * INTERVAL_PER_COST).clamp(MIN_INTERVAL, MAX_INTERVAL);
        }
        // However often a container listens, scans get no more than a fifth of this thread.
        sleep((cost * 4).clamp(Duration::from_millis(1), MIN_INTERVAL)).await;
        let pause = member.state().containers().next_scan(next_full_scan, Instant::now());
        match pause {
            Some(pause) => _ = timeout(pause, member.signals.ports.notified()).await,
            None => member.signals.ports.notified().await,
        }
    }
}
