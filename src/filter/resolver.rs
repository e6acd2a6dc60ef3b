//! The resolver to which a policy's tables send every query. It answers for containers' names itself, asks upstream
//! only for allowed ones, and notes an answer's addresses before it replies.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use bypassd_core::access::dns::{Question, ResponseCode};
use bypassd_core::access::packet::Flow;
use bypassd_sys::sockaddr::canonical;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::accept;
use super::refusals::Refusals;
use super::shares::Shares;
use super::sockets::Sockets;
use super::upstream::{Upstream, read_message, write_message};
use crate::shared::access::{Ruling, SharedEnforcement, Subject};

/// Podman's domain for containers.
const DOMAIN: &str = ".dns.podman";
/// The queries and TCP connections of one address that are served at once. More are dropped.
const MAX_AT_ONCE: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Resolver {
    podman: u64,
    enforcement: SharedEnforcement,
    refusals: Rc<Refusals>,
    upstream: Upstream,
    shares: Shares,
}

/// The reply, if the question is about a container.
fn local_reply(subject: Subject<'_>, question: &Question, is_stream: bool) -> Option<Vec<u8>> {
    let unknown = || question.fail(ResponseCode::NXDomain);
    if let Some(address) = question.reversed() {
        let name = subject.container_names(address).into_iter().next();
        let is_ours = subject.member.attachment.is_on_link(address);
        return name.map(|name| question.reply_with_name(&name.name)).or_else(|| is_ours.then(unknown));
    }
    let qualified = question.name.strip_suffix(DOMAIN);
    match &subject.container_addresses(qualified.unwrap_or(&question.name))[..] {
        [] => qualified.map(|_| unknown()),
        addresses => Some(question.reply_with(addresses, is_stream)),
    }
}

impl Resolver {
    pub(super) fn new(
        podman: u64,
        enforcement: SharedEnforcement,
        refusals: Rc<Refusals>,
        sockets: Rc<Sockets>,
    ) -> Rc<Self> {
        Rc::new(Self { podman, enforcement, refusals, upstream: Upstream(sockets), shares: Shares::new(MAX_AT_ONCE) })
    }

    /// `None` for a stranger, and for a container that has too much under way.
    fn admit(&self, client: IpAddr) -> Option<OwnedSemaphorePermit> {
        self.enforcement.current().with_address(self.podman, client)?;
        self.shares.admit(client)
    }

    /// Gives whether the lookup is refused.
    async fn object(&self, subject: Subject<'_>, ruling: Ruling, flow: Flow) -> bool {
        let refuses = ruling.refuses();
        if let Some(logging) = self.refusals.note(subject.member, ruling, (flow, false), "dns".into()) {
            logging.await;
        }
        refuses
    }

    async fn answer(&self, client: SocketAddr, query: &[u8], is_stream: bool) -> Option<Vec<u8>> {
        let (all, question) = (self.enforcement.current(), Question::parse(query)?);
        let subject = all.with_address(self.podman, client.ip())?;
        let protocol = if is_stream { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP } as u8;
        let (flow, refusal) = (Flow { protocol, from: client, to: client }, || question.fail(ResponseCode::NXDomain));
        if let Some(reply) = local_reply(subject, &question, is_stream) {
            return Some(reply);
        }
        let mut ruling = subject.lookup(&question.name);
        if let Some(ruling) = ruling.take_if(|ruling| ruling.refuses()) {
            return self.object(subject, ruling, flow).await.then(refusal);
        }
        if let Some(address) = subject.stand_in(&question.name) {
            return Some(address.map_or_else(refusal, |address| question.reply_with(&[address], is_stream)));
        }
        let attachment = &subject.member.attachment;
        let servers = if attachment.name_servers.is_empty() { &attachment.gateways } else { &attachment.name_servers };
        let Some(answer) = self.upstream.ask(servers, &question).await else {
            return Some(question.fail(ResponseCode::ServFail));
        };
        // An audit leaves out the names that lead nowhere, such as those made up from a search list.
        let ruling =
            ruling.filter(|_| !answer.addresses.is_empty()).or_else(|| subject.aliases(&question.name, &answer));
        if let Some(ruling) = ruling
            && self.object(subject, ruling, flow).await
        {
            return Some(refusal());
        }
        subject.bind(&question.name, &answer);
        Some(question.relay(answer, is_stream))
    }

    pub(super) async fn serve_datagrams(self: Rc<Self>, socket: std::net::UdpSocket) -> io::Result<()> {
        let (socket, mut buffer) = (Rc::new(UdpSocket::from_std(socket)?), [0; 1500]);
        loop {
            let Ok((size, sender)) = socket.recv_from(&mut buffer).await else { continue };
            let Some(permit) = self.admit(sender.ip().to_canonical()) else { continue };
            let (resolver, socket, query) = (Rc::clone(&self), Rc::clone(&socket), buffer[..size].to_vec());
            spawn_local(async move {
                let (reply, _permit) = (resolver.answer(canonical(sender), &query, false).await?, permit);
                socket.send_to(&reply, sender).await.ok()
            });
        }
    }

    async fn serve_stream(&self, mut stream: TcpStream, client: SocketAddr) -> Option<()> {
        loop {
            let query = timeout(IDLE_TIMEOUT, read_message(&mut stream)).await.ok()?.ok()?;
            let reply = self.answer(client, &query, true).await?;
            timeout(IDLE_TIMEOUT, write_message(&mut stream, &reply)).await.ok()?.ok()?;
        }
    }

    pub(super) async fn serve_streams(self: Rc<Self>, listener: std::net::TcpListener) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        loop {
            let (stream, client) = accept(&listener).await;
            let Some(permit) = self.admit(client.ip().to_canonical()) else { continue };
            let resolver = Rc::clone(&self);
            spawn_local(async move { (resolver.serve_stream(stream, canonical(client)).await, permit) });
        }
    }
}
