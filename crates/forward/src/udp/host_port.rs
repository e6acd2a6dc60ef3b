//! Receives and replies on a published UDP port. A reply must come from the address that the client sent to, which on a
//! host with several addresses the kernel would not ensure.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;

use nix::sys::socket::sockopt::{Ipv4PacketInfo, Ipv6RecvPacketInfo};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt};
use socket2::Socket;

/// A client's address, and the host's address that it sent to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Client {
    address: SockaddrStorage,
    local: Option<IpAddr>,
}

pub(crate) fn prepare(socket: &Socket) -> io::Result<()> {
    setsockopt(socket, Ipv4PacketInfo, &true)?;
    if socket.local_addr()?.is_ipv6() {
        setsockopt(socket, Ipv6RecvPacketInfo, &true)?;
    }
    Ok(())
}

pub(crate) fn receive(socket: &Socket, buffer: &mut [u8]) -> io::Result<(usize, Client)> {
    let mut space = nix::cmsg_space!(libc::in_pktinfo, libc::in6_pktinfo);
    let mut parts = [IoSliceMut::new(buffer)];
    let message = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::empty())?;
    let local = message.cmsgs()?.find_map(|control| match control {
        // For a broadcast this is the interface's own address, unlike the IPv4-mapped one in `Ipv6PacketInfo`.
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(Ipv4Addr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()).into())
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => {
            let address = Ipv6Addr::from(info.ipi6_addr.s6_addr);
            (address.to_ipv4_mapped().is_none() && !address.is_multicast()).then_some(address.into())
        }
        _ => None,
    });
    Ok((message.bytes, Client { address: message.address.ok_or(io::ErrorKind::InvalidData)?, local }))
}

pub(crate) fn reply(socket: &Socket, client: &Client, bytes: &[u8], segment: Option<u16>) -> io::Result<()> {
    let send = |source: Option<ControlMessage<'_>>| {
        let control: Vec<_> = source.into_iter().chain(segment.as_ref().map(ControlMessage::UdpGsoSegments)).collect();
        sendmsg(socket.as_raw_fd(), &[IoSlice::new(bytes)], &control, MsgFlags::empty(), Some(&client.address))
            .map(drop)
    };
    Ok(match client.local {
        Some(IpAddr::V4(local)) => {
            let source = libc::in_addr { s_addr: u32::from_ne_bytes(local.octets()) };
            let info = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source };
            send(Some(ControlMessage::Ipv4PacketInfo(&info)))
        }
        Some(IpAddr::V6(local)) => {
            let ipi6_ifindex = client.address.as_sockaddr_in6().map_or(0, |address| address.scope_id());
            let info = libc::in6_pktinfo { ipi6_addr: libc::in6_addr { s6_addr: local.octets() }, ipi6_ifindex };
            send(Some(ControlMessage::Ipv6PacketInfo(&info)))
        }
        None => send(None),
    }?)
}
