//! Landlock rule sets, and a mark for the processes that are under one, since the kernel does not tell which are.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::sys::prctl;

use crate::check;
use crate::process::Tid;

pub fn is_rule_set(fd: BorrowedFd<'_>) -> bool {
    let link = std::fs::read_link(format!("/proc/thread-self/fd/{}", fd.as_raw_fd()));
    link.is_ok_and(|link| link.as_os_str() == "anon_inode:[landlock-ruleset]")
}

/// Puts this thread under the rule sets, for good.
pub fn restrict(rule_sets: &[BorrowedFd<'_>]) -> io::Result<()> {
    rule_sets.iter().try_for_each(|rule_set| {
        prctl::set_no_new_privs()?;
        // SAFETY: the call takes no pointer.
        check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, rule_set.as_raw_fd(), 0) }).map(drop)
    })
}

/// A process's mark is its hard `RLIMIT_LOCKS`. Linux has ignored that limit since 2.4.25, but children inherit it
/// and no container can raise it, just as with a Landlock domain. It is `u64::MAX` unless somebody has lowered it.
pub fn mark_of(process: Tid) -> io::Result<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel writes one `struct rlimit64`.
    check(unsafe { libc::prlimit64(process.0, libc::RLIMIT_LOCKS, std::ptr::null(), &mut limit) })?;
    Ok(limit.rlim_max)
}

/// Fails unless `mark` is lower than the process's own.
pub fn set_mark(process: Tid, mark: u64) -> io::Result<()> {
    let limit = libc::rlimit64 { rlim_cur: mark, rlim_max: mark };
    // SAFETY: the kernel reads one `struct rlimit64`.
    check(unsafe { libc::prlimit64(process.0, libc::RLIMIT_LOCKS, &limit, std::ptr::null_mut()) }).map(drop)
}
