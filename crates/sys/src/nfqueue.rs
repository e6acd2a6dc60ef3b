//! A netfilter queue, in which the kernel holds packets until their reader has decided on them.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use bypassd_core::bytes::field;
use bypassd_core::netlink::{Attributes, push_attribute};
use socket2::SockRef;

use crate::netlink::Netlink;
use crate::tcp;

/// How much of each packet is read. That is enough for any headers but a contrived chain of IPv6's.
const COPIED: u32 = 512;
const MAX_PACKETS: u32 = 4096;
/// The kernel lowers this to `net.core.rmem_max`.
const QUEUE_BYTES: usize = 8 << 20;
/// `struct nlmsghdr` and `struct nfgenmsg`.
const HEADERS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    BeforeRouting,
    Forwarded,
    /// Between these two ports of a bridge.
    Bridged([u32; 2]),
}

pub struct Queued {
    pub id: u32,
    pub place: Place,
    /// From the IP header on.
    pub start: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    /// It goes on to the next chain, with this mark.
    Mark(u32),
    Drop,
}

pub struct Queue {
    netlink: Netlink,
    number: u16,
}

impl Queue {
    /// Opens the queue with this number, in the calling thread's namespace.
    pub fn open(number: u16) -> io::Result<OwnedFd> {
        let mut queue = Self { netlink: Netlink::open(libc::NETLINK_NETFILTER)?, number };
        SockRef::from(&queue.netlink).set_recv_buffer_size(QUEUE_BYTES)?;
        tcp::set_int(&queue.netlink, libc::SOL_NETLINK, libc::NETLINK_NO_ENOBUFS, 1)?;
        let whole_trains = (libc::NFQA_CFG_F_GSO as u32).to_be_bytes();
        let body = queue.body(&[
            (libc::NFQA_CFG_CMD, &[libc::NFQNL_CFG_CMD_BIND as u8, 0, 0, 0]),
            (libc::NFQA_CFG_PARAMS, &[&COPIED.to_be_bytes()[..], &[libc::NFQNL_COPY_PACKET as u8]].concat()),
            (libc::NFQA_CFG_QUEUE_MAXLEN, &MAX_PACKETS.to_be_bytes()),
            (libc::NFQA_CFG_MASK, &whole_trains),
            (libc::NFQA_CFG_FLAGS, &whole_trains),
        ]);
        queue.netlink.set(kind(libc::NFQNL_MSG_CONFIG), &body).map(|()| queue.into())
    }

    /// `socket` is from [`Self::open`], perhaps in an earlier process.
    pub fn new(socket: OwnedFd, number: u16) -> Self {
        Self { netlink: socket.into(), number }
    }

    fn body(&self, attributes: &[(i32, &[u8])]) -> Vec<u8> {
        let mut body = [[0, 0], self.number.to_be_bytes()].concat();
        attributes.iter().for_each(|&(kind, value)| push_attribute(&mut body, kind as u16, value));
        body
    }

    /// `None` for a message that is no packet.
    pub fn receive(&self) -> io::Result<Option<Queued>> {
        let mut buffer = [0; 2048];
        let size = (&*SockRef::from(&self.netlink)).read(&mut buffer)?;
        let attributes = Attributes::after(&buffer[..size], HEADERS);
        let is_packet = u16::from_ne_bytes(field(&buffer, 4)) == kind(libc::NFQNL_MSG_PACKET);
        let Some(header) = attributes.get(libc::NFQA_PACKET_HDR as u16).filter(|_| is_packet) else { return Ok(None) };
        let ports = [libc::NFQA_IFINDEX_PHYSINDEV, libc::NFQA_IFINDEX_PHYSOUTDEV]
            .map(|kind| attributes.word(kind as u16).map(u32::from_be_bytes));
        let place = match (ports, i32::from(field::<1>(header, 6)[0])) {
            ([Some(entry), Some(exit)], _) => Place::Bridged([entry, exit]),
            (_, libc::NF_INET_PRE_ROUTING) => Place::BeforeRouting,
            _ => Place::Forwarded,
        };
        let start = attributes.get(libc::NFQA_PAYLOAD as u16).unwrap_or_default().into();
        Ok(Some(Queued { id: u32::from_be_bytes(field(header, 0)), place, start }))
    }

    fn send(&self, message: i32, id: u32, verdict: Verdict) -> io::Result<()> {
        let code = if matches!(verdict, Verdict::Drop) { libc::NF_DROP } else { libc::NF_ACCEPT };
        let header = [code as u32, id].map(u32::to_be_bytes);
        let mut body = self.body(&[(libc::NFQA_VERDICT_HDR, header.as_flattened())]);
        if let Verdict::Mark(mark) = verdict {
            push_attribute(&mut body, libc::NFQA_MARK as u16, &mark.to_be_bytes());
        }
        self.netlink.tell(kind(message), &body)
    }

    pub fn decide(&self, id: u32, verdict: Verdict) -> io::Result<()> {
        self.send(libc::NFQNL_MSG_VERDICT, id, verdict)
    }

    /// Drops the packets that came before this one. An earlier reader may have died with them in hand.
    pub fn drop_before(&self, id: u32) -> io::Result<()> {
        self.send(libc::NFQNL_MSG_VERDICT_BATCH, id.wrapping_sub(1), Verdict::Drop)
    }
}

fn kind(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_QUEUE << 8 | message) as u16
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.netlink.as_fd()
    }
}

impl AsRawFd for Queue {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl From<Queue> for OwnedFd {
    fn from(queue: Queue) -> Self {
        queue.netlink.into()
    }
}
