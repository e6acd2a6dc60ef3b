//! Whether this kernel has all that switching needs. Each feature is tried, since distributions backport them.

use std::io;
use std::os::fd::AsRawFd;

use bypassd_core::policy::LOOPBACK_INTERFACE;

use crate::process::{PidFd, TargetFd, Tid};
use crate::table;
use crate::tcp::{self, tcp_socket};

fn read_own_memory() -> io::Result<()> {
    let byte = [1u8];
    Tid::current().read(byte.as_ptr() as u64, &mut [0])
}

fn ptrace_allowed() -> io::Result<()> {
    match std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope") {
        Ok(scope) if scope.trim() == "3" => Err(io::ErrorKind::PermissionDenied.into()),
        _ => Ok(()),
    }
}

/// The first feature that this kernel lacks, in words for the log.
pub fn missing_feature() -> Option<String> {
    let socket = match tcp_socket(false) {
        Ok(socket) => socket,
        Err(error) => return Some(format!("TCP sockets: {error}")),
    };
    let us = Tid(std::process::id() as i32);
    let own_table = || table::spawn(std::thread::Builder::new(), socket.try_clone()?.into(), drop);
    let features = [
        (
            "pidfd_getfd (Linux 5.6)",
            PidFd::of_process(us).and_then(|us| us.copy(TargetFd(socket.as_raw_fd()))).map(drop),
        ),
        ("SO_BINDTOIFINDEX without privilege (Linux 5.7)", tcp::bind_to_interface(&socket, LOOPBACK_INTERFACE)),
        ("close_range (Linux 5.9)", own_table()),
        // The same release brought SECCOMP_ADDFD_FLAG_SEND, which cannot be tried without a trapped call.
        ("SO_NETNS_COOKIE (Linux 5.14)", tcp::namespace(&socket).map(drop)),
        ("SO_BUF_LOCK (Linux 5.15)", tcp::get_int(&socket, libc::SOL_SOCKET, tcp::SO_BUF_LOCK).map(drop)),
        ("kcmp (CONFIG_KCMP)", us.shares_descriptors_with(us).map(drop)),
        ("process_vm_readv (CONFIG_CROSS_MEMORY_ATTACH)", read_own_memory()),
        ("access to other processes (kernel.yama.ptrace_scope below 3)", ptrace_allowed()),
    ];
    features.into_iter().find_map(|(name, result)| result.err().map(|error| format!("{name}: {error}")))
}
