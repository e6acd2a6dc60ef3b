//! Groups of threads with a descriptor table of their own.
//!
//! epoll knows a file by its descriptor number, so registering a socket for a program means holding it under the
//! program's number. Only a thread that shares its table with nobody can safely borrow a number that is in use.

use std::cell::OnceCell;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, mpsc};
use std::{io, thread};

use bypassd_core::bytes::field;

use crate::process::TargetFd;
use crate::{check, lock, passing};

const HELPER_STACK: usize = 64 << 10;

/// One thread's share in a table. It holds the link to the table's helper, a thread that is alone in another table and
/// borrows numbers there while this one is shared.
#[derive(Default)]
struct Member(Arc<Mutex<Option<UnixStream>>>);

impl Drop for Member {
    fn drop(&mut self) {
        lock(&self.0).take();
    }
}

thread_local! {
    static MEMBER: OnceCell<Member> = const { OnceCell::new() };
}

fn with_member<T>(work: impl FnOnce(&Member) -> io::Result<T>) -> io::Result<T> {
    MEMBER.with(|member| work(member.get().ok_or_else(|| io::Error::other("this thread uses the main table"))?))
}

/// # Safety
/// Nothing may use the closed descriptors afterwards.
unsafe fn close_range(first: i32, last: u32, flags: u32) -> io::Result<()> {
    // SAFETY: the caller vouches for the descriptors.
    check(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
}

/// Starts a thread whose table holds only the standard streams and `link`.
///
/// `body` must capture no descriptor, and descriptors may pass between it and other threads only through `link`.
pub fn spawn(builder: thread::Builder, link: OwnedFd, body: impl FnOnce(OwnedFd) + Send + 'static) -> io::Result<()> {
    let number = link.as_raw_fd();
    let (done, unshared) = mpsc::sync_channel(1);
    builder.spawn(move || {
        // SAFETY: the first call gives this thread a copy of the table, in which no value owns anything yet.
        let result = unsafe {
            close_range(number + 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE)
                .and_then(|()| if number > 3 { close_range(3, number as u32 - 1, 0) } else { Ok(()) })
        };
        let alone = result.is_ok();
        if done.send(result).is_ok() && alone {
            MEMBER.with(|member| _ = member.set(Member::default()));
            // SAFETY: `link` kept this number open until the table was copied, and owns only the original.
            body(unsafe { OwnedFd::from_raw_fd(number) });
        }
    })?;
    unshared.recv().map_err(io::Error::other)?
}

/// Starts a thread that shares the table of this one, which must come from [`spawn`] or from here.
pub fn spawn_beside(builder: thread::Builder, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let share = with_member(|member| Ok(Member(Arc::clone(&member.0))))?;
    let run = move || {
        MEMBER.with(|member| _ = member.set(share));
        body();
    };
    builder.spawn(run).map(drop)
}

/// An entry of an epoll instance, without its file.
#[derive(Clone, Copy)]
pub struct EpollEntry {
    pub number: TargetFd,
    pub events: u32,
    pub data: u64,
}

impl EpollEntry {
    /// Adds the file that has the entry's number in this thread's table.
    fn add_to(self, epoll: i32) -> io::Result<()> {
        let mut event = libc::epoll_event { events: self.events, u64: self.data };
        // SAFETY: the kernel reads one event.
        check(unsafe { libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, self.number.0, &mut event) }).map(drop)
    }
}

/// A copy of the descriptor `fd` under the lowest free number that is not below `from`.
fn copy_from(fd: i32, from: i32) -> io::Result<OwnedFd> {
    // SAFETY: the command takes no pointer, and returns a new descriptor.
    unsafe { check(libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, from)).map(|copy| OwnedFd::from_raw_fd(copy)) }
}

/// Adds `file` to `epoll` as a thread would that holds it under the entry's number.
pub fn watch_as(epoll: BorrowedFd<'_>, file: BorrowedFd<'_>, entry: EpollEntry) -> io::Result<()> {
    let number = entry.number.0;
    let copy = (file.as_raw_fd() != number).then(|| copy_from(file.as_raw_fd(), number));
    if copy.as_ref().is_none_or(|copy| copy.as_ref().is_ok_and(|copy| copy.as_raw_fd() == number)) {
        return entry.add_to(epoll.as_raw_fd());
    }
    drop(copy);
    with_member(|member| {
        if Arc::strong_count(&member.0) > 1 {
            return ask_helper(&mut lock(&member.0), [epoll, file], entry);
        }
        let aside = copy_from(number, 0)?;
        let epoll = if epoll.as_raw_fd() == number { aside.as_raw_fd() } else { epoll.as_raw_fd() };
        // SAFETY: no other thread has this table, and none can join it unless this one starts it. Whatever holds the
        // number is put back before any other code runs here.
        unsafe {
            check(libc::dup3(file.as_raw_fd(), number, libc::O_CLOEXEC))?;
            let added = entry.add_to(epoll);
            libc::dup3(aside.as_raw_fd(), number, libc::O_CLOEXEC);
            added
        }
    })
}

fn ask_helper(link: &mut Option<UnixStream>, fds: [BorrowedFd<'_>; 2], entry: EpollEntry) -> io::Result<()> {
    let link = match link {
        Some(link) => link,
        None => {
            let (ours, theirs) = UnixStream::pair()?;
            let builder = thread::Builder::new().name("epoll helper".into()).stack_size(HELPER_STACK);
            spawn(builder, theirs.into(), |link| drop(serve_as_helper(link.into())))?;
            link.insert(ours)
        }
    };
    let request = [&entry.number.0.to_ne_bytes()[..], &entry.events.to_ne_bytes(), &entry.data.to_ne_bytes()].concat();
    let mut errno = [0; 4];
    passing::send(link.as_fd(), &request, &fds).and_then(|_| link.read_exact(&mut errno))?;
    match i32::from_ne_bytes(errno) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Ends when the link closes.
fn serve_as_helper(mut link: UnixStream) -> io::Result<()> {
    let mut request = [0; 16];
    while let (16, fds) = passing::receive(link.as_fd(), &mut request, 0)? {
        let (number, events) = (i32::from_ne_bytes(field(&request, 0)), u32::from_ne_bytes(field(&request, 4)));
        let entry = EpollEntry { number: TargetFd(number), events, data: u64::from_ne_bytes(field(&request, 8)) };
        // The copies close before the answer, after which the program may close its own.
        let added = match <[OwnedFd; 2]>::try_from(fds) {
            Ok([epoll, file]) => watch_as(epoll.as_fd(), file.as_fd(), entry),
            Err(_) => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        };
        link.write_all(&added.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0).to_ne_bytes())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use nix::sys::epoll::{Epoll, EpollCreateFlags};
    use nix::sys::stat::fstat;

    use super::*;
    use crate::process::Tid;
    use crate::{procfs, tcp};

    /// Registers a socket under a free number, a taken one and the instance's own. Gives whether each entry is right,
    /// and whether the taken number has kept its file.
    fn register_under_each_kind_of_number() -> ([bool; 3], bool) {
        let epoll = Epoll::new(EpollCreateFlags::empty()).unwrap();
        let [socket, other] = [(); 2].map(|()| tcp::tcp_socket(false).unwrap());
        let (inode, cookie) = (fstat(&socket).unwrap().st_ino, tcp::cookie(&other).unwrap());
        let found = [100, other.as_raw_fd(), epoll.0.as_raw_fd()].map(TargetFd).map(|number| {
            let entry = EpollEntry { number, events: libc::EPOLLOUT as u32, data: 7 << 40 };
            watch_as(epoll.0.as_fd(), socket.as_fd(), entry).unwrap();
            let text = std::fs::read(procfs::fdinfo_path(Tid::current(), TargetFd(epoll.0.as_raw_fd()))).unwrap();
            procfs::epoll_entries(&text).any(|found| (found.fd, found.inode, found.data) == (number, inode, entry.data))
        });
        (found, tcp::cookie(&other).unwrap() == cookie)
    }

    #[test]
    fn any_number_can_be_borrowed_in_a_table_that_is_shared_or_not() {
        let (send, results) = mpsc::channel();
        let body = move |_link| {
            send.send(register_under_each_kind_of_number()).unwrap();
            let (_stay, until_dropped) = mpsc::channel::<()>();
            spawn_beside(thread::Builder::new(), move || _ = until_dropped.recv()).unwrap();
            send.send(register_under_each_kind_of_number()).unwrap();
        };
        spawn(thread::Builder::new(), tcp::tcp_socket(false).unwrap().into(), body).unwrap();
        assert_eq!(results.iter().collect::<Vec<_>>(), [([true; 3], true); 2]);
    }
}
