//! `bypassctl explain`: the path that a container's `connect` would take, and why. The function that plans a real
//! `connect` decides, and no packet is sent but to look up a name.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bypassd_core::access::Host;
use bypassd_core::policy::{self, Connect, Local, Mode, Plan, Reason, Route, bare};
use bypassd_core::record::{Network, Record, Traps};
use bypassd_dbus::{Container, Error, Explanation, Node, Status};
use bypassd_ipc::protocol::intercept::Way;
use bypassd_sys::netns::NetNs;
use bypassd_sys::sockaddr::canonical;
use ipnet::IpNet;
use nix::net::if_::if_indextoname;

use super::lookup::lookup;
use super::model::{Model, no_such_container};
use super::run_blocking;
use crate::cluster::admin;
use crate::net::switched::PathKind;
use crate::net::view::View;
use crate::registry::{Namespace, processes};
use crate::shared::access::{Enforcement, Ruling};
use crate::shared::peers::table::NodeRoute;
use crate::supervisor::Context;

/// A container, with all that a blocking task needs to look into its network.
pub(super) struct Subject {
    pub(super) container: Container,
    pub(super) record: Record,
    netns_fds: Arc<[OwnedFd; 2]>,
    supervisors: Arc<Context>,
    host_seals: bool,
}

impl Subject {
    pub(super) fn find(model: &Model, name: &str) -> Result<Self, Error> {
        let (container, registry) = (model.container(name)?, model.registry());
        let copy = |found: &Namespace| Some((found.record().clone(), Arc::clone(found.netns_fds()?)));
        let (record, netns_fds) =
            registry.get(&container.owner).and_then(copy).ok_or_else(|| no_such_container(name))?;
        let supervisors = Arc::clone(registry.supervisors());
        Ok(Self { container, record, netns_fds, host_seals: supervisors.seal().problem().is_none(), supervisors })
    }

    pub(super) fn view(&self) -> io::Result<View> {
        let [own, podman] = &*self.netns_fds;
        let mut view = self.supervisors.view([own.try_clone()?, podman.try_clone()?])?;
        view.configure(&self.record, self.host_seals);
        Ok(view)
    }

    pub(super) fn max_mode(&self) -> Mode {
        self.record.container(&self.container.id).and_then(|entry| entry.mode).unwrap_or(Mode::HIGHEST)
    }

    pub(super) fn traps(&self) -> Traps {
        self.record.container(&self.container.id).map(|entry| entry.traps).unwrap_or_default()
    }

    pub(super) fn switched(&self, path: &str, source: IpAddr, text: String) -> Explanation {
        let mut attachments = self.record.attachments.iter();
        let through = attachments.find(|found| found.addresses.iter().any(|own| own.addr() == source));
        Explanation {
            switched: true,
            text,
            network: through.map(|attachment| attachment.network.name.clone()),
            source: Some(source.to_string()),
            way: Some(path.into()),
            ..Explanation::default()
        }
    }

    pub(super) fn enforcement(&self) -> Arc<Enforcement> {
        self.supervisors.enforcement().current()
    }

    pub(super) fn forbids_sockets(&self, view: &View) -> bool {
        self.supervisors.forbids_sockets(view)
    }

    fn unsupervised(&self) -> Explanation {
        let text =
            format!("the container is not supervised: {}", self.container.reason_text.as_deref().unwrap_or_default());
        Explanation { reason: self.container.reason.clone(), text, ..Explanation::default() }
    }

    /// The ruling against the name in `HOST:PORT`, if a policy keeps it from being looked up.
    fn refused_name(&self, text: &str) -> Option<Ruling> {
        let Ok(Host::Name(name)) = bare(text).rsplit_once(':')?.0.parse() else { return None };
        let is_local = name.ends_with(".internal") || name.ends_with(".dns.podman");
        let enforcement = self.enforcement();
        let subjects =
            enforcement.of(&self.record.owner).filter(|found| !is_local && found.container_addresses(&name).is_empty());
        Ruling::strictest(subjects.filter_map(|found| found.lookup(&name))).filter(Ruling::refuses)
    }

    /// Reads `HOST:PORT`, and gives the name too if it has one.
    async fn destination(&self, text: &str) -> Result<(SocketAddr, Option<String>), Error> {
        let text = bare(text);
        if let Ok(address) = text.parse() {
            return Ok((canonical(address), None));
        }
        let is_name = |name: &str| !name.contains([':', '/', '[', ' ']) && name.contains(char::is_alphabetic);
        let named = text.rsplit_once(':').filter(|(name, _)| is_name(name));
        let Some((name, port)) = named.and_then(|(name, port)| Some((name.to_owned(), port.parse().ok()?))) else {
            let forms = "such as db:5432, 192.0.2.7:443 or [2001:db8::7]:443";
            return Err(Error::InvalidArgument(format!("{text:?} is not HOST:PORT, {forms}")));
        };
        let (namespace, record, asked) = (Arc::clone(&self.netns_fds), self.record.clone(), name.clone());
        let id = self.container.id.clone();
        let find = move || {
            let process = processes::processes_of(&record, &id).next().ok_or(io::ErrorKind::NotFound)?;
            lookup(&NetNs::new(namespace[0].try_clone()?)?, process, &asked)
        };
        let found = run_blocking(&format!("look {name:?} up in {}", self.container.name), find).await?;
        let cure = "a container's name resolves only on a network that both are on";
        let unknown =
            || Error::InvalidArgument(format!("{name:?} does not resolve in {}; {cure}", self.container.name));
        Ok((canonical(SocketAddr::new(found.ok_or_else(unknown)?, port)), Some(name)))
    }
}

/// Adds what a policy says.
pub(super) fn ruled(found: Explanation, ruling: Option<Ruling>) -> Explanation {
    let Some(ruling) = ruling else { return found };
    let (policy, rule) = (format!("the policy on network {}", ruling.network), &ruling.rule);
    let found = match (ruling.allowed, ruling.audit) {
        (true, _) => Explanation { text: format!("{}; {policy} allows it ({rule})", found.text), ..found },
        (false, true) => {
            Explanation { text: format!("{}; {policy} only audits, and would refuse it ({rule})", found.text), ..found }
        }
        (false, false) => Explanation { text: format!("{policy} refuses it ({rule})"), ..unswitched(Reason::Policy) },
    };
    Explanation { rule: Some(ruling.rule), ..found }
}

pub(super) fn unswitched(why: Reason) -> Explanation {
    Explanation { reason: Some(why.name().into()), text: why.text().into(), ..Explanation::default() }
}

fn diverted(why: Reason) -> Explanation {
    let way = if why == Reason::Inspect { Way::Inspect } else { Way::ProxyRelay };
    Explanation { way: Some(way.name().into()), ..unswitched(why) }
}

/// One container's `connect`, with all that a blocking task needs to explain it.
struct Query {
    subject: Subject,
    to: SocketAddr,
    status: Status,
}

impl Query {
    fn answer(&self) -> io::Result<Explanation> {
        let Self { subject, to, .. } = self;
        let (mut view, to, max_mode) = (subject.view()?, *to, subject.max_mode());
        let connect = Connect {
            to,
            bound_address: None,
            bound_port: 0,
            max_mode,
            restricted: false,
            hides_peer: subject.traps().has_peer_name(),
        };
        let remote = policy::remote_network(&subject.record.attachments, to.ip());
        let (plan, ruling) = subject.supervisors.plan(&mut view, connect, true);
        let found = match plan {
            Plan::Divert(why, _) => Ok(diverted(why)),
            Plan::Proxy(_) if subject.container.reason_text.is_some() => Ok(diverted(Reason::Proxy)),
            _ if subject.container.reason_text.is_some() => Ok(subject.unsupervised()),
            Plan::Host(route) => self.through_host(PathKind::Host, route),
            Plan::HostPort(route) => {
                let text =
                    format!("it gets a sealed socket of the host's, to port {} of the host's loopback", to.port());
                Ok(Explanation { text, ..self.through_host(PathKind::HostPort(to), route)? })
            }
            Plan::Proxy(route) => {
                let text = "it gets a sealed socket of the host's, which goes through the network's proxy".into();
                Ok(subject.switched(PathKind::Proxy(to).name(), route.source, text))
            }
            Plan::Remote(route, node) => self.remote(route, &node, remote.map_or("", |network| &network.id)),
            Plan::Pair { source, .. } => Ok(self.pair(source).unwrap_or_else(|| unswitched(Reason::Unreadable))),
            Plan::Bridge(why) if remote.is_some_and(|network| self.has_tunnel(network)) => {
                let text = format!("{}; it is encrypted by WireGuard", why.text());
                Ok(Explanation { text, way: Some("tunnel".into()), ..unswitched(why) })
            }
            Plan::Bridge(why) | Plan::Refuse(_, why) if remote.is_some() => {
                let text = format!("{}; no tunnel leads there, so the connect fails", why.text());
                Ok(Explanation { text, ..unswitched(why) })
            }
            Plan::Bridge(why) | Plan::Refuse(_, why) => Ok(unswitched(why)),
        };
        found.map(|found| ruled(found, ruling))
    }

    fn has_tunnel(&self, network: &Network) -> bool {
        let route = self.subject.supervisors.peers().route_to(&network.id, self.to);
        network.options.mode == Mode::Multinode && route.is_some_and(|route| route.has_tunnel())
    }

    fn through_host(&self, path: PathKind, route: Route) -> io::Result<Explanation> {
        let interface = if_indextoname(route.interface)?.to_string_lossy().into_owned();
        let by = if route.pinned { "pinned to" } else { "which now leaves by" };
        let guard = match (self.subject.container.guard.as_deref(), &self.subject.container.guard_text) {
            (Some("pin"), Some(why)) => format!("not sealed: {why}"),
            _ => "sealed".into(),
        };
        let text = format!("it gets a socket of the host's ({guard}), {by} {interface}");
        Ok(Explanation { host_interface: Some(interface), ..self.subject.switched(path.name(), route.source, text) })
    }

    fn remote(&self, route: Route, node_route: &NodeRoute, network: &str) -> io::Result<Explanation> {
        let found = self.through_host(PathKind::Remote(self.to), route)?;
        let port = node_route.node.to_string();
        let node = self.status.nodes.iter().find(|node| node.network_id == network && node.address == port);
        if let Some(Node { name, address, .. }) = node.filter(|node| node.unreachable) {
            let cure = "let that TCP port through its firewall";
            let text = format!("node {name} is alive but does not answer at {address}, so the connect fails; {cure}");
            return Ok(Explanation { text, node: Some(name.clone()), ..unswitched(Reason::NoNode) });
        }
        let node = node.map_or("?", |node| &node.name).to_owned();
        let caveat = if node_route.listed { "" } else { "; no such endpoint is listed, so that node is asked first" };
        let tls = if node_route.tls().is_some() { ", under TLS" } else { "" };
        Ok(Explanation {
            text: format!("{}, to node {node} at {port}{tls}{caveat}", found.text),
            node: Some(node),
            ..found
        })
    }

    fn pair(&self, source: IpAddr) -> Option<Explanation> {
        let network = &self.subject.record.attachments.iter().find(|found| found.is_on_link(self.to.ip()))?.network;
        let found = self.status.networks.iter().find(|found| found.id == network.id)?;
        let joined = if found.local == Local::Sockmap.name() { ", which the sockmap helper joins" } else { "" };
        let notice = found.notice.as_ref().map(|notice| format!(" ({notice})")).unwrap_or_default();
        let text = format!("once the bridge has allowed it, both ends become a loopback pair{joined}{notice}");
        Some(self.subject.switched(&found.local, source, text))
    }
}

/// Pings the node that has this address, if one has, so that the status says whether it answers now.
async fn check_node(model: &Model, record: &Record, to: IpAddr) {
    let Some(network) = policy::remote_network(&record.attachments, to) else { return };
    let holds =
        |node: &Node| node.subnets.iter().any(|subnet| subnet.parse().is_ok_and(|net: IpNet| net.contains(&to)));
    let node = model.status().nodes.into_iter().find(|node| node.network_id == network.id && holds(node));
    if let Some((member, id)) = model.clusters().member(&network.id).zip(node.and_then(|node| node.id.parse().ok())) {
        admin::ping(&member, Some(id)).await;
    }
}

pub(crate) async fn explain(model: &Model, name: &str, to: &str) -> Result<Explanation, Error> {
    let subject = Subject::find(model, name)?;
    if let Some(ruling) = subject.refused_name(to) {
        return Ok(ruled(Explanation::default(), Some(ruling)));
    }
    let (to, name) = subject.destination(to).await?;
    model.check_sockmap_helper().await;
    check_node(model, &subject.record, to.ip()).await;
    let query = Query { subject, to, status: model.status() };
    let found = run_blocking("read the container's network", move || query.answer()).await?;
    let lookup = name.map(|name| format!("{name} is {}, and ", to.ip())).unwrap_or_default();
    Ok(Explanation { text: lookup + &found.text, address: Some(to.to_string()), ..found })
}
