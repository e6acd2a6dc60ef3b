//! Connections that have to take a proxy's relay, or be inspected. The first packet waits in the queue while the server
//! is dialled, so that the program's `connect` fails if that does. The connection then ends at our listener, and both
//! sockets go to the network's interceptor.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use bypassd_core::access::packet::Flow;
use bypassd_core::nftables::policy::{DIVERTED_MARK, REFUSED_MARK};
use bypassd_core::policy::{Hop, Reason, Route};
use bypassd_core::ports::Transport;
use bypassd_ipc::protocol::intercept::{Job, Order, Way};
use bypassd_sys::nfqueue::Verdict;
use bypassd_sys::routes::{Query, Routes};
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp;
use netlink_packet_route::link::InfoKind;
use socket2::{SockRef, Socket};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::refusals::Refusals;
use super::shares::Shares;
use super::sockets::Sockets;
use super::{Handles, accept};
use crate::shared::access::{Ruling, Subject, Target, Tunnel};
use crate::shared::interceptor;
use crate::shared::meter::Details;

/// The first packets of one address that wait at once. More are dropped, and so sent again.
const MAX_AT_ONCE: usize = 512;
/// A server's socket waits this long for the container to finish its handshake.
const HANDSHAKE: Duration = Duration::from_secs(5);

/// A server's socket, and what tells the task that would drop it that it has been taken.
type Dialled = (TcpStream, oneshot::Sender<()>);

pub(super) struct Diverter {
    podman: u64,
    handles: Handles,
    refusals: Rc<Refusals>,
    sockets: Rc<Sockets>,
    routes: RefCell<Routes>,
    shares: Shares,
    /// `None` while its server is being dialled.
    servers: RefCell<HashMap<Flow, Option<Dialled>>>,
}

async fn connect(socket: io::Result<Socket>, to: SocketAddr) -> io::Result<TcpStream> {
    TcpSocket::from_std_stream(socket?.into()).connect(to).await
}

fn host_socket(route: Route, ipv6: bool) -> io::Result<Socket> {
    let socket = tcp::tcp_socket(ipv6)?;
    route.pinned.then(|| tcp::bind_to_interface(&socket, route.interface)).transpose()?;
    route.from.map(|from| tcp::bind_without_port(&socket, (from, 0).into())).transpose().map(|_| socket)
}

/// `None` if the network has no proxy.
async fn through_proxy(subject: Subject<'_>, to: SocketAddr) -> Option<io::Result<TcpStream>> {
    let (interception, mut tunnel) = (subject.interception()?, subject.tunnel(to)?);
    let (proxy, mut reached) = (interception.proxy.as_ref()?, Err(io::ErrorKind::NotFound.into()));
    let open = async {
        for address in lookup_host((&*proxy.host, proxy.port)).await? {
            if reached.is_err() {
                reached = connect(tcp::tcp_socket(address.is_ipv6()), address).await.map(|stream| (stream, address));
            }
        }
        let (stream, address) = reached.map_err(|error| io::Error::other(format!("{error}; see that it runs")))?;
        let mut advance = || tunnel.advance(&SockRef::from(&stream));
        let opened = match advance() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                stream.async_io(Interest::READABLE, advance).await
            }
            ended => ended,
        };
        interception.note_tunnel(address, &tunnel);
        opened.map(|()| stream)
    };
    Some(timeout(Tunnel::TIMEOUT, open).await.unwrap_or_else(|late| Err(late.into())))
}

impl Diverter {
    pub(super) fn new(
        podman: u64,
        handles: Handles,
        refusals: Rc<Refusals>,
        sockets: Rc<Sockets>,
        routes: Routes,
    ) -> Rc<Self> {
        let (routes, shares, servers) = (routes.into(), Shares::new(MAX_AT_ONCE), RefCell::default());
        Rc::new(Self { podman, handles, refusals, sockets, routes, shares, servers })
    }

    /// Whether the address is beyond Podman's networks.
    fn is_outside(&self, address: IpAddr) -> bool {
        let mut routes = self.routes.borrow_mut();
        match routes.lookup(address, Query::default()) {
            Hop::Out(hop) => routes.link_at(hop.interface).is_none_or(|link| link.kind != Some(InfoKind::Bridge)),
            hop => !matches!(hop, Hop::Local),
        }
    }

    /// Why a TCP connection to this address is diverted, if it is.
    pub(super) fn reason(&self, subject: Subject<'_>, to: SocketAddr) -> Option<Reason> {
        let has_proxy = subject.interception()?.proxy.is_some();
        subject.diversion(to).filter(|_| has_proxy || self.is_outside(to.ip()))
    }

    async fn refuse(&self, subject: Subject<'_>, ruling: Ruling, flow: Flow) {
        if let Some(logging) = self.refusals.note(subject.member, ruling, (flow, false), flow.protocol_name()) {
            logging.await;
        }
    }

    /// Where the container could not have had a host socket, the connection starts in Podman's namespace, as its own would.
    async fn dial(&self, subject: Subject<'_>, flow: Flow) -> Option<TcpStream> {
        match through_proxy(subject, flow.to).await {
            Some(Ok(stream)) => Some(stream),
            Some(Err(why)) => {
                self.refuse(subject, subject.proxy_refusal(flow.to, why), flow).await;
                None
            }
            None => {
                let (route, ipv6) = (subject.announced(flow.to).route, flow.to.is_ipv6());
                let socket =
                    route.map_or_else(|| self.sockets.take(Transport::Tcp, ipv6), |route| host_socket(route, ipv6));
                connect(socket, flow.to).await.ok()
            }
        }
    }

    /// Dials the server for a connection's first packet, and gives the verdict on that.
    pub(super) async fn prepare(self: Rc<Self>, flow: Flow) -> Verdict {
        let (all, known) = (self.handles.enforcement.current(), self.servers.borrow().get(&flow).map(Option::is_some));
        let admitted = all.with_address(self.podman, flow.from.ip()).zip(self.shares.admit(flow.from.ip()));
        let (None, Some((subject, _permit))) = (known, admitted) else {
            return if known == Some(true) { Verdict::Mark(DIVERTED_MARK) } else { Verdict::Drop };
        };
        self.servers.borrow_mut().insert(flow, None);
        let Some(server) = self.dial(subject, flow).await else {
            self.servers.borrow_mut().remove(&flow);
            return Verdict::Mark(REFUSED_MARK);
        };
        // The permit lasts for as long as the socket waits.
        let (taken, is_taken) = oneshot::channel::<()>();
        self.servers.borrow_mut().insert(flow, Some((server, taken)));
        spawn_local(async move {
            if (timeout(HANDSHAKE, is_taken).await, _permit).0.is_err() {
                self.servers.borrow_mut().remove(&flow);
            }
        });
        Verdict::Mark(DIVERTED_MARK)
    }

    /// The connection is judged again, since a container can also connect to the listener itself.
    async fn pass_on(&self, client: &TcpStream, from: SocketAddr) -> Option<()> {
        let (all, to) = (self.handles.enforcement.current(), tcp::original_destination(&SockRef::from(client)).ok()?);
        let (subject, flow) =
            (all.with_address(self.podman, from.ip())?, Flow { protocol: libc::IPPROTO_TCP as u8, from, to });
        let is_refused =
            subject.outbound(Target::server(Some(Transport::Tcp), to), false).is_some_and(|ruling| ruling.refuses());
        let (why, dialled) =
            (self.reason(subject, to).filter(|_| !is_refused)?, self.servers.borrow_mut().remove(&flow));
        let server = match dialled.flatten() {
            Some((server, _)) => server,
            // An earlier daemon has dialled it.
            None => {
                let _permit = self.shares.admit(from.ip())?;
                self.dial(subject, flow).await?
            }
        };
        let (announced, network) = (subject.announced(to), &subject.member.attachment.network);
        self.handles.counted.notify_one();
        let job = Job {
            id: tcp::cookie(client).ok()?,
            owner: subject.member.owner.clone(),
            row: announced.row,
            program: announced.program,
            began_usec: Details::new(false, [from, to]).began,
            ends: [from, to],
            name: subject.looked_up(to),
            way: if why == Reason::Inspect { Way::Inspect } else { Way::ProxyRelay },
            logged: self.handles.meter.admits_diverted((&subject.member.account, announced.row), why),
        };
        let (order, sockets) = (Order::Carry(job.into()), [client.as_fd(), server.as_fd()]);
        let Err(error) = interceptor::send(&self.handles.paths, network, &order, &sockets).await else {
            return Some(());
        };
        self.refuse(subject, subject.refusal(why, None, format!("the interceptor does not take it: {error}")), flow)
            .await;
        None
    }

    pub(super) async fn serve(self: Rc<Self>, listener: std::net::TcpListener) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        loop {
            let ((client, from), diverter) = (accept(&listener).await, Rc::clone(&self));
            spawn_local(async move {
                diverter.pass_on(&client, canonical(from)).await.ok_or_else(|| tcp::reset_on_close(&client))
            });
        }
    }
}
