//! The sender's side of an inbox.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use bypassd_sys::process::PidFd;
use bypassd_sys::sockaddr::canonical;

use super::directory::main_table;
use super::{Directory, InboxMessage, Neighbour};

/// It holds a descriptor, so it is for the threads that share a table with the one that made it. Nothing here blocks.
#[derive(Clone)]
pub struct InboxSender(Arc<PidFd>, Directory);

impl InboxSender {
    pub fn new(directory: &Directory) -> io::Result<Self> {
        Ok(Self(Arc::new(main_table()?), directory.clone()))
    }

    /// Gives the namespace of `owner` a client from another host, which its server is to see as coming from `peer` to
    /// `local`. The socket is non-blocking and not pinned. On an error the caller still has it, and should reset it.
    pub fn deliver(&self, owner: &str, socket: BorrowedFd<'_>, peer: SocketAddr, local: SocketAddr) -> io::Result<()> {
        let inbox_handle = self.1.of_owner(owner).ok_or(io::ErrorKind::NotFound)?;
        let message = InboxMessage::Remote { peer: canonical(peer), local: canonical(local) };
        match inbox_handle.inbox(&self.0)?.send(&message, &[socket]) {
            // The daemon is stopping, and the next one looks in the vault.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                inbox_handle.crash_store(&self.0)?.send(&message, &[socket])
            }
            sent => sent,
        }
    }

    /// Offers `server_end` in place of the connection that `proof` is about to make from `peer` to `local`.
    /// Both are non-blocking. `joined` tells whether the sockmap helper has joined the pair.
    pub fn offer(
        &self,
        to: &Neighbour,
        server_end: BorrowedFd<'_>,
        proof: BorrowedFd<'_>,
        peer: SocketAddr,
        local: SocketAddr,
        joined: bool,
    ) -> io::Result<Offer> {
        let (inbox, number) = (to.inbox_handle.inbox(&self.0)?, to.inbox_handle.open_offer()?);
        let offer = Offer { sender: self.clone(), to: to.clone(), number, port: local.port(), decided: false };
        inbox.send(
            &InboxMessage::Pair { offer: Some(number), peer: canonical(peer), local: canonical(local), joined },
            &[server_end, proof],
        )?;
        Ok(offer)
    }
}

/// Dropping it withdraws it.
pub struct Offer {
    sender: InboxSender,
    to: Neighbour,
    number: u64,
    port: u16,
    decided: bool,
}

impl Offer {
    /// The bridge has let the proof through.
    pub fn confirm(mut self) {
        self.decided = true;
        self.to.inbox_handle.confirm(self.number);
        // Such a listener hears of the proof only once the supervisor has sent a byte on it.
        if self.to.deferring {
            self.announce();
        }
    }

    /// Gives `false` if it is too late: the server has accepted the proof, and has its end of the pair.
    pub fn withdraw(mut self) -> bool {
        self.take_back()
    }

    fn take_back(&mut self) -> bool {
        let withdrawn = !std::mem::replace(&mut self.decided, true) && self.to.inbox_handle.settle(self.number);
        // The proof is the program's socket again, and another copy would keep it open after its `close`.
        if withdrawn {
            self.announce();
        }
        withdrawn
    }

    fn announce(&self) {
        let message = InboxMessage::Decided { port: self.port };
        let _ = self.to.inbox_handle.inbox(&self.sender.0).and_then(|inbox| inbox.send(&message, &[]));
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.take_back();
    }
}
