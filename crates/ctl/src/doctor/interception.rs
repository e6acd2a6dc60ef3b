//! The `doctor` checks for a network with `proxy` or `inspect`.

use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use bypassd_core::proxy::Proxy;
use bypassd_dbus::Network;
use bypassd_ipc::rule_files::read_text;

use super::{Checked, fault};
use crate::programs::podman;

fn proxy(network: &str, url: &str) -> Checked {
    let addresses = Proxy::parse(url).into_iter().flat_map(|(proxy, _)| (proxy.host, proxy.port).to_socket_addrs());
    let answers =
        addresses.flatten().any(|address| TcpStream::connect_timeout(&address, Duration::from_secs(2)).is_ok());
    let silent = || fault(format!("{network}: the proxy {url} does not answer, so no connection leaves"), "start it");
    answers.then(|| format!("{network}: the proxy {url} answers")).ok_or_else(silent)
}

fn trust(network: &str, path: &str) -> Checked {
    let read = read_text(path.as_ref()).map(|_| format!("{network}: inspect_trust can be read"));
    read.map_err(|why| fault(format!("{network}: inspect_trust: {why}"), "put that file back"))
}

fn monitor(network: &str, name: &str) -> Checked {
    match podman(&["container", "inspect", "--format={{.State.Running}}", name]).as_deref() {
        Ok("true") => Ok(format!("{network}: the monitor {name} runs")),
        _ => Err(fault(
            format!("{network}: the monitor {name} is not running, so no inspected connection passes"),
            "start that container",
        )),
    }
}

pub(super) fn checks(Network { name, options, .. }: &Network) -> impl Iterator<Item = (&'static str, Checked)> {
    type Check = fn(&str, &str) -> Checked;
    let all: [(_, _, Check); 3] =
        [("proxy", "proxy", proxy), ("inspect", "inspect_trust", trust), ("monitor", "inspect_through", monitor)];
    all.into_iter().filter_map(|(check, option, run)| Some((check, run(name, options.get(option)?))))
}
