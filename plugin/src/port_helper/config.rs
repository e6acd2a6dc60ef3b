//! Parses the JSON that Podman writes to the port helper's stdin: the container, and the ports to publish.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bypassd_core::ports::{MAX_PORTS, Mapping, PublishedPort, Transport};
use bypassd_core::record::is_id;
use serde::Deserialize;

#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    pub container_id: String,
    pub(crate) netns_path: PathBuf,
    pub exit_fd: RawFd,
    pub ready_fd: RawFd,
    /// The directory of the socket on which Podman announces a new address, if it will.
    pub(crate) reload_dir: Option<PathBuf>,
    pub(crate) target: Option<IpAddr>,
    pub ports: Vec<PublishedPort>,
    /// The first protocol that is neither TCP nor UDP.
    pub(crate) unsupported: Option<String>,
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
    fn ports(&self, transport: Transport) -> Result<impl Iterator<Item = PublishedPort>> {
        let address = parse_address(&self.host_ip)?.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        for first in [self.host_port, self.container_port] {
            let fits = first > 0 && first.checked_add(self.range.saturating_sub(1)).is_some();
            ensure!(fits, "{} ports from {first} on are not all between 1 and 65535", self.range);
        }
        Ok((0..self.range).map(move |offset| {
            let host = SocketAddr::new(address, self.host_port + offset);
            PublishedPort { transport, mapping: Mapping { host, container_port: self.container_port + offset } }
        }))
    }
}

/// Podman writes no address as an empty string.
pub(crate) fn parse_address(text: &str) -> Result<Option<IpAddr>> {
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
        let (mut ports, mut unsupported) = (Vec::new(), None);
        for range in input.ranges.iter().flatten() {
            for protocol in range.protocol.split(',') {
                match protocol {
                    "tcp" => ports.extend(range.ports(Transport::Tcp)?),
                    "udp" => ports.extend(range.ports(Transport::Udp)?),
                    other => unsupported = unsupported.or_else(|| Some(other.to_owned())),
                }
                ensure!(ports.len() <= MAX_PORTS, "more than {MAX_PORTS} ports");
            }
        }
        Ok(Self {
            container_id: input.container_id,
            netns_path: input.netns_path,
            exit_fd: input.exit_fd,
            ready_fd: input.ready_fd,
            reload_dir: input.reloads.then(|| input.tmp_dir.join("rp")),
            target: parse_address(&input.child_ip)?,
            ports,
            unsupported,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn input(mappings: Value) -> Value {
        json!({
            "Mappings": mappings, "NetNSPath": "/run/netns/one", "ExitFD": 3, "ReadyFD": 4, "TmpDir": "/run/tmp",
            "ChildIP": "10.89.0.2", "ContainerID": "c0ffee", "RootlessCNI": true, "AddedByALaterPodman": 1,
        })
    }

    fn range(host_ip: &str, host_port: u16, container_port: u16, range: u16, protocol: &str) -> Value {
        json!({
            "host_ip": host_ip, "host_port": host_port, "container_port": container_port, "range": range,
            "protocol": protocol,
        })
    }

    fn parse(input: &Value) -> Result<Config> {
        Config::parse(input.to_string().as_bytes())
    }

    #[test]
    fn ranges_and_protocol_lists_become_single_ports() {
        let ranges = [
            range("", 65534, 80, 2, "tcp"),
            range("::1", 53, 54, 1, "udp,tcp"),
            range("::ffff:127.0.0.1", 9, 9, 1, "udp,sctp"),
        ];
        let config = parse(&input(json!(ranges))).unwrap();
        let shown: Vec<_> = config.ports.iter().map(ToString::to_string).collect();
        assert_eq!(shown, ["65534:80", "65535:81", "[::1]:53:54/udp", "[::1]:53:54", "127.0.0.1:9:9/udp"]);
        assert_eq!(config.unsupported.as_deref(), Some("sctp"));
        assert_eq!((config.reload_dir, config.target), (Some("/run/tmp/rp".into()), "10.89.0.2".parse().ok()));
    }

    #[test]
    fn bad_fields_are_refused() {
        let endless = json!(vec![range("", 1, 1, 65535, "tcp,udp"); 3]);
        let fields =
            [("ContainerID", json!("../x")), ("ExitFD", json!(4)), ("ReadyFD", json!(1)), ("ChildIP", json!("x"))];
        for (name, value) in fields.into_iter().chain([("Mappings", endless)]) {
            let mut input = input(Value::Null);
            assert!(parse(&input).is_ok());
            input[name] = value;
            assert!(parse(&input).is_err(), "{name}");
        }
    }

    fn port() -> impl Strategy<Value = u16> {
        prop_oneof![0..3u16, 65500..=65535u16, any::<u16>()]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_range_is_taken_whole_or_refused(address: IpAddr, host in port(), inner in port(), count in 1..40u16) {
            let config = parse(&input(json!([range(&address.to_string(), host, inner, count, "tcp")])));
            let fits = host.min(inner) > 0 && u32::from(host.max(inner)) + u32::from(count) <= 65536;
            prop_assert_eq!(config.is_ok(), fits);
            if let Ok(Config { ports, .. }) = config {
                let host = SocketAddr::new(address.to_canonical(), host + (count - 1));
                prop_assert_eq!(ports.len(), usize::from(count));
                prop_assert_eq!(ports.last().map(|port| port.mapping), Some(Mapping { host, container_port: inner + (count - 1) }));
            }
        }

        #[test]
        fn damaged_input_is_refused_or_still_sound(edits in prop::collection::vec((any::<usize>(), b' '..=b'~'), 1..4)) {
            let mut bytes = input(json!([range("127.0.0.1", 60000, 10000, 1000, "tcp,udp")])).to_string().into_bytes();
            let size = bytes.len();
            for (position, byte) in edits {
                bytes[position % size] = byte;
            }
            if let Ok(config) = Config::parse(&bytes) {
                prop_assert!(is_id(&config.container_id) && config.exit_fd > 2 && config.ready_fd > 2);
                prop_assert!(config.ports.iter().map(|port| port.mapping).all(|it| it.host.port() > 0 && it.container_port > 0));
            }
        }
    }
}
