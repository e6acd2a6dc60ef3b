//! What Podman writes to the port helper's stdin.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bypassd::protocol::Mapping;
use bypassd::state::is_id;
use serde::Deserialize;

/// Far more than any process has descriptors for. It bounds the memory that a short input can ask for.
const MOST_PORTS: usize = 1 << 18;

#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    pub container_id: String,
    pub netns_path: PathBuf,
    pub exit_fd: RawFd,
    pub ready_fd: RawFd,
    /// The directory of the socket on which Podman announces a new address, if it will.
    pub reload_dir: Option<PathBuf>,
    pub target: Option<IpAddr>,
    pub tcp: Vec<Mapping>,
    pub udp: Vec<Mapping>,
    /// The first protocol that is neither TCP nor UDP.
    pub unsupported: Option<String>,
}

#[derive(Deserialize)]
struct Input {
    #[serde(rename = "Mappings")]
    ranges: Option<Vec<Range>>,
    #[serde(rename = "NetNSPath")]
    netns_path: PathBuf,
    #[serde(rename = "ExitFD")]
    exit_fd: RawFd,
    #[serde(rename = "ReadyFD")]
    ready_fd: RawFd,
    #[serde(rename = "TmpDir")]
    tmp_dir: PathBuf,
    #[serde(rename = "ChildIP")]
    child_ip: String,
    #[serde(rename = "ContainerID")]
    container_id: String,
    #[serde(rename = "RootlessCNI")]
    reloads: bool,
}

#[derive(Deserialize)]
struct Range {
    #[serde(default)]
    host_ip: String,
    host_port: u16,
    container_port: u16,
    range: u16,
    protocol: String,
}

impl Range {
    fn mappings(&self) -> Result<impl Iterator<Item = Mapping>> {
        let address = parse_address(&self.host_ip)?.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        for first in [self.host_port, self.container_port] {
            let fits = first > 0 && first.checked_add(self.range.saturating_sub(1)).is_some();
            ensure!(fits, "{} ports from {first} on are not all between 1 and 65535", self.range);
        }
        Ok((0..self.range).map(move |offset| Mapping {
            host: SocketAddr::new(address, self.host_port + offset),
            container_port: self.container_port + offset,
        }))
    }
}

/// Podman writes no address as an empty string.
pub fn parse_address(text: &str) -> Result<Option<IpAddr>> {
    if text.is_empty() {
        return Ok(None);
    }
    let address: IpAddr = text.parse().with_context(|| format!("{text:?} is not an IP address"))?;
    Ok(Some(address.to_canonical()))
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let input: Input = serde_json::from_slice(bytes)?;
        ensure!(is_id(&input.container_id), "{:?} is not a container's ID", input.container_id);
        if input.exit_fd <= 2 || input.ready_fd <= 2 || input.exit_fd == input.ready_fd {
            bail!("ExitFD and ReadyFD must be two descriptors above 2");
        }
        let (mut tcp, mut udp, mut unsupported) = (Vec::new(), Vec::new(), None);
        for range in input.ranges.iter().flatten() {
            for protocol in range.protocol.split(',') {
                match protocol {
                    "tcp" => tcp.extend(range.mappings()?),
                    "udp" => udp.extend(range.mappings()?),
                    other => unsupported = unsupported.or_else(|| Some(other.to_owned())),
                }
                ensure!(tcp.len() + udp.len() <= MOST_PORTS, "more than {MOST_PORTS} ports");
            }
        }
        Ok(Self {
            container_id: input.container_id,
            netns_path: input.netns_path,
            exit_fd: input.exit_fd,
            ready_fd: input.ready_fd,
            reload_dir: input.reloads.then(|| input.tmp_dir.join("rp")),
            target: parse_address(&input.child_ip)?,
            tcp,
            udp,
            unsupported,
        })
    }
}
