//! Checks the ticket that another node has sent to the node port, and decides what happens to its connection.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bypassd_sys::lock;
use tokio::sync::mpsc;

use super::replay::UsedTickets;
use crate::cluster::member::LocalContainer;
use crate::shared::peers::ticket::{self, ProbeReply, Purpose, Signer, Ticket};
use crate::shared::peers::{Id, Peer};

/// This node's keys, the nodes that may send a ticket, and the containers that it may lead to.
#[derive(Default)]
pub(crate) struct HandlerConfig {
    pub(crate) signer: Option<Arc<Signer>>,
    pub(crate) senders: HashMap<Id, Arc<Peer>>,
    pub(crate) containers: HashMap<IpAddr, Arc<LocalContainer>>,
}

/// The main thread replaces the inner `Arc` at each change, so the node port's thread locks only to clone it.
pub(crate) type SharedConfig = Arc<Mutex<Arc<HandlerConfig>>>;

pub(crate) struct TicketHandler {
    id: Id,
    boot: u64,
    config: SharedConfig,
    used: UsedTickets,
    /// Passes to the main thread other nodes' notices, and tickets that show their sender to be out of date.
    notices: mpsc::Sender<Ticket>,
}

pub(crate) enum Action {
    Deliver { to: Arc<LocalContainer>, client: SocketAddr, server: SocketAddr },
    Answer(u8),
    Reset,
}

impl TicketHandler {
    pub(crate) fn new(
        id: Id,
        boot: u64,
        config: SharedConfig,
        used: UsedTickets,
        notices: mpsc::Sender<Ticket>,
    ) -> Self {
        Self { id, boot, config, used, notices }
    }

    /// In an encrypted cluster, the socket of the process that does TLS.
    pub(crate) fn tls(&self) -> Option<PathBuf> {
        lock(&self.config).signer.as_ref()?.tls.clone()
    }

    pub(crate) fn decide(&mut self, bytes: &[u8; ticket::LENGTH], source_port: u16, has_tls: bool) -> Action {
        let config = Arc::clone(&lock(&self.config));
        let Some((signer, from)) = config.signer.as_ref().zip(config.senders.get(&Ticket::sender(bytes))) else {
            return Action::Reset;
        };
        let is_own = |ticket: &Ticket| from.node.subnets.iter().any(|lease| lease.contains(&ticket.client.ip()));
        let is_fit =
            |ticket: &Ticket| ticket.purpose != Purpose::Connect || (is_own(ticket) && has_tls == signer.tls.is_some());
        let Some(ticket) = signer.verify(bytes, &from.node).filter(is_fit) else { return Action::Reset };
        let Ticket { purpose, sender, receiver, boot, serial, mut client, server, container } = ticket;
        if receiver == self.id && boot < self.boot {
            return self.report(ticket);
        }
        if (receiver, boot) != (self.id, self.boot) || !self.used.mark_used(sender, serial).unwrap_or(false) {
            return Action::Reset;
        }
        let target = config.containers.get(&server.ip()).filter(|found| container.is_none_or(|id| id == found.id()));
        match (purpose, target) {
            (Purpose::Ping, _) => Action::Answer(ProbeReply::Open as u8),
            (Purpose::Probe, None) => Action::Answer(ProbeReply::NoContainer as u8),
            (Purpose::Probe, Some(found)) if signer.has_tunnel_to(&from.node) && found.is_unswitched() => {
                Action::Answer(ProbeReply::Unswitched as u8)
            }
            (Purpose::Probe, Some(found)) if found.listens_at(server) => Action::Answer(ProbeReply::Open as u8),
            (Purpose::Probe, Some(_)) => Action::Answer(ProbeReply::Closed as u8),
            (Purpose::Connect, Some(found)) if found.listens_at_cached(server) => {
                if client.port() == 0 {
                    client.set_port(source_port);
                }
                Action::Deliver { to: Arc::clone(found), client, server }
            }
            (Purpose::Connect | Purpose::Stale | Purpose::Booted, _) => self.report(ticket),
        }
    }

    fn report(&self, ticket: Ticket) -> Action {
        // If the queue is full, drop the ticket: the sender's next try brings another.
        let _ = self.notices.try_send(ticket);
        Action::Reset
    }
}
