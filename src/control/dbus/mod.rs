//! The D-Bus server: it keeps an object on the session bus for each network, container and node of the model.

mod manager;
mod objects;

use std::sync::Arc;
use std::time::Duration;

use bypassd_dbus::{BUS_NAME, Container, Network, Node, ROOT_PATH, Status};
use zbus::connection;
use zbus::fdo::ObjectManager;

use super::model::Model;
use crate::shared::store::short;
use manager::Manager;
use objects::export;

/// The pauses between tries to reach the bus. After the last, only a change of the status brings another try.
const RETRY_DELAYS: [Duration; 3] = [Duration::from_millis(100), Duration::from_secs(1), Duration::from_secs(5)];

pub(crate) async fn serve(model: Arc<Model>) {
    let (mut statuses, mut failures) = (model.subscribe(), 0);
    loop {
        let error = session(&model, &mut failures).await.err().map_or("it has closed".into(), |why| why.to_string());
        if failures == 0 {
            tracing::info!("not on the session bus, which only D-Bus clients need: {error}");
        }
        match RETRY_DELAYS.get(failures) {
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
        // The name is taken only once the objects are there: a call that has activated the daemon is delivered at once.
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

/// Escapes one element of an object path as systemd does, except that a leading digit stays.
fn escape_element(label: &str) -> String {
    let escape = |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("_{byte:02x}") };
    if label.is_empty() { "_".into() } else { label.bytes().map(escape).collect() }
}

fn path(kind: &str, label: &str) -> String {
    format!("{ROOT_PATH}/{kind}/{}", escape_element(label))
}

/// By name, or by ID if networks in two of Podman's storage roots share the name.
fn network_path(status: &Status, network: &Network) -> String {
    let shared = status.networks.iter().any(|other| other.name == network.name && other.id != network.id);
    path("network", if shared { &network.id } else { &network.name })
}

/// By both IDs, because hosts can share a name, and one host can be on several networks.
fn node_path(node: &Node) -> String {
    format!("{}_{}", path("node", short(&node.network_id)), escape_element(&node.id))
}

fn container_path(container: &Container) -> String {
    path("container", short(&container.id))
}
