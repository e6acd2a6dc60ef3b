//! The socket options that a container must not set on a sealed host socket. The hook traps them, and the daemon
//! refuses them.

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};

pub const IP_LOCAL_PORT_RANGE: i32 = 51;

/// The level and name of each option. The first holds the seal itself. The others would steer an open connection's
/// packets past the host's routing: to another interface, or through a source route to another machine.
pub const GUARDED_OPTIONS: [(i32, i32); 6] = [
    (IPPROTO_IP, IP_LOCAL_PORT_RANGE),
    (SOL_SOCKET, libc::SO_BINDTODEVICE),
    (SOL_SOCKET, libc::SO_BINDTOIFINDEX),
    (IPPROTO_IP, libc::IP_OPTIONS),
    (IPPROTO_IPV6, libc::IPV6_RTHDR),
    (IPPROTO_IPV6, libc::IPV6_2292PKTOPTIONS),
];

/// With `accept=direct`, these are guarded too. Either would let a host listener take the clients that the daemon
/// steers away from it.
pub const LISTENER_OPTIONS: [(i32, i32); 2] =
    [(SOL_SOCKET, libc::SO_REUSEPORT), (SOL_SOCKET, libc::SO_DETACH_REUSEPORT_BPF)];
