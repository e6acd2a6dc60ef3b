//! The threads that have made trapped calls lately.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bypassd_sys::process::Tid;
use socket2::Socket;

use super::Task;
use super::tables::Tables;
use crate::shared::journal::Journal;
use crate::supervisor::call::{Call, Reply, errno};
use crate::supervisor::events::{Events, Token};

const MAX_THREADS: usize = 64;

pub(crate) struct Tasks {
    events: Rc<Events>,
    journal: Arc<Journal>,
    /// The most recent comes last.
    threads: Vec<Rc<Task>>,
    tables: Rc<Tables>,
}

impl Tasks {
    pub(crate) fn new(events: Rc<Events>, journal: Arc<Journal>) -> Self {
        Self { events, journal, threads: Vec::new(), tables: Rc::default() }
    }

    pub(crate) fn get(&mut self, call: &Call) -> io::Result<Rc<Task>> {
        if let Some(index) = self.threads.iter().rposition(|task| task.tid() == call.tid) {
            self.threads[index..].rotate_left(1);
        } else {
            let task = Task::open(call.tid, Rc::clone(&self.tables), Arc::clone(&self.journal))?;
            // While its call waits, the thread's number cannot have passed to another.
            if !call.is_waiting() {
                return Err(errno(libc::ENOENT));
            }
            self.events.once(task.handle(), Token::Exit(call.tid), libc::EPOLLIN)?;
            if self.threads.len() == MAX_THREADS {
                self.threads.remove(0);
            }
            self.threads.push(Rc::new(task));
        }
        self.threads.last().cloned().ok_or_else(|| errno(libc::ESRCH))
    }

    /// The caller, and our copy of the descriptor in its first argument.
    pub(crate) fn socket(&mut self, call: &Call) -> io::Result<(Rc<Task>, Socket)> {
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
        self.threads.retain(|task| task.tid() != tid);
    }

    /// Answers the call in the journal's first slot, and notes for its thread whether the answer arrived.
    pub(crate) fn answer(&self, call: &Call, reply: Reply) {
        let accepted = call.source.answer(call.id, reply);
        self.journal.slot(0).clear();
        if let Some(task) = self.threads.last().filter(|task| task.tid() == call.tid) {
            task.answered(call, reply, accepted);
        }
    }
}
