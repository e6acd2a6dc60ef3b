//! The D-Bus server: it keeps an object on the session bus for each network, container and node of the model.

mod manager;
mod objects;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bypassd_dbus::{BUS_NAME, Container, Network, Node, ROOT_PATH, Status};
use zbus::fdo::{ObjectManager, Properties};
use zbus::object_server::Interface;
use zbus::zvariant::Value;
use zbus::{Connection, connection};

use super::model::Model;
use manager::Manager;
use objects::Object;

/// The pauses between tries to reach the bus. After the last, only a change of the status brings another try.
const PAUSES: [Duration; 3] = [Duration::from_millis(100), Duration::from_secs(1), Duration::from_secs(5)];

pub async fn serve(model: Arc<Model>) {
    let (mut statuses, mut failures) = (model.subscribe(), 0);
    loop {
        let error = session(&model, &mut failures).await.err().map_or("it has closed".into(), |why| why.to_string());
        if failures == 0 {
            tracing::info!("not on the session bus, which only D-Bus clients need: {error}");
        }
        match PAUSES.get(failures) {
            Some(&pause) => tokio::time::sleep(pause).await,
            None => drop(statuses.changed().await),
        }
        failures += 1;
    }
}

async fn session(model: &Arc<Model>, failures: &mut usize) -> zbus::Result<()> {
    let builder = connection::Builder::session()?.serve_at(ROOT_PATH, Manager(Arc::clone(model)))?;
    let bus = builder.serve_at(ROOT_PATH, ObjectManager)?.build().await?;
    let (mut statuses, [mut networks, mut containers, mut nodes]) = (model.subscribe(), Default::default());
    let mut named = false;
    loop {
        let status = Arc::clone(&statuses.borrow_and_update());
        let by_path = status.networks.iter().map(|network| (network_path(&status, network), network));
        export(&bus, model, &mut networks, by_path.collect()).await?;
        let by_path = status.containers.iter().map(|container| (container_path(container), container));
        export(&bus, model, &mut containers, by_path.collect()).await?;
        export(&bus, model, &mut nodes, status.nodes.iter().map(|node| (node_path(node), node)).collect()).await?;
        // Not before the objects are there: a call that has activated the daemon is delivered at once.
        if !std::mem::replace(&mut named, true) {
            bus.request_name_with_flags(BUS_NAME, zbus::fdo::RequestNameFlags::DoNotQueue.into()).await?;
            *failures = 0;
        }
        tokio::select! {
            _ = statuses.changed() => {}
            () = bus.closed() => return Ok(()),
        }
    }
}

/// Makes the objects of one kind those in `wanted`. `exported` holds their paths.
async fn export<T: Clone + PartialEq>(
    bus: &Connection,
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

/// Escaped as systemd does, but for a digit at the start.
fn element(label: &str) -> String {
    let escape = |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("_{byte:02x}") };
    if label.is_empty() { "_".into() } else { label.bytes().map(escape).collect() }
}

fn path(kind: &str, label: &str) -> String {
    format!("{ROOT_PATH}/{kind}/{}", element(label))
}

/// Networks in two of Podman's storage roots can share a name.
fn network_path(status: &Status, network: &Network) -> String {
    let shared = status.networks.iter().any(|other| other.name == network.name && other.id != network.id);
    path("network", if shared { &network.id } else { &network.name })
}

/// Hosts can share a name, and one host can be on several networks.
fn node_path(node: &Node) -> String {
    format!("{}_{}", path("node", node.network_id.get(..12).unwrap_or(&node.network_id)), element(&node.id))
}

fn container_path(container: &Container) -> String {
    path("container", container.id.get(..12).unwrap_or(&container.id))
}
