//! The keeper watches its own program, and ends when bypassd is uninstalled. No daemon can come after that, so trapped
//! calls would hang for ever on a seccomp listener that the keeper held open.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

pub(crate) struct Program {
    path: PathBuf,
    /// `None` if the user has no inotify instance to spare.
    inotify: Option<Inotify>,
}

impl Program {
    pub(crate) fn watch() -> io::Result<Self> {
        let path = std::env::current_exe()?;
        let directory = path.parent().ok_or(io::ErrorKind::NotFound)?;
        let removals = AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVED_FROM | AddWatchFlags::IN_MOVE_SELF;
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        let inotify = inotify.filter(|inotify| inotify.add_watch(directory, removals).is_ok());
        Ok(Self { path, inotify })
    }

    /// Turns readable when the program may have gone. If `None`, poll [`Self::is_installed`].
    pub(crate) fn changes(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// An upgrade renames the new program over the old, so the path never stands empty.
    pub(crate) fn is_installed(&self) -> bool {
        while self.inotify.as_ref().is_some_and(|inotify| inotify.read_events().is_ok()) {}
        !matches!(self.path.try_exists(), Ok(false))
    }
}
