//! One rule, `HOST[:PORT[-PORT]][/udp]`, parsed as people type and paste it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

use crate::policy::words;
use crate::ports::{Transport, parse_range};

const MAX_LENGTH: usize = 2048;
const FORMS: &str = "write a rule such as pypi.org:443, *.example.com, 192.0.2.0/24, [2001:db8::7]:53/udp or private";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Any,
    Public,
    Private,
    /// Never IPv4-mapped, and without host bits.
    Range(IpNet),
    /// In lower-case ASCII, without a final dot.
    Name(Box<str>),
    /// The names below this one, at any depth.
    Below(Box<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub host: Host,
    /// `None` for every protocol, and then there are no ports.
    pub transport: Option<Transport>,
    pub ports: Option<(u16, u16)>,
    /// When it ends, in seconds since the epoch.
    pub until: Option<u64>,
}

/// Whether the address is of a private, shared, link-local or loopback range.
pub fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let is_special = matches!(v4.octets(), [0, ..] | [100, 64..=127, ..]);
            v4.is_private() || v4.is_link_local() || v4.is_loopback() || is_special
        }
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_unicast_link_local() || v6.is_loopback() || v6.is_unspecified(),
    }
}

/// An address or a range. Addresses are compared in their IPv4 form, so a mapped range takes that form too.
pub(crate) fn parse_addresses(text: &str) -> Option<IpNet> {
    let bare = text.replace(['[', ']'], "");
    let net = bare.parse::<IpNet>().or_else(|_| bare.parse::<IpAddr>().map(IpNet::from)).ok()?;
    Some(match (net.addr().to_canonical(), net) {
        (IpAddr::V4(address), IpNet::V6(mapped)) if mapped.prefix_len() >= 96 => {
            Ipv4Net::new_assert(address, mapped.prefix_len() - 96).trunc().into()
        }
        _ => net.trunc(),
    })
}

fn parse_name(text: &str) -> Result<Box<str>, String> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // What ends in a number is read as an address, in forms such as 10.1 that nobody means.
    let Ok(url::Host::Domain(name)) = url::Host::parse(text) else {
        return Err(format!("it is no name or address; {FORMS}"));
    };
    let name = name.strip_suffix('.').unwrap_or(&name);
    match name.strip_prefix('.') {
        Some(rest) => Err(format!("write *.{rest} for the names below it, and {rest} for that name itself")),
        None if name.contains('*') => Err("* can stand only at the start, as in *.example.com".into()),
        None if name.len() > 253 || !name.split('.').all(is_label) => Err(format!("it is no name or address; {FORMS}")),
        None => Ok(name.into()),
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(range) = parse_addresses(text) {
            return Ok(Self::Range(range));
        }
        if let Some(parent) = text.strip_prefix("*.") {
            return parse_name(parent).map(Self::Below);
        }
        let name = if text == "*" { return Ok(Self::Any) } else { parse_name(text)? };
        Ok(match &*name {
            "public" => Self::Public,
            "private" => Self::Private,
            _ => Self::Name(name),
        })
    }
}

/// A URL stands for its host, and for its port or that of its scheme.
fn without_url(text: &str) -> Result<String, String> {
    let url = url::Url::parse(text).map_err(|error| format!("it is no URL ({error}); {FORMS}"))?;
    let usual = [("ssh", 22), ("git", 9418)].into_iter().find(|(scheme, _)| *scheme == url.scheme());
    let port = url.port_or_known_default().or(usual.map(|(_, port)| port));
    let (host, port) = url.host_str().zip(port).ok_or_else(|| format!("the URL has no host or no port; {FORMS}"))?;
    Ok(format!("{host}:{port}"))
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("it is longer than {MAX_LENGTH} bytes"));
        }
        let text = if text.contains("://") { without_url(text)? } else { text.to_lowercase() };
        let timed = text.rsplit_once('~').and_then(|(rest, until)| Some((rest, Some(until.parse().ok()?))));
        let (text, until) = timed.unwrap_or((&text, None));
        let named =
            |transport: Transport| Some((text.strip_suffix(transport.name())?.strip_suffix('/')?, Some(transport)));
        let (text, transport) = named(Transport::Udp).or(named(Transport::Tcp)).unwrap_or((text, None));
        // An IPv6 address without brackets has no port.
        let with_port = text
            .rsplit_once(':')
            .filter(|(host, port)| (!host.contains(':') || host.contains(']')) && !port.contains(']'));
        let Some((host, ports)) = with_port else {
            return Ok(Self { host: text.parse()?, transport, ports: None, until });
        };
        let ports = parse_range(ports).map_err(|why| format!("{why}; {FORMS}"))?;
        let (transport, ports) = (transport.or(Some(Transport::Tcp)), Some((*ports.start(), *ports.end())));
        Ok(Self { host: host.parse()?, transport, ports, until })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Public => f.write_str("public"),
            Self::Private => f.write_str("private"),
            Self::Range(range) if range.prefix_len() == range.max_prefix_len() => write!(f, "{}", range.addr()),
            Self::Range(range) => write!(f, "{range}"),
            Self::Name(name) => f.write_str(name),
            Self::Below(parent) => write!(f, "*.{parent}"),
        }
    }
}

/// With `{:#}`, its end follows after a `~`, as it is stored.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.ports) {
            (Host::Range(IpNet::V6(_)), Some(_)) => write!(f, "[{}]", self.host)?,
            (host, _) => write!(f, "{host}")?,
        }
        match self.ports {
            Some((first, last)) if first == last => write!(f, ":{first}")?,
            Some((first, last)) => write!(f, ":{first}-{last}")?,
            None => {}
        }
        match (self.transport, self.ports) {
            (Some(Transport::Tcp), Some(_)) | (None, _) => {}
            (Some(transport), _) => write!(f, "/{}", transport.name())?,
        }
        self.until.filter(|_| f.alternate()).map_or(Ok(()), |until| write!(f, "~{until}"))
    }
}

impl Rule {
    /// `transport` is `None` for a protocol other than TCP and UDP.
    pub fn covers(&self, transport: Option<Transport>, port: u16) -> bool {
        self.transport.is_none_or(|own| Some(own) == transport)
            && self.ports.is_none_or(|(first, last)| (first..=last).contains(&port))
    }

    /// Whether the two differ at most in their end.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.host, self.transport, self.ports) == (&other.host, other.transport, other.ports)
    }
}

/// The rules of a list or a file, where `#` starts a comment. An error comes with its line's number.
pub fn parse_rules(text: &str) -> impl Iterator<Item = Result<Rule, (usize, String)>> {
    text.lines().flat_map(|line| line.split('\r')).zip(1..).flat_map(|(line, number)| {
        let parse =
            move |word: &str| word.parse().map_err(|why| (number, format!("rule {:?}: {why}", format!("{word:.80}"))));
        words(line.split('#').next().unwrap_or_default()).map(parse)
    })
}
