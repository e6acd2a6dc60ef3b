//! The routes and packet filters of a namespace that switched traffic skips: the container's, or Podman's rootless one.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bypassd_core::nftables::{Event, Owner, Snapshot};
use bypassd_core::policy::Rules;
use bypassd_sys::netlink::{Netlink, unless_unsupported};
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::{self, Routes};
use bypassd_sys::{lock, tcp};
use netlink_packet_route::link::InfoKind;

use super::nftables::Nftables;

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMNLGRP_POLICY: u32 = 4;
const LEGACY_TABLES: [&str; 2] = ["/proc/self/net/ip_tables_names", "/proc/self/net/ip6_tables_names"];

/// The last snapshot of the ruleset in Podman's namespace, shared by all clones. That ruleset grows with the number
/// of containers, so it is not read again for a change of netavark's.
#[derive(Clone, Debug, Default)]
pub(crate) struct RulesetCache(Arc<Mutex<Option<(RulesetKey, Snapshot)>>>);

/// The namespace's cookie, and the ruleset's generation.
type RulesetKey = (u64, u32);

#[derive(Debug)]
pub(crate) struct Layer {
    namespace: NetNs,
    cookie: u64,
    routes: Routes,
    rules: Rules,
    /// Only Podman's namespace has one.
    cache: Option<RulesetCache>,
    /// What nftables and IPsec add to `rules`, as last read.
    filters: Option<Snapshot>,
    /// Whether a routing rule was selective. `None` if the qdiscs and routing rules are to be read again.
    selective_routing: Option<bool>,
    nftables: Option<Nftables>,
    ipsec: Option<Netlink>,
    route_events: Netlink,
    nftables_events: Option<Netlink>,
    ipsec_events: Option<Netlink>,
    /// The lists of `iptables-legacy` tables. That program causes no event, but a table exists only once it is used.
    legacy_files: Vec<File>,
    legacy_seen: bool,
}

fn open_legacy_files() -> Vec<File> {
    LEGACY_TABLES.iter().flat_map(File::open).collect()
}

/// `None` on a kernel that was built without the subsystem, where there can be no rules in it either.
fn optional<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(None),
        other => other.map(Some),
    }
}

/// A name without a link counts as a bridge's, because netavark's rules for a bridge can outlast it.
fn may_be_bridge(routes: &mut Routes, name: &str) -> bool {
    routes.link_named(name).is_none_or(|link| link.kind == Some(InfoKind::Bridge))
}

impl Layer {
    pub(crate) fn open(namespace: NetNs, cache: Option<RulesetCache>) -> io::Result<Self> {
        namespace.try_clone()?.enter(|| {
            let nftables_events =
                optional(Netlink::subscribe(libc::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32]))?;
            let ipsec_events = optional(Netlink::subscribe(libc::NETLINK_XFRM, &[XFRMNLGRP_POLICY]))?;
            let route_events = routes::subscribe()?;
            Ok(Self {
                namespace,
                cookie: tcp::namespace(&route_events)?,
                routes: Routes::open()?,
                rules: Rules::default(),
                cache,
                filters: None,
                selective_routing: None,
                nftables: optional(Nftables::open())?,
                ipsec: optional(Netlink::open(libc::NETLINK_XFRM))?,
                route_events,
                nftables_events,
                ipsec_events,
                legacy_files: open_legacy_files(),
                legacy_seen: false,
            })
        })
    }

    pub(crate) fn namespace(&self) -> &NetNs {
        &self.namespace
    }

    pub(crate) fn cookie(&self) -> u64 {
        self.cookie
    }

    pub(crate) fn routes(&mut self) -> &mut Routes {
        &mut self.routes
    }

    /// The rules as of the last [`Self::reload`].
    pub(crate) fn rules(&self) -> &Rules {
        &self.rules
    }

    pub(crate) fn event_sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(&self.route_events).chain(&self.nftables_events).chain(&self.ipsec_events).map(AsFd::as_fd)
    }

    /// Whether `iptables-legacy` has come into use since the rules were read.
    pub(crate) fn legacy_appeared(&self) -> bool {
        !self.legacy_seen && self.has_legacy_tables()
    }

    fn has_legacy_tables(&self) -> bool {
        self.legacy_files.iter().any(|file| file.read_at(&mut [0], 0).is_ok_and(|size| size > 0))
    }

    /// The lists of `iptables-legacy` tables are missing until their kernel modules are loaded.
    fn open_new_legacy_files(&mut self) {
        let loaded = || LEGACY_TABLES.iter().filter(|path| std::path::Path::new(path).exists()).count();
        if self.legacy_files.len() < LEGACY_TABLES.len() && loaded() > self.legacy_files.len() {
            self.legacy_files = self.namespace.enter(|| Ok(open_legacy_files())).unwrap_or_default();
        }
    }

    /// Brings the rules up to date. Returns whether a change may affect open connections.
    pub(crate) fn reload(&mut self) -> io::Result<bool> {
        self.open_new_legacy_files();
        let is_podmans = self.cache.is_some();
        let routes_changed = self.route_events.drain(|kind, body| !is_podmans || routes::is_user_change(kind, body));
        let ipsec_changed = self.ipsec_events.as_ref().is_some_and(|events| events.drain(|_, _| true));
        let filters_changed = self.drain_nftables_events() || ipsec_changed;
        let filters = self.filters.take().filter(|filters| !filters_changed && filters.is_current(Instant::now()));
        let selective_routing = self.selective_routing.take().filter(|_| !routes_changed);
        let filters = filters.map_or_else(|| self.read_filters(), Ok)?;
        let (has_qdisc, selective_routing) = match selective_routing {
            Some(known) => (false, known),
            None => (self.routes.has_user_qdisc()?, self.routes.has_selective_rule()?),
        };
        let mut rules =
            Rules { filters: filters.rules.filters || has_qdisc, selective_routing, ..filters.rules.clone() };
        // While there is a qdisc it is looked for each time, since it can go with its link and cause no event.
        (self.filters, self.selective_routing) = (Some(filters), (!has_qdisc).then_some(selective_routing));
        self.legacy_seen = self.has_legacy_tables();
        if self.legacy_seen {
            rules.add_opaque_filter();
        }
        let rules_changed = rules != self.rules;
        self.rules = rules;
        Ok(routes_changed || rules_changed)
    }

    /// Gives whether the ruleset has to be read again. It need not be while it holds netavark's rules alone.
    fn drain_nftables_events(&mut self) -> bool {
        let Some(events) = &self.nftables_events else { return false };
        let (Some(cache), Some(snapshot)) = (&self.cache, self.filters.as_ref().filter(|known| !known.rules.filters))
        else {
            return events.drain(|_, _| true);
        };
        let (mut is_bridge, mut generation) = (|name: &str| may_be_bridge(&mut self.routes, name), None);
        let changed = events.drain(|kind, body| match Event::parse(kind, body, &mut Owner::Podman(&mut is_bridge)) {
            Event::Committed(number) => {
                generation = Some(number);
                false
            }
            event => event == Event::Unknown,
        });
        if let Some(generation) = generation.filter(|_| !changed) {
            *lock(&cache.0) = Some(((self.cookie, generation), snapshot.clone()));
        }
        changed
    }

    fn read_filters(&mut self) -> io::Result<Snapshot> {
        let mut snapshot = self.read_nftables()?;
        if let Some(ipsec) = &mut self.ipsec {
            unless_unsupported(ipsec.dump(XFRM_MSG_GETPOLICY, &[], |_| snapshot.rules.add_opaque_filter()))?;
        }
        Ok(snapshot)
    }

    fn read_nftables(&mut self) -> io::Result<Snapshot> {
        let Some(nftables) = &mut self.nftables else { return Ok(Snapshot::default()) };
        if nftables.needs_reopening() {
            *nftables = self.namespace.enter(Nftables::open)?;
        }
        let Some(cache) = &self.cache else { return nftables.read(Owner::Container) };
        let mut is_bridge = |name: &str| may_be_bridge(&mut self.routes, name);
        let owner = Owner::Podman(&mut is_bridge);
        let Some(generation) = nftables.generation() else { return nftables.read(owner) };
        // The lock is held during the read. No container can make that slow, since the namespace is Podman's.
        let (mut cached, key) = (lock(&cache.0), (self.cookie, generation));
        match &*cached {
            Some((known, snapshot)) if *known == key && snapshot.is_current(Instant::now()) => Ok(snapshot.clone()),
            _ => nftables.read(owner).inspect(|snapshot| *cached = Some((key, snapshot.clone()))),
        }
    }
}
