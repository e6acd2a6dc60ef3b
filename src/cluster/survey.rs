//! Following which ports listen in this node's containers.
//!
//! A `listen` is trapped, but a `close` never is, so the lists are also read at intervals. The kernel can report
//! closed sockets, but one subscriber makes it defer the end of every TCP socket on the host to a worker thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use tokio::time::{sleep, timeout};

use super::member::Member;

const SHORTEST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(5);
/// Between those two, rounds take this share of a CPU.
const SHARE: u32 = 400;
/// A `listen` is reported before the kernel runs it, so the list is read a few times until this has passed.
const SETTLING: Duration = Duration::from_millis(100);

/// Gives the CPU time that it took.
fn look(member: &Member, wanted: impl Fn(&str) -> bool) -> Duration {
    let clock = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default();
    let (started, mut state) = (clock(), member.state());
    let mut changed = false;
    for (resident, listed) in state.residents.values_mut().filter(|(resident, _)| wanted(&resident.tenancy.owner)) {
        let found = resident.describe();
        changed |= *listed != found;
        *listed = found;
    }
    let cost = clock().saturating_sub(started);
    if changed {
        member.own_changed(&mut state);
    }
    cost
}

pub async fn follow(member: Arc<Member>) {
    let (mut recent, mut next_round) = (BTreeMap::new(), Instant::now());
    loop {
        let now = Instant::now();
        recent.extend(std::mem::take(&mut member.state().stirred).into_iter().map(|owner| (owner, now)));
        let cost = look(&member, |owner| now >= next_round || recent.contains_key(owner));
        if now >= next_round {
            next_round = now + (cost * SHARE).clamp(SHORTEST, LONGEST);
        }
        recent.retain(|_, since| now - *since < SETTLING);
        // However often a container listens, it gets no more than a fifth of this thread.
        sleep((cost * 4).clamp(Duration::from_millis(1), SHORTEST)).await;
        let again = recent.values().map(Instant::elapsed).min();
        if member.state().residents.is_empty() {
            member.stirred.notified().await;
        } else {
            let pause = again.unwrap_or_else(|| next_round.saturating_duration_since(Instant::now()));
            let _ = timeout(pause, member.stirred.notified()).await;
        }
    }
}
