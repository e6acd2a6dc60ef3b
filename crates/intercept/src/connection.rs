//! One diverted connection, from its first bytes to its end.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bypassd_ipc::protocol::Answer;
use bypassd_ipc::protocol::intercept::{Carried, Job, News, Way};
use bypassd_stream::{End, Tcp, adopt, relay};
use bypassd_sys::{lock, tcp};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::rustls::Error;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::capture::Transcript;
use crate::hello::{Hello, Opening, Reader};
use crate::service::Service;
use crate::tls::{self, Asked, LEAVE_OUT};
use crate::{daemon, now_usec};

/// From its first byte on.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that leaves this soon, without a word, has most likely checked a pin after the handshake.
const AT_ONCE: Duration = Duration::from_millis(500);

/// With the cause and the cure, unless there is nothing to log.
type Failure = Option<String>;

pub(crate) struct Connection {
    job: Mutex<Job>,
    bytes: [AtomicU64; 2],
}

/// Gives the bytes that it has read, and the ClientHello if they are one.
async fn read_opening([client, server]: &[Arc<TcpStream>; 2]) -> Result<(Vec<u8>, Option<Hello>), Failure> {
    let mut firsts = [[0]; 2];
    let [of_client, of_server] = &mut firsts;
    tokio::select! {
        biased;
        _ = client.peek(of_client) => {}
        _ = server.peek(of_server) => return Ok((Vec::new(), None)),
    }
    let (mut reader, mut client) = (Reader::default(), Tcp::new(client, Vec::new()));
    let read = async {
        loop {
            // This takes all that `Tcp` has read.
            let mut more = Vec::with_capacity(64 << 10);
            match (client.read_buf(&mut more).await.map_err(|_| None)?, reader.read(&more)?) {
                (_, Some(Opening::Tls(hello))) => return Ok(Some(hello)),
                (0, _) | (_, Some(Opening::Plain)) => return Ok::<_, Failure>(None),
                _ => {}
            }
        }
    };
    let late = |_| format!("the ClientHello was not whole after {} s", HELLO_TIMEOUT.as_secs());
    let hello = timeout(HELLO_TIMEOUT, read).await.map_err(late)??;
    Ok((reader.into_bytes(), hello))
}

impl Connection {
    pub(crate) fn new(job: Job) -> Self {
        Self { job: job.into(), bytes: Default::default() }
    }

    fn job(&self) -> Job {
        lock(&self.job).clone()
    }

    fn bytes(&self) -> [u64; 2] {
        self.bytes.each_ref().map(|count| count.load(Relaxed))
    }

    pub(crate) fn describe(&self) -> Carried {
        Carried { job: self.job(), bytes: self.bytes() }
    }

    /// Has the daemon decide by the name in the ClientHello.
    async fn choose_way(&self, name: Option<String>) -> Result<Way, Failure> {
        lock(&self.job).name = name;
        let Some(Answer::Way(Some(way))) = daemon::tell(self.job(), News::Hello).await else { return Err(None) };
        lock(&self.job).way = way;
        Ok(way)
    }

    /// Gives the client's and the server's end, those on both sides of a monitor, and whether TLS has been opened.
    async fn open(
        &self,
        service: &Service,
        sockets: &[Arc<TcpStream>; 2],
        asked: &Arc<Asked>,
    ) -> Result<([End; 2], Option<[End; 2]>, bool), Failure> {
        let Job { mut way, ends, .. } = self.job();
        let (read, hello) = if way == Way::Inspect { read_opening(sockets).await? } else { Default::default() };
        if let Some(hello) = &hello {
            way = self.choose_way(hello.name.clone()).await?;
        }
        let streams = [Tcp::new(&sockets[0], read), Tcp::new(&sockets[1], Vec::new())];
        let crossing = match &service.monitor {
            Some(monitor) if way == Way::Inspect => Some(monitor.cross(ends).await?),
            _ => None,
        };
        let Some(Hello { name, protocols }) = hello.filter(|_| way == Way::Inspect) else {
            return Ok((streams.map(End::from), crossing, false));
        };
        let name = name.map_or(Ok(ends[1].ip().into()), ServerName::try_from).map_err(|error| error.to_string())?;
        let opener = service.opener()?;
        let late =
            |_| format!("the handshakes have taken over {} s; if that lasts, {LEAVE_OUT}", HANDSHAKE_TIMEOUT.as_secs());
        Ok((
            timeout(HANDSHAKE_TIMEOUT, opener.open(streams, (name, protocols), asked)).await.map_err(late)??,
            crossing,
            true,
        ))
    }

    async fn carry(&self, service: &Service, sockets: [Arc<TcpStream>; 2]) -> Result<(), Failure> {
        let asked = Arc::default();
        // The handshakes' large state is freed before the connection's long rest.
        let opened = Box::pin(self.open(service, &sockets, &asked)).await;
        let reset = |_: &_| sockets.iter().for_each(|socket| drop(tcp::reset_on_close(&**socket)));
        let (([client, server], crossing, is_tls), job, began) =
            (opened.inspect_err(reset)?, self.job(), Instant::now());
        let told = job.logged.then(|| tokio::spawn(daemon::tell(job.clone(), News::Opened)));
        let transcript = (job.way == Way::Inspect).then(|| Transcript::new(&service.captures, &job));
        let (cut, first_to_end) = (<[AtomicBool; 2]>::default(), Mutex::new(None));
        let observe = |direction: usize, bytes: &[u8]| {
            self.bytes[direction].fetch_add(bytes.len() as u64, Relaxed);
            transcript.as_ref().inspect(|transcript| transcript.add(direction, bytes));
            if bytes.is_empty() {
                lock(&first_to_end).get_or_insert(direction);
            }
        };
        let ended = match crossing {
            None => relay([client, server], &cut, observe).await,
            Some([entry, exit]) => {
                let (near, far) =
                    tokio::join!(relay([client, entry], &cut, observe), relay([exit, server], &cut, |_, _| ()));
                far.and(near)
            }
        };
        drop((sockets, transcript));
        if let Some(told) = told {
            let end = News::Closed { bytes: self.bytes(), at_usec: now_usec() };
            tokio::spawn(async move { (told.await, daemon::tell(job, end).await) });
        }
        // Under TLS 1.3, a server refuses a client only after the handshake.
        let is_alert = ended.is_err_and(|error| matches!(tls::cause(&error), Some(Error::AlertReceived(_))));
        match self.bytes() {
            [_, 0] if is_alert && asked.has_been() => Err(tls::wants_certificate().into()),
            [0, _] if is_tls && began.elapsed() < AT_ONCE && *lock(&first_to_end) != Some(1) => {
                Err(tls::distrusted().into())
            }
            _ => Ok(()),
        }
    }

    /// `sockets` lead to the client and to the server.
    pub(crate) async fn run(&self, service: &Service, sockets: [OwnedFd; 2]) {
        let [Ok(client), Ok(server)] = sockets.map(adopt) else { return };
        if let Err(Some(why)) = self.carry(service, [client, server]).await {
            tokio::spawn(daemon::tell(self.job(), News::Failed(why)));
        }
    }
}
