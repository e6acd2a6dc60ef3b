//! `unreachable` routes for a cluster's subnet, so that unswitched packets to it fail at once and stay on this host.

use std::fs::File;
use std::io;
use std::path::Path;

use bypassd_sys::netlink::{Netlink, encode};
use ipnet::IpNet;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType};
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

/// `kind` is `RTM_NEWROUTE` or `RTM_DELROUTE`. A route that is there already, or gone already, is no error.
fn change(container: Option<&Path>, kind: u16, ranges: &[IpNet]) -> io::Result<()> {
    for range in ranges {
        let mut route = RouteMessage::default();
        route.header = RouteHeader {
            address_family: if range.addr().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 },
            destination_prefix_length: range.prefix_len(),
            table: RouteHeader::RT_TABLE_MAIN,
            protocol: RouteProtocol::Static,
            kind: RouteType::Unreachable,
            ..RouteHeader::default()
        };
        route.attributes = vec![RouteAttribute::Destination(range.network().into()), RouteAttribute::Priority(METRIC)];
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
