//! What becomes of a client that cannot be handed over.

use std::net::SocketAddr;

use bypassd_core::policy::Reason;
use bypassd_ipc::protocol::ToHelper;
use bypassd_sys::netns::NetNs;
use bypassd_sys::tcp::reset;
use socket2::Socket;

use super::{PendingClient, Ports, Wakeup};
use crate::shared::journal::Outcome;

impl Ports {
    /// `sockets` are the client's, and then the connection into the container unless the port helper is to dial.
    pub(super) fn send_to_relay(&mut self, container_port: u16, sockets: Vec<Socket>, reason: Reason) {
        if self.outbox.is_full() {
            sockets.into_iter().for_each(reset);
            return self.count(Outcome::Refused(Reason::Limit));
        }
        self.count(Outcome::Relayed(reason));
        self.outbox.send(ToHelper::Relay { container_port }, sockets);
        match self.outbox.take_refused() {
            0 => {}
            refused => (self.count)(Outcome::Refused(Reason::Limit), refused),
        }
    }

    /// Has the client relayed to `to`. The port helper knows only one of the container's addresses, so we dial.
    pub(super) fn dial_later(&mut self, client: Socket, to: SocketAddr, reason: Reason) {
        self.undialled.push((client, to, reason));
    }

    pub(super) fn dial(&mut self, namespace: &NetNs) {
        for (client, to, reason) in std::mem::take(&mut self.undialled) {
            let refusal = match self.bells.ring(to, true, namespace) {
                Ok(inner) if !inner.is_refused() => {
                    self.send_to_relay(to.port(), vec![client, inner.into_socket()], reason);
                    continue;
                }
                Ok(inner) => {
                    self.bells.silence(inner);
                    Reason::NoListener
                }
                Err(_) => Reason::Limit,
            };
            reset(client);
            self.count(Outcome::Refused(refusal));
        }
    }

    /// Gives the guest's socket, and puts away all else that it has.
    fn show_out(&mut self, mut guest: PendingClient) -> Socket {
        guest.take_bell().into_iter().for_each(|bell| self.bells.silence(bell));
        guest.offer.inspect(|&offer| _ = self.inbox_handle.settle(offer));
        guest.into_socket()
    }

    /// Later clients of the port are relayed at once for a while, and neighbours stay on the bridge.
    fn divert(&mut self, port: u16, reason: Reason) {
        self.door(port).divert(reason);
        self.inbox_handle.forget(port);
    }

    /// Has the guest relayed after all.
    pub fn relay(&mut self, guest: PendingClient, reason: Reason) {
        let (local, helper_dials) = (guest.local, guest.is_published() && self.hosts.ready);
        if reason == Reason::SocketOption {
            self.divert(local.port(), reason);
        }
        match self.show_out(guest) {
            client if helper_dials => self.send_to_relay(local.port(), vec![client], reason),
            client => self.dial_later(client, local, reason),
        }
    }

    /// Something that is not supervised has accepted the placeholder, which becomes the relay's inner leg.
    pub(super) fn relay_through(&mut self, guest: PendingClient, bell: Wakeup, reason: Reason) {
        let port = guest.local.port();
        if reason == Reason::Unsupervised {
            self.divert(port, reason);
        }
        let client = self.show_out(guest);
        self.send_to_relay(port, vec![client, bell.into_socket()], reason);
    }

    pub(super) fn refuse(&mut self, guest: PendingClient, reason: Reason) {
        // Stock Podman closes a published port's client in good order.
        let published = guest.is_published();
        let client = self.show_out(guest);
        if !published {
            reset(client);
        }
        self.count(Outcome::Refused(reason));
    }
}
