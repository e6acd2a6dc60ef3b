//! What a host socket must have before it enters a container, and how it is known as ours afterwards.
//!
//! The [seal](super::seal) keeps it from a second connection. Where no seal can hold there is the pin,
//! `SO_BINDTOIFINDEX`, which keeps it on one interface and so off the loopback. Only a process with `CAP_NET_RAW` over
//! the host's network can undo a pin.

use std::io;

use bypassd_core::policy::Route;
use bypassd_sys::tcp::{self, is_tcp};
use socket2::Socket;

use super::seal;

/// An index that no interface has. A socket that is pinned to it reaches nothing.
const NOWHERE: u32 = i32::MAX as u32;

/// A seal, a pin, or both.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Guard {
    seal: Option<u16>,
    pin: Option<u32>,
}

impl Guard {
    /// For a socket that must never carry a packet again.
    pub(crate) const DEAD: Self = Self { seal: None, pin: Some(NOWHERE) };

    /// `seal` is the held port, if the seal holds in the container. Without one, the socket is pinned in any case.
    pub(crate) fn new(route: Route, seal: Option<u16>) -> Self {
        Self { seal, pin: (route.pinned || seal.is_none()).then_some(route.interface) }
    }

    pub(crate) fn pinned(interface: u32, seal: Option<u16>) -> Self {
        Self { seal, pin: Some(interface) }
    }

    pub(crate) fn interface(self) -> u32 {
        self.pin.unwrap_or(0)
    }

    /// The part that has to come before `connect`.
    pub(crate) fn pin(self, socket: &Socket) -> io::Result<()> {
        let Some(interface) = self.pin else { return Ok(()) };
        // An earlier try may have pinned it, and that cannot be done twice.
        let _ = tcp::bind_to_interface(socket, interface);
        if interface == 0 || tcp::interface(socket)? != interface {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(())
    }

    /// The part that comes after `connect`, once the program's options are set.
    pub(crate) fn finish(self, socket: &Socket) -> io::Result<()> {
        match self.seal {
            Some(port) => seal::seal(socket, port),
            // Users pass in sockets that are bound to a device too. This tells ours from theirs, and cannot be undone.
            None => tcp::set_int(socket, libc::SOL_SOCKET, libc::SO_LOCK_FILTER, 1),
        }
    }

    /// Both parts, for a socket that needs no `connect`.
    pub(crate) fn apply(self, socket: &Socket) -> io::Result<()> {
        self.pin(socket).and_then(|()| self.finish(socket))
    }
}

pub(crate) fn is_pinned(socket: &Socket) -> bool {
    tcp::interface(socket).is_ok_and(|index| index != 0)
}

/// Whether the socket has a guard of ours.
pub(super) fn is_guarded(socket: &Socket) -> bool {
    let is_locked = || tcp::get_int(socket, libc::SOL_SOCKET, libc::SO_LOCK_FILTER).is_ok_and(|locked| locked != 0);
    (seal::is_sealed(socket) || (is_pinned(socket) && is_locked())) && is_tcp(socket)
}
