//! The host's routes, and what about them a pinned socket would get wrong.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use bypassd_core::bytes::octets;
use bypassd_core::netlink::{Attributes, push_attribute};
use bypassd_core::policy::{Hop, HostHop};
use bypassd_sys::netlink::Netlink;
use ipnet::IpNet;

use super::routes::{self, Question, Routes};

/// Whether the host has a VRF. If that cannot be read, it may have.
pub fn has_vrf() -> bool {
    Routes::open().and_then(|mut routes| routes.has_link_of_kind("vrf")).unwrap_or(true)
}

/// What only the pin needs to know.
#[derive(Debug)]
struct Layout {
    /// A routing rule goes by firewall marks, which a route lookup knows nothing of.
    marks: bool,
    /// Each address, with its interface.
    addresses: Vec<(IpNet, u32)>,
}

#[derive(Debug)]
pub struct Host {
    routes: Routes,
    events: Netlink,
    /// `None` while no socket is to be pinned.
    layout: Option<Layout>,
    /// A rule for marks has appeared, as when a VPN comes up. Whoever checks open connections clears it.
    pub new_marks: bool,
}

impl Host {
    pub fn open() -> io::Result<Self> {
        let events = Netlink::subscribe(libc::NETLINK_ROUTE, &routes::GROUPS)?;
        Ok(Self { routes: Routes::open()?, events, layout: None, new_marks: false })
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Reads the announcements, and gives whether there were any. `pins` says that new sockets may be pinned.
    pub fn reload(&mut self, pins: bool) -> io::Result<bool> {
        let changed = self.events.drain(|_, _| true);
        let had_marks = self.layout.as_ref().map(|layout| layout.marks);
        self.layout = self.layout.take().filter(|_| pins && !changed);
        if pins && self.layout.is_none() {
            let marks = self.routes.goes_by_marks()?;
            self.new_marks |= marks && had_marks == Some(false);
            self.layout = Some(Layout { marks, addresses: self.routes.addresses()? });
        }
        Ok(changed)
    }

    /// `chosen` is an interface that the user has named.
    pub fn hop(&mut self, to: IpAddr, question: Question, chosen: Option<&str>) -> Hop<HostHop> {
        let hop = match (self.routes.lookup(to, question), chosen) {
            (Hop::Local, _) => Hop::Local,
            (_, Some(name)) => match self.routes.link_named(name) {
                Some(link) => self.routes.lookup(to, Question { leaving: Some(link.index), ..question }),
                None => Hop::Nowhere,
            },
            (hop, None) => hop,
        };
        hop.and_then(|exit| {
            let ambiguous = self.layout.as_ref().is_some_and(|Layout { marks, addresses }| {
                let is_second = |&(own, interface): &(IpNet, u32)| {
                    interface != exit.interface
                        && exit.source.is_some_and(|source| own.addr() != source && own.contains(&source))
                };
                *marks || addresses.iter().any(is_second) || self.routes.is_multipath(to, question)
            });
            Some(HostHop {
                interface: exit.interface,
                direct: exit.direct,
                chosen: chosen.is_some(),
                from: None,
                ambiguous,
            })
        })
    }

    /// The interface that has one of the host's own addresses.
    pub fn holder_of(&mut self, own: IpAddr) -> Option<u32> {
        self.routes.addresses().ok()?.into_iter().rfind(|(address, _)| address.addr() == own).map(|found| found.1)
    }
}

/// This host's address on its default route. The kernel is only asked; nothing is sent.
pub fn default_source() -> Option<IpAddr> {
    let mut netlink = Netlink::open(libc::NETLINK_ROUTE).ok()?;
    let outside =
        [IpAddr::from(Ipv4Addr::new(192, 0, 2, 1)), Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into()];
    outside.into_iter().find_map(|address| {
        let mut request = vec![0; 12];
        request[0] = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
        push_attribute(&mut request, libc::RTA_DST, &octets(address));
        let route = netlink.get(libc::RTM_GETROUTE, &request).ok()?;
        bypassd_core::bytes::address(Attributes::after(&route, 12).get(libc::RTA_PREFSRC)?)
    })
}
