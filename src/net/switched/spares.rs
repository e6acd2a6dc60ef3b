//! Sockets of another namespace. Making one takes a child process, which may as well make several.

use std::io;

use bypassd_sys::netns::NetNs;
use bypassd_sys::tcp::tcp_socket;
use socket2::Socket;

const BATCH: usize = 32;

/// For each address family: the sockets, and how many were made last time.
#[derive(Default)]
pub struct Spares([(Vec<Socket>, usize); 2]);

impl Spares {
    /// `namespace` must be the same each time.
    pub fn take(&mut self, namespace: &NetNs, ipv6: bool) -> io::Result<Socket> {
        let (sockets, made) = &mut self.0[usize::from(ipv6)];
        if sockets.is_empty() {
            *made = (2 * *made).clamp(2, BATCH);
            *sockets = namespace.enter(|| (0..*made).map(|_| tcp_socket(ipv6)).collect())?;
        }
        sockets.pop().ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}
