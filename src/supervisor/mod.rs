//! The trap loop. Each network namespace has a thread of its own, so nothing that a container does, not even a
//! page fault that never ends, can hold up another.

mod accept;
mod bound;
mod call;
mod connect;
mod delegated;
mod deputy;
mod epolls;
mod events;
mod guards;
mod handover;
mod helper;
mod landlock;
mod listening;
mod messages;
mod names;
mod orders;
mod outbound;
mod pair;
mod parked;
mod remote;
mod repeats;
mod reuse;
mod review;
mod search;
mod site;
mod started;
mod stream;
mod swap;
mod switch;
mod tally;
mod tasks;
mod timed;
mod timer;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use call::{Decoder, Kind, Reply, Source};
use deputy::Deputy;
use events::{Events, Token};
pub use messages::{Order, Published, PublishedPort, Report};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use site::{Origin, Site};
use tally::Tally;
pub use tally::report_next_count;

use crate::ports::inbox::Recipient;
use crate::protocol::Channel;
use crate::state::{Journal, Record};
use crate::switched::Seal;
use crate::sys::seccomp::Notification;
use crate::sys::table::{self, OwnTable};

const STACK: usize = 512 << 10;

static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// How many supervisors there are.
fn count() -> usize {
    RUNNING.load(Relaxed)
}

/// Starts a supervisor, and gives the channel to it. The thread ends when the channel closes.
pub fn spawn(
    name: String,
    journal: Arc<Journal>,
    published: Arc<Published>,
    recipient: Arc<Recipient>,
    seal: Arc<Seal>,
) -> io::Result<Channel> {
    let (ours, theirs) = Channel::pair()?;
    table::spawn(thread::Builder::new().name(name).stack_size(STACK), theirs.into(), move |table, link| {
        // A signal in the middle of a hand-over would leave the program's `accept` without its descriptor.
        let mut signals = SigSet::all();
        signals.remove(Signal::SIGALRM);
        let run = || {
            signals.thread_block()?;
            Supervisor::new(table, link, journal, published, recipient, seal)?.run()
        };
        RUNNING.fetch_add(1, Relaxed);
        if let Err(error) = run() {
            tracing::error!("a supervisor failed: {error}");
        }
        RUNNING.fetch_sub(1, Relaxed);
    })?;
    Ok(ours)
}

/// Fills `ready` with the listeners that have a call (`true`) or have closed, and gives whether there are other events.
/// The listeners are not in the epoll instance: only a direct `poll` lets the kernel hand the caller's CPU straight
/// to this thread.
fn wait(
    sources: &[Rc<Source>],
    events: &Events,
    deadline: Option<Instant>,
    ready: &mut Vec<(Rc<Source>, bool)>,
) -> io::Result<bool> {
    let fds = sources.iter().map(|source| source.listener.as_fd()).chain([events.as_fd()]);
    let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    match ppoll(&mut fds, timeout, None) {
        Ok(_) | Err(Errno::EINTR | Errno::ENOMEM) => {}
        Err(error) => return Err(error.into()),
    }
    let readable = |fd: &PollFd<'_>| {
        let flags = fd.revents().filter(|flags| flags.intersects(PollFlags::POLLIN | PollFlags::POLLHUP));
        flags.map(|flags| flags.contains(PollFlags::POLLIN))
    };
    ready.extend(sources.iter().zip(&fds).filter_map(|(source, fd)| Some((Rc::clone(source), readable(fd)?))));
    Ok(fds.last().and_then(readable).is_some())
}

/// Takes a call into the journal's first slot. There is none if a signal has already taken it back.
fn receive(source: &Source, journal: &Journal) -> Option<Notification> {
    let slot = journal.slot(0);
    slot.notification[0].store(0, Relaxed);
    slot.note.store(0, Relaxed);
    slot.source.store(source.serial, Relaxed);
    source.listener.receive(slot.notification).ok()
}

struct Supervisor {
    link: Rc<Channel>,
    table: Rc<OwnTable>,
    events: Rc<Events>,
    tally: Rc<Tally>,
    journal: Arc<Journal>,
    published: Arc<Published>,
    recipient: Arc<Recipient>,
    seal: Arc<Seal>,
    record: Record,
    sources: Vec<Rc<Source>>,
    decoder: Decoder,
    deputy: Deputy,
    /// With `--userns=keep-id`, the runtime makes calls before there is a network.
    site: Option<Site>,
    started: bool,
    stopped: bool,
}

impl Supervisor {
    fn new(
        table: OwnTable,
        link: OwnedFd,
        journal: Arc<Journal>,
        published: Arc<Published>,
        recipient: Arc<Recipient>,
        seal: Arc<Seal>,
    ) -> io::Result<Self> {
        let (link, events) = (Rc::new(Channel::from(link)), Rc::new(Events::new()?));
        events.watch(&*link, Token::Orders, libc::EPOLLIN)?;
        let tally = Rc::new(Tally::new(Arc::clone(&journal), Rc::clone(&link)));
        let (record, sources, decoder, deputy, site, started, stopped) = Default::default();
        Ok(Self {
            link,
            table: Rc::new(table),
            events,
            tally,
            journal,
            published,
            recipient,
            seal,
            record,
            sources,
            decoder,
            deputy,
            site,
            started,
            stopped,
        })
    }

    fn run(mut self) -> io::Result<()> {
        while !self.stopped {
            // A bug must cost one container its speed. If it ended the daemon, the next would meet it again.
            catch_unwind(AssertUnwindSafe(|| self.turn())).unwrap_or_else(|_| {
                self.site = None;
                self.start(false);
                self.report(&Report::Trouble("its supervisor panicked, and it now runs unswitched".into()));
                Ok(())
            })?;
        }
        Ok(())
    }

    fn turn(&mut self) -> io::Result<()> {
        let deadline = self.site.as_mut().filter(|_| self.started).and_then(Site::tend);
        let mut ready = Vec::new();
        // A change to the network comes first, so that a call made after it is decided by it.
        if wait(if self.started { &self.sources } else { &[] }, &self.events, deadline, &mut ready)? {
            self.on_events();
        }
        for (source, open) in ready {
            match open {
                _ if self.stopped => {}
                true => self.trap(&source),
                false => self.close(&source),
            }
        }
        Ok(())
    }

    fn on_events(&mut self) {
        let mut more = true;
        while more && !self.stopped {
            let tokens;
            (tokens, more) = self.events.take();
            for token in tokens {
                if matches!(token, Token::Orders | Token::Change(_)) {
                    self.deputy.disturb();
                }
                match (token, &mut self.site) {
                    (Token::Orders, _) => self.obey(),
                    (Token::Deputy, _) => self.hear_deputy(),
                    (Token::Helper, Some(site)) => {
                        if site.hear_helper(&self.published) {
                            self.report(&Report::Ports);
                        }
                    }
                    (_, Some(site)) => site.on_event(token),
                    (_, None) => {}
                }
            }
        }
    }

    fn trap(&mut self, source: &Rc<Source>) {
        if let Some(notification) = self.deputy.receive(source, &self.events, &self.journal) {
            self.handle(source, notification, false);
            self.appoint_deputy();
        }
    }

    /// Handles the call in the journal's first slot, which another thread or an earlier daemon has received.
    fn handle_again(&mut self) {
        let slot = self.journal.slot(0);
        let (serial, notification) = (slot.source.load(Relaxed), Notification::from(slot.notification));
        let waiting = |source: &&Rc<Source>| source.serial == serial && source.listener.is_waiting(notification.id);
        if let Some(source) = self.sources.iter().find(waiting).cloned() {
            self.handle(&source, notification, true);
        }
    }

    fn handle(&mut self, source: &Rc<Source>, notification: Notification, recovered: bool) {
        let reply = match (self.decoder.decode(source, notification, recovered), &mut self.site) {
            (Ok(Some(call)), Some(site)) => {
                self.deputy.observe(&call);
                return site.handle(call, None);
            }
            (Ok(Some(call)), None) if call.is_delegated() => {
                delegated::without_network(&call, &self.events).unwrap_or_else(|error| call.after(&error))
            }
            (Ok(Some(call)), None) if call.kind == Kind::Seccomp => guards::refuse_listener(&call),
            (Err(error), _) if error.raw_os_error() == Some(libc::EFAULT) => Reply::Fail(libc::EFAULT),
            // We could not read the arguments of a `socketcall`, so it may be one that undoes a seal.
            (Err(_), _) if source.traps.get().seal => Reply::Fail(libc::ENOBUFS),
            _ => Reply::Continue,
        };
        let _ = match reply {
            Reply::Continue => source.listener.resume(notification.id),
            Reply::Fail(errno) => source.listener.finish(notification.id, errno),
            _ => source.listener.finish(notification.id, 0),
        };
    }

    fn close(&mut self, source: &Rc<Source>) {
        self.sources.retain(|other| !Rc::ptr_eq(other, source));
        if let Some(site) = &mut self.site {
            site.parked.discard(|entry| Rc::ptr_eq(&entry.call.source, source));
        }
        self.configure();
        self.report(&Report::Closed { serial: source.serial });
    }

    /// The main thread reads these at once. If it is busy starting many supervisors, wait for it.
    fn report(&self, report: &Report) {
        self.report_with(report, &[]);
    }

    fn report_with(&self, report: &Report, fds: &[BorrowedFd<'_>]) {
        while self.link.send(report, fds).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            let _ = ppoll(&mut [PollFd::new(self.link.as_fd(), PollFlags::POLLOUT)], None, None);
        }
    }
}
