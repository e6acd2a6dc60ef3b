//! Connections that the daemon has started for a `connect` which a signal then took back. The kernel usually repeats
//! the call, and the server must not see two connections for it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_sys::process::Tid;
use bypassd_sys::tcp;
use socket2::Socket;

use crate::supervisor::call::Call;

/// Without `SA_RESTART` the call may never come back.
const KEPT_FOR: Duration = Duration::from_secs(1);
const MAX: usize = 256;

struct Entry {
    call: (Tid, [u64; 7], SocketAddr),
    socket: Socket,
    until: Instant,
}

/// The oldest comes first.
#[derive(Default)]
pub(crate) struct Started(Vec<Entry>);

impl Started {
    pub(crate) fn keep(&mut self, call: &Call, to: SocketAddr, socket: Socket) {
        if self.0.len() == MAX {
            tcp::reset(self.0.remove(0).socket);
        }
        self.0.push(Entry { call: (call.tid, call.registers, to), socket, until: Instant::now() + KEPT_FOR });
    }

    pub(crate) fn take(&mut self, call: &Call, to: SocketAddr) -> Option<Socket> {
        let index = self.0.iter().position(|entry| entry.call == (call.tid, call.registers, to))?;
        Some(self.0.remove(index).socket)
    }

    /// Resets those whose call has not come back, and gives when the next is due.
    pub(crate) fn expire(&mut self, now: Instant) -> Option<Instant> {
        let overdue = self.0.partition_point(|entry| entry.until <= now);
        self.0.drain(..overdue).for_each(|entry| tcp::reset(entry.socket));
        self.0.first().map(|entry| entry.until)
    }
}
