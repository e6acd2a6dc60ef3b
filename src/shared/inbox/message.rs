//! The messages that carry inbound clients' sockets to a supervisor, and the kernel queue that holds them.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bypassd_sys::passing;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

/// The kernel doubles this, and charges about 770 bytes for a message. `net.core.wmem_max` may cut it.
const BUFFER_SIZE: usize = 192 << 10;

/// The next daemon reads those that a crash store holds, so variants are only ever added. No address is IPv4-mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum InboxMessage {
    /// With a client from another host.
    Remote { peer: SocketAddr, local: SocketAddr },
    /// With the server's end of a pair, and then the client's connection over the bridge if it is still there.
    /// `offer` is `None` if the client can no longer withdraw the pair.
    Pair { offer: Option<u64>, peer: SocketAddr, local: SocketAddr, joined: bool },
    /// A pair for this port has been confirmed or withdrawn, and that cannot wait for the supervisor's next check.
    Decided { port: u16 },
    /// With a client of a published port.
    Published { peer: SocketAddr, local: SocketAddr },
    /// With a connection from the backlog of the program's own listener, which has this cookie.
    #[serde(rename = "returned")]
    Native { peer: SocketAddr, listener: u64 },
    /// The program has the host listener with this cookie. With the container's listener that it has displaced, and then
    /// the port helper's.
    Direct { listener: u64 },
}

/// A datagram socket that is connected to itself, so that only those who hold it can send to it.
#[derive(Debug)]
pub(crate) struct MessageQueue(Socket);

impl MessageQueue {
    pub(crate) fn new() -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None)?;
        // With an empty name, the kernel picks one.
        socket.bind(&SockAddr::unix("")?)?;
        socket.connect(&socket.local_addr()?)?;
        socket.set_send_buffer_size(BUFFER_SIZE)?;
        let queue = Self(socket);
        // Another process may have sent something before the `connect`.
        while queue.discard() {}
        Ok(queue)
    }

    pub(crate) fn send(&self, message: &InboxMessage, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
        passing::send(self.as_fd(), &serde_json::to_vec(message)?, sockets).map(drop)
    }

    /// `None` if it is empty. The message is `None` if a newer daemon wrote it.
    pub(crate) fn receive(&self) -> Option<(Option<InboxMessage>, Vec<OwnedFd>)> {
        let mut bytes = [0; 256];
        let (size, sockets) = passing::receive(self.as_fd(), &mut bytes, 0).ok().filter(|got| got.0 > 0)?;
        Some((serde_json::from_slice(&bytes[..size]).ok(), sockets))
    }

    /// Drops the first message with its sockets, and gives whether there was one.
    pub(crate) fn discard(&self) -> bool {
        self.0.recv(&mut []).is_ok()
    }

    /// Later messages fail with `EPIPE`. Earlier ones can still be read.
    pub(crate) fn shut_down(&self) {
        let _ = self.0.shutdown(Shutdown::Read);
    }
}

impl From<OwnedFd> for MessageQueue {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl AsFd for MessageQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
