//! Inbound connections: clients of published ports, clients from other hosts, and the server ends of pairs.
//!
//! Unless `direct` replaces it, the program keeps its listening socket. The supervisor accepts a client itself (`host_ports`) or is sent
//! one (`inbox`), and queues it (`queues`). It then makes the listener readable with a dummy connection, the wake-up
//! connection (`waker`), and answers the program's trapped `accept` with the real client's socket (`handover`). A
//! client that cannot be handed over goes to a relay (`relay_link`). `acceptor` holds these parts and drives them.

mod acceptor;
mod client;
mod direct;
mod family;
mod flow_log;
mod handover;
mod host_ports;
mod inbox;
mod listener;
mod queues;
mod relay_link;
mod source;
mod waker;
mod wakeup;

pub(crate) use acceptor::{Acceptor, Members};
pub(crate) use direct::Listen;
pub(crate) use handover::Handovers;
