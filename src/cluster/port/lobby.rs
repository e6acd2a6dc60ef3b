//! The node port's thread: it accepts connections, and reads exactly a ticket from each.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_sys::tcp::reset;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::EventFd;
use socket2::Socket;

use super::desk::{Action, TicketHandler};
use crate::shared::inbox::InboxSender;
use crate::shared::peers::ticket::{self, Ticket};

/// A member's ticket comes with its first segment, so only strangers and lossy paths wait at all.
const MAX_WAITING: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(5);

const LISTENER: u64 = 0;
const STOP: u64 = 1;

struct Caller {
    socket: Socket,
    source_port: u16,
    bytes: [u8; ticket::LENGTH],
    read: usize,
}

pub struct TicketListener {
    listener: Arc<Socket>,
    desk: TicketHandler,
    sender: InboxSender,
    epoll: Epoll,
    /// By a number that grows, so the oldest is first.
    waiting: BTreeMap<u64, (Instant, Caller)>,
    last: u64,
}

impl TicketListener {
    pub fn new(listener: Arc<Socket>, stop: &EventFd, desk: TicketHandler, sender: InboxSender) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        epoll.add(stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        Ok(Self { listener, desk, sender, epoll, waiting: BTreeMap::new(), last: STOP })
    }

    pub fn run(mut self) {
        let mut events = [EpollEvent::empty(); 16];
        loop {
            let patience = if self.waiting.is_empty() { EpollTimeout::NONE } else { EpollTimeout::from(500u16) };
            let count = self.epoll.wait(&mut events, patience).unwrap_or(0);
            for event in &events[..count] {
                match event.data() {
                    STOP => return,
                    LISTENER => self.accept(),
                    number => {
                        if let Some((since, caller)) = self.dismiss(number) {
                            self.hear(caller, Some((number, since)));
                        }
                    }
                }
            }
            while let Some((&number, (since, _))) = self.waiting.first_key_value()
                && (self.waiting.len() > MAX_WAITING || since.elapsed() > TIMEOUT)
                && let Some((_, caller)) = self.dismiss(number)
            {
                reset(caller.socket);
            }
        }
    }

    fn accept(&mut self) {
        match self.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((socket, source)) => {
                let source_port = source.as_socket().map_or(0, |source| source.port());
                self.hear(Caller { socket, source_port, bytes: [0; ticket::LENGTH], read: 0 }, None);
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted) => {}
            // Out of descriptors or memory. The backlog holds the callers meanwhile.
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    }

    fn dismiss(&mut self, number: u64) -> Option<(Instant, Caller)> {
        self.waiting.remove(&number).inspect(|(_, caller)| _ = self.epoll.delete(&caller.socket))
    }

    /// `place` is the one that the caller has had among the waiting.
    fn hear(&mut self, mut caller: Caller, place: Option<(u64, Instant)>) {
        match (&caller.socket).read(&mut caller.bytes[caller.read..]) {
            Ok(count @ 1..) => caller.read += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return reset(caller.socket),
        }
        if caller.read == ticket::LENGTH {
            return self.serve(caller);
        }
        self.last += 1;
        let (number, since) = place.unwrap_or((self.last, Instant::now()));
        let watch = || self.epoll.add(&caller.socket, EpollEvent::new(EpollFlags::EPOLLIN, number));
        if Ticket::may_start(&caller.bytes[..caller.read]) && watch().is_ok() {
            self.waiting.insert(number, (since, caller));
        } else {
            reset(caller.socket);
        }
    }

    fn serve(&mut self, Caller { socket, source_port, bytes, .. }: Caller) {
        let served = match self.desk.decide(&bytes, source_port) {
            Action::Deliver { to, client, server } => {
                self.sender.deliver(&to.tenancy.owner, socket.as_fd(), client, server).is_ok()
            }
            Action::Answer(byte) => socket.send_with_flags(&[byte], libc::MSG_NOSIGNAL).is_ok(),
            Action::Reset => false,
        };
        if !served {
            reset(socket);
        }
    }
}
