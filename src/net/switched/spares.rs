//! A pool of new TCP sockets of another network namespace, made in batches because entering it takes a child process.

use std::io;

use bypassd_sys::netns::NetNs;
use bypassd_sys::tcp::tcp_socket;
use socket2::Socket;

const MAX_BATCH: usize = 32;

/// For each address family: the sockets, and how many were made last time.
#[derive(Default)]
pub(crate) struct Spares([(Vec<Socket>, usize); 2]);

impl Spares {
    /// `namespace` must be the same each time.
    pub(crate) fn take(&mut self, namespace: &NetNs, ipv6: bool) -> io::Result<Socket> {
        let (sockets, made) = &mut self.0[usize::from(ipv6)];
        if sockets.is_empty() {
            *made = (2 * *made).clamp(2, MAX_BATCH);
            *sockets = namespace.enter(|| (0..*made).map(|_| tcp_socket(ipv6)).collect())?;
        }
        sockets.pop().ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}
