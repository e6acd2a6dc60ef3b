//! A supervisor's wait for trapped calls, and the epoll instance for all else that wakes it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use bypassd_sys::process::Tid;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::call::CallSource;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Orders,
    Helper,
    Inbox,
    /// A receiver has ended.
    Nudge,
    Timer,
    /// One of the view's event sockets, by position.
    Change(usize),
    /// A host port, by position.
    Client(usize),
    /// The container's listener on this port, which a host listener has displaced.
    Displaced(u16),
    Exit(Tid),
    /// The socket that a parked call waits for, by cookie.
    Ready(u64),
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        let (tag, value) = match token {
            Token::Orders => (0, 0),
            Token::Helper => (1, 0),
            Token::Inbox => (1, 1),
            Token::Nudge => (1, 2),
            Token::Timer => (1, 3),
            Token::Change(index) => (2, index as u64),
            Token::Client(index) => (3, index as u64),
            Token::Exit(tid) => (4, tid.0 as u64),
            Token::Ready(cookie) => (5, cookie),
            Token::Displaced(port) => (6, port.into()),
        };
        value << 3 | tag
    }
}

impl From<u64> for Token {
    fn from(data: u64) -> Self {
        match (data & 7, data >> 3) {
            (0, _) => Self::Orders,
            (1, 0) => Self::Helper,
            (1, 1) => Self::Inbox,
            (1, 2) => Self::Nudge,
            (1, _) => Self::Timer,
            (2, index) => Self::Change(index as usize),
            (3, index) => Self::Client(index as usize),
            (4, tid) => Self::Exit(Tid(tid as i32)),
            (6, port) => Self::Displaced(port as u16),
            (_, cookie) => Self::Ready(cookie),
        }
    }
}

pub(crate) struct Events(Epoll);

impl Events {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    pub(crate) fn watch(&self, fd: impl AsFd, token: Token, flags: i32) -> io::Result<()> {
        let mut event = EpollEvent::new(EpollFlags::from_bits_retain(flags), token.into());
        match self.0.modify(&fd, &mut event) {
            Err(Errno::ENOENT) => Ok(self.0.add(&fd, event)?),
            changed => Ok(changed?),
        }
    }

    /// Reports once. The entry does not keep the file open, so it can watch a program's socket after we close ours.
    pub(crate) fn once(&self, fd: impl AsFd, token: Token, flags: i32) -> io::Result<()> {
        self.watch(fd, token, flags | libc::EPOLLONESHOT)
    }

    /// Needed before closing a descriptor of which another process has a copy.
    pub(crate) fn unwatch(&self, fd: impl AsFd) {
        let _ = self.0.delete(fd);
    }

    /// Fills `ready` with the listeners that have a call (`true`) or have closed, and gives whether there are other
    /// events. The listeners are not in the epoll instance: only a direct `poll` lets the kernel hand the caller's CPU
    /// straight to this thread.
    pub(crate) fn wait(
        &self,
        sources: &[Arc<CallSource>],
        deadline: Option<Instant>,
        ready: &mut Vec<(Arc<CallSource>, bool)>,
    ) -> bool {
        let fds = sources.iter().map(|source| source.listener().as_fd()).chain([self.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
        // A signal or a want of memory ends the wait with nothing ready.
        let _ = ppoll(&mut fds, timeout, None);
        let readable = |fd: &PollFd<'_>| {
            let flags = fd.revents().filter(|flags| flags.intersects(PollFlags::POLLIN | PollFlags::POLLHUP));
            flags.map(|flags| flags.contains(PollFlags::POLLIN))
        };
        ready.extend(sources.iter().zip(&fds).filter_map(|(source, fd)| Some((Arc::clone(source), readable(fd)?))));
        fds.last().and_then(readable).is_some()
    }

    /// What is ready now, and whether there may be more.
    pub(crate) fn take(&self) -> (impl Iterator<Item = Token> + use<>, bool) {
        let mut ready = [EpollEvent::empty(); 32];
        let count = self.0.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        (ready.into_iter().take(count).map(|event| event.data().into()), count == ready.len())
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
