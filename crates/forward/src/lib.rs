//! Published ports: the host's sockets, and the ways from them into a container.

pub mod bind;
mod holder;
pub mod relay;
pub mod udp;

use std::time::Instant;

use nix::sys::epoll::EpollTimeout;

/// How long `epoll_wait` may sleep. Rounded up, since waking early would mean spinning until the deadline.
pub fn timeout_until(deadline: Option<Instant>) -> EpollTimeout {
    deadline.map_or(EpollTimeout::NONE, |deadline| {
        let millis = deadline.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        u16::try_from(millis).unwrap_or(u16::MAX).into()
    })
}
