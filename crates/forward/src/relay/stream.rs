//! One direction of a relayed connection, and the sockets at its two ends.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use nix::sys::epoll::EpollFlags;

use super::pipes::{Pipe, Pipes};

/// The most that is copied at once. A read that fills it turns the stream over to `splice`.
const CHUNK: usize = 32 << 10;

/// A socket, and what edge-triggered epoll has said of it.
pub struct FirstHop {
    pub socket: TcpStream,
    readable: bool,
    pub writable: bool,
    /// The end is queued behind the data, so no further event will follow a short read.
    ending: bool,
    /// Urgent data cuts a read short, and stops `splice` altogether.
    urgent: bool,
    /// The kernel reports an error only once; after that the socket reads as if it were closed in good order.
    pub failure: Option<ErrorKind>,
}

impl FirstHop {
    pub const EVENTS: EpollFlags = EpollFlags::EPOLLIN
        .union(EpollFlags::EPOLLOUT)
        .union(EpollFlags::EPOLLRDHUP)
        .union(EpollFlags::EPOLLPRI)
        .union(EpollFlags::EPOLLET);

    pub fn new(socket: TcpStream) -> Self {
        Self { socket, readable: false, writable: false, ending: false, urgent: false, failure: None }
    }

    pub fn notice(&mut self, events: EpollFlags) {
        self.readable |= events.contains(EpollFlags::EPOLLIN);
        self.writable |= events.contains(EpollFlags::EPOLLOUT);
        self.ending |= events.contains(EpollFlags::EPOLLRDHUP);
        self.urgent |= events.contains(EpollFlags::EPOLLPRI);
        if events.contains(EpollFlags::EPOLLERR)
            && let Ok(Some(error)) = self.socket.take_error()
        {
            self.fail(&error);
        }
    }

    fn fail(&mut self, error: &io::Error) {
        self.failure.get_or_insert(error.kind());
        (self.readable, self.ending) = (true, true);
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

/// What all streams share.
pub struct Scratch {
    buffer: Box<[u8]>,
    pub pipes: Pipes,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { buffer: vec![0; CHUNK].into(), pipes: Pipes::default() }
    }
}

/// It reads only when it holds nothing, so a slow reader costs one chunk or one pipe.
#[derive(Default)]
pub struct Stream {
    leftover: Vec<u8>,
    pipe: Option<Pipe>,
    pub bulk: bool,
    /// The source has no more, and all that it had is written.
    pub ended: bool,
}

impl Stream {
    /// Moves one portion, so that other streams get their turn. Returns whether there is more to do right now.
    pub fn advance(&mut self, from: &mut FirstHop, to: &mut FirstHop, scratch: &mut Scratch) -> bool {
        self.flush(to, &mut scratch.pipes);
        if self.can_move(from, to) {
            self.pipe = if self.bulk && !from.urgent { scratch.pipes.lend() } else { None };
            match &mut self.pipe {
                Some(pipe) => {
                    match pipe.fill(&from.socket) {
                        // Zero may be an urgent mark and not the end: the next plain read will tell.
                        Ok(moved) => self.bulk = moved >= CHUNK / 2,
                        Err(error) => from.read_failed(&error),
                    }
                    self.flush(to, &mut scratch.pipes);
                }
                None => self.copy(from, to, &mut scratch.buffer),
            }
        }
        self.can_move(from, to)
    }

    pub fn release(&mut self, pipes: &mut Pipes) {
        if let Some(pipe) = self.pipe.take() {
            pipes.take_back(pipe);
        }
    }

    fn can_move(&self, from: &FirstHop, to: &FirstHop) -> bool {
        !self.ended && from.readable && to.takes_data()
    }

    /// Afterwards either nothing is held, or `to` takes no data.
    fn flush(&mut self, to: &mut FirstHop, pipes: &mut Pipes) {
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

    fn copy(&mut self, from: &mut FirstHop, to: &mut FirstHop, buffer: &mut [u8]) {
        match from.socket.read(buffer) {
            Ok(0) => {
                self.ended = true;
                // `BrokenPipe` is a reset that came after an orderly end. Any other must not pass for one.
                if matches!(from.failure, None | Some(ErrorKind::BrokenPipe)) {
                    // This fails only on a dead socket, which epoll reports.
                    let _ = to.socket.shutdown(Shutdown::Write);
                }
            }
            Ok(size) => {
                self.bulk = size == buffer.len();
                from.readable = self.bulk || from.ending || from.urgent;
                self.leftover = to.send(&buffer[..size]).to_vec();
            }
            Err(error) => {
                from.read_failed(&error);
                self.ended = from.failure.is_some();
            }
        }
    }
}
