//! One container on one network, and the decisions on its connections and lookups.

use std::net::{IpAddr, SocketAddr};

use bypassd_core::access::dns::Answer;
use bypassd_core::access::{Host, Peer, PeerName, Policy, Rule, Verdict, is_private};
use bypassd_core::policy::Reason;
use bypassd_core::ports::Transport;

use super::{Enforcement, Member, PolicyNetwork, Ruling};

const HOST_NAMES: [&str; 2] = ["host.containers.internal", "host.docker.internal"];

/// The other end of a connection, with the server's port. Its address is never IPv4-mapped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub(crate) address: IpAddr,
    pub(crate) transport: Option<Transport>,
    pub(crate) port: u16,
}

impl Target {
    pub(crate) fn server(transport: Option<Transport>, to: SocketAddr) -> Self {
        Self { address: to.ip(), transport, port: to.port() }
    }

    /// `ends` are the container's and the client's.
    pub(crate) fn client(transport: Transport, [own, client]: [SocketAddr; 2]) -> Self {
        Self { address: client.ip(), transport: Some(transport), port: own.port() }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub(super) all: &'a Enforcement,
    pub(crate) network: &'a PolicyNetwork,
    pub(crate) member: &'a Member,
}

pub(super) fn opening(name: &str) -> PeerName {
    PeerName { name: name.to_ascii_lowercase().into(), opens: true }
}

impl<'a> Subject<'a> {
    /// The network's policy comes first.
    fn policies(self) -> impl Iterator<Item = &'a Policy> {
        [&*self.network.policy].into_iter().chain(&self.member.narrowing)
    }

    /// Whether its connections of this direction need a decision.
    pub(crate) fn has_rules(self, inbound: bool) -> bool {
        self.intercepts(inbound) || self.policies().any(|policy| policy.has_rules(inbound))
    }

    pub(crate) fn enforces(self, inbound: bool) -> bool {
        self.intercepts(inbound) || (self.has_rules(inbound) && !self.network.policy.audit)
    }

    fn intercepts(self, inbound: bool) -> bool {
        !inbound && self.network.interception.is_some()
    }

    fn network_id(self) -> &'a str {
        &self.member.attachment.network.id
    }

    /// Whether the address is for a container of this network on this host.
    pub(crate) fn is_neighbour(self, address: IpAddr) -> bool {
        self.member.attachment.is_on_link(address) && !self.member.attachment.gateways.contains(&address)
    }

    fn is_remote(self, address: IpAddr) -> bool {
        let attachment = &self.member.attachment;
        attachment.network.options.spans(address) && !attachment.is_on_link(address)
    }

    pub(crate) fn neighbour(self, address: IpAddr) -> Option<Self> {
        self.all.with_address(self.network.podman, address).filter(|_| self.is_neighbour(address))
    }

    /// The names of the network's container that has this address, on any host.
    pub(crate) fn container_names(self, address: IpAddr) -> Vec<PeerName> {
        match self.is_remote(address) {
            true => self.all.peers.names_at(self.network_id(), address).iter().map(|name| opening(name)).collect(),
            false => self.neighbour(address).map(|found| found.member.names.clone()).unwrap_or_default(),
        }
    }

    /// The addresses of the containers with this name, on this network or on another of the namespace's that is here.
    pub(crate) fn container_addresses(self, name: &str) -> Vec<IpAddr> {
        let on = |subject: Self| {
            let named =
                subject.network.members.iter().filter(|member| member.names.iter().any(|own| *own.name == *name));
            named
                .flat_map(Member::addresses)
                .chain(self.all.peers.addresses_of(subject.network_id(), name))
                .collect::<Vec<_>>()
        };
        self.all.of(&self.member.owner).flat_map(on).collect()
    }

    /// With `explains`, there is a ruling also where a rule allows. `wanted` is the rule that would.
    fn rule_on(
        self,
        judge: impl Fn(&'a Policy) -> Verdict<'a>,
        explains: bool,
        (name, wanted): (Option<&str>, impl Fn() -> Option<Rule>),
    ) -> Option<Ruling> {
        let verdicts = self.policies().map(judge).enumerate().filter(|(_, verdict)| verdict.by.is_some());
        let (index, verdict) =
            verdicts.min_by_key(|(_, verdict)| verdict.allowed).filter(|found| explains || !found.1.allowed)?;
        Some(Ruling {
            allowed: verdict.allowed,
            audit: self.network.policy.audit,
            reason: Reason::Policy,
            network: self.member.attachment.network.name.clone(),
            rule: Ruling::describe(verdict, index > 0)?,
            name: name.map(String::from),
            suggestion: matches!((index, verdict.by), (0, Some((_, None))))
                .then(wanted)
                .flatten()
                .map(|rule| rule.to_string()),
        })
    }

    pub(super) fn is_container(self, address: IpAddr) -> bool {
        self.is_neighbour(address) || self.is_remote(address)
    }

    /// The names of a peer, the newest first.
    pub(super) fn names(self, address: IpAddr, inbound: bool) -> Vec<PeerName> {
        match inbound || self.is_container(address) {
            true => self.container_names(address),
            false if self.network.host_alias == Some(address) => HOST_NAMES.map(opening).into(),
            false => self.network.lookups.names(address).into_iter().rev().collect(),
        }
    }

    fn judge(self, inbound: bool, target: Target, explains: bool) -> Option<Ruling> {
        self.judge_as(inbound, target, &self.names(target.address, inbound), explains)
    }

    /// Decides on a TCP connection as if its address had no other name.
    pub(super) fn by_name(self, to: SocketAddr, name: &str) -> Option<Ruling> {
        self.judge_as(false, Target::server(Some(Transport::Tcp), to), &[opening(name)], false)
    }

    fn judge_as(self, inbound: bool, target: Target, names: &[PeerName], explains: bool) -> Option<Ruling> {
        let Target { address, transport, port } = target;
        let is_neighbour = if inbound { self.is_neighbour(address) } else { self.is_container(address) };
        let peer = Peer { address, names, transport, port, is_neighbour };
        let wanted = || {
            let named = names.first().filter(|name| name.opens).and_then(|name| plain_name(&name.name));
            let ports = transport.filter(|_| port != 0).map(|_| (port, port));
            Some(Rule { host: named.unwrap_or(Host::Range(address.into())), transport, ports, until: None })
        };
        self.rule_on(|policy| policy.judge(inbound, peer), explains, (names.first().map(|name| &*name.name), wanted))
    }

    /// Decides on a connection of this container's. To a neighbour, that one's rules for clients count too.
    pub(crate) fn outbound(self, to: Target, explains: bool) -> Option<Ruling> {
        let theirs = self.neighbour(to.address).and_then(|server| {
            let address = self.member.addresses().find(|own| own.is_ipv4() == to.address.is_ipv4())?;
            let ruling = server.inbound(Target { address, ..to }, explains)?;
            let name = server.member.names.first().map(|name| name.name.to_string());
            Some(Ruling { name, suggestion: None, ..ruling })
        });
        Ruling::strictest(self.judge(false, to, explains).into_iter().chain(theirs).chain(self.past_proxy(to)))
    }

    pub(crate) fn inbound(self, client: Target, explains: bool) -> Option<Ruling> {
        self.judge(true, client, explains)
    }

    /// Whether some connection from or to this container, with one of the network's, may be refused.
    pub(crate) fn limits_neighbours(self) -> bool {
        let may_refuse = |policy: &Policy, peer| policy.may_refuse(false, peer) || policy.may_refuse(true, peer);
        let mut peers = self.network.members.iter().flat_map(|other| {
            other.addresses().map(|address| Peer {
                address,
                names: &other.names,
                transport: None,
                port: 0,
                is_neighbour: true,
            })
        });
        // The network's policy is the same for every member.
        let skipped = usize::from(!std::ptr::eq(self.member, &self.network.members[0]));
        peers.any(|peer| self.policies().skip(skipped).any(|policy| may_refuse(policy, peer)))
    }

    /// Decides whether a name may be looked up.
    pub(crate) fn lookup(self, name: &str) -> Option<Ruling> {
        let wanted = || Some(Rule { host: plain_name(name)?, transport: None, ports: None, until: None });
        self.rule_on(|policy| policy.judge_name(name), false, (Some(name), wanted))
    }

    /// A name is also refused if it is an alias of one that is denied.
    pub(crate) fn aliases(self, name: &str, answer: &Answer) -> Option<Ruling> {
        let judge = |policy: &'a Policy| {
            let denied = answer.aliases.iter().find(|alias| policy.denies_name(alias).is_some());
            denied.map_or(Verdict { allowed: true, by: None }, |alias| policy.judge_name(alias))
        };
        self.rule_on(judge, false, (Some(name), || None))
    }

    /// Notes the answer's addresses. Anybody can point a name of theirs at a private one, so a rule for the name opens
    /// that only if the user has chosen the name server.
    pub(crate) fn bind(self, name: &str, answer: &Answer) {
        // Another name of the address, which is denied by now, must not keep this one from working.
        let is_stale = |old: &str| old != name && self.network.policy.denies_name(old).is_some();
        for &address in &answer.addresses {
            let opens = self.member.attachment.trusts_name_servers || !is_private(address);
            let aliases = answer.aliases.iter().map(|alias| (&**alias, false));
            for (name, opens) in aliases.chain([(name, opens)]) {
                self.network.lookups.bind(address, PeerName { name: name.into(), opens }, is_stale);
            }
        }
    }
}

/// `None` for a name that a rule would read as something else, such as `public`.
pub(super) fn plain_name(name: &str) -> Option<Host> {
    name.parse().ok().filter(|host| matches!(host, Host::Name(_)))
}
