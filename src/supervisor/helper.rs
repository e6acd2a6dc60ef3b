//! The supervisor's end of the link to the port helper.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::PoisonError;

use super::events::Token;
use super::messages::{Published, PublishedPort};
use super::site::Site;
use crate::policy::Reason;
use crate::protocol::{Channel, FromHelper};
use crate::state::Outcome;

impl Site {
    pub fn adopt_helper(&mut self, link: OwnedFd, published: &Published) -> io::Result<()> {
        self.drop_helper(published);
        let link = Channel::from(link);
        self.events.watch(&link, Token::Helper, libc::EPOLLIN)?;
        self.ports.set_helper(link);
        Ok(())
    }

    fn drop_helper(&mut self, published: &Published) {
        self.ports.close(|fd| self.events.unwatch(fd));
        published.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    /// Gives whether the list of ports is now another.
    pub fn hear_helper(&mut self, published: &Published) -> bool {
        let mut changed = false;
        while let Some(received) = self.ports.helper().map(Channel::receive) {
            match received {
                Ok((message, fds)) => changed |= self.on_helper_message(message, fds.into_iter().next(), published),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                Err(_) => {
                    self.drop_helper(published);
                    changed = true;
                }
            }
        }
        changed
    }

    fn on_helper_message(&mut self, message: FromHelper, fd: Option<OwnedFd>, published: &Published) -> bool {
        let list = |mapping, udp| {
            published.lock().unwrap_or_else(PoisonError::into_inner).push(PublishedPort { mapping, udp })
        };
        match message {
            FromHelper::Target(address) => self.ports.set_target(address),
            FromHelper::Udp(mapping) => list(mapping, true),
            FromHelper::Tcp(mapping) => {
                list(mapping, false);
                let watch = |fd: &_, index| self.events.watch(fd, Token::Client(index), libc::EPOLLIN | libc::EPOLLET);
                self.ports.add(mapping.container_port, fd, watch);
            }
            FromHelper::Refused(count) => self.tally.add(0, Outcome::Refused(Reason::Limit), count),
            FromHelper::Ready => {
                self.ports.take_over();
                return true;
            }
        }
        false
    }
}
