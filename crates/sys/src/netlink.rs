//! Netlink framing. Routes, nftables, IPsec and socket diagnostics all share it.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use bypassd_core::bytes::field;
use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{Domain, Socket, Type};

const HEADER: usize = 16;
/// The kernel fills no more of a dump into one datagram than the reader has asked for before, from 8 KiB up.
const BUFFER: usize = 16 << 10;

/// Each message's type, sequence number and body.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, u32, &[u8])> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(field(bytes, 0)) as usize;
        let item =
            (u16::from_ne_bytes(field(bytes, 4)), u32::from_ne_bytes(field(bytes, 8)), bytes.get(HEADER..length)?);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(item)
    })
}

/// Non-blocking: the kernel has queued its answer by the time that a request is sent.
#[derive(Debug)]
pub struct Netlink {
    socket: Socket,
    sequence: u32,
}

impl Netlink {
    pub fn open(protocol: i32) -> io::Result<Self> {
        let kind = Type::RAW.nonblocking();
        Ok(Self { socket: Socket::new(Domain::from(libc::AF_NETLINK), kind, Some(protocol.into()))?, sequence: 0 })
    }

    /// A socket that hears of changes.
    pub fn subscribe(protocol: i32, groups: &[u32]) -> io::Result<Self> {
        let netlink = Self::open(protocol)?;
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        bind(netlink.socket.as_raw_fd(), &NetlinkAddr::new(0, mask))?;
        Ok(netlink)
    }

    /// Reads all events. Gives whether one of them `matters`, or may have been lost.
    pub fn drain(&self, matters: impl Fn(u16, &[u8]) -> bool) -> bool {
        let (mut buffer, mut found) = ([0; BUFFER], false);
        loop {
            match (&self.socket).read(&mut buffer) {
                Ok(size) => found |= messages(&buffer[..size]).any(|(kind, _, body)| matters(kind, body)),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => found = true,
                Err(_) => return found,
            }
        }
    }

    fn exchange(&mut self, kind: u16, flags: i32, body: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let (dump, flags) = (flags == libc::NLM_F_DUMP, (libc::NLM_F_REQUEST | flags) as u16);
        let length = (HEADER + body.len()) as u32;
        let header =
            [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &self.sequence.to_ne_bytes()];
        self.socket.send(&[&header.concat(), &[0; 4][..], body].concat())?;
        let mut buffer = [0; BUFFER];
        loop {
            let size = (&self.socket).read(&mut buffer)?;
            for (kind, _, body) in messages(&buffer[..size]).filter(|message| message.1 == self.sequence) {
                if matches!(i32::from(kind), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match i32::from_ne_bytes(field(body, 0)) {
                        0.. => Ok(()),
                        errno => Err(io::Error::from_raw_os_error(-errno)),
                    };
                }
                each(body);
                if !dump {
                    return Ok(());
                }
            }
        }
    }

    /// The body of the one answer.
    pub fn get(&mut self, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
        let mut answer = Vec::new();
        self.exchange(kind, 0, body, |body| answer = body.to_vec()).map(|()| answer)
    }

    pub fn dump(&mut self, kind: u16, body: &[u8], each: impl FnMut(&[u8])) -> io::Result<()> {
        self.exchange(kind, libc::NLM_F_DUMP, body, each)
    }

    /// Makes or changes something.
    pub fn set(&mut self, kind: u16, body: &[u8]) -> io::Result<()> {
        self.exchange(kind, libc::NLM_F_CREATE | libc::NLM_F_ACK, body, |_| {})
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
