//! `struct sockaddr_in` and `struct sockaddr_in6`, as bytes in a program's memory.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use bypassd_core::bytes::field;

/// The size of `struct sockaddr_storage`. The kernel refuses anything longer.
pub const MAX_LENGTH: usize = 128;

/// `None` for another family, and for a length that the kernel would refuse.
pub fn parse(bytes: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(field(bytes, 2));
    match (i32::from(u16::from_ne_bytes(field(bytes, 0))), bytes.len()) {
        (libc::AF_INET, 16..=MAX_LENGTH) => Some((field::<4>(bytes, 4), port).into()),
        // The scope is optional: RFC 2133's structure ends before it.
        (libc::AF_INET6, 24..=MAX_LENGTH) => {
            let (flow, scope) = (u32::from_ne_bytes(field(bytes, 4)), u32::from_ne_bytes(field(bytes, 24)));
            Some(SocketAddrV6::new(field::<16>(bytes, 8).into(), port, flow, scope).into())
        }
        _ => None,
    }
}

pub fn encode(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address {
        SocketAddr::V4(v4) => [&(libc::AF_INET as u16).to_ne_bytes()[..], &port, &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            let (flow, scope) = (v6.flowinfo().to_ne_bytes(), v6.scope_id().to_ne_bytes());
            [&(libc::AF_INET6 as u16).to_ne_bytes()[..], &port, &flow, &v6.ip().octets(), &scope].concat()
        }
    }
}

/// Turns an IPv4-mapped address into a plain IPv4 one.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => (ip, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

/// The address as a socket of the given family shows it: IPv4 is mapped on an IPv6 socket.
pub fn for_family(address: SocketAddr, ipv6: bool) -> SocketAddr {
    match canonical(address) {
        SocketAddr::V4(v4) if ipv6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        other => other,
    }
}
