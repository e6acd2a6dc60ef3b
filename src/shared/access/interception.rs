//! Which connections go through a network's proxy, and which are inspected.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bypassd_core::access::{Peer, PeerName, Selection, parse_rules};
use bypassd_core::policy::{Reason, Route};
use bypassd_core::ports::Transport;
use bypassd_core::proxy::{Credentials, Destination, Handshake, Proxy, Scheme};
use bypassd_core::record::Network;
use bypassd_intercept::secrets::Secrets;
use bypassd_ipc::protocol::intercept::Way;
use parking_lot::Mutex;

use super::subject::{opening, plain_name};
use super::tunnel::{LastTunnel, Tunnel};
use super::{Ruling, Subject, Target};

const MAX_ANNOUNCED: usize = 4096;

/// What a supervisor knows of a connection whose first packet is about to reach the filter.
#[derive(Clone, Copy, Default)]
pub(crate) struct Announced {
    pub(crate) row: usize,
    pub(crate) program: Option<(u32, [u8; 16])>,
    /// If the container could have had a host socket.
    pub(crate) route: Option<Route>,
}

pub(crate) struct Interception {
    pub(crate) proxy: Option<Proxy>,
    credentials: Option<Credentials>,
    inspected: Selection,
    last_tunnel: Mutex<Option<LastTunnel>>,
    /// By the container's namespace and the destination.
    announced: Mutex<HashMap<(u64, SocketAddr), Announced>>,
}

impl Interception {
    pub(crate) fn new(Network { id, name, options, .. }: &Network) -> Self {
        let secrets = Secrets::load(id).inspect_err(|error| tracing::warn!("network {name}: {error}"));
        let literal = options.proxy.as_ref().and_then(|proxy| Some(SocketAddr::new(proxy.address()?, proxy.port)));
        Self {
            proxy: options.proxy.clone(),
            credentials: secrets.ok().and_then(|secrets| secrets.credentials),
            inspected: Selection::new(parse_rules(options.inspect.as_deref().unwrap_or_default()).flatten().collect()),
            last_tunnel: literal.map(|proxy| LastTunnel { proxy, took: Duration::ZERO }).into(),
            announced: Mutex::default(),
        }
    }

    /// `None` until the proxy's name has been looked up.
    pub(crate) fn last_tunnel(&self) -> Option<LastTunnel> {
        *self.last_tunnel.lock()
    }

    pub(crate) fn note_tunnel(&self, proxy: SocketAddr, tunnel: &Tunnel) {
        *self.last_tunnel.lock() = Some(LastTunnel { proxy, took: tunnel.began.elapsed() });
    }
}

impl<'a> Subject<'a> {
    pub(crate) fn interception(self) -> Option<&'a Interception> {
        self.network.interception.as_deref()
    }

    /// The network's own containers and its `host_ports` are reached directly.
    fn interception_of(self, to: SocketAddr) -> Option<&'a Interception> {
        let is_host = self.network.host_alias == Some(to.ip());
        let is_host_port = is_host && self.member.attachment.network.options.host_ports.contains(&to.port());
        self.interception().filter(|_| !is_host_port && !self.is_container(to.ip()))
    }

    fn is_inspected(self, to: SocketAddr, names: &[PeerName]) -> bool {
        let peer =
            Peer { address: to.ip(), names, transport: Some(Transport::Tcp), port: to.port(), is_neighbour: false };
        self.interception_of(to).is_some_and(|found| found.inspected.covers(peer))
    }

    /// Why a TCP connection cannot go straight to its server.
    pub(crate) fn diversion(self, to: SocketAddr) -> Option<Reason> {
        let by_proxy = self.interception_of(to)?.proxy.as_ref().map(|_| Reason::Proxy);
        self.is_inspected(to, &self.names(to.ip(), false)).then_some(Reason::Inspect).or(by_proxy)
    }

    /// A refusal that no audit lifts. `why` gives the cause and the cure.
    pub(crate) fn refusal(self, reason: Reason, name: Option<String>, why: impl Into<String>) -> Ruling {
        let network = self.member.attachment.network.name.clone();
        Ruling { allowed: false, audit: false, reason, network, rule: why.into(), name, suggestion: None }
    }

    /// Refuses what a proxy cannot carry.
    pub(super) fn past_proxy(self, to: Target) -> Option<Ruling> {
        let server = (to.address, to.port).into();
        self.interception_of(server)?.proxy.as_ref().filter(|_| to.transport != Some(Transport::Tcp))?;
        Some(self.refusal(Reason::Proxy, self.looked_up(server), "only TCP goes through a proxy"))
    }

    /// The last name that has been looked up for the address, of those by which the policy allows the connection.
    pub(crate) fn looked_up(self, to: SocketAddr) -> Option<String> {
        let names = self.network.lookups.names(to.ip()).into_iter().rev();
        let mut plain = names.filter(|name| name.opens && plain_name(&name.name).is_some());
        plain
            .find(|name| !self.by_name(to, &name.name).is_some_and(|ruling| ruling.refuses()))
            .map(|name| name.name.into())
    }

    /// The proxy's handshake for a connection, if there is a proxy.
    pub(crate) fn tunnel(self, address: SocketAddr) -> Option<Tunnel> {
        let (found, to) = (self.interception()?, Destination { address, name: self.looked_up(address) });
        Some(Tunnel::new(Handshake::new(found.proxy.as_ref()?.scheme, found.credentials.clone(), to)))
    }

    pub(crate) fn proxy_refusal(self, to: SocketAddr, why: impl std::fmt::Display) -> Ruling {
        let proxy = self.interception().and_then(|found| found.proxy.as_ref()).map(Proxy::to_string);
        self.refusal(Reason::Proxy, self.looked_up(to), format!("{} gives no tunnel: {why}", proxy.unwrap_or_default()))
    }

    /// Under `socks5h`, the made-up address that stands for a name, if the name can have one.
    pub(crate) fn stand_in(self, name: &str) -> Option<Option<IpAddr>> {
        self.interception()?.proxy.as_ref().filter(|proxy| proxy.scheme == Scheme::Socks5h)?;
        // The proxy would take these for its own host's loopback.
        let is_plain = plain_name(name).is_some() && name.rsplit('.').next() != Some("localhost");
        let ipv6 = self.member.addresses().all(|own| own.is_ipv6());
        Some(is_plain.then(|| self.network.lookups.stand_in(name, ipv6)))
    }

    /// Decides on an inspected address by the name in a ClientHello. Another site there is passed on unseen, if the
    /// container has looked it up. There is a ruling if the connection is refused, or an audit would refuse it.
    pub(crate) fn hello(self, to: SocketAddr, name: Option<&str>) -> (Way, Option<Ruling>) {
        let (named, ruling) = (Vec::from_iter(name.map(opening)), name.and_then(|name| self.by_name(to, name)));
        if self.is_inspected(to, &named) {
            return (Way::Inspect, ruling);
        }
        let known = self.network.lookups.names(to.ip());
        let stranger = (!named.iter().any(|name| known.contains(name))).then(|| {
            let why = "the ClientHello names no server that was looked up at this address; add the address to inspect";
            self.refusal(Reason::Inspect, name.map(String::from), why)
        });
        let way =
            if self.interception().is_some_and(|found| found.proxy.is_some()) { Way::ProxyRelay } else { Way::Relay };
        (way, Ruling::strictest(ruling.into_iter().chain(stranger)))
    }

    pub(crate) fn announce(self, to: SocketAddr, announced: Announced) {
        let Some(mut all) = self.interception().map(|found| found.announced.lock()) else { return };
        if all.len() == MAX_ANNOUNCED {
            all.clear();
        }
        all.insert((self.member.netns_inode, to), announced);
    }

    /// What the container's last `connect` to this address has announced. Several may be under way.
    pub(crate) fn announced(self, to: SocketAddr) -> Announced {
        let find = |found: &Interception| found.announced.lock().get(&(self.member.netns_inode, to)).copied();
        self.interception().and_then(find).unwrap_or_default()
    }
}
