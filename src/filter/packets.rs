//! Decides on the packets in the queue. One that it cannot read, or that is of no known container, is refused.

use std::collections::HashSet;
use std::io;
use std::rc::Rc;

use bypassd_core::access::packet::{Flow, Packet, opens_connection};
use bypassd_core::nftables::policy::{DIVERTED_MARK, REFUSED_MARK};
use bypassd_core::policy::Reason;
use bypassd_core::ports::Transport;
use bypassd_sys::nfqueue::{Place, Queue, Queued, Verdict};
use bypassd_sys::reactor;
use tokio::io::Interest;
use tokio::task::spawn_local;

use super::diverter::Diverter;
use super::refusals::Refusals;
use crate::shared::access::{Enforcement, Ruling, SharedEnforcement, Subject, Target};

const MAX_FLOWS: usize = 1 << 15;
const HTTPS_PORT: u16 = 443;

/// The latest flows between neighbours that were allowed, so that their replies are too.
#[derive(Default)]
struct Flows([HashSet<Flow>; 2]);

impl Flows {
    fn note(&mut self, flow: Flow) {
        if self.0[0].len() == MAX_FLOWS {
            self.0 = [HashSet::new(), std::mem::take(&mut self.0[0])];
        }
        self.0[0].insert(flow);
    }

    fn has(&self, flow: &Flow) -> bool {
        self.0.iter().any(|flows| flows.contains(flow))
    }
}

/// A ruling against a flow, the container whose log it goes into, and whether the flow is inbound there.
type Objection<'a> = (Ruling, Subject<'a>, bool);

/// The two containers are known by their ports, so a frame's own addresses do not count.
fn between(from: Subject<'_>, to: Subject<'_>, flow: Flow) -> Option<Option<Ruling>> {
    let address = to.member.addresses().min_by_key(|own| (*own != flow.to.ip(), own.is_ipv4() != flow.to.is_ipv4()))?;
    Some(from.outbound(Target { address, ..Target::server(flow.transport(), flow.to) }, false))
}

/// `None` if a container is unknown.
fn judge<'a>(
    all: &'a Enforcement,
    podman: u64,
    place: Place,
    flow: Flow,
    flows: &mut Flows,
) -> Option<Option<Objection<'a>>> {
    Some(match place {
        Place::BeforeRouting => {
            let sender = all.with_address(podman, flow.from.ip())?;
            sender.outbound(Target::server(flow.transport(), flow.to), false).map(|ruling| (ruling, sender, false))
        }
        Place::Forwarded => {
            let server = all.with_address(podman, flow.to.ip())?;
            let client = Target { address: flow.from.ip(), ..Target::server(flow.transport(), flow.to) };
            server.inbound(client, false).map(|ruling| (ruling, server, true))
        }
        Place::Bridged([entry, exit]) => {
            let (from, to) = (all.at_port(podman, entry)?, all.at_port(podman, exit)?);
            let ruling = between(from, to, flow)?;
            let is_reply = || flows.has(&flow.reversed()) && matches!(between(to, from, flow.reversed()), Some(None));
            match ruling {
                Some(ruling) if !is_reply() => return Some(Some((ruling, from, false))),
                Some(_) => flows.note(flow.reversed()),
                None => flows.note(flow),
            }
            None
        }
    })
}

pub(super) async fn serve(
    queue: Queue,
    podman: u64,
    shared: &SharedEnforcement,
    refusals: Rc<Refusals>,
    diverter: &Rc<Diverter>,
) -> io::Result<()> {
    let (queue, mut flows, mut is_first) = (Rc::new(reactor::register(queue)?), Flows::default(), true);
    loop {
        // A flood must leave the resolver its turn.
        tokio::task::coop::consume_budget().await;
        let Some(Queued { id, place, start }) = queue.async_io(Interest::READABLE, Queue::receive).await? else {
            continue;
        };
        if std::mem::take(&mut is_first) {
            queue.get_ref().drop_before(id)?;
        }
        // The verdict goes out under this lock, so that no flow gets a new generation's mark by an old policy.
        let (all, packet) = (shared.hold(), Packet::parse(&start));
        let refusal = if matches!(place, Place::Bridged(_)) { Verdict::Drop } else { Verdict::Mark(REFUSED_MARK) };
        let mut judged = match packet {
            Some(Packet::Of(flow) | Packet::Error(flow)) => judge(&all, podman, place, flow, &mut flows),
            Some(Packet::LaterFragment) if matches!(place, Place::Bridged(_)) => Some(None),
            _ => None,
        };
        let (mut allowed, mut to_dial) = (Verdict::Accept, None);
        if let (Place::BeforeRouting, Some(Packet::Of(flow)), Some(objection)) = (place, packet, &mut judged)
            && objection.as_ref().is_none_or(|(ruling, ..)| !ruling.refuses())
            && let Some(sender) = all.with_address(podman, flow.from.ip())
            && let Some(why) = diverter.reason(sender, flow.to)
        {
            match (flow.transport(), opens_connection(&start)) {
                (Some(Transport::Tcp), opens) => {
                    (allowed, to_dial) = (Verdict::Mark(DIVERTED_MARK), opens.then_some(flow))
                }
                (Some(Transport::Udp), opens) if why == Reason::Inspect && (opens || flow.to.port() == HTTPS_PORT) => {
                    let text = "QUIC cannot be inspected; most clients fall back to TCP";
                    *objection = Some((sender.refusal(why, sender.looked_up(flow.to), text), sender, false));
                }
                _ => {}
            }
        }
        let verdict = match &judged {
            Some(Some((ruling, ..))) if ruling.refuses() => refusal,
            Some(_) => allowed,
            None => refusal,
        };
        let logging = match (judged.flatten(), packet) {
            (Some((ruling, subject, inbound)), Some(Packet::Of(flow))) => {
                refusals.note(subject.member, ruling, (flow, inbound), flow.protocol_name())
            }
            _ => None,
        };
        let queue = Rc::clone(&queue);
        match (logging, to_dial) {
            (logging, Some(flow)) => {
                let prepared = Rc::clone(diverter).prepare(flow);
                logging.map(spawn_local);
                spawn_local(async move { queue.get_ref().decide(id, prepared.await) });
            }
            (Some(logging), None) if verdict == refusal => {
                spawn_local(async move { (logging.await, queue.get_ref().decide(id, verdict)) });
            }
            (logging, None) => _ = (logging.map(spawn_local), queue.get_ref().decide(id, verdict)),
        }
    }
}
