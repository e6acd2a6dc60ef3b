//! JSON messages with descriptors, over a `SOCK_SEQPACKET` socket.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;

use bypassd_sys::passing;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

/// One end of a connection. Its calls block if its socket does.
#[derive(Debug)]
pub struct Channel(Socket);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = Socket::pair(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        Ok((Self(one), Self(other)))
    }

    /// A non-blocking channel. This does not wait when the listener's backlog is full.
    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(path)?).map(|()| Self(socket))
    }

    pub fn socket(&self) -> &Socket {
        &self.0
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        passing::send(self.as_fd(), &serde_json::to_vec(message)?, fds).map(drop)
    }

    /// Sends a message of any size, in a memory file.
    pub fn send_large(&self, message: &impl Serialize) -> io::Result<()> {
        let mut file = File::from(memfd_create("bypassd-message", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(&serde_json::to_vec(message)?).and_then(|()| file.rewind())?;
        self.send(&(), &[file.as_fd()])
    }

    pub fn receive_large<T: DeserializeOwned>(&self) -> io::Result<T> {
        let file = self.receive::<()>()?.1.pop().ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE))?;
        Ok(serde_json::from_reader(BufReader::new(File::from(file)))?)
    }

    /// Fails with `UnexpectedEof` once the peer has gone, and with `InvalidData` for a message that is not a `T`.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let size = self.0.recv_with_flags(&mut [], libc::MSG_PEEK | libc::MSG_TRUNC)?;
        let mut bytes = vec![0; size];
        let (size, fds) = passing::receive(self.as_fd(), &mut bytes, 0)?;
        if size == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let message = serde_json::from_slice(&bytes[..size]);
        Ok((message.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?, fds))
    }
}

impl From<OwnedFd> for Channel {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0.into()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
