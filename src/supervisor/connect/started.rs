//! Connections that the daemon has started for a `connect` which a signal then took back. The kernel usually repeats
//! the call, and the server must not see two connections for it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bypassd_sys::process::Tid;
use bypassd_sys::tcp;
use parking_lot::Mutex;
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
pub(crate) struct Started(Mutex<Vec<Entry>>);

impl Started {
    pub(crate) fn keep(&self, call: &Call, to: SocketAddr, socket: Socket) {
        let mut entries = self.0.lock();
        if entries.len() == MAX {
            tcp::reset(entries.remove(0).socket);
        }
        entries.push(Entry { call: (call.tid, call.registers, to), socket, until: Instant::now() + KEPT_FOR });
    }

    pub(crate) fn take(&self, call: &Call, to: SocketAddr) -> Option<Socket> {
        let mut entries = self.0.lock();
        let index = entries.iter().position(|entry| entry.call == (call.tid, call.registers, to))?;
        Some(entries.remove(index).socket)
    }

    /// Resets those whose call has not come back, and gives when the next is due.
    pub(crate) fn expire(&self, now: Instant) -> Option<Instant> {
        let mut entries = self.0.lock();
        let overdue = entries.partition_point(|entry| entry.until <= now);
        entries.drain(..overdue).for_each(|entry| tcp::reset(entry.socket));
        entries.first().map(|entry| entry.until)
    }
}
