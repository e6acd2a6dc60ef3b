//! Keeps all that enforces the policies in step with the registry: what supervisors decide by, each network's tables,
//! the filter, and the files that port helpers read.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bypassd_core::access::{Kind, PeerName, Policy};
use bypassd_core::nftables::policy::{self as tables, Tables};
use bypassd_core::record::{Attachment, Network};
use bypassd_ipc::Paths;
use bypassd_ipc::client_rules::ClientRules;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::netns::NetNs;
use tracing::warn;

use super::Namespace;
use crate::filter::{self, Filter};
use crate::net::view;
use crate::shared::access::{Enforcement, Interception, Lookups, Member, PolicyNetwork, Subject};
use crate::shared::peers::{self, Id};
use crate::shared::store::{Stored, short};

/// A network's ID, and the inode of Podman's namespace.
type Key = (String, u64);

/// What a network's tables were written for. If any of it changes, open flows are judged again.
#[derive(PartialEq)]
struct Written {
    tables: Tables,
    policy: Arc<Policy>,
    members: Vec<(Vec<PeerName>, Vec<Policy>)>,
}

pub(super) struct Enforcer {
    paths: Paths,
    handles: filter::Handles,
    peers: peers::table::Tables,
    /// By network ID.
    lookups: HashMap<String, (Arc<Lookups>, Option<Arc<Interception>>)>,
    /// By the inode of Podman's namespace.
    filters: HashMap<u64, Filter>,
    /// For each network in use whose tables are as they should be. `None` if it has none.
    written: HashMap<Key, Option<Written>>,
    problems: HashMap<String, String>,
    generation: u16,
    /// An earlier daemon's filter.
    stored: Vec<(Stored, OwnedFd)>,
}

fn member(namespace: &Namespace, attachment: &Attachment) -> Member {
    let record = namespace.record();
    let names =
        [&*record.name, short(&record.owner)].into_iter().chain(attachment.aliases.iter().map(|alias| &**alias));
    Member {
        owner: record.owner.clone(),
        netns_inode: record.netns_inode,
        account: Arc::clone(namespace.account()),
        names: names.map(|name| PeerName { name: name.to_ascii_lowercase().into(), opens: true }).collect(),
        attachment: attachment.clone(),
        narrowing: record.narrowing().map(|rules| Policy::parse(rules).unwrap_or_else(|_| Policy::closed())).collect(),
    }
}

fn describe(members: &[Subject<'_>], [resolver_port, diversion_port]: [u16; 2]) -> Written {
    let (network, Attachment { addresses, gateways, .. }) = (members[0].network, &members[0].member.attachment);
    let gateway = |subnet: ipnet::IpNet| (subnet, gateways.iter().copied().find(|gateway| subnet.contains(gateway)));
    let port = |member: &Member| Some((member.attachment.bridge_port?, member.addresses().collect()));
    let exempt =
        members.iter().filter(|subject| !subject.has_rules(false)).flat_map(|subject| subject.member.addresses());
    let tables = Tables {
        bridge: members[0].member.attachment.network.bridge.clone(),
        subnets: addresses.iter().map(|address| gateway(address.trunc())).collect(),
        host_alias: network.host_alias,
        ports: network.members.iter().filter_map(port).collect(),
        outbound: members.iter().any(|subject| subject.has_rules(false)).then(|| exempt.collect()),
        inbound: members.iter().any(|subject| subject.has_rules(true)),
        neighbours: members.iter().any(|subject| subject.limits_neighbours()),
        audit: network.policy.audit && network.interception.is_none(),
        resolver_port,
        diversion_port,
    };
    let members = network.members.iter().map(|member| (member.names.clone(), member.narrowing.clone())).collect();
    Written { tables, policy: Arc::clone(&network.policy), members }
}

fn podman_namespace(namespace: &Namespace) -> io::Result<NetNs> {
    NetNs::new(namespace.netns_fds().ok_or(io::ErrorKind::NotFound)?[1].try_clone()?)
}

fn nftables(namespace: &Namespace) -> io::Result<Netlink> {
    podman_namespace(namespace)?.enter(|| Netlink::open(libc::NETLINK_NETFILTER))
}

/// The networks in use, each with its namespaces.
pub(super) fn networks_in_use(
    namespaces: &BTreeMap<String, Namespace>,
) -> BTreeMap<Key, Vec<(&Namespace, &Attachment)>> {
    let mut networks = BTreeMap::<_, Vec<_>>::new();
    for namespace in namespaces.values() {
        for attachment in &namespace.record().attachments {
            networks
                .entry((attachment.network.id.clone(), namespace.podman_inode()))
                .or_default()
                .push((namespace, attachment));
        }
    }
    networks
}

impl Enforcer {
    pub(super) fn new(paths: Paths, handles: filter::Handles, peers: peers::table::Tables) -> Self {
        let (lookups, filters, written, problems, stored) = Default::default();
        Self { paths, handles, peers, lookups, filters, written, problems, generation: Id::random().0 as u16, stored }
    }

    pub(super) fn keep_stored(&mut self, name: Stored, socket: OwnedFd) {
        self.stored.push((name, socket));
    }

    /// Drops an earlier daemon's sockets that no filter has taken up.
    pub(super) fn drop_stored(&mut self) {
        self.stored.drain(..).for_each(|(name, _)| name.forget());
    }

    /// Why a network's tables could not be written.
    pub(super) fn problem(&self, network_id: &str) -> Option<&String> {
        self.problems.get(network_id)
    }

    /// Gives supervisors and the filter the policies as they are now.
    pub(super) fn publish(
        &mut self,
        namespaces: &BTreeMap<String, Namespace>,
        policy_of: impl Fn(&Network) -> Arc<Policy>,
    ) {
        let mut networks = Vec::new();
        for ((id, podman), found) in networks_in_use(namespaces) {
            let (first, policy) = (found[0].1, policy_of(&found[0].1.network));
            let (intercepts, host_alias) = (first.network.options.intercepts(), view::host_alias(first));
            let is_narrowed = found.iter().any(|(namespace, _)| namespace.record().narrowing().next().is_some());
            if !policy.is_empty() || intercepts || is_narrowed {
                let load = |id: &String| {
                    let interception = intercepts.then(|| Interception::new(&first.network).into());
                    (Lookups::load(self.paths.policy_file(id, "names")).into(), interception)
                };
                let (lookups, interception) = self.lookups.entry(id).or_insert_with_key(load).clone();
                let members = found.into_iter().map(|(namespace, attachment)| member(namespace, attachment)).collect();
                networks.push(PolicyNetwork { policy, lookups, interception, podman, host_alias, members });
            }
        }
        self.handles.enforcement.replace(Enforcement::new(networks, self.peers.clone()));
    }

    /// Brings the kernel and the files up to what was last published. Gives the owners whose connections are to be
    /// checked again.
    pub(super) fn apply(&mut self, namespaces: &BTreeMap<String, Namespace>) -> Vec<String> {
        let (enforcement, in_use, mut changed) =
            (self.handles.enforcement.current(), networks_in_use(namespaces), Vec::new());
        let key = |subject: Subject<'_>| (subject.member.attachment.network.id.clone(), subject.network.podman);
        let guarded: HashMap<_, _> = enforcement.networks().map(|members| (key(members[0]), members)).collect();
        let problems = std::mem::take(&mut self.problems);
        for (key, found) in in_use.iter().filter(|((_, podman), _)| *podman != 0) {
            let (namespace, network) = (found[0].0, &found[0].1.network);
            let narrowing =
                |written: &Written| written.members.iter().flat_map(|member| member.1.clone()).collect::<Vec<_>>();
            let rules =
                |written: Option<&Written>| written.map(|written| (Arc::clone(&written.policy), narrowing(written)));
            let before = rules(self.written.get(key).and_then(Option::as_ref));
            let applied = match guarded.get(key) {
                Some(members) => self.write(key, namespace, members),
                None => self.remove(key, namespace, &network.bridge),
            };
            if let Err(error) = applied.map_err(|error| format!("its policy cannot be applied: {error}")) {
                if problems.get(&network.id) != Some(&error) {
                    warn!("network {}: {error}", network.name);
                }
                self.problems.insert(network.id.clone(), error);
            }
            if before != rules(self.written.get(key).and_then(Option::as_ref)) {
                changed.extend(found.iter().map(|(namespace, _)| namespace.record().owner.clone()));
            }
        }
        self.written.retain(|key, _| in_use.contains_key(key));
        for (id, (lookups, _)) in self.lookups.extract_if(|id, _| guarded.keys().all(|key| key.0 != *id)) {
            lookups.remove_file();
            let _ = ClientRules::default().save(&self.paths, &id);
        }
        self.filters
            .extract_if(|podman, _| guarded.keys().all(|key| key.1 != *podman))
            .for_each(|(_, filter)| filter.close());
        changed
    }

    fn write(&mut self, key: &Key, namespace: &Namespace, members: &[Subject<'_>]) -> io::Result<()> {
        let explain =
            |error| io::Error::other(format!("{error}; the kernel needs nfnetlink_queue and nftables for bridges"));
        if !self.filters.contains_key(&key.1) {
            let filter = Filter::start(podman_namespace(namespace)?, key.1, &mut self.stored, self.handles.clone());
            self.filters.insert(key.1, filter.map_err(explain)?);
        }
        let (wanted, old) = (describe(members, self.filters[&key.1].ports()), self.written.remove(key).flatten());
        if old.as_ref().is_none_or(|old| old.policy != wanted.policy) {
            let policies = vec![wanted.policy.stored(Kind::is_inbound)];
            ClientRules { policies, ..ClientRules::default() }.save(&self.paths, &key.0)?;
        }
        if old.as_ref() != Some(&wanted) {
            // A flow that was never judged has the mark 0.
            self.generation = self.generation.wrapping_add(1).max(1);
            let mut nftables = nftables(namespace)?;
            let mut commit = |xtables| nftables.commit(&wanted.tables.update(self.generation, xtables));
            if let Err(error) = commit(false).or_else(|_| commit(true)) {
                if !wanted.tables.audit {
                    nftables.commit(&tables::closed(&wanted.tables.bridge))?;
                }
                return Err(explain(error));
            }
        }
        self.written.insert(key.clone(), Some(wanted));
        Ok(())
    }

    /// A network that is new to this daemon may have tables too, from an earlier one.
    fn remove(&mut self, key: &Key, namespace: &Namespace, bridge: &str) -> io::Result<()> {
        if self.written.get(key).is_none_or(Option::is_some) {
            let (mut nftables, (kind, _, query)) = (nftables(namespace)?, tables::query(bridge));
            if nftables.get(kind, &query).is_ok() {
                nftables.commit(&tables::removal(bridge))?;
            }
            self.written.insert(key.clone(), None);
        }
        Ok(())
    }

    /// Writes the file for a namespace's port helper. Gives whether that has changed.
    pub(super) fn save_client_rules(&self, owner: &str) -> io::Result<bool> {
        let (enforcement, mut rules) = (self.handles.enforcement.current(), ClientRules::default());
        for Subject { network, member, .. } in enforcement.of(owner).filter(|subject| subject.has_rules(true)) {
            rules.networks.insert(member.attachment.network.id.clone());
            for mut narrowing in member.narrowing.iter().cloned() {
                narrowing.audit = network.policy.audit;
                rules.policies.push(narrowing.stored(Kind::is_inbound));
            }
        }
        rules.save(&self.paths, owner)
    }
}
