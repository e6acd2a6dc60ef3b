//! A proxy's handshake on a non-blocking socket, which may still be connecting.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_core::proxy::Handshake;
use nix::sys::socket::{MsgFlags, recv};
use socket2::Socket;
use std::os::fd::AsRawFd;

pub(crate) struct Tunnel {
    handshake: Handshake,
    pub(crate) began: Instant,
    has_asked: bool,
}

/// Where the proxy was at the last handshake, and how long that took.
#[derive(Clone, Copy)]
pub(crate) struct LastTunnel {
    pub(crate) proxy: SocketAddr,
    pub(crate) took: Duration,
}

impl Tunnel {
    /// For the connection to the proxy and the handshake together.
    pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

    pub(super) fn new(handshake: Handshake) -> Self {
        Self { handshake, began: Instant::now(), has_asked: false }
    }

    /// Whether it waits for the socket to be readable, and not writable.
    pub(crate) fn awaits_reply(&self) -> bool {
        self.has_asked
    }

    /// Fails with `WouldBlock` until the tunnel is open.
    pub(crate) fn advance(&mut self, socket: &Socket) -> io::Result<()> {
        let mut reply = [0; 1024];
        while let Some(request) = self.handshake.request() {
            // A new socket has room for any request.
            if !self.has_asked && socket.send_with_flags(&request, libc::MSG_NOSIGNAL)? < request.len() {
                return Err(ErrorKind::WriteZero.into());
            }
            self.has_asked = true;
            let size = recv(socket.as_raw_fd(), &mut reply, MsgFlags::MSG_PEEK)?;
            if size == 0 {
                return Err(io::Error::other("it has hung up, as some do when the server refuses"));
            }
            let (taken, is_whole) = self.handshake.hear(&reply[..size]).map_err(io::Error::other)?;
            recv(socket.as_raw_fd(), &mut reply[..taken], MsgFlags::empty())?;
            self.has_asked = !is_whole;
        }
        Ok(())
    }
}
