//! Comparing two statuses, to give varlink's `Monitor` the networks, containers and nodes that came, changed or went.

use std::collections::HashMap;

use bypassd_dbus::{Container, Event, EventKind, Network, Node, Status};
use serde::Serialize;
use serde_json::json;

pub(crate) fn between(old: &Status, new: &Status) -> Vec<Event> {
    let networks = differences(&old.networks, &new.networks, |network: &Network| [&network.id, ""]);
    let containers = differences(&old.containers, &new.containers, |container: &Container| [&container.id, ""]);
    let nodes = differences(&old.nodes, &new.nodes, |node: &Node| [&node.network_id, &node.id]);
    let networks = networks.into_iter().map(|(item, event)| Event { network: Some(item), ..event });
    networks
        .chain(containers.into_iter().map(|(item, event)| Event { container: Some(item), ..event }))
        .chain(nodes.into_iter().map(|(item, event)| Event { node: Some(item), ..event }))
        .collect()
}

/// Each item that differs, with its event. The caller puts the item into the event's field for that type.
fn differences<T: Clone + PartialEq + Serialize>(old: &[T], new: &[T], id: fn(&T) -> [&str; 2]) -> Vec<(T, Event)> {
    let [before, after] = [old, new].map(|items| items.iter().map(|item| (id(item), item)).collect::<HashMap<_, _>>());
    let event = |kind, item: &T, changed| (item.clone(), Event { kind, changed, ..Event::default() });
    let removed = old.iter().filter(|item| !after.contains_key(&id(item)));
    let others = new.iter().filter_map(|item| match before.get(&id(item)) {
        None => Some(event(EventKind::Added, item, Vec::new())),
        Some(&before) => (before != item).then(|| event(EventKind::Changed, item, changed_fields(before, item))),
    });
    removed.map(|item| event(EventKind::Removed, item, Vec::new())).chain(others).collect()
}

fn changed_fields(before: &impl Serialize, after: &impl Serialize) -> Vec<String> {
    let (before, after) = (json!(before), json!(after));
    let all = after.as_object().into_iter().flatten();
    all.filter(|(name, value)| before[name] != **value).map(|(name, _)| name.clone()).collect()
}
