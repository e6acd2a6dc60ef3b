//! A supervisor's own end of its inbox, through which other threads send it clients from other hosts and the server
//! ends of pairs. It also tells those threads at which addresses and listeners the container takes pairs.

use std::net::IpAddr;
use std::sync::Arc;

use bypassd_core::policy::{Local, Mode};
use bypassd_core::record::Attachment;

use super::listener::Listener;
use crate::net::view::View;
use crate::shared::inbox::{InboxHandle, MessageQueue, PairListener};

pub(crate) struct Inbox {
    handle: Arc<InboxHandle>,
    queue: MessageQueue,
    multinode: bool,
    /// The container's addresses on networks that make pairs, each with the network's ID and mode.
    pair_addresses: Vec<(String, IpAddr, Mode)>,
    /// Whether neighbours were last told that the container takes pairs. `None` if they have to be told again.
    advertised: Option<bool>,
}

impl Inbox {
    pub(crate) fn new(handle: Arc<InboxHandle>, queue: MessageQueue) -> Self {
        Self { handle, queue, multinode: false, pair_addresses: Vec::new(), advertised: None }
    }

    pub(crate) fn handle(&self) -> &InboxHandle {
        &self.handle
    }

    pub(crate) fn queue(&self) -> &MessageQueue {
        &self.queue
    }

    pub(crate) fn expects_pairs(&self) -> bool {
        !self.pair_addresses.is_empty()
    }

    pub(crate) fn expects_clients(&self) -> bool {
        self.multinode || self.expects_pairs()
    }

    pub(crate) fn set_networks(&mut self, view: &View) {
        let mut pair_addresses = Vec::new();
        for Attachment { network, addresses, .. } in view.attachments() {
            let addresses = addresses.iter().filter(|_| network.options.local != Local::Bridge);
            pair_addresses.extend(addresses.map(|own| (network.id.clone(), own.addr(), network.options.mode)));
        }
        self.advertised = self.advertised.filter(|_| pair_addresses == self.pair_addresses);
        (self.multinode, self.pair_addresses) = (view.is_multinode(), pair_addresses);
    }

    /// Tells neighbours whether to offer pairs. Firewall rules expect to see packets, so they rule that out.
    pub(crate) fn advertise(&mut self, view: &mut View, max_mode: Option<Mode>) {
        let takes_pairs = self.expects_pairs() && max_mode > Some(Mode::Off) && !view.has_filters();
        if self.advertised.replace(takes_pairs) != Some(takes_pairs) {
            let usable = self.pair_addresses.iter().filter(|(_, _, mode)| takes_pairs && *mode > Mode::Off);
            let addresses: Vec<_> = usable.map(|(network, address, _)| (network.clone(), *address)).collect();
            self.handle.advertise(view.cookie(), &addresses);
        }
    }

    /// Tells neighbours of a listener, as read at its `accept` or else `at_listen`.
    pub(crate) fn advertise_listener(&self, listener: &Listener, at_listen: bool, diverted: bool) {
        let Listener { address, only_v6, .. } = *listener;
        // A program may set `TCP_DEFER_ACCEPT` after `listen`.
        let (may_defer, takes_pairs) = (listener.defer_accept || at_listen, !listener.unsupported_option && !diverted);
        if self.expects_pairs() {
            self.handle.add_listener(PairListener { address, only_v6, may_defer, takes_pairs }, at_listen);
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.handle.advertise(0, &[]);
    }
}
