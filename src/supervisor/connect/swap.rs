//! Putting one socket in the place of another: under every number that it has, and in every epoll instance.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use bypassd_core::policy::Reason;
use bypassd_sys::process::{EpollSlot, PidFd, TargetFd, Tid};
use bypassd_sys::procfs;
use bypassd_sys::table::{self, EpollEntry};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use parking_lot::Mutex;

use crate::supervisor::call::Call;
use crate::supervisor::process::{Task, Watch};

/// Tells whether a file is still open anywhere, without holding it open: an epoll entry goes with its file.
struct OpenCheck(Epoll);

impl OpenCheck {
    fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    /// Closes our copy of an unconnected socket. If another remains, gives a way to recognise it.
    fn release(&self, socket: OwnedFd) -> io::Result<Option<EpollSlot>> {
        let slot = EpollSlot { epoll: self.0.0.as_raw_fd(), watched: socket.as_raw_fd(), nth: 0 };
        self.0.add(&socket, EpollEvent::new(EpollFlags::EPOLLOUT, 0))?;
        drop(socket);
        Ok((self.0.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO)? > 0).then_some(slot))
    }
}

/// Adds to `searched` how many descriptors it has looked at.
fn numbers_of(slot: EpollSlot, holder: Tid, searched: &Cell<usize>) -> impl Iterator<Item = TargetFd> {
    let (us, all) = (Tid::current(), procfs::descriptors(holder).into_iter().flatten());
    all.inspect(|_| searched.set(searched.get() + 1))
        .filter(move |&fd| holder.is_watched(fd, us, slot).unwrap_or(false))
}

/// One descriptor that is to be replaced.
pub(crate) struct Descriptor {
    fd: TargetFd,
    flags: i32,
    watches: Vec<Watch>,
}

impl Descriptor {
    /// `Err(reason)` inside means that the descriptor cannot be replaced faithfully.
    pub(crate) fn of(task: &Task, fd: TargetFd, file: BorrowedFd<'_>) -> io::Result<Result<Self, Reason>> {
        let watches = task.epolls().of(task, fd, file)?;
        let flags = task.flags(fd)?;
        Ok(watches.map(|watches| Self { fd, flags, watches }).ok_or(Reason::Epoll))
    }

    /// For a descriptor that has to be replaced, faithfully or not.
    pub(crate) fn anyway(task: &Task, fd: TargetFd, file: BorrowedFd<'_>) -> io::Result<Self> {
        let bare = |_| task.flags(fd).map(|flags| Self { fd, flags, watches: Vec::new() });
        Self::of(task, fd, file)?.or_else(bare)
    }

    /// The descriptor's `O_CLOEXEC`, and its file's status flags.
    pub(crate) fn flags(&self) -> i32 {
        self.flags
    }

    pub(crate) fn is_blocking(&self) -> bool {
        self.flags & libc::O_NONBLOCK == 0
    }

    pub(crate) fn fill(&self, call: &Call, with: BorrowedFd<'_>) -> io::Result<()> {
        call.source.listener().replace(call.id, self.fd, with, self.flags & libc::O_CLOEXEC != 0)
    }
}

/// What to do when another process holds the old socket too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shared {
    /// Undo the swap.
    GiveBack,
    /// Let that process keep the old one.
    Diverge,
}

pub(crate) struct Swapper {
    netns_inode: u64,
    /// Those that have no entry, and that no receiver is using.
    open_checks: Mutex<Vec<OpenCheck>>,
}

impl Swapper {
    pub(crate) fn new(netns_inode: u64) -> io::Result<Self> {
        Ok(Self { netns_inode, open_checks: Mutex::new(vec![OpenCheck::new()?]) })
    }

    /// Gives the descriptors that now hold `new`, for [`Self::rewatch`]. After `Err(reason)`, all is as it was.
    pub(crate) fn swap(
        &self,
        call: &Call,
        task: &Task,
        (descriptor, old): (Descriptor, OwnedFd),
        new: BorrowedFd<'_>,
        shared: Shared,
    ) -> io::Result<Result<Vec<Descriptor>, Reason>> {
        let open_check = self.open_checks.lock().pop();
        let open_check = open_check.map_or_else(OpenCheck::new, Ok)?;
        match descriptor.fill(call, new) {
            // The program has lowered its descriptor limit below this number.
            Err(error) if error.raw_os_error() == Some(libc::EBADF) && shared == Shared::GiveBack => {
                return Ok(Err(Reason::Limit));
            }
            filled => filled?,
        }
        let mut descriptors = vec![descriptor];
        // An entry for the old socket cannot be removed, so an instance that has one serves only for the search.
        let Some(slot) = open_check.release(old)? else {
            self.open_checks.lock().push(open_check);
            return Ok(Ok(descriptors));
        };
        let searched = Cell::new(0);
        let duplicates: Vec<_> = numbers_of(slot, task.tid(), &searched).collect();
        let foreign = if shared == Shared::GiveBack { self.foreign_copy(task, slot, &searched) } else { None };
        task.epolls().count_search(searched.get());
        let mut obstacle = foreign.as_ref().map(|_| Reason::SharedSocket);
        // No copy in any table means a reference that will pass, such as another thread's `poll`.
        let Some(old) = foreign.or_else(|| task.file(*duplicates.first()?).ok()) else { return Ok(Ok(descriptors)) };
        for fd in duplicates {
            match Descriptor::of(task, fd, old.as_fd()).unwrap_or(Err(Reason::Unreadable)) {
                Ok(descriptor) => descriptors.push(descriptor),
                Err(reason) => obstacle = obstacle.or(Some(reason).filter(|_| shared == Shared::GiveBack)),
            }
        }
        let finished = match obstacle {
            Some(_) => descriptors[0].fill(call, old.as_fd()),
            None => descriptors[1..].iter().try_for_each(|descriptor| descriptor.fill(call, new)),
        };
        if finished.is_err() && shared == Shared::GiveBack {
            task.displace(call.fd(), old);
        }
        finished.map(|()| obstacle.map_or(Ok(descriptors), Err))
    }

    /// The old socket, taken from a process with another descriptor table.
    fn foreign_copy(&self, task: &Task, slot: EpollSlot, searched: &Cell<usize>) -> Option<OwnedFd> {
        procfs::processes_in(self.netns_inode)
            .filter(|&process| !task.tid().shares_descriptors_with(process).unwrap_or(false))
            .find_map(|process| PidFd::of_process(process).ok()?.copy(numbers_of(slot, process, searched).next()?).ok())
    }

    /// Registers `new` wherever the old socket was. A socket reports a hang-up until it starts to connect, so
    /// this comes after that.
    pub(crate) fn rewatch(&self, descriptors: &[Descriptor], new: BorrowedFd<'_>) {
        for descriptor in descriptors {
            for watch in &descriptor.watches {
                let entry = EpollEntry { number: descriptor.fd, events: watch.events, data: watch.data };
                // The one likely error is an entry that is there already.
                let _ = table::watch_as(watch.epoll.as_fd(), new, entry);
            }
        }
    }
}
