//! Gives each trapped call and each event of one network namespace to the part that owns it, and parks the calls
//! that have to wait.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use bypassd_core::policy::Reason;
use bypassd_core::record::Record;

use super::accept::{Acceptor, Members};
use super::after_accept::AfterAccept;
use super::answer::Answer;
use super::call::{Call, CallSource, Kind, Reply};
use super::connect::{Connector, Step};
use super::counters::Counters;
use super::delegated::Delegate;
use super::events::{Events, Token};
use super::network::Network;
use super::parked::{Entry, Parked, Wait};
use super::process::{Landlock, Tasks};
use super::recheck::{self, Schedule};
use super::reuse::{Checked, Reuse};
use super::timer::Timer;
use super::{Context, Handles, names};
use crate::net::view::Scope;
use crate::shared::journal::Outcome;

/// Clients that one port admits before trapped calls get a turn.
const BATCH: usize = 16;

pub(crate) struct Dispatcher {
    context: Arc<Context>,
    events: Arc<Events>,
    counters: Arc<Counters>,
    timer: Timer,
    parked: Parked,
    network: Network,
    tasks: Tasks,
    landlock: Landlock,
    connector: Connector,
    acceptor: Acceptor,
    after_accept: AfterAccept,
    delegate: Delegate,
    recheck: Schedule,
    /// The meter hears of the container's own sockets, for the log of connections that stay on the bridge.
    hears_closes: bool,
}

impl Dispatcher {
    /// `namespaces` are the container's and Podman's.
    pub(crate) fn open(
        namespaces: [OwnedFd; 2],
        handles: &Handles,
        events: Arc<Events>,
        counters: Arc<Counters>,
    ) -> io::Result<Self> {
        let network = Network::open(namespaces, handles)?;
        Ok(Self {
            context: Arc::clone(&handles.context),
            timer: Timer::new(&events)?,
            parked: Parked::default(),
            tasks: Tasks::new(Arc::clone(&events)),
            landlock: Landlock::new(Arc::clone(&handles.journal)),
            connector: Connector::new(&handles.context, &network, Arc::clone(&events), Arc::clone(&counters))?,
            acceptor: Acceptor::new(handles, Arc::clone(&events), Arc::clone(&counters))?,
            after_accept: AfterAccept::default(),
            delegate: Delegate::default(),
            recheck: Schedule::default(),
            hears_closes: false,
            network,
            events,
            counters,
        })
    }

    pub(crate) fn network(&mut self) -> &mut Network {
        &mut self.network
    }

    pub(crate) fn follow_record(&mut self, record: &Record) {
        self.network.configure(record);
        if self.counters.logs_all() && !self.hears_closes {
            self.hears_closes = self.counters.hear_closes_in(self.network.view().namespace()).is_ok();
        }
        self.recheck.end_reloads(|id| record.attachments.iter().any(|attachment| attachment.network.id == id));
    }

    pub(crate) fn configure_accept(&mut self, members: Members) {
        self.acceptor.configure(members, self.network.view_mut());
    }

    pub(crate) fn open_inbox(&mut self) -> io::Result<()> {
        self.acceptor.start(self.network.view_mut())
    }

    pub(crate) fn adopt_helper(&mut self, link: OwnedFd) -> io::Result<()> {
        self.acceptor.adopt_helper(link)
    }

    /// Reads the port helper's messages. Gives whether the list of published ports has changed.
    pub(crate) fn read_helper(&mut self) -> bool {
        self.acceptor.read_helper(self.network.view())
    }

    pub(crate) fn save_clients(&mut self) {
        self.acceptor.save_all(self.network.view_mut());
    }

    pub(crate) fn await_reload(&mut self, network_id: String) {
        self.recheck.await_reload(network_id, Instant::now());
    }

    /// Podman's namespace has changed in a way that may concern open connections.
    pub(crate) fn on_podman_change(&mut self) {
        self.network.view_mut().invalidate();
        if self.network.has_host_sockets() {
            self.recheck.request(Instant::now());
        }
        self.acceptor.on_network_change(false, self.network.view_mut());
        self.acceptor.steer_direct(self.network.view_mut());
    }

    pub(crate) fn on_policy_change(&mut self) {
        self.acceptor.on_policy_change(&self.network.enforcement(), self.network.view_mut());
        self.recheck_now();
        recheck::reset_bridged(&self.network);
    }

    /// Checks all open connections before it returns.
    pub(crate) fn recheck_now(&mut self) {
        self.network.view_mut().request_recheck();
        recheck::run(&mut self.recheck, &mut self.network);
    }

    pub(crate) fn discard_calls_of(&mut self, source: &Arc<CallSource>) {
        self.parked.discard(|entry| Arc::ptr_eq(&entry.call.source, source));
    }

    /// Decides on a call, and gives its answer unless it has been parked. `resumed` is what it has been parked for
    /// before, if it has.
    pub(crate) fn decide(&mut self, call: Call, resumed: Option<Wait>) -> Option<Answer> {
        self.after_accept.note_call(call.tid, call.kind);
        // A call that a signal has repeated is not held back if it has a time limit, which would start anew.
        let can_wait = matches!(call.kind, Kind::Accept | Kind::Accept4) && resumed.is_none() && !call.recovered;
        if can_wait
            && self.is_held()
            && self.parked.deadline_of(&call).is_none()
            && self.parked.add(call.clone(), Wait::TURN)
        {
            return None;
        }
        let step = self.step_for(&call, resumed).unwrap_or_else(|error| call.after(&error).into());
        match step {
            Step::Reply(Reply::Answered) => self.after_accept.note_hand_over(call.tid, Instant::now()),
            Step::Reply(Reply::Park(wait)) if self.parked.add(call.clone(), wait) => return None,
            Step::Reply(Reply::Park(_)) => self.counters.count(&call, Outcome::Left(Reason::Limit)),
            _ => {}
        }
        Some(self.answer(call, step))
    }

    fn answer(&mut self, call: Call, step: Step) -> Answer {
        let task = self.tasks.known(call.tid);
        Answer::new(call, task, step)
    }

    /// Decides on a call that has waited, and answers it at once.
    pub(crate) fn handle(&mut self, call: Call, resumed: Option<Wait>) {
        if !call.is_waiting() {
            call.answer(Reply::Gone);
        } else if let Some(again) = self.decide(call, resumed).and_then(Answer::give) {
            self.handle(again, None);
        }
    }

    fn is_held(&self) -> bool {
        self.after_accept.hold_until(Instant::now).is_some()
    }

    fn step_for(&mut self, call: &Call, resumed: Option<Wait>) -> io::Result<Step> {
        let (network, tasks) = (&mut self.network, &mut self.tasks);
        let reply = match call.kind {
            Kind::Connect => return Ok(self.connector.connect(call, resumed, network, tasks, &self.landlock)),
            Kind::Accept | Kind::Accept4 => {
                network.follow_seal(&self.counters)?;
                self.acceptor.accept(call, resumed, network, tasks, &self.parked)?
            }
            Kind::Bind | Kind::Listen | Kind::Send => self.guard_reuse(call)?,
            Kind::SetOption if call.is_delegated() => {
                let (task, socket) = tasks.socket(call)?;
                self.delegate.make(call, &task, &socket, network, &self.landlock)?
            }
            Kind::Landlock => self.landlock.restrict_self(call, tasks, network.netns_inode()),
            Kind::NewRing => self.acceptor.note_ring(),
            Kind::Seccomp => call.refuse_listener(),
            Kind::SockName | Kind::PeerName => names::give(call, network, tasks)?,
            Kind::EpollCreate => {
                tasks.get(call)?.epolls().expect_one_from(call.tid);
                Reply::Continue
            }
            Kind::Splice | Kind::Shutdown | Kind::Receive { .. } => self.connector.guard_stream(call, network, tasks),
            Kind::SetOption | Kind::Socketcall => Reply::Continue,
        };
        Ok(reply.into())
    }

    fn guard_reuse(&mut self, call: &Call) -> io::Result<Reply> {
        let Self { network, connector, acceptor, counters, .. } = self;
        network.follow_seal(counters)?;
        let (task, socket) = self.tasks.socket(call)?;
        match (Reuse { call, task: &task, network, connector, acceptor, counters }).check(socket)? {
            Checked::Reply(reply) => Ok(reply),
            Checked::Make(socket) if call.is_delegated() => {
                self.delegate.make(call, &task, &socket, network, &self.landlock)
            }
            Checked::Make(_) => Ok(Reply::Continue),
        }
    }

    /// Handles parked calls again, oldest first, for as long as they are `wanted` and get an answer.
    fn resume(&mut self, wanted: impl Fn(&Acceptor, &Wait) -> bool) {
        while let Some(Entry { call, wait }) = self.parked.take(|wait| wanted(&self.acceptor, wait)) {
            let others = self.parked.len();
            self.handle(call, Some(wait));
            if self.parked.len() > others {
                break;
            }
        }
    }

    pub(crate) fn on_event(&mut self, token: Token) {
        match token {
            Token::Change(index) => {
                let scope = self.network.note_change(index);
                // Each container's start changes Podman's namespace, so the main thread watches that for all.
                if self.network.has_host_sockets() && scope != Scope::Podman {
                    self.recheck.after_change(scope == Scope::Own, self.context.running(), Instant::now());
                }
                self.acceptor.on_network_change(scope == Scope::Own, self.network.view_mut());
            }
            Token::Client(index) => self.acceptor.on_client(index),
            Token::Displaced(port) => self.acceptor.on_displaced(port, self.network.view_mut()),
            Token::Exit(tid) => {
                self.tasks.forget(tid);
                self.parked.discard(|entry| entry.call.tid == tid && !entry.call.is_waiting());
            }
            Token::Ready(cookie) => self.resume(|_, wait| wait.cookie == cookie),
            Token::Inbox => self.acceptor.on_inbox(self.network.view_mut()),
            Token::Timer | Token::Orders | Token::Helper | Token::Nudge => {}
        }
    }

    /// Does what is due, and gives when to come back.
    pub(crate) fn tend(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while let Some(Entry { call, wait }) = self.parked.take_overdue(now) {
            match call.kind {
                Kind::Connect => self.handle(call, Some(wait)),
                _ => _ = self.answer(call, Reply::Fail(libc::EAGAIN).into()).give(),
            }
        }
        let held_until = self.serve_clients(now);
        if self.network.has_host_sockets() && self.network.view().needs_recheck() {
            self.recheck.request(now);
        }
        if self.recheck.deadline().is_some_and(|deadline| deadline <= now) {
            recheck::run(&mut self.recheck, &mut self.network);
            self.acceptor.steer_direct(self.network.view_mut());
        }
        if self.network.has_host_sockets() && self.network.view().has_net_admin() {
            self.recheck.poll_legacy(now);
        }
        self.network.watch_changes(&self.events);
        let clients = held_until.or_else(|| self.acceptor.deadline().and_then(|deadline| self.timer.wake_by(deadline)));
        [self.parked.deadline(), clients, self.recheck.deadline(), self.connector.expire(now)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Gives until when the rest of this work is held back, if it is.
    fn serve_clients(&mut self, now: Instant) -> Option<Instant> {
        if !self.is_held() {
            for port in self.acceptor.tend(now, self.network.view_mut()) {
                self.serve_port(port);
            }
        }
        loop {
            if let Some(until) = self.after_accept.hold_until(Instant::now) {
                return Some(until);
            }
            let call = self.parked.take_turn()?;
            self.handle(call, None);
        }
    }

    fn serve_port(&mut self, port: u16) {
        for _ in 0..BATCH {
            let admitted = self.acceptor.admit(port, self.network.view_mut());
            // A call that is parked in `accept` takes its client without a wake-up connection.
            self.resume(|acceptor, wait| {
                wait.direct.is_some_and(|address| address.port() == port && acceptor.has_client_for(address))
            });
            self.acceptor.wake_listener(port, self.network.view());
            if !admitted || self.is_held() {
                break;
            }
        }
    }
}
