//! The options of a bypass network (`podman network create -o`), parsed leniently, as people type them.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::access::{Rule, parse_addresses, parse_rules};
use crate::lease::list;
use crate::ports::parse_range;
use crate::proxy::Proxy;

/// Each takes two sockets.
const MAX_HOST_PORTS: usize = 256;
/// In bytes. Options travel in the messages of a container's start.
const MAX_INSPECT: usize = 16 << 10;

/// How much is switched. A later mode includes the earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Off,
    Egress,
    #[default]
    Full,
    Multinode,
}

/// How two containers of one network on this host are connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Local {
    #[default]
    Bridge,
    Pair,
    Sockmap,
}

/// What happens to clients of a published port that run on the host itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Loopback {
    /// They are handed over if the container's host sockets are sealed and not pinned, and relayed otherwise.
    #[default]
    Auto,
    Relay,
    Switch,
}

/// When host sockets are bound to one of the host's interfaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pin {
    /// Only if they cannot be sealed.
    #[default]
    Auto,
    Always,
}

/// How a published port's clients reach the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accept {
    /// The program keeps its listener, and each `accept` is trapped.
    #[default]
    Exact,
    /// The program gets a listener of the host's.
    Direct,
}

/// Which connections get a record in the log. A later level includes the earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Log {
    Off,
    #[default]
    Denied,
    All,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub mode: Mode,
    pub exclude: Vec<IpNet>,
    pub outbound_interface: Option<String>,
    pub loopback: Loopback,
    pub pin: Pin,
    pub accept: Accept,
    pub local: Local,
    pub log: Log,
    /// The ports of the host's loopback that containers reach at `host.containers.internal`, in order.
    pub host_ports: Vec<u16>,
    pub consul: Option<String>,
    /// At most one range of each family.
    pub cluster_subnet: Vec<IpNet>,
    /// Where other nodes reach this one. Port 0 leaves the choice to the daemon.
    pub advertise: Option<SocketAddr>,
    /// The bridge driver's option, which also limits the segments of switched connections.
    pub mtu: Option<u16>,
    pub proxy: Option<Proxy>,
    /// Rules, with commas between them.
    pub inspect: Option<String>,
    /// The absolute path of a file with more authorities for inspected servers.
    pub inspect_trust: Option<String>,
    /// The name of the container that inspected plain text has to cross.
    pub inspect_through: Option<String>,
    /// Switched connections between hosts get TLS.
    pub encrypt: bool,
}

/// A wrong option or value, in words that name it and the choices.
#[derive(Debug, PartialEq, Eq)]
pub struct BadOption(pub String);

impl fmt::Display for BadOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadOption {}

/// Implements `name` and `FromStr` for an option whose value is one of a few words.
macro_rules! choices {
    ($type:ident, $option:literal, $($variant:ident = $name:literal),+) => {
        impl $type {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),+
                }
            }
        }

        impl FromStr for $type {
            type Err = BadOption;

            fn from_str(text: &str) -> Result<Self, BadOption> {
                let mut choices = [$(Self::$variant),+].into_iter();
                let wrong = || BadOption(format!("{} {text:?} is not one of {}", $option, [$($name),+].join(", ")));
                choices.find(|choice| choice.name().eq_ignore_ascii_case(bare(text))).ok_or_else(wrong)
            }
        }
    };
}

choices!(Mode, "mode", Off = "off", Egress = "egress", Full = "full", Multinode = "multinode");
choices!(Local, "local", Bridge = "bridge", Pair = "pair", Sockmap = "sockmap");
choices!(Loopback, "loopback", Auto = "auto", Relay = "relay", Switch = "switch");
choices!(Pin, "pin", Auto = "auto", Always = "always");
choices!(Accept, "accept", Exact = "exact", Direct = "direct");
choices!(Log, "log", Off = "off", Denied = "denied", All = "all");

impl Mode {
    pub const ALL: [Self; 4] = [Self::Off, Self::Egress, Self::Full, Self::Multinode];
    /// The limit of a container that has none of its own.
    pub const HIGHEST: Self = Self::Multinode;
}

/// A value without the quotes that a shell or a YAML file has left around it, or a comma after it.
pub fn bare(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"',;".contains(c))
}

/// The items of a list.
pub(crate) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).map(bare).filter(|word| !word.is_empty())
}

fn parse_host_ports(text: &str) -> Result<Vec<u16>, BadOption> {
    let mut ports = BTreeSet::new();
    for word in words(text) {
        let wrong = |why| BadOption(format!("host_ports {word:?}: {why}; write ports such as 5432,11434 or 8000-8009"));
        ports.extend(parse_range(word).map_err(wrong)?);
        if ports.len() > MAX_HOST_PORTS {
            return Err(BadOption(format!("host_ports has more than {MAX_HOST_PORTS} ports; name fewer")));
        }
    }
    Ok(ports.into_iter().collect())
}

fn parse_cluster_subnet(text: &str) -> Result<Vec<IpNet>, BadOption> {
    let parse = |word: &str| {
        let wrong = |_| BadOption(format!("cluster_subnet {word:?} is not a range such as 10.90.0.0/16 or fd90::/48"));
        word.replace(['[', ']'], "").parse().map(|range: IpNet| range.trunc()).map_err(wrong)
    };
    let mut ranges = words(text).map(parse).collect::<Result<Vec<_>, _>>()?;
    ranges.sort();
    if ranges.windows(2).any(|two| two[0].addr().is_ipv6() == two[1].addr().is_ipv6()) {
        return Err(BadOption(format!("cluster_subnet {text:?} has two ranges of one family; keep one of each")));
    }
    Ok(ranges)
}

fn parse_advertise(text: &str) -> Result<Option<SocketAddr>, BadOption> {
    if text.is_empty() {
        return Ok(None);
    }
    let without_port = || text.replace(['[', ']'], "").parse().ok().map(|ip: IpAddr| (ip, 0).into());
    let parsed: Option<SocketAddr> = text.parse().ok().or_else(without_port);
    let address = parsed.map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()));
    address.filter(|address| super::by_address(address.ip()).is_none()).map(Some).ok_or_else(|| {
        BadOption(format!(
            "advertise {text:?} is not an address at which other hosts reach this one, such as 192.0.2.7, \
             192.0.2.7:7400 or [2001:db8::7]:7400"
        ))
    })
}

fn parse_exclude(word: &str) -> Result<IpNet, BadOption> {
    parse_addresses(word).ok_or_else(|| {
        BadOption(format!("exclude {word:?} is not an address or a range such as 192.0.2.7, 10.0.0.0/8 or fd00::/8"))
    })
}

fn parse_interface(name: &str) -> Result<Option<String>, BadOption> {
    if name.len() > 15 || name.contains(|c: char| c.is_whitespace() || c.is_control() || "/:,".contains(c)) {
        return Err(BadOption(format!("outbound_interface {name:?} is not one interface name; `ip link` lists them")));
    }
    if name == "lo" {
        return Err(BadOption("outbound_interface \"lo\" would open the host's loopback; name another".into()));
    }
    Ok((!name.is_empty()).then(|| name.to_owned()))
}

/// The ways in which people write yes and no.
pub fn yes_or_no(text: &str) -> Option<bool> {
    match bare(text).to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "on" => Some(true),
        "false" | "f" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn parse_switch(name: &str, text: &str) -> Result<bool, BadOption> {
    yes_or_no(text).ok_or_else(|| BadOption(format!("{name} {text:?} is not one of on, off")))
}

fn parse_inspect(text: &str) -> Result<String, BadOption> {
    let rules = parse_rules(text).map(|rule| rule.map(|rule: Rule| rule.to_string()));
    let rules = rules.collect::<Result<Vec<_>, _>>().map_err(|(_, why)| BadOption(format!("inspect: {why}")))?;
    let problem = match rules.join(",") {
        _ if rules.iter().any(|rule| rule.ends_with("/udp")) => "only TCP can be inspected; leave out /udp".into(),
        all if all.len() > MAX_INSPECT => format!("its rules have over {MAX_INSPECT} bytes; use *.name, or *"),
        all if all.is_empty() => "it has no rule; give one such as api.example.com:443, or * for all".into(),
        all => return Ok(all),
    };
    Err(BadOption(format!("inspect: {problem}")))
}

fn parse_container_name(name: &str) -> Result<String, BadOption> {
    let fits = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.len() <= 253
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    fits.then(|| name.into()).ok_or_else(|| BadOption(format!("inspect_through {name:?} is not one container's name")))
}

impl Options {
    pub const NAMES: [&str; 17] = [
        "mode",
        "exclude",
        "outbound_interface",
        "loopback",
        "local",
        "consul",
        "cluster_subnet",
        "advertise",
        "pin",
        "accept",
        "host_ports",
        "log",
        "proxy",
        "inspect",
        "inspect_trust",
        "inspect_through",
        "encrypt",
    ];

    /// Sets one option. Returns `false` if the name is not one of [`Self::NAMES`].
    pub fn set(&mut self, name: &str, value: &str) -> Result<bool, BadOption> {
        let value = bare(value);
        match name {
            "host_ports" => self.host_ports = parse_host_ports(value)?,
            "mode" => self.mode = value.parse()?,
            "loopback" => self.loopback = value.parse()?,
            "pin" => self.pin = value.parse()?,
            "log" => self.log = value.parse()?,
            "accept" => self.accept = value.parse()?,
            "outbound_interface" => self.outbound_interface = parse_interface(value)?,
            "exclude" => self.exclude = words(value).map(parse_exclude).collect::<Result<_, _>>()?,
            "local" => self.local = value.parse()?,
            "consul" => self.consul = Some(value.to_owned()).filter(|url| !url.is_empty()),
            "cluster_subnet" => self.cluster_subnet = parse_cluster_subnet(value)?,
            "advertise" => self.advertise = parse_advertise(value)?,
            "encrypt" => self.encrypt = parse_switch(name, value)?,
            "proxy" => self.proxy = Some(Proxy::parse(value).map_err(BadOption)?.0),
            "inspect" => self.inspect = Some(parse_inspect(value)?),
            "inspect_trust" => self.inspect_trust = Some(value.to_owned()).filter(|path| !path.is_empty()),
            "inspect_through" => self.inspect_through = Some(parse_container_name(value)?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Whether some connections have to take a proxy, or be inspected.
    pub fn intercepts(&self) -> bool {
        self.proxy.is_some() || self.inspect.is_some()
    }

    /// Whether the network's containers get clients that use no published port: from other hosts, or as pairs.
    pub fn has_unpublished_clients(&self) -> bool {
        self.mode == Mode::Multinode || self.local != Local::Bridge
    }

    /// The option that rules `accept=direct` out, if there is one, as it is typed.
    pub fn against_direct(&self) -> Option<String> {
        let found = [
            ("mode", self.mode == Mode::Multinode),
            ("local", self.local != Local::Bridge),
            ("pin", self.pin == Pin::Always),
        ];
        found.into_iter().find(|found| found.1).and_then(|(name, _)| Some(format!("{name}={}", self.get(name)?)))
    }

    /// Whether `address` is in the cluster's subnet.
    pub fn spans(&self, address: IpAddr) -> bool {
        self.cluster_subnet.iter().any(|range| range.contains(&address))
    }

    /// The value of one option in its stored spelling, which [`Self::set`] reads back.
    pub fn get(&self, name: &str) -> Option<String> {
        Some(match name {
            "mode" => self.mode.name().to_owned(),
            "loopback" => self.loopback.name().to_owned(),
            "pin" => self.pin.name().to_owned(),
            "log" => self.log.name().to_owned(),
            "accept" => self.accept.name().to_owned(),
            "outbound_interface" => self.outbound_interface.clone().unwrap_or_default(),
            "exclude" => list(&self.exclude),
            "host_ports" => self.host_ports.iter().map(u16::to_string).collect::<Vec<_>>().join(","),
            "local" => self.local.name().to_owned(),
            "consul" => self.consul.clone().unwrap_or_default(),
            "encrypt" => self.encrypt.then_some("on")?.into(),
            "proxy" => self.proxy.as_ref()?.to_string(),
            "inspect" => self.inspect.clone()?,
            "inspect_trust" => self.inspect_trust.clone()?,
            "inspect_through" => self.inspect_through.clone()?,
            "cluster_subnet" => list(&self.cluster_subnet),
            "advertise" => match self.advertise {
                Some(address) if address.port() == 0 => address.ip().to_string(),
                address => address.map(|address| address.to_string()).unwrap_or_default(),
            },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(name: &str, value: &str) -> Result<String, String> {
        let mut options = Options::default();
        assert!(options.set(name, value).map_err(|error| error.0)?);
        Ok(options.get(name).unwrap())
    }

    #[test]
    fn values_are_taken_as_people_type_them() {
        assert_eq!(stored("mode", " Egress ").unwrap(), "egress");
        assert_eq!(stored("mode", "'egress',").unwrap(), "egress");
        assert_eq!(stored("host_ports", "\"11434, '80-81' 80,\"").unwrap(), "80,81,11434");
        assert_eq!(stored("loopback", "SWITCH").unwrap(), "switch");
        assert_eq!(stored("pin", "Always").unwrap(), "always");
        assert_eq!(stored("local", "Pair").unwrap(), "pair");
        assert_eq!(stored("cluster_subnet", "FD90::/48, 10.90.1.1/16").unwrap(), "10.90.0.0/16,fd90::/48");
        assert_eq!(stored("advertise", " [2001:DB8::7] ").unwrap(), "2001:db8::7");
        assert_eq!(stored("advertise", "192.0.2.7:7400").unwrap(), "192.0.2.7:7400");
        assert_eq!(
            stored("exclude", "10.1.2.3/8, 192.0.2.7  [FD00::1],::ffff:198.51.100.0/120,").unwrap(),
            "10.0.0.0/8,192.0.2.7/32,fd00::1/128,198.51.100.0/24"
        );
    }

    #[test]
    fn a_wrong_value_is_named_with_the_choices() {
        assert_eq!(stored("mode", "fats").unwrap_err(), "mode \"fats\" is not one of off, egress, full, multinode");
        assert_eq!(stored("local", "veth").unwrap_err(), "local \"veth\" is not one of bridge, pair, sockmap");
        assert!(stored("cluster_subnet", "10.90.0.0").unwrap_err().contains("10.90.0.0/16"));
        assert!(stored("cluster_subnet", "10.90.0.0/16 10.91.0.0/16").unwrap_err().contains("one of each"));
        assert!(stored("host_ports", "postgres").unwrap_err().contains("\"postgres\" is not a port"));
        assert!(stored("host_ports", "1-65535").unwrap_err().contains("more than 256"));
        assert!(stored("advertise", "127.0.0.1").unwrap_err().contains("other hosts"));
        assert!(stored("exclude", "10.0.0.0/8,10.0.0.0/33").unwrap_err().contains("\"10.0.0.0/33\""));
        assert!(stored("outbound_interface", "lo").unwrap_err().contains("loopback"));
        assert!(stored("outbound_interface", "eth0 eth1").unwrap_err().contains("ip link"));
    }
}
