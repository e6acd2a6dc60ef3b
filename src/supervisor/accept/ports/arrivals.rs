//! Guests that come through the inbox: clients from other hosts, and neighbours' pairs.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use bypassd_core::policy::{Local, Mode, Reason};
use bypassd_core::record::Attachment;
use bypassd_sys::tcp::reset;
use socket2::Socket;

use super::source::Objection;
use super::{PendingClient, Ports, Wakeup};
use crate::net::view::View;
use crate::shared::inbox::{Decision, InboxMessage};
use crate::shared::journal::Outcome;

/// More than an inbox holds, so whatever is left came meanwhile, and has announced itself.
const MAX_LETTERS: usize = 1024;
/// Clients from other hosts that wait for `accept`: at one port, and at all.
const MAX_AT_DOOR: usize = 4096;
const MAX_GUESTS: usize = 2 * MAX_AT_DOOR;

/// What the container's networks may send it.
#[derive(Default)]
pub struct Networks {
    multinode: bool,
    /// Its addresses on networks that make pairs, each with the network's ID and mode.
    pairing: Vec<(String, IpAddr, Mode)>,
    /// Whether neighbours were last told that it takes pairs, unless that has to be said again.
    advertised: Option<bool>,
}

impl Networks {
    pub fn bring_guests(&self) -> bool {
        self.multinode || !self.pairing.is_empty()
    }
}

impl Ports {
    pub fn inbox(&self) -> BorrowedFd<'_> {
        self.inbox.as_fd()
    }

    pub fn makes_pairs(&self) -> bool {
        !self.networks.pairing.is_empty()
    }

    pub fn set_networks(&mut self, view: &mut View) {
        let mut pairing = Vec::new();
        for Attachment { network, addresses, .. } in view.attachments() {
            let addresses = addresses.iter().filter(|_| network.options.local != Local::Bridge);
            pairing.extend(addresses.map(|own| (network.id.clone(), own.addr(), network.options.mode)));
        }
        let advertised = self.networks.advertised.filter(|_| pairing == self.networks.pairing);
        self.networks = Networks { multinode: view.is_multinode(), pairing, advertised };
        self.advertise(view);
        self.mtu = view.mtu();
        self.limit_segments();
    }

    /// Tells neighbours whether to offer pairs. Firewall rules expect to see packets, so they rule that out.
    pub fn advertise(&mut self, view: &mut View) {
        let open = self.makes_pairs() && self.max_mode > Some(Mode::Off) && !view.has_filters();
        if self.networks.advertised.replace(open) != Some(open) {
            let pairing = self.networks.pairing.iter().filter(|(_, _, mode)| open && *mode > Mode::Off);
            let addresses: Vec<_> = pairing.map(|(network, address, _)| (network.clone(), *address)).collect();
            self.inbox_handle.advertise(view.cookie(), &addresses);
        }
    }

    /// Reads the inbox, and gives whether it held anything.
    pub fn collect(&mut self, view: &mut View) -> bool {
        for read in 0..MAX_LETTERS {
            match self.inbox.receive() {
                Some((message, sockets)) => self.take_message(message, sockets, view),
                None => return read > 0,
            }
        }
        true
    }

    pub(super) fn take_message(&mut self, message: Option<InboxMessage>, sockets: Vec<OwnedFd>, view: &mut View) {
        let mut sockets = sockets.into_iter().map(Socket::from);
        match (message, sockets.next()) {
            (Some(InboxMessage::Decided { port }), _) => self.look_at_offers(port),
            (Some(InboxMessage::Remote { peer, local }), Some(socket)) => {
                self.receive_remote(socket, peer, local, view)
            }
            (Some(InboxMessage::Pair { offer, peer, local, joined }), Some(socket)) => {
                self.receive_pair(PendingClient::paired(socket, [peer, local], joined), offer, sockets.next());
            }
            (Some(InboxMessage::Published { peer, local }), Some(socket)) => {
                match PendingClient::published((socket, peer), local.port(), view, self.max_mode.unwrap_or(Mode::Off)) {
                    Ok(guest) => self.seat(guest),
                    Err((socket, reason)) => self.dial_later(socket, local, reason),
                }
            }
            (Some(InboxMessage::Returned { peer, listener }), Some(socket)) => {
                PendingClient::returned(socket, peer, listener).into_iter().for_each(|guest| self.seat(guest));
            }
            // The kernel has closed the sockets for which we had no descriptor.
            (Some(InboxMessage::Pair { offer, .. }), None) => self.lose(None, offer, Reason::Limit),
            (_, socket) => self.lose(socket, None, Reason::Limit),
        }
    }

    fn lose(&mut self, socket: Option<Socket>, offer: Option<u64>, reason: Reason) {
        offer.inspect(|&offer| _ = self.inbox_handle.settle(offer));
        socket.into_iter().for_each(reset);
        self.count(Outcome::Refused(reason));
    }

    fn receive_remote(&mut self, socket: Socket, peer: SocketAddr, local: SocketAddr, view: &mut View) {
        let waiting = |port: &u16| self.doors.get(port).map_or(0, |door| door.guests.len());
        if waiting(&local.port()) >= MAX_AT_DOOR || self.active.iter().map(waiting).sum::<usize>() >= MAX_GUESTS {
            return self.lose(Some(socket), None, Reason::Limit);
        }
        // No bridge leads here from another host, so a server that is not supervised still gets its clients.
        match PendingClient::remote(socket, [peer, local], view, self.max_mode.unwrap_or(Mode::HIGHEST)) {
            Ok(guest) if self.max_mode.is_none() => self.relay(guest, Reason::Unsupervised),
            Ok(guest) => self.seat(guest),
            Err((socket, Objection::Relay(reason))) => self.dial_later(socket, local, reason),
            Err((socket, Objection::Reset(reason))) => self.lose(Some(socket), None, reason),
        }
    }

    fn receive_pair(&mut self, mut guest: PendingClient, offer: Option<u64>, proof: Option<Socket>) {
        (guest.offer, guest.bell) = (offer, proof.map(|proof| Wakeup::proof(proof, guest.peer, guest.local)));
        match offer.map(|offer| self.inbox_handle.decision(offer)) {
            Some(Decision::Gone) => {}
            Some(_) if guest.bell.is_none() => self.refuse(guest, Reason::Limit),
            _ => self.seat(guest),
        }
    }

    fn look_at_offers(&mut self, port: u16) {
        let (now, Some(door)) = (Instant::now(), self.doors.get_mut(&port)) else { return };
        let decision = |guest: &PendingClient| guest.offer.map(|offer| self.inbox_handle.decision(offer));
        door.guests.retain(|guest| decision(guest) != Some(Decision::Gone));
        for guest in door.guests.iter_mut().filter(|guest| !guest.looked_at) {
            match (decision(guest), door.deferring, &mut guest.bell) {
                (Some(Decision::Confirmed), Some(true), Some(proof)) => proof.knock(),
                (Some(Decision::Confirmed), None, _) => guest.check_at = now,
                _ => {}
            }
        }
    }
}
