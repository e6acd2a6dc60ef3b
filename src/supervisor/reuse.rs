//! `bind`, `listen` and sends with `MSG_FASTOPEN`: the calls that could give a host socket a new purpose.

use std::io;
use std::os::fd::AsFd;

use nix::sys::prctl;
use nix::unistd::{Uid, setfsuid};
use socket2::Socket;

use super::call::{Call, Kind, Reply, errno};
use super::swap::{Place, Shared};
use super::tasks::Task;
use super::{Origin, Report, Site};
use crate::switched::{self, Purpose, Settings};
use crate::sys::{procfs, sockaddr, tcp};

/// Whether `bind` has an address of the socket's family. The kernel would look for it among the host's.
fn is_well_formed(call: &Call, socket: &Socket) -> bool {
    call.address()
        .zip(switched::local_address(socket).ok())
        .is_some_and(|(wanted, own)| wanted.is_ipv6() == own.is_ipv6())
}

impl Site {
    pub(super) fn reuse(&mut self, call: &Call) -> io::Result<Reply> {
        let (task, mut socket) = self.tasks.socket(call, &self.events)?;
        match (self.origin(&socket), call.kind) {
            (Origin::Switched, _) => {
                let info = tcp::Info::of(&socket)?;
                if info.is_unconnected() || (call.kind, info.state) == (Kind::Bind, tcp::CLOSE) {
                    socket = self.put_back(call, &task, socket)?;
                } else if call.kind == Kind::Listen || (call.kind == Kind::Bind && is_well_formed(call, &socket)) {
                    return Ok(Reply::Fail(libc::EINVAL));
                }
            }
            (Origin::Own, Kind::Bind) if self.outbound.bound.conflicts(&socket, || call.address()) => {
                return Ok(Reply::Fail(libc::EADDRINUSE));
            }
            (Origin::Own, Kind::Listen) => {
                self.prepare_port(&socket);
                if self.view.is_multinode() && switched::is_tcp(&socket) {
                    self.tally.tell(&Report::Listening);
                }
            }
            _ => {}
        }
        if call.is_delegated() { self.delegate(call, &task, &socket) } else { Ok(Reply::Continue) }
    }

    /// Replaces a closed host socket with one of the container's, and gives our copy of that.
    pub(super) fn put_back(&mut self, call: &Call, task: &Task, host: Socket) -> io::Result<Socket> {
        // Whatever goes wrong, the call must not go on with the host socket.
        self.replace_host_socket(call, task, host).map_err(|_| errno(libc::ENOBUFS))
    }

    /// Undoes a swap that has not been followed by [`Self::rewatch`]: `places` hold `closed`, and get a socket like it.
    pub(super) fn take_back(
        &mut self,
        call: &Call,
        task: &Task,
        closed: &Socket,
        flags: i32,
        places: &[Place],
    ) -> io::Result<()> {
        let own = self
            .own_socket_like(call, task, closed, flags)
            .and_then(|own| places.iter().try_for_each(|place| place.fill(call, own.as_fd())).map(|()| own));
        self.rewatch(places, own.as_ref().unwrap_or(closed).as_fd());
        own.map(drop).map_err(|_| errno(libc::ENOBUFS))
    }

    fn replace_host_socket(&mut self, call: &Call, task: &Task, host: Socket) -> io::Result<Socket> {
        let place = self.place_anyway(task, call.fd(), host.as_fd())?;
        let own = match task.displaced.take() {
            Some((fd, original)) if fd == call.fd() && call.kind == Kind::Connect => original.into(),
            _ => self.own_socket_like(call, task, &host, place.flags)?,
        };
        let places = self.swap(call, task, (place, host.into()), own.as_fd(), Shared::Part)?;
        self.rewatch(&places.unwrap_or_default(), own.as_fd());
        Ok(own)
    }

    fn own_socket_like(&mut self, call: &Call, task: &Task, host: &Socket, flags: i32) -> io::Result<Socket> {
        let label = self.view.labels.read(host);
        self.label_sockets_for(call).map_err(|_| errno(libc::EACCES))?;
        let real_ipv6 = switched::local_address(host)?.is_ipv6();
        let ipv6 = real_ipv6 && !label.is_some_and(|label| label.as_ipv4);
        let own = self.view.namespace().enter(|| {
            // Firewall and routing rules can go by a socket's owner. In here, `status` gives the container's numbers.
            setfsuid(Uid::from_raw(procfs::status(task.tid, "Uid", 3)?));
            switched::tcp_socket(ipv6)
        });
        // The child shares our memory, which the kernel closes to debuggers and to `/proc` when it changes its ID.
        prctl::set_dumpable(true)?;
        let own = own?;
        own.set_nonblocking(flags & libc::O_NONBLOCK != 0)?;
        Settings::read(host, real_ipv6, Purpose::Connect, &mut self.defaults)?.apply(&own);
        if let Some(label) = label
            .filter(|label| call.kind != Kind::Bind && !label.inbound && (label.bound || label.address.port() != 0))
        {
            let any = if ipv6 { [0u8; 16].into() } else { [0u8; 4].into() };
            let address = (if label.bound { label.address.ip() } else { any }, label.address.port());
            // The port may have been taken since, and then the kernel picks another.
            let _ = own.bind(&sockaddr::for_family(address.into(), ipv6).into());
        }
        Ok(own)
    }
}
