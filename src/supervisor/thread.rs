//! A supervisor's thread: the loop that waits for trapped calls, events and the main thread's orders.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bypassd_core::record::Record;
use bypassd_ipc::protocol::{Answer, Channel};
use bypassd_sys::seccomp::{Listener, Notification};
use bypassd_sys::table::OwnTable;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::call::{CallSource, Kind, Reply};
use super::counters::Counters;
use super::decoder::Decoder;
use super::dispatcher::Dispatcher;
use super::events::{Events, Token};
use super::process::Tasks;
use super::worker::ConnectWorker;
use super::{Handles, Order, Report, delegated};

pub(crate) struct Supervisor {
    handles: Handles,
    link: Rc<Channel>,
    table: Rc<OwnTable>,
    events: Rc<Events>,
    counters: Rc<Counters>,
    record: Record,
    sources: Vec<Rc<CallSource>>,
    decoder: Decoder,
    worker: ConnectWorker,
    /// With `--userns=keep-id`, the runtime makes calls before there is a network, and so before there is one of these.
    dispatcher: Option<Dispatcher>,
    started: bool,
    stopped: bool,
}

impl Supervisor {
    pub(crate) fn new(table: OwnTable, link: OwnedFd, handles: Handles) -> io::Result<Self> {
        let (link, events, table) = (Rc::new(Channel::from(link)), Rc::new(Events::new()?), Rc::new(table));
        events.watch(&*link, Token::Orders, libc::EPOLLIN)?;
        let counters =
            Rc::new(Counters::new(Arc::clone(&handles.context), Arc::clone(&handles.journal), Rc::clone(&link)));
        let (record, sources, decoder, worker, dispatcher, started, stopped) = Default::default();
        Ok(Self {
            handles,
            link,
            table,
            events,
            counters,
            record,
            sources,
            decoder,
            worker,
            dispatcher,
            started,
            stopped,
        })
    }

    pub(crate) fn run(mut self) -> io::Result<()> {
        while !self.stopped {
            // A panic only unswitches this container. A new daemon would repeat the call, and panic too.
            catch_unwind(AssertUnwindSafe(|| self.turn())).unwrap_or_else(|_| {
                self.dispatcher = None;
                self.start(false);
                self.report(&Report::Trouble("its supervisor panicked, and it now runs unswitched".into()));
                Ok(())
            })?;
        }
        Ok(())
    }

    fn turn(&mut self) -> io::Result<()> {
        let deadline = self.dispatcher.as_mut().filter(|_| self.started).and_then(Dispatcher::tend);
        let mut ready = Vec::new();
        // A change to the network comes first, so that a call made after it is decided by it.
        if self.events.wait(if self.started { &self.sources } else { &[] }, deadline, &mut ready)? {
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
                    self.worker.note_change();
                }
                match (token, &mut self.dispatcher) {
                    (Token::Orders, _) => self.read_orders(),
                    (Token::Worker, _) => self.read_worker(),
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

    fn trap(&mut self, source: &Rc<CallSource>) {
        if let Some(notification) = self.worker.receive(source, &self.events, &self.handles.journal) {
            self.handle(source, notification, false);
            if let Some(dispatcher) = self.dispatcher.as_mut().filter(|_| self.worker.is_wanted()) {
                self.worker.start(&self.handles, &self.record, &self.sources, dispatcher.network(), &self.events);
            }
        }
    }

    /// Handles the call in the journal's first slot, which another thread or an earlier daemon has received.
    fn handle_again(&mut self) {
        let slot = self.handles.journal.slot(0);
        let (serial, notification) = (slot.source.load(Relaxed), Notification::from(slot.notification));
        let waiting =
            |source: &&Rc<CallSource>| source.serial() == serial && source.listener().is_waiting(notification.id);
        if let Some(source) = self.sources.iter().find(waiting).cloned() {
            self.handle(&source, notification, true);
        }
    }

    fn handle(&mut self, source: &Rc<CallSource>, notification: Notification, recovered: bool) {
        let reply = match (self.decoder.decode(source, notification, recovered), &mut self.dispatcher) {
            (Ok(Some(call)), Some(dispatcher)) => {
                self.worker.observe(&call);
                return dispatcher.handle(call, None);
            }
            (Ok(Some(call)), None) if call.is_delegated() => {
                let mut tasks = Tasks::new(Rc::clone(&self.events), Arc::clone(&self.handles.journal));
                delegated::without_network(&call, &mut tasks).unwrap_or_else(|error| call.after(&error))
            }
            (Ok(Some(call)), None) if call.kind == Kind::Seccomp => call.refuse_listener(),
            (Err(error), _) if error.raw_os_error() == Some(libc::EFAULT) => Reply::Fail(libc::EFAULT),
            // We could not read the arguments of a `socketcall`, so it may be one that undoes a seal.
            (Err(_), _) if source.traps().seal => Reply::Fail(libc::ENOBUFS),
            _ => Reply::Continue,
        };
        source.answer(notification.id, reply);
    }

    fn close(&mut self, source: &Rc<CallSource>) {
        self.sources.retain(|other| !Rc::ptr_eq(other, source));
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.discard_calls_of(source);
        }
        self.configure();
        self.report(&Report::Closed { serial: source.serial() });
    }

    /// Sends a report that must not be lost. It waits if the main thread is busy, as when it starts many supervisors.
    fn report(&self, report: &Report) {
        self.report_with(report, &[]);
    }

    fn report_with(&self, report: &Report, fds: &[BorrowedFd<'_>]) {
        while self.link.send(report, fds).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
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
                self.sources.push(Rc::new(CallSource::new(serial, listener, container)));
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
            Order::ResetDetached => {
                if let Some(dispatcher) = &mut self.dispatcher {
                    dispatcher.recheck_now();
                }
                // The plugin may have stopped waiting, which is no error.
                let _ = Channel::from(attached()?).send(&Answer::Done, &[]);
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
                let (table, events, counters) =
                    (Rc::clone(&self.table), Rc::clone(&self.events), Rc::clone(&self.counters));
                self.dispatcher = Some(Dispatcher::open(namespaces, &self.handles, table, events, counters)?);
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
        let accepting =
            self.sources.iter().filter(|source| source.traps().accept).map(|source| source.max_mode()).max();
        let traps = self.sources.iter().map(|source| source.traps());
        self.handles.inbox.set_guards_streams(traps.filter(|traps| traps.accept).all(|traps| traps.stream));
        let server = self.sources.iter().find(|source| source.traps().accept);
        self.handles.inbox.set_selinux_label(server.and_then(|source| source.selinux_label().clone()));
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.configure_accept(accepting);
        }
    }

    fn start(&mut self, recovering: bool) {
        if !std::mem::replace(&mut self.started, true) {
            self.open_inbox();
        }
        let journal = Arc::clone(&self.handles.journal);
        for slot in journal.occupied() {
            match &mut self.dispatcher {
                Some(dispatcher) => dispatcher.unpark(slot),
                None if slot == 0 => {}
                None => {
                    journal.slot(0).copy_from(journal.slot(slot));
                    journal.slot(slot).clear();
                }
            }
            self.handle_again();
        }
        if recovering {
            self.take_over_from_worker();
        }
        if let Some(dispatcher) = self.dispatcher.as_mut().filter(|_| recovering) {
            dispatcher.network().expect_host_socket();
            // Rules may have changed while no daemon was there to see it.
            dispatcher.network().view_mut().request_recheck();
        }
    }

    /// Passes the worker's reports on to the main thread, and takes over once it has ended.
    fn read_worker(&mut self) {
        loop {
            match self.worker.next_report() {
                Ok((report, fds)) => self.report_with(&report, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => break,
            }
        }
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.network().expect_host_socket();
            if self.worker.take_missed_change() {
                dispatcher.network().view_mut().request_recheck();
            }
        }
        self.take_over_from_worker();
    }

    /// Handles the call that a worker has left behind, if there is one.
    fn take_over_from_worker(&mut self) {
        let theirs = self.handles.journal.for_worker();
        if theirs.slot(0).source.load(Relaxed) != 0 {
            self.handles.journal.slot(0).copy_from(theirs.slot(0));
            theirs.slot(0).clear();
            self.worker.hold_back();
            self.handle_again();
        }
    }
}
