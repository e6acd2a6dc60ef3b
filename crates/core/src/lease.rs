//! Choosing a lease: the part of a multinode network's address range that one node gives to its containers.

use ipnet::IpNet;

use crate::bytes::{from_bits, to_bits};

/// What fits into 1500 bytes with WireGuard's headers, over IPv6 too.
pub const TUNNEL_MTU: u16 = 1420;

pub fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// Joins subnets with commas, as in the `cluster_subnet` option.
pub fn list(subnets: &[IpNet]) -> String {
    subnets.iter().map(IpNet::to_string).collect::<Vec<_>>().join(",")
}

/// The prefix length of one node's part of `range`: /24 or /64, or a sixteenth of a small range, down to eight
/// addresses. `None` if the range cannot hold two parts.
pub fn part_length(range: IpNet) -> Option<u8> {
    let usual = if range.addr().is_ipv4() { 24 } else { 64 };
    let length = (range.prefix_len() + 4).max(usual).min(range.max_prefix_len() - 3);
    (length > range.prefix_len()).then_some(length)
}

/// The first free part of `range`, searching from the one that `seed` picks. Nodes with different seeds seldom choose
/// the same part, even when one joins a Consul that has lost the others' leases.
pub fn free_part(range: IpNet, taken: &[IpNet], seed: u64) -> Option<IpNet> {
    let length = part_length(range)?;
    let (shift, base) = (range.max_prefix_len() - length, to_bits(range.network()));
    let count = 1u128 << (length - range.prefix_len());
    let (start, mut step) = (u128::from(seed) % count, 0);
    while step < count {
        let first = base + (((start + step) % count) << shift);
        let part = IpNet::new(from_bits(first, range.addr()), length).ok()?;
        let Some(other) = taken.iter().find(|other| overlap(part, **other)) else { return Some(part) };
        step += ((to_bits(other.broadcast()) - first) >> shift) + 1;
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn net(text: &str) -> IpNet {
        text.parse().unwrap()
    }

    #[test]
    fn a_part_has_the_usual_size_unless_the_range_is_small() {
        let ranges = ["10.0.0.0/8", "10.0.0.0/20", "10.0.0.0/24", "10.0.0.0/28", "10.0.0.0/29", "fd::/48", "fd::/64"];
        let lengths = [Some(24), Some(24), Some(28), Some(29), None, Some(64), Some(68)];
        assert_eq!(ranges.map(|range| part_length(net(range))), lengths);
    }

    #[test]
    fn a_large_lease_is_skipped_in_one_step() {
        let found = free_part(net("fd00::/8"), &[net("fd00::/9"), net("10.0.0.0/8")], 7);
        assert_eq!(found, Some(net("fd80::/64")));
        assert_eq!(free_part(net("fd00::/8"), &[net("fd00::/8")], u64::MAX), None);
    }

    proptest! {
        #[test]
        fn parts_never_overlap_and_run_out_only_when_none_is_free(
            length in 18u8..=28,
            given in prop::collection::vec((any::<u16>(), 19u8..=30), 0..6),
            seed in any::<u64>(),
        ) {
            let range = IpNet::new([10, 90, 0, 0].into(), length).unwrap();
            let inside = |(low, length): (u16, u8)| IpNet::new([10, 90, (low >> 10) as u8, low as u8].into(), length);
            let mut taken: Vec<_> = given.into_iter().map(|given| inside(given).unwrap().trunc()).collect();
            while let Some(part) = free_part(range, &taken, seed.rotate_left(taken.len() as u32)) {
                prop_assert!(range.contains(&part) && !taken.iter().any(|&other| overlap(part, other)));
                taken.push(part);
            }
            for part in range.subnets(part_length(range).unwrap()).unwrap() {
                prop_assert!(taken.iter().any(|&other| overlap(part, other)));
            }
        }
    }
}
