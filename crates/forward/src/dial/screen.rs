//! Holds the clients that the daemon has not seen to the container's policies.

use std::io;
use std::sync::Arc;

use bypassd_core::access::{Peer, Policy};
use bypassd_sys::lock;

use super::{Client, Dial, Dialled, SharedDial};
use crate::Tally;

pub struct Screen {
    inner: SharedDial,
    tally: Arc<Tally>,
    policies: Vec<Policy>,
}

impl Screen {
    pub fn new(inner: SharedDial, tally: Arc<Tally>, policies: Vec<Policy>) -> Self {
        Self { inner, tally, policies }
    }

    pub fn set_policies(&mut self, policies: Vec<Policy>) {
        self.policies = policies;
    }
}

impl Dial for Screen {
    fn dial(&mut self, client: &Client) -> io::Result<Dialled> {
        let &Client { peer, transport, port, is_counted, .. } = client;
        let peer = Peer { address: peer.ip(), names: &[], transport: Some(transport), port, is_neighbour: false };
        let refusing = self.policies.iter().filter(|policy| !is_counted && !policy.judge(true, peer).allowed);
        match refusing.map(|policy| policy.audit).min().inspect(|_| self.tally.deny(client)) {
            Some(false) => Err(io::ErrorKind::ConnectionRefused.into()),
            _ => lock(&self.inner).dial(client),
        }
    }
}
