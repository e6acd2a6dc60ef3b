//! Creating a network with `proxy` or `inspect`.

use std::path::Path;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bypassd_core::policy::{Options, bare};
use bypassd_core::proxy::Proxy;
use bypassd_core::record::Network;
use bypassd_ipc::protocol::Request;
use bypassd_ipc::rule_files;

use super::{labels, options, send_request};
use crate::podman::networks::Definition;
use crate::podman::runtime_paths;

/// The URL as it was typed, or the one in `@FILE`. It keeps its credentials until [`prepare`].
pub(super) fn proxy_url(typed: &str) -> Result<String> {
    let text = rule_files::path_of(typed).map_or(Ok(typed.into()), |path| rule_files::read_text(&path));
    let text = text.map_err(|why| anyhow!("proxy: {why}"))?;
    let lines: Vec<_> =
        text.split(['\r', '\n']).map(bare).filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let [url] = lines[..] else { bail!("proxy takes one URL, such as socks5://127.0.0.1:1080, or a file with one") };
    Proxy::parse(url).map(|_| url.into()).map_err(Error::msg)
}

/// The value to store for `inspect` or `inspect_trust`, whose files are named from where Podman runs.
pub(super) fn with_files(name: &str, typed: &str) -> Result<String> {
    if name == "inspect" {
        let rules = rule_files::read(typed).map_err(|why| anyhow!("{name}: {why}"))?;
        return Ok(rules.iter().map(ToString::to_string).collect::<Vec<_>>().join(","));
    }
    let path = rule_files::path_of(&format!("@{}", typed.trim_start_matches('@')));
    path.as_deref().and_then(Path::to_str).map(String::from).context("inspect_trust needs the path of a file")
}

pub(super) fn check(Network { options, internal, .. }: &Network) -> Result<()> {
    let Options { inspect, inspect_trust, inspect_through, .. } = options;
    ensure!(
        inspect.is_some() || (inspect_trust.is_none() && inspect_through.is_none()),
        "inspect_trust and inspect_through are for inspected connections; add -o inspect=RULES"
    );
    ensure!(
        !options.intercepts() || !internal,
        "proxy and inspect need a network that leads to the host; leave out --internal, vlan, vrf and mode=unmanaged"
    );
    Ok(())
}

/// Has the daemon make the network's authority and keep its credentials, which `podman network inspect` must not show.
pub fn prepare(definition: &mut Definition) -> Result<()> {
    let network = options::network(definition)?;
    if !network.options.intercepts() {
        return Ok(());
    }
    let parsed = definition.options.get("proxy").map(|url| Proxy::parse(url)).transpose().map_err(Error::msg)?;
    let (proxy, credentials) = parsed.unzip();
    if let Some(url) = proxy.map(|proxy| proxy.to_string()) {
        labels::replace(definition, "proxy", &url);
        definition.options.insert("proxy".into(), url);
    }
    let paths = runtime_paths().context("proxy and inspect are for rootless Podman; run it as an ordinary user")?;
    send_request(&paths, &Request::Prepare { network: network.into(), credentials: credentials.flatten() }, &[])
}
