//! The routes for a cluster's subnet. A container's lead to its gateway. Behind those and behind the tunnel's, `unreachable`
//! ones keep packets from leaving the host any other way.

use std::fs::File;
use std::io;
use std::path::Path;

use bypassd_core::lease::TUNNEL_MTU;
use bypassd_core::record::Attachment;
use bypassd_sys::netlink::{Netlink, encode};
use bypassd_sys::routes::route_to;
use ipnet::IpNet;
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteType};
use nix::libc;
use nix::sched::{CloneFlags, setns};

/// High, so that the bridge's own route wins on a node that has leased the whole range.
const METRIC: u32 = 4096;

/// Opens a socket in the container's namespace, or else in the plugin's own, which is Podman's.
pub(super) fn open<T: Send + 'static>(container: Option<&Path>, open: fn() -> io::Result<T>) -> io::Result<T> {
    let netns = container.map(File::open).transpose()?;
    let entered = std::thread::spawn(move || {
        netns.map_or(Ok(()), |netns| setns(netns, CloneFlags::CLONE_NEWNET))?;
        open()
    });
    entered.join().map_err(|_| io::Error::other("the thread in the namespace has failed"))?
}

fn route(range: IpNet, kind: RouteType, metric: u32) -> RouteMessage {
    let mut route = route_to(range.network());
    (route.header.destination_prefix_length, route.header.table) = (range.prefix_len(), RouteHeader::RT_TABLE_MAIN);
    (route.header.protocol, route.header.kind) = (RouteProtocol::Static, kind);
    route.attributes.push(RouteAttribute::Priority(metric));
    route
}

/// These go with the container's interface. With the tunnel's MTU, no first datagram is lost to finding that out.
pub(crate) fn lead_to_gateway(Attachment { network, gateways, .. }: &Attachment, container: &Path) -> io::Result<()> {
    let mtu = network.options.mtu.unwrap_or(u16::MAX).min(TUNNEL_MTU).into();
    for &range in &network.options.cluster_subnet {
        let (mut route, gateway) =
            (route(range, RouteType::Unicast, METRIC - 1), gateways.iter().find(|&one| range.contains(one)));
        route.attributes.push(RouteAttribute::Gateway((*gateway.ok_or(io::ErrorKind::NetworkUnreachable)?).into()));
        route.attributes.push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]));
        open(Some(container), || Netlink::open(libc::NETLINK_ROUTE))?.set(libc::RTM_NEWROUTE, &encode(&route))?;
    }
    Ok(())
}

/// `kind` is `RTM_NEWROUTE` or `RTM_DELROUTE`. A route that is there already, or gone already, is no error.
fn change(container: Option<&Path>, kind: u16, ranges: &[IpNet]) -> io::Result<()> {
    for &range in ranges {
        let route = route(range, RouteType::Unreachable, METRIC);
        match open(container, || Netlink::open(libc::NETLINK_ROUTE))?.set(kind, &encode(&route)) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EEXIST | libc::ESRCH)) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Adds the routes to the container's namespace, and also to Podman's, in case the container deletes its own.
pub(crate) fn add(ranges: &[IpNet], container: &Path) -> io::Result<()> {
    [None, Some(container)].into_iter().try_for_each(|netns| change(netns, libc::RTM_NEWROUTE, ranges))
}

/// Deletes the routes from the container's namespace, if that still exists, and from Podman's once the bridge is gone.
pub(crate) fn remove(ranges: &[IpNet], container: &Path, bridge: &str) {
    let _ = change(Some(container), libc::RTM_DELROUTE, ranges);
    if !ranges.is_empty() && nix::net::if_::if_nametoindex(bridge).is_err() {
        let _ = change(None, libc::RTM_DELROUTE, ranges);
    }
}
