//! Transparent sockets, which have an address that is not their namespace's, and what brings their packets to them
//! in Podman's namespace.

use std::io;
use std::net::SocketAddr;

use bypassd_core::nftables::own::{self, TRANSPARENT_MARK};
use bypassd_core::ports::Transport;
use bypassd_sys::netlink::Netlink;
use bypassd_sys::routes::{OWN_TABLE, Routes, RoutingRule};
use bypassd_sys::tcp;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use socket2::Socket;

use crate::bind;

const PRIORITY: u32 = 100;

/// Takes the packets for `address` that pass through the calling thread's namespace, or only those from `interface`.
pub(crate) fn listener(transport: Transport, address: SocketAddr, interface: Option<u32>) -> io::Result<Socket> {
    bind::socket_with(transport, address, true, |socket| {
        if address.is_ipv4() {
            // Its clients' sockets then tell on which interface they came in.
            tcp::set_int(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
        }
        interface.map_or(Ok(()), |index| tcp::bind_to_interface(socket, index))?;
        tcp::make_transparent(socket, address.is_ipv6())
    })
}

/// The first is for the kernel's check of a packet's source address. With `src_valid_mark`, which wg-quick sets and
/// new namespaces inherit, that looks the source up with the mark, and would find it local.
fn rules(to: IpNet) -> [RoutingRule; 2] {
    let mark = Some(TRANSPARENT_MARK);
    let delivery = RoutingRule { priority: PRIORITY, to, only_own: false, mark, from: None, table: OWN_TABLE };
    [RoutingRule { priority: PRIORITY - 1, only_own: true, table: libc::RT_TABLE_MAIN.into(), ..delivery }, delivery]
}

fn families() -> [IpNet; 2] {
    [Ipv4Net::default().into(), Ipv6Net::default().into()]
}

/// The nftables table and the routing rules. They are the same for all containers, so no helper leaves any behind.
pub struct Delivery {
    nftables: Netlink,
    routes: Routes,
}

impl Delivery {
    /// The calling thread must be in Podman's namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self { nftables: Netlink::open(libc::NETLINK_NETFILTER)?, routes: Routes::open()? })
    }

    /// The table comes last, and so shows that the rest is there.
    pub fn ensure(&mut self) -> io::Result<()> {
        let table = own::transparent();
        let (kind, _, query) = table.query();
        if self.nftables.get(kind, &query).is_ok() {
            return Ok(());
        }
        for all in families() {
            let filled = self.routes.fill_own_table(all.addr(), None);
            let added = filled.and_then(|()| rules(all).into_iter().try_for_each(|rule| self.routes.add_rule(rule)));
            // The host may have no IPv6.
            added.or_else(|error| if all.addr().is_ipv4() { Err(error) } else { Ok(()) })?;
        }
        self.nftables.commit(&table.replacement())
    }

    pub fn remove(mut self) -> io::Result<()> {
        self.nftables.commit(&own::transparent().removal())?;
        families().into_iter().for_each(|all| drop(self.routes.remove_rule(rules(all)[0])));
        self.routes.remove_own_table()
    }
}
