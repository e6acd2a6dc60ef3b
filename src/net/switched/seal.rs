//! The seal: what keeps a host socket in a container from ever starting a second connection.
//!
//! A program can disconnect any TCP socket, and a second thread can slip it under a call that the daemon has already
//! let through. So the guard has to lie in the socket. It has five parts:
//!
//! 1. **The held port.** The daemon binds one port on `[::]`, for both families, with no device and no reuse option.
//!    `connect` skips a port that `bind` has taken, and `listen` and `bind` to port 0 conflict with such a socket
//!    whatever their own options are. systemd keeps the socket wherever it keeps the seccomp listeners.
//! 2. **The range.** A socket's `IP_LOCAL_PORT_RANGE` is that one port. The kernel takes a socket's port back when it
//!    reaches `TCP_CLOSE`, and from then on `connect`, fast open and `listen` find no other. This holds only if it
//!    reaches that state from another and has no named port, so a socket is sealed after `connect` or `accept`, has
//!    never had a port from `bind`, and only then enters a container.
//! 3. **`setsockopt`.** The filter traps `GUARDED_OPTIONS`, and the daemon never lets the kernel go on with one: it
//!    sets the option itself, on its own copy of the descriptor, if that is not a host socket. `socketcall` hides its
//!    arguments from the filter, so there the daemon sets every option itself.
//! 4. **`bind`.** A named port ignores the range. The daemon makes each `bind` whose address is long enough for TCP,
//!    on its own copy of the descriptor and with the caller's rights.
//! 5. **No way around the filter.** A profile that allows `io_uring` gets the pin. The filter also traps requests for
//!    another seccomp listener, which the kernel would grant, and put first, if ours had closed.
//!
//! The kernel ignores a range that lies outside `net.ipv4.ip_local_port_range`, so the held port follows that setting.
//! Each VRF has ports of its own, and a scoped address can move a socket into one, so a host with a VRF has no seal.
//! A process outside the filter can undo a seal: `docs/security.md` has what follows from that.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bypassd_core::policy::IP_LOCAL_PORT_RANGE;
use bypassd_sys::lock;
use bypassd_sys::tcp::{self, local_address, tcp_socket};
use libc::IPPROTO_IP;
use socket2::Socket;

/// Where the usual settings of `ip_local_port_range` overlap, so that a change seldom moves the held port.
const PREFERRED: RangeInclusive<u16> = 49152..=60999;
/// How long a change to that setting can go unseen.
const FRESH_FOR: Duration = Duration::from_millis(50);

fn set_range(socket: impl AsFd, ports: &RangeInclusive<u16>) -> io::Result<()> {
    let both = u32::from(*ports.end()) << 16 | u32::from(*ports.start());
    tcp::set(socket, IPPROTO_IP, IP_LOCAL_PORT_RANGE, &both.to_ne_bytes())
}

/// Seals a socket that has connected or been accepted.
pub(crate) fn seal(socket: impl AsFd, port: u16) -> io::Result<()> {
    set_range(socket, &(port..=port))
}

/// The port that a value of `IP_LOCAL_PORT_RANGE` would seal a socket with.
pub(crate) fn sealing_port(range: u32) -> Option<u16> {
    Some(range as u16).filter(|&port| port != 0 && u32::from(port) == range >> 16)
}

pub(crate) fn is_sealed(socket: impl AsFd) -> bool {
    tcp::get_int(socket, IPPROTO_IP, IP_LOCAL_PORT_RANGE).is_ok_and(|range| sealing_port(range as u32).is_some())
}

/// Seals need no held port in a namespace of the daemon's own, where it can tell the kernel never to pick one.
/// Call this inside the namespace. It gives the port to seal with.
pub(crate) fn reserve_port() -> io::Result<u16> {
    let port = *local_ports()?.start();
    std::fs::write("/proc/sys/net/ipv4/ip_local_reserved_ports", port.to_string()).map(|()| port)
}

fn local_ports() -> io::Result<RangeInclusive<u16>> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
    match text.split_ascii_whitespace().flat_map(str::parse).collect::<Vec<_>>()[..] {
        [first, last] => Ok(first..=last),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// Takes a free port of the host's range.
fn hold() -> io::Result<(u16, Socket)> {
    let (socket, any) = match tcp_socket(true) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0))))?,
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            (tcp_socket(false)?, (Ipv4Addr::UNSPECIFIED, 0).into())
        }
        Err(error) => return Err(error),
    };
    // The kernel uses the part of this that lies in the host's range, or else all of that.
    set_range(&socket, &PREFERRED)?;
    socket.bind(&any.into())?;
    Ok((local_address(&socket)?.port(), socket))
}

/// Tries to use a sealed socket again, against a listener of its own on the loopback.
fn trial(port: u16) -> io::Result<()> {
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let used = |sealed: bool| {
        let socket = tcp_socket(false)?;
        tcp::start(&socket, server.local_addr()?)?;
        if sealed {
            seal(&socket, port)?;
        }
        tcp::disconnect(&socket).map(|()| socket)
    };
    let to = server.local_addr()?;
    // Unless an unsealed socket can connect again, the failures below would prove nothing.
    tcp::start(&used(false)?, to)?;
    let ways = [
        ("connect", tcp::start(&used(true)?, to)),
        ("listen", used(true)?.listen(1)),
        ("bind", used(true)?.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())),
    ];
    let open = ways.into_iter().find(|(_, tried)| tried.is_ok());
    open.map_or(Ok(()), |(name, _)| Err(io::Error::other(format!("a sealed socket could {name}"))))
}

/// The host's seal, which all supervisors share.
#[derive(Debug)]
pub(crate) struct Seal {
    problem: Option<String>,
    /// The earliest port with which open sockets may have been sealed.
    first: u16,
    ports: Mutex<HeldPorts>,
}

#[derive(Debug)]
struct HeldPorts {
    current: u16,
    /// When `current` was last seen to lie in the host's range.
    checked: Instant,
    /// None is ever given up, so one of these serves again if the range changes back.
    all: Vec<u16>,
}

impl Seal {
    /// `held` are the ports of earlier daemons. `keep` must keep a new one's socket open for good.
    pub(crate) fn start(held: Vec<u16>, has_vrf: bool, keep: impl FnOnce(u16, Socket)) -> Self {
        let usable = local_ports().ok().and_then(|range| held.iter().copied().find(|port| range.contains(port)));
        let port = usable.map_or_else(|| hold().map(|(port, socket)| (keep(port, socket), port).1), Ok);
        let current = *port.as_ref().unwrap_or(&0);
        let problem = match port.and_then(trial) {
            Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => {
                Some("the kernel lacks IP_LOCAL_PORT_RANGE (Linux 6.3)".into())
            }
            Err(error) => Some(format!("its trial failed: {error}")),
            Ok(()) => has_vrf.then(|| "the host has a VRF".into()),
        };
        let first = held.iter().copied().find(|&port| port != current).unwrap_or(current);
        let all = held.into_iter().chain([current]).collect();
        Self { problem, first, ports: Mutex::new(HeldPorts { current, checked: Instant::now(), all }) }
    }

    /// Why it must not be relied on.
    pub(crate) fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    pub(crate) fn first_port(&self) -> u16 {
        self.first
    }

    /// The port to seal with. If it is another than before, sockets that have the old one are no longer sealed.
    /// `keep` is as for [`Self::start`].
    pub(crate) fn port(&self, keep: impl FnOnce(u16, Socket) -> io::Result<()>) -> io::Result<u16> {
        let HeldPorts { current, checked, all } = &mut *lock(&self.ports);
        // A want of descriptors is no sign of a change, and the next call looks again.
        if checked.elapsed() > FRESH_FOR
            && let Ok(range) = local_ports()
        {
            if !range.contains(current) {
                *current = match all.iter().find(|port| range.contains(port)) {
                    Some(&earlier) => earlier,
                    None => hold()
                        .and_then(|(new, socket)| keep(new, socket).map(|()| new))
                        .inspect(|&new| all.push(new))?,
                };
            }
            *checked = Instant::now();
        }
        Ok(*current)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trial_holds_only_while_the_port_is_held() {
        let (port, holder) = hold().unwrap();
        trial(port).unwrap();
        drop(holder);
        assert_eq!(trial(port).unwrap_err().to_string(), "a sealed socket could connect");
    }

    #[test]
    fn a_held_port_outside_the_hosts_range_is_replaced() {
        let mut kept = None;
        let seal = Seal::start(vec![1], false, |port, socket| kept = Some((port, socket)));
        let port = seal.port(|_, _| panic!("the new port is in the range")).unwrap();
        assert_eq!((seal.problem(), seal.first_port(), port), (None, 1, kept.as_ref().unwrap().0));
        assert_eq!(
            Seal::start(vec![port], true, |_, _| panic!("the old port serves")).problem(),
            Some("the host has a VRF")
        );
    }
}
