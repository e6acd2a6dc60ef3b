//! Published ports, and how people write them for `-p`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// The most ports of one container, and so of one request.
pub const MAX_PORTS: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }

    pub fn number(self) -> u8 {
        (if self == Self::Tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP }) as u8
    }
}

/// Where a port of the host leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mapping {
    /// The host's address as the user gave it: IPv4 is not mapped into IPv6, and no address becomes `0.0.0.0`.
    pub host: SocketAddr,
    pub container_port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PublishedPort {
    pub transport: Transport,
    pub mapping: Mapping,
}

/// As `-p` takes it.
impl fmt::Display for PublishedPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Mapping { host, container_port } = self.mapping;
        match host.ip() == Ipv4Addr::UNSPECIFIED {
            true => write!(f, "{}:{container_port}", host.port())?,
            false => write!(f, "{host}:{container_port}")?,
        }
        if self.transport == Transport::Udp { f.write_str("/udp") } else { Ok(()) }
    }
}

/// `PORT` or `FIRST-LAST`.
pub fn parse_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let number = |part: &str| {
        let port = part.trim().parse().ok().filter(|&port| port > 0);
        port.ok_or_else(|| format!("{part:?} is not a port from 1 to 65535"))
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = number(first)?..=number(last)?;
    if range.is_empty() { Err(format!("the range {text} ends before it starts")) } else { Ok(range) }
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    match bracketed.unwrap_or(text).parse::<IpAddr>() {
        Ok(IpAddr::V6(_)) if bracketed.is_none() => Err(format!("an IPv6 address takes brackets, as in [{text}]")),
        Ok(address) => Ok(address.to_canonical()),
        Err(_) => Err(format!("{text:?} is not an IP address")),
    }
}

/// A word taken apart at its colons and its slash.
struct Parts<'a> {
    address: Option<IpAddr>,
    /// One or two.
    ports: Vec<&'a str>,
    transport: Transport,
}

impl<'a> Parts<'a> {
    fn of(word: &'a str) -> Result<Self, String> {
        let (mut rest, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
        let transport =
            [Transport::Tcp, Transport::Udp].into_iter().find(|one| one.name().eq_ignore_ascii_case(protocol));
        let transport = transport.ok_or_else(|| format!("the protocol {protocol:?} is neither tcp nor udp"))?;
        let mut ports = Vec::new();
        while ports.len() < 2 && !rest.ends_with(']') {
            let (before, last) = rest.rsplit_once(':').unwrap_or(("", rest));
            if last.contains('.') {
                break;
            }
            let is_first = !rest.contains(':');
            ports.insert(0, last);
            rest = before;
            if is_first {
                break;
            }
        }
        let address = Some(rest).filter(|rest| !rest.is_empty()).map(parse_address).transpose()?;
        if ports.is_empty() { Err("it has no port".into()) } else { Ok(Self { address, ports, transport }) }
    }
}

/// Like `-p`, each argument may be a list with commas.
fn words(arguments: &[String]) -> impl Iterator<Item = &str> {
    arguments.iter().flat_map(|text| crate::policy::words(text))
}

fn parse_mapping(word: &str) -> Result<impl Iterator<Item = PublishedPort>, String> {
    let Parts { address, ports, transport } = Parts::of(word)?;
    let (host, inner) = match ports[..] {
        [_] if address.is_some() => return Err("an address takes two colons, as in 127.0.0.1::80".into()),
        [inner] | ["" | "0", inner] => (None, parse_range(inner)?),
        _ => (Some(parse_range(ports[0])?), parse_range(ports[1])?),
    };
    if let Some(host) = host.as_ref().filter(|host| host.len() != inner.len()) {
        return Err(format!("it has {} ports of the host's for {} of the container's", host.len(), inner.len()));
    }
    let (address, first) = (address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), *inner.start());
    Ok(inner.map(move |container_port| {
        let port = host.as_ref().map_or(0, |host| host.start() + (container_port - first));
        PublishedPort { transport, mapping: Mapping { host: (address, port).into(), container_port } }
    }))
}

/// Reads the arguments of `-p`. A host port of 0 leaves the choice to the kernel.
pub fn parse_mappings(arguments: &[String]) -> Result<Vec<PublishedPort>, String> {
    let mut ports = Vec::new();
    for word in words(arguments) {
        let form = "[[IP:][HOST_PORT]:]CONTAINER_PORT[/udp], such as 8443:443 or 127.0.0.1:5353:53/udp";
        ports.extend(parse_mapping(word).map_err(|why| format!("{word:?} is not a mapping: {why}; write {form}"))?);
        if ports.len() > MAX_PORTS {
            return Err(format!("a container can have at most {MAX_PORTS} published ports"));
        }
    }
    if ports.is_empty() { Err("no mapping is given; write one such as 8443:443".into()) } else { Ok(ports) }
}

/// Published ports, named by their side on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    /// As it was typed.
    pub text: String,
    transport: Transport,
    /// With none, any address.
    address: Option<IpAddr>,
    ports: RangeInclusive<u16>,
    /// Set if it was written as a whole mapping.
    inner: Option<RangeInclusive<u16>>,
}

impl Selector {
    fn parse(word: &str) -> Result<Self, String> {
        let Parts { address, ports, transport } = Parts::of(word)?;
        let inner = ports.get(1).map(|inner| parse_range(inner)).transpose()?;
        Ok(Self { text: word.to_owned(), transport, address, ports: parse_range(ports[0])?, inner })
    }

    pub fn matches(&self, port: &PublishedPort) -> bool {
        let Mapping { host, container_port } = port.mapping;
        port.transport == self.transport
            && self.ports.contains(&host.port())
            && self.address.is_none_or(|address| address == host.ip())
            && self.inner.as_ref().is_none_or(|inner| inner.contains(&container_port))
    }
}

/// Reads the arguments of `bypassctl unpublish`.
pub fn parse_selectors(arguments: &[String]) -> Result<Vec<Selector>, String> {
    let parse = |word| {
        let form = "[IP:]HOST_PORT[/udp], such as 8443 or 127.0.0.1:5353/udp";
        Selector::parse(word).map_err(|why| format!("{word:?} is not a port: {why}; write {form}"))
    };
    let selectors: Vec<_> = words(arguments).map(parse).collect::<Result<_, _>>()?;
    if selectors.is_empty() { Err("no port is given; write one such as 8443".into()) } else { Ok(selectors) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parsed(text: &str) -> Result<Vec<String>, String> {
        parse_mappings(&[text.into()]).map(|ports| ports.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn every_form_of_p_is_read() {
        for (text, expected) in [
            ("8443:443", &["8443:443"][..]),
            ("443", &["0:443"]),
            (":443", &["0:443"]),
            ("0:443/TCP", &["0:443"]),
            ("0.0.0.0:5353:53/udp", &["5353:53/udp"]),
            ("127.0.0.1::80", &["127.0.0.1:0:80"]),
            ("[::]:80:81", &["[::]:80:81"]),
            ("[::1]::81", &["[::1]:0:81"]),
            ("[::ffff:192.0.2.1]:80:81", &["192.0.2.1:80:81"]),
            ("65534-65535:1-2", &["65534:1", "65535:2"]),
            ("80-81", &["0:80", "0:81"]),
            (" \"1:2, 3:4/udp,\" ", &["1:2", "3:4/udp"]),
        ] {
            assert_eq!(parsed(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_wrong_mapping_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "no mapping is given"),
            ("80:", "\"\" is not a port"),
            ("80:0", "\"0\" is not a port"),
            ("65536:80", "\"65536\" is not a port"),
            ("90-80:90-80", "ends before it starts"),
            ("80-82:80", "3 ports of the host's for 1"),
            ("80:80/sctp", "neither tcp nor udp"),
            ("localhost:80:80", "\"localhost\" is not an IP address"),
            ("::1:80:80", "takes brackets, as in [::1]"),
            ("127.0.0.1:80", "takes two colons"),
            ("127.0.0.1", "it has no port"),
            (&"1-65535,".repeat(5), "at most 262144"),
        ] {
            assert!(parsed(text).is_err_and(|error| error.contains(cause)), "{text}: {:?}", parsed(text));
        }
    }

    #[test]
    fn a_selector_names_ports_by_their_side_on_the_host() {
        let ports = parse_mappings(&["80:8000 127.0.0.1:81:8000 [::1]:81:8001 80:8000/udp".into()]).unwrap();
        for (text, expected) in [
            ("80", &[0][..]),
            ("80/udp", &[3]),
            ("81", &[1, 2]),
            ("[::1]:81", &[2]),
            ("80-81", &[0, 1, 2]),
            ("127.0.0.1:81:8000", &[1]),
            ("80:8001", &[]),
            ("8000", &[]),
        ] {
            let selector = parse_selectors(&[text.into()]).unwrap().remove(0);
            assert_eq!((0..4).filter(|&at| selector.matches(&ports[at])).collect::<Vec<_>>(), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_port_reads_back_as_it_is_shown(address: IpAddr, port in 1..=u16::MAX, container_port in 1..=u16::MAX, udp: bool) {
            let mapping = Mapping { host: (address.to_canonical(), port).into(), container_port };
            let published = PublishedPort { transport: if udp { Transport::Udp } else { Transport::Tcp }, mapping };
            let shown = [published.to_string()];
            prop_assert_eq!(parse_mappings(&shown), Ok(vec![published]));
            prop_assert!(parse_selectors(&shown).unwrap()[0].matches(&published));
        }
    }
}
