//! Keeps `host.containers.internal` working when the host's address changes. pasta goes on mapping that name's address
//! to the one that the host had when it started, so a rule in Podman's namespace sends it to the present one.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::BorrowedFd;

use bypassd_core::nftables::own;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::routes::via_default_route;

use super::Layer;
use super::host::Host;

pub(crate) struct HostAlias {
    alias: Ipv4Addr,
    host: Host,
    nftables: Netlink,
    /// Where the rule leads, if there is one. `None` until the first update, since an earlier daemon may have left one.
    target: Option<Option<Ipv4Addr>>,
}

impl HostAlias {
    pub(crate) fn open(alias: Ipv4Addr, podman: &Layer) -> io::Result<Self> {
        let nftables = podman.namespace().enter(|| Netlink::open(libc::NETLINK_NETFILTER))?;
        Ok(Self { alias, host: Host::open()?, nftables, target: None })
    }

    /// Turns readable when it is time for [`Self::update`].
    pub(crate) fn events(&self) -> BorrowedFd<'_> {
        self.host.events()
    }

    pub(crate) fn update(&mut self, podman: &mut Layer) -> io::Result<()> {
        if !self.host.reload(false)? && self.target.is_some() {
            return Ok(());
        }
        // pasta has copied the host's address into the namespace. slirp4netns has no such mapping.
        let mapped = podman.routes().preferred_source(via_default_route(self.alias.into()));
        let is_stale = self.alias.is_link_local() && mapped.is_some_and(|old| self.host.interface_with(old).is_none());
        let target = match self.host.own_ipv4() {
            Some(IpAddr::V4(present)) if is_stale => Some(present),
            _ => None,
        };
        let table = own::host_alias(self.alias, target.unwrap_or(self.alias));
        let (kind, _, query) = table.query();
        match target {
            _ if self.target == Some(target) => {}
            Some(_) => self.nftables.commit(&table.replacement())?,
            None if self.nftables.get(kind, &query).is_ok() => self.nftables.commit(&table.removal())?,
            None => {}
        }
        self.target = Some(target);
        Ok(())
    }
}
