//! The threads that have made trapped calls lately.

use std::io;
use std::sync::Arc;

use bypassd_sys::process::Tid;
use parking_lot::{ArcMutexGuard, Mutex, RawMutex};
use socket2::Socket;

use super::Task;
use super::tables::Tables;
use crate::supervisor::call::{Call, errno};
use crate::supervisor::events::{Events, Token};

const MAX_THREADS: usize = 64;

/// A receiver holds this until it has answered the thread's call, so that the next call, or a repeat of this one,
/// finds all that it left behind.
pub(crate) type LockedTask = ArcMutexGuard<RawMutex, Task>;

pub(crate) struct Tasks {
    events: Arc<Events>,
    /// The most recent comes last.
    threads: Vec<(Tid, Arc<Mutex<Task>>)>,
    tables: Arc<Tables>,
}

impl Tasks {
    pub(crate) fn new(events: Arc<Events>) -> Self {
        Self { events, threads: Vec::new(), tables: Arc::default() }
    }

    /// The thread, if it has called lately.
    pub(crate) fn known(&mut self, tid: Tid) -> Option<LockedTask> {
        let index = self.threads.iter().rposition(|thread| thread.0 == tid)?;
        self.threads[index..].rotate_left(1);
        self.threads.last().map(|thread| thread.1.lock_arc())
    }

    pub(crate) fn get(&mut self, call: &Call) -> io::Result<LockedTask> {
        if let Some(task) = self.known(call.tid) {
            return Ok(task);
        }
        let task = Task::open(call.tid, Arc::clone(&self.tables))?;
        // While its call waits, the thread's number cannot have passed to another.
        if !call.is_waiting() {
            return Err(errno(libc::ENOENT));
        }
        self.events.once(task.handle(), Token::Exit(call.tid), libc::EPOLLIN)?;
        if self.threads.len() == MAX_THREADS {
            self.threads.remove(0);
        }
        let task = Arc::new(Mutex::new(task));
        self.threads.push((call.tid, Arc::clone(&task)));
        Ok(task.lock_arc())
    }

    /// The caller, and our copy of the descriptor in its first argument.
    pub(crate) fn socket(&mut self, call: &Call) -> io::Result<(LockedTask, Socket)> {
        let attempt = |tasks: &mut Self| tasks.get(call).and_then(|task| Ok((task.file(call.fd())?.into(), task)));
        let (socket, task) = attempt(self).or_else(|error| match error.raw_os_error() {
            // The handle is that of an earlier thread with the same number.
            Some(libc::ESRCH) => {
                self.forget(call.tid);
                attempt(self)
            }
            _ => Err(error),
        })?;
        Ok((task, socket))
    }

    pub(crate) fn forget(&mut self, tid: Tid) {
        self.threads.retain(|thread| thread.0 != tid);
    }
}
