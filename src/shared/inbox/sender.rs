//! Sends a supervisor, from another thread, a client from another host or the server's end of a pair.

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
pub(crate) struct InboxSender {
    main_table: Arc<PidFd>,
    directory: Directory,
}

impl InboxSender {
    pub(crate) fn new(directory: &Directory) -> io::Result<Self> {
        Ok(Self { main_table: Arc::new(main_table()?), directory: directory.clone() })
    }

    /// Gives the namespace of `owner` a client from another host, which its server is to see as coming from `peer` to
    /// `local`. The socket is non-blocking and not pinned. On an error the caller still has it, and should reset it.
    pub(crate) fn deliver(
        &self,
        owner: &str,
        socket: BorrowedFd<'_>,
        peer: SocketAddr,
        local: SocketAddr,
    ) -> io::Result<()> {
        let handle = self.directory.of_owner(owner).ok_or(io::ErrorKind::NotFound)?;
        let message = InboxMessage::Remote { peer: canonical(peer), local: canonical(local) };
        match handle.inbox(&self.main_table)?.send(&message, &[socket]) {
            // The daemon is stopping, and the next one looks in the crash store.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                handle.crash_store(&self.main_table)?.send(&message, &[socket])
            }
            sent => sent,
        }
    }

    /// Offers `server_end` in place of the connection that `bridge_check` is about to make from `peer` to `local`.
    /// Both are non-blocking. `joined` tells whether the sockmap helper has joined the pair.
    pub(crate) fn offer(
        &self,
        to: &Neighbour,
        server_end: BorrowedFd<'_>,
        bridge_check: BorrowedFd<'_>,
        peer: SocketAddr,
        local: SocketAddr,
        joined: bool,
    ) -> io::Result<Offer> {
        let (inbox, number) = (to.handle.inbox(&self.main_table)?, to.handle.open_offer()?);
        let offer = Offer { sender: self.clone(), to: to.clone(), number, port: local.port(), decided: false };
        inbox.send(
            &InboxMessage::Pair { offer: Some(number), peer: canonical(peer), local: canonical(local), joined },
            &[server_end, bridge_check],
        )?;
        Ok(offer)
    }
}

/// A pair that a neighbour has been sent, while its connection over the bridge is tried. Dropping it withdraws it.
pub(crate) struct Offer {
    sender: InboxSender,
    to: Neighbour,
    number: u64,
    port: u16,
    decided: bool,
}

impl Offer {
    /// The connection over the bridge has succeeded.
    pub(crate) fn confirm(mut self) {
        self.decided = true;
        self.to.handle.confirm(self.number);
        // A listener with `TCP_DEFER_ACCEPT` sees that connection only once its supervisor has sent a byte on it.
        if self.to.may_defer {
            self.notify();
        }
    }

    /// Gives `false` if it is too late: the server has accepted the bridge connection, and got its end of the pair.
    pub(crate) fn withdraw(mut self) -> bool {
        self.withdraw_if_open()
    }

    fn withdraw_if_open(&mut self) -> bool {
        let withdrawn = !std::mem::replace(&mut self.decided, true) && self.to.handle.close_offer(self.number);
        // The bridge socket goes back to the program. The neighbour's copy would keep it open after its `close`.
        if withdrawn {
            self.notify();
        }
        withdrawn
    }

    fn notify(&self) {
        let message = InboxMessage::Decided { port: self.port };
        let _ = self.to.handle.inbox(&self.sender.main_table).and_then(|inbox| inbox.send(&message, &[]));
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.withdraw_if_open();
    }
}
