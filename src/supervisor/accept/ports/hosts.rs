//! The host's ports, which the port helper lends us, and their clients.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use bypassd_core::policy::Reason;
use bypassd_ipc::protocol::{Channel, ToHelper};
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

use super::door::HostPort;
use super::{PendingClient, Ports, RETRY, family};
use crate::net::view::View;
use crate::shared::journal::Outcome;

#[derive(Default)]
pub struct Hosts {
    /// For each host port, in the order in which they came: its door, and its place there.
    pub places: Vec<(u16, usize)>,
    /// The address that the helper's relay dials.
    pub target: Option<IpAddr>,
    /// The helper has named all its ports.
    pub ready: bool,
    /// We had no room for one of them.
    incomplete: bool,
    pub paused_until: Option<Instant>,
}

impl Hosts {
    pub fn count(&self) -> usize {
        self.places.len()
    }
}

impl Ports {
    pub fn helper(&self) -> Option<&Channel> {
        self.outbox.helper.as_ref()
    }

    pub fn set_helper(&mut self, helper: Channel) {
        self.outbox.helper = Some(helper);
    }

    pub fn set_target(&mut self, target: Option<IpAddr>) {
        self.hosts.target = target;
    }

    /// `watch` is to report clients with the number that it is given, to [`Self::client_waits`].
    pub fn add(&mut self, port: u16, listener: Option<OwnedFd>, watch: impl Fn(&Socket, usize) -> io::Result<()>) {
        let usable = |listener: &Socket| family::prepare(listener).and_then(|()| watch(listener, self.hosts.count()));
        match listener.map(Socket::from).filter(|listener| usable(listener).is_ok()) {
            Some(listener) => {
                let hosts = &mut self.doors.entry(port).or_default().hosts;
                self.hosts.places.push((port, hosts.len()));
                hosts.push(HostPort::new(listener));
            }
            None => self.hosts.incomplete = true,
        }
    }

    /// Starts to accept. If we had no room for a port, the helper goes on relaying them all.
    pub fn take_over(&mut self) {
        self.hosts.ready = !self.hosts.incomplete;
        if self.hosts.ready {
            self.limit_segments();
            self.outbox.send(ToHelper::Taken, Vec::new());
        }
    }

    /// Makes the host's listeners offer segments that fit the network's `mtu`. The handshake is over by the time that
    /// we see a client, so one that takes both families goes by IPv6's larger header.
    pub(super) fn limit_segments(&self) {
        let Some(mtu) = self.mtu else { return };
        for HostPort { listener, .. } in self.doors.values().flat_map(|door| &door.hosts) {
            let _ =
                local_address(listener).and_then(|own| tcp::limit_segments(listener, mtu, canonical(own).is_ipv6()));
        }
    }

    /// Lets go of the helper and its ports. `unwatch` sees each descriptor before it closes.
    pub fn close(&mut self, unwatch: impl Fn(BorrowedFd<'_>)) {
        let hosts = self.doors.values_mut().flat_map(|door| std::mem::take(&mut door.hosts));
        hosts.for_each(|host| unwatch(host.listener.as_fd()));
        self.outbox.take_helper().inspect(|helper| unwatch(helper.as_fd()));
        self.doors.retain(|_, door| door.is_needed());
        self.hosts = Hosts::default();
    }

    /// Until the helper has told us, any port may be published.
    pub(super) fn may_publish(&self, port: u16) -> bool {
        !self.hosts.ready || self.doors.get(&port).is_some_and(|door| !door.hosts.is_empty())
    }

    pub fn client_waits(&mut self, place: usize) {
        if let Some(&(port, index)) = self.hosts.places.get(place)
            && let Some(door) = self.doors.get_mut(&port)
        {
            door.hosts[index].set_pending(true);
            self.active.insert(port);
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.hosts.ready && self.hosts.paused_until.is_none() && !self.outbox.is_stalled()
    }

    /// Takes one client from the host, as a guest or for the relay. Gives whether there was one.
    pub fn admit(&mut self, port: u16, view: &mut View) -> bool {
        let open = self.is_open();
        let Some(door) = self.doors.get_mut(&port).filter(|door| open && door.may_admit()) else { return false };
        let client = match door.accept() {
            Ok(Some(client)) => client,
            Ok(None) => return false,
            Err(_) => {
                self.count(Outcome::Left(Reason::Limit));
                self.hosts.paused_until = Some(Instant::now() + 10 * RETRY);
                return false;
            }
        };
        let admitted = match (self.max_mode, door.diversion()) {
            (None, _) => Err((client.0, Reason::Unsupervised)),
            (_, Some(reason)) => Err((client.0, reason)),
            (Some(max_mode), None) => PendingClient::published(client, port, view, max_mode),
        };
        match admitted {
            Ok(guest) => self.seat(guest),
            Err((client, reason)) => self.send_to_relay(port, vec![client], reason),
        }
        true
    }
}
