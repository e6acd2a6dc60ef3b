//! `bypassctl explain --from`: how a client of a published port would reach the container, and as whom.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use bypassd_core::policy::{Mode, Reason, bare};
use bypassd_core::ports::{PublishedPort, Transport};
use bypassd_dbus::{Error, Explanation};

use super::explain::{Subject, ruled, unswitched};
use super::model::Model;
use super::run_blocking;
use crate::shared::access::Target;

/// The host's address that the client would dial. Connecting a UDP socket sends nothing.
fn dialled(port: PublishedPort, client: IpAddr) -> io::Result<IpAddr> {
    let any: IpAddr = if client.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
    match port.mapping.host.ip() {
        named if !named.is_unspecified() => Ok(named),
        _ => UdpSocket::bind((any, 0))
            .and_then(|socket| socket.connect((client, 9)).and_then(|()| Ok(socket.local_addr()?.ip()))),
    }
}

fn answer(subject: &Subject, client: IpAddr, port: PublishedPort) -> io::Result<Explanation> {
    let (mut view, traps, max_mode) = (subject.view()?, subject.traps(), subject.max_mode());
    let unreached = |text: String| Ok(Explanation { text, ..unswitched(Reason::NoListener) });
    let Ok(dialled) = dialled(port, client) else {
        return unreached(format!("the host has no route back to {client}"));
    };
    let is_local = view.is_host_address(client, None)?;
    if dialled.is_ipv4() != client.is_ipv4() || (dialled.is_loopback() && !is_local) {
        return unreached(format!("the port is published on {dialled} alone, which {client} does not reach"));
    }
    let verdict = match subject.record.mode().min(max_mode) {
        _ if port.transport == Transport::Udp => Err(Reason::Udp),
        _ if traps.accept && subject.forbids_sockets(&view) => Err(Reason::Unsealed),
        _ if traps.accept => view.inbound(max_mode, client, dialled, is_local.then_some(1)),
        _ if traps.direct && !client.is_loopback() => view.direct(Mode::HIGHEST),
        _ if traps.direct => Err(Reason::Direct),
        mode => Err(if mode < Mode::Full { Reason::Mode } else { Reason::Unsupervised }),
    };
    let has_family = subject.record.addresses.iter().any(|own| own.is_ipv4() == client.is_ipv4());
    let seen = match verdict {
        _ if client.is_loopback() || (is_local && verdict.is_err()) => "the container's own address".into(),
        _ if has_family => client.to_string(),
        Ok(_) => format!("{client} if it listens for IPv6, and otherwise a stand-in address"),
        Err(_) => "a stand-in address".into(),
    };
    let ports = format!("port {} leads to its port {}", port.mapping.host.port(), port.mapping.container_port);
    let found = match verdict {
        Ok(route) => {
            subject.switched("host", route.source, format!("{ports}, and the server gets the client's own socket"))
        }
        Err(why) => Explanation { text: format!("{ports} through the relay, since {}", why.text()), ..unswitched(why) },
    };
    let address = Some(SocketAddr::new(dialled, port.mapping.host.port()).to_string());
    let target = Target { address: client, transport: Some(port.transport), port: port.mapping.container_port };
    let ruling = subject.enforcement().client(&subject.record.owner, target, true);
    Ok(Explanation {
        address,
        ..ruled(Explanation { text: format!("{}; it sees {seen}", found.text), ..found }, ruling)
    })
}

/// `port` is `[IP:]PORT[/udp]`, of the host's or else of the container's. If it is empty, the first one counts.
pub(crate) async fn explain(model: &Model, name: &str, client: &str, port: &str) -> Result<Explanation, Error> {
    let (subject, client, wanted) = (Subject::find(model, name)?, bare(client), bare(port).to_lowercase());
    let with_port = client.parse().ok().map(|address: SocketAddr| address.ip());
    let client = with_port.or_else(|| client.trim_matches(['[', ']']).parse().ok()).ok_or_else(|| {
        Error::InvalidArgument(format!("{client:?} is not a client's address, such as 192.0.2.7 or 2001:db8::7"))
    })?;
    let (number, protocol) = wanted.split_once('/').unwrap_or((&wanted, "tcp"));
    let number = number.rsplit(':').next().unwrap_or_default();
    let ports = model.registry().get(&subject.record.owner).map(|found| found.ports()).unwrap_or_default();
    let find = |side: fn(&PublishedPort) -> u16| {
        let fits = |port: &&PublishedPort| port.transport.name() == protocol && side(port).to_string() == number;
        ports.iter().find(|port| wanted.is_empty() || fits(port)).copied()
    };
    let port = find(|port| port.mapping.host.port()).or_else(|| find(|port| port.mapping.container_port));
    let port = port.ok_or_else(|| {
        let name = &subject.container.name;
        Error::InvalidArgument(format!("{name} publishes no port {wanted}; `bypassctl status {name}` lists its ports"))
    })?;
    run_blocking("read the container's network", move || answer(&subject, client.to_canonical(), port)).await
}
