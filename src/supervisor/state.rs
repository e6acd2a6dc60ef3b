//! A supervisor's state, which its receivers share under one lock, and the main thread's orders that change it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bypassd_core::record::{Record, Traps};
use bypassd_ipc::protocol::{self, Channel};
use bypassd_sys::seccomp::{Listener, Notification};
use nix::poll::{PollFd, PollFlags, ppoll};

use super::accept::Members;
use super::answer::Answer;
use super::call::{Call, CallSource, Kind, Reply};
use super::counters::Counters;
use super::decoder::Decoder;
use super::dispatcher::Dispatcher;
use super::events::{Events, Token};
use super::process::Tasks;
use super::{Handles, Order, Report, delegated};

pub(crate) struct Supervisor {
    handles: Handles,
    link: Arc<Channel>,
    events: Arc<Events>,
    counters: Arc<Counters>,
    record: Record,
    sources: Vec<Arc<CallSource>>,
    decoder: Decoder,
    /// With `--userns=keep-id`, the runtime makes calls before there is a network, and so before there is one of these.
    dispatcher: Option<Dispatcher>,
    started: bool,
    stopped: bool,
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.handles.context.count_running(-1);
    }
}

impl Supervisor {
    pub(crate) fn new(link: OwnedFd, events: Arc<Events>, handles: Handles) -> io::Result<Self> {
        let link = Arc::new(Channel::from(link));
        events.watch(&*link, Token::Orders, libc::EPOLLIN)?;
        let counters = Arc::new(Counters::new(&handles, Arc::clone(&link)));
        let (record, sources, decoder, dispatcher, started, stopped) = Default::default();
        handles.context.count_running(1);
        Ok(Self { handles, link, events, counters, record, sources, decoder, dispatcher, started, stopped })
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// The listeners whose calls are to be taken.
    pub(crate) fn sources(&self) -> &[Arc<CallSource>] {
        if self.started && !self.stopped { &self.sources } else { &[] }
    }

    /// Does what is due, and gives when to come back.
    pub(crate) fn tend(&mut self) -> Option<Instant> {
        self.dispatcher.as_mut().filter(|_| self.started).and_then(Dispatcher::tend)
    }

    /// A panic only unswitches this container. A new daemon would repeat the call, and panic too.
    pub(crate) fn after_panic(&mut self) {
        self.dispatcher = None;
        self.start(false);
        self.report(&Report::Trouble("its supervisor panicked, and it now runs unswitched".into()));
    }

    pub(crate) fn on_events(&mut self) {
        let mut more = true;
        while more && !self.stopped {
            let tokens;
            (tokens, more) = self.events.take();
            for token in tokens {
                match (token, &mut self.dispatcher) {
                    (Token::Orders, _) => self.read_orders(),
                    (Token::Helper, Some(dispatcher)) => {
                        if dispatcher.read_helper() {
                            self.report(&Report::Ports);
                        }
                    }
                    (_, Some(dispatcher)) => dispatcher.on_event(token),
                    (_, None) => {}
                }
            }
        }
    }

    /// The call in this slot of the journal, unless it has been answered without more ado.
    fn decode(&mut self, source: &Arc<CallSource>, slot: usize, recovered: bool) -> Option<Call> {
        let notification = Notification::from(self.handles.journal.slot(slot).notification);
        let reply = match self.decoder.decode(source, notification, slot, recovered) {
            Ok(Some(call)) => return Some(call),
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Reply::Fail(libc::EFAULT),
            // We could not read the arguments of a `socketcall`, so it may be one that undoes a seal.
            Err(_) if source.traps().seal => Reply::Fail(libc::ENOBUFS),
            _ => Reply::Continue,
        };
        source.answer(notification.id, slot, reply);
        None
    }

    /// Takes the listener's next call. This blocks unless `poll` has reported one that no other receiver has taken.
    pub(crate) fn receive(&mut self, source: &Arc<CallSource>) -> Option<Call> {
        self.decode(source, source.receive()?, false)
    }

    /// Gives the call's answer, unless it has been parked.
    pub(crate) fn decide(&mut self, call: Call) -> Option<Answer> {
        let reply = match &mut self.dispatcher {
            Some(dispatcher) => return dispatcher.decide(call, None),
            None if call.is_delegated() => {
                let mut tasks = Tasks::new(Arc::clone(&self.events));
                delegated::without_network(&call, &mut tasks).unwrap_or_else(|error| call.after(&error))
            }
            None if call.kind == Kind::Seccomp => call.refuse_listener(),
            None => Reply::Continue,
        };
        Some(Answer::new(call, None, reply.into()))
    }

    /// Decides on a call that has waited, and answers it at once.
    pub(crate) fn handle(&mut self, call: Call) {
        match &mut self.dispatcher {
            // The call keeps its slot, in which the next daemon finds it.
            _ if self.stopped => {}
            Some(dispatcher) => dispatcher.handle(call, None),
            None => _ = self.decide(call).map(Answer::give),
        }
    }

    /// Handles the call in this slot of the journal, which an earlier daemon has received.
    fn recover(&mut self, index: usize) {
        let slot = self.handles.journal.slot(index);
        let (serial, id) = (slot.source.load(Relaxed), Notification::from(slot.notification).id);
        let waiting = |source: &&Arc<CallSource>| source.serial() == serial && source.listener().is_waiting(id);
        let Some(source) = self.sources.iter().find(waiting).cloned() else { return slot.clear() };
        if let Some(call) = self.decode(&source, index, true) {
            self.handle(call);
        }
    }

    pub(crate) fn close(&mut self, source: &Arc<CallSource>) {
        self.sources.retain(|other| !Arc::ptr_eq(other, source));
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.discard_calls_of(source);
        }
        self.configure();
        self.report(&Report::Closed { serial: source.serial() });
    }

    /// Sends a report that must not be lost. It waits if the main thread is busy, as when it starts many supervisors.
    fn report(&self, report: &Report) {
        while self.link.send(report, &[]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            let _ = ppoll(&mut [PollFd::new(self.link.as_fd(), PollFlags::POLLOUT)], None, None);
        }
    }

    fn read_orders(&mut self) {
        while !self.stopped {
            let (order, fds) = match self.link.receive() {
                Ok(received) => received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => (Order::Stop, Vec::new()),
            };
            if let Err(error) = self.carry_out(order, fds) {
                self.report(&Report::Trouble(error.to_string()));
            }
        }
    }

    fn carry_out(&mut self, order: Order, mut fds: Vec<OwnedFd>) -> io::Result<()> {
        let mut attached = || fds.pop().ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE));
        match order {
            Order::Record(record) => return self.update(*record, fds),
            Order::Listener { serial, container } => {
                let listener =
                    attached().and_then(Listener::new).inspect_err(|_| self.report(&Report::Closed { serial }))?;
                self.sources.push(Arc::new(CallSource::new(
                    serial,
                    listener,
                    Arc::clone(&self.handles.journal),
                    container,
                )));
                self.configure();
            }
            Order::Start { recovering } => self.start(recovering),
            Order::Helper => {
                if let Some(dispatcher) = &mut self.dispatcher {
                    dispatcher.adopt_helper(attached()?)?;
                }
            }
            Order::AwaitReload { network_id } => {
                if let Some(dispatcher) = &mut self.dispatcher {
                    dispatcher.await_reload(network_id);
                }
            }
            Order::PodmanChanged => self.dispatcher.iter_mut().for_each(Dispatcher::on_podman_change),
            Order::PolicyChanged => self.dispatcher.iter_mut().for_each(Dispatcher::on_policy_change),
            Order::ResetDetached => {
                if let Some(dispatcher) = &mut self.dispatcher {
                    dispatcher.recheck_now();
                }
                // The plugin may have stopped waiting, which is no error.
                let _ = Channel::from(attached()?).send(&protocol::Answer::Done, &[]);
            }
            Order::Stop => {
                self.stopped = true;
                self.dispatcher.iter_mut().filter(|_| self.started).for_each(Dispatcher::save_clients);
            }
        }
        Ok(())
    }

    fn update(&mut self, record: Record, fds: Vec<OwnedFd>) -> io::Result<()> {
        self.record = record;
        let had_network = self.dispatcher.is_some();
        match (&mut self.dispatcher, fds.try_into()) {
            (None, Ok(namespaces)) => {
                let (events, counters) = (Arc::clone(&self.events), Arc::clone(&self.counters));
                self.dispatcher = Some(Dispatcher::open(namespaces, &self.handles, events, counters)?);
            }
            (Some(dispatcher), Ok(namespaces)) => dispatcher.network().follow_podman(namespaces)?,
            (_, Err(_)) => {}
        }
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.follow_record(&self.record);
        }
        self.configure();
        if self.started && !had_network {
            self.open_inbox();
        }
        Ok(())
    }

    /// This waits until all listeners are known. Before that, the clients of supervised containers would be relayed.
    fn open_inbox(&mut self) {
        if let Some(Err(error)) = self.dispatcher.as_mut().map(Dispatcher::open_inbox) {
            self.report(&Report::Trouble(format!("clients from other hosts cannot reach it: {error}")));
        }
    }

    /// Applies the record to the listeners that there are now.
    fn configure(&mut self) {
        self.sources.iter().for_each(|source| source.follow(&self.record));
        let highest = |has: fn(Traps) -> bool| {
            self.sources.iter().filter(|source| has(source.traps())).map(|source| source.max_mode()).max()
        };
        let has_unsupervised = self.record.containers.iter().any(|container| container.unsupervised.is_some());
        let members =
            Members { trapped: highest(|traps| traps.accept), direct: highest(|traps| traps.direct), has_unsupervised };
        let traps = self.sources.iter().map(|source| source.traps());
        self.handles.inbox.set_guards_streams(traps.filter(|traps| traps.accept).all(|traps| traps.stream));
        let server = self.sources.iter().find(|source| source.traps().accept);
        self.handles.inbox.set_selinux_label(server.and_then(|source| source.selinux_label()));
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.configure_accept(members);
        }
    }

    fn start(&mut self, recovering: bool) {
        if !std::mem::replace(&mut self.started, true) {
            self.open_inbox();
        }
        self.handles.journal.occupied().into_iter().for_each(|slot| self.recover(slot));
        if let Some(dispatcher) = self.dispatcher.as_mut().filter(|_| recovering) {
            dispatcher.network().expect_host_socket();
            // Rules may have changed while no daemon was there to see it.
            dispatcher.network().view_mut().request_recheck();
        }
    }
}
