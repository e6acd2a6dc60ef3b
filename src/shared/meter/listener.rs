//! The meter's thread, which reads the kernel's announcements of closed sockets. It holds all of the meter's
//! descriptors, in the main thread's table.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bypassd_sys::closed::Announcements;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::EventFd;

use super::{Account, Meter};

/// How long it goes on listening with no connection to follow, since starting again holds up a call.
const LINGER: Duration = Duration::from_secs(2);
/// A container's sockets close a little after it has ended.
const LAST_CLOSES: Duration = Duration::from_secs(2);
/// The pause in which announcements gather, so that they do not each wake this thread.
const PAUSE: Duration = Duration::from_millis(2);
/// Each keeps its namespace alive. The oldest of an account's goes first.
const MAX_SOURCES: usize = 128;
/// The epoll tokens of the host's announcements, and of the main thread's call to read its commands.
const HOST: u64 = 0;
const NUDGE: u64 = 1;

pub(super) enum Command {
    /// Comes only while the thread is not listening.
    Listen,
    /// Those of a pair's namespace, or of a container's.
    Source(Arc<Account>, Announcements),
    End(Arc<Account>),
}

pub(super) struct Listener {
    meter: Arc<Meter>,
    commands: mpsc::Receiver<Command>,
    nudge: Arc<EventFd>,
    epoll: Epoll,
    /// By epoll token. All but the host's have an account.
    sources: BTreeMap<u64, (Option<Arc<Account>>, Announcements)>,
    last_token: u64,
    ended: VecDeque<(Instant, Arc<Account>)>,
    is_listening: bool,
    /// When it stops listening, unless a connection comes.
    idle_until: Option<Instant>,
}

impl Listener {
    pub(super) fn new(
        meter: Arc<Meter>,
        host: Announcements,
        (commands, nudge): (mpsc::Receiver<Command>, Arc<EventFd>),
    ) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&host, EpollEvent::new(EpollFlags::EPOLLIN, HOST))?;
        epoll.add(&*nudge, EpollEvent::new(EpollFlags::EPOLLIN, NUDGE))?;
        let (sources, (ended, is_listening, idle_until)) = ([(HOST, (None, host))].into(), Default::default());
        Ok(Self { meter, commands, nudge, epoll, sources, last_token: NUDGE, ended, is_listening, idle_until })
    }

    pub(super) fn run(mut self) -> ! {
        // An earlier daemon may have left it listening, and with announcements in its queue.
        self.carry_out(Command::Listen);
        loop {
            let deadline = self.ended.front().map(|(at, _)| *at).into_iter().chain(self.idle_until).min();
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if self.is_listening {
                self.read(timeout);
            } else if let Ok(command) = self.commands.recv_timeout(timeout.unwrap_or(Duration::MAX)) {
                self.carry_out(command);
            }
            while let Ok(command) = self.commands.try_recv() {
                self.carry_out(command);
            }
            self.tend(Instant::now());
        }
    }

    fn carry_out(&mut self, command: Command) {
        match command {
            Command::Listen => {
                self.is_listening = true;
                let failed = self.sources.values().any(|(_, source)| source.listen(true).is_err());
                self.meter.note_listening(failed);
            }
            Command::Source(account, source) => {
                let theirs: Vec<_> = self.sources_of(&account).collect();
                self.last_token += 1;
                let event = EpollEvent::new(EpollFlags::EPOLLIN, self.last_token);
                let added = self.epoll.add(&source, event).is_ok() && source.listen(self.is_listening).is_ok();
                self.sources.insert(self.last_token, (Some(account), source));
                if !added || (theirs.len() >= MAX_SOURCES && self.sources.remove(&theirs[0]).is_some()) {
                    self.meter.ledger.lock().note_gap(Instant::now());
                }
            }
            Command::End(account) => self.ended.push_back((Instant::now() + LAST_CLOSES, account)),
        }
    }

    fn sources_of(&self, account: &Arc<Account>) -> impl Iterator<Item = u64> {
        let is_its = |owner: &Option<_>| owner.as_ref().is_some_and(|owner| Arc::ptr_eq(owner, account));
        self.sources.iter().filter(move |(_, (owner, _))| is_its(owner)).map(|(&token, _)| token)
    }

    fn read(&mut self, timeout: Option<Duration>) {
        let mut events = [EpollEvent::empty(); 32];
        let timeout = timeout.and_then(|timeout| (timeout + PAUSE).try_into().ok()).unwrap_or(EpollTimeout::NONE);
        let (ready, mut count, mut lost) = (self.epoll.wait(&mut events, timeout).unwrap_or(0), 0, false);
        for token in events[..ready].iter().map(EpollEvent::data) {
            match self.sources.get(&token) {
                Some((_, source)) => {
                    lost |= source.drain(|closed| {
                        count += 1;
                        self.meter.note_closed(closed, token == HOST);
                    });
                }
                None => _ = self.nudge.read(),
            }
        }
        let (mut ledger, now) = (self.meter.ledger.lock(), Instant::now());
        ledger.is_listening = ledger.charge(count, now);
        if lost || !ledger.is_listening {
            ledger.note_gap(now);
        }
        drop(ledger);
        std::thread::sleep(PAUSE);
    }

    fn tend(&mut self, now: Instant) {
        while let Some((_, account)) = self.ended.front().filter(|(at, _)| *at <= now).cloned() {
            self.ended.pop_front();
            self.sources_of(&account).collect::<Vec<_>>().iter().for_each(|token| drop(self.sources.remove(token)));
            self.meter.forget(&account);
        }
        let mut ledger = self.meter.ledger.lock();
        let is_idle = ledger.is_listening && ledger.is_empty();
        self.idle_until = is_idle.then(|| self.idle_until.unwrap_or(now + LINGER));
        ledger.is_listening &= self.idle_until.take_if(|until| *until <= now).is_none();
        let stops = self.is_listening && !ledger.is_listening;
        drop(ledger);
        if stops {
            self.is_listening = false;
            self.sources.values().for_each(|(_, source)| drop(source.listen(false)));
        }
    }
}
