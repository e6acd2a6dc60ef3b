//! The supervisor's end of the link to the port helper.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use bypassd_core::policy::Reason;
use bypassd_ipc::protocol::{Channel, FromHelper};
use bypassd_sys::tcp::{self, local_address};
use socket2::Socket;

use super::Acceptor;
use crate::shared::journal::Outcome;
use crate::supervisor::events::{Events, Token};
use crate::supervisor::network::Network;

fn watcher(events: &Events) -> impl Fn(&Socket, usize) -> io::Result<()> {
    |listener, place| events.watch(listener, Token::Client(place), libc::EPOLLIN | libc::EPOLLET)
}

impl Acceptor {
    /// The program is about to listen on `socket`.
    pub fn before_listen(&mut self, network: &mut Network, socket: &Socket) {
        let Ok(address) = local_address(socket) else { return };
        self.listener_changed(network, socket, address);
        let takes_ipv4 = match address.ip().to_canonical() {
            IpAddr::V4(own) => !own.is_loopback(),
            IpAddr::V6(own) => own.is_unspecified() && !socket.only_v6().unwrap_or(true),
        };
        if takes_ipv4 && tcp::Info::of(socket).is_ok() {
            self.ports.follow_family(address.port(), address.is_ipv6(), watcher(&self.events), |old| {
                self.events.unwatch(old)
            });
        }
    }

    pub fn adopt_helper(&mut self, link: OwnedFd) -> io::Result<()> {
        self.drop_helper();
        let link = Channel::from(link);
        self.events.watch(&link, Token::Helper, libc::EPOLLIN)?;
        self.ports.set_helper(link);
        Ok(())
    }

    fn drop_helper(&mut self) {
        self.ports.close(|fd| self.events.unwatch(fd));
        self.published.clear();
    }

    /// Gives whether the list of ports is now another.
    pub fn hear_helper(&mut self) -> bool {
        let mut changed = false;
        while let Some(received) = self.ports.helper().map(Channel::receive) {
            match received {
                Ok((message, fds)) => changed |= self.on_helper_message(message, fds.into_iter().next()),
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

    fn on_helper_message(&mut self, message: FromHelper, fd: Option<OwnedFd>) -> bool {
        match message {
            FromHelper::Target(address) => self.ports.set_target(address),
            FromHelper::Udp(mapping) => self.published.add(mapping, true),
            FromHelper::Tcp(mapping) => {
                self.published.add(mapping, false);
                self.ports.add(mapping.container_port, fd, watcher(&self.events));
            }
            FromHelper::Refused(count) => self.counters.add(0, Outcome::Refused(Reason::Limit), count),
            FromHelper::Ready => {
                self.published.complete();
                self.ports.take_over();
                return true;
            }
        }
        false
    }
}
