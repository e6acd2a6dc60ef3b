//! Binary forms: the fields of structures such as the kernel's, and IP addresses as numbers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// `N` bytes from the offset `at`, or zeros if `bytes` is too short.
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..at + N).and_then(|part| part.try_into().ok()).unwrap_or([0; N])
}

pub fn to_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// The address with this number, in the same family as `like`.
pub fn from_bits(bits: u128, like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::from_bits(bits as u32).into() } else { Ipv6Addr::from_bits(bits).into() }
}
