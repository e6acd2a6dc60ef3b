//! Compares our predictions for firewall rules with the kernel. Needs `nft`, `iptables-nft`, `ip` and `unshare`.

mod cases;
mod generator;
mod namespace;
mod netavark;
mod random;
mod traffic;
