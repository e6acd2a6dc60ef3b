//! Where a guest has come from, and whether it may be handed over.

use std::net::{IpAddr, SocketAddr};

use bypassd_core::policy::{Mode, Reason, Route, Verdict};

use crate::net::view::View;
use crate::shared::journal::Outcome;

/// No address is mapped. `interface` is the host's, on which the connection came in.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Port { client: SocketAddr, dialled: IpAddr, interface: Option<u32> },
    Node { peer: SocketAddr, local: SocketAddr, node: IpAddr, interface: Option<u32> },
    Pair { peer: SocketAddr, local: SocketAddr, joined: bool },
}

#[derive(Clone, Copy, Debug)]
pub enum Objection {
    Relay(Reason),
    /// The container does not let this client in. A relay would come from its own address, and so get past its rules.
    Reset(Reason),
}

impl Objection {
    pub fn reason(self) -> Reason {
        let (Self::Relay(reason) | Self::Reset(reason)) = self;
        reason
    }
}

impl Source {
    pub fn route(self, view: &mut View, max_mode: Mode) -> Result<Route, Objection> {
        match self {
            Self::Port { client, dialled, interface } => {
                match view.inbound(max_mode, client.ip(), dialled, interface) {
                    Verdict::Switch(route) => Ok(route),
                    Verdict::Leave(reason) => Err(Objection::Relay(reason)),
                }
            }
            Self::Node { peer, local, node, interface } => {
                match view.remote(max_mode, local.port(), peer, node, interface) {
                    Verdict::Switch(route) if route.source == local.ip() => Ok(route),
                    Verdict::Switch(_) => Err(Objection::Reset(Reason::OwnRoute)),
                    Verdict::Leave(reason @ (Reason::HostRoute | Reason::HostAddress)) => Err(Objection::Relay(reason)),
                    Verdict::Leave(reason) => Err(Objection::Reset(reason)),
                }
            }
            Self::Pair { peer, local, .. } => match view.must_reset(local, peer, false) {
                Ok(true) if view.has_filters() => Err(Objection::Reset(Reason::OwnFirewall)),
                Ok(true) => Err(Objection::Reset(Reason::OwnRoute)),
                _ => Ok(Route::of_pair(local.ip())),
            },
        }
    }

    pub fn needed_mode(self) -> Mode {
        match self {
            Self::Port { .. } => Mode::Full,
            Self::Node { .. } => Mode::Multinode,
            Self::Pair { .. } => Mode::Egress,
        }
    }

    pub fn outcome(self) -> Outcome {
        match self {
            Self::Port { .. } => Outcome::SwitchedIn,
            Self::Node { .. } => Outcome::RemoteIn,
            Self::Pair { joined: false, .. } => Outcome::PairedIn,
            Self::Pair { joined: true, .. } => Outcome::JoinedIn,
        }
    }
}
