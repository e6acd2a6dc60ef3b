//! The threads that have made trapped calls lately, with handles to them.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use socket2::Socket;

use super::call::{Call, errno};
use super::epolls::Epolls;
use super::events::{Events, Token};
use crate::sys::process::{PidFd, TargetFd, Tid};
use crate::sys::procfs;

const MOST: usize = 64;

pub struct Task {
    pub tid: Tid,
    handle: PidFd,
    /// Before Linux 6.9, `handle` is that of the process, whose leader this is.
    leader: Option<Tid>,
    /// Programs connect on the same descriptor number again and again, and reading costs a third of opening.
    fdinfo: RefCell<Option<(TargetFd, File)>>,
    epolls: OnceCell<Rc<RefCell<Epolls>>>,
    /// A signal took away our `EINPROGRESS` for this descriptor, so the repeated call is to get it.
    pub owed: Cell<Option<TargetFd>>,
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
        let (fdinfo, epolls, owed, displaced) = Default::default();
        Ok(Self { tid, handle, leader, fdinfo, epolls, owed, displaced })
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

/// The most recent comes last.
#[derive(Default)]
pub struct Tasks(Vec<Rc<Task>>);

impl Tasks {
    pub fn get(&mut self, call: &Call, events: &Events) -> io::Result<Rc<Task>> {
        if let Some(index) = self.0.iter().rposition(|task| task.tid == call.tid) {
            self.0[index..].rotate_left(1);
        } else {
            let task = Task::open(call.tid)?;
            // While its call waits, the thread's number cannot have passed to another.
            if !call.is_waiting() {
                return Err(errno(libc::ENOENT));
            }
            events.once(&task.handle, Token::Exit(call.tid), libc::EPOLLIN)?;
            if self.0.len() == MOST {
                self.0.remove(0);
            }
            self.0.push(Rc::new(task));
        }
        self.0.last().cloned().ok_or_else(|| errno(libc::ESRCH))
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
        self.0.retain(|task| task.tid != tid);
    }

    /// What we know of the epoll instances in this thread's descriptor table.
    pub fn epolls(&self, task: &Task) -> Rc<RefCell<Epolls>> {
        let of_sibling = |other: &Rc<Task>| {
            let epolls = other.epolls.get()?;
            (task.tid.shares_descriptors_with(other.tid).ok()? && other.handle.is_alive()).then(|| Rc::clone(epolls))
        };
        Rc::clone(task.epolls.get_or_init(|| self.0.iter().rev().find_map(of_sibling).unwrap_or_default()))
    }
}
