//! Carrying out the main thread's orders.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use super::call::Source;
use super::{Order, Report, Site, Supervisor};

use crate::protocol::{Answer, Channel};
use crate::state::Record;
use crate::sys::seccomp::Listener;

impl Supervisor {
    pub(super) fn obey(&mut self) {
        while !self.stopped {
            let (order, fds) = match self.link.receive() {
                Ok(received) => received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => (Order::Stop, Vec::new()),
            };
            if let Err(error) = self.carry_out(order, fds) {
                self.report(&Report::Trouble(error.to_string()));
            }
        }
    }

    fn carry_out(&mut self, order: Order, mut fds: Vec<OwnedFd>) -> io::Result<()> {
        let mut attached = || fds.pop().ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE));
        match order {
            Order::Record(record) => return self.update(*record, fds),
            Order::Listener { serial, container } => {
                let listener =
                    attached().and_then(Listener::new).inspect_err(|_| self.report(&Report::Closed { serial }))?;
                self.sources.push(Rc::new(Source::new(serial, listener, container)));
                self.configure();
            }
            Order::Start { recovering } => self.start(recovering),
            Order::Helper => {
                if let Some(site) = &mut self.site {
                    site.adopt_helper(attached()?, &self.published)?;
                }
            }
            Order::Away { network_id } => {
                if let Some(site) = &mut self.site {
                    site.review.excuse(network_id);
                }
            }
            Order::Cut => {
                if let Some(site) = &mut self.site {
                    site.view.unsettled = true;
                    site.review();
                }
                // The plugin gives up after a while, and that is no fault.
                let _ = Channel::from(attached()?).send(&Answer::Done, &[]);
            }
            Order::Stop => {
                self.stopped = true;
                self.site.iter_mut().filter(|_| self.started).for_each(|site| site.ports.evacuate(&mut site.view));
            }
        }
        Ok(())
    }

    fn update(&mut self, record: Record, fds: Vec<OwnedFd>) -> io::Result<()> {
        self.record = record;
        let had_site = self.site.is_some();
        match (&mut self.site, fds.try_into()) {
            (None, Ok(namespaces)) => {
                let (table, events, tally) = (Rc::clone(&self.table), Rc::clone(&self.events), Rc::clone(&self.tally));
                self.site = Some(Site::open(
                    namespaces,
                    table,
                    events,
                    tally,
                    Arc::clone(&self.recipient),
                    Arc::clone(&self.seal),
                )?);
            }
            (Some(site), Ok(namespaces)) => site.follow_podman(namespaces)?,
            (_, Err(_)) => {}
        }
        if let Some(site) = &mut self.site {
            let attachments = &self.record.attachments;
            site.view.configure(&self.record, site.guards.host_seals());
            site.review.welcome(|id| attachments.iter().any(|attachment| attachment.network.id == id));
        }
        self.configure();
        if self.started && !had_site {
            self.open_inbox();
        }
        Ok(())
    }

    /// Not before we know which containers are supervised, since their guests would be relayed.
    fn open_inbox(&mut self) {
        if let Some(Err(error)) = self.site.as_mut().map(Site::open_inbox) {
            self.report(&Report::Trouble(format!("clients from other hosts cannot reach it: {error}")));
        }
    }

    /// Applies the record to the listeners that there are now.
    pub(super) fn configure(&mut self) {
        self.sources.iter().for_each(|source| source.follow(&self.record));
        let accepting =
            self.sources.iter().filter(|source| source.traps.get().accept).map(|source| source.cap.get()).max();
        let traps = self.sources.iter().map(|source| source.traps.get());
        self.recipient.set_guards_streams(traps.filter(|traps| traps.accept).all(|traps| traps.stream));
        let server = self.sources.iter().find(|source| source.traps.get().accept);
        self.recipient.set_selinux_label(server.and_then(|source| source.selinux_label.borrow().clone()));
        if let Some(site) = &mut self.site {
            site.ports.set_cap(accepting);
            site.ports.set_networks(&self.record.attachments, &mut site.view);
            site.ports.reconsider(&mut site.view);
        }
    }

    pub(super) fn start(&mut self, recovering: bool) {
        if !std::mem::replace(&mut self.started, true) {
            self.open_inbox();
        }
        let journal = Arc::clone(&self.journal);
        for slot in journal.occupied() {
            match &mut self.site {
                Some(site) => site.parked.resume(slot),
                None if slot == 0 => {}
                None => {
                    journal.slot(0).copy_from(journal.slot(slot));
                    journal.slot(slot).clear();
                }
            }
            self.handle_again();
        }
        if recovering {
            self.relieve_deputy();
        }
        if let Some(site) = self.site.as_mut().filter(|_| recovering) {
            site.expose();
            // Rules may have changed while no daemon was there to see it.
            site.view.unsettled = true;
        }
    }
}
