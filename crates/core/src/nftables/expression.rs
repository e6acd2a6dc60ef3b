//! Parses the expressions of one nftables rule, which pass values through registers, into a [`Rule`].

use super::attribute::*;
use super::names::{Names, Table};
use super::rule::{Action, Condition, Effect, Field, Lookup, Operand, Rule, Verdict, aligned, ones};
use super::xtables;
use crate::netlink::Attributes;

const NFT_OBJECT_SYNPROXY: i32 = 10;
const NFT_FIB_RESULT_ADDRTYPE: i32 = 3;
const NFTA_FIB_F_DADDR: i32 = 2;

/// The verdict in a `struct nft_data`, if it holds one.
pub(crate) fn verdict(data: Attributes<'_>, table: &Table, chains: &mut Names) -> Option<Verdict> {
    let verdict = Attributes(data.get(DATA_VERDICT)?);
    let mut chain = || chains.number(table, verdict.text(VERDICT_CHAIN));
    Some(match number(verdict, VERDICT_CODE) {
        Some(libc::NF_ACCEPT) => Verdict::Accept,
        Some(libc::NFT_CONTINUE | libc::NFT_BREAK) => Verdict::Continue,
        Some(libc::NFT_RETURN) => Verdict::Return,
        Some(libc::NFT_JUMP) => Verdict::Jump(chain()),
        Some(libc::NFT_GOTO) => Verdict::Goto(chain()),
        _ => Verdict::Stop,
    })
}

/// Which of the 16 words of data a register starts at.
fn word(data: Attributes<'_>, kind: u16) -> Option<usize> {
    match number(data, kind)? {
        register @ libc::NFT_REG_1..=libc::NFT_REG_4 => Some((register - libc::NFT_REG_1) as usize * 4),
        register @ libc::NFT_REG32_00..=libc::NFT_REG32_15 => Some((register - libc::NFT_REG32_00) as usize),
        _ => None,
    }
}

/// For each word, the operand that starts there, if we know it.
#[derive(Default)]
struct Registers([Option<Operand>; 16]);

impl Registers {
    fn get(&self, word: Option<usize>) -> Option<Operand> {
        *self.0.get(word?)?
    }

    fn put(&mut self, word: usize, operand: Operand) {
        let end = word + operand.length.div_ceil(4);
        for (start, held) in self.0.iter_mut().enumerate().take(end) {
            held.take_if(|held| start + held.length.div_ceil(4) > word);
        }
        self.0[word] = Some(operand);
    }

    /// The operands that follow each other from `word` on, which form the key of a set lookup.
    fn key(&self, word: Option<usize>) -> Vec<Operand> {
        let next = |&(word, operand): &(usize, Operand)| {
            let word = word + operand.length.div_ceil(4).max(1);
            Some((word, self.get(Some(word))?))
        };
        std::iter::successors(word.zip(self.get(word)), next).map(|(_, operand)| operand).collect()
    }
}

fn loaded_operand(name: &str, data: Attributes<'_>) -> Option<Operand> {
    let size = |kind| usize::try_from(number(data, kind)?).ok();
    let (field, length) = match (name, number(data, KEY)?) {
        ("payload", libc::NFT_PAYLOAD_NETWORK_HEADER) => (Field::Network(size(PAYLOAD_OFFSET)?), size(PAYLOAD_LENGTH)?),
        ("payload", libc::NFT_PAYLOAD_TRANSPORT_HEADER) => {
            (Field::Transport(size(PAYLOAD_OFFSET)?), size(PAYLOAD_LENGTH)?)
        }
        ("meta", libc::NFT_META_L4PROTO) => (Field::Protocol, 1),
        ("meta", libc::NFT_META_NFPROTO) => (Field::Family, 1),
        ("meta", libc::NFT_META_PROTOCOL) => (Field::EtherType, 2),
        ("meta", libc::NFT_META_IIFNAME) => (Field::InputName, libc::IFNAMSIZ),
        ("meta", libc::NFT_META_OIFNAME) => (Field::OutputName, libc::IFNAMSIZ),
        ("meta", libc::NFT_META_MARK) | ("ct", libc::NFT_CT_MARK) => (Field::Mark, 4),
        ("ct", libc::NFT_CT_STATE) => (Field::State, 4),
        _ => return None,
    };
    (1..=16).contains(&length).then(|| Operand::new(field, length))
}

fn destination_type(data: Attributes<'_>) -> Option<Operand> {
    let asked = (number(data, FIB_RESULT)?, number(data, FIB_FLAGS)?);
    (asked == (NFT_FIB_RESULT_ADDRTYPE, NFTA_FIB_F_DADDR)).then(|| Operand::new(Field::DestinationType, 4))
}

/// What a statement that writes to the packet or its metadata does, unless that may send the packet elsewhere.
fn write_effect(name: &str, data: Attributes<'_>) -> Option<Effect> {
    let in_first_word = || {
        number(data, PAYLOAD_BASE) == Some(libc::NFT_PAYLOAD_NETWORK_HEADER)
            && matches!((number(data, PAYLOAD_OFFSET), number(data, PAYLOAD_LENGTH)), (Some(0), Some(1..=4)))
    };
    match (name, number(data, KEY)?) {
        ("meta", libc::NFT_META_MARK) | ("ct", libc::NFT_CT_MARK) => Some(Effect::Mark),
        ("ct", libc::NFT_CT_ZONE) => Some(Effect::Tracking),
        ("meta", libc::NFT_META_PRIORITY | libc::NFT_META_NFTRACE) | ("ct", _) => Some(Effect::Other),
        // The traffic class and the flow label.
        ("payload", _) if in_first_word() => Some(Effect::Other),
        _ => None,
    }
}

pub(crate) struct Parser<'a> {
    table: &'a Table,
    chains: &'a mut Names,
    sets: &'a mut Names,
    registers: Registers,
    conditions: Vec<Condition>,
    effects: Vec<Effect>,
}

impl<'a> Parser<'a> {
    pub(crate) fn new(table: &'a Table, chains: &'a mut Names, sets: &'a mut Names) -> Self {
        Self { table, chains, sets, registers: Registers::default(), conditions: Vec::new(), effects: Vec::new() }
    }

    pub(crate) fn parse(mut self, mut expressions: Attributes<'_>) -> Rule {
        let action = expressions.find_map(|(_, expression)| {
            let expression = Attributes(expression);
            self.read(expression.text(EXPRESSION_NAME), expression.nested(EXPRESSION_DATA))
        });
        let action = action.unwrap_or(Action::Verdict(Verdict::Continue));
        Rule { conditions: self.conditions, effects: self.effects, action }
    }

    /// Returns the rule's action, if this expression ends the rule.
    fn read(&mut self, name: &str, data: Attributes<'_>) -> Option<Action> {
        let ends = |verdict| Some(Action::Verdict(verdict));
        match name {
            "payload" | "meta" | "ct" if data.get(DESTINATION).is_none() => match write_effect(name, data) {
                Some(effect) => self.effects.push(effect),
                None => return ends(Verdict::Stop),
            },
            "payload" | "meta" | "ct" => self.load(word(data, DESTINATION), loaded_operand(name, data)),
            "fib" => self.load(word(data, DESTINATION), destination_type(data)),
            "bitwise" => self.load(word(data, BITWISE_DESTINATION), self.masked(data)),
            "cmp" => self.conditions.push(self.comparison(data).unwrap_or(Condition::Unknown)),
            "range" => self.conditions.push(self.range(data).unwrap_or(Condition::Unknown)),
            "lookup" => return self.lookup(data),
            "immediate" => match verdict(data.nested(IMMEDIATE_DATA), self.table, self.chains) {
                Some(verdict) => return ends(verdict),
                None => self.registers = Registers::default(),
            },
            "match" => self.conditions.extend(xtables::conditions(data, self.table.family)),
            "target" => match xtables::target(data) {
                xtables::Target::Effect(effect) => self.effects.push(effect),
                xtables::Target::Verdict(verdict) => return ends(verdict),
            },
            "counter" => self.effects.push(Effect::Count),
            "log" | "last" | "dup" => self.effects.push(Effect::Other),
            "notrack" => self.effects.push(Effect::Tracking),
            "dynset" => {
                self.effects.push(Effect::Update(self.sets.number(self.table, data.text(DYNSET_SET))));
                self.conditions.push(Condition::Unknown);
            }
            "objref" if number(data, OBJECT_TYPE) == Some(NFT_OBJECT_SYNPROXY) => return ends(Verdict::Stop),
            "limit" | "quota" | "connlimit" | "objref" | "flow_offload" => self.conditions.push(Condition::Unknown),
            "byteorder" | "exthdr" | "hash" | "inner" | "numgen" | "osf" | "rt" | "socket" | "tunnel" | "xfrm" => {
                self.load(None, None);
            }
            "masq" => return ends(Verdict::Masquerade),
            "nat" if number(data, NAT_TYPE) == Some(libc::NFT_NAT_SNAT) => return ends(Verdict::SourceNat),
            "nat" | "redir" | "tproxy" => return ends(Verdict::Divert),
            _ => return ends(Verdict::Stop),
        }
        None
    }

    /// A load that we do not understand may overwrite any register, and may end the rule for lack of a value.
    fn load(&mut self, word: Option<usize>, operand: Option<Operand>) {
        if let Some((word, operand)) = word.zip(operand) {
            return self.registers.put(word, operand);
        }
        self.registers = Registers::default();
        self.conditions.push(Condition::Unknown);
    }

    fn source(&self, data: Attributes<'_>, length: usize) -> Option<Operand> {
        self.registers.get(word(data, SOURCE))?.first(length)
    }

    /// The result of a `bitwise` expression. `None` for shifts and operations on two registers, which have no mask.
    fn masked(&self, data: Attributes<'_>) -> Option<Operand> {
        let (mask, xor) = (value(data, BITWISE_MASK)?, value(data, BITWISE_XOR)?);
        Some(self.source(data, mask.len())?.masked(aligned(mask), aligned(xor)))
    }

    fn comparison(&self, data: Attributes<'_>) -> Option<Condition> {
        let bytes = value(data, COMPARE_DATA)?;
        let (operand, value, highest) = (self.source(data, bytes.len())?, aligned(bytes), ones(bytes.len()));
        let (range, inverted) = match number(data, OPERATOR)? {
            libc::NFT_CMP_EQ => ([value, value], false),
            libc::NFT_CMP_NEQ => ([value, value], true),
            libc::NFT_CMP_LTE => ([0, value], false),
            libc::NFT_CMP_GT => ([0, value], true),
            libc::NFT_CMP_GTE => ([value, highest], false),
            libc::NFT_CMP_LT => ([value, highest], true),
            _ => return None,
        };
        Some(Condition::Within { operand, ranges: vec![range], inverted })
    }

    fn range(&self, data: Attributes<'_>) -> Option<Condition> {
        let (from, to) = (value(data, RANGE_FROM)?, value(data, RANGE_TO)?);
        let (operand, inverted) = (self.source(data, from.len())?, number(data, OPERATOR)? == libc::NFT_RANGE_NEQ);
        Some(Condition::Within { operand, ranges: vec![[aligned(from), aligned(to)]], inverted })
    }

    fn lookup(&mut self, data: Attributes<'_>) -> Option<Action> {
        let set = self.sets.number(self.table, data.text(LOOKUP_SET));
        let lookup = Lookup { set, key: self.registers.key(word(data, LOOKUP_SOURCE)) };
        match number(data, LOOKUP_DESTINATION) {
            Some(libc::NFT_REG_VERDICT) => return Some(Action::Map(lookup)),
            Some(_) => self.registers = Registers::default(),
            None => {}
        }
        let inverted = number(data, LOOKUP_FLAGS).unwrap_or(0) & libc::NFT_LOOKUP_F_INV != 0;
        self.conditions.push(Condition::Member { lookup, inverted });
        None
    }
}
