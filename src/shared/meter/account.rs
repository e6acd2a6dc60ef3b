//! One network namespace, as the meter and the log know it.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bypassd_core::log::{Event, LogRecord};
use bypassd_core::policy::{Log, Reason};
use bypassd_core::ports::Transport;
use bypassd_core::record::Record;
use parking_lot::Mutex;

use super::connection::Details;
use crate::shared::journal::{Journal, Outcome, Total};
use crate::shared::store::short;

#[derive(Default)]
struct Known {
    level: Log,
    /// The short ID and the name of each row's last container. Its connections can close after it has ended.
    containers: BTreeMap<usize, [String; 2]>,
    addresses: Vec<IpAddr>,
}

pub(crate) struct Account {
    key: u64,
    journal: Arc<Journal>,
    known: Mutex<Known>,
}

impl Account {
    pub(crate) fn new(record: &Record, journal: Arc<Journal>) -> Arc<Self> {
        #[allow(deprecated, reason = "the one hash of the standard library that is the same in every release")]
        let mut hasher = std::hash::SipHasher::new();
        hasher.write(record.owner.as_bytes());
        // A container that is started again keeps its ID, and gets a new key for its labels.
        hasher.write_u64(record.label_key.unwrap_or_default()[0]);
        let account = Self { key: hasher.finish(), journal, known: Mutex::default() };
        account.follow(record);
        Arc::new(account)
    }

    pub(crate) fn follow(&self, record: &Record) {
        let mut known = self.known.lock();
        let members = record.containers.iter().filter(|member| member.row != 0);
        for (row, id, name) in
            members.map(|one| (one.row, &one.id, &one.name)).chain([(0, &record.owner, &record.name)])
        {
            known.containers.insert(row, [short(id), if name.is_empty() { short(id) } else { name }].map(String::from));
        }
        known.level = record.log().unwrap_or(known.level);
        known.addresses.clone_from(&record.addresses);
    }

    /// The same for the next daemon.
    pub(super) fn key(&self) -> u64 {
        self.key
    }

    pub(crate) fn level(&self) -> Log {
        self.known.lock().level
    }

    pub(super) fn add(&self, row: usize, [sent, received]: [u64; 2]) {
        self.journal.total(row, Total::Sent).fetch_add(sent, Relaxed);
        self.journal.total(row, Total::Received).fetch_add(received, Relaxed);
    }

    pub(super) fn count(&self, row: usize, outcome: Outcome) {
        self.journal.add(row, outcome, 1);
    }

    /// Notes a switched connection whose bytes are lost.
    pub(super) fn miss(&self, row: usize) {
        self.journal.total(row, Total::Uncounted).fetch_add(1, Relaxed);
    }

    pub(super) fn total(&self, row: usize, total: Total) -> u64 {
        self.journal.total(row, total).load(Relaxed)
    }

    /// A record that names the container, and nothing else.
    pub(super) fn record(&self, row: usize, event: Event, time_usec: u64) -> LogRecord {
        let [container_id, container] = self.known.lock().containers.get(&row).cloned().unwrap_or_default();
        LogRecord { time_usec, event, container, container_id, ..LogRecord::default() }
    }

    /// The container's end as text. Until the kernel has connected a socket, that has no address and no port.
    fn local_text(&self, Details { local, peer, .. }: &Details) -> String {
        let own = || self.known.lock().addresses.iter().rfind(|own| own.is_ipv4() == peer.is_ipv4()).copied();
        let ip = match local.ip().is_unspecified() {
            true if peer.ip().is_loopback() => peer.ip(),
            true => own().unwrap_or(local.ip()),
            false => local.ip(),
        };
        if local.port() == 0 { ip.to_string() } else { SocketAddr::new(ip, local.port()).to_string() }
    }

    /// The record of a connection's start, or of its refusal.
    pub(super) fn describe(&self, row: usize, outcome: Outcome, details: &Details) -> LogRecord {
        let (path, reason) = match outcome {
            Outcome::SwitchedOut | Outcome::SwitchedIn => (Some("host"), None),
            Outcome::RemoteOut | Outcome::RemoteIn => (Some("remote"), None),
            Outcome::Paired | Outcome::PairedIn => (Some("pair"), None),
            Outcome::Joined | Outcome::JoinedIn => (Some("sockmap"), None),
            Outcome::Proxied => (Some("proxy"), None),
            Outcome::Left(Reason::Loopback) => (Some("loopback"), None),
            Outcome::Left(reason) => (Some("bridge"), Some(reason)),
            Outcome::Relayed(reason) => (Some("relay"), Some(reason)),
            Outcome::Refused(reason) => (None, Some(reason)),
        };
        let (event, verdict) = if path.is_some() { (Event::Open, "allowed") } else { (Event::Refused, "refused") };
        let name = |name: [u8; 16]| String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned();
        LogRecord {
            program: details.program.map(|program| name(program.1)),
            pid: details.program.map(|program| program.0),
            direction: Some(if details.inbound { "in" } else { "out" }.into()),
            protocol: Some(if details.transport == Transport::Udp { "udp" } else { "tcp" }.into()),
            local: Some(self.local_text(details)),
            peer: Some(if details.peer.port() == 0 { details.peer.ip().to_string() } else { details.peer.to_string() }),
            path: path.map(String::from),
            verdict: Some(verdict.into()),
            reason: reason.map(|reason| reason.name().into()),
            ..self.record(row, event, details.began)
        }
    }
}
