//! A receiver: a thread that waits for a supervisor's trapped calls and events, and handles whichever it gets.
//!
//! A supervisor has one receiver at rest, and more while its container's threads keep that one busy. They all work
//! alike. Each decides on a call under the supervisor's lock, and then switches and answers it without.

use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;
use std::{io, thread};

use bypassd_sys::{cores, table};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Mutex, MutexGuard};

use super::call::{CallSource, Kind};
use super::events::{Events, Token};
use super::pool::{Pool, Seat};
use super::state::Supervisor;
use super::{Handles, STACK};

struct Shared {
    supervisor: Supervisor,
    pool: Pool,
    /// How often a receiver has taken a call or closed a listener. While this stays the same, a `poll` still holds.
    taken: u64,
    /// Wakes another receiver when one ends, since the others may be waiting with an old deadline or old listeners.
    nudge: Option<EventFd>,
}

pub(crate) struct Receiver {
    events: Arc<Events>,
    seat: Seat,
    core: Option<usize>,
    sources: Vec<Arc<CallSource>>,
    /// The listeners that have a call (`true`) or have closed.
    ready: Vec<(Arc<CallSource>, bool)>,
}

/// Runs a new supervisor's first receiver. The supervisor ends with its last.
pub(crate) fn run_first(link: OwnedFd, handles: Handles) -> io::Result<()> {
    let events = Arc::new(Events::new()?);
    let supervisor = Supervisor::new(link, Arc::clone(&events), handles)?;
    let shared = Shared { supervisor, pool: Pool::new(Instant::now()), taken: 0, nudge: None };
    Receiver::new(events, 0).run(&Arc::new(Mutex::new(shared)));
    Ok(())
}

impl Receiver {
    fn new(events: Arc<Events>, seat: Seat) -> Self {
        Self { events, seat, core: None, sources: Vec::new(), ready: Vec::new() }
    }

    fn run(mut self, lock: &Arc<Mutex<Shared>>) {
        let mut shared = lock.lock();
        while !shared.supervisor.is_stopped() && !shared.pool.dismiss(self.seat, Instant::now()) {
            if let Some(seat) = shared.pool.add() {
                self.start_another(seat, lock, &mut shared).unwrap_or_else(|_| shared.pool.cancel(seat));
            }
            if catch_unwind(AssertUnwindSafe(|| self.turn(&mut shared))).is_err() {
                shared.supervisor.after_panic();
            }
        }
        shared.nudge.as_ref().map(|nudge| nudge.write(1));
    }

    fn start_another(&self, seat: Seat, lock: &Arc<Mutex<Shared>>, shared: &mut Shared) -> io::Result<()> {
        if shared.nudge.is_none() {
            let nudge = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
            self.events.watch(&nudge, Token::Nudge, libc::EPOLLIN | libc::EPOLLET)?;
            shared.nudge = Some(nudge);
        }
        let (receiver, lock) =
            (Self { core: self.core, ..Self::new(Arc::clone(&self.events), seat) }, Arc::clone(lock));
        let builder = thread::Builder::new().name(thread::current().name().unwrap_or_default().into());
        table::spawn_beside(builder.stack_size(STACK), move || receiver.run(&lock))
    }

    fn turn(&mut self, shared: &mut MutexGuard<'_, Shared>) {
        let deadline = shared.supervisor.tend().into_iter().chain(shared.pool.deadline()).min();
        let (core, mut seen) = (shared.pool.core(self.seat), shared.taken);
        shared.supervisor.sources().clone_into(&mut self.sources);
        let has_events = MutexGuard::unlocked(shared, || {
            if std::mem::replace(&mut self.core, core) != core {
                cores::pin(core);
            }
            self.events.wait(&self.sources, deadline, &mut self.ready)
        });
        // A change to the network comes first, so that a call made after it is decided by it.
        if has_events {
            shared.supervisor.on_events();
        }
        while let Some((source, has_call)) = self.ready.pop() {
            if shared.supervisor.is_stopped()
                || (shared.taken != seen && !self.is_still_ready(&source, has_call, shared))
            {
                continue;
            }
            shared.taken += 1;
            seen += 1;
            if has_call { Self::serve(&source, shared) } else { shared.supervisor.close(&source) }
        }
    }

    /// Asks again, after another receiver has been at the listeners. The call that waits now may be a later one.
    fn is_still_ready(&self, source: &Arc<CallSource>, has_call: bool, shared: &mut Shared) -> bool {
        let mut ready = Vec::new();
        if self.events.wait(std::slice::from_ref(source), Some(Instant::now()), &mut ready) {
            shared.supervisor.on_events();
        }
        let is_known = shared.supervisor.sources().iter().any(|known| Arc::ptr_eq(known, source));
        is_known && ready.pop().is_some_and(|found| found.1 == has_call)
    }

    fn serve(source: &Arc<CallSource>, shared: &mut MutexGuard<'_, Shared>) {
        let Some(call) = shared.supervisor.receive(source) else { return };
        let caller = (call.kind == Kind::Connect).then_some(call.tid);
        let Some(answer) = shared.supervisor.decide(call) else { return };
        let switch_start = answer.is_switch().then(Instant::now);
        if let Some(again) = MutexGuard::unlocked(shared, || answer.give()) {
            shared.supervisor.handle(again);
        }
        if let Some(caller) = caller {
            let now = Instant::now();
            shared.pool.note(caller, switch_start.map(|start| now - start), now, cores::allowed);
            // A hand-over is twice as slow between two cores.
            source.set_synchronous(shared.pool.is_synchronous() || source.traps().accept);
        }
    }
}
