//! The options of the pasta or slirp4netns that connects Podman's namespace to the host. A switched connection
//! skips that program, so the daemon has to do what these options ask for.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

/// The PID file of pasta or slirp4netns, below Podman's directory for networks.
const PID_FILE: &str = "rootless-netns/rootless-netns-conn.pid";
/// pasta's long options that matter here. pasta accepts any unique prefix of a name.
const LONG_OPTIONS: [&str; 8] = [
    "outbound",
    "outbound-if4",
    "outbound-if6",
    "map-host-loopback",
    "map-guest-addr",
    "dns-forward",
    "no-map-gw",
    "no-tcp",
];
/// pasta's short options that take no value, and so can stand before `o` in one word.
const SHORT_FLAGS: &[char] = &['4', '6', 'd', 'e', 'f', 'q'];

/// Each array has IPv4 first, then IPv6.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Uplink {
    sources: [Option<IpAddr>; 2],
    interfaces: [Option<String>; 2],
    /// The addresses that pasta maps to others.
    translated: Vec<IpAddr>,
    /// The gateway's address stands for the host's loopback.
    maps_gateway: [bool; 2],
    no_tcp: bool,
    /// The IPv4 address of `host.containers.internal`.
    host_alias: Option<IpAddr>,
}

fn family_index(address: IpAddr) -> usize {
    address.is_ipv6().into()
}

/// The full name of the option in one command-line argument, and its value if that is in the same argument.
fn parse_option(word: &str) -> Option<(&str, Option<&str>)> {
    let Some(long) = word.strip_prefix("--") else {
        let value = word.strip_prefix('-')?.trim_start_matches(SHORT_FLAGS).strip_prefix('o')?;
        return Some(("outbound", Some(value).filter(|value| !value.is_empty())));
    };
    let (typed, value) = long.split_once('=').map_or((long, None), |(typed, value)| (typed, Some(value)));
    let mut candidates = LONG_OPTIONS.into_iter().filter(|name| name.starts_with(typed));
    // `--dns` is an option of its own.
    let unique = candidates.next().filter(|_| candidates.next().is_none() && typed != "dns");
    Some((unique.unwrap_or(typed), value))
}

impl Uplink {
    /// Reads the command line of the running pasta or slirp4netns, if any. `directory` is Podman's for networks.
    pub(crate) fn read(directory: &Path) -> Self {
        let pid = fs::read_to_string(directory.join(PID_FILE)).ok().and_then(|text| text.trim().parse::<u32>().ok());
        let line = pid.and_then(|pid| fs::read(format!("/proc/{pid}/cmdline")).ok()).unwrap_or_default();
        let uplink = Self::parse(String::from_utf8_lossy(&line).split('\0'));
        // Unless pasta maps an address to the host, Podman gives that name one of the host's own.
        Self { host_alias: uplink.host_alias.or_else(|| super::default_source().filter(IpAddr::is_ipv4)), ..uplink }
    }

    fn parse<'a>(mut words: impl Iterator<Item = &'a str>) -> Self {
        let is_pasta =
            words.next().is_some_and(|program| program.rsplit('/').next().is_some_and(|name| name.starts_with("pas")));
        let mut uplink = Self { maps_gateway: [is_pasta; 2], ..Self::default() };
        while let Some(word) = words.next() {
            let Some((name, attached)) = parse_option(word) else { continue };
            let mut value = || attached.or_else(|| words.next()).unwrap_or_default();
            match name {
                "no-tcp" => uplink.no_tcp = true,
                "no-map-gw" => uplink.maps_gateway = [false; 2],
                "outbound-if4" => uplink.interfaces[0] = Some(value().into()),
                "outbound-if6" => uplink.interfaces[1] = Some(value().into()),
                // slirp4netns has the last two, which take an interface in place of an address too.
                "outbound" | "outbound-addr" | "outbound-addr6" => {
                    let text = value();
                    match text.parse() {
                        Ok(address) => uplink.sources[family_index(address)] = Some(address),
                        Err(_) => uplink.interfaces[usize::from(name.ends_with('6'))] = Some(text.into()),
                    }
                }
                "map-host-loopback" | "map-guest-addr" | "dns-forward" => {
                    let address = value().parse().ok();
                    uplink.translated.extend(address);
                    if name == "map-guest-addr" {
                        uplink.host_alias = uplink.host_alias.or(address.filter(IpAddr::is_ipv4));
                    }
                    if name == "map-host-loopback" {
                        address
                            .map_or(0..2, |address| family_index(address)..family_index(address) + 1)
                            .for_each(|index| uplink.maps_gateway[index] = false);
                    }
                }
                _ => {}
            }
        }
        uplink
    }

    /// The host's address from which connections to `to` leave, if the user has named one.
    pub(crate) fn source(&self, to: IpAddr) -> Option<IpAddr> {
        self.sources[family_index(to)]
    }

    pub(crate) fn interface(&self, to: IpAddr) -> Option<&str> {
        self.interfaces[family_index(to)].as_deref()
    }

    pub(crate) fn host_alias(&self) -> Option<IpAddr> {
        self.host_alias
    }

    pub(crate) fn names_an_interface(&self) -> bool {
        self.interfaces.iter().any(Option::is_some)
    }

    /// Whether pasta would drop or redirect a connection to `to`. `gateway` looks up the gateway of Podman's namespace.
    pub(crate) fn translates(&self, to: IpAddr, gateway: impl FnOnce() -> Option<IpAddr>) -> bool {
        self.no_tcp || self.translated.contains(&to) || (self.maps_gateway[family_index(to)] && gateway() == Some(to))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Uplink {
        Uplink::parse(line.split(' '))
    }

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn a_source_is_found_in_each_spelling() {
        for line in [
            "pasta -o 192.0.2.9",
            "pasta -4o192.0.2.9",
            "pasta --outbound=192.0.2.9",
            "slirp4netns --outbound-addr=192.0.2.9",
        ] {
            assert_eq!(
                [ip("198.51.100.1"), ip("2001:db8::1")].map(|to| parse(line).source(to)),
                [Some(ip("192.0.2.9")), None],
                "{line}"
            );
        }
        let uplink = parse("/usr/bin/pasta.avx2 -i eth9 --outbound-if6 eth1 --outbound 2001:db8::9");
        assert_eq!([ip("198.51.100.1"), ip("2001:db8::1")].map(|to| uplink.interface(to)), [None, Some("eth1")]);
    }

    #[test]
    fn mapped_addresses_and_a_mapped_gateway_are_translated() {
        let translated =
            |line| ["192.0.2.1", "192.0.2.7"].map(|to| parse(line).translates(ip(to), || Some(ip("192.0.2.1"))));
        assert_eq!(translated("pasta --no-map-gw --dns 192.0.2.7"), [false, false]);
        assert_eq!(translated("pasta --quiet"), [true, false]);
        assert_eq!(translated("pasta --map-host 192.0.2.7"), [false, true]);
        assert_eq!(translated("pasta --map-guest-addr=192.0.2.7 --map-host-loopback none"), [false, true]);
        assert_eq!(translated("pasta --no-map-gw --no-tcp"), [true, true]);
    }
}
