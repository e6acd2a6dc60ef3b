//! HTTP requests to Consul, with credentials, a time limit and pooled connections.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bypassd_ipc::consul::{Access, Address};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Method, Request, Response};
use hyper_util::client::legacy::connect::capture_connection;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::TokioExecutor;
use tokio::time::timeout;

use super::connector::Connector;
use super::tls;
use crate::cluster::error::{Error, Result};

const MAX_BODY: usize = 128 << 20;
/// hyper never shrinks a connection's buffer, so a connection is not reused after an answer of this size.
const LARGE_BODY: usize = 64 << 10;
const MAX_IDLE: usize = 2;

type Body = Full<Bytes>;

pub(crate) struct Http {
    address: Address,
    headers: HeaderMap,
    connector: Connector,
    pooled: Client<Connector, Body>,
    /// Opens a new connection for each request.
    unpooled: Client<Connector, Body>,
}

/// The innermost error. `io::Error::source` skips the one that it wraps.
fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a (dyn std::error::Error + 'static) {
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    wrapped.map(|inner| inner as _).or(error.source()).map_or(error, root_cause)
}

async fn send(client: &Client<Connector, Body>, mut request: Request<Body>) -> io::Result<Response<Bytes>> {
    let connection = capture_connection(&mut request);
    let (head, body) = client.request(request).await.map_err(io::Error::other)?.into_parts();
    let body = Limited::new(body, MAX_BODY).collect().await.map_err(io::Error::other)?.to_bytes();
    if let Some(connection) = connection.connection_metadata().as_ref().filter(|_| body.len() >= LARGE_BODY) {
        connection.poison();
    }
    Ok(Response::from_parts(head, body))
}

impl Http {
    pub(crate) fn new(access: &Access) -> Result<Self> {
        let basic = access.basic.as_ref().map(|basic| format!("Basic {}", BASE64_STANDARD.encode(&basic.0)));
        let mut headers = HeaderMap::new();
        for (name, value) in [("authorization", basic.as_deref()), ("x-consul-token", access.token())] {
            let Some(value) = value else { continue };
            let wrong = |_| Error::Other("the token has a character that no token has; give the SecretID alone".into());
            headers.insert(name, HeaderValue::from_str(value).map_err(wrong)?);
        }
        let connector = Connector::new(access).map_err(Error::Other)?;
        let mut builder = Client::builder(TokioExecutor::new());
        let [pooled, unpooled] = [MAX_IDLE, 0]
            .map(|idle| builder.pool_idle_timeout(None).pool_max_idle_per_host(idle).build(connector.clone()));
        Ok(Self { address: access.address.clone(), headers, connector, pooled, unpooled })
    }

    pub(crate) fn source(&self) -> Option<IpAddr> {
        self.connector.source()
    }

    /// Sends a PUT if there is a body, or else a GET. The request may arrive twice.
    pub(crate) async fn call(
        &self,
        path: &str,
        body: Option<Vec<u8>>,
        time_limit: Duration,
    ) -> Result<Response<Bytes>> {
        // The connector ignores this URL: it supplies only the request's path and its `Host` header.
        let url = match &self.address {
            Address::Tcp { host, port, path: prefix, .. } => format!("http://{host}:{port}{prefix}/v1/{path}"),
            Address::Unix(_) => format!("http://localhost/v1/{path}"),
        };
        let request = Request::builder().method(if body.is_some() { Method::PUT } else { Method::GET });
        let request = request.uri(url).body(Full::from(body.unwrap_or_default()));
        let mut request = request.map_err(|error| Error::Other(format!("cannot ask Consul for {path}: {error}")))?;
        request.headers_mut().clone_from(&self.headers);
        let is_connect = |error: &io::Error| {
            error.get_ref().and_then(|inner| inner.downcast_ref()).is_some_and(legacy::Error::is_connect)
        };
        let attempts = async {
            match send(&self.pooled, request.clone()).await {
                // The server may close a pooled connection at any moment, and hyper retries only unsent requests.
                Err(error) if !is_connect(&error) => send(&self.unpooled, request).await,
                outcome => outcome,
            }
        };
        let outcome = timeout(time_limit, attempts).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        outcome.map_err(|error| {
            let cause = root_cause(&error);
            let hint = cause.downcast_ref().map_or("check the URL, and that Consul runs", tls::hint);
            Error::Unreachable(format!("cannot reach Consul at {}: {cause}; {hint}", self.address))
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::{UnixListener, UnixStream};

    use super::*;

    /// Answers with the connection's number. `large` pads the answer, and `close` hangs up on a reused connection.
    async fn serve(mut stream: UnixStream, number: usize) -> Option<()> {
        let (reader, mut writer) = stream.split();
        let (mut lines, mut reused) = (BufReader::new(reader).lines(), false);
        loop {
            let request = lines.next_line().await.ok()??;
            while !lines.next_line().await.ok()??.is_empty() {}
            if std::mem::replace(&mut reused, true) && request.starts_with("GET /v1/close ") {
                return None;
            }
            let length = if request.starts_with("GET /v1/large ") { LARGE_BODY } else { 1 };
            let answer =
                format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{number}{}", " ".repeat(length - 1));
            writer.write_all(answer.as_bytes()).await.ok()?;
        }
    }

    /// The number of the connection on which each request was answered.
    async fn connections(paths: &[&str]) -> String {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("consul");
        let listener = UnixListener::bind(&socket).unwrap();
        tokio::spawn(async move {
            for number in 1.. {
                tokio::spawn(serve(listener.accept().await.unwrap().0, number));
            }
        });
        let access = Access::from_env(Some(&format!("unix://{}", socket.display())), |_| None).unwrap();
        let (http, mut numbers) = (Http::new(&access).unwrap(), String::new());
        for path in paths {
            numbers.push(http.call(path, None, Duration::from_secs(60)).await.unwrap().body()[0].into());
            // hyper returns a connection to the pool from a task of its own.
            tokio::task::yield_now().await;
        }
        numbers
    }

    #[tokio::test]
    async fn a_connection_is_reused_until_it_has_carried_a_large_answer() {
        assert_eq!(connections(&["small", "small", "large", "small", "small"]).await, "11122");
    }

    #[tokio::test]
    async fn a_request_is_repeated_when_the_server_closes_a_pooled_connection() {
        assert_eq!(connections(&["small", "close"]).await, "12");
    }
}
