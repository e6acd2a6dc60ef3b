//! The node port's thread: it accepts other nodes' connections, reads each one's ticket and no byte more, and hands
//! the socket to the supervisor of the container that the ticket names.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_ipc::protocol::Channel;
use bypassd_sys::passing;
use bypassd_sys::tcp::reset;
use bypassd_tunnel::protocol::Order;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::EventFd;
use nix::sys::socket::{MsgFlags, recv};
use socket2::Socket;

use super::handler::{Action, TicketHandler};
use crate::shared::inbox::InboxSender;
use crate::shared::peers::ticket::{self, Ticket};

/// The most clients with an incomplete ticket. A node sends it in one segment, so only outsiders and lossy paths wait.
const MAX_WAITING: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(5);

const LISTENER: u64 = 0;
const STOP: u64 = 1;

struct Client {
    /// During a TLS handshake, a connection to the process that does it.
    socket: Socket,
    has_tls: bool,
    source_port: u16,
    bytes: [u8; ticket::LENGTH],
    read: usize,
}

pub(crate) struct TicketListener {
    listener: Arc<Socket>,
    handler: TicketHandler,
    sender: InboxSender,
    epoll: Epoll,
    /// Clients with an incomplete ticket, by their epoll token. Tokens grow, so the oldest client is first.
    waiting: BTreeMap<u64, (Instant, Client)>,
    last_token: u64,
}

/// The first byte of a ticket is not that of a handshake's record.
fn is_tls(socket: &Socket) -> bool {
    let mut first = [0];
    recv(socket.as_raw_fd(), &mut first, MsgFlags::MSG_PEEK).is_ok() && first == [22]
}

fn begin_tls(process: &Path, client: &Socket) -> io::Result<Socket> {
    let channel = Channel::connect(process)?;
    channel.send(&Order::Accept { ticket_length: ticket::LENGTH }, &[client.as_fd()])?;
    Ok(OwnedFd::from(channel).into())
}

impl TicketListener {
    pub(crate) fn new(
        listener: Arc<Socket>,
        stop: &EventFd,
        handler: TicketHandler,
        sender: InboxSender,
    ) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        epoll.add(stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        Ok(Self { listener, handler, sender, epoll, waiting: BTreeMap::new(), last_token: STOP })
    }

    pub(crate) fn run(mut self) {
        let mut events = [EpollEvent::empty(); 16];
        loop {
            let time_limit = if self.waiting.is_empty() { EpollTimeout::NONE } else { EpollTimeout::from(500u16) };
            let count = self.epoll.wait(&mut events, time_limit).unwrap_or(0);
            for event in &events[..count] {
                match event.data() {
                    STOP => return,
                    LISTENER => self.accept(),
                    token => {
                        if let Some((since, client)) = self.remove_waiting(token) {
                            self.read_ticket(client, Some((token, since)));
                        }
                    }
                }
            }
            while let Some((&token, (since, _))) = self.waiting.first_key_value()
                && (self.waiting.len() > MAX_WAITING || since.elapsed() > TIMEOUT)
                && let Some((_, client)) = self.remove_waiting(token)
            {
                reset(client.socket);
            }
        }
    }

    fn accept(&mut self) {
        match self.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((socket, source)) => {
                let source_port = source.as_socket().map_or(0, |source| source.port());
                let tls = self.handler.tls().filter(|_| is_tls(&socket));
                match tls.map(|process| begin_tls(&process, &socket)).transpose() {
                    Ok(channel) => {
                        let (has_tls, bytes) = (channel.is_some(), [0; ticket::LENGTH]);
                        self.read_ticket(
                            Client { socket: channel.unwrap_or(socket), has_tls, source_port, bytes, read: 0 },
                            None,
                        );
                    }
                    Err(_) => reset(socket),
                }
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted) => {}
            // Out of descriptors or memory. The backlog holds the clients meanwhile.
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    }

    fn remove_waiting(&mut self, token: u64) -> Option<(Instant, Client)> {
        self.waiting.remove(&token).inspect(|(_, client)| _ = self.epoll.delete(&client.socket))
    }

    /// `position` is the client's token and arrival time in `waiting`, if it has waited before.
    fn read_ticket(&mut self, mut client: Client, position: Option<(u64, Instant)>) {
        match passing::receive(client.socket.as_fd(), &mut client.bytes[client.read..], 0) {
            Ok((count @ 1.., mut fds)) if client.has_tls != fds.is_empty() => {
                client.read += count;
                client.socket = fds.pop().map_or(client.socket, Socket::from);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return reset(client.socket),
        }
        if client.read == ticket::LENGTH {
            return self.serve(client);
        }
        self.last_token += 1;
        let (token, since) = position.unwrap_or((self.last_token, Instant::now()));
        let watch = || self.epoll.add(&client.socket, EpollEvent::new(EpollFlags::EPOLLIN, token));
        if Ticket::is_valid_prefix(&client.bytes[..client.read]) && watch().is_ok() {
            self.waiting.insert(token, (since, client));
        } else {
            reset(client.socket);
        }
    }

    fn serve(&mut self, Client { socket, has_tls, source_port, bytes, .. }: Client) {
        let served = match self.handler.decide(&bytes, source_port, has_tls) {
            Action::Deliver { to, client, server } => {
                self.sender.deliver(to.owner(), socket.as_fd(), client, server).is_ok()
            }
            Action::Answer(byte) => socket.send_with_flags(&[byte], libc::MSG_NOSIGNAL).is_ok(),
            Action::Reset => false,
        };
        if !served {
            reset(socket);
        }
    }
}
