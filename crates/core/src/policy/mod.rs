//! Decides from given routes and firewall rules whether a connection gets a host socket or the bridge, and says why.

mod cure;
pub(crate) mod options;
mod plan;
mod reason;
mod rules;
mod socket_options;
mod verdict;

pub use cure::{CURES, cure};
pub use options::{Accept, Local, Log, Mode, Options, Pin, bare, yes_or_no};
pub(crate) use options::{Loopback, words};
pub use plan::{Connect, Lookups, Plan, plan_connect, plan_proxied, remote_network, stays_inside};
pub use reason::{Reason, STARTING, Unsealed, Unsupervised};
pub use rules::Rules;
pub use socket_options::{GUARDED_OPTIONS, IP_LOCAL_PORT_RANGE, LISTENER_OPTIONS};
pub use verdict::{
    Facts, Hop, HostHop, LOOPBACK_INTERFACE, OwnHop, Path, PodmanHop, Route, Verdict, by_address, direct, inbound,
    inbound_local, must_reset, must_reset_between_containers, remote, supervision,
};
