//! `connect` to a neighbour, on a network with `local=pair` or `local=sockmap`.
//!
//! Both programs get an end of a loopback pair. A real connection over the bridge is the proof that the two may
//! talk, and the placeholder that wakes the server.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use socket2::Socket;

use super::Site;
use super::call::Reply;
use super::connect::{Attempt, Stop};
use super::swap::Shared;
use super::switch::make_blocking;
use crate::local::sockmap::{self, Joiner};
use crate::local::{MOMENT, Room};
use crate::policy::{LOOPBACK_INTERFACE, Local, Reason};
use crate::ports::inbox::{self, Courier, Neighbour};
use crate::state::Outcome;
use crate::switched::{Guard, Label, Settings, Spares, Way};
use crate::sys::tcp;

const MOST_ROOMS: usize = 64;
/// The room picks the client's port, which may be taken in the container.
const TRIES: usize = 4;

/// The neighbour's namespace, our address and the neighbour's.
type Couple = (u64, IpAddr, IpAddr);

#[derive(Default)]
pub struct Pairs {
    /// The most recent comes last.
    rooms: Vec<(Couple, Room)>,
    proofs: Spares,
    courier: Option<Courier>,
    pub joiner: Joiner,
}

impl Pairs {
    /// Drops the sockets that were made ahead of need.
    pub fn forget_sockets(&mut self) {
        (self.rooms, self.proofs) = Default::default();
    }

    /// The couple's room, listening like the neighbour.
    fn room(&mut self, neighbour: &Neighbour, source: IpAddr, to: SocketAddr) -> io::Result<&mut Room> {
        let couple = (neighbour.netns_cookie, source, to.ip());
        let label = neighbour.selinux_label.as_deref();
        let known = self.rooms.iter().rposition(|room| room.0 == couple).map(|index| self.rooms.remove(index).1);
        let usable = known.and_then(|mut room| room.listen(to.port(), neighbour.ipv6, label).is_ok().then_some(room));
        let room = match usable {
            Some(room) => room,
            None => {
                // Open pairs keep their room alive.
                self.rooms.retain(|room| room.0.2 != to.ip());
                if self.rooms.len() == MOST_ROOMS {
                    self.rooms.remove(0);
                }
                let mut room = Room::open(source, to.ip())?;
                room.listen(to.port(), neighbour.ipv6, label).map(|()| room)?
            }
        };
        let last = self.rooms.len();
        self.rooms.push((couple, room));
        Ok(&mut self.rooms[last].1)
    }
}

struct Ends {
    client: Socket,
    label: Label,
    server: Socket,
    /// A socket of the container's, bound to the client's address.
    proof: Socket,
    from: SocketAddr,
}

impl Site {
    pub(super) fn connect_neighbour(&mut self, attempt: Attempt<'_>, network: &str) -> Result<Reply, Stop> {
        let (source, local) = self.view.neighbour(attempt.call.source.cap.get(), attempt.to, attempt.bound.0)?;
        let neighbour = inbox::neighbour(network, attempt.to).ok_or(Reason::Neighbour)?;
        if attempt.bound.1 != 0 {
            return Err(Reason::BoundPort.into());
        }
        let (settings, place) = self.inspect(&attempt)?;
        let joining = local == Local::Sockmap && attempt.call.source.traps.get().stream && neighbour.guards_streams;
        let ends = self.make_ends(&attempt, &settings, &neighbour, source, joining)?;
        let (Attempt { call, task, socket: old, to, .. }, flags, blocking) =
            (attempt, place.flags, place.is_blocking());
        if blocking {
            make_blocking(&ends.client)?;
        }
        self.expose();
        // The server hears nothing until the client's end is in place, so a repeated call never connects twice.
        let places = self.swap(call, task, (place, old.into()), ends.client.as_fd(), Shared::GiveBack)??;
        // Only now, since a signal before the swap throws all away, and frequent ones would do so for ever.
        let joined = joining
            && self.outbound.pairs.joiner.join(ends.client.as_fd(), ends.server.as_fd()).is_ok()
            && self.view.labels.write(&ends.client, Label { way: Way::Sockmap, ..ends.label }).is_ok();
        if !self.prove(&ends, &neighbour, to, joined) {
            // If a signal comes now, the next call finds a closed socket and starts afresh.
            tcp::disconnect(&ends.client)?;
            self.take_back(call, task, &ends.client, flags, &places)?;
            return Err(Reason::Unproven.into());
        }
        self.rewatch(&places, ends.client.as_fd());
        self.tally.count(call.source.row.get(), if joined { Outcome::Joined } else { Outcome::Paired });
        Ok(if blocking { Reply::Continue } else { Reply::Fail(libc::EINPROGRESS) })
    }

    fn make_ends(
        &mut self,
        attempt: &Attempt<'_>,
        settings: &Settings,
        neighbour: &Neighbour,
        source: IpAddr,
        joining: bool,
    ) -> Result<Ends, Reason> {
        let (pairs, to) = (&mut self.outbound.pairs, attempt.to);
        let proof = pairs.proofs.take(self.view.namespace(), to.is_ipv6()).map_err(|_| Reason::Limit)?;
        let room = pairs.room(neighbour, source, to).map_err(|error| match error.raw_os_error() {
            // AppArmor lets the namespace be made, and denies the first use of a capability in it.
            Some(libc::EPERM) => Reason::UserNamespace,
            _ => Reason::Limit,
        })?;
        let label = Label { bound: attempt.bound.0.is_some(), ..Label::new((source, 0).into(), false, Way::Pair) };
        for _ in 0..TRIES {
            let client = room.socket(attempt.ipv6).map_err(|_| Reason::Limit)?;
            let guard = Guard::pinned(LOOPBACK_INTERFACE, room.seal_port().filter(|_| self.view.is_sealed()));
            guard.pin(&client).and_then(|()| self.view.labels.write(&client, label)).map_err(|_| Reason::Limit)?;
            if joining {
                room.listener().into_iter().chain([&client]).for_each(sockmap::limit_window);
            }
            if !settings.apply(&client) {
                return Err(Reason::SocketOption);
            }
            let (from, server) = room.pair(&client, attempt.ipv6, to).map_err(|_| Reason::Limit)?;
            guard.finish(&client).map_err(|_| Reason::Limit)?;
            if tcp::reset_on_close(&proof).and_then(|()| proof.bind(&from.into())).is_ok() {
                return Ok(Ends { client, label, server, proof, from });
            }
        }
        Err(Reason::Limit)
    }

    /// Offers the server its end, and gives whether the bridge lets the proof through.
    fn prove(&mut self, ends: &Ends, neighbour: &Neighbour, to: SocketAddr, joined: bool) -> bool {
        let courier = &mut self.outbound.pairs.courier;
        *courier = courier.take().or_else(|| Courier::new().ok());
        let offer = |courier: &Courier| {
            courier.offer(neighbour, ends.server.as_fd(), ends.proof.as_fd(), ends.from, to, joined).ok()
        };
        let Some(offer) = courier.as_ref().and_then(offer) else { return false };
        if tcp::start(&ends.proof, to).is_ok() && tcp::await_handshake(&ends.proof, MOMENT) {
            offer.confirm();
            return true;
        }
        let withdrawn = offer.withdraw();
        if withdrawn {
            // The neighbour's supervisor has a copy, with which the handshake would go on.
            let _ = tcp::disconnect(&ends.proof);
        }
        !withdrawn
    }
}
