//! Copies of the plain text for `bypassctl capture`, as made-up TCP packets. No connection waits for a reader.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use bypassd_core::bytes::to_bits;
use bypassd_ipc::protocol::intercept::{Frame, Job};
use bypassd_sys::{lock, reactor};
use etherparse::{PacketBuilder, TcpHeader, TcpOptionElement};
use socket2::Socket;
use tokio::io::Interest;
use tokio::sync::mpsc;

use crate::now_usec;

/// For each reader.
const MAX_QUEUED: usize = 16 << 20;
const SEGMENT: usize = 16 << 10;

struct Reader {
    owner: String,
    /// Each packet with its time.
    queue: mpsc::UnboundedSender<(u64, Vec<u8>)>,
    queued: AtomicUsize,
    missed: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Captures(Mutex<Vec<Arc<Reader>>>);

impl Captures {
    /// Sends the packets of a namespace's connections to the socket, until its other end is shut down.
    pub(crate) async fn serve(&self, owner: String, socket: OwnedFd) {
        let socket = Socket::from(socket);
        let Ok(socket) = socket.set_nonblocking(true).and_then(|()| reactor::register(socket)) else { return };
        let (queue, mut packets) = mpsc::unbounded_channel();
        let reader = Arc::new(Reader { owner, queue, queued: 0.into(), missed: 0.into() });
        lock(&self.0).push(Arc::clone(&reader));
        let send = async |time_usec, packet: &[u8]| {
            let frame = Frame { missed: reader.missed.swap(0, Relaxed), time_usec, packet }.encode();
            socket.async_io(Interest::WRITABLE, |socket| socket.send_with_flags(&frame, libc::MSG_NOSIGNAL)).await
        };
        loop {
            tokio::select! {
                biased;
                _ = socket.readable(), if !packets.is_closed() => packets.close(),
                next = packets.recv() => {
                    let Some((time, packet)) = next else { break };
                    reader.queued.fetch_sub(packet.len(), Relaxed);
                    if send(time, &packet).await.is_err() {
                        break;
                    }
                }
            }
        }
        lock(&self.0).retain(|other| !Arc::ptr_eq(other, &reader));
        let _ = send(now_usec(), &[]).await;
    }
}

#[derive(Default)]
struct State {
    /// The next sequence number of each side, and whether it has ended.
    next: [u32; 2],
    ended: [bool; 2],
    /// Those that have got the handshake.
    readers: Vec<Weak<Reader>>,
}

/// One connection's packets. Its sequence numbers count what was left out too, so that a reader sees the gap.
pub(crate) struct Transcript<'a> {
    captures: &'a Captures,
    job: &'a Job,
    state: Mutex<State>,
}

fn packet([from, to]: [SocketAddr; 2], header: TcpHeader, payload: &[u8]) -> Vec<u8> {
    let start = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (from, to) => PacketBuilder::ipv6(to_bits(from).to_be_bytes(), to_bits(to).to_be_bytes(), 64),
    };
    let header = TcpHeader { source_port: from.port(), destination_port: to.port(), window_size: u16::MAX, ..header };
    let mut bytes = Vec::with_capacity(payload.len() + 80);
    let _ = start.tcp_header(header).write(&mut bytes, payload);
    bytes
}

impl<'a> Transcript<'a> {
    pub(crate) fn new(captures: &'a Captures, job: &'a Job) -> Self {
        let next = [job.began_usec as u32, job.id as u32];
        Self { captures, job, state: State { next, ..State::default() }.into() }
    }

    /// A packet from this side, which acknowledges all of the other's.
    fn packet(&self, side: usize, next: [u32; 2], payload: &[u8], change: impl FnOnce(&mut TcpHeader)) -> Vec<u8> {
        let (sequence_number, acknowledgment_number) = (next[side], next[1 - side]);
        let mut header = TcpHeader { sequence_number, acknowledgment_number, ack: true, ..TcpHeader::default() };
        change(&mut header);
        packet([self.job.ends[side], self.job.ends[1 - side]], header, payload)
    }

    fn handshake(&self, next: [u32; 2]) -> [Vec<u8>; 3] {
        let syn = |side: usize| {
            self.packet(side, next, &[], |header| {
                (header.syn, header.ack, header.sequence_number) = (true, side == 1, next[side].wrapping_sub(1));
                header.acknowledgment_number *= side as u32;
                let size = TcpOptionElement::MaximumSegmentSize(SEGMENT as u16);
                let _ = header.set_options(&[size, TcpOptionElement::Noop, TcpOptionElement::WindowScale(14)]);
            })
        };
        [syn(0), syn(1), self.packet(0, next, &[], |_| ())]
    }

    /// Gives the packets from `make` to each reader that has room for `size` bytes.
    fn send(&self, state: &mut State, size: usize, make: impl Fn([u32; 2]) -> Vec<Vec<u8>>) {
        let readers: Vec<_> =
            lock(&self.captures.0).iter().filter(|one| one.owner == self.job.owner).cloned().collect();
        state.readers.retain(|reader| reader.strong_count() > 0);
        for reader in readers {
            if reader.queued.load(Relaxed) + size > MAX_QUEUED {
                reader.missed.fetch_add(size as u64, Relaxed);
                continue;
            }
            let is_new = !state.readers.iter().any(|known| known.as_ptr() == Arc::as_ptr(&reader));
            state.readers.extend(is_new.then(|| Arc::downgrade(&reader)));
            for packet in is_new.then(|| self.handshake(state.next)).into_iter().flatten().chain(make(state.next)) {
                reader.queued.fetch_add(packet.len(), Relaxed);
                let _ = reader.queue.send((now_usec(), packet));
            }
        }
    }

    /// No bytes stand for this side's end.
    pub(crate) fn add(&self, side: usize, bytes: &[u8]) {
        let (mut state, is_end) = (lock(&self.state), bytes.is_empty());
        self.send(&mut state, bytes.len(), |mut next| {
            let segment = |payload: &[u8]| {
                let sent = self.packet(side, next, payload, |header| (header.psh, header.fin) = (!is_end, is_end));
                next[side] = next[side].wrapping_add(payload.len().max(1) as u32);
                [sent, self.packet(1 - side, next, &[], |_| ())]
            };
            bytes.chunks(SEGMENT).chain(is_end.then_some(bytes)).flat_map(segment).collect()
        });
        (state.next[side], state.ended[side]) = (state.next[side].wrapping_add(bytes.len().max(1) as u32), is_end);
    }
}

/// Programs often close with unread bytes, and so by a reset, which Wireshark would flag. All end alike here.
impl Drop for Transcript<'_> {
    fn drop(&mut self) {
        let ended = lock(&self.state).ended;
        (0..2).filter(|&side| !ended[side]).for_each(|side| self.add(side, &[]));
    }
}
