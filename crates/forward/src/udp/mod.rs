//! Forwards UDP ports, on a thread of its own so that bulk TCP does not delay datagrams.

pub(crate) mod batch;
mod flows;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use bypassd_core::policy::Reason;
use bypassd_core::ports::Transport;
use bypassd_sys::datagrams::{self, Receiver, Sender};
use bypassd_sys::lock;
use bypassd_sys::sockaddr::canonical;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::bind::Port;
use crate::dial::{Client, Origin, SharedDial};
use crate::tally::{Tally, Tracked};
use crate::wait;
use flows::Flows;

pub(crate) use flows::Limits;

/// The epoll token that stops the thread. Tokens below it are ports, and those above are flows.
const STOP: u64 = 1 << 62;
/// The kernel allows up to twice `net.core.rmem_max`. All clients of a port share its buffer.
const PORT_BUFFER: usize = 1 << 20;

struct State {
    ports: HashMap<u64, Port>,
    next_port: u64,
    flows: Flows,
}

struct Shared {
    epoll: Epoll,
    /// The thread holds this while it works.
    state: Mutex<State>,
}

/// The handle of the forwarding thread. Dropping it ends the thread and closes the ports.
pub(crate) struct Forwarder {
    shared: Arc<Shared>,
    running: Option<(io::PipeWriter, JoinHandle<()>)>,
}

impl Forwarder {
    pub(crate) fn start(dial: SharedDial, tally: Arc<Tally>, limits: Limits) -> io::Result<Self> {
        let (epoll, (stopped, stop)) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, io::pipe()?);
        epoll.add(&stopped, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        let state = State { ports: HashMap::new(), next_port: 0, flows: Flows::new(dial, tally, limits, STOP + 1) };
        let shared = Arc::new(Shared { epoll, state: Mutex::new(state) });
        let theirs = Arc::clone(&shared);
        let thread = thread::Builder::new().name("udp".into()).spawn(move || (theirs.run(), stopped).0)?;
        Ok(Self { shared, running: Some((stop, thread)) })
    }

    pub(crate) fn open(&self, port: Port) -> io::Result<()> {
        let state = &mut *lock(&self.shared.state);
        // A reply must come from the address that the client wrote to, which the kernel would not see to.
        datagrams::ask_for_destinations(&*port.socket, port.socket.local_addr()?.is_ipv6())?;
        datagrams::allow_trains(&*port.socket);
        port.socket.set_recv_buffer_size(PORT_BUFFER)?;
        self.shared.epoll.add(&*port.socket, EpollEvent::new(EpollFlags::EPOLLIN, state.next_port))?;
        state.ports.insert(state.next_port, port);
        state.next_port += 1;
        Ok(())
    }

    pub(crate) fn close(&self, unwanted: impl Fn(&Port) -> bool) {
        let State { ports, flows, .. } = &mut *lock(&self.shared.state);
        ports.retain(|_, port| !unwanted(port));
        flows.remove_if(|flow| !ports.contains_key(&flow.key.0));
    }

    pub(crate) fn forget_clients(&self, unwanted: impl Fn(&Tracked) -> bool) {
        lock(&self.shared.state).flows.remove_if(|flow| unwanted(&flow.tracked));
    }

    /// Shows `each` every flow, and then calls `last` before any can end.
    pub(crate) fn visit<T>(&self, each: impl FnMut(&Tracked), last: impl FnOnce() -> T) -> T {
        let state = lock(&self.shared.state);
        state.flows.iter().map(|flow| &flow.tracked).for_each(each);
        last()
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn size(datagrams: &[(Sender, &[u8])]) -> u64 {
    datagrams.iter().map(|(_, bytes)| bytes.len() as u64).sum()
}

impl Shared {
    fn run(&self) {
        let (mut events, mut receiver, mut deadline) = ([EpollEvent::empty(); 64], Receiver::default(), None);
        while let Ok(ready) = wait(&self.epoll, &mut events, deadline) {
            let (state, now) = (&mut *lock(&self.state), Instant::now());
            for event in ready {
                match event.data() {
                    STOP => return,
                    port @ ..STOP => state.forward_to_server(port, &self.epoll, &mut receiver, now),
                    flow => state.forward_to_client(flow, &mut receiver, now),
                }
            }
            deadline = state.flows.expire(now);
        }
    }
}

impl State {
    fn forward_to_server(&mut self, token: u64, epoll: &Epoll, receiver: &mut Receiver, now: Instant) {
        let Some(port) = self.ports.get(&token) else { return };
        let Ok(received) = receiver.receive(&*port.socket) else { return };
        for run in received.chunk_by(|one, next| one.0 == next.0) {
            let sender = run[0].0;
            let client = Client {
                transport: Transport::Udp,
                peer: canonical(sender.address),
                origin: if port.for_containers { Origin::Bridge(sender.interface) } else { Origin::HostPort },
                port: port.published.mapping.container_port,
                reason: Reason::Udp,
                is_counted: false,
                keeps_port: true,
            };
            if let Some(flow) = self.flows.find_or_open(epoll, (token, sender), client, now) {
                flow.tracked.flow.bytes[1] += size(run);
                batch::send_all(run, |parts| flow.send(parts));
            }
        }
    }

    fn forward_to_client(&mut self, token: u64, receiver: &mut Receiver, now: Instant) {
        let Some(flow) = self.flows.touch(token, now) else { return };
        let ((port, client), received) = (flow.key, receiver.receive(&flow.socket));
        match (self.ports.get(&port), received) {
            (Some(port), Ok(received)) => {
                flow.tracked.flow.bytes[0] += size(&received);
                batch::send_all(&received, |parts| datagrams::send(&*port.socket, parts, Some(&client)));
            }
            // There is no server yet, and one may come to listen at another of the container's addresses.
            (_, Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => self.flows.remove(token),
            _ => {}
        }
    }
}
