//! The proxy of a network with `proxy=URL`.

mod handshake;

use std::fmt;
use std::net::IpAddr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

pub use handshake::{Destination, Handshake};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    Socks5,
    /// No name is resolved outside the proxy.
    Socks5h,
    Http,
}

impl Scheme {
    const NAMED: [(Self, &str); 3] = [(Self::Socks5, "socks5"), (Self::Socks5h, "socks5h"), (Self::Http, "http")];
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub scheme: Scheme,
    /// A name, or an address without brackets.
    pub host: String,
    pub port: u16,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub user: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}

impl Proxy {
    /// No error quotes the text, which may hold a password.
    pub fn parse(text: &str) -> Result<(Self, Option<Credentials>), String> {
        let wrong = |why: &str| {
            format!("proxy {why}; write socks5://HOST:PORT, socks5h://… or http://…, with USER:PASSWORD@ if need be")
        };
        let escape = "is no plain URL (in a password, write / as %2F, ? as %3F and # as %23)";
        let url = Url::parse(text).map_err(|_| wrong(escape))?;
        let named = Scheme::NAMED.into_iter().find(|(_, name)| *name == url.scheme());
        let (scheme, _) = named.ok_or_else(|| wrong("lacks a scheme that bypassd speaks"))?;
        if !matches!(url.path(), "" | "/") || url.query().or(url.fragment()).is_some() {
            return Err(wrong(escape));
        }
        let host = match url.host_str().map(Host::parse) {
            Some(Ok(Host::Ipv6(address))) => address.to_string(),
            // That is what a container calls the host, but it is the host that connects.
            Some(Ok(Host::Domain(name))) if name == "host.containers.internal" => "localhost".into(),
            Some(Ok(host)) => host.to_string(),
            _ => return Err(wrong("has no host")),
        };
        let decode = |part: &str| {
            let text = percent_decode_str(part).decode_utf8().ok().filter(|text| text.len() <= u8::MAX.into());
            text.map(String::from).ok_or_else(|| wrong("has a user or password that is no UTF-8, or over 255 bytes"))
        };
        let (user, password) = (decode(url.username())?, decode(url.password().unwrap_or_default())?);
        let port = Some(url.port_or_known_default().unwrap_or(1080)).filter(|&port| port != 0);
        let credentials = (!user.is_empty() || !password.is_empty()).then_some(Credentials { user, password });
        Ok((Self { scheme, host, port: port.ok_or_else(|| wrong("has port 0"))? }, credentials))
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, Self { host, port, .. }) = (Scheme::NAMED[self.scheme as usize].1, self);
        if host.contains(':') { write!(f, "{scheme}://[{host}]:{port}") } else { write!(f, "{scheme}://{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_taken_as_people_type_it() {
        for (typed, stored) in [
            ("SOCKS5://Proxy.Example", "socks5://proxy.example:1080"),
            ("http://host.containers.internal:80/", "http://localhost:80"),
            ("socks5h://me:p@ss%2F@[::1]:9050", "socks5h://[::1]:9050"),
        ] {
            assert_eq!(Proxy::parse(typed).unwrap().0.to_string(), stored);
        }
        assert_eq!(Proxy::parse("http://me:p@ss%2F@proxy:1").unwrap().1.unwrap().password, "p@ss/");
    }

    #[test]
    fn no_error_shows_the_password() {
        for typed in ["me:secret@proxy:1", "https://me:secret@proxy", "http://me:1/secret@proxy", "http://me:secret#@p"]
        {
            assert!(!Proxy::parse(typed).unwrap_err().contains("secret"), "{typed}");
        }
    }
}
