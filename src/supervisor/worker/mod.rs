//! A second thread, for a container whose threads connect at a high rate. One thread alone spends its time waiting for
//! each caller to take its new socket, and keeps them all on one core.
//!
//! The worker has a snapshot of the record, and takes only plain `connect` and `getsockname` calls under the killable
//! wait. No signal takes those back, though before Linux 6.18 one can drop an answer that came in a single step. So it
//! shares no state with the supervisor: at any other call, and at any change, it ends.

mod receive_lock;
mod serve;

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use bypassd_core::record::Record;
use bypassd_ipc::protocol::Channel;
use bypassd_sys::process::Tid;
use bypassd_sys::seccomp::Notification;
use bypassd_sys::{table, tcp};

use crate::shared::journal::Journal;
use crate::supervisor::call::{Call, CallSource, Kind};
use crate::supervisor::events::{Events, Token};
use crate::supervisor::network::Network;
use crate::supervisor::process::CREATION;
use crate::supervisor::{Handles, Report, STACK};
use receive_lock::ReceiveLock;
use serve::WorkerConfig;

/// A worker starts after this many calls, each from another thread than the last and soon after it. As many in a row
/// from one thread end it.
const THRESHOLD: u32 = 64;
const SOON: Duration = Duration::from_millis(2);
/// The listeners and the two namespaces go in one message.
const MAX_SOURCES: usize = 16;
/// How long a stopping supervisor waits for its worker's last call.
const STOP_TIMEOUT: Duration = Duration::from_millis(200);

fn is_plain(call: &Call) -> bool {
    matches!(call.kind, Kind::Connect | Kind::SockName)
}

/// The supervisor's handle on its worker, whether or not one runs.
#[derive(Default)]
pub(crate) struct ConnectWorker {
    running: Option<(Channel, ReceiveLock)>,
    /// The network changed while the worker ran, so that may have switched a connection by the old rules.
    missed_change: bool,
    last: Option<(Tid, Instant)>,
    alternations: u32,
    /// A new worker could miss an epoll instance that is being made.
    not_before: Option<Instant>,
}

impl ConnectWorker {
    pub(crate) fn receive(&self, source: &Rc<CallSource>, events: &Events, journal: &Journal) -> Option<Notification> {
        match &self.running {
            Some((_, receive_lock)) => receive_lock.lock().take(source, events, journal),
            None => source.receive(journal),
        }
    }

    /// The worker takes no call after this.
    fn stop(&mut self) {
        self.alternations = 0;
        if let Some((link, receive_lock)) = &self.running {
            receive_lock.lock().stop();
            let _ = link.socket().shutdown(std::net::Shutdown::Write);
        }
    }

    pub(crate) fn note_change(&mut self) {
        self.missed_change |= self.running.is_some();
        self.stop();
    }

    /// Sees each call of the supervisor's before it is handled.
    pub(crate) fn observe(&mut self, call: &Call) {
        let now = Instant::now();
        if !is_plain(call) {
            self.hold_back();
            return self.stop();
        }
        match self.last.replace((call.tid, now)) {
            Some((tid, at)) if now - at < SOON => {
                self.alternations = self.alternations.saturating_add((tid != call.tid).into())
            }
            _ => self.alternations = 0,
        }
    }

    /// Keeps a new worker from starting for a moment, after a call that may have made an epoll instance.
    pub(crate) fn hold_back(&mut self) {
        self.not_before = Some(Instant::now() + CREATION);
    }

    /// Fails with `WouldBlock` if there is none yet, and in another way once the worker has ended.
    pub(crate) fn next_report(&mut self) -> io::Result<(Report, Vec<OwnedFd>)> {
        let received = self.running.as_ref().ok_or(io::ErrorKind::NotConnected)?.0.receive();
        self.running.take_if(|_| received.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock));
        received
    }

    /// Whether the network changed while the worker that has just ended was running.
    pub(crate) fn take_missed_change(&mut self) -> bool {
        std::mem::take(&mut self.missed_change)
    }

    /// Starts a worker if the container's state allows one. Without it, we are only slower.
    pub(crate) fn start(
        &mut self,
        handles: &Handles,
        record: &Record,
        sources: &[Rc<CallSource>],
        network: &Network,
        events: &Events,
    ) {
        let is_possible = sources.len() <= MAX_SOURCES
            && sources.iter().all(|source| source.traps().killable)
            && !handles.journal.has_seen_landlock()
            && !record.attachments.iter().any(|attachment| attachment.network.options.has_unpublished_clients())
            && network.has_host_sockets()
            && !network.view().has_net_admin()
            && thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
        let spawn = || -> io::Result<_> {
            let ((ours, theirs), receive_lock) = (Channel::pair()?, ReceiveLock::default());
            let namespaces = [network.view().namespace().as_fd(), network.view().podman_namespace().as_fd()];
            let listeners = sources.iter().map(|source| source.listener().as_fd());
            ours.send(&(), &listeners.chain(namespaces).collect::<Vec<_>>())?;
            events.watch(&ours, Token::Worker, libc::EPOLLIN)?;
            let config = WorkerConfig {
                handles: Handles { journal: Arc::new(handles.journal.for_worker()), ..handles.clone() },
                record: record.clone(),
                sources: sources.iter().map(|source| (source.serial(), source.container().to_owned())).collect(),
                receive_lock: receive_lock.clone(),
            };
            let builder = thread::Builder::new().name(thread::current().name().unwrap_or_default().into());
            table::spawn(builder.stack_size(STACK), theirs.into(), |table, link| {
                drop(serve::run(config, table, link))
            })?;
            Ok((ours, receive_lock))
        };
        self.running = is_possible.then(spawn).and_then(Result::ok);
    }

    /// Whether calls have been coming from several threads at a high rate, and no worker runs.
    pub(crate) fn is_wanted(&mut self) -> bool {
        let is_busy = self.alternations >= THRESHOLD;
        if is_busy {
            self.alternations = 0;
        }
        is_busy && self.running.is_none() && self.not_before.is_none_or(|time| time <= Instant::now())
    }
}

impl Drop for ConnectWorker {
    fn drop(&mut self) {
        self.stop();
        if let Some((link, _)) = &self.running {
            tcp::await_event(link, libc::POLLHUP, STOP_TIMEOUT);
        }
    }
}
