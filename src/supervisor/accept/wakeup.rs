//! A wake-up connection: a dummy connection to the program's listener, which makes it readable as any client would.
//! When the program calls `accept`, the supervisor discards the dummy and hands over the real client in its place.

use std::io;
use std::net::SocketAddr;

use socket2::Socket;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WakeupKind {
    /// The kernel has picked its source port.
    NewPort,
    /// It was opened ahead, from the source port of one that was accepted a moment ago.
    KeptPort,
    /// A neighbour has made it over the bridge, to show that the bridge would allow the pair that it offers.
    BridgeCheck,
}

/// What has become of a wake-up connection that no trapped `accept` has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WakeupState {
    Waiting,
    /// The listener holds it back until it has data (`TCP_DEFER_ACCEPT`).
    Deferred,
    /// Something that is not supervised has accepted it.
    Accepted,
    Refused,
    /// The listener has closed.
    Reset,
}

/// The client end of a wake-up connection. `S` is another type than `Socket` only in tests.
#[derive(Debug)]
pub(crate) struct Wakeup<S = Socket> {
    socket: S,
    from: SocketAddr,
    to: SocketAddr,
    kind: WakeupKind,
    /// It was opened for an earlier client, so no thread of the program has been woken for its present one.
    reused: bool,
    urgent_sent: bool,
}

impl<S> Wakeup<S> {
    /// `socket` is non-blocking, and sends a reset when it closes.
    pub(crate) fn new(socket: S, from: SocketAddr, to: SocketAddr, kind: WakeupKind) -> Self {
        Self { socket, from, to, kind, reused: false, urgent_sent: false }
    }

    pub(crate) fn socket(&self) -> &S {
        &self.socket
    }

    pub(crate) fn into_socket(self) -> S {
        self.socket
    }

    pub(crate) fn from(&self) -> SocketAddr {
        self.from
    }

    pub(crate) fn to(&self) -> SocketAddr {
        self.to
    }

    pub(crate) fn kind(&self) -> WakeupKind {
        self.kind
    }

    pub(crate) fn is_bridge_check(&self) -> bool {
        self.kind == WakeupKind::BridgeCheck
    }

    pub(crate) fn is_reused(&self) -> bool {
        self.reused
    }

    pub(crate) fn reuse(self) -> Self {
        Self { reused: true, ..self }
    }
}

impl Wakeup {
    /// Sends one byte, once, so that a listener with `TCP_DEFER_ACCEPT` lets the connection through. Urgent data is
    /// no part of the stream, so the connection can still carry a relayed client.
    pub(crate) fn send_urgent(&mut self) {
        let flags = libc::MSG_OOB | libc::MSG_NOSIGNAL;
        self.urgent_sent = self.urgent_sent || self.socket.send_with_flags(b"!", flags).is_ok();
    }

    pub(crate) fn is_refused(&self) -> bool {
        matches!(self.socket.take_error(), Ok(Some(error)) if error.kind() != io::ErrorKind::ConnectionReset)
    }
}
