//! Kernel interfaces, one thin function for each call. No other crate of bypassd has `unsafe` code.
#![allow(unsafe_code)]

pub mod alarm;
pub mod caller;
pub mod closed;
pub mod cores;
pub mod datagrams;
pub mod diag;
pub mod ethtool;
pub mod features;
pub mod fork;
pub mod heap;
pub mod landlock;
pub mod listeners;
pub mod netlink;
pub mod netns;
pub mod nfqueue;
pub mod passing;
pub mod process;
pub mod procfs;
#[cfg(feature = "tokio")]
pub mod reactor;
pub mod routes;
pub mod seccomp;
pub mod selinux;
pub mod shared;
pub mod sockaddr;
pub mod sockmap;
pub mod spares;
pub mod table;
pub mod tcp;
pub mod tun;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Turns the C convention of -1 and `errno` into a `Result`.
fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// A `struct ifreq` with only the name filled in.
fn interface_request(name: &str) -> libc::ifreq {
    // SAFETY: this C structure is valid when all zero.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    request
}

/// Locks a mutex even if it is poisoned, because the daemon goes on after a panic in one of its threads.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
