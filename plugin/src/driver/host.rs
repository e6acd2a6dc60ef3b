//! What a new network must fit in with: Podman's other networks, and the host's interfaces and routes.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result};
use bypassd_ipc::containers_conf::Version;
use ipnet::IpNet;
use nix::sys::socket::SockaddrStorage;

use crate::podman::conf::Conf;
use crate::podman::networks::{self, Definition};
use crate::podman::version;

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub podman: Version,
    pub conf: Conf,
    pub networks: Vec<Definition>,
    pub interfaces: BTreeSet<String>,
    /// Each subnet in which the host has an address, with the interface.
    pub subnets: Vec<(IpNet, String)>,
    pub routes: Vec<IpNet>,
}

impl Host {
    pub fn inspect() -> Result<Self> {
        let conf = Conf::load();
        let mut host = Self { podman: version::get(), networks: networks::stored(&conf), conf, ..Self::default() };
        for entry in nix::ifaddrs::getifaddrs().context("cannot list the host's interfaces")? {
            let subnet =
                ip(entry.address).zip(ip(entry.netmask)).and_then(|(ip, mask)| IpNet::with_netmask(ip, mask).ok());
            host.subnets.extend(subnet.map(|subnet| (subnet.trunc(), entry.interface_name.clone())));
            host.interfaces.insert(entry.interface_name);
        }
        let table = |name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
        host.routes = routes(&(table("route") + &table("ipv6_route")));
        Ok(host)
    }
}

fn ip(address: Option<SockaddrStorage>) -> Option<IpAddr> {
    let address = address?;
    address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
}

/// Parses `/proc/net/route` and `ipv6_route`, without default routes and the /1 routes by which VPNs override them.
fn routes(tables: &str) -> Vec<IpNet> {
    let v4 = |hex| Some(IpAddr::from(u32::from_str_radix(hex, 16).ok()?.to_ne_bytes()));
    let destination = |line| match str::split_whitespace(line).collect::<Vec<_>>()[..] {
        [_, address, _, _, _, _, _, mask, _, _, _] => IpNet::with_netmask(v4(address)?, v4(mask)?).ok(),
        [address, length, _, _, _, _, _, _, _, _] => {
            let address = Ipv6Addr::from(u128::from_str_radix(address, 16).ok()?);
            IpNet::new(address.into(), u8::from_str_radix(length, 16).ok()?).ok()
        }
        _ => None,
    };
    tables.lines().filter_map(destination).filter(|route| route.prefix_len() >= 8).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_are_read_from_both_tables_without_the_default_ones() {
        let hex = |bytes| format!("{:08X}", u32::from_ne_bytes(bytes));
        let v4 = |address, mask| format!("wg0\t{}\t00000000\t0001\t0\t0\t0\t{}\t0\t0\t0\n", hex(address), hex(mask));
        let tables = [
            "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n",
            &v4([128, 0, 0, 0], [128, 0, 0, 0]),
            &v4([10, 89, 0, 0], [255, 255, 0, 0]),
            "fd000000000000000000000000000000 40 0 00 0 00000100 00000001 00000000 00000001 eth0\n",
        ];
        assert_eq!(routes(&tables.concat()), ["10.89.0.0/16", "fd00::/64"].map(|net| net.parse::<IpNet>().unwrap()));
    }
}
