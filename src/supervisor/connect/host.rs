//! Giving a `connect` a socket of the host's.
//!
//! A socket can be sealed only once it has started to connect, so it connects first and enters the container last.
//! But only replacing the program's socket shows whether another process holds that too, in which case it has to be
//! given back. So that no server sees a connection for nothing, a socket that reaches nothing goes in first, until
//! the thread has shown that it shares none.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use bypassd_core::policy::{Reason, Route};
use bypassd_sys::sockaddr::for_family;
use bypassd_sys::tcp;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use socket2::Socket;

use super::Stop;
use super::remote::FirstHop;
use super::started::Started;
use super::swap::{Descriptor, Shared, Swapper};
use crate::net::switched::{Guard, Label, Labels, Settings};
use crate::supervisor::call::Call;
use crate::supervisor::process::Task;

pub(crate) fn make_blocking(socket: &Socket) -> io::Result<()> {
    Ok(fcntl(socket, FcntlArg::F_SETFL(OFlag::empty())).map(drop)?)
}

/// How one host socket is to be made and started.
pub(crate) struct HostSocket<'a> {
    pub(crate) labels: &'a Labels,
    pub(crate) route: Route,
    pub(crate) guard: Guard,
    pub(crate) label: Label,
    pub(crate) settings: &'a Settings,
    pub(crate) first_hop: Option<&'a FirstHop>,
    /// The program's destination.
    pub(crate) to: SocketAddr,
    /// Where it really goes.
    pub(crate) target: SocketAddr,
    pub(crate) ipv6: bool,
    pub(crate) blocking: bool,
}

impl HostSocket<'_> {
    /// A new socket with the label and the options, and the guard's pin.
    fn open(&self, guard: Guard) -> Result<Socket, Reason> {
        let socket = tcp::tcp_socket(self.ipv6 || self.label.as_ipv4).map_err(|_| Reason::Limit)?;
        guard.pin(&socket).and_then(|()| self.labels.write(&socket, self.label)).map_err(|_| Reason::Limit)?;
        if self.settings.apply(&socket) { Ok(socket) } else { Err(Reason::SocketOption) }
    }

    /// Applies the user's choice of a source address and of a packet size.
    fn shape(&self, socket: &Socket) -> io::Result<()> {
        if let Some(from) = self.route.from {
            tcp::bind_without_port(socket, for_family((from, 0).into(), self.ipv6))?;
            let was_set = self.settings.has(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT);
            tcp::set_int(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, was_set.into())?;
        }
        let Some(mtu) = self.route.mtu else { return Ok(()) };
        let is_smaller = || socket.tcp_mss().is_ok_and(|size| size + 60 <= mtu.into());
        match self.settings.has(libc::IPPROTO_TCP, libc::TCP_MAXSEG) && is_smaller() {
            true => Ok(()),
            false => tcp::limit_segments(socket, mtu, self.target.is_ipv6()),
        }
    }

    fn connect(&self, socket: &Socket) -> io::Result<()> {
        match self.first_hop {
            Some(first_hop) => first_hop.start(socket, self.ipv6, self.settings),
            None => tcp::start(socket, for_family(self.target, self.ipv6)),
        }
    }

    /// The last step before a socket may enter the container.
    fn finish(&self, socket: &Socket, guard: Guard) -> io::Result<()> {
        guard.finish(socket).and_then(|()| if self.blocking { make_blocking(socket) } else { Ok(()) })
    }

    /// Starts the connection, and puts it in the place of the program's socket. The inner error is that of `connect`.
    pub(crate) fn start(
        &self,
        swapper: &Swapper,
        started: &Started,
        call: &Call,
        task: &Task,
        (descriptor, old): (Descriptor, Socket),
    ) -> Result<io::Result<Socket>, Stop> {
        let new = match started.take(call, self.to) {
            Some(earlier) => {
                // After `EINTR`, the program may have made the call again with a new socket.
                self.settings.apply(&earlier);
                earlier.set_nonblocking(!self.blocking).and_then(|()| self.guard.apply(&earlier)).map(|()| earlier)?
            }
            None => {
                let new = self.open(self.guard)?;
                self.shape(&new).map_err(|_| Reason::HostRoute)?;
                if task.may_share() {
                    return self.start_behind_stand_in(swapper, started, call, task, (descriptor, old), new);
                }
                if let Err(error) = self.connect(&new) {
                    return Ok(Err(error));
                }
                self.finish(&new, self.guard).map(|()| new)?
            }
        };
        match swapper.swap(call, task, (descriptor, old.into()), new.as_fd(), Shared::GiveBack) {
            Ok(Ok(descriptors)) => {
                swapper.rewatch(&descriptors, new.as_fd());
                Ok(Ok(new))
            }
            Ok(Err(reason)) => {
                task.note_swap(true);
                tcp::reset(new);
                Err(reason.into())
            }
            Err(error) => {
                match task.take_displaced() {
                    // The swap was half done. At the next call, a closed socket makes way for the displaced one.
                    Some((fd, displaced)) => {
                        task.displace(fd, displaced);
                        tcp::disconnect(&new)?;
                    }
                    None if !call.is_waiting() => started.keep(call, self.to, new),
                    None => {}
                }
                Err(error.into())
            }
        }
    }

    fn start_behind_stand_in(
        &self,
        swapper: &Swapper,
        started: &Started,
        call: &Call,
        task: &Task,
        (descriptor, old): (Descriptor, Socket),
        new: Socket,
    ) -> Result<io::Result<Socket>, Stop> {
        let stand_in = self.open(Guard::DEAD)?;
        self.finish(&stand_in, Guard::DEAD)?;
        let swapped = swapper.swap(call, task, (descriptor, old.into()), stand_in.as_fd(), Shared::GiveBack)?;
        task.note_swap(swapped.is_err());
        let descriptors = swapped?;
        if let Err(error) = self.connect(&new).and_then(|()| self.finish(&new, self.guard)) {
            swapper.rewatch(&descriptors, stand_in.as_fd());
            return Ok(Err(error));
        }
        // The caller's own descriptor comes last: while it holds the stand-in, a repeated call starts afresh.
        if let Err(error) = descriptors.iter().rev().try_for_each(|descriptor| descriptor.fill(call, new.as_fd())) {
            swapper.rewatch(&descriptors, stand_in.as_fd());
            started.keep(call, self.to, new);
            return Err(error.into());
        }
        swapper.rewatch(&descriptors, new.as_fd());
        Ok(Ok(new))
    }
}
