//! Building the API's [`Status`] from the registry and from Podman's network definitions.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use bypassd_core::access::{Kind, Policy, Rule};
use bypassd_core::policy::{self, Accept, Local, Mode, Options, STARTING, Unsealed, Unsupervised};
use bypassd_core::record::{Attachment, Container as Entry, Record};
use bypassd_dbus::{Container, Counts, Network, Status};

use super::phases::{Phase, Phases};
use super::ports;
use crate::registry::definitions::{Definition, Definitions};
use crate::registry::policy_files::Loaded;
use crate::registry::{Namespace, Registry, processes};
use crate::shared::journal::Outcome;
use crate::shared::store::short;

const RELAYED: &str = "it started without traps for accept, so clients are relayed until it is restarted";
const NOT_DIRECT: &str = "it runs with accept=exact: accept=direct needs the guard `seal`, a kernel that lets no former \
                          listener connect, such as Linux 7.3, no NET_ADMIN, and no network with pairs or other hosts";
const STAYS_DIRECT: &str = "under accept=direct its servers keep the host's listeners, until they listen anew";

/// `names` are the containers' current names, by ID.
pub(crate) fn describe(
    registry: &Registry,
    definitions: &Definitions,
    names: &HashMap<String, String>,
    phases: &mut Phases,
) -> Status {
    let (mut containers, mut next_phases, now) = (Vec::new(), HashMap::new(), Instant::now());
    let seal_lack = registry.supervisors().seal().problem();
    let mut networks: BTreeMap<_, _> =
        definitions.networks.iter().map(|found| (&found.network.id, network(registry, found))).collect();
    for namespace in registry.namespaces() {
        let record = namespace.record();
        let first = containers.len();
        let members = record.containers.iter().map(|entry| &entry.id).filter(|id| **id != record.owner);
        for id in members.chain([&record.owner]) {
            let (entry, phase) = (record.container(id), phases.next(id, namespace.state().is_supervising(id), now));
            next_phases.insert(id.clone(), phase);
            let named = |why: Unsupervised| Some((why.name(), why.text()));
            let reason = match (entry.and_then(|entry| entry.unsupervised), phase) {
                // A `podman exec` brings a listener of its own, which is no help to the container's other processes.
                (Some(why @ Unsupervised::LostListener), _) if processes::is_running(record, id) => named(why),
                (Some(Unsupervised::LostListener), _) => continue,
                (_, Phase::Supervised) => None,
                _ if record.attachments.is_empty() => continue,
                (Some(why), _) => named(why),
                (None, Phase::Starting(_)) => Some(STARTING),
                (None, Phase::Overdue) if entry.is_none() => named(Unsupervised::NoHook),
                (None, Phase::Overdue) if processes::is_filtered(record, id) => named(Unsupervised::LostListener),
                (None, Phase::Overdue) if *id == record.owner => Some(STARTING),
                (None, _) => continue,
            };
            let mut found = container(namespace, id, entry, reason);
            if found.supervised {
                describe_guard(&mut found, record, seal_lack);
            }
            names.get(id).inspect(|name| found.name.clone_from(name));
            containers.push(found);
        }
        for attachment in &record.attachments {
            let unlisted = || {
                let subnets = attachment.addresses.iter().map(|address| address.trunc()).collect();
                network(registry, &Definition { network: attachment.network.clone(), subnets })
            };
            let ids = containers[first..].iter().map(|container| container.id.clone());
            networks.entry(&attachment.network.id).or_insert_with(unlisted).containers.extend(ids);
        }
    }
    phases.replace(next_phases);
    let mut networks: Vec<_> = networks.into_values().collect();
    networks.sort_by(|one, other| one.name.cmp(&other.name));
    containers.sort_by(|one, other| one.name.cmp(&other.name));
    let version = env!("CARGO_PKG_VERSION").into();
    let (kernel_lack, seal_lack) = (registry.missing_feature().map(String::from), seal_lack.map(String::from));
    let settings_problem = registry.settings_problem().map(String::from);
    Status { version, kernel_lack, seal_lack, settings_problem, networks, containers, nodes: Vec::new() }
}

/// Shows networks with `local=sockmap` as the pairs that they are while the sockmap helper joins nothing, and why.
pub(crate) fn describe_sockmap_fallback(status: &mut Status, why: &str) {
    for network in status.networks.iter_mut().filter(|network| network.local == Local::Sockmap.name()) {
        network.local = Local::Pair.name().into();
        network.notice = Some(format!("local=sockmap falls back to pair: {why}"));
    }
}

/// A long list is given by its length.
fn policy_options(policy: &Policy) -> impl Iterator<Item = (String, String)> {
    const MAX_SHOWN: usize = 4;
    let text = |rules: &[Rule]| match rules.len() {
        1..=MAX_SHOWN => rules.iter().map(Rule::to_string).collect::<Vec<_>>().join(","),
        count => format!("({count} rules)"),
    };
    let lists = Kind::ALL.into_iter().filter_map(move |kind| Some((kind.name().into(), text(policy.rules(kind)?))));
    lists.chain((!policy.is_empty()).then(|| (Policy::MODE.into(), policy.mode().into())))
}

fn network(registry: &Registry, Definition { network, subnets }: &Definition) -> Network {
    let set = registry.settings().modes.get(&network.id);
    let others = Options::NAMES.into_iter().filter(|&name| name != "mode");
    let options = others.filter_map(|name| Some((name.to_owned(), network.options.get(name)?)));
    let Loaded { policy, problem, .. } = registry.policy(network);
    Network {
        id: network.id.clone(),
        name: network.name.clone(),
        mode: set.map_or(network.options.mode, |set| set.mode).name().into(),
        configured_mode: set.map_or(network.options.mode, |set| set.configured).name().into(),
        internal: network.internal,
        subnets: subnets.iter().map(ToString::to_string).collect(),
        options: options.filter(|(_, value)| !value.is_empty()).chain(policy_options(&policy)).collect(),
        policy_problem: problem,
        local: network.options.local.name().into(),
        ..Network::default()
    }
}

fn container(namespace: &Namespace, id: &str, entry: Option<&Entry>, reason: Option<(&str, &str)>) -> Container {
    let record = namespace.record();
    let is_owner = id == record.owner;
    let names = [entry.map_or("", |entry| &entry.name), if is_owner { &record.name } else { "" }];
    let limit = entry.and_then(|entry| entry.mode).unwrap_or(Mode::HIGHEST);
    let (mode, notice) = effective_mode(record, entry, reason.is_none());
    let addresses = record.attachments.iter().flat_map(|attachment| &attachment.addresses);
    Container {
        id: id.to_owned(),
        name: names.into_iter().find(|name| !name.is_empty()).unwrap_or(short(id)).to_owned(),
        owner: record.owner.clone(),
        networks: record.attachments.iter().map(|attachment| attachment.network.name.clone()).collect(),
        addresses: addresses.map(ToString::to_string).collect(),
        ports: if is_owner { namespace.ports().into_iter().map(ports::describe).collect() } else { Vec::new() },
        mode: mode.name().into(),
        mode_limit: limit.name().into(),
        supervised: reason.is_none(),
        reason: reason.map(|(name, _)| name.into()),
        reason_text: reason.map(|(_, text)| entry.and_then(Entry::unsupervised_text).unwrap_or_else(|| text.into())),
        notice: notice.map(String::from),
        counts: counts(namespace, entry.map_or(0, |entry| entry.row)),
        ..Container::default()
    }
}

/// Says what keeps a supervised container from using a host socket a second time, and why.
fn describe_guard(container: &mut Container, record: &Record, seal_lack: Option<&str>) {
    let (guard, reason, text) = match (seal_lack, record.unsealed(&container.id)) {
        (Some(why), _) => ("pin", Some(Unsealed::Host.name()), format!("{}: {why}", Unsealed::Host.text())),
        (_, Some(Unsealed::Host)) => ("pin", Some(Unsealed::OldFilter.name()), Unsealed::OldFilter.text().into()),
        (_, Some(why)) => ("pin", Some(why.name()), why.text().into()),
        (_, None) if record.always_pins() => ("seal+pin", Some("option"), "its network has pin=always".into()),
        (_, None) => ("seal", None, "its host sockets follow the host's routing, and cannot connect twice".into()),
    };
    (container.guard, container.guard_reason) = (Some(guard.into()), reason.map(String::from));
    container.guard_text = Some(text);
}

/// A container's mode in effect, with a notice if that is less than is asked for: a seccomp filter cannot be added to
/// a running container.
fn effective_mode(record: &Record, entry: Option<&Entry>, supervised: bool) -> (Mode, Option<&'static str>) {
    let Some(entry) = entry else { return (Mode::Off, None) };
    let modes = record.attachments.iter().map(|found| (found.network.options.mode, found.network.is_closed()));
    let is_direct = |found: &Attachment| found.network.options.accept == Accept::Direct;
    let mode = policy::supervision(modes, entry.mode);
    match (mode, entry.unsupervised) {
        (Ok(_), Some(Unsupervised::ModeOff | Unsupervised::Internal)) => {
            (Mode::Off, Some("it started without traps, so nothing is switched until it is restarted"))
        }
        (Ok(Mode::Multinode), None) if supervised && !entry.traps.accept => (Mode::Multinode, Some(RELAYED)),
        (Ok(Mode::Full), None) if supervised && record.publishes_tcp && !entry.traps.accept && !entry.traps.direct => {
            (Mode::Egress, Some(RELAYED))
        }
        (Ok(mode), None) if supervised && entry.traps.accept && record.attachments.iter().any(is_direct) => {
            (mode, Some(NOT_DIRECT))
        }
        (Ok(Mode::Egress) | Err(Unsupervised::ModeOff), None) if supervised && entry.traps.direct => {
            (mode.unwrap_or(Mode::Off), Some(STAYS_DIRECT))
        }
        (Ok(mode), _) if supervised => (mode, None),
        _ => (Mode::Off, None),
    }
}

fn add_switched(counts: &mut Counts, path: &str, [outward, inward]: [u64; 2]) {
    counts.switched_out += outward;
    counts.switched_in += inward;
    *counts.ways.entry(path.into()).or_default() += outward + inward;
}

fn counts(namespace: &Namespace, row: usize) -> Counts {
    let mut counts = Counts::default();
    for outcome in Outcome::all() {
        match (outcome, namespace.journal().count(row, outcome)) {
            (_, 0) => {}
            (Outcome::SwitchedOut, count) => add_switched(&mut counts, "host", [count, 0]),
            (Outcome::SwitchedIn, count) => add_switched(&mut counts, "host", [0, count]),
            (Outcome::RemoteOut, count) => add_switched(&mut counts, "remote", [count, 0]),
            (Outcome::RemoteIn, count) => add_switched(&mut counts, "remote", [0, count]),
            (Outcome::Paired, count) => add_switched(&mut counts, "pair", [count, 0]),
            (Outcome::Joined, count) => add_switched(&mut counts, "sockmap", [count, 0]),
            (Outcome::PairedIn, count) => add_switched(&mut counts, "pair", [0, count]),
            (Outcome::JoinedIn, count) => add_switched(&mut counts, "sockmap", [0, count]),
            (Outcome::Proxied, count) => add_switched(&mut counts, "proxy", [count, 0]),
            (Outcome::Left(why), count) => counts.left.extend([(why.name().into(), count)]),
            (Outcome::Relayed(why), count) => counts.relayed.extend([(why.name().into(), count)]),
            (Outcome::Refused(why), count) => counts.refused.extend([(why.name().into(), count)]),
        }
    }
    counts
}
