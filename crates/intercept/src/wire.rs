//! The two small namespaces on either side of an inline monitor. Every address is both local to them and behind their one
//! interface, so that a connection between them can have any client's and any server's address.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};

use bypassd_core::nftables::own::catch_all;
use bypassd_core::ports::Transport;
use bypassd_sys::ethtool::disable_checksum_offload;
use bypassd_sys::netlink::{Netlink, encode};
use bypassd_sys::netns::NetNs;
use bypassd_sys::routes::{OWN_TABLE, Routes, RoutingRule, family};
use bypassd_sys::spares::wildcard_socket;
use bypassd_sys::tcp;
use ipnet::IpNet;
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteType};
use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, unshare};
use socket2::Socket;

/// The monitor's, on the clients' side and on the servers'.
const INTERFACES: [&str; 2] = ["inspect0", "inspect1"];
const OWN: &str = "wire";
/// No packet on the wire has one of these addresses.
const GATEWAYS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8)), IpAddr::V6(Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 8))];
const SETTINGS: [(&str, &str); 3] = [
    // A client's next connection may have the same ports.
    ("tcp_max_tw_buckets", "0"),
    // What the monitor keeps dropping ends its connection after about 25 s.
    ("tcp_retries2", "6"),
    ("tcp_syn_retries", "2"),
];

fn mac_address(side: usize) -> Vec<u8> {
    vec![2, 0, 0, 0, 0, 1 + side as u8]
}

fn link(name: &str, flags: LinkFlags) -> LinkMessage {
    let mut link = LinkMessage::default();
    (link.header.flags, link.header.change_mask) = (flags, flags);
    link.attributes.push(LinkAttribute::IfName(name.into()));
    link
}

/// Sends all of the family to the other side, and takes all that comes from there.
fn route(netlink: &mut Netlink, gateway: IpAddr, other_side: usize) -> io::Result<()> {
    let (index, mut neighbour, mut route) =
        (if_nametoindex(OWN)?, NeighbourMessage::default(), RouteMessage::default());
    let header = &mut neighbour.header;
    (header.family, header.ifindex, header.state) = (family(gateway), index, NeighbourState::Permanent);
    let address = match gateway {
        IpAddr::V4(address) => NeighbourAddress::Inet(address),
        IpAddr::V6(address) => NeighbourAddress::Inet6(address),
    };
    neighbour.attributes =
        vec![NeighbourAttribute::Destination(address), NeighbourAttribute::LinkLayerAddress(mac_address(other_side))];
    netlink.set(libc::RTM_NEWNEIGH, &encode(&neighbour))?;
    (route.header.address_family, route.header.kind) = (family(gateway), RouteType::Unicast);
    (route.header.protocol, route.header.flags) = (RouteProtocol::Static, RouteFlags::Onlink);
    route.attributes = vec![RouteAttribute::Gateway(gateway.into()), RouteAttribute::Oif(index)];
    netlink.set(libc::RTM_NEWROUTE, &encode(&route))?;
    let (mut routes, to) = (Routes::open()?, IpNet::new_assert(gateway, 0).trunc());
    let inward = RoutingRule { priority: 2, to, only_own: false, mark: None, from: None, table: OWN_TABLE };
    routes.add_rule(RoutingRule { priority: 1, only_own: true, table: libc::RT_TABLE_MAIN.into(), ..inward })?;
    routes.fill_own_table(gateway, None).and_then(|()| routes.add_rule(inward))
}

fn configure(side: usize, monitor: &NetNs) -> io::Result<()> {
    let (mut netlink, mut own) = (Netlink::open(libc::NETLINK_ROUTE)?, link(OWN, LinkFlags::Up));
    let mut peer = link(INTERFACES[side], LinkFlags::empty());
    peer.attributes.push(LinkAttribute::NetNsFd(monitor.as_fd().as_raw_fd()));
    let kind = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer)))];
    own.attributes.extend([LinkAttribute::Address(mac_address(side)), LinkAttribute::LinkInfo(kind)]);
    netlink.set(libc::RTM_SETLINK, &encode(&link("lo", LinkFlags::Up)))?;
    netlink.set(libc::RTM_NEWLINK, &encode(&own))?;
    // A monitor that copies frames from one interface to the other needs them whole.
    disable_checksum_offload(OWN)?;
    SETTINGS.iter().for_each(|(name, value)| drop(fs::write(format!("/proc/sys/net/ipv4/{name}"), value)));
    // The host may have no IPv6.
    let [ipv4, _] = GATEWAYS.map(|gateway| route(&mut netlink, gateway, 1 - side));
    ipv4
}

fn listen() -> io::Result<Socket> {
    let listener = wildcard_socket(Transport::Tcp, 0)?;
    let own = tcp::local_address(&listener)?;
    tcp::make_transparent(&listener, own.is_ipv6()).and_then(|()| listener.listen(libc::SOMAXCONN))?;
    Netlink::open(libc::NETLINK_NETFILTER)?.commit(&catch_all(GATEWAYS, own.port()).addition()).map(|()| listener)
}

/// Gives the monitor its two interfaces. Returns the clients' namespace, and the listener that gets all of its connections.
pub(crate) fn lay(monitor: &NetNs) -> io::Result<(NetNs, Socket)> {
    let change = |kind, flags| {
        let mut netlink = monitor.enter(|| Netlink::open(libc::NETLINK_ROUTE))?;
        INTERFACES.map(|name| netlink.set(kind, &encode(&link(name, flags)))).into_iter().collect::<io::Result<()>>()
    };
    // Those of an interceptor that has been killed can linger.
    let _ = change(libc::RTM_DELLINK, LinkFlags::empty());
    let enter_new =
        |side| unshare(CloneFlags::CLONE_NEWNET).map_err(io::Error::from).and_then(|()| configure(side, monitor));
    let clients = monitor.enter(|| enter_new(0).and_then(|()| File::open("/proc/self/ns/net")))?;
    let listener = monitor.enter(|| enter_new(1).and_then(|()| listen()))?;
    change(libc::RTM_SETLINK, LinkFlags::Up)?;
    Ok((NetNs::new(clients.into())?, listener))
}

/// Whether the monitor's namespace is still there. `routes` are the clients' side's.
pub(crate) fn is_intact(routes: &mut Routes) -> bool {
    routes.link_named(OWN).is_some()
}
