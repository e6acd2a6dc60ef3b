//! Where an inbound client has come from, which decides whether its socket may be handed to the container.

use std::net::{IpAddr, SocketAddr};

use bypassd_core::policy::{Mode, Reason, Route};

use crate::net::view::View;
use crate::shared::journal::Outcome;

/// No address is IPv4-mapped. `interface` is the host's, on which the connection came in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ClientSource {
    /// `client` connected to the host's address `dialled`, at a port that is published as the container's `port`.
    Published { client: SocketAddr, dialled: IpAddr, port: u16, interface: Option<u32> },
    /// The container at `peer`, on the host `node`, connected to this container at `local`.
    Remote { peer: SocketAddr, local: SocketAddr, node: IpAddr, interface: Option<u32> },
    /// The container at `peer` is on this host. `joined` tells whether the sockmap helper has joined the two ends.
    Pair { peer: SocketAddr, local: SocketAddr, joined: bool },
}

/// What happens to a client that may not be handed over.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fallback {
    Relay(Reason),
    /// The container does not let this client in. A relay would come from inside, and so could get past its rules.
    Reset(Reason),
}

impl ClientSource {
    /// The route that the client's socket is to be pinned to, as the container's network is now.
    pub(crate) fn route(self, view: &mut View, max_mode: Mode) -> Result<Route, Fallback> {
        match self {
            Self::Published { client, dialled, interface, .. } => {
                view.inbound(max_mode, client.ip(), dialled, interface).map_err(Fallback::Relay)
            }
            Self::Remote { peer, local, node, interface } => {
                match view.remote(max_mode, local.port(), peer, node, interface) {
                    Ok(route) if route.source == local.ip() => Ok(route),
                    Ok(_) => Err(Fallback::Reset(Reason::OwnRoute)),
                    Err(reason @ (Reason::HostRoute | Reason::HostAddress)) => Err(Fallback::Relay(reason)),
                    Err(reason) => Err(Fallback::Reset(reason)),
                }
            }
            Self::Pair { peer, local, .. } => match view.must_reset(local, peer, false) {
                Ok(true) if view.has_filters() => Err(Fallback::Reset(Reason::OwnFirewall)),
                Ok(true) => Err(Fallback::Reset(Reason::OwnRoute)),
                _ => Ok(Route::of_pair(local.ip())),
            },
        }
    }

    /// The lowest mode in which a container is handed such a client.
    pub(crate) fn needed_mode(self) -> Mode {
        match self {
            Self::Published { .. } => Mode::Full,
            Self::Remote { .. } => Mode::Multinode,
            Self::Pair { .. } => Mode::Egress,
        }
    }

    /// What the hand-over of such a client is counted as.
    pub(crate) fn outcome(self) -> Outcome {
        match self {
            Self::Published { .. } => Outcome::SwitchedIn,
            Self::Remote { .. } => Outcome::RemoteIn,
            Self::Pair { joined: false, .. } => Outcome::PairedIn,
            Self::Pair { joined: true, .. } => Outcome::JoinedIn,
        }
    }
}
