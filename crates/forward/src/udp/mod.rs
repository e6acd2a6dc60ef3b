//! Forwards published UDP ports, on a thread of its own so that bulk TCP does not delay datagrams.

mod batch;
mod flows;
mod host_port;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use bypassd_sys::lock;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::bind::Port;
use crate::wait;
use batch::Batch;
use flows::Flows;

pub use flows::Limits;

/// The epoll token that stops the thread. Tokens below it are indexes of ports, and those above are flows.
const STOP: u64 = 1 << 32;

/// The handle of the forwarding thread. Dropping it ends the thread and closes the ports.
pub struct Forwarder {
    target: Arc<Mutex<Option<IpAddr>>>,
    running: Option<(io::PipeWriter, JoinHandle<()>)>,
}

impl Forwarder {
    /// The caller must be in the container's network namespace, which the thread inherits.
    pub fn start(ports: Vec<Port>, target: Option<IpAddr>, limits: Limits) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (port, token) in ports.iter().zip(0..) {
            host_port::prepare(&port.socket)?;
            epoll.add(&port.socket, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        }
        let (stopped, stop) = io::pipe()?;
        epoll.add(&stopped, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        let flows = Flows::new(limits, STOP + 1);
        let worker = Worker { epoll, _stopped: stopped, ports, flows, target, batch: Batch::default() };
        let target = Arc::new(Mutex::new(target));
        let latest = Arc::clone(&target);
        let thread = thread::Builder::new().name("udp".into()).spawn(move || worker.run(&latest))?;
        Ok(Self { target, running: Some((stop, thread)) })
    }

    /// Datagrams go to this address from now on, or nowhere.
    pub fn retarget(&self, target: Option<IpAddr>) {
        *lock(&self.target) = target;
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

struct Worker {
    epoll: Epoll,
    _stopped: io::PipeReader,
    ports: Vec<Port>,
    flows: Flows,
    target: Option<IpAddr>,
    batch: Batch,
}

impl Worker {
    fn run(mut self, latest: &Mutex<Option<IpAddr>>) {
        let mut events = [EpollEvent::empty(); 64];
        let mut deadline = None;
        while let Ok(ready) = wait(&self.epoll, &mut events, deadline) {
            let now = Instant::now();
            for event in ready {
                match event.data() {
                    STOP => return,
                    port @ ..STOP => self.forward_to_container(port as usize, latest, now),
                    flow => self.forward_to_client(flow, now),
                }
            }
            deadline = self.flows.expire(now);
        }
    }

    fn forward_to_container(&mut self, index: usize, latest: &Mutex<Option<IpAddr>>, now: Instant) {
        let port = &self.ports[index];
        self.batch.forward(
            |buffer| host_port::receive(&port.socket, buffer),
            |&client, bytes, segment| {
                let target = *lock(latest);
                if std::mem::replace(&mut self.target, target) != target {
                    self.flows.clear();
                }
                let server = SocketAddr::new(target.ok_or(io::ErrorKind::NotConnected)?, port.mapping.container_port);
                self.flows.find_or_open(&self.epoll, (index, client), server, now)?.send(bytes, segment)
            },
        );
    }

    fn forward_to_client(&mut self, token: u64, now: Instant) {
        let Some(flow) = self.flows.touch(token, now) else { return };
        let (index, client) = flow.key();
        self.batch.forward(
            |buffer| Ok((flow.receive(buffer)?, ())),
            |(), bytes, segment| host_port::reply(&self.ports[*index].socket, client, bytes, segment),
        );
    }
}
