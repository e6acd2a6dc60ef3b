//! Turning a seccomp notification, of any architecture that this machine runs, into a [`Call`].

use std::io;
use std::sync::Arc;

use bypassd_sys::seccomp::Notification;
use libseccomp::{ScmpArch, ScmpSyscall};

use super::call::{Call, CallSource, Kind};

const ARCH_64_BIT: u32 = 1 << 31;
const X32_CALL: i32 = 1 << 30;

fn kind_of(arch: u32, number: i32) -> Option<Kind> {
    // The low half of an audit architecture is its ELF machine.
    let arch = match (arch as u16, arch & ARCH_64_BIT != 0) {
        (libc::EM_386, _) => ScmpArch::X86,
        (libc::EM_X86_64, _) if number & X32_CALL != 0 => ScmpArch::X32,
        (libc::EM_ARM, _) => ScmpArch::Arm,
        (libc::EM_S390, false) => ScmpArch::S390,
        _ => ScmpArch::Native,
    };
    Some(match ScmpSyscall::from(number).get_name_by_arch(arch).ok()?.as_str() {
        "connect" => Kind::Connect,
        "bind" => Kind::Bind,
        "listen" => Kind::Listen,
        "accept" => Kind::Accept,
        "accept4" => Kind::Accept4,
        "getsockname" => Kind::SockName,
        "getpeername" => Kind::PeerName,
        "sendto" | "sendmsg" | "sendmmsg" => Kind::Send,
        "recv" | "recvfrom" => Kind::Receive { flags: 3 },
        "recvmsg" => Kind::Receive { flags: 2 },
        "splice" => Kind::Splice,
        "shutdown" => Kind::Shutdown,
        "epoll_create" | "epoll_create1" => Kind::EpollCreate,
        "setsockopt" => Kind::SetOption,
        "landlock_restrict_self" => Kind::Landlock,
        "io_uring_setup" => Kind::NewRing,
        "seccomp" => Kind::Seccomp,
        "socketcall" => Kind::Socketcall,
        _ => return None,
    })
}

/// The operation, and how many of its arguments we use.
fn multiplexed(operation: u64) -> Option<(Kind, usize)> {
    Some(match operation {
        2 => (Kind::Bind, 3),
        3 => (Kind::Connect, 3),
        4 => (Kind::Listen, 2),
        5 => (Kind::Accept, 3),
        6 => (Kind::SockName, 3),
        7 => (Kind::PeerName, 3),
        10 | 12 => (Kind::Receive { flags: 3 }, 4),
        11 | 16 | 20 => (Kind::Send, 1),
        13 => (Kind::Shutdown, 1),
        14 => (Kind::SetOption, 5),
        17 => (Kind::Receive { flags: 2 }, 3),
        18 => (Kind::Accept4, 4),
        _ => return None,
    })
}

/// Remembers what libseccomp said of each call number. The filter lets only a few dozen through.
#[derive(Default)]
pub(crate) struct Decoder(Vec<((u32, i32), Kind)>);

impl Decoder {
    fn kind(&mut self, arch: u32, number: i32) -> Option<Kind> {
        let known = self.0.iter().find(|entry| entry.0 == (arch, number)).map(|entry| entry.1);
        known.or_else(|| kind_of(arch, number).inspect(|&kind| self.0.push(((arch, number), kind))))
    }

    /// `None` for a call that we have nothing to say about.
    pub(crate) fn decode(
        &mut self,
        source: &Arc<CallSource>,
        raw: Notification,
        slot: usize,
        recovered: bool,
    ) -> io::Result<Option<Call>> {
        let Some(mut kind) = self.kind(raw.arch, raw.number) else { return Ok(None) };
        let width = if raw.arch & ARCH_64_BIT == 0 { 4 } else { 8 };
        let mut args: [u64; 5] = std::array::from_fn(|index| raw.args[index] & u64::MAX >> (64 - 8 * width));
        let is_multiplexed = kind == Kind::Socketcall;
        if is_multiplexed {
            let Some((inner, count)) = multiplexed(args[0]) else { return Ok(None) };
            let mut bytes = [0; 40];
            raw.tid.read(args[1], &mut bytes[..count * width])?;
            kind = inner;
            args = std::array::from_fn(|index| match width {
                4 => u32::from_ne_bytes(bypassd_core::bytes::field(&bytes, 4 * index)).into(),
                _ => u64::from_ne_bytes(bypassd_core::bytes::field(&bytes, 8 * index)),
            });
        }
        let registers = std::array::from_fn(|index| raw.args.get(index).copied().unwrap_or(raw.instruction));
        Ok(Some(Call {
            source: Arc::clone(source),
            id: raw.id,
            slot,
            tid: raw.tid,
            kind,
            args,
            multiplexed: is_multiplexed,
            registers,
            recovered,
        }))
    }
}
