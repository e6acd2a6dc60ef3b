//! Builds a [`Ruleset`] from the kernel's nftables dumps, within limits, since a container controls their size.

use std::collections::HashSet;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attribute::*;
use super::expression::{Parser, verdict};
use super::names::{Names, Table};
use super::rule::{Action, Condition, Effect, Rule, Verdict};
use super::ruleset::{Hook, Ruleset};
use super::set::{Element, Set};
use super::{Dumps, EVERY_FAMILY, netavark, writer};
use crate::netlink::{Attributes, push_attribute};
use crate::policy::Rules;

// Past either of these two, the ruleset counts as stopping everything.
const MAX_CHAINS: usize = 4096;
/// One for each rule, and one for each of its conditions and effects.
const MAX_WEIGHT: usize = 1 << 15;

// A set past either of these two may hold anything.
const MAX_SETS: usize = 4096;
/// In all sets together. An interval takes two.
const MAX_ELEMENTS: usize = 1 << 15;

/// Whose network namespace a ruleset is in.
pub enum Owner<'a> {
    Container,
    /// Netavark's rules do not count here. The function says whether an interface's name may be a bridge's.
    Podman(&'a mut dyn FnMut(&str) -> bool),
}

/// A namespace's rules as they were when read.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub rules: Rules,
    /// When the first element of a set expires, which the kernel does not announce.
    expires: Option<Instant>,
}

impl Snapshot {
    pub fn is_current(&self, now: Instant) -> bool {
        self.expires.is_none_or(|at| now < at)
    }
}

pub fn read(source: &mut dyn Dumps, owner: &mut Owner<'_>, now: Instant) -> io::Result<Snapshot> {
    let mut reader = Reader::default();
    reader.ruleset.forwards = matches!(owner, Owner::Podman(_));
    let complete = source.dump(libc::NFT_MSG_GETCHAIN, &EVERY_FAMILY, &mut |body| reader.add_chain(body, owner))?
        && source.dump(libc::NFT_MSG_GETRULE, &EVERY_FAMILY, &mut |body| reader.add_rule(body, owner))?;
    let mut snapshot = Snapshot::default();
    if !complete {
        snapshot.rules.add_opaque_filter();
    } else if reader.filters {
        reader.read_sets(source)?;
        snapshot.expires = reader.time_left.and_then(|left| now.checked_add(left));
        let diverts = reader.diverts();
        let nftables = Some(Arc::new(reader.ruleset));
        snapshot.rules = Rules { filters: true, diverts, nftables, ..Rules::default() };
    }
    Ok(snapshot)
}

/// Whether this one message brings a chain or a rule that filters. Sets and other objects do so only through a rule.
pub(super) fn filters(kind: i32, body: &[u8], owner: &mut Owner<'_>) -> bool {
    let mut reader = Reader::default();
    let read = match kind {
        libc::NFT_MSG_NEWCHAIN => reader.add_chain(body, owner),
        libc::NFT_MSG_NEWRULE => reader.add_rule(body, owner),
        _ => return false,
    };
    read.is_break() || reader.filters
}

fn continue_if(wanted: bool) -> ControlFlow<()> {
    if wanted { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}

fn table_of(body: &[u8]) -> (Table, Attributes<'_>) {
    let (family, found) = split(body);
    (Table { family, name: found.text(TABLE).into() }, found)
}

/// Like [`table_of`], unless the table is one of our own. A container can name its tables as it likes.
fn strangers<'a>(body: &'a [u8], owner: &Owner<'_>) -> Option<(Table, Attributes<'a>)> {
    let is_ours = |table: &Table| matches!(owner, Owner::Podman(_)) && table.name.starts_with(writer::PREFIX);
    Some(table_of(body)).filter(|(table, _)| !is_ours(table))
}

/// What a set's own message says of it.
struct Declaration {
    set: usize,
    flags: i32,
    key_length: usize,
}

#[derive(Default)]
struct Reader {
    ruleset: Ruleset,
    chains: Names,
    sets: Names,
    /// The sets that rules look into, and those that rules change.
    consulted: HashSet<usize>,
    updated: HashSet<usize>,
    /// Something other than netavark's rules expects to see packets.
    filters: bool,
    weight: usize,
    elements: usize,
    time_left: Option<Duration>,
}

impl Reader {
    fn add_chain(&mut self, body: &[u8], owner: &Owner<'_>) -> ControlFlow<()> {
        let Some((table, found)) = strangers(body, owner) else { return ControlFlow::Continue(()) };
        let chain = self.chains.number(&table, found.text(CHAIN_NAME));
        self.ruleset.chains.resize_with(self.chains.count(), Vec::new);
        if let Some(hook) = found.get(CHAIN_HOOK).map(Attributes) {
            let drops_by_default = number(found, CHAIN_POLICY) == Some(libc::NF_DROP);
            self.filters |= drops_by_default;
            self.ruleset.hooks.push(Hook {
                chain,
                family: table.family,
                number: number(hook, HOOK_NUMBER).unwrap_or(-1),
                priority: number(hook, HOOK_PRIORITY).unwrap_or(i32::MIN),
                nat: found.text(CHAIN_TYPE) == "nat",
                drops_by_default,
            });
        }
        continue_if(self.chains.count() <= MAX_CHAINS)
    }

    /// Netavark's drops and translations are not kept, so a user's jump to their chains counts as a stop.
    fn stop_if_conditional(&self, verdict: Verdict) -> Verdict {
        let (Verdict::Jump(to) | Verdict::Goto(to)) = verdict else { return verdict };
        if self.ruleset.forwards && netavark::is_conditional(self.chains.name(to)) { Verdict::Stop } else { verdict }
    }

    fn add_rule(&mut self, body: &[u8], owner: &mut Owner<'_>) -> ControlFlow<()> {
        let Some((table, found)) = strangers(body, owner) else { return ControlFlow::Continue(()) };
        let chain = self.chains.number(&table, found.text(RULE_CHAIN));
        let mut rule = Parser::new(&table, &mut self.chains, &mut self.sets).parse(found.nested(RULE_EXPRESSIONS));
        let netavarks = match owner {
            Owner::Podman(is_bridge) => netavark::is_netavarks(&rule, chain, &self.chains, is_bridge),
            Owner::Container => false,
        };
        if !netavarks {
            self.note_user_rule(&rule);
            if let Action::Verdict(verdict) = &mut rule.action {
                *verdict = self.stop_if_conditional(*verdict);
            }
        }
        if !netavarks || netavark::may_reach_user_rules(&rule, &self.chains) {
            self.weight += rule.weight();
            self.ruleset.chains.resize_with(self.chains.count(), Vec::new);
            self.ruleset.chains[chain].push(rule);
        }
        continue_if(self.weight <= MAX_WEIGHT && self.chains.count() <= MAX_CHAINS)
    }

    /// Takes note of what a user's rule means for the whole ruleset.
    fn note_user_rule(&mut self, rule: &Rule) {
        self.filters = true;
        self.ruleset.masquerades |= rule.action == Action::Verdict(Verdict::Masquerade);
        for effect in &rule.effects {
            self.ruleset.alters_tracking |= *effect == Effect::Tracking;
            if let Effect::Update(set) = *effect {
                self.updated.insert(set);
            }
        }
        for condition in &rule.conditions {
            if let Condition::Member { lookup, .. } = condition {
                self.consulted.insert(lookup.set);
            }
        }
        if let Action::Map(lookup) = &rule.action {
            self.consulted.insert(lookup.set);
        }
    }

    fn diverts(&self) -> bool {
        (0..self.ruleset.chains.len()).any(|chain| self.ruleset.diverts(chain, self.chains.name(chain).0.family))
    }

    fn read_sets(&mut self, source: &mut dyn Dumps) -> io::Result<()> {
        if self.consulted.is_empty() {
            return Ok(());
        }
        let (mut declared, mut seen) = (Vec::new(), 0);
        source.dump(libc::NFT_MSG_GETSET, &EVERY_FAMILY, &mut |body| {
            declared.extend(self.declaration(body));
            seen += 1;
            continue_if(seen <= MAX_SETS)
        })?;
        // Anonymous sets come first, so that one huge named set cannot use up the limit before they are read.
        declared.sort_by_key(|declared| declared.flags & libc::NFT_SET_ANONYMOUS == 0);
        self.ruleset.sets.resize(self.sets.count(), None);
        for declared in declared {
            self.ruleset.sets[declared.set] = self.read_set(source, &declared)?;
        }
        Ok(())
    }

    /// `None` for a set that no rule looks into, or that packets can change.
    fn declaration(&self, body: &[u8]) -> Option<Declaration> {
        let (table, found) = table_of(body);
        let set = self.sets.find(&table, found.text(SET_NAME))?;
        let (flags, key_length) = (number(found, SET_FLAGS).unwrap_or(0), number(found, SET_KEY_LENGTH)?);
        let wanted = self.consulted.contains(&set) && !self.updated.contains(&set);
        wanted.then_some(Declaration { set, flags, key_length: key_length.try_into().ok()? })
    }

    fn read_set(&mut self, source: &mut dyn Dumps, declared: &Declaration) -> io::Result<Option<Set>> {
        let (table, name) = self.sets.name(declared.set);
        let (table, mut request) = (table.clone(), vec![table.family as u8, 0, 0, 0]);
        push_attribute(&mut request, TABLE, format!("{}\0", table.name).as_bytes());
        push_attribute(&mut request, SET_NAME, format!("{name}\0").as_bytes());
        let mut elements = Vec::new();
        let dumped = source.dump(libc::NFT_MSG_GETSETELEM, &request, &mut |body| {
            let listed = split(body).1.nested(ELEMENTS);
            elements.extend(listed.map(|(_, element)| self.element(Attributes(element), &table)));
            continue_if(self.elements <= MAX_ELEMENTS && self.chains.count() <= MAX_CHAINS)
        });
        let complete = match dumped {
            // The set has just been deleted.
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => false,
            dumped => dumped?,
        };
        let elements = elements.into_iter().collect::<Option<Vec<_>>>().filter(|_| complete);
        let intervals = declared.flags & libc::NFT_SET_INTERVAL != 0;
        Ok(elements.map(|elements| Set::new(declared.key_length, intervals, elements)))
    }

    fn element(&mut self, element: Attributes<'_>, table: &Table) -> Option<Element> {
        self.elements += 1;
        self.time_left = self.time_left.into_iter().chain(Element::time_left(element)).min();
        let verdict = verdict(element.nested(ELEMENT_DATA), table, &mut self.chains);
        Element::parse(element, verdict.map(|verdict| self.stop_if_conditional(verdict)))
    }
}
