//! Names that containers of several nodes have. They resolve to all of those, which may be meant, or may be a takeover.

use std::collections::{BTreeMap, BTreeSet};

use crate::shared::peers::{Id, Peer};

/// Each such name, in lower case, with its nodes.
pub(crate) fn find<'a>(nodes: impl Iterator<Item = &'a Peer>) -> BTreeMap<String, BTreeSet<(&'a str, Id)>> {
    let mut holders = BTreeMap::<_, BTreeSet<_>>::new();
    for peer in nodes {
        for name in peer.node.containers.iter().flat_map(|container| &container.names) {
            holders.entry(name.to_ascii_lowercase()).or_default().insert((&*peer.node.name, peer.id));
        }
    }
    holders.retain(|_, nodes| nodes.len() > 1);
    holders
}
