//! The filter: one thread for Podman's namespace, which holds to the policies all that no supervisor switches.
//!
//! `packets` decides on the flows that the networks' tables queue, and `resolver` answers the containers' lookups.
//! Their sockets are in systemd's store, so that both wait while the daemon restarts.

mod packets;
mod refusals;
mod resolver;
mod upstream;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::{io, thread};

use bypassd_core::nftables::policy::QUEUE;
use bypassd_core::ports::Transport;
use bypassd_sys::netns::NetNs;
use bypassd_sys::nfqueue::Queue;
use bypassd_sys::spares::new_socket;
use bypassd_sys::tcp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use socket2::Socket;
use tokio::sync::{Notify, oneshot};
use tokio::task::LocalSet;

use crate::shared::access::SharedEnforcement;
use crate::shared::meter::Meter;
use crate::shared::store::Stored;

/// What a filter shares with the rest of the daemon.
#[derive(Clone)]
pub(crate) struct Handles {
    pub(crate) enforcement: SharedEnforcement,
    pub(crate) meter: Arc<Meter>,
    /// Is notified when a refusal has been counted.
    pub(crate) counted: Arc<Notify>,
}

/// Dropping it ends the thread, and leaves the sockets to the next daemon.
pub(crate) struct Filter {
    podman: u64,
    resolver_port: u16,
    stop: oneshot::Sender<()>,
}

/// The queue, and the resolver's UDP and TCP sockets, which have the same port.
fn open_sockets() -> io::Result<[OwnedFd; 3]> {
    let bind = |transport, port| {
        let ipv6 = new_socket(transport, true).and_then(|socket| socket.set_only_v6(false).map(|()| socket));
        let any = if ipv6.is_ok() {
            SocketAddr::from((Ipv6Addr::UNSPECIFIED, port))
        } else {
            (Ipv4Addr::UNSPECIFIED, port).into()
        };
        let socket = ipv6.or_else(|_| new_socket(transport, false))?;
        socket.bind(&any.into()).map(|()| socket)
    };
    let both = || {
        let udp = bind(Transport::Udp, 0)?;
        let tcp = bind(Transport::Tcp, tcp::local_address(&udp)?.port())?;
        tcp.listen(libc::SOMAXCONN).map(|()| (udp, tcp))
    };
    let (udp, tcp) = both().or_else(|_| both())?;
    Ok([Queue::open(QUEUE)?, udp.into(), tcp.into()])
}

fn names(podman: u64) -> [Stored; 3] {
    [0, 1, 2].map(|index| Stored::Filter { podman, index })
}

impl Filter {
    /// `podman` is the namespace's inode. Takes its sockets out of `stored`, if an earlier daemon has left them.
    pub(crate) fn start(
        namespace: NetNs,
        podman: u64,
        stored: &mut Vec<(Stored, OwnedFd)>,
        handles: Handles,
    ) -> io::Result<Self> {
        let take = |name| Some(stored.swap_remove(stored.iter().position(|found| found.0 == name)?).1);
        let [queue, udp, tcp] = match names(podman).map(take) {
            [Some(queue), Some(udp), Some(tcp)] => [queue, udp, tcp],
            _ => {
                let sockets = namespace.enter(open_sockets)?;
                names(podman).iter().zip(&sockets).for_each(|(name, socket)| name.replace(socket.as_fd()));
                sockets
            }
        };
        let (udp, (stop, stopped)) = (Socket::from(udp), oneshot::channel());
        let resolver_port = tcp::local_address(&udp)?.port();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = move || async move {
            let refusals = Rc::new(refusals::Refusals::new(handles.clone()));
            let resolver =
                resolver::Resolver::new(podman, handles.enforcement.clone(), Rc::clone(&refusals), namespace);
            tokio::select! {
                _ = stopped => Ok(()),
                failed = packets::serve(Queue::new(queue, QUEUE), podman, &handles.enforcement, refusals) => failed,
                failed = Rc::clone(&resolver).serve_datagrams(udp.into()) => failed,
                failed = resolver.serve_streams(tcp.into()) => failed,
            }
        };
        thread::Builder::new().name("filter".into()).spawn(move || {
            let served = catch_unwind(AssertUnwindSafe(|| LocalSet::new().block_on(&runtime, serve())));
            runtime.shutdown_background();
            // Its networks are closed without it, and the next daemon takes its sockets up again.
            if !matches!(served, Ok(Ok(()))) {
                tracing::error!("the filter has failed ({:?}); restarting", served.ok());
                let _ = kill(Pid::this(), Signal::SIGTERM);
            }
        })?;
        Ok(Self { podman, resolver_port, stop })
    }

    pub(crate) fn resolver_port(&self) -> u16 {
        self.resolver_port
    }

    /// Ends it for good. Its sockets would keep Podman's namespace alive.
    pub(crate) fn close(self) {
        names(self.podman).iter().for_each(Stored::forget);
        let _ = self.stop.send(());
    }
}
