//! The meter: each container's bytes over switched sockets, and the connection log.
//!
//! No `close` is trapped. Supervisors enter connections in the `ledger`, and the `listener` thread hears of their ends
//! from the kernel. Those announcements slow every connection of the machine, so it listens only while there is a
//! connection to follow. If nobody watches and no log needs them, it also stops when an allowance is used up. What is
//! missed is counted, so that a total with a gap is known as such.

mod account;
mod connection;
mod ledger;
mod listener;
mod log;
mod table;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use bypassd_core::log::{Event, LogRecord};
use bypassd_core::policy::Reason;
use bypassd_ipc::protocol::intercept::Job;
use bypassd_sys::closed::{Announcements, Closed};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::access::Ruling;
use super::journal::{Outcome, Total};
use super::store::Stored;
use ledger::{Entry, Ledger};
use listener::{Command, Listener};
use log::ConnectionLog;

pub(crate) use account::Account;
pub(crate) use connection::without_ticket;
pub use connection::{Connection, Details};
pub use table::Table;

/// The longest that a call waits for the listener to start, which takes one switch of threads.
const START_TIMEOUT: Duration = Duration::from_millis(50);
const STACK: usize = 256 << 10;

/// The part that supervisors share. It holds no descriptor, since they have tables of their own.
pub(crate) struct Meter {
    ledger: Mutex<Ledger>,
    started: Condvar,
    commands: mpsc::Sender<Command>,
    log: Arc<ConnectionLog>,
}

impl Meter {
    pub(crate) fn log(&self) -> &ConnectionLog {
        &self.log
    }

    /// Has the listener listen before the caller lets go of a socket.
    fn ensure_listening(&self, ledger: &mut MutexGuard<'_, Ledger>) {
        if !ledger.is_listening && !ledger.is_empty() {
            let _ = self.commands.send(Command::Listen);
            if self.started.wait_while_for(ledger, |ledger| !ledger.is_listening, START_TIMEOUT).timed_out() {
                ledger.note_gap(Instant::now());
            }
        }
    }

    /// Follows a new connection if that is wanted. The caller has a copy of its socket, and `cookie` reads that's.
    /// `details` are for one that the log has admitted.
    pub(crate) fn open(
        &self,
        (account, row): (&Arc<Account>, usize),
        outcome: Outcome,
        details: Option<Details>,
        cookie: impl FnOnce() -> io::Result<u64>,
    ) {
        // What sockmap has redirected is in no socket's counts.
        let is_joined = matches!(outcome, Outcome::Joined | Outcome::JoinedIn);
        let is_wanted = details.is_some() || (!is_joined && self.ledger.lock().wants(account, row, Instant::now()));
        let is_followed = is_wanted.then(cookie).and_then(Result::ok).is_some_and(|cookie| {
            details.inspect(|details| self.log.add(cookie, account.describe(row, outcome, details)));
            let mut ledger = self.ledger.lock();
            let had_room = ledger.open(account, Connection { cookie, row, outcome, counted: [0; 2], details });
            self.ensure_listening(&mut ledger);
            had_room
        });
        if outcome.is_switched() && (is_joined || !is_followed) {
            account.miss(row);
        }
    }

    /// Logs a refusal, or the start of a connection that a helper follows. `id` is for [`Self::log_end`].
    pub(crate) fn log_start(&self, (account, row): (&Account, usize), id: u64, outcome: Outcome, details: &Details) {
        self.log.add(id, account.describe(row, outcome, details));
    }

    /// Counts what a policy has refused, and gives whether it gets a record from [`Self::log_ruling`].
    pub(crate) fn admits_ruling(&self, (account, row): (&Account, usize), ruling: &Ruling) -> bool {
        if ruling.refuses() {
            account.count(row, Outcome::Refused(ruling.reason));
        }
        !ruling.allowed && self.log.admits(account, row, Outcome::Refused(ruling.reason))
    }

    /// `protocol` is for others than TCP and UDP. With `dns`, the peer is left out.
    pub(crate) fn log_ruling(
        &self,
        (account, row): (&Account, usize),
        ruling: Ruling,
        details: &Details,
        protocol: Option<String>,
    ) {
        let refusal = account.describe(row, Outcome::Refused(ruling.reason), details);
        let mut record = ruling.record(refusal);
        record.peer.take_if(|_| protocol.as_deref() == Some("dns"));
        self.log.add(0, LogRecord { protocol: protocol.or(record.protocol), ..record });
    }

    /// Counts a connection that an interceptor is to carry, and gives whether it gets records.
    pub(crate) fn admits_diverted(&self, (account, row): (&Account, usize), why: Reason) -> bool {
        account.count(row, Outcome::Left(why));
        self.log.admits(account, row, Outcome::Left(why))
    }

    /// Logs its start, or its end with the bytes and the time.
    pub(crate) fn log_diverted(&self, account: &Account, job: &Job, end: Option<([u64; 2], u64)>) {
        let start = account.describe(job.row, Outcome::SwitchedOut, &job.into());
        let mut record = LogRecord { path: Some(job.way.name().into()), name: job.name.clone(), ..start };
        if let Some((bytes, at)) = end {
            [record.bytes_sent, record.bytes_received] = bytes.map(Some);
            (record.event, record.time_usec) = (Event::Close, at);
            record.duration_usec = Some(at.saturating_sub(job.began_usec));
        }
        self.log.add(job.id, record);
    }

    pub(crate) fn log_end(&self, account: &Account, connection: Connection, bytes: Option<[u64; 2]>, at: Option<u64>) {
        let Connection { cookie, row, outcome, details: Some(details), .. } = connection else { return };
        let bytes = bytes.filter(|_| !matches!(outcome, Outcome::Joined | Outcome::JoinedIn));
        let record = LogRecord {
            time_usec: at.unwrap_or_else(connection::now),
            event: Event::Close,
            bytes_sent: bytes.map(|bytes| bytes[0]),
            bytes_received: bytes.map(|bytes| bytes[1]),
            duration_usec: at.filter(|_| details.began != 0).map(|at| at.saturating_sub(details.began)),
            ..account.describe(row, outcome, &details)
        };
        self.log.add(cookie, record);
    }

    /// Sets the account's host listeners on which a program accepts unseen: the host's ports, each with the
    /// container's.
    pub(crate) fn set_direct(&self, account: &Arc<Account>, ports: &[(u16, u16)]) {
        let mut ledger = self.ledger.lock();
        ledger.set_direct(account, ports);
        if ledger.wants(account, 0, Instant::now()) {
            self.ensure_listening(&mut ledger);
        } else if !ports.is_empty() {
            account.miss(0);
        }
    }

    /// Somebody asks for the traffic, and a search of all containers follows.
    pub(crate) fn watch(&self) {
        let mut ledger = self.ledger.lock();
        ledger.watch(Instant::now());
        self.ensure_listening(&mut ledger);
    }

    /// The search has found an open socket, and holds a copy of it.
    pub(crate) fn observe(&self, account: &Arc<Account>, found: Connection, payload: [u64; 2]) {
        let mut ledger = self.ledger.lock();
        ledger.observe(account, found, payload);
        self.ensure_listening(&mut ledger);
    }

    /// After the search, gives a way to each row's bytes sent, bytes received and uncounted connections.
    pub(crate) fn totals(&self) -> impl Fn(&Account, usize) -> [u64; 3] + use<> {
        let mut ledger = self.ledger.lock();
        let (expired, doubtful) = (ledger.expire(Instant::now()), ledger.doubtful());
        drop(ledger);
        self.log_unknown_ends(expired);
        move |account, row| {
            let [sent, received, uncounted] =
                [Total::Sent, Total::Received, Total::Uncounted].map(|total| account.total(row, total));
            [sent, received, uncounted + doubtful.get(&(account.key(), row)).unwrap_or(&0)]
        }
    }

    fn log_unknown_ends(&self, entries: Vec<Entry>) {
        entries.into_iter().for_each(|entry| self.log_end(&entry.account, entry.connection, None, None));
    }

    fn note_listening(&self, has_failed: bool) {
        let mut ledger = self.ledger.lock();
        ledger.is_listening = true;
        if has_failed {
            ledger.note_gap(Instant::now());
        }
        self.started.notify_all();
    }

    fn note_closed(&self, closed: Closed, is_hosts: bool) {
        let mut ledger = self.ledger.lock();
        // On the loopback, the port's clients are the port helper's or the container's own.
        let is_client = is_hosts && !closed.peer.ip().is_loopback() && !closed.peer.ip().is_unspecified();
        let direct = is_client.then(|| ledger.direct(closed.local.port())).flatten();
        let mut entry = ledger.close(closed.cookie, closed.payload);
        if let Some((account, port)) = direct {
            let row = entry.as_ref().map_or(0, |entry| entry.connection.row);
            let unseen =
                Connection { cookie: closed.cookie, row, outcome: Outcome::SwitchedIn, counted: [0; 2], details: None };
            entry =
                entry.or_else(|| ledger.open(&account, unseen).then(|| ledger.close(closed.cookie, closed.payload))?);
            if let Some(entry) = entry.as_mut().filter(|_| self.log.admits(&account, row, unseen.outcome)) {
                let ends = [(std::net::Ipv4Addr::UNSPECIFIED, port).into(), closed.peer];
                entry.connection.details = Some(Details { began: 0, ..Details::new(true, ends) });
            }
        }
        drop(ledger);
        let Some(Entry { account, mut connection, .. }) = entry else { return };
        if let Some(details) = connection.details.as_mut().filter(|details| details.local.port() == 0) {
            details.local.set_port(closed.local.port());
        }
        self.log_end(&account, connection, closed.payload.map(|_| connection.counted), Some(connection::now()));
    }

    fn forget(&self, account: &Arc<Account>) {
        let left = self.ledger.lock().forget(account);
        self.log_unknown_ends(left);
        self.log.forget(account);
    }
}

/// The main thread's handle.
pub(crate) struct MeterOwner {
    meter: Arc<Meter>,
    nudge: Arc<EventFd>,
    /// Until its thread starts.
    listener: Option<Listener>,
}

impl MeterOwner {
    /// Goes on with the `stored` table and queue of an earlier daemon, if there are any.
    pub(crate) fn open(stored: &[(Stored, OwnedFd)]) -> io::Result<Self> {
        let kept = |name: Stored, make: &dyn Fn() -> io::Result<OwnedFd>| {
            let found = stored.iter().find(|found| found.0 == name);
            found.map_or_else(|| make().inspect(|new| name.keep(new.as_fd())), |found| found.1.try_clone())
        };
        let file = kept(Stored::Connections, &|| Ok(memfd_create("bypassd-connections", MFdFlags::MFD_CLOEXEC)?))?;
        let host = kept(Stored::Announcements, &|| Announcements::open()?.as_fd().try_clone_to_owned())?;
        let (ledger, (commands, received)) = (Mutex::new(Ledger::new(Table::open(file.as_fd())?)), mpsc::channel());
        let meter = Arc::new(Meter { ledger, started: Condvar::new(), commands, log: Arc::default() });
        let nudge = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let listener = Listener::new(Arc::clone(&meter), host.into(), (received, Arc::clone(&nudge)))?;
        let (log, socket) = (Arc::clone(&meter.log), UnixDatagram::unbound()?);
        thread::Builder::new().name("log".into()).stack_size(STACK).spawn(move || log.write_to(&socket))?;
        Ok(Self { meter, nudge, listener: Some(listener) })
    }

    pub(crate) fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    /// Gives a namespace the connections that an earlier daemon followed for it.
    pub(crate) fn resume(&self, account: &Arc<Account>) {
        self.meter.ledger.lock().resume(account, Instant::now());
    }

    /// Starts to read announcements, once all namespaces of an earlier daemon are resumed.
    pub(crate) fn start(&mut self) -> io::Result<()> {
        self.meter.ledger.lock().end_recovery();
        let Some(listener) = self.listener.take() else { return Ok(()) };
        thread::Builder::new().name("meter".into()).stack_size(STACK).spawn(move || listener.run()).map(drop)
    }

    fn send(&self, command: Command) {
        let _ = (self.meter.commands.send(command), self.nudge.write(1));
    }

    /// Adds the announcements of a pair's namespace, or of the container's own.
    pub(crate) fn add_source(&self, account: &Arc<Account>, source: OwnedFd) {
        self.send(Command::Source(Arc::clone(account), source.into()));
    }

    pub(crate) fn end(&self, account: &Arc<Account>) {
        self.send(Command::End(Arc::clone(account)));
    }

    /// With no container left, no next daemon need come, so the stored socket must not go on listening.
    pub(crate) fn stop(&self, has_containers: bool) {
        self.meter.log.flush(Duration::from_millis(200));
        if !has_containers {
            [Stored::Connections, Stored::Announcements].iter().for_each(Stored::forget);
        }
    }
}
