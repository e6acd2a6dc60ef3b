//! A trapped call: which one it is, its arguments, and the answer to it.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use libseccomp::{ScmpArch, ScmpSyscall};

use super::parked::Wait;
use crate::policy::Mode;
use crate::state::{Record, Traps};
use crate::switched::seal::GUARDED_OPTIONS;
use crate::sys::process::{TargetFd, Tid};
use crate::sys::seccomp::{Listener, Notification};
use crate::sys::sockaddr;

/// A seccomp listener, and the container that it belongs to. Each `podman exec` brings another.
pub struct Source {
    pub serial: u64,
    pub listener: Listener,
    pub container: String,
    pub row: Cell<usize>,
    /// The container's own mode.
    pub cap: Cell<Mode>,
    pub traps: Cell<Traps>,
    pub selinux_label: RefCell<Option<String>>,
}

impl Source {
    pub fn new(serial: u64, listener: Listener, container: String) -> Self {
        // Should its record be lost, it may still hold sealed sockets.
        let traps = Cell::new(Traps { seal: true, ..Traps::default() });
        let (row, selinux_label) = Default::default();
        Self { serial, listener, container, row, cap: Cell::new(Mode::HIGHEST), traps, selinux_label }
    }

    /// Takes in what the record says of its container.
    pub fn follow(&self, record: &Record) {
        if let Some(container) = record.container(&self.container) {
            self.row.set(container.row);
            self.cap.set(container.mode.unwrap_or(Mode::HIGHEST));
            self.traps.set(container.traps);
            self.selinux_label.replace(container.selinux_label.clone());
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Connect,
    Bind,
    Listen,
    Accept,
    Accept4,
    SockName,
    PeerName,
    /// A send that may hold `MSG_FASTOPEN`, and so be a `connect`.
    Send,
    /// A read that may hold `MSG_WAITALL`, in the argument with this index.
    Receive {
        flags: usize,
    },
    Splice,
    Shutdown,
    EpollCreate,
    SetOption,
    Landlock,
    /// `seccomp`, with a request for a listener.
    Seccomp,
    /// The 32-bit multiplexer.
    Socketcall,
}

#[derive(Clone)]
pub struct Call {
    pub source: Rc<Source>,
    pub id: u64,
    pub tid: Tid,
    pub kind: Kind,
    pub args: [u64; 5],
    /// They came through `socketcall`, from memory that the program can still change.
    pub multiplexed: bool,
    /// All six arguments as they were passed, and where the call was made.
    pub registers: [u64; 7],
    /// An earlier daemon received it, and may have done part of the work.
    pub recovered: bool,
}

pub enum Reply {
    /// The kernel runs the call. Racing this gains a program nothing that the socket's guard does not stop.
    Continue,
    /// The call returns 0.
    Done,
    Fail(i32),
    /// The call returns a descriptor that the caller has.
    Descriptor(TargetFd),
    /// The handler has answered.
    Answered,
    /// A signal has taken the call back.
    Gone,
    Park(Wait),
    /// A deputy leaves the call, untouched, to its supervisor.
    Pass,
}

pub fn errno(number: i32) -> io::Error {
    io::Error::from_raw_os_error(number)
}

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
        4 => (Kind::Listen, 1),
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
pub struct Decoder(Vec<((u32, i32), Kind)>);

impl Decoder {
    fn kind(&mut self, arch: u32, number: i32) -> Option<Kind> {
        let known = self.0.iter().find(|entry| entry.0 == (arch, number)).map(|entry| entry.1);
        known.or_else(|| kind_of(arch, number).inspect(|&kind| self.0.push(((arch, number), kind))))
    }

    /// `None` for a call that we have nothing to say about.
    pub fn decode(&mut self, source: &Rc<Source>, raw: Notification, recovered: bool) -> io::Result<Option<Call>> {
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
                4 => u32::from_ne_bytes(crate::sys::netlink::field(&bytes, 4 * index)).into(),
                _ => u64::from_ne_bytes(crate::sys::netlink::field(&bytes, 8 * index)),
            });
        }
        let registers = std::array::from_fn(|index| raw.args.get(index).copied().unwrap_or(raw.instruction));
        Ok(Some(Call {
            source: Rc::clone(source),
            id: raw.id,
            tid: raw.tid,
            kind,
            args,
            multiplexed: is_multiplexed,
            registers,
            recovered,
        }))
    }
}

impl Call {
    pub fn fd(&self) -> TargetFd {
        TargetFd(self.args[0] as i32)
    }

    pub fn is_waiting(&self) -> bool {
        self.source.listener.is_waiting(self.id)
    }

    /// Whether the kernel must not go on with it, since a second thread could turn it on a sealed socket.
    pub fn is_delegated(&self) -> bool {
        let could_unseal = match self.kind {
            // The kernel takes no shorter or longer address for a TCP socket.
            Kind::Bind => self.multiplexed || (16..=sockaddr::LONGEST).contains(&(self.args[2] as u32 as usize)),
            Kind::SetOption => self.multiplexed || GUARDED_OPTIONS.contains(&self.option()),
            _ => false,
        };
        could_unseal && self.source.traps.get().seal
    }

    /// The answer when its handler has failed.
    pub fn after(&self, error: &io::Error) -> Reply {
        match error.raw_os_error() {
            Some(code @ (libc::EBADF | libc::EFAULT | libc::EINVAL | libc::ENOBUFS)) => Reply::Fail(code),
            _ if !self.is_waiting() => Reply::Gone,
            _ if self.is_delegated() => Reply::Fail(libc::ENOBUFS),
            _ => Reply::Continue,
        }
    }

    /// The level and the name of a `setsockopt`.
    pub fn option(&self) -> (i32, i32) {
        (self.args[1] as i32, self.args[2] as i32)
    }

    /// The address argument of `connect` or `bind`, copied once. `None` if the kernel has a word to say about it.
    pub fn address(&self) -> Option<SocketAddr> {
        let mut bytes = [0; sockaddr::LONGEST];
        let bytes = bytes.get_mut(..self.args[2] as u32 as usize)?;
        self.tid.read(self.args[1], bytes).ok()?;
        sockaddr::parse(bytes)
    }
}
