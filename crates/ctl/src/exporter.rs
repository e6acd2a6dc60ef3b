//! `bypassd-metrics.service`, which serves the metrics over HTTP on the socket that systemd passes.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

use crate::metrics;

/// After this long with no client it ends, until systemd has another.
const IDLE: Duration = Duration::from_secs(300);
/// The time for one request and its answer.
const TIMEOUT: Duration = Duration::from_secs(30);
/// More wait in the socket's queue.
const MAX_CLIENTS: usize = 8;

async fn answer(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    let (status, text) = match request.uri().path() {
        "/metrics" => match spawn_blocking(metrics::collect).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")),
        },
        _ => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into()),
    };
    let response = Response::builder().status(status).header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
    Ok(response.body(text).unwrap_or_default())
}

pub(crate) fn serve() -> Result<()> {
    ensure!(std::env::var_os("LISTEN_FDS").is_some(), "run `systemctl --user start bypassd-metrics.socket`");
    let listener = std::net::TcpListener::from(bypassd_sys::passing::inherited(3).context("systemd passed no socket")?);
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (listener, mut clients) = (TcpListener::from_std(listener)?, JoinSet::new());
        while let Ok(accepted) = timeout(IDLE, listener.accept()).await {
            let Ok((stream, _)) = accepted else { continue };
            let served =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service_fn(answer));
            clients.spawn(timeout(TIMEOUT, served));
            if clients.len() >= MAX_CLIENTS {
                clients.join_next().await;
            }
        }
        Ok(())
    })
}
