//! Moving bytes between two streams, with no buffer held while they are idle.

pub mod server;

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bypassd_sys::tcp;
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, split};
use tokio::net::TcpStream;

const BATCH: usize = 64 << 10;
/// How long the last bytes of a peer that has gone get to reach the other.
const LINGER: Duration = Duration::from_secs(2);

/// Keepalives find a peer that has gone without a word, as a container does with its interface.
pub fn adopt(socket: OwnedFd) -> io::Result<Arc<TcpStream>> {
    let (socket, second) = (Socket::from(socket), Duration::from_secs(1));
    socket.set_nonblocking(true).and_then(|()| socket.set_tcp_nodelay(true))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(60 * second).with_interval(20 * second))?;
    TcpStream::from_std(socket.into()).map(Arc::new)
}

/// A socket that is read in large pieces. rustls alone would read 4 KiB at a time.
pub struct Tcp {
    pub socket: Arc<TcpStream>,
    unread: Vec<u8>,
    at: usize,
}

impl Tcp {
    /// `unread` comes before the socket's own bytes.
    pub fn new(socket: &Arc<TcpStream>, unread: Vec<u8>) -> Self {
        Self { socket: Arc::clone(socket), unread, at: 0 }
    }
}

impl AsyncRead for Tcp {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            ready!(self.socket.poll_read_ready(cx))?;
            let mut batch = Vec::with_capacity(BATCH);
            match self.socket.try_read_buf(&mut batch) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(1..) => self.unread = batch,
                ended => return Poll::Ready(ended.map(drop)),
            }
        }
        let end = self.unread.len().min(self.at + into.remaining());
        into.put_slice(&self.unread[self.at..end]);
        self.at = end;
        if end == self.unread.len() {
            (self.unread, self.at) = (Vec::new(), 0);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.socket.poll_write_ready(cx))?;
            match self.socket.try_write_vectored(parts) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(SockRef::from(&*self.socket).shutdown(Shutdown::Write))
    }
}

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// A stream of plain text, and the socket below it.
pub struct End(pub Box<dyn Duplex>, pub Arc<TcpStream>);

impl From<Tcp> for End {
    fn from(tcp: Tcp) -> Self {
        let socket = Arc::clone(&tcp.socket);
        Self(Box::new(tcp), socket)
    }
}

/// All that is there, and the stream's end if that follows.
async fn read_batch(from: &mut (impl AsyncRead + Unpin)) -> (Vec<u8>, Option<io::Result<()>>) {
    poll_fn(|cx| {
        let mut batch = Vec::with_capacity(BATCH);
        while batch.len() < BATCH {
            match pin!(from.read_buf(&mut batch)).poll(cx) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(end) => {
                    // TLS reports an alert at once, and still holds what came just before it.
                    while end.is_err() && matches!(pin!(from.read_buf(&mut batch)).poll(cx), Poll::Ready(Ok(1..))) {}
                    return Poll::Ready((batch, Some(end.map(drop))));
                }
                Poll::Pending if batch.is_empty() => return Poll::Pending,
                Poll::Pending => break,
            }
        }
        Poll::Ready((batch, None))
    })
    .await
}

/// The inner error is the receiver's. TLS that ends without its closing alert is `cut`, and is passed on without one.
async fn pump(
    mut from: impl AsyncRead + Unpin,
    (mut to, socket): (impl AsyncWrite + Unpin, &TcpStream),
    cut: &AtomicBool,
    (direction, observe): (usize, &impl Fn(usize, &[u8])),
) -> io::Result<io::Result<()>> {
    loop {
        let (batch, end) = read_batch(&mut from).await;
        if !batch.is_empty() {
            observe(direction, &batch);
            if let Err(error) = async { to.write_all(&batch).await.and(to.flush().await) }.await {
                return Ok(Err(error));
            }
        }
        match end {
            None => continue,
            Some(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => cut.store(true, Relaxed),
            Some(end) => end?,
        }
        observe(direction, &[]);
        return Ok(if cut.load(Relaxed) {
            SockRef::from(socket).shutdown(Shutdown::Write)
        } else {
            to.shutdown().await
        });
    }
}

/// Relays until both directions have ended, or resets both sockets. `observe` gets 0 with the client's bytes and 1 with
/// the server's, and no bytes at the end of either.
pub async fn relay(
    [End(client, near), End(server, far)]: [End; 2],
    cut: &[AtomicBool; 2],
    observe: impl Fn(usize, &[u8]),
) -> io::Result<()> {
    let ((from_client, to_client), (from_server, to_server)) = (split(client), split(server));
    let mut up = pin!(pump(from_client, (to_server, &far), &cut[0], (0, &observe)));
    let mut down = pin!(pump(from_server, (to_client, &near), &cut[1], (1, &observe)));
    let (first, second) = tokio::select! { first = &mut up => (first, down), first = &mut down => (first, up) };
    let ended = match first {
        Ok(Ok(())) => second.await.and_then(|written| written),
        Ok(Err(error)) => tokio::time::timeout(LINGER, second).await.unwrap_or(Ok(Ok(()))).and(Err(error)),
        Err(error) => Err(error),
    };
    ended.inspect_err(|_| [&near, &far].into_iter().for_each(|socket| drop(tcp::reset_on_close(&**socket))))
}
