//! A container's published ports: binding them on the host, relaying their TCP clients and forwarding their UDP.

pub mod bind;
mod port_owner;
pub mod relay;
pub mod udp;

use std::io;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollTimeout};

/// Waits for events until the deadline, if there is one. A signal ends the wait with no events.
pub fn wait<'a>(epoll: &Epoll, events: &'a mut [EpollEvent], until: Option<Instant>) -> io::Result<&'a [EpollEvent]> {
    let timeout = until.map_or(EpollTimeout::NONE, |deadline| {
        // Rounded up, since waking early would mean spinning until the deadline.
        let millis = deadline.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        u16::try_from(millis).unwrap_or(u16::MAX).into()
    });
    match epoll.wait(events, timeout) {
        Err(Errno::EINTR) => Ok(&[]),
        count => Ok(&events[..count?]),
    }
}
