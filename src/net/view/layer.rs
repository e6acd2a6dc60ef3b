//! One of the two namespaces that switched traffic skips: the container's, and Podman's rootless one.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bypassd_core::nftables::{Owner, Reading};
use bypassd_core::policy::{BlockRule, Rules};
use bypassd_sys::netlink::Netlink;
use bypassd_sys::netns::NetNs;
use bypassd_sys::{lock, tcp};

use super::nftables::Nftables;
use super::routes::{self, Routes};

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRMNLGRP_POLICY: u32 = 4;
const LEGACY_TABLES: [&str; 2] = ["/proc/self/net/ip_tables_names", "/proc/self/net/ip6_tables_names"];

/// Podman's ruleset grows with the number of containers, and all their threads want it after each change.
/// Clones share one reading of it.
#[derive(Clone, Debug, Default)]
pub struct RulesetCache(Arc<Mutex<Option<(RulesetKey, Reading)>>>);

/// The namespace's cookie, and the ruleset's generation.
type RulesetKey = (u64, u32);

#[derive(Debug)]
pub struct Layer {
    pub namespace: NetNs,
    pub cookie: u64,
    pub routes: Routes,
    pub rules: Rules,
    /// Only for Podman's namespace.
    cache: Option<RulesetCache>,
    /// What nftables and IPsec add to `rules`, as last read.
    filtering: Option<Reading>,
    /// Whether traffic was shaped, and whether routing was selective.
    routing: Option<(bool, bool)>,
    nftables: Option<Nftables>,
    ipsec: Option<Netlink>,
    route_events: Netlink,
    rule_events: Vec<Netlink>,
    /// `iptables-legacy` announces nothing, but its tables exist only once it has been used.
    legacy_files: Vec<File>,
    legacy_seen: bool,
}

fn legacy_files() -> Vec<File> {
    LEGACY_TABLES.iter().flat_map(File::open).collect()
}

/// `None` on a kernel that was built without the subsystem, where there can be no rules in it either.
fn optional<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(None),
        other => other.map(Some),
    }
}

impl Layer {
    pub fn open(namespace: NetNs, cache: Option<RulesetCache>) -> io::Result<Self> {
        let (routes, route_events, nftables, ipsec, rule_events, legacy_files) = namespace.enter(|| {
            let rule_events = [
                optional(Netlink::subscribe(libc::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32]))?,
                optional(Netlink::subscribe(libc::NETLINK_XFRM, &[XFRMNLGRP_POLICY]))?,
            ];
            Ok((
                Routes::open()?,
                Netlink::subscribe(libc::NETLINK_ROUTE, &routes::GROUPS)?,
                optional(Nftables::open())?,
                optional(Netlink::open(libc::NETLINK_XFRM))?,
                rule_events.into_iter().flatten().collect(),
                legacy_files(),
            ))
        })?;
        let (cookie, rules) = (tcp::namespace(&route_events)?, Rules::default());
        Ok(Self {
            namespace,
            cookie,
            routes,
            rules,
            cache,
            nftables,
            ipsec,
            route_events,
            rule_events,
            legacy_files,
            legacy_seen: false,
            filtering: None,
            routing: None,
        })
    }

    pub fn event_sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(&self.route_events).chain(&self.rule_events).map(AsFd::as_fd)
    }

    /// Whether `iptables-legacy` has come into use since the rules were read.
    pub fn legacy_appeared(&self) -> bool {
        !self.legacy_seen && self.has_legacy_tables()
    }

    fn has_legacy_tables(&self) -> bool {
        self.legacy_files.iter().any(|file| file.read_at(&mut [0], 0).is_ok_and(|size| size > 0))
    }

    /// The files are missing until their modules are loaded.
    pub fn look_for_legacy_files(&mut self) {
        let loaded = || LEGACY_TABLES.iter().filter(|path| std::path::Path::new(path).exists()).count();
        if self.legacy_files.len() < LEGACY_TABLES.len() && loaded() > self.legacy_files.len() {
            self.legacy_files = self.namespace.enter(|| Ok(legacy_files())).unwrap_or_default();
        }
    }

    /// Reads the rules again. Gives whether the change may affect connections that are open.
    pub fn reload(&mut self) -> io::Result<bool> {
        let podmans = self.cache.is_some();
        let rerouted = self.route_events.drain(|kind, body| !podmans || routes::is_deliberate(kind, body));
        let refiltered = self.rule_events.iter().fold(false, |any, events| events.drain(|_, _| true) | any);
        // Only what was announced is read again: every container's start wakes the threads of all the others.
        let filtering = self.filtering.take().filter(|reading| !refiltered && reading.is_current(Instant::now()));
        let routing = self.routing.take().filter(|_| !rerouted);
        let filtering = filtering.map_or_else(|| self.read_filtering(), Ok)?;
        let (shaped, selective_routing) = match routing {
            Some((false, selective)) => (false, selective),
            _ => (self.routes.shapes_traffic()?, self.routes.is_selective()?),
        };
        let mut rules =
            Rules { filters: filtering.rules.filters || shaped, selective_routing, ..filtering.rules.clone() };
        (self.filtering, self.routing) = (Some(filtering), Some((shaped, selective_routing)));
        self.legacy_seen = self.has_legacy_tables();
        if self.legacy_seen {
            rules.add_block_rule(BlockRule::default());
        }
        let changed = rules != self.rules;
        self.rules = rules;
        Ok(rerouted || changed)
    }

    fn read_filtering(&mut self) -> io::Result<Reading> {
        let mut reading = self.ruleset()?;
        if let Some(ipsec) = &mut self.ipsec {
            let each = |_: &[u8]| reading.rules.add_block_rule(BlockRule::default());
            super::unless_absent(ipsec.dump(XFRM_MSG_GETPOLICY, &[], each))?;
        }
        Ok(reading)
    }

    fn ruleset(&mut self) -> io::Result<Reading> {
        let Some(nftables) = &mut self.nftables else { return Ok(Reading::default()) };
        if nftables.is_spent() {
            *nftables = self.namespace.enter(Nftables::open)?;
        }
        let Some(cache) = &self.cache else { return nftables.read(Owner::Container) };
        // Netavark's rules for a bridge can outlast the bridge.
        let mut is_bridge = |name: &str| self.routes.link_named(name).is_none_or(|link| link.kind == "bridge");
        let owner = Owner::Podman(&mut is_bridge);
        let Some(generation) = nftables.generation() else { return nftables.read(owner) };
        // No container can make this slow: the namespace is Podman's.
        let mut shared = lock(&cache.0);
        match &*shared {
            Some((key, reading)) if *key == (self.cookie, generation) && reading.is_current(Instant::now()) => {
                Ok(reading.clone())
            }
            _ => nftables.read(owner).inspect(|reading| *shared = Some(((self.cookie, generation), reading.clone()))),
        }
    }
}
