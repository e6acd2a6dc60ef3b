//! The deputy's own thread.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::is_plain;
use super::roster::Roster;
use crate::ports::inbox::Recipient;
use crate::protocol::Channel;
use crate::state::{Journal, Record};
use crate::supervisor::call::{Decoder, Source};
use crate::supervisor::events::{Events, Token};
use crate::supervisor::site::Site;
use crate::supervisor::tally::Tally;
use crate::supervisor::wait;
use crate::switched::Seal;
use crate::sys::seccomp::Listener;
use crate::sys::table::OwnTable;

/// It ends after this long without a call.
const PAUSE: Duration = Duration::from_millis(100);

/// All that a deputy knows, apart from its descriptors.
pub struct Brief {
    pub record: Record,
    /// The serial number and the container of each listener.
    pub sources: Vec<(u64, String)>,
    pub journal: Arc<Journal>,
    pub recipient: Arc<Recipient>,
    pub seal: Arc<Seal>,
    pub roster: Roster,
}

impl Brief {
    pub fn serve(self, table: OwnTable, link: OwnedFd) -> io::Result<()> {
        let (link, events) = (Rc::new(Channel::from(link)), Rc::new(Events::new()?));
        let ((), mut fds) = link.receive()?;
        let namespaces = fds.split_off(self.sources.len().min(fds.len())).try_into();
        let namespaces = namespaces.map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))?;
        let tally = Rc::new(Tally::new(Arc::clone(&self.journal), Rc::clone(&link)));
        let mut site = Site::open(
            namespaces,
            Rc::new(table),
            Rc::clone(&events),
            tally,
            Arc::clone(&self.recipient),
            Arc::clone(&self.seal),
        )?;
        site.outbound.deputy = true;
        site.view.configure(&self.record, site.guards.host_seals());
        for fd in site.view.event_sockets().map(|socket| socket.0).chain([link.as_fd()]) {
            events.once(fd, Token::Orders, libc::EPOLLIN)?;
        }
        let mut sources = Vec::new();
        for ((serial, container), fd) in self.sources.iter().cloned().zip(fds) {
            sources.push(Rc::new(Source::new(serial, Listener::new(fd)?, container)));
        }
        sources.iter().for_each(|source| source.follow(&self.record));
        self.take_calls(&sources, &events, &mut site)
    }

    /// A call that is not for a deputy stays in the journal, where the supervisor finds it.
    fn take_calls(&self, sources: &[Rc<Source>], events: &Events, site: &mut Site) -> io::Result<()> {
        let (mut decoder, mut ready, mut until) = (Decoder::default(), Vec::new(), Instant::now() + PAUSE);
        while Instant::now() < until {
            if wait(sources, events, Some(until), &mut ready)? && !forget_ended(events, site) {
                break;
            }
            for (source, open) in ready.drain(..) {
                let mut shift = self.roster.lock();
                if shift.over || !open {
                    return Ok(());
                }
                let Some(notification) = shift.take(&source, events, &self.journal) else { continue };
                drop(shift);
                if let Ok(Some(call)) = decoder.decode(&source, notification, false)
                    && is_plain(&call)
                {
                    site.handle(call, None);
                }
                if self.journal.slot(0).source.load(Relaxed) != 0 {
                    return Ok(());
                }
                until = Instant::now() + PAUSE;
            }
        }
        Ok(())
    }
}

/// Gives whether threads that have ended are the only news.
fn forget_ended(events: &Events, site: &mut Site) -> bool {
    let (tokens, more) = events.take();
    for token in tokens {
        let Token::Exit(tid) = token else { return false };
        site.tasks.forget(tid);
    }
    !more
}
