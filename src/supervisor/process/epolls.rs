//! Finding where a socket is registered with epoll, as nginx and Asio do before they connect.
//!
//! The kernel cannot be asked which instances watch a file, and searching a large descriptor table at each
//! `connect` is too slow. So `epoll_create` is trapped, only to learn when the table is worth searching again.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bypassd_sys::process::{EpollSlot, TargetFd, Tid};
use bypassd_sys::procfs;

use super::Task;
use super::search::Allowance;

/// The trap comes before the instance exists. This is how long we allow for it to appear.
const CREATION: Duration = Duration::from_millis(250);
/// One entry of an instance can be read only by listing all. With more than this many, the bridge is faster.
const MAX_ENTRIES: usize = 4096;
const CROWDED_FOR: Duration = Duration::from_secs(1);

pub(crate) struct Watch {
    pub(crate) epoll: OwnedFd,
    pub(crate) events: u32,
    pub(crate) data: u64,
}

#[derive(Default)]
pub(crate) struct Epolls {
    known: Option<Vec<TargetFd>>,
    /// Until when an instance may appear, and which thread makes it, if only one does.
    creating: Option<(Instant, Option<Tid>)>,
    crowded_until: Option<Instant>,
    searches: Allowance,
}

/// Whether `epoll` watches the file that `fd` is, under that number. Fails if it is no epoll instance.
fn watches(tid: Tid, epoll: TargetFd, fd: TargetFd) -> io::Result<bool> {
    for nth in 0..16 {
        match tid.is_watched(fd, tid, EpollSlot { epoll: epoll.0, watched: fd.0, nth }) {
            Ok(false) => {}
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => break,
            found => return found,
        }
    }
    Ok(false)
}

impl Epolls {
    pub(crate) fn expect_one_from(&mut self, tid: Tid) {
        let now = Instant::now();
        let alone = self.creating.is_none_or(|(until, by)| by == Some(tid) || until < now);
        self.creating = Some((now + CREATION, alone.then_some(tid)));
    }

    fn watching(&mut self, tid: Tid, fd: TargetFd) -> io::Result<Vec<TargetFd>> {
        if let Some((until, by)) = self.creating {
            self.known = None;
            self.creating = self.creating.filter(|_| by != Some(tid) && Instant::now() < until);
        }
        let ask = |epoll| watches(tid, epoll, fd).map(|found| (epoll, found));
        let cached =
            self.known.as_ref().and_then(|known| known.iter().copied().map(ask).collect::<io::Result<Vec<_>>>().ok());
        let answers = match cached {
            Some(answers) => answers,
            None => {
                let all: Vec<_> = procfs::descriptors(tid)?.collect();
                self.count_search(all.len());
                let answers: Vec<_> = all.into_iter().flat_map(ask).collect();
                self.known = Some(answers.iter().map(|answer| answer.0).collect());
                answers
            }
        };
        Ok(answers.into_iter().filter(|answer| answer.1).map(|answer| answer.0).collect())
    }

    /// Whether searches of this table have taken so much time that its connections have to stay on the bridge.
    pub(crate) fn is_over_allowance(&self) -> bool {
        self.searches.is_used_up(Instant::now)
    }

    /// Counts a search that has looked at this many descriptors.
    pub(crate) fn count_search(&mut self, descriptors: usize) {
        self.searches.spend(descriptors, Instant::now());
    }

    /// Whether the thread's table has an instance. `fd` is any that is open there.
    pub(crate) fn exist(&mut self, tid: Tid, fd: TargetFd) -> bool {
        (self.is_over_allowance() || self.watching(tid, fd).is_ok())
            && self.known.as_ref().is_some_and(|known| !known.is_empty())
    }

    /// The registrations of the task's descriptor `fd`, of which `file` is our copy.
    /// `None` if they cannot be made again just as they are.
    pub(crate) fn of(&mut self, task: &Task, fd: TargetFd, file: BorrowedFd<'_>) -> io::Result<Option<Vec<Watch>>> {
        let mut found = Vec::new();
        for number in self.watching(task.tid(), fd)? {
            let limit = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE)?.0;
            if self.crowded_until.is_some_and(|until| Instant::now() < until) || fd.0 as u64 >= limit {
                return Ok(None);
            }
            let (epoll, inode) = match task.file(number) {
                // Another thread has just closed the instance.
                Err(error) if error.raw_os_error() == Some(libc::EBADF) => continue,
                epoll => (epoll?, nix::sys::stat::fstat(file)?.st_ino),
            };
            let text = std::fs::read(procfs::fdinfo_path(Tid::current(), TargetFd(epoll.as_raw_fd())))?;
            if text.iter().filter(|&&byte| byte == b'\n').count() > MAX_ENTRIES {
                self.crowded_until = Some(Instant::now() + CROWDED_FOR);
            }
            match procfs::epoll_entries(&text).find(|entry| (entry.fd, entry.inode) == (fd, inode)) {
                // A one-shot entry that has fired cannot be added in that state.
                Some(entry) if entry.events & libc::EPOLLERR as u32 == 0 => return Ok(None),
                Some(entry) => found.push(Watch { epoll, events: entry.events, data: entry.data }),
                None => {}
            }
        }
        Ok(Some(found))
    }
}
