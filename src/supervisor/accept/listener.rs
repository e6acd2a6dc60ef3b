//! What the supervisor knows of a program's listening sockets, and a short-lived cache of it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::net::switched::Settings;

/// Reading a listener's options takes longer than the rest of an `accept`. They are cached for a tenth of the time for
/// which it has been accepting without a pause, up to this long.
const MAX_AGE: Duration = Duration::from_millis(20);
const PAUSE: Duration = Duration::from_millis(1);
const MAX_CACHED: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Listener {
    pub(crate) cookie: u64,
    pub(crate) address: SocketAddr,
    pub(crate) only_v6: bool,
    pub(crate) reuse_port: bool,
    pub(crate) defer_accept: bool,
    /// It has an option that a host socket cannot honour.
    pub(crate) unsupported_option: bool,
}

impl Listener {
    /// Whether the kernel would give it every client for its address. If not, only a wake-up connection can show
    /// which listener a client is for.
    pub(crate) fn gets_every_client(&self) -> bool {
        !self.reuse_port && !self.unsupported_option
    }
}

/// A listener, with the socket options that its clients inherit.
pub(crate) type ListenerOptions = Arc<(Listener, Settings)>;

struct Entry {
    options: ListenerOptions,
    busy_since: Instant,
    expires: Instant,
}

/// The entry that was read longest ago comes first.
#[derive(Default)]
pub(crate) struct ListenerCache(Vec<Entry>);

impl ListenerCache {
    fn entry(&self, cookie: u64) -> Option<&Entry> {
        self.0.iter().rfind(|entry| entry.options.0.cookie == cookie)
    }

    pub(crate) fn get(&self, cookie: u64, now: Instant) -> Option<ListenerOptions> {
        self.entry(cookie).filter(|entry| now < entry.expires).map(|entry| Arc::clone(&entry.options))
    }

    pub(crate) fn insert(&mut self, options: ListenerOptions, now: Instant) {
        let cookie = options.0.cookie;
        let busy_since = match self.entry(cookie) {
            Some(old) if now < old.expires + PAUSE => old.busy_since,
            // A short pause only halves the busy time: on a loaded machine it is the scheduler's doing.
            Some(old) if now < old.expires + MAX_AGE => now - (old.expires - old.busy_since).min(10 * MAX_AGE) / 2,
            _ => now,
        };
        self.0.retain(|old| old.options.0.cookie != cookie);
        if self.0.len() == MAX_CACHED {
            self.0.remove(0);
        }
        self.0.push(Entry { options, busy_since, expires: now + ((now - busy_since) / 10).min(MAX_AGE) });
    }
}
