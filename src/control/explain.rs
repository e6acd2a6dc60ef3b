//! `bypassctl explain`: the path that a container's `connect` would take, and why. The function that plans a real
//! `connect` decides, but no packet is sent.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bypassd_core::policy::{self, Connect, Local, Mode, Plan, Reason, Route};
use bypassd_core::record::Record;
use bypassd_dbus::{Error, Explanation, Status};
use bypassd_sys::sockaddr::canonical;
use nix::net::if_::if_indextoname;

use super::model::{Model, no_such_container};
use super::run_blocking;
use crate::net::switched::PathKind;
use crate::registry::Namespace;
use crate::shared::peers::table::NodeRoute;
use crate::supervisor::Context;

fn destination(text: &str) -> Result<SocketAddr, Error> {
    text.trim().parse().map(canonical).map_err(|_| {
        Error::InvalidArgument(format!(
            "{text:?} is not ADDRESS:PORT, such as 192.0.2.7:443 or [2001:db8::7]:443; names are not looked up"
        ))
    })
}

fn unswitched(why: Reason) -> Explanation {
    Explanation { reason: Some(why.name().into()), text: why.text().into(), ..Explanation::default() }
}

/// One container's `connect`, with all that a blocking task needs to explain it.
struct Query {
    supervisors: Arc<Context>,
    record: Record,
    max_mode: Mode,
    hides_peer: bool,
    to: SocketAddr,
    status: Status,
    /// What guards the container's host sockets, in words.
    guard: String,
}

impl Query {
    fn answer(&self, [own, podman]: &[OwnedFd; 2]) -> io::Result<Explanation> {
        let mut view = self.supervisors.view([own.try_clone()?, podman.try_clone()?])?;
        view.configure(&self.record, self.status.seal_lack.is_none());
        let (to, max_mode) = (self.to, self.max_mode);
        let connect = Connect {
            to,
            bound_address: None,
            bound_port: 0,
            max_mode,
            restricted: false,
            hides_peer: self.hides_peer,
        };
        let remote = policy::remote_network(&self.record.attachments, to.ip());
        match self.supervisors.plan(&mut view, connect) {
            Plan::Host(route) => self.through_host(PathKind::Host, route),
            Plan::HostPort(route) => {
                let text =
                    format!("it gets a sealed socket of the host's, to port {} of the host's loopback", to.port());
                Ok(Explanation { text, ..self.through_host(PathKind::HostPort(to), route)? })
            }
            Plan::Remote(route, node) => self.remote(route, &node, remote.map_or("", |network| &network.id)),
            Plan::Pair { source, .. } => Ok(self.pair(source).unwrap_or_else(|| unswitched(Reason::Unreadable))),
            Plan::Bridge(why) | Plan::Refuse(_, why) if remote.is_some() => {
                let text = format!("{}; no bridge leads to other nodes, so the connect fails", why.text());
                Ok(Explanation { text, ..unswitched(why) })
            }
            Plan::Bridge(why) | Plan::Refuse(_, why) => Ok(unswitched(why)),
        }
    }

    fn switched(&self, path: &str, source: IpAddr, text: String) -> Explanation {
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

    fn through_host(&self, path: PathKind, route: Route) -> io::Result<Explanation> {
        let interface = if_indextoname(route.interface)?.to_string_lossy().into_owned();
        let by = if route.pinned { "pinned to" } else { "which now leaves by" };
        let text = format!("it gets a socket of the host's ({}), {by} {interface}", self.guard);
        Ok(Explanation { host_interface: Some(interface), ..self.switched(path.name(), route.source, text) })
    }

    fn remote(&self, route: Route, node_route: &NodeRoute, network: &str) -> io::Result<Explanation> {
        let found = self.through_host(PathKind::Remote(self.to), route)?;
        let port = node_route.node.to_string();
        let node = self.status.nodes.iter().find(|node| node.network_id == network && node.address == port);
        let node = node.map_or("?", |node| &node.name).to_owned();
        let caveat = if node_route.listed { "" } else { "; no such endpoint is listed, so that node is asked first" };
        Ok(Explanation { text: format!("{}, to node {node} at {port}{caveat}", found.text), node: Some(node), ..found })
    }

    fn pair(&self, source: IpAddr) -> Option<Explanation> {
        let network = &self.record.attachments.iter().find(|found| found.is_on_link(self.to.ip()))?.network;
        let found = self.status.networks.iter().find(|found| found.id == network.id)?;
        let joined = if found.local == Local::Sockmap.name() { ", which the sockmap helper joins" } else { "" };
        let notice = found.notice.as_ref().map(|notice| format!(" ({notice})")).unwrap_or_default();
        let text = format!("once the bridge has allowed it, both ends become a loopback pair{joined}{notice}");
        Some(self.switched(&found.local, source, text))
    }
}

pub(crate) async fn explain(model: &Model, name: &str, to: &str) -> Result<Explanation, Error> {
    let (to, container) = (destination(to)?, model.container(name)?);
    if let Some(why) = container.reason_text {
        let text = format!("the container is not supervised: {why}");
        return Ok(Explanation { reason: container.reason, text, ..Explanation::default() });
    }
    let copy = |found: &Namespace| Some((found.record().clone(), Arc::clone(found.netns_fds()?)));
    let found = model.registry().get(&container.owner).and_then(copy);
    let (record, netns_fds) = found.ok_or_else(|| no_such_container(name))?;
    let max_mode = record.container(&container.id).and_then(|container| container.mode).unwrap_or(Mode::HIGHEST);
    let hides_peer = record.container(&container.id).is_some_and(|container| container.traps.has_peer_name());
    model.check_sockmap_helper().await;
    let guard = match (container.guard.as_deref(), container.guard_text) {
        (Some("pin"), Some(why)) => format!("not sealed: {why}"),
        _ => "sealed".into(),
    };
    let supervisors = Arc::clone(model.registry().supervisors());
    let query = Query { supervisors, record, max_mode, hides_peer, to, status: model.status(), guard };
    run_blocking("read the container's network", move || query.answer(&netns_fds)).await
}
