//! Asks a container's name servers, from Podman's namespace.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use bypassd_core::access::dns::{Answer, Question};
use bypassd_core::nftables::policy::DNS_PORT;
use bypassd_core::ports::Transport;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::time::timeout;

use super::sockets::Sockets;
use crate::shared::peers::Id;

/// For each server. A client gives up on us after five seconds.
const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_SERVERS: usize = 3;

pub(super) async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub(super) async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

pub(super) struct Upstream(pub(super) Rc<Sockets>);

impl Upstream {
    /// Each query has a new socket, and so a random port.
    async fn ask_one(&self, server: SocketAddr, question: &Question) -> io::Result<Answer> {
        let socket = |transport| self.0.take(transport, server.is_ipv6());
        let (id, udp, mut reply) =
            (Id::random().0 as u16, UdpSocket::from_std(socket(Transport::Udp)?.into())?, vec![0; 4096]);
        udp.connect(server).await?;
        udp.send(&question.upstream(id)).await?;
        loop {
            let size = udp.recv(&mut reply).await?;
            match question.answer(id, &reply[..size]) {
                Some(answer) if answer.is_truncated() => break,
                Some(answer) => return Ok(answer),
                None => {}
            }
        }
        let mut stream = TcpSocket::from_std_stream(socket(Transport::Tcp)?.into()).connect(server).await?;
        write_message(&mut stream, &question.upstream(id)).await?;
        question.answer(id, &read_message(&mut stream).await?).ok_or(io::ErrorKind::InvalidData.into())
    }

    pub(super) async fn ask(&self, servers: &[IpAddr], question: &Question) -> Option<Answer> {
        let limit = TIMEOUT / servers.len().clamp(1, 2) as u32;
        for &server in servers.iter().take(MAX_SERVERS) {
            if let Ok(Ok(answer)) = timeout(limit, self.ask_one((server, DNS_PORT).into(), question)).await {
                return Some(answer);
            }
        }
        None
    }
}
