//! What the node port does with a ticket.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use bypassd_sys::lock;
use tokio::sync::mpsc;

use crate::cluster::replay::Used;
use crate::cluster::resident::LocalContainer;
use crate::shared::peers::Id;
use crate::shared::peers::ticket::{self, Key, Probed, Purpose, Ticket};

/// What the main thread keeps current. It replaces the whole at each change.
#[derive(Default)]
pub struct Roster {
    pub keys: Vec<Key>,
    pub residents: HashMap<IpAddr, Arc<LocalContainer>>,
}

pub struct TicketHandler {
    pub id: Id,
    pub boot: u64,
    pub roster: Arc<Mutex<Arc<Roster>>>,
    pub used: Used,
    /// For other nodes' notices, and for tickets that show their sender to be out of date.
    pub notices: mpsc::Sender<Ticket>,
}

pub enum Action {
    Deliver { to: Arc<LocalContainer>, client: SocketAddr, server: SocketAddr },
    Answer(u8),
    Reset,
}

impl TicketHandler {
    pub fn decide(&mut self, bytes: &[u8; ticket::LENGTH], source_port: u16) -> Action {
        let roster = Arc::clone(&lock(&self.roster));
        let Some(ticket) = Ticket::open(bytes, &roster.keys) else { return Action::Reset };
        let Ticket { purpose, sender, receiver, boot, serial, mut client, server, container } = ticket;
        if receiver == self.id && boot < self.boot {
            return self.report(ticket);
        }
        if (receiver, boot) != (self.id, self.boot) || !self.used.spend(sender, serial).unwrap_or(false) {
            return Action::Reset;
        }
        let resident = roster.residents.get(&server.ip()).filter(|found| container.is_none_or(|id| id == found.id));
        match (purpose, resident) {
            (Purpose::Ping, _) => Action::Answer(Probed::Open as u8),
            (Purpose::Probe, None) => Action::Answer(Probed::NoContainer as u8),
            (Purpose::Probe, Some(found)) if found.listens_at(server) => Action::Answer(Probed::Open as u8),
            (Purpose::Probe, Some(_)) => Action::Answer(Probed::Closed as u8),
            (Purpose::Connect, Some(found)) if found.takes_client(server) => {
                if client.port() == 0 {
                    client.set_port(source_port);
                }
                Action::Deliver { to: Arc::clone(found), client, server }
            }
            (Purpose::Connect | Purpose::Stale | Purpose::Booted, _) => self.report(ticket),
        }
    }

    fn report(&self, ticket: Ticket) -> Action {
        // With the queue full, the sender's next try brings another.
        let _ = self.notices.try_send(ticket);
        Action::Reset
    }
}
