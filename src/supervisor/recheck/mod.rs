//! Resetting switched connections that the container's network no longer allows, or that their pin keeps on an
//! interface which the host no longer uses for them.

mod schedule;

use std::collections::HashSet;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::time::Instant;

use bypassd_core::nftables::policy::DNS_PORT;
use bypassd_core::policy::Hop;
use bypassd_core::ports::Transport;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp;
use socket2::Socket;

use super::network::Network;
use crate::net::switched::{self, Connection, Guard, PathKind, SwitchedSocket};
use crate::shared::access::{Enforcement, Target};

pub(crate) use schedule::Schedule;

/// Checks the open connections now, and notes in the schedule how that went.
pub(crate) fn run(schedule: &mut Schedule, network: &mut Network) {
    let checked = check_all(schedule, network);
    schedule.finish(checked.is_ok(), network.has_host_sockets(), Instant::now());
}

/// If this fails for any connection, the view still needs a re-check afterwards.
fn check_all(schedule: &mut Schedule, network: &mut Network) -> io::Result<()> {
    network.view_mut().refresh()?;
    let poll_scans = network.view().has_net_admin() && schedule.count_poll();
    if !network.view().needs_recheck() && !poll_scans {
        return Ok(());
    }
    let (new_marks, mut remaining, mut checked) = (network.view_mut().begin_recheck(), false, Ok(()));
    let scanned = network.scan_sockets(|network, found| match check(network, &found, new_marks) {
        Ok(needs_watching) => remaining |= needs_watching,
        Err(error) => checked = Err(error),
    });
    let done = scanned.and(checked).inspect_err(|_| network.view_mut().fail_recheck(new_marks));
    network.set_has_host_sockets(remaining || done.is_err());
    done
}

/// Resets or pins one socket as need be. Gives whether a later change can still concern it.
fn check(network: &mut Network, found: &SwitchedSocket, new_marks: bool) -> io::Result<bool> {
    let pinned = Some(tcp::interface(&found.socket)?).filter(|&interface| interface != 0);
    let mut open = found.connection(network.label_of(&found.socket));
    let mut way_out = None;
    if let Some(connection) = &open {
        let needs_pin = !found.paired && (pinned.is_some() || !network.view().is_sealed());
        way_out = if needs_pin { interface_for(network, connection, pinned, new_marks)? } else { None };
        if (needs_pin && way_out.is_none()) || is_forbidden(network, found, connection)? {
            // The program sees a reset, or an end where the kernel's TLS allows none. Or it has closed by itself.
            drop(tcp::disconnect(&found.socket).or_else(|_| found.socket.shutdown(Shutdown::Both)));
            open = None;
        }
    }
    // A process that escapes the filter has joined the namespace, and could be passed a sealed socket.
    if !network.view().is_sealed() {
        // A pin would leave a host listener deaf. Shut down, it fails the server's `accept`, and so is noticed.
        if tcp::Info::of(&found.socket).is_ok_and(|info| info.state == tcp::LISTEN) {
            tcp::disconnect(&found.socket)?;
        }
        let interface = pinned.or(way_out.filter(|_| open.is_some()));
        interface.map_or(Guard::DEAD, |interface| Guard::pinned(interface, None)).apply(&found.socket)?;
    }
    Ok(open.is_some() || (pinned.is_none() && network.view().is_sealed()))
}

fn refuses_outbound(enforcement: &Enforcement, owner: &str, [local, peer]: [SocketAddr; 2]) -> bool {
    let subject = enforcement.sending_from(owner, local.ip());
    let ruling = subject.and_then(|subject| subject.outbound(Target::server(Some(Transport::Tcp), peer), false));
    ruling.is_some_and(|ruling| ruling.refuses())
}

/// Resets the container's own connections that a policy forbids. The tables would do so only at a routed one's next
/// packet, and not at all between neighbours. One that has the port of a listener is taken for a client's.
pub(crate) fn reset_bridged(network: &Network) {
    let (enforcement, view, mut listening, mut refused) =
        (network.enforcement(), network.view(), HashSet::new(), Vec::new());
    let is_wanted = |socket: &Socket| {
        network.has_policy() && tcp::is_tcp(socket) && tcp::namespace(socket).ok() == Some(view.cookie())
    };
    let _ = switched::scan_all(network.netns_inode(), |_, socket| {
        let Some(local) = tcp::local_address(&socket).ok().filter(|_| is_wanted(&socket)) else { return };
        let ends = tcp::peer(&socket, local.is_ipv6()).map(|peer| [local, peer].map(canonical));
        match ends {
            None => _ = listening.insert(local.port()),
            Some([own, peer]) if own.ip() == peer.ip() || peer.port() == DNS_PORT => {}
            Some(ends) => {
                refused.extend(refuses_outbound(&enforcement, view.owner(), ends).then_some((local.port(), socket)))
            }
        }
    });
    refused.iter().filter(|(port, _)| !listening.contains(port)).for_each(|(_, socket)| drop(tcp::disconnect(socket)));
}

fn is_forbidden(network: &mut Network, found: &SwitchedSocket, connection: &Connection) -> io::Result<bool> {
    // Only the label tells which container on another host, or which server behind a proxy, is the peer. So without it
    // any rule may apply.
    let has_proxy = network.view().attachments().iter().any(|attachment| attachment.network.options.proxy.is_some());
    let is_unknown = !found.paired
        && (has_proxy || network.view().is_multinode())
        && network.view().labels().read(&found.socket).is_none();
    let (enforcement, &Connection { local, peer, inbound, .. }) = (network.enforcement(), connection);
    let is_refused = match inbound {
        true => enforcement
            .client(network.view().owner(), Target::client(Transport::Tcp, [local, peer]), false)
            .is_some_and(|ruling| ruling.refuses()),
        false => refuses_outbound(&enforcement, network.view().owner(), [local, peer]),
    };
    Ok(is_refused
        || network.forbids_sockets()
        || (is_unknown && (network.has_policy() || network.view_mut().has_filters()))
        || network.view_mut().must_reset(connection.local, connection.peer, connection.path.leads_outside())?)
}

/// The interface on which a pinned connection can go on as the host would route it, if there is one.
fn interface_for(
    network: &mut Network,
    connection: &Connection,
    pinned: Option<u32>,
    new_marks: bool,
) -> io::Result<Option<u32>> {
    Ok(match (network.view_mut().host_hop(connection)?, pinned) {
        // No pin would keep it off the loopback's other ports.
        _ if matches!(connection.path, PathKind::HostPort(_) | PathKind::Proxy(_)) => None,
        (Hop::Local, _) => pinned,
        (Hop::Out(hop), None) => (!hop.ambiguous).then_some(hop.interface),
        // Marks may now route it elsewhere. Connections between hosts are spared: they have no bridge to fall back on.
        (Hop::Out(hop), Some(_)) if new_marks && !hop.chosen && connection.path == PathKind::Host => None,
        (Hop::Out(hop), Some(pinned)) => (hop.interface == pinned).then_some(pinned),
        (Hop::Nowhere, _) => None,
    })
}
