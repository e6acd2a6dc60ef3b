//! One network namespace, once the plugin has set it up: the state that the handlers share, and their dispatch.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use socket2::Socket;

use super::call::{Call, Kind, Reply};
use super::events::{Events, Token};
use super::guards::{self, Guards};
use super::listening::Listeners;
use super::outbound::Outbound;
use super::parked::{Entry, Parked, Wait};
use super::review::Review;
use super::swap::Probe;
use super::tally::Tally;
use super::tasks::Tasks;
use super::timer::Timer;
use crate::policy::Reason;
use crate::ports::doorbell::Ports;
use crate::ports::inbox::Recipient;
use crate::state::{Journal, Outcome};
use crate::switched::{self, Defaults, Seal};
use crate::sys::alarm::Alarm;
use crate::sys::table::OwnTable;
use crate::sys::tcp;
use crate::view::View;

/// Clients that one port admits before trapped calls get a turn.
const BATCH: usize = 16;

/// Whose socket it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Own,
    Switched,
    Nested,
    /// No socket, or a host socket that the user passed in.
    Other,
}

pub struct Site {
    pub(super) netns_inode: u64,
    pub(super) view: View,
    pub(super) ports: Ports,
    pub(super) parked: Parked,
    pub(super) review: Review,
    pub(super) tasks: Tasks,
    pub(super) defaults: Defaults,
    pub(super) outbound: Outbound,
    pub(super) guards: Guards,
    pub(super) listeners: Listeners,
    pub(super) probe: Probe,
    pub(super) alarm: Alarm,
    timer: Timer,
    pub(super) table: Rc<OwnTable>,
    pub(super) events: Rc<Events>,
    pub(super) journal: Arc<Journal>,
    pub(super) tally: Rc<Tally>,
    /// The view's event sockets that have reported, and are silent until it has read them.
    disarmed: Vec<usize>,
}

impl Site {
    pub fn open(
        [own, podman]: [OwnedFd; 2],
        table: Rc<OwnTable>,
        events: Rc<Events>,
        tally: Rc<Tally>,
        recipient: Arc<Recipient>,
        seal: Arc<Seal>,
    ) -> io::Result<Self> {
        let netns_inode = nix::sys::stat::fstat(&own)?.st_ino;
        let view = View::open(own, podman)?;
        let journal = Arc::clone(tally.journal());
        let counter = Rc::clone(&tally);
        Ok(Self {
            netns_inode,
            defaults: Defaults::new(&view.namespace().enter(|| switched::tcp_socket(false))?),
            disarmed: (0..view.event_sockets().count()).collect(),
            view,
            ports: Ports::new(recipient, Box::new(move |outcome, amount| counter.add(0, outcome, amount)))?,
            parked: Parked::new(Arc::clone(&journal)),
            review: Review::default(),
            tasks: Tasks::default(),
            outbound: Outbound::default(),
            guards: Guards::new(seal),
            listeners: Listeners::default(),
            probe: Probe::new()?,
            alarm: Alarm::new()?,
            timer: Timer::new(&events)?,
            table,
            events,
            journal,
            tally,
        })
    }

    pub fn open_inbox(&mut self) -> io::Result<()> {
        self.ports.recover(&mut self.view);
        self.events.watch(self.ports.inbox(), Token::Inbox, libc::EPOLLIN | libc::EPOLLET)
    }

    /// Podman makes its rootless namespace anew when the last container leaves, as a reload does for a moment.
    pub fn follow_podman(&mut self, [own, podman]: [OwnedFd; 2]) -> io::Result<()> {
        if nix::sys::stat::fstat(&podman)?.st_ino != self.view.podman_inode {
            self.view = View::open(own, podman)?;
            self.disarmed = (0..self.view.event_sockets().count()).collect();
            self.view.unsettled = true;
        }
        Ok(())
    }

    pub(super) fn origin(&self, socket: &Socket) -> Origin {
        match tcp::namespace(socket) {
            Ok(namespace) if namespace == self.view.cookie() => Origin::Own,
            Ok(namespace) if namespace != self.view.host_cookie => match self.is_paired(socket, namespace) {
                true => Origin::Switched,
                false => Origin::Nested,
            },
            Ok(_) if self.view.labels.is_ours(socket) => Origin::Switched,
            _ => Origin::Other,
        }
    }

    /// Handles the call in the journal's first slot.
    pub fn handle(&mut self, call: Call, resumed: Option<Wait>) {
        let handled = match call.kind {
            Kind::Connect => self.follow_seal().and_then(|()| self.connect(&call, resumed)),
            Kind::Accept | Kind::Accept4 => self.follow_seal().and_then(|()| self.accept(&call, resumed)),
            Kind::Bind | Kind::Listen | Kind::Send => self.follow_seal().and_then(|()| self.reuse(&call)),
            Kind::SetOption => self.set_option(&call),
            Kind::Landlock => Ok(self.enter_landlock(&call)),
            Kind::Seccomp => Ok(guards::refuse_listener(&call)),
            Kind::SockName | Kind::PeerName => self.name(&call),
            Kind::EpollCreate => self.tasks.get(&call, &self.events).map(|task| {
                self.tasks.epolls(&task).borrow_mut().expect_one_from(call.tid);
                Reply::Continue
            }),
            Kind::Splice | Kind::Shutdown | Kind::Receive { .. } => Ok(self.guard_stream(&call)),
            Kind::Socketcall => Ok(Reply::Continue),
        };
        let reply = handled.unwrap_or_else(|error| self.after_error(&call, &error));
        self.answer(call, reply);
    }

    fn after_error(&self, call: &Call, error: &io::Error) -> Reply {
        let reply = call.after(error);
        if matches!((call.kind, &reply), (Kind::Connect, Reply::Continue)) {
            let exhausted = matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM));
            let reason = if exhausted { Reason::Limit } else { Reason::Unreadable };
            self.tally.count(call.source.row.get(), Outcome::Left(reason));
        }
        reply
    }

    /// The one place that answers the kernel. An answer is refused only if its call is gone.
    fn answer(&mut self, call: Call, reply: Reply) {
        let (listener, id) = (&call.source.listener, call.id);
        let accepted = match reply {
            Reply::Continue => listener.resume(id).is_ok(),
            Reply::Done => listener.finish(id, 0).is_ok(),
            Reply::Fail(errno) => listener.finish(id, errno).is_ok(),
            Reply::Descriptor(fd) => listener.finish_as(id, fd).is_ok(),
            Reply::Answered => true,
            Reply::Gone => false,
            Reply::Pass => return,
            Reply::Park(wait) if self.parked.add(call.clone(), wait) => return self.journal.slot(0).clear(),
            Reply::Park(_) => {
                self.tally.count(call.source.row.get(), Outcome::Left(Reason::Limit));
                listener.resume(id).is_ok()
            }
        };
        self.journal.slot(0).clear();
        if let Some(task) = self.tasks.known(&call) {
            task.repeats.answered(&call, accepted);
            if accepted && matches!(reply, Reply::Descriptor(_)) {
                task.handovers.claimed();
            }
        }
    }

    /// Handles parked calls again, oldest first, for as long as they are `wanted` and get an answer.
    fn wake(&mut self, wanted: impl Fn(&Ports, &Wait) -> bool) {
        while let Some(Entry { call, wait, .. }) = self.parked.take(|wait| wanted(&self.ports, wait)) {
            let others = self.parked.len();
            if call.is_waiting() {
                self.handle(call, Some(wait));
            }
            if self.parked.len() > others {
                break;
            }
        }
    }

    pub fn on_event(&mut self, token: Token) {
        match token {
            Token::Change(index) => {
                self.disarmed.push(index);
                self.view.invalidate();
                let own = self.view.event_sockets().nth(index).is_some_and(|socket| socket.1);
                self.review.after_change(own);
                if own {
                    self.ports.advertise(&mut self.view);
                }
                self.ports.reconsider(&mut self.view);
            }
            Token::Client(index) => self.ports.client_waits(index),
            Token::Exit(tid) => {
                self.tasks.forget(tid);
                self.parked.discard(|entry| entry.call.tid == tid && !entry.call.is_waiting());
            }
            Token::Ready(cookie) => self.wake(|_, wait| wait.cookie == cookie),
            Token::Inbox => _ = self.ports.collect(&mut self.view),
            Token::Timer | Token::Orders | Token::Helper | Token::Deputy => {}
        }
    }

    /// Does what is due, and gives when to come back.
    pub fn tend(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while let Some(Entry { call, wait, .. }) = self.parked.take_overdue(now) {
            match call.kind {
                Kind::Connect => self.handle(call, Some(wait)),
                _ => self.answer(call, Reply::Fail(libc::EAGAIN)),
            }
        }
        for port in self.ports.due(now, self.view.namespace()) {
            self.serve_port(port);
        }
        if self.view.unsettled && !self.review.is_retrying() {
            self.review.after_change(true);
        }
        if self.review.deadline().is_some_and(|deadline| deadline <= now) {
            self.review();
        }
        if self.view.is_vigilant() {
            self.review.patrol();
        }
        self.rearm();
        let ports = self.ports.deadline().and_then(|deadline| self.timer.wake_by(deadline));
        [self.parked.deadline(), ports, self.review.deadline(), self.outbound.started.expire(now)]
            .into_iter()
            .flatten()
            .min()
    }

    fn serve_port(&mut self, port: u16) {
        for _ in 0..BATCH {
            let admitted = self.ports.admit(port, &mut self.view);
            // A call that is asleep in `accept` needs no ring.
            self.wake(|ports, wait| {
                wait.direct.is_some_and(|address| address.port() == port && ports.has_guest_for(address))
            });
            self.ports.ring(port, self.view.namespace());
            if !admitted {
                break;
            }
        }
    }

    /// An idle container's thread wakes for one change only, however many follow.
    fn rearm(&mut self) {
        if std::mem::take(&mut self.view.drained) {
            let sockets: Vec<_> = self.view.event_sockets().collect();
            let arm = |index, (socket, _)| self.events.once(socket, Token::Change(index), libc::EPOLLIN).is_ok();
            self.disarmed.retain(|&index| sockets.get(index).is_some_and(|&socket| !arm(index, socket)));
        }
    }
}
