//! Seccomp rules that trap `setsockopt` for a few options, and allow it for all others.
//!
//! libseccomp has no "otherwise" for one call and takes one condition for each argument, so the others have to be
//! spelled out, in blocks of numbers that one mask can match. A filter compares 64 bits where the kernel reads 32:
//! every number past the blocks is trapped too, and the daemon looks at its low half.

use bypassd_core::record::Traps;

use super::rule::{ALLOW, Condition, NOTIFY, Rule};

pub(crate) const SETSOCKOPT: &str = "setsockopt";
/// The arguments that hold the level and the name, each with a power of two that is above all in common use.
const LEVEL: (u32, u64) = (1, 512);
const NAME: (u32, u64) = (2, 256);

/// Conditions that together match the `size` numbers from `start` on, but for the exceptions.
fn blocks(index: u32, start: u64, size: u64, exceptions: &[u64]) -> Vec<Condition> {
    match (exceptions.iter().any(|number| (start..start + size).contains(number)), size / 2) {
        (false, _) => vec![Condition::masked(index, !(size - 1), start)],
        (true, 0) => Vec::new(),
        (true, half) => {
            [start, start + half].into_iter().flat_map(|start| blocks(index, start, half, exceptions)).collect()
        }
    }
}

/// For one argument: what to allow, and what lies past the blocks.
fn outside((index, limit): (u32, u64), exceptions: &[u64]) -> impl Iterator<Item = (&'static str, Condition)> + use<> {
    let allowed = blocks(index, 0, limit, exceptions).into_iter().map(|block| (ALLOW, block));
    allowed.chain([(NOTIFY, Condition::at_least(index, limit))])
}

pub(crate) fn rules(traps: Traps) -> Vec<Rule> {
    let mut levels: Vec<_> = traps.options().map(|option| option.0 as u64).collect();
    levels.sort();
    levels.dedup();
    let mut rules: Vec<_> =
        outside(LEVEL, &levels).map(|(action, level)| Rule::new(SETSOCKOPT, action, vec![level])).collect();
    for level in levels {
        let names: Vec<_> =
            traps.options().filter(|option| option.0 as u64 == level).map(|option| option.1 as u64).collect();
        let guarded = names.iter().map(|&name| (NOTIFY, Condition::equal(NAME.0, name)));
        let rule = |(action, name)| Rule::new(SETSOCKOPT, action, vec![Condition::equal(LEVEL.0, level), name]);
        rules.extend(outside(NAME, &names).chain(guarded).map(rule));
    }
    rules
}
