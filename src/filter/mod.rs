//! The filter: one thread for Podman's namespace, which holds to the policies all that no supervisor switches.
//!
//! `packets` decides on the flows that the networks' tables queue, `resolver` answers the containers' lookups, and
//! `diverter` takes connections to an interceptor. Their sockets are in systemd's store, so that all wait while the daemon restarts.

mod diverter;
mod packets;
mod refusals;
mod resolver;
mod shares;
mod sockets;
mod upstream;

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use bypassd_core::nftables::policy::QUEUE;
use bypassd_core::ports::Transport;
use bypassd_ipc::Paths;
use bypassd_sys::netns::NetNs;
use bypassd_sys::nfqueue::Queue;
use bypassd_sys::routes::Routes;
use bypassd_sys::spares::wildcard_socket;
use bypassd_sys::tcp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use socket2::Socket;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio::task::LocalSet;

use crate::shared::access::SharedEnforcement;
use crate::shared::meter::Meter;
use crate::shared::store::Stored;

/// What a filter shares with the rest of the daemon.
#[derive(Clone)]
pub(crate) struct Handles {
    pub(crate) paths: Paths,
    pub(crate) enforcement: SharedEnforcement,
    pub(crate) meter: Arc<Meter>,
    /// Is notified when a refusal has been counted.
    pub(crate) counted: Arc<Notify>,
}

/// Dropping it ends the thread, and leaves the sockets to the next daemon.
pub(crate) struct Filter {
    podman: u64,
    /// The resolver's, and that at which diverted connections end.
    ports: [u16; 2],
    stop: oneshot::Sender<()>,
}

/// The queue, the resolver's UDP and TCP sockets, which have the same port, and the diverter's listener.
fn open_sockets() -> io::Result<[OwnedFd; 4]> {
    let listen = |port| wildcard_socket(Transport::Tcp, port).and_then(|tcp| tcp.listen(libc::SOMAXCONN).map(|()| tcp));
    let both = || {
        let udp = wildcard_socket(Transport::Udp, 0)?;
        listen(tcp::local_address(&udp)?.port()).map(|tcp| (udp, tcp))
    };
    let (udp, tcp) = both().or_else(|_| both())?;
    Ok([Queue::open(QUEUE)?, udp.into(), tcp.into(), listen(0)?.into()])
}

fn names(podman: u64) -> [Stored; 4] {
    [0, 1, 2, 3].map(|index| Stored::Filter { podman, index })
}

async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            // There may be no descriptor free.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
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
        let [queue, udp, tcp, diverted] = match names(podman).map(take) {
            [Some(queue), Some(udp), Some(tcp), Some(diverted)] => [queue, udp, tcp, diverted],
            _ => {
                let sockets = namespace.enter(open_sockets)?;
                names(podman).iter().zip(&sockets).for_each(|(name, socket)| name.replace(socket.as_fd()));
                sockets
            }
        };
        let ([udp, diverted], (stop, stopped)) = ([udp, diverted].map(Socket::from), oneshot::channel());
        let ports = [tcp::local_address(&udp)?.port(), tcp::local_address(&diverted)?.port()];
        let routes = namespace.enter(Routes::open)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = move || async move {
            let refusals = Rc::new(refusals::Refusals::new(handles.clone()));
            let (sockets, enforcement) = (Rc::new(sockets::Sockets::new(namespace)), handles.enforcement.clone());
            let resolver =
                resolver::Resolver::new(podman, enforcement.clone(), Rc::clone(&refusals), Rc::clone(&sockets));
            let diverter = diverter::Diverter::new(podman, handles, Rc::clone(&refusals), sockets, routes);
            tokio::select! {
                _ = stopped => Ok(()),
                failed = packets::serve(Queue::new(queue, QUEUE), podman, &enforcement, refusals, &diverter) => failed,
                failed = Rc::clone(&diverter).serve(diverted.into()) => failed,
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
        Ok(Self { podman, ports, stop })
    }

    pub(crate) fn ports(&self) -> [u16; 2] {
        self.ports
    }

    /// Ends it for good. Its sockets would keep Podman's namespace alive.
    pub(crate) fn close(self) {
        names(self.podman).iter().for_each(Stored::forget);
        let _ = self.stop.send(());
    }
}
