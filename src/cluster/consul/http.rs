//! HTTP requests to Consul, over connections that are kept for the next.

use std::io;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bypassd_ipc::consul::{Access, Place};
use bypassd_sys::lock;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::{TlsConnector, rustls};

use super::tls;
use crate::cluster::fault::{Fault, Result};

/// For one address.
const CONNECTING: Duration = Duration::from_secs(3);
/// A blocking query is silent for long, so TCP has to notice a partition.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(4)).with_interval(Duration::from_secs(1)).with_retries(4);
const MAX_BYTES: usize = 128 << 20;
const MAX_IDLE: usize = 2;

type Sender = SendRequest<Full<Bytes>>;

pub struct Http {
    pub access: Access,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    headers: HeaderMap,
    idle: Mutex<Vec<Sender>>,
    source: Mutex<Option<IpAddr>>,
}

async fn start(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> io::Result<Sender> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender)
}

async fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut last = io::ErrorKind::NotFound.into();
    for address in lookup_host((host.trim_matches(['[', ']']), port)).await? {
        match timeout(CONNECTING, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(error)) => last = error,
            Err(_) => last = io::ErrorKind::TimedOut.into(),
        }
    }
    Err(last)
}

/// The innermost error. `io::Error::source` skips the one that it wraps.
fn root<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a (dyn std::error::Error + 'static) {
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    wrapped.map(|inner| inner as _).or(error.source()).map_or(error, root)
}

impl Http {
    pub fn new(access: Access) -> Result<Self> {
        let (tls, host) = match &access.place {
            Place::Tcp { tls, host, port, .. } => {
                (tls.then(|| tls::connector(&access, host)), format!("{host}:{port}"))
            }
            Place::Unix(_) => (None, "localhost".to_owned()),
        };
        let basic = access.basic.as_ref().map(|basic| format!("Basic {}", BASE64_STANDARD.encode(&basic.0)));
        let mut headers = HeaderMap::new();
        for (name, value) in [
            (HOST.as_str(), Some(&*host)),
            (AUTHORIZATION.as_str(), basic.as_deref()),
            ("x-consul-token", access.token()),
        ] {
            let Some(value) = value else { continue };
            let wrong = |_| Fault::Other("the token has a character that no token has; give the SecretID alone".into());
            headers.insert(name, HeaderValue::from_str(value).map_err(wrong)?);
        }
        let (idle, source) = Default::default();
        Ok(Self { tls: tls.transpose().map_err(Fault::Other)?, access, headers, idle, source })
    }

    /// The address from which this host has last reached Consul.
    pub fn source(&self) -> Option<IpAddr> {
        *lock(&self.source)
    }

    async fn connect(&self) -> io::Result<Sender> {
        let stream = match &self.access.place {
            Place::Unix(path) => return start(UnixStream::connect(path).await?).await,
            Place::Tcp { host, port, .. } => dial(host, *port).await?,
        };
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        *lock(&self.source) = Some(stream.local_addr()?.ip().to_canonical());
        match &self.tls {
            Some((connector, name)) => start(connector.connect(name.clone(), stream).await?).await,
            None => start(stream).await,
        }
    }

    async fn exchange(&self, mut sender: Sender, request: Request<Full<Bytes>>) -> io::Result<Response<Bytes>> {
        sender.ready().await.map_err(io::Error::other)?;
        let (head, body) = sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
        let body = Limited::new(body, MAX_BYTES).collect().await.map_err(io::Error::other)?.to_bytes();
        let mut idle = lock(&self.idle);
        // hyper keeps a connection's buffer as large as its largest answer has made it.
        if idle.len() < MAX_IDLE && body.len() < 64 << 10 {
            idle.push(sender);
        }
        Ok(Response::from_parts(head, body))
    }

    /// A PUT if there is a body, or else a GET. It may arrive twice.
    pub async fn call(&self, path: &str, body: Option<Vec<u8>>, patience: Duration) -> Result<Response<Bytes>> {
        let before = if let Place::Tcp { path, .. } = &self.access.place { path.as_str() } else { "" };
        let request = Request::builder().method(if body.is_some() { Method::PUT } else { Method::GET });
        let request = request.uri(format!("{before}/v1/{path}")).body(Full::from(body.unwrap_or_default()));
        let mut request = request.map_err(|error| Fault::Other(format!("cannot ask Consul for {path}: {error}")))?;
        request.headers_mut().clone_from(&self.headers);
        let attempts = async {
            let kept = lock(&self.idle).pop();
            // The server may have closed a kept connection at any moment.
            if let Some(sender) = kept
                && let Ok(response) = self.exchange(sender, request.clone()).await
            {
                return Ok(response);
            }
            self.exchange(self.connect().await?, request).await
        };
        let outcome = timeout(patience, attempts).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        outcome.map_err(|error| {
            let (cause, place) = (root(&error), &self.access.place);
            let cure = cause.downcast_ref::<rustls::Error>().map_or("check the URL, and that Consul runs", tls::cure);
            Fault::Unreachable(format!("cannot reach Consul at {place}: {cause}; {cure}"))
        })
    }
}
