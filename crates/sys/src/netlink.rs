//! A netlink socket, with the framing that routes, nftables, IPsec and socket diagnostics share.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use bypassd_core::bytes::field;
use bypassd_core::nftables::Message;
use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkHeader,
};
use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{Domain, Socket, Type};

/// The kernel fills no more of a dump into one datagram than the reader has asked for before, from 8 KiB up.
const BUFFER_SIZE: usize = 16 << 10;

/// The body of a request, from a message of the `netlink-packet-*` crates.
pub fn encode(message: &impl Emitable) -> Vec<u8> {
    let mut body = vec![0; message.buffer_len()];
    message.emit(&mut body);
    body
}

/// Treats a dump of something that this kernel was built without as an empty one.
pub fn unless_unsupported(dumped: io::Result<()>) -> io::Result<()> {
    match dumped.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EINVAL | libc::EOPNOTSUPP | libc::EAFNOSUPPORT)) => Ok(()),
        _ => dumped,
    }
}

/// The messages of one datagram. If it was too long for the buffer, the last item is an error.
fn messages(mut datagram: &[u8]) -> impl Iterator<Item = io::Result<NetlinkBuffer<&[u8]>>> {
    std::iter::from_fn(move || {
        let rest = Some(std::mem::take(&mut datagram)).filter(|rest| !rest.is_empty())?;
        let Ok(message) = NetlinkBuffer::new_checked(rest) else { return Some(Err(io::ErrorKind::InvalidData.into())) };
        datagram = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(Ok(message))
    })
}

/// One message of the kernel's reply to [`Netlink::send`].
pub enum Reply<'a> {
    Body(&'a [u8]),
    /// The end of a dump, an acknowledgement, or the kernel's error.
    End(io::Result<()>),
}

/// The socket is non-blocking, because the kernel has queued its reply by the time that a request is sent.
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

    /// Opens a socket that receives the events of these multicast groups.
    pub fn subscribe(protocol: i32, groups: &[u32]) -> io::Result<Self> {
        let netlink = Self::open(protocol)?;
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        bind(netlink.socket.as_raw_fd(), &NetlinkAddr::new(0, mask))?;
        Ok(netlink)
    }

    /// Reads all queued events. Returns whether one `matters`, by its type and body, or may have been lost.
    pub fn drain(&self, mut matters: impl FnMut(u16, &[u8]) -> bool) -> bool {
        let (mut buffer, mut found) = ([0; BUFFER_SIZE], false);
        loop {
            found |= match (&self.socket).read(&mut buffer) {
                Ok(size) => messages(&buffer[..size])
                    .any(|event| event.ok().is_none_or(|event| matters(event.message_type(), event.payload()))),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => true,
                Err(_) => return found,
            };
        }
    }

    fn frame(&self, kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
        let mut header = NetlinkHeader::default();
        (header.message_type, header.flags, header.sequence_number) = (kind, NLM_F_REQUEST | flags, self.sequence);
        header.length = (header.buffer_len() + body.len()) as u32;
        [&encode(&header), body].concat()
    }

    pub fn send(&mut self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        self.socket.send(&self.frame(kind, flags, body)).map(drop)
    }

    /// Sends a request that has no reply.
    pub(crate) fn tell(&self, kind: u16, body: &[u8]) -> io::Result<()> {
        self.socket.send(&self.frame(kind, 0, body)).map(drop)
    }

    /// Has nftables carry out all of the messages or none.
    pub fn commit(&mut self, messages: &[Message]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let bound = |kind| self.frame(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
        let mut batch = bound(libc::NFNL_MSG_BATCH_BEGIN);
        messages.iter().for_each(|(kind, flags, body)| batch.extend(self.frame(*kind, *flags, body)));
        batch.extend(bound(libc::NFNL_MSG_BATCH_END));
        self.socket.set_send_buffer_size(batch.len().max(BUFFER_SIZE))?;
        self.socket.send(&batch)?;
        // The kernel answers only if it has failed.
        let mut buffer = [0; BUFFER_SIZE];
        loop {
            match self.receive(&mut buffer).map(|mut replies| replies.next()) {
                Ok(Some(Ok(Reply::End(result)))) => return result,
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    /// Reads one datagram of the reply to the last request. What is left of earlier replies is skipped.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<impl Iterator<Item = io::Result<Reply<'a>>>> {
        let (size, sequence) = ((&self.socket).read(buffer)?, self.sequence);
        let is_stale = move |message: &NetlinkBuffer<&[u8]>| message.sequence_number() != sequence;
        Ok(messages(&buffer[..size]).filter(move |message| !message.as_ref().is_ok_and(is_stale)).map(|message| {
            let message = message?;
            Ok(match (message.message_type(), i32::from_ne_bytes(field(message.payload(), 0))) {
                (NLMSG_ERROR | NLMSG_DONE, 0..) => Reply::End(Ok(())),
                (NLMSG_ERROR | NLMSG_DONE, errno) => Reply::End(Err(io::Error::from_raw_os_error(-errno))),
                _ => Reply::Body(message.payload()),
            })
        }))
    }

    fn exchange(&mut self, kind: u16, flags: u16, body: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
        self.send(kind, flags, body)?;
        let mut buffer = [0; BUFFER_SIZE];
        loop {
            for reply in self.receive(&mut buffer)? {
                match reply? {
                    Reply::End(result) => return result,
                    Reply::Body(body) => each(body),
                }
                if flags != NLM_F_DUMP {
                    return Ok(());
                }
            }
        }
    }

    /// Asks for one object, and returns the body of the reply.
    pub fn get(&mut self, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
        let mut reply = Vec::new();
        self.exchange(kind, 0, body, |body| reply = body.to_vec()).map(|()| reply)
    }

    pub fn dump(&mut self, kind: u16, body: &[u8], each: impl FnMut(&[u8])) -> io::Result<()> {
        self.exchange(kind, NLM_F_DUMP, body, each)
    }

    /// Creates, changes or deletes an object, and reads the acknowledgement.
    pub fn set(&mut self, kind: u16, body: &[u8]) -> io::Result<()> {
        self.set_with(kind, 0, body)
    }

    pub(crate) fn set_with(&mut self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        self.exchange(kind, NLM_F_CREATE | NLM_F_ACK | flags, body, |_| {})
    }
}

impl From<OwnedFd> for Netlink {
    fn from(fd: OwnedFd) -> Self {
        Self { socket: fd.into(), sequence: 0 }
    }
}

impl From<Netlink> for OwnedFd {
    fn from(netlink: Netlink) -> Self {
        netlink.socket.into()
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
