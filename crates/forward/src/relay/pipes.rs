//! A pool of a few large pipes for `splice`. A relayed stream borrows one while it has data in flight.

use std::io::{self, PipeReader, PipeWriter};
use std::net::TcpStream;

use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};

const PIPE_SIZE: usize = 1 << 20;

/// Pipes count against `fs.pipe-user-pages-soft` (64 MiB), past which every new pipe of the user is tiny.
const MAX_PIPES: usize = 4;

pub(crate) struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
    buffered: usize,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32))?;
        Ok(Self { reader, writer, buffered: 0 })
    }

    pub(crate) fn fill(&mut self, from: &TcpStream) -> io::Result<usize> {
        self.buffered = splice(from, None, &self.writer, None, PIPE_SIZE, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        Ok(self.buffered)
    }

    /// Succeeds only once the pipe is empty.
    pub(crate) fn drain(&mut self, to: &TcpStream) -> io::Result<()> {
        while self.buffered > 0 {
            self.buffered -= splice(&self.reader, None, to, None, self.buffered, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Pipes {
    idle: Vec<Pipe>,
    lent: usize,
    /// Whether the kernel has refused a new pipe since the last [`Self::trim`], so that asking again is pointless.
    refused: bool,
}

impl Pipes {
    pub(crate) fn lend(&mut self) -> Option<Pipe> {
        if self.idle.is_empty() && self.lent < MAX_PIPES && !self.refused {
            self.idle.extend(Pipe::new());
            self.refused = self.idle.is_empty();
        }
        self.idle.pop().inspect(|_| self.lent += 1)
    }

    /// A pipe that still holds bytes is closed, so that they cannot reach another stream.
    pub(crate) fn take_back(&mut self, pipe: Pipe) {
        self.lent -= 1;
        if pipe.buffered == 0 {
            self.idle.push(pipe);
        }
    }

    pub(crate) fn wants_trim(&self) -> bool {
        self.refused || !self.idle.is_empty()
    }

    pub(crate) fn trim(&mut self) {
        self.idle.clear();
        self.refused = false;
    }
}
