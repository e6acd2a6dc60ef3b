//! What a `connect` would meet. The same view and policy decide as for a real one, but no packet is sent.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use bypassd_dbus::{Error, Explanation};
use nix::net::if_::if_indextoname;

use super::connections::aside;
use super::model::{Model, no_such_container};
use crate::policy::{Mode, Verdict};
use crate::state::Record;
use crate::sys::sockaddr::canonical;
use crate::view::View;

fn destination(text: &str) -> Result<SocketAddr, Error> {
    text.trim().parse().map(canonical).map_err(|_| {
        Error::InvalidArgument(format!(
            "{text:?} is not ADDRESS:PORT, such as 192.0.2.7:443 or [2001:db8::7]:443; names are not looked up"
        ))
    })
}

fn decide(record: &Record, id: &str, [own, podman]: &[OwnedFd; 2], to: SocketAddr) -> io::Result<Explanation> {
    let mut view = View::open(own.try_clone()?, podman.try_clone()?)?;
    view.configure(&record.attachments, record.containers.iter().any(|container| container.net_admin));
    let cap = record.container(id).and_then(|container| container.mode).unwrap_or(Mode::HIGHEST);
    Ok(match view.outbound(cap, to, None) {
        Verdict::Leave(why) => {
            Explanation { reason: Some(why.name().into()), text: why.text().into(), ..Explanation::default() }
        }
        Verdict::Switch(route) => {
            let interface = if_indextoname(route.interface)?.to_string_lossy().into_owned();
            let mut attachments = record.attachments.iter();
            let through = attachments.find(|found| found.addresses.iter().any(|own| own.addr() == route.source));
            Explanation {
                switched: true,
                reason: None,
                text: format!("it gets a socket of the host's, pinned to {interface}"),
                network: through.map(|attachment| attachment.network.name.clone()),
                source: Some(route.source.to_string()),
                host_interface: Some(interface),
            }
        }
    })
}

impl Model {
    pub async fn explain(&self, name: &str, to: &str) -> Result<Explanation, Error> {
        let (to, container) = (destination(to)?, self.container(name)?);
        if let Some(why) = container.reason_text {
            let text = format!("the container is not supervised: {why}");
            return Ok(Explanation { reason: container.reason, text, ..Explanation::default() });
        }
        let found = self
            .daemon
            .registry()
            .namespaces
            .get(&container.owner)
            .and_then(|namespace| Some((namespace.record.clone(), namespace.descriptors.clone()?)));
        let (record, descriptors) = found.ok_or_else(|| no_such_container(name))?;
        aside("read the container's network", move || decide(&record, &container.id, &descriptors, to)).await
    }
}
