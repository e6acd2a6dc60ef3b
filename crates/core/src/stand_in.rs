//! Stand-in addresses, for clients whose own address a server cannot be shown.
//!
//! They come from ranges that no network uses, so that no server trusts them: the reserved 240.0.0.0/4, and IPv6's
//! discard prefix 100::/64.

use std::hash::Hasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::bytes::{from_bits, to_bits};

/// The address at which IPv6 clients reach a container that has no IPv6 address.
pub const CONTAINER: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1);

pub fn range(ipv6: bool) -> IpNet {
    match ipv6 {
        true => IpNet::new_assert(CONTAINER.into(), 64).trunc(),
        false => IpNet::new_assert(Ipv4Addr::new(240, 0, 0, 0).into(), 4),
    }
}

/// The same client always gets the same stand-in. Without the `key`, nobody can choose an address whose stand-in is
/// another client's, to have that one banned.
#[allow(deprecated, reason = "the one hash of the standard library that is the same in every release")]
pub fn of(client: IpAddr, key: &str, ipv6: bool) -> IpAddr {
    let mut hasher = std::hash::SipHasher::new();
    hasher.write(key.as_bytes());
    hasher.write(&to_bits(client).to_be_bytes());
    let range = range(ipv6);
    // The first two addresses and the last have other meanings.
    let offset = 2 + u128::from(hasher.finish()) % (to_bits(range.hostmask()) - 2);
    from_bits(to_bits(range.addr()) + offset, range.addr())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_client_has_one_stand_in_of_its_own_in_the_range() {
        let clients = (0..500).map(|last| IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, last]));
        for ipv6 in [false, true] {
            let all: HashSet<_> = clients.clone().map(|client| of(client, "key", ipv6)).collect();
            assert_eq!(all.len(), 500);
            assert!(all.iter().all(|address| range(ipv6).contains(address)));
            assert!(clients.clone().all(|client| all.contains(&of(client, "key", ipv6))));
            assert!(clients.clone().all(|client| !all.contains(&of(client, "another", ipv6))));
        }
    }
}
