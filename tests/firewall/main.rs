//! Our reading of firewall rules, held against the kernel's. Needs `nft`, `iptables-nft`, `ip` and `unshare`.

mod cases;
mod generator;
mod namespace;
mod netavark;
mod random;
mod traffic;
