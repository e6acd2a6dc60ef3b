//! Serves the users' daemons. Each client has a thread, since closing a descriptor that it sent can block.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bypassd_ipc::protocol::Channel;
use bypassd_ipc::sockmap::{Answer, Request};
use bypassd_sys::{lock, passing, tcp};
use nix::libc::MSG_DONTWAIT;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use socket2::Socket;

use crate::ends::Ends;
use crate::pair_table::PairTable;

const MAX_CLIENTS_PER_USER: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const STACK_SIZE: usize = 256 << 10;

fn handle(request: &Request, fds: Vec<OwnedFd>, table: &Mutex<PairTable>, user: u32) -> Result<()> {
    let [carrier] = &fds[..] else { bail!("a request comes with one descriptor, and this one has {}", fds.len()) };
    let (_, sockets) =
        passing::receive(carrier.as_fd(), &mut [0], MSG_DONTWAIT).context("no sockets are queued on the descriptor")?;
    match (request, &sockets[..]) {
        (Request::Join, [a, b]) => {
            let ends = Ends::verify(a.as_fd(), b.as_fd())?;
            lock(table).join(user, &ends)
        }
        (Request::Unjoin, [socket]) => {
            let cookie = tcp::cookie(socket).context("this is not a socket")?;
            lock(table).unjoin(cookie)
        }
        _ => bail!("a request takes two sockets to join or one to remove, and this one holds {}", sockets.len()),
    }
}

fn serve_client(client: &Channel, table: &Mutex<PairTable>, user: u32) -> Result<()> {
    client.socket().set_read_timeout(Some(IDLE_TIMEOUT))?;
    client.socket().set_write_timeout(Some(IDLE_TIMEOUT))?;
    client.send(&Answer::Ok(()), &[])?;
    loop {
        let (request, fds) = client.receive()?;
        client.send(&handle(&request, fds, table, user).map_err(|error| format!("{error:#}")), &[])?;
    }
}

fn refuse(client: &Channel, why: &str) {
    drop(client.send(&Answer::Err(why.into()), &[]));
}

/// Accepts clients for ever. If `table` is an error, each client is refused with that text.
pub(crate) fn serve(listener: &Socket, table: &Result<Mutex<PairTable>, String>) -> Result<()> {
    // Each thread holds a clone of its user's entry, so the reference count tells how many clients the user has.
    let mut users = HashMap::<u32, Arc<()>>::new();
    thread::scope(|threads| {
        loop {
            let Ok((client, _)) = listener.accept() else {
                // Descriptors or memory have run out, which is temporary.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let Ok(user) = getsockopt(&client, PeerCredentials).map(|peer| peer.uid()) else { continue };
            let client = Channel::from(OwnedFd::from(client));
            users.retain(|_, slot| Arc::strong_count(slot) > 1);
            let slot = Arc::clone(users.entry(user).or_default());
            // The count includes the map's own reference, and this client's.
            let is_over_limit = Arc::strong_count(&slot) - 1 > MAX_CLIENTS_PER_USER;
            match table {
                Err(why) => refuse(&client, why),
                Ok(_) if is_over_limit => refuse(&client, "this user has too many connections to the root helper"),
                Ok(table) => {
                    drop(thread::Builder::new().stack_size(STACK_SIZE).spawn_scoped(threads, move || {
                        drop(serve_client(&client, table, user));
                        drop((client, slot));
                    }));
                }
            }
        }
    })
}
