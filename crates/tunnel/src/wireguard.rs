//! Moves packets between the TUN device and the UDP port, with one WireGuard session for each peer that is in use.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use boringtun::noise::handshake::parse_handshake_anon;
use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::noise::{Packet, Tunn, TunnResult};
use boringtun::x25519::{PublicKey, StaticSecret};
use bypassd_core::access::packet;
use bypassd_core::ports::Transport;
use bypassd_sys::datagrams::{self, Receiver, Sender};
use bypassd_sys::sockaddr::for_family;
use bypassd_sys::spares::wildcard_socket;
use bypassd_sys::{lock, reactor, tcp};
use ipnet::IpNet;
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep_until};

use crate::keys::PrivateKeys;
use crate::protocol::{Config, Peer};

/// Past so many handshakes a second, a sender has to show that it has its address.
const HANDSHAKES: u64 = 200;
const TICK: Duration = Duration::from_millis(250);
const BATCH: usize = 64;
/// Room for a packet, and for what WireGuard adds.
const SLOT: usize = 2048;
/// The kernel lowers this to `net.core.rmem_max` and `wmem_max`.
const SOCKET_BUFFER: usize = 4 << 20;

/// The peers, each under an index of 24 bits that its packets carry.
pub(crate) struct Peers {
    own: (StaticSecret, PublicKey),
    limiter: Arc<RateLimiter>,
    subnets: Vec<IpNet>,
    all: HashMap<u32, Peer>,
    sessions: HashMap<u32, Tunn>,
    by_lease: BTreeMap<IpAddr, u32>,
    last_index: u32,
}

fn holds(subnets: &[IpNet], address: IpAddr) -> bool {
    subnets.iter().any(|subnet| subnet.contains(&address))
}

impl Peers {
    pub(crate) fn new(keys: &PrivateKeys) -> Self {
        let (own, (subnets, all, sessions, by_lease)) =
            ((keys.tunnel.clone(), PublicKey::from(&keys.tunnel)), Default::default());
        // Other nodes may still send to the indexes of an earlier process.
        let last_index = std::process::id() << 10;
        Self { limiter: RateLimiter::new(&own.1, HANDSHAKES).into(), own, subnets, all, sessions, by_lease, last_index }
    }

    /// The sessions of peers that are unchanged go on.
    pub(crate) fn configure(&mut self, keys: &PrivateKeys, config: &Config) {
        if keys.public.tunnel.0 != self.own.1.to_bytes() {
            *self = Self { last_index: self.last_index, ..Self::new(keys) };
        }
        let mut new: HashMap<_, _> = config.peers.iter().map(|peer| (peer.id, peer)).collect();
        self.all.retain(|_, old| new.get(&old.id).is_some_and(|peer| *peer == old) && new.remove(&old.id).is_some());
        self.sessions.retain(|index, _| self.all.contains_key(index));
        for peer in new.into_values() {
            self.last_index = (self.last_index + 1) % (1 << 24);
            self.all.insert(self.last_index, peer.clone());
        }
        let leases =
            self.all.iter().flat_map(|(&index, peer)| peer.subnets.iter().map(move |lease| (lease.network(), index)));
        (self.by_lease, self.subnets) = (leases.collect(), config.subnets.clone());
    }

    fn session(&mut self, index: u32) -> Option<(&Peer, &mut Tunn)> {
        let (peer, limiter) = (self.all.get(&index)?, &self.limiter);
        let start =
            || Tunn::new(self.own.0.clone(), peer.keys.tunnel.0.into(), None, None, index, Some(limiter.clone()));
        Some((peer, self.sessions.entry(index).or_insert_with(start)))
    }

    /// Gives what to send for a container's packet, and where.
    fn seal<'a>(&mut self, plain: &[u8], into: &'a mut [u8]) -> Option<(SocketAddr, &'a [u8])> {
        let [_, to] = packet::addresses(plain).filter(|[from, _]| holds(&self.subnets, *from))?;
        let index = *self.by_lease.range(..=to).next_back()?.1;
        let (peer, session) = self.session(index).filter(|(peer, _)| holds(&peer.subnets, to))?;
        if let TunnResult::WriteToNetwork(sealed) = session.encapsulate(plain, into) {
            Some((peer.address, sealed))
        } else {
            None
        }
    }

    /// The peer that a datagram is for. An error is a reply for its sender.
    fn find<'a>(&self, from: IpAddr, datagram: &[u8], reply: &'a mut [u8]) -> Result<Option<u32>, &'a [u8]> {
        Ok(match self.limiter.verify_packet(Some(from), datagram, reply) {
            Err(TunnResult::WriteToNetwork(cookie)) => return Err(cookie),
            Err(_) => None,
            Ok(Packet::HandshakeInit(start)) => {
                parse_handshake_anon(&self.own.0, &self.own.1, &start).ok().and_then(|half| {
                    self.all
                        .iter()
                        .find(|(_, peer)| peer.keys.tunnel.0 == half.peer_static_public)
                        .map(|(&index, _)| index)
                })
            }
            Ok(Packet::HandshakeResponse(packet)) => Some(packet.receiver_idx >> 8),
            Ok(Packet::PacketCookieReply(packet)) => Some(packet.receiver_idx >> 8),
            Ok(Packet::PacketData(packet)) => Some(packet.receiver_idx >> 8),
        })
    }

    /// A peer that uses a session of an earlier process would take 15 s to notice.
    fn greet(&mut self, from: SocketAddr, buffer: &mut [u8], wire: &Wire) {
        let is_stranded = |(index, peer): &(&u32, &Peer)| peer.address == from && !self.sessions.contains_key(index);
        if let Some((_, session)) =
            self.all.iter().find(is_stranded).map(|found| *found.0).and_then(|index| self.session(index))
            && let TunnResult::WriteToNetwork(start) = session.format_handshake_initiation(buffer, false)
        {
            wire.send_one(from, start);
        }
    }

    /// A peer can send only from its own lease, and only to ours.
    fn open(&mut self, from: SocketAddr, mut datagram: &[u8], buffer: &mut [u8], wire: &Wire) {
        let index = match self.find(from.ip(), datagram, buffer) {
            Ok(Some(index)) if self.all.contains_key(&index) => index,
            Ok(Some(_)) => return self.greet(from, buffer, wire),
            Ok(None) => return,
            Err(cookie) => return wire.send_one(from, cookie),
        };
        let own = std::mem::take(&mut self.subnets);
        while let Some((peer, session)) = self.session(index) {
            match session.decapsulate(Some(from.ip()), datagram, buffer) {
                // Packets that have waited for the handshake follow.
                TunnResult::WriteToNetwork(reply) => {
                    wire.send_one(peer.address, reply);
                    datagram = &[];
                }
                TunnResult::WriteToTunnelV4(plain, _) | TunnResult::WriteToTunnelV6(plain, _) => {
                    if packet::addresses(plain).is_some_and(|[from, to]| holds(&peer.subnets, from) && holds(&own, to))
                    {
                        let _ = wire.device.get_ref().write(plain);
                    }
                    break;
                }
                TunnResult::Done | TunnResult::Err(_) => break,
            }
        }
        self.subnets = own;
    }

    fn tick(&mut self, buffer: &mut [u8], wire: &Wire) {
        self.limiter.reset_count();
        self.sessions.retain(|index, session| {
            if let TunnResult::WriteToNetwork(datagram) = session.update_timers(buffer) {
                wire.send_one(self.all[index].address, datagram);
            }
            !session.is_expired()
        });
    }
}

pub(crate) struct Wire {
    device: AsyncFd<File>,
    udp: AsyncFd<Socket>,
    ipv6: bool,
}

impl Wire {
    pub(crate) fn open(device: File, port: u16) -> io::Result<Self> {
        let taken = |error| io::Error::other(format!("cannot open UDP port {port}: {error}; end what holds it"));
        let udp = wildcard_socket(Transport::Udp, port).map_err(taken)?;
        udp.set_recv_buffer_size(SOCKET_BUFFER).and_then(|()| udp.set_send_buffer_size(SOCKET_BUFFER))?;
        datagrams::allow_trains(&udp);
        Ok(Self {
            ipv6: tcp::local_address(&udp)?.is_ipv6(),
            device: reactor::register(device)?,
            udp: reactor::register(udp)?,
        })
    }

    fn send(&self, to: SocketAddr, parts: &[IoSlice<'_>]) -> io::Result<()> {
        datagrams::send(
            &self.udp,
            parts,
            Some(&Sender { address: for_family(to, self.ipv6), local: None, interface: 0 }),
        )
    }

    fn send_one(&self, to: SocketAddr, datagram: &[u8]) {
        let _ = self.send(to, &[IoSlice::new(datagram)]);
    }

    /// Fails with `WouldBlock` once the device is empty.
    fn send_batch(&self, peers: &mut Peers, slots: &mut [[u8; SLOT]]) -> io::Result<()> {
        let (mut plain, mut sealed) = ([0; SLOT - 64], Vec::with_capacity(BATCH));
        let read = slots.iter_mut().try_for_each(|slot| {
            let size = self.device.get_ref().read(&mut plain)?;
            sealed.extend(peers.seal(&plain[..size], slot));
            Ok(())
        });
        for run in sealed.chunk_by(|one, next| one.0 == next.0) {
            bypassd_forward::send_all(run, |parts| self.send(run[0].0, parts));
        }
        read
    }

    pub(crate) async fn run(self, peers: Arc<Mutex<Peers>>) -> io::Result<()> {
        let (mut slots, mut receiver, mut buffer) = (vec![[0; SLOT]; BATCH], Receiver::default(), vec![0; 1 << 16]);
        let mut tick = std::pin::pin!(sleep_until(Instant::now()));
        loop {
            let is_in_use = !lock(&peers).sessions.is_empty();
            tokio::select! {
                ready = self.device.ready(Interest::READABLE) => {
                    ready?.try_io(|_| self.send_batch(&mut lock(&peers), &mut slots)).unwrap_or(Ok(()))?;
                }
                ready = self.udp.ready(Interest::READABLE) => {
                    let (received, mut peers) = (ready?.try_io(|udp| receiver.receive(udp)), lock(&peers));
                    for (sender, datagram) in received.into_iter().flatten().flatten() {
                        peers.open(bypassd_sys::sockaddr::canonical(sender.address), datagram, &mut buffer, &self);
                    }
                }
                () = &mut tick, if is_in_use => {
                    lock(&peers).tick(&mut buffer, &self);
                    tick.as_mut().reset(Instant::now() + TICK);
                }
            }
            tokio::task::coop::consume_budget().await;
        }
    }
}
