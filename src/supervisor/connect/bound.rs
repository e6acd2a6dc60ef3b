//! Ports that a program bound before it connected. The switch frees them, but they have to look taken.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use bypassd_sys::diag::Diag;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp;
use socket2::Socket;

/// Past this many, the lowest ports are forgotten, and can be bound twice.
const MAX: usize = 4096;

struct Holder {
    address: IpAddr,
    /// The host socket's ends, and its interface.
    connection: (SocketAddr, SocketAddr, u32),
    reuse: [bool; 2],
}

#[derive(Default)]
pub(crate) struct Bound(BTreeMap<u16, Holder>);

fn reuse(socket: &Socket) -> [bool; 2] {
    [socket.reuse_address(), socket.reuse_port()].map(|option| option.unwrap_or(false))
}

impl Bound {
    pub(crate) fn note(&mut self, own: SocketAddr, host: &Socket, peer: SocketAddr, interface: u32) {
        let Ok(real) = tcp::local_address(host) else { return };
        if self.0.len() == MAX {
            self.0.pop_first();
        }
        let holder = Holder { address: own.ip(), connection: (canonical(real), peer, interface), reuse: reuse(host) };
        self.0.insert(own.port(), holder);
    }

    /// Whether binding `socket` would fail if the switched sockets were still the container's.
    pub(crate) fn conflicts(&mut self, socket: &Socket, address: impl FnOnce() -> Option<SocketAddr>) -> bool {
        let Some(wanted) = (!self.0.is_empty() && tcp::is_tcp(socket)).then(address).flatten().map(canonical) else {
            return false;
        };
        let Some(holder) = self.0.get(&wanted.port()) else { return false };
        let covers = match (wanted.ip(), holder.address) {
            (IpAddr::V4(_), IpAddr::V6(_)) => false,
            (IpAddr::V6(_), IpAddr::V4(_)) => !socket.only_v6().unwrap_or(true),
            _ => true,
        };
        let overlaps = wanted.ip() == holder.address || (wanted.ip().is_unspecified() && covers);
        if !overlaps || reuse(socket).into_iter().zip(holder.reuse).any(|both| both == (true, true)) {
            return false;
        }
        let (local, peer, interface) = holder.connection;
        let open = Diag::open()
            .and_then(|mut diag| diag.find(local, peer, interface))
            .ok()
            .flatten()
            .is_some_and(|found| found.open);
        if !open {
            self.0.remove(&wanted.port());
        }
        open
    }
}
