//! Adds and deletes the routes for a cluster's subnet, in a container's namespace and in Podman's.

use std::fs::File;
use std::io;
use std::path::Path;

use bypassd_core::record::Attachment;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::routes::cluster;
use ipnet::IpNet;
use nix::libc;
use nix::sched::{CloneFlags, setns};

/// Opens a socket in the container's namespace, or else in the plugin's own, which is Podman's.
pub(super) fn open<T: Send + 'static>(container: Option<&Path>, open: fn() -> io::Result<T>) -> io::Result<T> {
    let netns = container.map(File::open).transpose()?;
    let entered = std::thread::spawn(move || {
        netns.map_or(Ok(()), |netns| setns(netns, CloneFlags::CLONE_NEWNET))?;
        open()
    });
    entered.join().map_err(|_| io::Error::other("the thread in the namespace has failed"))?
}

fn routes(container: Option<&Path>) -> io::Result<Netlink> {
    open(container, || Netlink::open(libc::NETLINK_ROUTE))
}

pub(crate) fn lead_to_gateway(attachment: &Attachment, container: &Path) -> io::Result<()> {
    match attachment.network.options.cluster_subnet.is_empty() {
        true => Ok(()),
        false => cluster::lead_to_gateway(&mut routes(Some(container))?, attachment),
    }
}

fn change(container: Option<&Path>, kind: u16, ranges: &[IpNet]) -> io::Result<()> {
    ranges.iter().try_for_each(|&range| cluster::change_unreachable(&mut routes(container)?, kind, range))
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
