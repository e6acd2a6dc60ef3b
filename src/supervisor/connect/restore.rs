//! Giving a program a socket of its own namespace again, in place of a switched one that has closed. A switched socket
//! serves one connection only.

use std::io;
use std::os::fd::AsFd;

use bypassd_sys::{procfs, sockaddr, tcp};
use nix::sys::prctl;
use nix::unistd::{Uid, setfsuid};
use socket2::Socket;

use super::swap::{Descriptor, Shared, Swapper};
use crate::net::switched::{Label, Purpose};
use crate::supervisor::call::{Call, Kind, errno};
use crate::supervisor::network::Network;
use crate::supervisor::process::Task;

/// Replaces the closed socket `host` in the caller's table, and gives our copy of the new one.
pub(crate) fn replace(
    call: &Call,
    task: &Task,
    host: Socket,
    network: &mut Network,
    swapper: &Swapper,
) -> io::Result<Socket> {
    let descriptor = Descriptor::anyway(task, call.fd(), host.as_fd())?;
    let own = match task.take_displaced() {
        Some((fd, original)) if fd == call.fd() && call.kind == Kind::Connect => original.into(),
        _ => own_socket_like(call, task, &host, descriptor.flags(), network)?,
    };
    let descriptors = swapper.swap(call, task, (descriptor, host.into()), own.as_fd(), Shared::Diverge)?;
    swapper.rewatch(&descriptors.unwrap_or_default(), own.as_fd());
    Ok(own)
}

/// Undoes a swap that has not been followed by [`Swapper::rewatch`]: `descriptors` hold `closed`, and get a socket
/// like it.
pub(crate) fn undo_swap(
    call: &Call,
    task: &Task,
    (closed, flags): (&Socket, i32),
    descriptors: &[Descriptor],
    network: &mut Network,
    swapper: &Swapper,
) -> io::Result<()> {
    let own = own_socket_like(call, task, closed, flags, network)
        .and_then(|own| descriptors.iter().try_for_each(|descriptor| descriptor.fill(call, own.as_fd())).map(|()| own));
    swapper.rewatch(descriptors, own.as_ref().unwrap_or(closed).as_fd());
    own.map(drop).map_err(|_| errno(libc::ENOBUFS))
}

fn own_socket_like(call: &Call, task: &Task, host: &Socket, flags: i32, network: &mut Network) -> io::Result<Socket> {
    let label = network.view().labels().read(host);
    let real_ipv6 = tcp::local_address(host)?.is_ipv6();
    let ipv6 = real_ipv6 && !label.is_some_and(|label| label.as_ipv4);
    let own = network.view().namespace().enter(|| {
        // Firewall and routing rules can go by a socket's owner. In here, `status` gives the container's numbers.
        setfsuid(Uid::from_raw(procfs::status(task.tid(), "Uid", 3)?));
        tcp::tcp_socket(ipv6)
    });
    // The child shares our memory, which the kernel closes to debuggers and to `/proc` when it changes its ID.
    prctl::set_dumpable(true)?;
    let own = own?;
    own.set_nonblocking(flags & libc::O_NONBLOCK != 0)?;
    // A host listener's options include its guards.
    match label.is_some_and(|label| label.listener) {
        true => own.set_reuse_address(host.reuse_address()?)?,
        false => _ = network.read_settings(host, real_ipv6, Purpose::Replace)?.apply(&own),
    }
    let was_bound = |label: &Label| label.listener || (!label.inbound && (label.bound || label.address.port() != 0));
    if let Some(label) = label.filter(|label| call.kind != Kind::Bind && was_bound(label)) {
        let any = if ipv6 { [0u8; 16].into() } else { [0u8; 4].into() };
        let address = (if label.bound { label.address.ip() } else { any }, label.address.port());
        // The port may have been taken since, and then the kernel picks another.
        let _ = own.bind(&sockaddr::for_family(address.into(), ipv6).into());
    }
    Ok(own)
}
