//! nftables sets and verdict maps, and looking up a partly known packet in them.

use std::time::Duration;

use super::attribute::*;
use super::packet::Packet;
use super::rule::{Operand, Verdict};
use crate::bytes::field;
use crate::netlink::Attributes;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Element {
    key: Box<[u8]>,
    /// False for the key just past an interval. That sorts before an interval which starts at the same key.
    member: bool,
    /// With intervals in several fields, the upper end of each.
    key_end: Option<Box<[u8]>>,
    /// The element neither expires nor has a limit or a quota of its own.
    permanent: bool,
    verdict: Option<Verdict>,
}

impl Element {
    /// `None` for a catch-all element, which has no key.
    pub(crate) fn parse(element: Attributes<'_>, verdict: Option<Verdict>) -> Option<Self> {
        let temporary = [ELEMENT_EXPIRATION, ELEMENT_EXPRESSIONS].iter().any(|&kind| element.get(kind).is_some())
            || !matches!(element.nested(ELEMENT_EXPRESSION).text(EXPRESSION_NAME), "" | "counter");
        Some(Self {
            key: value(element, ELEMENT_KEY)?.into(),
            member: number(element, ELEMENT_FLAGS).unwrap_or(0) & libc::NFT_SET_ELEM_INTERVAL_END == 0,
            key_end: value(element, ELEMENT_KEY_END).map(Into::into),
            permanent: !temporary,
            verdict,
        })
    }

    pub(crate) fn time_left(element: Attributes<'_>) -> Option<Duration> {
        element.get(ELEMENT_EXPIRATION).map(|time| Duration::from_millis(u64::from_be_bytes(field(time, 0))))
    }

    /// Whether each field of `key` lies in this element's interval for it. `starts` has the fields' offsets.
    fn spans(&self, key: &[u8], starts: &[usize]) -> bool {
        let (low, high) = (&self.key, self.key_end.as_ref().unwrap_or(&self.key));
        let ends = starts.iter().copied().skip(1).chain([key.len()]);
        starts
            .iter()
            .zip(ends)
            .all(|(&start, end)| (low.get(start..end)..=high.get(start..end)).contains(&key.get(start..end)))
    }
}

/// What a lookup may find. `member` is `None` if that depends on something unknown.
pub(crate) struct Found<'a> {
    pub(crate) member: Option<bool>,
    pub(crate) verdicts: &'a [Verdict],
}

impl Found<'_> {
    /// The result for a set that we could not read.
    pub(crate) const ANYTHING: Self = Self { member: None, verdicts: &[Verdict::Stop] };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Set {
    key_length: usize,
    intervals: bool,
    /// Sorted.
    elements: Vec<Element>,
    /// Each verdict of a map, once.
    verdicts: Vec<Verdict>,
}

impl Set {
    pub(crate) fn new(key_length: usize, intervals: bool, mut elements: Vec<Element>) -> Self {
        elements.sort_unstable();
        let mut verdicts: Vec<_> = elements.iter().filter_map(|element| element.verdict).collect();
        verdicts.sort_unstable();
        verdicts.dedup();
        Self { key_length, intervals, elements, verdicts }
    }

    /// The packet's key, and where each of its fields starts. Fields are padded to whole words.
    fn key(&self, operands: &[Operand], packet: &Packet) -> Option<(Vec<u8>, Vec<usize>)> {
        let (mut key, mut starts, mut operands) = (Vec::new(), Vec::new(), operands.iter());
        while key.len() < self.key_length {
            let operand = operands.next()?;
            starts.push(key.len());
            key.extend(packet.load(operand).exact()?.to_be_bytes().iter().take(operand.length.next_multiple_of(4)));
        }
        key.truncate(self.key_length);
        Some((key, starts))
    }

    /// Looks the packet up, and adds to `work` the number of elements that had to be tried one by one.
    pub(crate) fn find(&self, operands: &[Operand], packet: &Packet, work: &mut usize) -> Found<'_> {
        let Some((key, starts)) = self.key(operands, packet) else {
            return Found { member: self.elements.is_empty().then_some(false), verdicts: &self.verdicts };
        };
        let up_to_key = &self.elements[..self.elements.partition_point(|element| *element.key <= *key)];
        let element = if self.intervals && starts.len() > 1 {
            *work += up_to_key.len();
            let mut spanning = up_to_key.iter().filter(|element| element.spans(&key, &starts));
            match (spanning.next(), spanning.next()) {
                // Of two that overlap, the kernel takes the older, and a dump does not say which that is.
                (Some(_), Some(_)) => return Found { member: None, verdicts: &self.verdicts },
                (only, _) => only,
            }
        } else {
            up_to_key.last().filter(|element| element.member && (self.intervals || *element.key == *key))
        };
        match element {
            Some(element) => Found { member: element.permanent.then_some(true), verdicts: element.verdict.as_slice() },
            None => Found { member: Some(false), verdicts: &[] },
        }
    }
}
