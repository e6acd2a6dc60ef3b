//! Opens the connections to Consul for hyper's pool: TCP, TLS or a Unix socket.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use bypassd_ipc::consul::{Access, Address};
use bypassd_sys::lock;
use hyper::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::tls;

/// For each address that Consul's host name resolves to.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A blocking query is silent for long, so TCP has to notice a partition.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(4)).with_interval(Duration::from_secs(1)).with_retries(4);

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

impl Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

#[derive(Clone)]
pub(crate) struct Connector {
    address: Address,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    source: Arc<Mutex<Option<IpAddr>>>,
}

async fn connect_tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut last = io::ErrorKind::NotFound.into();
    for address in lookup_host((host.trim_matches(['[', ']']), port)).await? {
        match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(error)) => last = error,
            Err(_) => last = io::ErrorKind::TimedOut.into(),
        }
    }
    Err(last)
}

impl Connector {
    pub(crate) fn new(access: &Access) -> Result<Self, String> {
        let tls = match &access.address {
            Address::Tcp { tls: true, host, .. } => Some(tls::connector(access, host)?),
            _ => None,
        };
        Ok(Self { address: access.address.clone(), tls, source: Arc::default() })
    }

    /// The local address of the latest TCP connection.
    pub(crate) fn source(&self) -> Option<IpAddr> {
        *lock(&self.source)
    }

    async fn connect(self) -> io::Result<TokioIo<Box<dyn Stream>>> {
        let stream = match &self.address {
            Address::Unix(path) => return Ok(TokioIo::new(Box::new(UnixStream::connect(path).await?))),
            Address::Tcp { host, port, .. } => connect_tcp(host, *port).await?,
        };
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        *lock(&self.source) = Some(stream.local_addr()?.ip().to_canonical());
        Ok(TokioIo::new(match self.tls {
            Some((connector, name)) => Box::new(connector.connect(name, stream).await?),
            None => Box::new(stream),
        }))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Box<dyn Stream>>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().connect())
    }
}
