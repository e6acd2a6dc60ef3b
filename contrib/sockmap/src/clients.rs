//! Serving the daemons. Each connection has a thread, since closing a stranger's descriptor can block.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bypassd_ipc::protocol::Channel;
use bypassd_ipc::sockmap::{Answer, Request};
use bypassd_sys::{passing, tcp};
use nix::libc::MSG_DONTWAIT;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use socket2::Socket;

use crate::ends::Ends;
use crate::ledger::ConsulStore;

const MAX_CLIENTS_OF_A_USER: usize = 128;
const IDLE: Duration = Duration::from_secs(30);
const STACK: usize = 256 << 10;

/// One of a user's connections, counted until it is dropped.
struct Seat<'a> {
    taken: &'a Mutex<HashMap<u32, usize>>,
    user: u32,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

impl<'a> Seat<'a> {
    fn take(taken: &'a Mutex<HashMap<u32, usize>>, user: u32) -> Option<Self> {
        let mut counts = locked(taken);
        let count = counts.entry(user).or_default();
        (*count < MAX_CLIENTS_OF_A_USER).then(|| {
            *count += 1;
            Self { taken, user }
        })
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut counts = locked(self.taken);
        counts.entry(self.user).and_modify(|count| *count -= 1);
        counts.retain(|_, count| *count > 0);
    }
}

fn fulfil(request: &Request, fds: Vec<OwnedFd>, ledger: &Mutex<ConsulStore>, user: u32) -> Result<()> {
    let [tray] = &fds[..] else { bail!("a request comes with one descriptor, and this one has {}", fds.len()) };
    let (_, sockets) = passing::receive(tray.as_fd(), &mut [0], MSG_DONTWAIT).context("nothing is on the tray")?;
    match (request, &sockets[..]) {
        (Request::Join, [a, b]) => {
            let ends = Ends::verify(a.as_fd(), b.as_fd())?;
            locked(ledger).join(user, &ends)
        }
        (Request::Part, [socket]) => {
            let cookie = tcp::cookie(socket).context("this is not a socket")?;
            locked(ledger).part(cookie)
        }
        _ => bail!("joining takes two sockets and parting one, and the tray holds {}", sockets.len()),
    }
}

fn converse(client: &Channel, ledger: &Mutex<ConsulStore>, user: u32) -> Result<()> {
    client.socket().set_read_timeout(Some(IDLE))?;
    client.socket().set_write_timeout(Some(IDLE))?;
    client.send(&Answer::Ok(()), &[])?;
    loop {
        let (request, fds) = client.receive()?;
        client.send(&fulfil(&request, fds, ledger, user).map_err(|error| format!("{error:#}")), &[])?;
    }
}

fn relay(client: &Channel, why: &str) {
    drop(client.send(&Answer::Err(why.into()), &[]));
}

/// Without a ledger, each client is told why there is none.
pub fn serve(listener: &Socket, ledger: &Result<Mutex<ConsulStore>, String>) -> Result<()> {
    let taken = Mutex::default();
    thread::scope(|threads| {
        loop {
            let Ok((client, _)) = listener.accept() else {
                // Out of descriptors or memory, which passes.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let Ok(user) = getsockopt(&client, PeerCredentials).map(|peer| peer.uid()) else { continue };
            let client = Channel::from(OwnedFd::from(client));
            match (ledger, Seat::take(&taken, user)) {
                (Err(why), _) => relay(&client, why),
                (_, None) => relay(&client, "this user has too many connections to the root helper"),
                (Ok(ledger), Some(seat)) => {
                    drop(thread::Builder::new().stack_size(STACK).spawn_scoped(threads, move || {
                        drop(converse(&client, ledger, seat.user));
                        drop((client, seat));
                    }));
                }
            }
        }
    })
}
