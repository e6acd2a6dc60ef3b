//! Takes in the port helper's listeners with their clients, and the clients that other threads or the last daemon send.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::time::Instant;

use bypassd_core::policy::{Log, Mode, Reason};
use bypassd_core::ports::{PublishedPort, Transport};
use bypassd_ipc::protocol::{Channel, Ends, FromHelper, ToHelper};
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp;
use socket2::Socket;

use super::Acceptor;
use crate::net::view::View;
use crate::shared::inbox::{InboxMessage, OfferState};
use crate::shared::journal::Outcome;
use crate::supervisor::accept::client::PendingClient;
use crate::supervisor::accept::source::Fallback;
use crate::supervisor::accept::wakeup::Wakeup;
use crate::supervisor::events::Token;

/// More messages than an inbox holds. Any that are left after these came meanwhile, and have raised an event.
const MAX_MESSAGES: usize = 1024;

impl Acceptor {
    pub(crate) fn adopt_helper(&mut self, link: OwnedFd) -> io::Result<()> {
        self.drop_helper();
        let link = Channel::from(link);
        self.events.watch(&link, Token::Helper, libc::EPOLLIN)?;
        self.relay_link.set_helper(link);
        self.flow_log.configure(&self.counters, &mut self.relay_link);
        Ok(())
    }

    fn drop_helper(&mut self) {
        self.host_ports.close_all();
        self.relay_link.take_helper().inspect(|helper| self.events.unwatch(helper));
        (self.opened, self.closed, self.flow_log) = Default::default();
        self.queues.unpublish_all();
        self.published.clear();
    }

    /// Reads the port helper's messages. Gives whether the list of published ports has changed.
    pub(crate) fn read_helper(&mut self, view: &View) -> bool {
        let mut changed = false;
        while let Some(received) = self.relay_link.helper().map(Channel::receive) {
            match received {
                Ok((message, fds)) => {
                    changed |= message == FromHelper::Ready;
                    self.on_helper_message(message, fds.into_iter().next(), view);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                Err(_) => {
                    self.drop_helper();
                    changed = true;
                }
            }
        }
        changed
    }

    fn on_helper_message(&mut self, message: FromHelper, fd: Option<OwnedFd>, view: &View) {
        match message {
            FromHelper::Target(_) => {}
            FromHelper::Flows(flows, left_out) => self.flow_log.add(&self.counters, flows, left_out),
            FromHelper::Denied(clients, more) => {
                for (transport, client, port) in clients {
                    self.counters.refuses_client(
                        view.owner(),
                        transport,
                        [(Ipv4Addr::UNSPECIFIED, port).into(), client],
                    );
                }
                let (meter, account) = self.counters.meter();
                (more > 0 && account.level() > Log::Off).then(|| meter.log().leave_out(account, 0, more));
            }
            FromHelper::Udp(mapping) => self.opened.push(PublishedPort { transport: Transport::Udp, mapping }),
            FromHelper::Tcp(mapping) => {
                self.opened.push(PublishedPort { transport: Transport::Tcp, mapping });
                if self.host_ports.add(mapping, fd) {
                    self.queues.publish(mapping.container_port);
                }
            }
            FromHelper::Closed(port) => {
                self.closed.insert(port);
                if port.transport == Transport::Tcp && self.host_ports.remove(port.mapping) {
                    self.queues.unpublish(port.mapping.container_port);
                }
            }
            FromHelper::Refused(count) => self.counters.add(0, Outcome::Refused(Reason::Limit), count),
            FromHelper::Relayed(reason, count) => self.counters.add(0, Outcome::Relayed(reason), count),
            FromHelper::Ready => self.take_over(),
        }
    }

    fn take_over(&mut self) {
        self.published.change(std::mem::take(&mut self.opened), std::mem::take(&mut self.closed));
        for (port, kept) in self.direct.shared() {
            let _ = self.host_ports.adopt(port, kept, |message, sockets| self.relay_link.send(message, sockets));
        }
        match (self.host_ports.is_taken_over(), self.host_ports.take_over()) {
            (_, true) => self.relay_link.send(ToHelper::Taken, Vec::new()),
            // Only a new connection makes the helper accept again.
            (true, false) => self.drop_helper(),
            (false, false) => {}
        }
    }

    /// The host port of [`Token::Client`] has a client in its backlog.
    pub(crate) fn on_client(&mut self, position: usize) {
        self.host_ports.set_readable(position).inspect(|&port| self.queues.activate(port));
    }

    pub(super) fn may_admit(&self, port: u16) -> bool {
        self.host_ports.can_accept(port) && !self.relay_link.is_stalled() && self.queues.has_room_for_published(port)
    }

    /// Takes one client of this port from the host's backlog, and queues or relays it. Gives whether there was one.
    pub(crate) fn admit(&mut self, port: u16, view: &mut View) -> bool {
        if !self.may_admit(port) {
            return false;
        }
        let accepted =
            self.host_ports.accept(port).inspect_err(|_| self.counters.add(0, Outcome::Left(Reason::Limit), 1));
        let Ok(Some((socket, peer))) = accepted else { return false };
        if self.counters.refuses_client(
            view.owner(),
            Transport::Tcp,
            [(Ipv4Addr::UNSPECIFIED, port).into(), canonical(peer)],
        ) {
            tcp::reset(socket);
            return true;
        }
        let admitted = match (self.max_mode, self.queues.diversion(port, Instant::now)) {
            (None, _) if self.direct.is_enabled() => {
                Err((socket, view.direct(Mode::HIGHEST).err().unwrap_or(Reason::Direct)))
            }
            (None, _) if view.attachments().iter().all(|found| found.network.options.mode < Mode::Full) => {
                Err((socket, Reason::Mode))
            }
            (None, _) => Err((socket, Reason::Unsupervised)),
            (_, Some(reason)) => Err((socket, reason)),
            (Some(max_mode), None) => PendingClient::published((socket, peer), port, view, max_mode),
        };
        match admitted {
            Ok(client) if self.queues.take_from_kernel(port) => self.relay(client, Reason::Unsupervised),
            Ok(client) => self.queues.enqueue(client),
            Err((socket, reason)) => self.relay_link.relay((port, None), vec![socket], Some(reason)),
        }
        true
    }

    /// Reads the inbox, and gives whether it held anything.
    pub(super) fn read_inbox(&mut self, view: &mut View) -> bool {
        for read in 0..MAX_MESSAGES {
            let Some((message, sockets)) = self.inbox.queue().receive() else { return read > 0 };
            self.on_inbox_message(message, sockets, view);
        }
        true
    }

    pub(crate) fn on_inbox(&mut self, view: &mut View) {
        self.read_inbox(view);
    }

    pub(super) fn on_inbox_message(&mut self, message: Option<InboxMessage>, sockets: Vec<OwnedFd>, view: &mut View) {
        let mut sockets = sockets.into_iter().map(Socket::from);
        let offer_state = |offer| self.inbox.handle().offer_state(offer);
        match (message, sockets.next()) {
            (Some(InboxMessage::Decided { port }), _) => {
                self.queues.update_offers(port, Instant::now(), offer_state, Wakeup::send_urgent);
            }
            (Some(InboxMessage::Remote { peer, local } | InboxMessage::Published { peer, local }), Some(socket))
                if self.counters.refuses_client(view.owner(), Transport::Tcp, [local, peer]) =>
            {
                tcp::reset(socket);
            }
            (Some(InboxMessage::Remote { peer, local }), Some(socket))
                if self.queues.has_room_for_remote(local.port()) =>
            {
                // No bridge leads here from another host, so a server that is not supervised still gets its clients.
                match PendingClient::remote(socket, [peer, local], view, self.max_mode.unwrap_or(Mode::HIGHEST)) {
                    Ok(client) if self.max_mode.is_none() => self.relay(client, Reason::Unsupervised),
                    Ok(client) => self.queues.enqueue(client),
                    Err((socket, Fallback::Relay(reason))) => {
                        let ends = Ends { peer: Some(peer), local: local.ip() };
                        self.relay_link.relay((local.port(), Some(ends)), vec![socket], Some(reason));
                    }
                    Err((socket, Fallback::Reset(reason))) => self.reset(Some(socket), reason, Some([local, peer])),
                }
            }
            (Some(InboxMessage::Pair { offer, peer, local, joined }), Some(socket)) => {
                let client = PendingClient::pair(socket, [peer, local], joined).offered(offer, sockets.next());
                match offer.map(offer_state) {
                    Some(OfferState::Closed) => {}
                    Some(_) if client.wakeup().is_none() => self.refuse(client, Reason::Limit),
                    _ => self.queues.enqueue(client),
                }
            }
            (Some(InboxMessage::Published { peer, local }), Some(socket)) => {
                match PendingClient::published((socket, peer), local.port(), view, self.max_mode.unwrap_or(Mode::Off)) {
                    Ok(client) => self.queues.enqueue(client),
                    Err((socket, reason)) => self.relay_link.relay((local.port(), None), vec![socket], Some(reason)),
                }
            }
            (Some(InboxMessage::Native { peer, listener }), Some(socket)) => {
                PendingClient::native(socket, peer, listener)
                    .into_iter()
                    .for_each(|client| self.queues.enqueue(client));
            }
            (Some(InboxMessage::Direct { listener }), Some(inner)) => {
                sockets.next().map(|helpers| self.direct.add(listener, inner, helpers));
            }
            // The kernel has closed the sockets for which this thread had no descriptor.
            (Some(InboxMessage::Pair { offer: Some(offer), local, peer, .. }), None) => {
                self.inbox.handle().close_offer(offer);
                self.reset(None, Reason::Limit, Some([local, peer]));
            }
            (_, socket) => self.reset(socket, Reason::Limit, None),
        }
    }
}
