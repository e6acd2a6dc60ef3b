//! Fetches one namespace's nftables ruleset from the kernel, for [`bypassd_core::nftables`] to parse.
//!
//! A container can make a dump so long that the kernel needs minutes for it, so a dump can be abandoned half way.

use std::io;
use std::ops::ControlFlow;
use std::time::Instant;

use bypassd_core::nftables::{self, Dumps, EVERY_FAMILY, Owner, Snapshot};
use bypassd_sys::netlink::{Netlink, Reply, unless_unsupported};
use netlink_packet_core::NLM_F_DUMP;

/// How often a ruleset is read while it keeps changing. The last change is announced, and so causes another read.
const MAX_ATTEMPTS: usize = 3;
/// The most that the kernel puts into one datagram. It walks a set from its start for each, so fewer are cheaper.
const BUFFER_SIZE: usize = 32 << 10;

const fn message_type(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

#[derive(Debug)]
pub struct Nftables {
    netlink: Netlink,
    in_dump: bool,
}

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open(libc::NETLINK_NETFILTER)?, in_dump: false })
    }

    /// Whether a dump was abandoned. Only closing the socket ends it, and no other dump can start until then.
    pub fn needs_reopening(&self) -> bool {
        self.in_dump
    }

    pub(crate) fn generation(&mut self) -> Option<u32> {
        nftables::generation(&self.netlink.get(message_type(libc::NFT_MSG_GETGEN), &EVERY_FAMILY).ok()?)
    }

    /// Chains, rules and sets come in separate dumps, which fit together only if nothing has changed meanwhile.
    pub fn read(&mut self, mut owner: Owner<'_>) -> io::Result<Snapshot> {
        for _ in 1..MAX_ATTEMPTS {
            let before = self.generation();
            let snapshot = nftables::read(self, &mut owner, Instant::now())?;
            if self.in_dump || self.generation() == before {
                return Ok(snapshot);
            }
        }
        nftables::read(self, &mut owner, Instant::now())
    }
}

impl Dumps for Nftables {
    fn dump(&mut self, kind: i32, request: &[u8], each: &mut dyn FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<bool> {
        if std::mem::replace(&mut self.in_dump, true) {
            return Ok(false);
        }
        self.netlink.send(message_type(kind), NLM_F_DUMP, request)?;
        let mut buffer = vec![0; BUFFER_SIZE];
        loop {
            for reply in self.netlink.receive(&mut buffer)? {
                match reply? {
                    Reply::Body(body) if each(body).is_break() => return Ok(false),
                    Reply::Body(_) => {}
                    Reply::End(result) => {
                        self.in_dump = false;
                        // A set exists only with nftables. To take its failed dump as empty would hide its members.
                        let result = if kind == libc::NFT_MSG_GETSETELEM { result } else { unless_unsupported(result) };
                        return result.map(|()| true);
                    }
                }
            }
        }
    }
}
