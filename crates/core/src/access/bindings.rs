//! Which names have resolved to an address. A binding outlasts its record's lifetime, since clients keep addresses.

use std::collections::HashMap;
use std::net::IpAddr;

use super::PeerName;

const MAX_NAMES: usize = 1 << 16;
const MAX_NAMES_PER_ADDRESS: usize = 64;

#[derive(Debug, Default)]
pub struct Bindings {
    /// With the number of the address's last lookup. The newest name comes last.
    by_address: HashMap<IpAddr, (u64, Vec<PeerName>)>,
    lookups: u64,
    names: usize,
}

impl Bindings {
    pub fn names(&self, address: IpAddr) -> &[PeerName] {
        self.by_address.get(&address).map_or(&[], |(_, names)| names)
    }

    /// Notes a lookup, and drops the address's names that are `stale`. Gives whether the binding is new.
    pub fn bind(&mut self, address: IpAddr, name: PeerName, stale: impl Fn(&str) -> bool) -> bool {
        self.lookups += 1;
        let (last, names) = self.by_address.entry(address).or_default();
        let (before, is_new) = (names.len(), !names.contains(&name));
        names.retain(|old| *old != name && !stale(&old.name));
        names.drain(..names.len().saturating_sub(MAX_NAMES_PER_ADDRESS - 1));
        names.push(name);
        (*last, self.names) = (self.lookups, self.names + names.len() - before);
        if self.names > MAX_NAMES {
            self.drop_older_half();
        }
        is_new
    }

    fn drop_older_half(&mut self) {
        let mut lookups: Vec<_> = self.by_address.values().map(|(last, _)| *last).collect();
        let median = *lookups.select_nth_unstable(self.by_address.len() / 2).1;
        self.by_address.retain(|_, (last, _)| *last >= median);
        self.names = self.by_address.values().map(|(_, names)| names.len()).sum();
    }

    /// The oldest come first.
    pub fn all(&self) -> impl Iterator<Item = (IpAddr, &PeerName)> {
        let mut all: Vec<_> = self.by_address.iter().collect();
        all.sort_unstable_by_key(|(_, (last, _))| *last);
        all.into_iter().flat_map(|(&address, (_, names))| names.iter().map(move |name| (address, name)))
    }
}
