//! What a `connect` would meet. The same view and policy decide as for a real one, but no packet is sent.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use bypassd_dbus::{Error, Explanation, Status};
use nix::net::if_::if_indextoname;

use super::connections::aside;
use super::model::{Model, no_such_container};
use crate::cluster;
use crate::policy::{self, Local, Mode, Reason, Route, Verdict};
use crate::ports::inbox;
use crate::state::Record;
use crate::switched::Way;
use crate::sys::sockaddr::canonical;
use crate::view::View;

fn destination(text: &str) -> Result<SocketAddr, Error> {
    text.trim().parse().map(canonical).map_err(|_| {
        Error::InvalidArgument(format!(
            "{text:?} is not ADDRESS:PORT, such as 192.0.2.7:443 or [2001:db8::7]:443; names are not looked up"
        ))
    })
}

fn left(why: Reason) -> Explanation {
    Explanation { reason: Some(why.name().into()), text: why.text().into(), ..Explanation::default() }
}

/// One container's question, with all that a blocking task needs to answer it.
struct Question {
    record: Record,
    cap: Mode,
    to: SocketAddr,
    status: Status,
    /// What guards its host sockets, in words.
    guard: String,
}

impl Question {
    fn answer(&self, [own, podman]: &[OwnedFd; 2]) -> io::Result<Explanation> {
        if let Some(why) = policy::by_address(self.to.ip()) {
            return Ok(left(why));
        }
        let mut view = View::open(own.try_clone()?, podman.try_clone()?)?;
        view.configure(&self.record, self.status.seal_lack.is_none());
        if let Some(network) = view.cluster_of(self.to.ip()).map(|network| network.id.clone()) {
            let found = self.remote(&mut view, &network)?;
            let text = format!("{}; no bridge leads to other nodes, so the connect fails", found.text);
            return Ok(if found.switched { found } else { Explanation { text, ..found } });
        }
        if let Some(network) = view.pairing_with(self.to.ip()).map(|network| network.id.clone()) {
            return Ok(self.neighbour(&mut view, &network).unwrap_or_else(left));
        }
        match view.outbound(self.cap, self.to, None) {
            Verdict::Leave(why) => Ok(left(why)),
            Verdict::Switch(route) => self.through_host(Way::Host, route),
        }
    }

    fn switched(&self, way: &str, source: IpAddr, text: String) -> Explanation {
        let mut attachments = self.record.attachments.iter();
        let through = attachments.find(|found| found.addresses.iter().any(|own| own.addr() == source));
        Explanation {
            switched: true,
            text,
            network: through.map(|attachment| attachment.network.name.clone()),
            source: Some(source.to_string()),
            way: Some(way.into()),
            ..Explanation::default()
        }
    }

    fn through_host(&self, way: Way, route: Route) -> io::Result<Explanation> {
        let interface = if_indextoname(route.interface)?.to_string_lossy().into_owned();
        let by = if route.pinned { "pinned to" } else { "which now leaves by" };
        let text = format!("it gets a socket of the host's ({}), {by} {interface}", self.guard);
        Ok(Explanation { host_interface: Some(interface), ..self.switched(way.name(), route.source, text) })
    }

    fn remote(&self, view: &mut View, network: &str) -> io::Result<Explanation> {
        let way = match cluster::way_to(network, self.to) {
            Ok(way) => way,
            Err(why) => return Ok(left(why)),
        };
        let found = match view.remote(self.cap, 0, self.to, way.node.ip(), None) {
            Verdict::Leave(why) => return Ok(left(why)),
            Verdict::Switch(route) => self.through_host(Way::Remote(self.to), route)?,
        };
        let port = way.node.to_string();
        let node = self.status.nodes.iter().find(|node| node.network_id == network && node.address == port);
        let node = node.map_or("?", |node| &node.name).to_owned();
        let doubt = if way.listed { "" } else { "; no such endpoint is listed, so that node is asked first" };
        Ok(Explanation { text: format!("{}, to node {node} at {port}{doubt}", found.text), node: Some(node), ..found })
    }

    fn neighbour(&self, view: &mut View, network: &str) -> Result<Explanation, Reason> {
        let (source, _) = view.neighbour(self.cap, self.to, None)?;
        inbox::neighbour(network, self.to).ok_or(Reason::Neighbour)?;
        let found = self.status.networks.iter().find(|found| found.id == network).ok_or(Reason::Unreadable)?;
        let joined = if found.local == Local::Sockmap.name() { ", which the sockmap helper joins" } else { "" };
        let notice = found.notice.as_ref().map(|notice| format!(" ({notice})")).unwrap_or_default();
        let text = format!("once the bridge has allowed it, both ends become a loopback pair{joined}{notice}");
        Ok(self.switched(&found.local, source, text))
    }
}

impl Model {
    pub async fn explain(&self, name: &str, to: &str) -> Result<Explanation, Error> {
        let (to, container) = (destination(to)?, self.container(name)?);
        if let Some(why) = container.reason_text {
            let text = format!("the container is not supervised: {why}");
            return Ok(Explanation { reason: container.reason, text, ..Explanation::default() });
        }
        let found = self
            .daemon
            .registry()
            .namespaces
            .get(&container.owner)
            .and_then(|namespace| Some((namespace.record.clone(), namespace.descriptors.clone()?)));
        let (record, descriptors) = found.ok_or_else(|| no_such_container(name))?;
        let cap = record.container(&container.id).and_then(|container| container.mode).unwrap_or(Mode::HIGHEST);
        self.ask_sockmap_helper().await;
        let guard = match (container.guard.as_deref(), container.guard_text) {
            (Some("pin"), Some(why)) => format!("not sealed: {why}"),
            _ => "sealed".into(),
        };
        let question = Question { record, cap, to, status: self.status(), guard };
        aside("read the container's network", move || question.answer(&descriptors)).await
    }
}
