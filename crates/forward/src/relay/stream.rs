//! Moves the bytes of one direction of a relayed TCP connection, by copying or with `splice`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use nix::sys::epoll::EpollFlags;

use super::pipes::{Pipe, Pipes};

/// The most that is copied at once. A read that fills it turns the stream over to `splice`.
const CHUNK: usize = 32 << 10;

/// One of a connection's two sockets, with the state that edge-triggered epoll has reported for it.
pub(crate) struct Side {
    socket: TcpStream,
    readable: bool,
    writable: bool,
    /// The peer's FIN or reset is queued behind the data, so no further event will follow a short read.
    peer_closed: bool,
    /// Urgent data cuts a read short, and stops `splice` altogether.
    urgent: bool,
    /// The socket's first error. The kernel reports it only once, and then reads see a normal end of file.
    failure: Option<ErrorKind>,
}

impl Side {
    pub(crate) const EVENTS: EpollFlags = EpollFlags::EPOLLIN
        .union(EpollFlags::EPOLLOUT)
        .union(EpollFlags::EPOLLRDHUP)
        .union(EpollFlags::EPOLLPRI)
        .union(EpollFlags::EPOLLET);

    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, readable: false, writable: false, peer_closed: false, urgent: false, failure: None }
    }

    pub(crate) fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn failure(&self) -> Option<ErrorKind> {
        self.failure
    }

    pub(crate) fn on_event(&mut self, events: EpollFlags) {
        self.readable |= events.contains(EpollFlags::EPOLLIN);
        self.writable |= events.contains(EpollFlags::EPOLLOUT);
        self.peer_closed |= events.contains(EpollFlags::EPOLLRDHUP);
        self.urgent |= events.contains(EpollFlags::EPOLLPRI);
        if events.contains(EpollFlags::EPOLLERR)
            && let Ok(Some(error)) = self.socket.take_error()
        {
            self.fail(&error);
        }
    }

    fn fail(&mut self, error: &io::Error) {
        self.failure.get_or_insert(error.kind());
        (self.readable, self.peer_closed) = (true, true);
    }

    fn read_failed(&mut self, error: &io::Error) {
        if error.kind() == ErrorKind::WouldBlock { self.readable = false } else { self.fail(error) }
    }

    fn write_failed(&mut self, error: &io::Error) {
        if error.kind() == ErrorKind::WouldBlock { self.writable = false } else { self.fail(error) }
    }

    /// Returns what the socket did not take.
    fn send<'a>(&mut self, mut bytes: &'a [u8]) -> &'a [u8] {
        while !bytes.is_empty() && self.takes_data() {
            match self.socket.write(bytes) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(error) => self.write_failed(&error),
            }
        }
        bytes
    }

    fn takes_data(&self) -> bool {
        self.writable && self.failure.is_none()
    }
}

/// The buffer for copying and the pipes for `splice`, which all streams share.
pub(crate) struct Buffers {
    copy: Box<[u8]>,
    pub(crate) pipes: Pipes,
}

impl Default for Buffers {
    fn default() -> Self {
        Self { copy: vec![0; CHUNK].into(), pipes: Pipes::default() }
    }
}

/// One direction of a connection. It reads only when it holds no data, so a slow reader costs one chunk or one pipe.
#[derive(Default)]
pub(crate) struct Stream {
    leftover: Vec<u8>,
    pipe: Option<Pipe>,
    bulk: bool,
    /// The source is at its end, and all of its data has been written.
    ended: bool,
    moved: u64,
}

impl Stream {
    pub(crate) fn is_bulk(&self) -> bool {
        self.bulk
    }

    /// The bytes that it has read.
    pub(crate) fn moved(&self) -> u64 {
        self.moved
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended
    }

    /// Moves at most one chunk or pipe, to be fair to other streams. Returns whether there is more to do right now.
    pub(crate) fn advance(&mut self, from: &mut Side, to: &mut Side, buffers: &mut Buffers) -> bool {
        self.flush(to, &mut buffers.pipes);
        if self.can_move(from, to) {
            self.pipe = if self.bulk && !from.urgent { buffers.pipes.lend() } else { None };
            match &mut self.pipe {
                Some(pipe) => {
                    match pipe.fill(&from.socket) {
                        // Zero may be an urgent mark and not the end: the next plain read will tell.
                        Ok(size) => (self.bulk, self.moved) = (size >= CHUNK / 2, self.moved + size as u64),
                        Err(error) => from.read_failed(&error),
                    }
                    self.flush(to, &mut buffers.pipes);
                }
                None => self.copy(from, to, &mut buffers.copy),
            }
        }
        self.can_move(from, to)
    }

    pub(crate) fn release(&mut self, pipes: &mut Pipes) {
        if let Some(pipe) = self.pipe.take() {
            pipes.take_back(pipe);
        }
    }

    fn can_move(&self, from: &Side, to: &Side) -> bool {
        !self.ended && from.readable && to.takes_data()
    }

    /// Writes the data that the stream holds, until none is left or `to` takes no more.
    fn flush(&mut self, to: &mut Side, pipes: &mut Pipes) {
        if !to.takes_data() {
            return;
        }
        if !self.leftover.is_empty() {
            self.leftover = to.send(&self.leftover).to_vec();
        }
        match self.pipe.as_mut().map(|pipe| pipe.drain(&to.socket)) {
            Some(Err(error)) => to.write_failed(&error),
            _ => self.release(pipes),
        }
    }

    fn copy(&mut self, from: &mut Side, to: &mut Side, buffer: &mut [u8]) {
        match from.socket.read(buffer) {
            Ok(0) => {
                self.ended = true;
                // `BrokenPipe` is a reset after a FIN, so the FIN is passed on. No other error may become a FIN.
                if matches!(from.failure, None | Some(ErrorKind::BrokenPipe)) {
                    // This fails only on a dead socket, which epoll reports.
                    let _ = to.socket.shutdown(Shutdown::Write);
                }
            }
            Ok(size) => {
                (self.bulk, self.moved) = (size == buffer.len(), self.moved + size as u64);
                from.readable = self.bulk || from.peer_closed || from.urgent;
                self.leftover = to.send(&buffer[..size]).to_vec();
            }
            Err(error) => {
                from.read_failed(&error);
                self.ended = from.failure.is_some();
            }
        }
    }
}
