//! A policy's four lists, their stored form, and the decision.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use super::rule::{Host, Rule, is_private, parse_rules};
use crate::policy::bare;
use crate::ports::Transport;

/// In all lists of one policy.
pub const MAX_RULES: usize = 200_000;
/// An annotation travels in the messages of a container's start.
const MAX_ANNOTATION: usize = 4096;

/// A policy as network options: each list under its name, and [`Policy::MODE`].
pub type Stored = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allow,
    Deny,
    AllowFrom,
    DenyFrom,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Allow, Self::Deny, Self::AllowFrom, Self::DenyFrom];

    pub fn name(self) -> &'static str {
        ["allow", "deny", "allow_from", "deny_from"][self as usize]
    }

    pub fn allows(self) -> bool {
        matches!(self, Self::Allow | Self::AllowFrom)
    }

    pub fn is_inbound(self) -> bool {
        matches!(self, Self::AllowFrom | Self::DenyFrom)
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = bare(text).to_ascii_lowercase().replace('-', "_");
        let wrong = || format!("list {text:?} is not one of allow, deny, allow_from, deny_from");
        Self::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(wrong)
    }
}

/// A name that stands for a peer: a container's, or one that has resolved to its address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerName {
    pub name: Box<str>,
    /// An allow rule may go by it. A deny rule always does.
    pub opens: bool,
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Peer<'a> {
    /// Never IPv4-mapped.
    pub address: IpAddr,
    pub names: &'a [PeerName],
    pub transport: Option<Transport>,
    /// The server's.
    pub port: u16,
    /// It is a container of the same network. For a client, that is one on the same host.
    pub is_neighbour: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict<'a> {
    pub allowed: bool,
    /// The list that has decided, and its rule. An allow list that refuses has none.
    pub by: Option<(Kind, Option<&'a Rule>)>,
}

/// Rules in order, so that those for one host lie together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct List {
    rules: Vec<Rule>,
    /// The prefix lengths of its ranges, each with whether it is IPv6's.
    lengths: Vec<(bool, u8)>,
}

impl List {
    /// Of rules that are alike, the one that lasts longest stays.
    fn new(mut rules: Vec<Rule>) -> Self {
        let key = |rule: &Rule| (rule.transport, rule.ports, std::cmp::Reverse(rule.until.unwrap_or(u64::MAX)));
        rules.sort_unstable_by(|one, other| one.host.cmp(&other.host).then_with(|| key(one).cmp(&key(other))));
        rules.dedup_by(|later, kept| later.is_like(kept));
        rules.shrink_to_fit();
        let length = |rule: &Rule| {
            if let Host::Range(range) = rule.host { Some((range.addr().is_ipv6(), range.prefix_len())) } else { None }
        };
        let lengths: std::collections::BTreeSet<_> = rules.iter().filter_map(length).collect();
        Self { rules, lengths: lengths.into_iter().collect() }
    }

    fn of(&self, host: Host) -> impl Iterator<Item = &Rule> {
        let first = self.rules.partition_point(|rule| rule.host < host);
        self.rules[first..].iter().take_while(move |rule| rule.host == host)
    }

    fn for_name<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Rule> {
        let parents = name.match_indices('.').map(|(dot, _)| Host::Below(name[dot + 1..].into()));
        [Host::Name(name.into())].into_iter().chain(parents).flat_map(|host| self.of(host))
    }

    /// The rules whose host is the peer, whatever their ports. `private` and `public` are not for neighbours.
    fn for_peer<'a>(&'a self, peer: Peer<'_>, allows: bool) -> impl Iterator<Item = &'a Rule> {
        let names =
            peer.names.iter().filter(move |name| name.opens || !allows).flat_map(|name| self.for_name(&name.name));
        let lengths = self.lengths.iter().filter(move |(ipv6, _)| *ipv6 == peer.address.is_ipv6());
        let ranges = lengths.map(move |&(_, length)| Host::Range(IpNet::new_assert(peer.address, length).trunc()));
        let class = (!peer.is_neighbour).then(|| if is_private(peer.address) { Host::Private } else { Host::Public });
        names.chain(ranges.chain(class).chain([Host::Any]).flat_map(|host| self.of(host)))
    }

    fn has_names(&self) -> bool {
        self.rules.last().is_some_and(|rule| matches!(rule.host, Host::Name(_) | Host::Below(_)))
    }
}

/// Rules that pick connections out, and decide nothing.
#[derive(Debug, Default)]
pub struct Selection(List);

impl Selection {
    pub fn new(rules: Vec<Rule>) -> Self {
        Self(List::new(rules))
    }

    pub fn covers(&self, peer: Peer<'_>) -> bool {
        self.0.for_peer(peer, false).any(|rule| rule.covers(peer.transport, peer.port))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// It refuses nothing, and what it would refuse is logged.
    pub audit: bool,
    /// An allow list that is there but empty allows nothing.
    lists: [Option<List>; 4],
}

impl Policy {
    /// The option that holds `enforce` or `audit`.
    pub const MODE: &str = "policy";

    pub fn is_option(name: &str) -> bool {
        name == Self::MODE || Kind::ALL.iter().any(|kind| kind.name() == name)
    }

    /// Gives whether the mode is `audit`.
    pub fn parse_mode(text: &str) -> Result<bool, String> {
        match bare(text).to_ascii_lowercase().as_str() {
            "enforce" => Ok(false),
            "audit" => Ok(true),
            _ => Err(format!("policy {text:?} is not one of enforce, audit")),
        }
    }

    pub fn mode(&self) -> &'static str {
        if self.audit { "audit" } else { "enforce" }
    }

    /// It takes the place of a policy that cannot be read.
    pub fn closed() -> Self {
        let all = || Some(List::new(vec![Rule { host: Host::Any, transport: None, ports: None, until: None }]));
        Self { audit: false, lists: [None, all(), None, all()] }
    }

    /// Reads a network's options. An audit with no list at all has an empty allow list, and so logs everything.
    pub fn parse(options: &Stored) -> Result<Self, String> {
        let audit = options.get(Self::MODE).map_or(Ok(false), |mode| Self::parse_mode(mode))?;
        let mut policy = Self { audit, ..Self::default() };
        for (kind, text) in Kind::ALL.into_iter().filter_map(|kind| Some((kind, options.get(kind.name())?))) {
            let rules = parse_rules(text).take(MAX_RULES + 1).collect::<Result<_, _>>();
            policy.add(kind, rules.map_err(|(_, why)| format!("{}: {why}", kind.name()))?)?;
        }
        if audit && policy.is_empty() {
            policy.add(Kind::Allow, Vec::new())?;
        }
        Ok(policy)
    }

    /// The lists that are `wanted`, as [`Self::parse`] reads them. Nothing if there is none.
    pub fn stored(&self, wanted: impl Fn(Kind) -> bool) -> Stored {
        let text = |rules: &[Rule]| rules.iter().map(|rule| format!("{rule:#}")).collect::<Vec<_>>().join(",");
        let lists = Kind::ALL.into_iter().filter(|&kind| wanted(kind));
        let mut stored: Stored = lists.filter_map(|kind| Some((kind.name().into(), text(self.rules(kind)?)))).collect();
        stored.extend((!stored.is_empty()).then(|| (Self::MODE.into(), self.mode().into())));
        stored
    }

    pub fn rules(&self, kind: Kind) -> Option<&[Rule]> {
        self.list(kind).map(|list| &list.rules[..])
    }

    fn list(&self, kind: Kind) -> Option<&List> {
        self.lists[kind as usize].as_ref()
    }

    fn set(&mut self, kind: Kind, rules: Vec<Rule>) {
        self.lists[kind as usize] = (kind.allows() || !rules.is_empty()).then(|| List::new(rules));
    }

    pub fn is_empty(&self) -> bool {
        self.lists.iter().all(Option::is_none)
    }

    pub fn has_rules(&self, inbound: bool) -> bool {
        Kind::ALL.into_iter().any(|kind| kind.is_inbound() == inbound && self.list(kind).is_some())
    }

    pub fn add(&mut self, kind: Kind, mut rules: Vec<Rule>) -> Result<(), String> {
        rules.extend(self.lists[kind as usize].take().into_iter().flat_map(|list| list.rules));
        self.set(kind, rules);
        match self.lists.iter().flatten().map(|list| list.rules.len()).sum::<usize>() {
            ..=MAX_RULES => Ok(()),
            _ => Err(format!("a policy holds at most {MAX_RULES} rules; use wider ranges, or *.name")),
        }
    }

    /// Gives how many it has removed.
    pub fn remove(&mut self, kind: Kind, unwanted: impl Fn(&Rule) -> bool) -> usize {
        let Some(List { mut rules, .. }) = self.lists[kind as usize].take() else { return 0 };
        let removed = rules.extract_if(.., |rule| unwanted(rule)).count();
        self.set(kind, rules);
        removed
    }

    /// When the first rule with a time ends.
    pub fn next_end(&self) -> Option<u64> {
        self.lists.iter().flatten().flat_map(|list| &list.rules).filter_map(|rule| rule.until).min()
    }

    fn kinds(inbound: bool) -> [Kind; 2] {
        if inbound { [Kind::AllowFrom, Kind::DenyFrom] } else { [Kind::Allow, Kind::Deny] }
    }

    /// The allow list, unless the peer is a neighbour that it leaves alone. One for clients governs neighbours once
    /// it names a container.
    fn governing(&self, inbound: bool, peer: Peer<'_>) -> Option<&List> {
        self.list(Self::kinds(inbound)[0]).filter(|list| !peer.is_neighbour || (inbound && list.has_names()))
    }

    /// Decides on a connection to `peer`, or `inbound` from it.
    pub fn judge(&self, inbound: bool, peer: Peer<'_>) -> Verdict<'_> {
        let ([allow, deny], covers) = (Self::kinds(inbound), |rule: &&Rule| rule.covers(peer.transport, peer.port));
        if let Some(rule) = self.list(deny).and_then(|list| list.for_peer(peer, false).find(covers)) {
            return Verdict { allowed: false, by: Some((deny, Some(rule))) };
        }
        let found = self.governing(inbound, peer).map(|list| list.for_peer(peer, true).find(covers));
        Verdict { allowed: found.is_none_or(|rule| rule.is_some()), by: found.map(|rule| (allow, rule)) }
    }

    /// Whether it may refuse some connection with this peer, whatever the port.
    pub fn may_refuse(&self, inbound: bool, peer: Peer<'_>) -> bool {
        let denies = |list: &List| list.for_peer(peer, false).next().is_some();
        self.list(Self::kinds(inbound)[1]).is_some_and(denies) || self.governing(inbound, peer).is_some()
    }

    /// The rule that denies a name on every port.
    pub fn denies_name(&self, name: &str) -> Option<&Rule> {
        let list = self.list(Kind::Deny)?;
        list.for_name(name).chain(list.of(Host::Any)).find(|rule| rule.transport.is_none())
    }

    /// Decides whether a name may be looked up: whether some connection to it could be allowed.
    pub fn judge_name(&self, name: &str) -> Verdict<'_> {
        if let Some(rule) = self.denies_name(name) {
            return Verdict { allowed: false, by: Some((Kind::Deny, Some(rule))) };
        }
        let wide = [Host::Public, Host::Any];
        let found = self
            .list(Kind::Allow)
            .map(|list| list.for_name(name).chain(wide.into_iter().flat_map(|host| list.of(host))).next());
        Verdict { allowed: found.is_none_or(|rule| rule.is_some()), by: found.map(|rule| (Kind::Allow, rule)) }
    }
}

/// The lists among a container's annotations. They can come from an image, so they name no file and set no mode.
pub fn annotations<'a>(all: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Stored, String> {
    let mut stored = Stored::new();
    for (name, value) in all {
        let Some(Ok(kind)) = name.to_ascii_lowercase().strip_prefix("io.bypassd.").map(str::parse::<Kind>) else {
            continue;
        };
        if stored.insert(kind.name().into(), value.into()).is_some() || value.len() > MAX_ANNOTATION {
            return Err(format!("annotation {name} is given twice, or is longer than {MAX_ANNOTATION} bytes"));
        }
    }
    Policy::parse(&stored).map_err(|why| format!("annotation io.bypassd.{why}")).map(|_| stored)
}
