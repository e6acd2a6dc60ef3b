//! The D-Bus objects of networks, nodes and containers, as `dbus/io.bypassd.Bypass1.xml` describes them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bypassd_dbus::proxies::Explained;
use bypassd_dbus::{Connection, Container, Error, Explanation, ListedRule, Network, Node, Port};
use zbus::fdo::{DBusProxy, Properties};
use zbus::interface;
use zbus::message::Header;
use zbus::object_server::Interface;
use zbus::proxy::CacheProperties;
use zbus::zvariant::Value;

use crate::control::model::Model;
use crate::control::{cluster, connections, explain, explain_client, is_owner, modes, policy, ports};

/// Refuses a caller that is another user. A session bus admits only its own, but it can be configured to admit more.
pub(crate) async fn authorize(bus: &zbus::Connection, call: &Header<'_>) -> Result<(), Error> {
    let sender = call.sender().ok_or(zbus::Error::MissingField)?.as_ref();
    let broker = DBusProxy::builder(bus).cache_properties(CacheProperties::No).build().await?;
    match broker.get_connection_unix_user(sender.into()).await {
        Ok(uid) if is_owner(uid) => Ok(()),
        _ => Err(Error::AccessDenied("only the user who runs this daemon may call it".into())),
    }
}

pub(crate) struct Object<T> {
    model: Arc<Model>,
    /// The properties as of the last `PropertiesChanged` signal.
    shown: T,
}

/// Adds, updates and removes objects of one kind, to match `wanted`. `exported` holds the paths of those on the bus.
pub(crate) async fn export<T: Clone + PartialEq>(
    bus: &zbus::Connection,
    model: &Arc<Model>,
    exported: &mut BTreeSet<String>,
    wanted: BTreeMap<String, &T>,
) -> zbus::Result<()>
where
    Object<T>: Interface,
{
    let server = bus.object_server();
    for path in exported.iter().filter(|path| !wanted.contains_key(*path)) {
        server.remove::<Object<T>, _>(path.as_str()).await?;
    }
    for (path, &now) in &wanted {
        if !exported.contains(path) {
            server.at(path.as_str(), Object { model: Arc::clone(model), shown: now.clone() }).await?;
            continue;
        }
        let object = server.interface::<_, Object<T>>(path.as_str()).await?;
        if object.get().await.shown != *now {
            let emitter = object.signal_emitter();
            let before = object.get().await.get_all(server, bus, None, emitter).await?;
            object.get_mut().await.shown = now.clone();
            let after = object.get().await.get_all(server, bus, None, emitter).await?;
            let changed = after.iter().filter(|(name, value)| before.get(*name) != Some(value));
            let changed: HashMap<_, _> = changed.map(|(name, value)| (name.as_str(), Value::clone(value))).collect();
            Properties::properties_changed(emitter, Object::<T>::name(), changed, (&[]).into()).await?;
        }
    }
    *exported = wanted.into_keys().collect();
    Ok(())
}

fn flatten(found: Explanation) -> Explained {
    let [reason, network, source, interface, path, node] =
        [found.reason, found.network, found.source, found.host_interface, found.way, found.node]
            .map(Option::unwrap_or_default);
    (found.switched, reason, found.text, network, source, interface, path, node)
}

/// Implements an interface for `Object<T>`: its methods, and then one line for each property, read from the `T`.
macro_rules! object {
    ($interface:tt, $item:ident: $kind:ident, { $($methods:tt)* } $($name:ident: $type:ty = $value:expr;)*) => {
        #[interface(name = $interface, introspection_docs = false)]
        impl Object<$kind> {
            $($methods)*
            $(
                #[zbus(property)]
                fn $name(&self) -> $type {
                    let $item = &self.shown;
                    $value
                }
            )*
        }
    };
}

object! {
    "io.bypassd.Bypass1.Network", network: Network, {
        #[zbus(out_args("notices"))]
        async fn set_mode(
            &self,
            mode: &str,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(Vec<String>,), Error> {
            authorize(bus, &call).await?;
            Ok((modes::set_network_mode(&self.model, &self.shown.id, mode)?.notices,))
        }

        #[zbus(out_args("mode", "lists", "rules"))]
        async fn get_policy(
            &self,
            limit: u32,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(String, BTreeMap<String, u32>, Vec<ListedRule>), Error> {
            authorize(bus, &call).await?;
            policy::get(&self.model, &self.shown.id, limit).map(|found| (found.mode, found.lists, found.rules))
        }

        #[zbus(out_args("notices"))]
        async fn add_rules(
            &self,
            list: &str,
            rules: Vec<String>,
            seconds: u64,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(Vec<String>,), Error> {
            authorize(bus, &call).await?;
            Ok((policy::add(&self.model, &self.shown.id, list, rules, seconds).await?.notices,))
        }

        #[zbus(out_args("notices"))]
        async fn remove_rules(
            &self,
            list: &str,
            rules: Vec<String>,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(Vec<String>,), Error> {
            authorize(bus, &call).await?;
            Ok((policy::remove(&self.model, &self.shown.id, list, rules).await?.notices,))
        }

        #[zbus(out_args("notices"))]
        async fn set_policy_mode(
            &self,
            mode: &str,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(Vec<String>,), Error> {
            authorize(bus, &call).await?;
            Ok((policy::set_mode(&self.model, &self.shown.id, mode).await?.notices,))
        }

        #[zbus(out_args("certificate"))]
        async fn get_authority(
            &self,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(String,), Error> {
            authorize(bus, &call).await?;
            Ok((crate::control::authority::get(&self.model, &self.shown.id)?.certificate,))
        }

        async fn replace_key(
            &self,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(), Error> {
            authorize(bus, &call).await?;
            crate::control::cluster::replace_key(&self.model, &self.shown.id)
        }

        #[zbus(out_args("readable"))]
        async fn check_secret(
            &self,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(bool,), Error> {
            authorize(bus, &call).await?;
            Ok((cluster::is_secret_readable(&self.model, &self.shown.id).await?,))
        }

        async fn remove_node(
            &self,
            node: &str,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(), Error> {
            authorize(bus, &call).await?;
            cluster::remove_node(&self.model, Some(&self.shown.id), node).await.map(drop)
        }
    }
    id: &str = &network.id;
    name: &str = &network.name;
    mode: &str = &network.mode;
    configured_mode: &str = &network.configured_mode;
    internal: bool = network.internal;
    subnets: Vec<String> = network.subnets.clone();
    options: HashMap<String, String> = network.options.clone().into_iter().collect();
    containers: Vec<String> = network.containers.clone();
    local: &str = &network.local;
    notice: &str = network.notice.as_deref().unwrap_or_default();
    policy_problem: &str = network.policy_problem.as_deref().unwrap_or_default();
    joined: bool = network.cluster.as_ref().is_some_and(|cluster| cluster.joined);
    consul_reachable: bool = network.cluster.as_ref().is_some_and(|cluster| cluster.consul_reachable);
    cluster_problem: &str = network.cluster.as_ref().and_then(|cluster| cluster.problem.as_deref()).unwrap_or_default();
    endpoints: u32 = network.cluster.as_ref().map_or(0, |cluster| cluster.endpoints);
    revision: u64 = network.cluster.as_ref().map_or(0, |cluster| cluster.revision);
}

object! {
    "io.bypassd.Bypass1.Node", node: Node, {}
    address: &str = &node.address;
    id: &str = &node.id;
    network: &str = &node.network;
    network_id: &str = &node.network_id;
    name: &str = &node.name;
    this_host: bool = node.this_host;
    alive: bool = node.alive;
    unreachable: bool = node.unreachable;
    subnets: Vec<String> = node.subnets.clone();
    endpoints: u32 = node.endpoints;
}

object! {
    "io.bypassd.Bypass1.Container", container: Container, {
        #[zbus(out_args("notices"))]
        async fn set_mode(
            &self,
            mode: &str,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(Vec<String>,), Error> {
            authorize(bus, &call).await?;
            Ok((modes::set_container_mode(&self.model, &self.shown.id, mode)?.notices,))
        }

        #[zbus(out_args("switched", "reason", "text", "network", "source", "host_interface", "way", "node"))]
        async fn explain(
            &self,
            destination: &str,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(bool, String, String, String, String, String, String, String), Error> {
            authorize(bus, &call).await?;
            explain::explain(&self.model, &self.shown.id, destination).await.map(flatten)
        }

        #[zbus(out_args("switched", "reason", "text", "network", "source", "host_interface", "way", "node"))]
        async fn explain_client(
            &self,
            client: &str,
            port: &str,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(bool, String, String, String, String, String, String, String), Error> {
            authorize(bus, &call).await?;
            explain_client::explain(&self.model, &self.shown.id, client, port).await.map(flatten)
        }

        #[zbus(out_args("connections"))]
        async fn list_connections(
            &self,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(Vec<Connection>,), Error> {
            authorize(bus, &call).await?;
            Ok((connections::list_plain(&self.model, Some(&self.shown.id)).await?,))
        }

        #[zbus(out_args("ports"))]
        async fn publish(
            &self,
            mappings: Vec<String>,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(Vec<Port>,), Error> {
            authorize(bus, &call).await?;
            Ok((ports::publish(&self.model, &self.shown.id, mappings).await?.ports,))
        }

        #[zbus(out_args("ports"))]
        async fn unpublish(
            &self,
            host_ports: Vec<String>,
            #[zbus(connection)] bus: &zbus::Connection,
            #[zbus(header)] call: Header<'_>,
        ) -> Result<(Vec<Port>,), Error> {
            authorize(bus, &call).await?;
            Ok((ports::unpublish(&self.model, &self.shown.id, host_ports).await?.ports,))
        }
    }
    id: &str = &container.id;
    name: &str = &container.name;
    owner: &str = &container.owner;
    networks: Vec<String> = container.networks.clone();
    addresses: Vec<String> = container.addresses.clone();
    ports: Vec<Port> = container.ports.clone();
    mode: &str = &container.mode;
    mode_limit: &str = &container.mode_limit;
    supervised: bool = container.supervised;
    reason: &str = container.reason.as_deref().unwrap_or_default();
    reason_text: &str = container.reason_text.as_deref().unwrap_or_default();
    notice: &str = container.notice.as_deref().unwrap_or_default();
    guard: &str = container.guard.as_deref().unwrap_or_default();
    guard_reason: &str = container.guard_reason.as_deref().unwrap_or_default();
    guard_text: &str = container.guard_text.as_deref().unwrap_or_default();
    switched_out: u64 = container.counts.switched_out;
    switched_in: u64 = container.counts.switched_in;
    ways: HashMap<String, u64> = container.counts.ways.clone().into_iter().collect();
    left: HashMap<String, u64> = container.counts.left.clone().into_iter().collect();
    relayed: HashMap<String, u64> = container.counts.relayed.clone().into_iter().collect();
    refused: HashMap<String, u64> = container.counts.refused.clone().into_iter().collect();
}
