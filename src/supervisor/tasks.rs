//! The threads that have made trapped calls lately, with handles to them.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::call::{Call, errno};
use super::epolls::Epolls;
use super::events::{Events, Token};
use super::handover::Handovers;
use super::repeats::Repeats;
use crate::sys::process::{PidFd, TargetFd, Tid};
use crate::sys::procfs;

const MOST_THREADS: usize = 64;
const MOST_TABLES: usize = 32;
/// A thread is in a hurry once it has made this many connections, each within this time of the last.
const HURRY: (u32, Duration) = (256, Duration::from_millis(1));
/// Even then, one connection in this many gets the full treatment.
const SAMPLE: u32 = 16;
/// After this many switches in a row that found no other holder of the socket, a thread's next is expected to find none.
const UNSHARED: u32 = 16;

pub struct Task {
    pub tid: Tid,
    handle: PidFd,
    /// Before Linux 6.9, `handle` is that of the process, whose leader this is.
    leader: Option<Tid>,
    /// Programs connect on the same descriptor number again and again, and reading costs a third of opening.
    fdinfo: RefCell<Option<(TargetFd, File)>>,
    epolls: OnceCell<Rc<RefCell<Epolls>>>,
    pub repeats: Repeats,
    pub handovers: Handovers,
    /// When it last connected, and how many times it has done so without a pause.
    streak: Cell<Option<(Instant, u32)>>,
    /// How many of its sockets have been switched since one had to be given back.
    switched: Cell<u32>,
    /// A signal stopped us from giving this shared socket back.
    pub displaced: Cell<Option<(TargetFd, OwnedFd)>>,
}

impl Task {
    fn open(tid: Tid) -> io::Result<Self> {
        let (handle, leader) = match PidFd::of_thread(tid) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                let leader = Tid(procfs::status(tid, "Tgid", 0)? as i32);
                (PidFd::of_process(leader)?, Some(leader))
            }
            opened => (opened?, None),
        };
        let (fdinfo, epolls, repeats, handovers, streak, switched, displaced) = Default::default();
        Ok(Self { tid, handle, leader, fdinfo, epolls, repeats, handovers, streak, switched, displaced })
    }

    /// Notes a `connect`, and tells whether it is one of a long, unbroken run.
    pub fn is_hurried(&self) -> bool {
        let now = Instant::now();
        // A pause only halves the count: it may be the scheduler's doing.
        let count = self.streak.get().map_or(0, |(last, count)| {
            if now - last < HURRY.1 { count.saturating_add(1) } else { count.min(2 * HURRY.0) / 2 }
        });
        self.streak.set(Some((now, count)));
        count > HURRY.0 && !count.is_multiple_of(SAMPLE)
    }

    /// Whether its next socket may well turn out to be open in another process too.
    pub fn may_share(&self) -> bool {
        self.switched.get() < UNSHARED
    }

    pub fn note_swap(&self, given_back: bool) {
        self.switched.set(if given_back { 0 } else { self.switched.get().saturating_add(1) });
    }

    pub fn file(&self, fd: TargetFd) -> io::Result<OwnedFd> {
        match self.leader {
            Some(leader) if !self.tid.shares_descriptors_with(leader)? => Err(errno(libc::ESRCH)),
            _ => self.handle.copy(fd),
        }
    }

    /// The descriptor's `O_CLOEXEC`, and its file's status flags.
    pub fn flags(&self, fd: TargetFd) -> io::Result<i32> {
        let file = match self.fdinfo.take() {
            Some((known, file)) if known == fd => file,
            _ => File::open(procfs::fdinfo_path(self.tid, fd))?,
        };
        let mut text = [0; 64];
        let size = file.read_at(&mut text, 0)?;
        self.fdinfo.replace(Some((fd, file)));
        procfs::open_flags(&text[..size]).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }
}

/// A descriptor table, known by the process that has it. Threads come and go too quickly to hold its state.
struct Table {
    leader: Tid,
    handle: PidFd,
    epolls: Rc<RefCell<Epolls>>,
}

/// In both lists, the most recent comes last.
#[derive(Default)]
pub struct Tasks {
    threads: Vec<Rc<Task>>,
    tables: RefCell<Vec<Table>>,
}

impl Tasks {
    pub fn get(&mut self, call: &Call, events: &Events) -> io::Result<Rc<Task>> {
        if let Some(index) = self.threads.iter().rposition(|task| task.tid == call.tid) {
            self.threads[index..].rotate_left(1);
        } else {
            let task = Task::open(call.tid)?;
            // While its call waits, the thread's number cannot have passed to another.
            if !call.is_waiting() {
                return Err(errno(libc::ENOENT));
            }
            events.once(&task.handle, Token::Exit(call.tid), libc::EPOLLIN)?;
            if self.threads.len() == MOST_THREADS {
                self.threads.remove(0);
            }
            self.threads.push(Rc::new(task));
        }
        self.threads.last().cloned().ok_or_else(|| errno(libc::ESRCH))
    }

    /// The caller, and our copy of the descriptor in its first argument.
    pub fn socket(&mut self, call: &Call, events: &Events) -> io::Result<(Rc<Task>, Socket)> {
        let attempt =
            |tasks: &mut Self| tasks.get(call, events).and_then(|task| Ok((task.file(call.fd())?.into(), task)));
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

    pub fn forget(&mut self, tid: Tid) {
        self.threads.retain(|task| task.tid != tid);
    }

    /// The thread that made this call, if a handler has looked it up.
    pub fn known(&self, call: &Call) -> Option<&Task> {
        self.threads.last().filter(|task| task.tid == call.tid).map(Rc::as_ref)
    }

    /// What we know of the epoll instances in this thread's descriptor table.
    pub fn epolls(&self, task: &Task) -> Rc<RefCell<Epolls>> {
        Rc::clone(task.epolls.get_or_init(|| self.table_of(task.tid).unwrap_or_default()))
    }

    fn table_of(&self, tid: Tid) -> Option<Rc<RefCell<Epolls>>> {
        let mut tables = self.tables.borrow_mut();
        let shares = |leader| tid.shares_descriptors_with(leader).unwrap_or(false);
        if let Some(index) = tables.iter().rposition(|table| shares(table.leader) && table.handle.is_alive()) {
            tables[index..].rotate_left(1);
        } else {
            let leader = Some(Tid(procfs::status(tid, "Tgid", 0).ok()? as i32)).filter(|&leader| shares(leader))?;
            let handle = PidFd::of_process(leader).ok()?;
            tables.retain(|table| table.handle.is_alive());
            if tables.len() == MOST_TABLES {
                tables.remove(0);
            }
            tables.push(Table { leader, handle, epolls: Rc::default() });
        }
        tables.last().map(|table| Rc::clone(&table.epolls))
    }
}
