//! The tables that bypassd keeps in Podman's namespace. They filter nothing that is switched, so the reader skips them.

use std::net::{IpAddr, Ipv4Addr};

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
