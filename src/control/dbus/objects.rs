//! The objects of networks, nodes and containers, as `dbus/io.bypassd.Bypass1.xml` describes them.

use std::collections::HashMap;
use std::sync::Arc;

use bypassd_dbus::{Connection, Container, Error, Network, Node, Port};
use zbus::fdo::DBusProxy;
use zbus::interface;
use zbus::message::Header;
use zbus::proxy::CacheProperties;

use crate::control::is_owner;
use crate::control::model::Model;

/// A session bus admits only its user, but it can be configured to admit more.
pub async fn admit(bus: &zbus::Connection, call: &Header<'_>) -> Result<(), Error> {
    let sender = call.sender().ok_or(zbus::Error::MissingField)?.as_ref();
    let broker = DBusProxy::builder(bus).cache_properties(CacheProperties::No).build().await?;
    match broker.get_connection_unix_user(sender.into()).await {
        Ok(uid) if is_owner(uid) => Ok(()),
        _ => Err(Error::AccessDenied("only the user who runs this daemon may call it".into())),
    }
}

pub struct Object<T> {
    pub model: Arc<Model>,
    /// What the last signal has told.
    pub shown: T,
}

#[interface(name = "io.bypassd.Bypass1.Network", introspection_docs = false)]
impl Object<Network> {
    #[zbus(out_args("notices"))]
    async fn set_mode(
        &self,
        mode: &str,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(Vec<String>,), Error> {
        admit(bus, &call).await?;
        Ok((self.model.set_network_mode(&self.shown.id, mode)?.notices,))
    }

    #[zbus(property)]
    fn id(&self) -> &str {
        &self.shown.id
    }

    #[zbus(property)]
    fn name(&self) -> &str {
        &self.shown.name
    }

    #[zbus(property)]
    fn mode(&self) -> &str {
        &self.shown.mode
    }

    #[zbus(property)]
    fn configured_mode(&self) -> &str {
        &self.shown.configured_mode
    }

    #[zbus(property)]
    fn internal(&self) -> bool {
        self.shown.internal
    }

    #[zbus(property)]
    fn subnets(&self) -> Vec<String> {
        self.shown.subnets.clone()
    }

    #[zbus(property)]
    fn options(&self) -> HashMap<String, String> {
        self.shown.options.clone().into_iter().collect()
    }

    #[zbus(property)]
    fn containers(&self) -> Vec<String> {
        self.shown.containers.clone()
    }

    #[zbus(property)]
    fn local(&self) -> &str {
        &self.shown.local
    }

    #[zbus(property)]
    fn notice(&self) -> &str {
        self.shown.notice.as_deref().unwrap_or_default()
    }

    #[zbus(property)]
    fn joined(&self) -> bool {
        self.shown.cluster.as_ref().is_some_and(|cluster| cluster.joined)
    }

    #[zbus(property)]
    fn consul_reachable(&self) -> bool {
        self.shown.cluster.as_ref().is_some_and(|cluster| cluster.consul_reachable)
    }

    #[zbus(property)]
    fn cluster_problem(&self) -> &str {
        self.shown.cluster.as_ref().and_then(|cluster| cluster.problem.as_deref()).unwrap_or_default()
    }

    #[zbus(property)]
    fn endpoints(&self) -> u32 {
        self.shown.cluster.as_ref().map_or(0, |cluster| cluster.endpoints)
    }

    #[zbus(property)]
    fn revision(&self) -> u64 {
        self.shown.cluster.as_ref().map_or(0, |cluster| cluster.revision)
    }
}

#[interface(name = "io.bypassd.Bypass1.Node", introspection_docs = false)]
impl Object<Node> {
    #[zbus(property)]
    fn address(&self) -> &str {
        &self.shown.address
    }

    #[zbus(property)]
    fn id(&self) -> &str {
        &self.shown.id
    }

    #[zbus(property)]
    fn network(&self) -> &str {
        &self.shown.network
    }

    #[zbus(property)]
    fn network_id(&self) -> &str {
        &self.shown.network_id
    }

    #[zbus(property)]
    fn name(&self) -> &str {
        &self.shown.name
    }

    #[zbus(property)]
    fn this_host(&self) -> bool {
        self.shown.this_host
    }

    #[zbus(property)]
    fn alive(&self) -> bool {
        self.shown.alive
    }

    #[zbus(property)]
    fn subnets(&self) -> Vec<String> {
        self.shown.subnets.clone()
    }

    #[zbus(property)]
    fn endpoints(&self) -> u32 {
        self.shown.endpoints
    }
}

#[interface(name = "io.bypassd.Bypass1.Container", introspection_docs = false)]
impl Object<Container> {
    #[zbus(out_args("notices"))]
    async fn set_mode(
        &self,
        mode: &str,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(Vec<String>,), Error> {
        admit(bus, &call).await?;
        Ok((self.model.set_container_mode(&self.shown.id, mode)?.notices,))
    }

    #[zbus(out_args("switched", "reason", "text", "network", "source", "host_interface", "way", "node"))]
    async fn explain(
        &self,
        destination: &str,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(bool, String, String, String, String, String, String, String), Error> {
        admit(bus, &call).await?;
        let found = self.model.explain(&self.shown.id, destination).await?;
        let [reason, network, source, interface, way, node] =
            [found.reason, found.network, found.source, found.host_interface, found.way, found.node]
                .map(Option::unwrap_or_default);
        Ok((found.switched, reason, found.text, network, source, interface, way, node))
    }

    #[zbus(out_args("connections"))]
    async fn list_connections(
        &self,
        #[zbus(connection)] bus: &zbus::Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<(Vec<Connection>,), Error> {
        admit(bus, &call).await?;
        Ok((self.model.connections(Some(&self.shown.id)).await?.connections,))
    }

    #[zbus(property)]
    fn id(&self) -> &str {
        &self.shown.id
    }

    #[zbus(property)]
    fn name(&self) -> &str {
        &self.shown.name
    }

    #[zbus(property)]
    fn owner(&self) -> &str {
        &self.shown.owner
    }

    #[zbus(property)]
    fn networks(&self) -> Vec<String> {
        self.shown.networks.clone()
    }

    #[zbus(property)]
    fn addresses(&self) -> Vec<String> {
        self.shown.addresses.clone()
    }

    #[zbus(property)]
    fn ports(&self) -> Vec<Port> {
        self.shown.ports.clone()
    }

    #[zbus(property)]
    fn mode(&self) -> &str {
        &self.shown.mode
    }

    #[zbus(property)]
    fn mode_limit(&self) -> &str {
        &self.shown.mode_limit
    }

    #[zbus(property)]
    fn supervised(&self) -> bool {
        self.shown.supervised
    }

    #[zbus(property)]
    fn reason(&self) -> &str {
        self.shown.reason.as_deref().unwrap_or_default()
    }

    #[zbus(property)]
    fn reason_text(&self) -> &str {
        self.shown.reason_text.as_deref().unwrap_or_default()
    }

    #[zbus(property)]
    fn notice(&self) -> &str {
        self.shown.notice.as_deref().unwrap_or_default()
    }

    #[zbus(property)]
    fn guard(&self) -> &str {
        self.shown.guard.as_deref().unwrap_or_default()
    }

    #[zbus(property)]
    fn guard_reason(&self) -> &str {
        self.shown.guard_reason.as_deref().unwrap_or_default()
    }

    #[zbus(property)]
    fn guard_text(&self) -> &str {
        self.shown.guard_text.as_deref().unwrap_or_default()
    }

    #[zbus(property)]
    fn switched_out(&self) -> u64 {
        self.shown.counts.switched_out
    }

    #[zbus(property)]
    fn switched_in(&self) -> u64 {
        self.shown.counts.switched_in
    }

    #[zbus(property)]
    fn ways(&self) -> HashMap<String, u64> {
        self.shown.counts.ways.clone().into_iter().collect()
    }

    #[zbus(property)]
    fn left(&self) -> HashMap<String, u64> {
        self.shown.counts.left.clone().into_iter().collect()
    }

    #[zbus(property)]
    fn relayed(&self) -> HashMap<String, u64> {
        self.shown.counts.relayed.clone().into_iter().collect()
    }

    #[zbus(property)]
    fn refused(&self) -> HashMap<String, u64> {
        self.shown.counts.refused.clone().into_iter().collect()
    }
}
