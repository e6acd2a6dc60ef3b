//! Encrypted switched connections. The program gets the real socket if the kernel can do its TLS, and otherwise one end of
//! a connection within the host, whose other end is relayed.
//!
//! After the handshake the server sends one byte, and only then the client its ticket. So neither side has read a record
//! too many when the kernel takes over.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bypassd_ipc::protocol::Channel;
use bypassd_stream::{End, Tcp, adopt, relay};
use bypassd_sys::sockaddr::{canonical, for_family};
use bypassd_sys::{passing, tcp};
use socket2::SockRef;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::kernel_tls;
use crate::tls::Identity;

const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) type Identities = watch::Receiver<Option<Arc<Identity>>>;

/// A connection whose handshake is over.
struct Secured {
    node: u64,
    end: End,
    in_kernel: bool,
}

fn finish(identity: &Identity, tls: TlsStream<Tcp>, in_kernel: bool) -> io::Result<Secured> {
    let (tcp, session) = tls.get_ref();
    let (node, socket) =
        (identity.node(session.peer_certificates()).ok_or(io::ErrorKind::PermissionDenied)?, tcp.socket.clone());
    let session = match tls {
        relayed if !in_kernel => return Ok(Secured { node, end: End(Box::new(relayed), socket), in_kernel }),
        TlsStream::Client(tls) => tls.into_inner().1.into(),
        TlsStream::Server(tls) => tls.into_inner().1.into(),
    };
    kernel_tls::take_over(&socket, session)?;
    Ok(Secured { node, end: Tcp::new(&socket, Vec::new()).into(), in_kernel })
}

async fn connect(to: SocketAddr) -> io::Result<TcpStream> {
    let socket = tcp::tcp_socket(to.is_ipv6())?;
    to.is_ipv6().then(|| socket.set_only_v6(false)).transpose()?;
    TcpSocket::from_std_stream(socket.into()).connect(to).await
}

/// Two connected sockets at the same address of the host as `like`: the one that has connected, and the accepted one.
async fn pair(like: &TcpStream) -> io::Result<[TcpStream; 2]> {
    let (own, listener) = (like.local_addr()?, tcp::tcp_socket(like.local_addr()?.is_ipv6())?);
    own.is_ipv6().then(|| listener.set_only_v6(false)).transpose()?;
    listener.bind(&SocketAddr::new(own.ip(), 0).into())?;
    let listener = TcpSocket::from_std_stream(listener.into()).listen(8)?;
    let client = connect(listener.local_addr()?).await?;
    loop {
        // Somebody else can come first.
        let (server, from) = listener.accept().await?;
        if from == client.local_addr()? {
            return Ok([client, server]);
        }
    }
}

/// The program's socket, and for a relay the other end of that. The ticket crosses those too, since the daemon takes it off
/// every such socket's counts.
async fn for_program(
    secured: &mut Secured,
    ticket: &[u8],
    is_client: bool,
) -> io::Result<(OwnedFd, Option<TcpStream>)> {
    let socket = &*secured.end.1;
    if secured.in_kernel {
        SockRef::from(socket).set_keepalive(false).and_then(|()| socket.set_nodelay(false))?;
        return Ok((socket.as_fd().try_clone_to_owned()?, None));
    }
    let [mut client, mut server] = pair(socket).await?;
    client.write_all(ticket).await?;
    server.read_exact(&mut ticket.to_vec()).await?;
    let (programs, ours) = if is_client { (client, server) } else { (server, client) };
    Ok((programs.into_std()?.into(), Some(ours)))
}

/// Goes on until the connection ends, or its node is removed.
async fn carry(
    Secured { node, end, .. }: Secured,
    local: Option<TcpStream>,
    mut identities: Identities,
) -> io::Result<()> {
    let Some(local) = local else { return Ok(()) };
    let local = adopt(local.into_std()?.into())?;
    // No closing alert is sent: a program whose kernel does the TLS would get an error for it.
    let (far, cut) = (Arc::clone(&end.1), [true, true].map(Into::into));
    let is_removed = |now: &Option<Arc<Identity>>| now.as_ref().is_none_or(|now| !now.peers.contains_key(&node));
    tokio::select! {
        ended = relay([Tcp::new(&local, Vec::new()).into(), end], &cut, |_, _| ()) => ended,
        _ = identities.wait_for(is_removed) => tcp::reset_on_close(&*local).and(tcp::reset_on_close(&*far)),
    }
}

/// Gives up once the daemon has.
async fn while_wanted<T>(daemon: &AsyncFd<Channel>, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let is_gone = async {
        while daemon.readable().await?.try_io(|channel| channel.get_ref().receive::<()>()).is_err() {}
        Err(io::ErrorKind::Interrupted.into())
    };
    tokio::select! { done = timeout(TIMEOUT, Box::pin(work)) => done?, gone = is_gone => gone }
}

fn current(identities: &Identities) -> io::Result<Arc<Identity>> {
    identities.borrow().clone().ok_or(io::ErrorKind::NotConnected.into())
}

pub(crate) async fn dial(
    daemon: AsyncFd<Channel>,
    identities: Identities,
    node: u64,
    ticket: &[u8],
    ipv6: bool,
) -> io::Result<()> {
    let open = async {
        let identity = current(&identities)?;
        let address = identity.peers.get(&node).ok_or(io::ErrorKind::NotFound)?.address;
        let socket = adopt(connect(for_family(address, ipv6)).await?.into_std()?.into())?;
        let in_kernel = kernel_tls::attach(&socket);
        let connector = TlsConnector::from(Arc::new(identity.client(in_kernel).map_err(io::Error::other)?));
        let mut tls = connector.connect(canonical(address).ip().into(), Tcp::new(&socket, Vec::new())).await?;
        tls.read_u8().await?;
        let secured = Some(finish(&identity, tls.into(), in_kernel)?).filter(|secured| secured.node == node);
        let mut secured = secured.ok_or(io::ErrorKind::PermissionDenied)?;
        secured.end.0.write_all(ticket).await.and(secured.end.0.flush().await)?;
        for_program(&mut secured, ticket, true).await.map(|sockets| (secured, sockets))
    };
    let (secured, (programs, local)) = while_wanted(&daemon, open).await?;
    daemon.into_inner().send(&(), &[programs.as_fd()])?;
    drop(programs);
    carry(secured, local, identities).await
}

pub(crate) async fn accept(
    daemon: AsyncFd<Channel>,
    identities: Identities,
    client: OwnedFd,
    length: usize,
) -> io::Result<()> {
    let (socket, mut ticket) = (adopt(client)?, vec![0; length]);
    let open = async {
        let (identity, in_kernel) = (current(&identities)?, kernel_tls::attach(&socket));
        let acceptor = TlsAcceptor::from(Arc::new(identity.server(in_kernel).map_err(io::Error::other)?));
        let mut tls = acceptor.accept(Tcp::new(&socket, Vec::new())).await?;
        tls.write_u8(0).await.and(tls.flush().await)?;
        let mut secured = finish(&identity, tls.into(), in_kernel)?;
        match in_kernel {
            // `Tcp` would read ahead.
            true => read_exactly(&socket, &mut ticket).await?,
            false => drop(secured.end.0.read_exact(&mut ticket).await?),
        }
        for_program(&mut secured, &ticket, false).await.map(|sockets| (secured, sockets))
    };
    let (secured, (programs, local)) =
        while_wanted(&daemon, open).await.inspect_err(|_| drop(tcp::reset_on_close(&*socket)))?;
    passing::send(daemon.into_inner().as_fd(), &ticket, &[programs.as_fd()])?;
    drop((programs, socket));
    carry(secured, local, identities).await
}

async fn read_exactly(socket: &TcpStream, mut into: &mut [u8]) -> io::Result<()> {
    while !into.is_empty() {
        socket.readable().await?;
        match socket.try_read(into) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => into = &mut into[read?..],
        }
    }
    Ok(())
}
