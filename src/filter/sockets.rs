//! New sockets of Podman's namespace.

use std::cell::RefCell;
use std::io;

use bypassd_core::ports::Transport;
use bypassd_sys::netns::NetNs;
use bypassd_sys::spares::Spares;
use socket2::Socket;

pub(super) struct Sockets(NetNs, RefCell<Spares>);

impl Sockets {
    pub(super) fn new(namespace: NetNs) -> Self {
        Self(namespace, RefCell::default())
    }

    pub(super) fn take(&self, transport: Transport, ipv6: bool) -> io::Result<Socket> {
        self.1.borrow_mut().take(&self.0, transport, ipv6)
    }
}
