//! A second thread, for a container whose threads connect in a rush. One alone spends its time waiting for each
//! caller to take its new socket, and keeps them all on one core.
//!
//! The deputy works from a snapshot, and only on plain `connect` and `getsockname` calls under the killable wait. No
//! signal takes those back, though before Linux 6.18 one can drop an answer that came in a single step. So it shares
//! no state with the supervisor: at any other call, and at any change, it ends.

mod roster;
mod serve;

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use roster::Roster;
use serve::Brief;

use super::call::{Call, Kind, Source};
use super::epolls::CREATION;
use super::events::{Events, Token};
use super::{Report, STACK, Supervisor, receive};
use crate::protocol::Channel;
use crate::state::Journal;
use crate::sys::process::Tid;
use crate::sys::seccomp::Notification;
use crate::sys::{table, tcp};

/// A rush is this many calls, each from another thread than the last and soon after it. As many in a row from one
/// thread end it.
const RUSH: u32 = 64;
const SOON: Duration = Duration::from_millis(2);
/// Its listeners and the two namespaces go in one message.
const MOST_SOURCES: usize = 16;
/// How long a stopping supervisor waits for its deputy's last call.
const FAREWELL: Duration = Duration::from_millis(200);

fn is_plain(call: &Call) -> bool {
    matches!(call.kind, Kind::Connect | Kind::SockName)
}

/// The supervisor's side.
#[derive(Default)]
pub struct Deputy {
    serving: Option<(Channel, Roster)>,
    /// The network changed while it served, so it may have switched a connection by the old rules.
    disturbed: bool,
    last: Option<(Tid, Instant)>,
    turns: u32,
    /// A new deputy could miss an epoll instance that is being made.
    not_before: Option<Instant>,
}

impl Deputy {
    pub fn receive(&self, source: &Rc<Source>, events: &Events, journal: &Journal) -> Option<Notification> {
        match &self.serving {
            Some((_, roster)) => roster.lock().take(source, events, journal),
            None => receive(source, journal),
        }
    }

    /// It takes no call after this.
    fn dismiss(&mut self) {
        self.turns = 0;
        if let Some((link, roster)) = &self.serving {
            roster.lock().over = true;
            let _ = link.socket().shutdown(std::net::Shutdown::Write);
        }
    }

    pub fn disturb(&mut self) {
        self.disturbed |= self.serving.is_some();
        self.dismiss();
    }

    /// Sees each call of the supervisor's before it is handled.
    pub fn observe(&mut self, call: &Call) {
        let now = Instant::now();
        if !is_plain(call) {
            self.not_before = Some(now + CREATION);
            return self.dismiss();
        }
        match self.last.replace((call.tid, now)) {
            Some((tid, at)) if now - at < SOON => self.turns = self.turns.saturating_add((tid != call.tid).into()),
            _ => self.turns = 0,
        }
    }

    fn is_wanted(&mut self) -> bool {
        let rushed = self.turns >= RUSH;
        if rushed {
            self.turns = 0;
        }
        rushed && self.serving.is_none() && self.not_before.is_none_or(|time| time <= Instant::now())
    }
}

impl Drop for Deputy {
    fn drop(&mut self) {
        self.dismiss();
        if let Some((link, _)) = &self.serving {
            tcp::await_event(link, libc::POLLHUP, FAREWELL);
        }
    }
}

impl Supervisor {
    pub(super) fn appoint_deputy(&mut self) {
        if self.deputy.is_wanted() && self.can_have_deputy() {
            // Without one, we are only slower.
            self.deputy.serving = self.start_deputy().ok();
        }
    }

    fn can_have_deputy(&self) -> bool {
        self.sources.len() <= MOST_SOURCES
            && self.sources.iter().all(|source| source.traps.get().killable)
            && !self.journal.has_seen_landlock()
            && !self.record.attachments.iter().any(|attachment| attachment.network.options.brings_guests())
            && self.site.as_ref().is_some_and(|site| site.review.is_exposed() && !site.view.is_vigilant())
            && thread::available_parallelism().is_ok_and(|cores| cores.get() > 1)
    }

    fn start_deputy(&self) -> io::Result<(Channel, Roster)> {
        let view = &self.site.as_ref().ok_or(io::ErrorKind::NotFound)?.view;
        let ((ours, theirs), roster) = (Channel::pair()?, Roster::default());
        let namespaces = [view.namespace().as_fd(), view.podman_namespace().as_fd()];
        let listeners = self.sources.iter().map(|source| source.listener.as_fd());
        ours.send(&(), &listeners.chain(namespaces).collect::<Vec<_>>())?;
        self.events.watch(&ours, Token::Deputy, libc::EPOLLIN)?;
        let brief = Brief {
            record: self.record.clone(),
            sources: self.sources.iter().map(|source| (source.serial, source.container.clone())).collect(),
            journal: Arc::new(self.journal.for_deputy()),
            recipient: Arc::clone(&self.recipient),
            seal: Arc::clone(&self.seal),
            roster: roster.clone(),
        };
        let builder = thread::Builder::new().name(thread::current().name().unwrap_or_default().into());
        table::spawn(builder.stack_size(STACK), theirs.into(), |table, link| drop(brief.serve(table, link)))?;
        Ok((ours, roster))
    }

    pub(super) fn hear_deputy(&mut self) {
        while let Some((link, _)) = &self.deputy.serving {
            match link.receive::<Report>() {
                Ok((report, fds)) => self.report_with(&report, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => self.deputy.serving = None,
            }
        }
        if let Some(site) = &mut self.site {
            site.expose();
            site.view.unsettled |= std::mem::take(&mut self.deputy.disturbed);
        }
        self.relieve_deputy();
    }

    /// Handles the call that a deputy has left behind, if there is one.
    pub(super) fn relieve_deputy(&mut self) {
        let theirs = self.journal.for_deputy();
        if theirs.slot(0).source.load(Relaxed) != 0 {
            self.journal.slot(0).copy_from(theirs.slot(0));
            theirs.slot(0).clear();
            self.deputy.not_before = Some(Instant::now() + CREATION);
            self.handle_again();
        }
    }
}
