//! Dumps that can be given up half way. A container can make one so long that the kernel needs minutes for it.

use std::io::{self, Read};
use std::ops::ControlFlow;

use bypassd_core::bytes::field;
use bypassd_core::nftables::{Dumps, EVERY_FAMILY, generation};
use bypassd_sys::netlink::Netlink;
use socket2::SockRef;

use crate::net::view::unless_absent;

const HEADER: usize = 16;
/// The most that the kernel puts into one datagram. It walks a set from its start for each, so fewer are cheaper.
const BUFFER: usize = 32 << 10;

const fn message(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

#[derive(Debug)]
pub struct Connection {
    netlink: Netlink,
    /// A dump is unfinished, and only closing the socket ends it.
    spent: bool,
}

impl Connection {
    pub fn open() -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open(libc::NETLINK_NETFILTER)?, spent: false })
    }

    pub fn is_spent(&self) -> bool {
        self.spent
    }

    pub fn generation(&mut self) -> Option<u32> {
        let answer = self.netlink.get(message(libc::NFT_MSG_GETGEN), &EVERY_FAMILY).ok()?;
        generation(&answer)
    }
}

impl Dumps for Connection {
    fn dump(&mut self, kind: i32, request: &[u8], each: &mut dyn FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<bool> {
        if std::mem::replace(&mut self.spent, true) {
            return Ok(false);
        }
        let (socket, flags) = (SockRef::from(&self.netlink), (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16);
        let length = ((HEADER + request.len()) as u32).to_ne_bytes();
        socket.send(&[&length[..], &message(kind).to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], request].concat())?;
        let mut buffer = vec![0; BUFFER];
        loop {
            let size = (&*socket).read(&mut buffer)?;
            let mut rest = &buffer[..size];
            while !rest.is_empty() {
                let length = u32::from_ne_bytes(field(rest, 0)) as usize;
                let body = rest.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(u16::from_ne_bytes(field(rest, 4)).into(), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    self.spent = false;
                    return match i32::from_ne_bytes(field(body, 0)) {
                        0.. => Ok(true),
                        errno => unless_absent(Err(io::Error::from_raw_os_error(-errno))).map(|()| true),
                    };
                }
                if each(body).is_break() {
                    return Ok(false);
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
