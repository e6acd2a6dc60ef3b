//! The tables that bypassd keeps in Podman's namespace and in its own. They filter nothing that is switched, so the reader skips them.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use libc::{NF_INET_LOCAL_OUT, NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST, NF_IP_PRI_RAW};

use super::new_rule::NewRule;
use super::writer::NewTable;

/// On a packet for a transparent socket. It shares no bit with netavark's mark.
pub const TRANSPARENT_MARK: u32 = 0x0b00_0000;

/// Marks the packets that belong to a transparent socket, for a routing rule to deliver. Only the socket itself tells
/// which those are: a server may also use its port for peers that are not our clients.
///
/// They are not tracked, so that netavark translates none of them and a flood of clients fills no table.
pub fn transparent() -> NewTable {
    let ours = || NewRule::default().for_transparent_socket().untrack();
    NewTable::named("relay")
        .chain("prerouting", ("filter", NF_INET_PRE_ROUTING, NF_IP_PRI_RAW), vec![ours().set_mark(TRANSPARENT_MARK)])
        .chain("output", ("filter", NF_INET_LOCAL_OUT, NF_IP_PRI_RAW), vec![ours()])
}

/// Sends what is for `host.containers.internal`, which is at `alias`, to the host's present address.
pub fn host_alias(alias: Ipv4Addr, host: Ipv4Addr) -> NewTable {
    let rule = NewRule::default().destination(IpAddr::V4(alias)).translate_to(host.into(), None);
    NewTable::named("host").chain("prerouting", ("nat", NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST), vec![rule])
}

/// Sends every TCP connection to this port, in the namespace behind an inline monitor.
pub fn catch_all(addresses: [IpAddr; 2], port: u16) -> NewTable {
    let of_family = |to: IpAddr| {
        let all = NewRule::default().destination(IpNet::new_assert(to, 0));
        all.protocol(libc::IPPROTO_TCP).translate_to(to, Some(port))
    };
    let hook = ("nat", NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST);
    NewTable::named("monitor").chain("prerouting", hook, addresses.map(of_family).into())
}

/// Joins the tunnel's device to its network's bridge and to nothing else, and keeps netavark from masquerading.
pub fn tunnel(device: &str, bridge: &str) -> NewTable {
    let at = |inward| NewRule::default().interface(inward, device);
    let joined = [true, false].map(|inward| [at(inward).interface(!inward, bridge).accept(), at(inward).discard()]);
    let unchanged = [false, true].map(|ipv6| at(false).keep_source(ipv6));
    NewTable::named(&format!("tunnel_{bridge}"))
        .chain("input", ("filter", libc::NF_INET_LOCAL_IN, NF_IP_PRI_RAW), vec![at(true).discard()])
        .chain("forward", ("filter", libc::NF_INET_FORWARD, NF_IP_PRI_RAW), joined.concat())
        .chain("postrouting", ("nat", libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC - 1), unchanged.into())
}
