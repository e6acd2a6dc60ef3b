//! A parsed nftables rule: its conditions, and what happens to a packet if all of them hold.

/// Up to 16 bytes as one number, the first byte in the highest place. Such numbers sort as the kernel sorts the bytes.
pub(crate) fn aligned(bytes: &[u8]) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
}

/// All bits of the first `length` bytes.
pub(crate) fn ones(length: usize) -> u128 {
    !u128::MAX.checked_shr(8 * length.min(16) as u32).unwrap_or(0)
}

/// Bits of `ct state`.
pub(crate) mod state {
    pub(crate) const INVALID: u32 = 1;
    pub(crate) const ESTABLISHED: u32 = 2;
    pub(crate) const RELATED: u32 = 4;
    pub(crate) const NEW: u32 = 8;
    pub(crate) const UNTRACKED: u32 = 64;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    /// The IP header, from this offset.
    Network(usize),
    /// The TCP header, from this offset.
    Transport(usize),
    Protocol,
    Family,
    EtherType,
    State,
    // The rest are never known of a packet. They tell netavark's rules from others.
    InputName,
    OutputName,
    Mark,
    DestinationType,
}

/// `field & mask ^ xor`, in `length` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operand {
    pub(crate) field: Field,
    pub(crate) length: usize,
    pub(crate) mask: u128,
    pub(crate) xor: u128,
}

impl Operand {
    pub(crate) fn new(field: Field, length: usize) -> Self {
        Self { field, length, mask: ones(length), xor: 0 }
    }

    /// The operand cut to its first `length` bytes, if it has that many.
    pub(crate) fn first(self, length: usize) -> Option<Self> {
        let kept = ones(length);
        (length <= self.length).then_some(Self { length, mask: self.mask & kept, xor: self.xor & kept, ..self })
    }

    pub(crate) fn masked(self, mask: u128, xor: u128) -> Self {
        Self { mask: self.mask & mask, xor: self.xor & mask ^ xor, ..self }
    }
}

/// A set's number, and the operands that follow each other in the registers. The set takes as many as its keys have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Lookup {
    pub(crate) set: usize,
    pub(crate) key: Vec<Operand>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    /// The operand lies in one of the ranges, ends included.
    Within {
        operand: Operand,
        ranges: Vec<[u128; 2]>,
        inverted: bool,
    },
    Member {
        lookup: Lookup,
        inverted: bool,
    },
    Unknown,
}

impl Condition {
    pub(crate) fn equals(operand: Operand, value: u128, inverted: bool) -> Self {
        Self::Within { operand, ranges: vec![[value; 2]], inverted }
    }

    /// What it costs to keep and to test, roughly.
    pub(crate) fn weight(&self) -> usize {
        match self {
            Self::Within { ranges, .. } => ranges.len().max(1),
            Self::Member { lookup, .. } => lookup.key.len().max(1),
            Self::Unknown => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    Continue,
    Accept,
    /// The packet is dropped, rejected, given to a program or rewritten, or we cannot tell what happens to it.
    Stop,
    Return,
    Jump(usize),
    Goto(usize),
    Masquerade,
    SourceNat,
    /// Destination NAT, or a transparent proxy.
    Divert,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Verdict(Verdict),
    /// The verdict is looked up in a map. Without an entry, the next rule follows.
    Map(Lookup),
}

/// What a rule does besides giving a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Count,
    Mark,
    /// It changes how connections are tracked, and so their `ct state`.
    Tracking,
    /// It adds to this set or takes from it, which the kernel does not announce.
    Update(usize),
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub(crate) conditions: Vec<Condition>,
    pub(crate) effects: Vec<Effect>,
    pub(crate) action: Action,
}

impl Rule {
    pub(crate) fn weight(&self) -> usize {
        let key = if let Action::Map(lookup) = &self.action { lookup.key.len() } else { 0 };
        1 + key + self.effects.len() + self.conditions.iter().map(Condition::weight).sum::<usize>()
    }
}
