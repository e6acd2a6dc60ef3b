//! The events that lead from one status to the next.

use bypassd_dbus::{Container, Event, EventKind, Network, Status};
use serde::Serialize;
use serde_json::json;

pub fn between(old: &Status, new: &Status) -> Vec<Event> {
    let networks = differences(&old.networks, &new.networks, |network: &Network| &network.id);
    let containers = differences(&old.containers, &new.containers, |container: &Container| &container.id);
    let networks = networks.map(|(kind, item, changed)| Event { kind, network: Some(item), container: None, changed });
    networks
        .chain(containers.map(|(kind, item, changed)| Event { kind, network: None, container: Some(item), changed }))
        .collect()
}

fn differences<T: Clone + PartialEq + Serialize>(
    old: &[T],
    new: &[T],
    id: fn(&T) -> &String,
) -> impl Iterator<Item = (EventKind, T, Vec<String>)> {
    let removed = old.iter().filter(move |item| new.iter().all(|other| id(other) != id(item)));
    let others = new.iter().filter_map(move |item| match old.iter().find(|other| id(other) == id(item)) {
        None => Some((EventKind::Added, item.clone(), Vec::new())),
        Some(before) => (before != item).then(|| (EventKind::Changed, item.clone(), fields(before, item))),
    });
    removed.map(|item| (EventKind::Removed, item.clone(), Vec::new())).chain(others)
}

fn fields(before: &impl Serialize, after: &impl Serialize) -> Vec<String> {
    let (before, after) = (json!(before), json!(after));
    let all = after.as_object().into_iter().flatten();
    all.filter(|(name, value)| before[name] != **value).map(|(name, _)| name.clone()).collect()
}
