//! Making a program's `setsockopt` for it: the options that a seal guards, and every option through `socketcall`.

use std::io;

use bypassd_core::bytes::field;
use bypassd_core::policy::IP_LOCAL_PORT_RANGE;
use bypassd_sys::tcp;
use libc::{IPPROTO_IP as IP, IPPROTO_IPV6 as IPV6, SOL_SOCKET as SOCKET};
use socket2::SockFilter;

use super::Delegated;
use crate::net::switched::is_pinned;
use crate::net::switched::seal::sealing_port;
use crate::supervisor::call::errno;

/// No option that we set has a longer value.
const MAX_LENGTH: usize = 2048;
const SO_RCVTIMEO_OLD: i32 = 20;
const SO_SNDTIMEO_OLD: i32 = 21;
const PACKET_FANOUT_DATA: i32 = 22;

/// A 32-bit program's value, as the kernel expects it from this program. `None` for an option whose value holds a
/// pointer or a descriptor, which would refer to the daemon's, and for levels of which we do not know that.
fn widened(option: (i32, i32), value: Vec<u8>) -> Option<Vec<u8>> {
    match option {
        (SOCKET, SO_RCVTIMEO_OLD | SO_SNDTIMEO_OLD) if value.len() >= 8 => {
            let long = |at| libc::c_long::from(i32::from_ne_bytes(field(&value, at))).to_ne_bytes();
            Some([long(0), long(4)].concat())
        }
        // An interface's index, then addresses that are aligned like a pointer.
        (IP | IPV6, libc::MCAST_JOIN_GROUP..=libc::MCAST_LEAVE_SOURCE_GROUP) if value.len() >= 4 => {
            Some([&value[..4], &[0; size_of::<usize>() - 4], &value[4..]].concat())
        }
        (SOCKET, libc::SO_ATTACH_FILTER | libc::SO_ATTACH_BPF..=libc::SO_ATTACH_REUSEPORT_EBPF)
        | (IP | IPV6, libc::MCAST_MSFILTER | 64 | 65)
        | (libc::SOL_PACKET, PACKET_FANOUT_DATA) => None,
        // Higher names at these levels belong to netfilter and to multicast routing.
        (IP, ..64) | (IPV6, ..96) => Some(value),
        (SOCKET | libc::IPPROTO_TCP | libc::IPPROTO_UDP | libc::IPPROTO_ICMPV6 | libc::IPPROTO_RAW, _)
        | (libc::SOL_PACKET | libc::SOL_NETLINK, _) => Some(value),
        _ => None,
    }
}

pub(super) fn set_option(request: &Delegated<'_>) -> io::Result<()> {
    let length = usize::try_from(request.call.args[4] as i32).map_err(|_| errno(libc::EINVAL))?;
    let (option, value) = (request.call.option(), request.read(request.call.args[3], length.min(MAX_LENGTH))?);
    let set = |value: &[u8]| tcp::set(request.socket, option.0, option.1, value);
    match option {
        // The first two matter no more once a socket is connected or listens, and the program has set none of the others.
        _ if request.call.is_guarded_option() && request.is_guarded() => {
            let changes_nothing = matches!(option, (IP, IP_LOCAL_PORT_RANGE) | (SOCKET, libc::SO_REUSEPORT))
                || value.iter().all(|&byte| byte == 0);
            if changes_nothing { Ok(()) } else { Err(errno(libc::EPERM)) }
        }
        // A socket that the user has passed in would then be taken for one of ours.
        (IP, IP_LOCAL_PORT_RANGE)
            if is_passed_in(request) && sealing_port(u32::from_ne_bytes(field(&value, 0))).is_some() =>
        {
            Err(errno(libc::EPERM))
        }
        // These take no capability, and 32-bit Go sets most of them on each connection, so they are spared the child.
        (IP, IP_LOCAL_PORT_RANGE)
        | (SOCKET, libc::SO_REUSEPORT | libc::SO_REUSEADDR | libc::SO_KEEPALIVE)
        | (libc::IPPROTO_TCP, libc::TCP_NODELAY | libc::TCP_KEEPIDLE | libc::TCP_KEEPINTVL | libc::TCP_KEEPCNT) => {
            request.still_waits().and_then(|()| set(&value))
        }
        (SOCKET, libc::SO_BINDTODEVICE | libc::SO_BINDTOIFINDEX) => {
            // Only changing a socket's device takes a capability.
            let is_free = !is_pinned(request.socket);
            let step = || if is_free { set(&value) } else { request.caller()?.run(false, &[], || set(&value)) };
            request.once(step, || !is_free && value.iter().any(|&byte| byte != 0))
        }
        (SOCKET, libc::SO_ATTACH_FILTER) if value.len() == 8 => attach_filter(request, &value),
        _ => {
            let value = widened(option, value).ok_or_else(|| errno(libc::ENOPROTOOPT))?;
            request.caller()?.run(false, &[], || set(&value))
        }
    }
}

fn is_passed_in(request: &Delegated<'_>) -> bool {
    let host = || tcp::tcp_socket(false).and_then(tcp::namespace).ok();
    !request.is_own() && host().is_none_or(|host| tcp::namespace(request.socket).ok() == Some(host))
}

/// `program` is a 32-bit `struct sock_fprog`: the number of instructions, and where they are.
fn attach_filter(request: &Delegated<'_>, program: &[u8]) -> io::Result<()> {
    let (count, address) = (u16::from_ne_bytes(field(program, 0)), u32::from_ne_bytes(field(program, 4)));
    let bytes = request.read(address.into(), 8 * usize::from(count))?;
    let instruction = |step: &[u8]| {
        SockFilter::new(u16::from_ne_bytes(field(step, 0)), step[2], step[3], u32::from_ne_bytes(field(step, 4)))
    };
    let filter: Vec<_> = bytes.chunks_exact(8).map(instruction).collect();
    request.caller()?.run(false, &[], || request.socket.attach_filter(&filter))
}
