//! Tests the kernel's sockmap on a loopback connection before users get it: its behaviour varies even within a version.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bypassd_sys::sockmap::{Next, next_to_read, unread};
use bypassd_sys::tcp::Info;

use crate::ends::Ends;
use crate::programs::Programs;

const MAX_WRITES: usize = 1000;
/// No user has this number.
const NOBODY: u32 = u32::MAX;

fn connection() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (writer, (reader, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    writer.set_nodelay(true)?;
    reader.set_read_timeout(Some(Duration::from_secs(1)))?;
    Ok((writer, reader))
}

/// Sends a byte, and returns whether it went by TCP or was redirected.
fn pass_one_byte(mut writer: &TcpStream, mut reader: &TcpStream) -> Result<Next> {
    let before = Info::of(reader)?.bytes_received;
    writer.write_all(b"x")?;
    reader.peek(&mut [0])?;
    let path = if Info::of(reader)?.bytes_received == before { Next::Redirected } else { Next::Tcp };
    ensure!(unread(reader.as_fd())? == 1, "FIONREAD is wrong on a joined socket; a newer kernel mends that");
    ensure!(next_to_read(reader.as_fd()) == path, "the daemon could not tell whether splice is safe");
    reader.read_exact(&mut [0])?;
    Ok(path)
}

pub(crate) fn run(programs: &mut Programs) -> Result<()> {
    let (writer, reader) = connection().context("no connection over the loopback")?;
    let ends = Ends::verify(writer.as_fd(), reader.as_fd())?;
    programs.join(NOBODY, &ends)?;
    let taken = (0..MAX_WRITES).map(|_| pass_one_byte(&writer, &reader)).find(|path| !matches!(path, Ok(Next::Tcp)));
    programs.forget(ends.cookies());
    programs.forget_user(NOBODY);
    taken.context("no write is redirected")?.map(drop)
}
