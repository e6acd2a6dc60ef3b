//! `unreachable` routes for a cluster's subnet: what is not switched fails at once, and never leaves the host.

use std::fs::File;
use std::io;
use std::path::Path;

use bypassd_core::bytes::octets;
use bypassd_core::netlink::push_attribute;
use bypassd_sys::netlink::Netlink;
use ipnet::IpNet;
use nix::libc;
use nix::sched::{CloneFlags, setns};

/// After the bridge's own route, for a node that has leased the whole range.
const METRIC: u32 = 4096;

/// In the container's namespace, or else in our own, which is Podman's.
fn open(container: Option<&Path>) -> io::Result<Netlink> {
    let netns = container.map(File::open).transpose()?;
    let entered = std::thread::spawn(move || {
        netns.map_or(Ok(()), |netns| setns(netns, CloneFlags::CLONE_NEWNET))?;
        Netlink::open(libc::NETLINK_ROUTE)
    });
    entered.join().map_err(|_| io::Error::other("the thread in the namespace has failed"))?
}

fn change(container: Option<&Path>, kind: u16, ranges: &[IpNet]) -> io::Result<()> {
    for range in ranges {
        let family = if range.addr().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
        let (table, protocol, scope) = (libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RT_SCOPE_UNIVERSE);
        let mut route =
            vec![family, range.prefix_len(), 0, 0, table, protocol, scope, libc::RTN_UNREACHABLE, 0, 0, 0, 0];
        push_attribute(&mut route, libc::RTA_DST, &octets(range.network()));
        push_attribute(&mut route, libc::RTA_PRIORITY, &METRIC.to_ne_bytes());
        match open(container)?.set(kind, &route) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EEXIST | libc::ESRCH)) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Podman's namespace gets them too, for a container that may change its own routes.
pub fn raise(ranges: &[IpNet], container: &Path) -> io::Result<()> {
    [None, Some(container)].into_iter().try_for_each(|netns| change(netns, libc::RTM_NEWROUTE, ranges))
}

/// Podman's go with the bridge. The container's namespace may have gone already.
pub fn lower(ranges: &[IpNet], container: &Path, bridge: &str) {
    let _ = change(Some(container), libc::RTM_DELROUTE, ranges);
    if !ranges.is_empty() && nix::net::if_::if_nametoindex(bridge).is_err() {
        let _ = change(None, libc::RTM_DELROUTE, ranges);
    }
}
