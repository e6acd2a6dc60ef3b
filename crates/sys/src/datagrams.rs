//! Receives many UDP datagrams in one call (`recvmmsg`, `UDP_GRO`), and sends several of one size in one (`UDP_SEGMENT`).

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use bypassd_core::bytes::field;
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};

use crate::{check, sockaddr, tcp};

const MAX_MESSAGES: usize = 32;
const MAX_MESSAGE: usize = 1 << 16;
/// Room for both families' packet information, and for a segment size.
const CONTROL_WORDS: usize = 16;

/// Who has sent a datagram, and how it came in. That is known only after [`ask_for_destinations`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sender {
    pub address: SocketAddr,
    /// Our address that it wrote to.
    pub local: Option<IpAddr>,
    pub interface: u32,
}

pub fn ask_for_destinations(socket: impl AsFd, ipv6: bool) -> io::Result<()> {
    tcp::set_int(&socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
    if ipv6 { tcp::set_int(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1) } else { Ok(()) }
}

/// Lets the kernel keep together what a sender has sent in one call. That only adds speed.
pub fn allow_trains(socket: impl AsFd) {
    let _ = tcp::set_int(socket, libc::IPPROTO_UDP, libc::UDP_GRO, 1);
}

/// The buffers for one call. A page costs no memory until a datagram has reached it.
pub struct Receiver(Vec<u8>);

impl Default for Receiver {
    fn default() -> Self {
        Self(vec![0; MAX_MESSAGES * MAX_MESSAGE])
    }
}

/// Fills in what the control messages say. Gives the size of each datagram, if the message holds several.
fn read_control(mut control: &[u8], sender: &mut Sender) -> Option<usize> {
    const HEADER: usize = size_of::<libc::cmsghdr>();
    let (mut segment, word) = (None, size_of::<usize>());
    loop {
        let length = usize::from_ne_bytes(field(control, 0));
        let Some(data) = control.get(HEADER..length) else { return segment };
        match [word, word + 4].map(|at| i32::from_ne_bytes(field(control, at))) {
            // For a broadcast this is the interface's own address, unlike the IPv4-mapped one in `IPV6_PKTINFO`.
            [libc::IPPROTO_IP, libc::IP_PKTINFO] => {
                (sender.interface, sender.local) =
                    (u32::from_ne_bytes(field(data, 0)), Some(field::<4>(data, 4).into()));
            }
            [libc::IPPROTO_IPV6, libc::IPV6_PKTINFO] if !sender.address.ip().to_canonical().is_ipv4() => {
                sender.interface = u32::from_ne_bytes(field(data, 16));
                sender.local = Some(IpAddr::from(field::<16>(data, 0))).filter(|local| !local.is_multicast());
            }
            [libc::IPPROTO_UDP, libc::UDP_GRO] => segment = usize::try_from(i32::from_ne_bytes(field(data, 0))).ok(),
            _ => {}
        }
        control = control.get(length.next_multiple_of(word)..).unwrap_or_default();
    }
}

impl Receiver {
    /// The datagrams that wait at a non-blocking socket, in order.
    pub fn receive(&mut self, socket: impl AsFd) -> io::Result<Vec<(Sender, &[u8])>> {
        let mut names = [[0u8; size_of::<libc::sockaddr_in6>()]; MAX_MESSAGES];
        let mut controls = [[0usize; CONTROL_WORDS]; MAX_MESSAGES];
        let mut buffers = self.0.chunks_mut(MAX_MESSAGE).map(<[u8]>::as_mut_ptr);
        let mut parts: [_; MAX_MESSAGES] = std::array::from_fn(|_| libc::iovec {
            iov_base: buffers.next().expect("there is a buffer for each message").cast(),
            iov_len: MAX_MESSAGE,
        });
        // SAFETY: these C structures are valid when all zero.
        let mut headers: [libc::mmsghdr; MAX_MESSAGES] = unsafe { std::mem::zeroed() };
        for (((header, name), control), part) in headers.iter_mut().zip(&mut names).zip(&mut controls).zip(&mut parts) {
            let header = &mut header.msg_hdr;
            (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as _);
            (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(control) as _);
            (header.msg_iov, header.msg_iovlen) = (part, 1);
        }
        let (fd, no_limit) = (socket.as_fd().as_raw_fd(), std::ptr::null_mut());
        // SAFETY: each header points to buffers of its own, of the lengths that it gives, which outlive the call.
        let count = check(unsafe { libc::recvmmsg(fd, headers.as_mut_ptr(), MAX_MESSAGES as _, 0, no_limit) })?;
        let mut datagrams = Vec::with_capacity(count as usize);
        for (index, header) in headers[..count as usize].iter().enumerate() {
            let Some(address) = sockaddr::parse(&names[index]) else { continue };
            let mut sender = Sender { address, local: None, interface: 0 };
            let bytes = &self.0[index * MAX_MESSAGE..][..header.msg_len as usize];
            match read_control(controls[index].map(usize::to_ne_bytes).as_flattened(), &mut sender) {
                Some(size @ 1..) => datagrams.extend(bytes.chunks(size).map(|part| (sender, part))),
                _ => datagrams.push((sender, bytes)),
            }
        }
        Ok(datagrams)
    }
}

/// Sends one datagram, or several of which only the last may be shorter than the first. They go `to` an earlier sender,
/// from the address that it wrote to, or else to the socket's peer.
pub fn send(socket: impl AsFd, datagrams: &[IoSlice<'_>], to: Option<&Sender>) -> io::Result<()> {
    let (ipv4, ipv6, size);
    let mut control = Vec::new();
    match to.and_then(|to| Some((to.local?, to.address))) {
        Some((IpAddr::V4(local), _)) => {
            let source = libc::in_addr { s_addr: u32::from_ne_bytes(local.octets()) };
            ipv4 = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source };
            control.push(ControlMessage::Ipv4PacketInfo(&ipv4));
        }
        Some((IpAddr::V6(local), address)) => {
            let ipi6_ifindex = if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 };
            ipv6 = libc::in6_pktinfo { ipi6_addr: libc::in6_addr { s6_addr: local.octets() }, ipi6_ifindex };
            control.push(ControlMessage::Ipv6PacketInfo(&ipv6));
        }
        None => {}
    }
    if let [first, _, ..] = datagrams {
        size = first.len() as u16;
        control.push(ControlMessage::UdpGsoSegments(&size));
    }
    let address = to.map(|to| SockaddrStorage::from(to.address));
    Ok(sendmsg(socket.as_fd().as_raw_fd(), datagrams, &control, MsgFlags::empty(), address.as_ref()).map(drop)?)
}
