//! Forwarding ports: binding them, relaying their TCP clients and forwarding their UDP. A [`Service`] does that for a
//! container's published ports, or for a network's `host_ports`. They differ in how they [`dial`] a server.

pub mod bind;
pub mod dial;
pub mod host_ports;
mod port_owner;
mod relay;
mod service;
mod tally;
pub mod transparent;
mod udp;

use std::io;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollTimeout};

pub use service::{FIRST_FREE_TOKEN, Service};
pub use tally::Tally;
pub use udp::batch::send_all;

/// Waits for events until the deadline, if there is one. A signal ends the wait with no events.
fn wait<'a>(epoll: &Epoll, events: &'a mut [EpollEvent], until: Option<Instant>) -> io::Result<&'a [EpollEvent]> {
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
