//! Putting one socket in the place of another: under every number that it has, and in every epoll instance.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::Site;
use super::call::Call;
use super::epolls::Watch;
use super::tasks::Task;
use crate::policy::Reason;
use crate::sys::process::{EpollSlot, PidFd, TargetFd, Tid};
use crate::sys::procfs;

/// Tells whether a file is still open anywhere, without holding it open: an epoll entry goes with its file.
pub struct Probe(Epoll);

impl Probe {
    pub fn new() -> io::Result<Self> {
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
pub struct Place {
    fd: TargetFd,
    pub flags: i32,
    watches: Vec<Watch>,
}

impl Place {
    pub fn is_blocking(&self) -> bool {
        self.flags & libc::O_NONBLOCK == 0
    }

    pub fn fill(&self, call: &Call, with: BorrowedFd<'_>) -> io::Result<()> {
        call.source.listener.replace(call.id, self.fd, with, self.flags & libc::O_CLOEXEC != 0)
    }
}

/// What to do when another process holds the old socket too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shared {
    GiveBack,
    Part,
}

impl Site {
    /// `Err(reason)` inside means that the descriptor cannot be replaced faithfully.
    pub(super) fn place(&self, task: &Task, fd: TargetFd, file: BorrowedFd<'_>) -> io::Result<Result<Place, Reason>> {
        let watches = self.tasks.epolls(task).borrow_mut().of(task, fd, file)?;
        let flags = task.flags(fd)?;
        Ok(watches.map(|watches| Place { fd, flags, watches }).ok_or(Reason::Epoll))
    }

    /// Gives the places that now hold `new`, for [`Self::rewatch`]. After `Err(reason)`, all is as it was.
    pub(super) fn swap(
        &mut self,
        call: &Call,
        task: &Task,
        (place, old): (Place, OwnedFd),
        new: BorrowedFd<'_>,
        shared: Shared,
    ) -> io::Result<Result<Vec<Place>, Reason>> {
        match place.fill(call, new) {
            // The program has lowered its descriptor limit below this number.
            Err(error) if error.raw_os_error() == Some(libc::EBADF) && shared == Shared::GiveBack => {
                return Ok(Err(Reason::Limit));
            }
            filled => filled?,
        }
        let mut places = vec![place];
        let Some(slot) = self.probe.release(old)? else { return Ok(Ok(places)) };
        // The entry for the old socket cannot be removed now, so this probe serves for the search and no further.
        let _spent = std::mem::replace(&mut self.probe, Probe::new()?);
        let searched = Cell::new(0);
        let duplicates: Vec<_> = numbers_of(slot, task.tid, &searched).collect();
        let foreign = if shared == Shared::GiveBack { self.foreign_copy(task, slot, &searched) } else { None };
        self.tasks.epolls(task).borrow_mut().searches.spend(searched.get(), Instant::now());
        let mut obstacle = foreign.as_ref().map(|_| Reason::SharedSocket);
        // No copy in any table means a reference that will pass, such as another thread's `poll`.
        let Some(old) = foreign.or_else(|| task.file(*duplicates.first()?).ok()) else { return Ok(Ok(places)) };
        for fd in duplicates {
            match self.place(task, fd, old.as_fd()).unwrap_or(Err(Reason::Unreadable)) {
                Ok(place) => places.push(place),
                Err(reason) => obstacle = obstacle.or(Some(reason).filter(|_| shared == Shared::GiveBack)),
            }
        }
        let finished = match obstacle {
            Some(_) => places[0].fill(call, old.as_fd()),
            None => places[1..].iter().try_for_each(|place| place.fill(call, new)),
        };
        if finished.is_err() && shared == Shared::GiveBack {
            task.displaced.set(Some((call.fd(), old)));
        }
        finished.map(|()| obstacle.map_or(Ok(places), Err))
    }

    /// The old socket, taken from a process with another descriptor table.
    fn foreign_copy(&self, task: &Task, slot: EpollSlot, searched: &Cell<usize>) -> Option<OwnedFd> {
        procfs::processes_in(self.netns_inode)
            .filter(|&process| !task.tid.shares_descriptors_with(process).unwrap_or(false))
            .find_map(|process| PidFd::of_process(process).ok()?.copy(numbers_of(slot, process, searched).next()?).ok())
    }

    /// Registers `new` wherever the old socket was. A socket reports a hang-up until it starts to connect, so
    /// this comes after that.
    pub(super) fn rewatch(&self, places: &[Place], new: BorrowedFd<'_>) {
        for place in places {
            for watch in &place.watches {
                // The one likely error is an entry that is there already.
                let _ = self.table.watch_as(watch.epoll.as_fd(), new, place.fd, watch.events, watch.data);
            }
        }
    }

    /// For a descriptor that has to be replaced, faithfully or not.
    pub(super) fn place_anyway(&self, task: &Task, fd: TargetFd, file: BorrowedFd<'_>) -> io::Result<Place> {
        let bare = |_| task.flags(fd).map(|flags| Place { fd, flags, watches: Vec::new() });
        self.place(task, fd, file)?.or_else(bare)
    }
}
