//! Asking a proxy for a tunnel, by SOCKS 5 (RFC 1928 and 1929) or by HTTP's `CONNECT`. It does no I/O, since
//! supervisors have no runtime for it, and it takes no byte of the tunnel's, since a program may get the socket.

use std::net::{IpAddr, SocketAddr};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Credentials, Scheme};

const MAX_REPLY: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const NOT_SOCKS: &str = "it does not speak SOCKS 5; check the URL's scheme and port";
const LOGIN: &str = "it wants other credentials; create the network with USER:PASSWORD@ in the URL";
const SOCKS_ERRORS: [&str; 8] = [
    "general failure",
    "not allowed by its rules",
    "network unreachable",
    "host unreachable",
    "connection refused",
    "timed out",
    "command not supported",
    "address type not supported",
];

pub struct Destination {
    pub address: SocketAddr,
    /// As rules have it: plain ASCII, of at most 253 bytes.
    pub name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Greeting,
    Login,
    Connect,
    Http,
    Done,
}

pub struct Handshake {
    step: Step,
    to: Destination,
    credentials: Option<Credentials>,
    reply: Vec<u8>,
}

fn counted(text: &str) -> Vec<u8> {
    [&[text.len() as u8], text.as_bytes()].concat()
}

impl Handshake {
    pub fn new(scheme: Scheme, credentials: Option<Credentials>, to: Destination) -> Self {
        let step = if scheme == Scheme::Http { Step::Http } else { Step::Greeting };
        Self { step, to, credentials, reply: Vec::new() }
    }

    /// What to send next, or `None` once the tunnel is open.
    pub fn request(&self) -> Option<Vec<u8>> {
        let Destination { address, name } = &self.to;
        Some(match (self.step, &self.credentials) {
            (Step::Greeting, None) => vec![5, 1, 0],
            (Step::Greeting, Some(_)) => vec![5, 2, 0, 2],
            (Step::Login, Some(Credentials { user, password })) => [vec![1], counted(user), counted(password)].concat(),
            (Step::Connect, _) => {
                let (kind, host) = match (name, address.ip()) {
                    (Some(name), _) => (3, counted(name)),
                    (None, IpAddr::V4(ip)) => (1, ip.octets().into()),
                    (None, IpAddr::V6(ip)) => (4, ip.octets().into()),
                };
                [&[5, 1, 0, kind], &host[..], &address.port().to_be_bytes()].concat()
            }
            (Step::Http, credentials) => {
                let to = name.as_ref().map_or(address.to_string(), |name| format!("{name}:{}", address.port()));
                let login = credentials.as_ref().map(|Credentials { user, password }| {
                    format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(format!("{user}:{password}")))
                });
                format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{}\r\n", login.unwrap_or_default()).into()
            }
            (Step::Login | Step::Done, _) => return None,
        })
    }

    /// The length of the reply and the step after it, if it is whole.
    fn parse(&self) -> Result<Option<(usize, Step)>, String> {
        let whole = |length: usize| (self.reply.len() >= length).then_some((length, Step::Done));
        Ok(match (self.step, &self.reply[..]) {
            (Step::Http, _) => self.parse_http()?.map(|length| (length, Step::Done)),
            (_, [] | [_]) | (Step::Connect, [5, 0] | [5, 0, _] | [5, 0, _, 3]) => None,
            (Step::Greeting, [5, 0, ..]) | (Step::Login, [_, 0, ..]) => Some((2, Step::Connect)),
            (Step::Greeting, [5, 2, ..]) if self.credentials.is_some() => Some((2, Step::Login)),
            (Step::Greeting, [5, ..]) | (Step::Login, _) => return Err(LOGIN.into()),
            (Step::Connect, [5, 0, _, 1, ..]) => whole(10),
            (Step::Connect, [5, 0, _, 3, length, ..]) => whole(7 + usize::from(*length)),
            (Step::Connect, [5, 0, _, 4, ..]) => whole(22),
            (Step::Connect, [5, code @ 1..=8, ..]) => {
                return Err(format!("it answers: {}", SOCKS_ERRORS[usize::from(code - 1)]));
            }
            _ => return Err(NOT_SOCKS.into()),
        })
    }

    fn parse_http(&self) -> Result<Option<usize>, String> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        match (response.parse(&self.reply), response.code) {
            (Ok(httparse::Status::Partial), _) if self.reply.len() < MAX_REPLY => Ok(None),
            (Ok(httparse::Status::Complete(length)), Some(200..300)) => Ok(Some(length)),
            (_, Some(401 | 407)) => Err(LOGIN.into()),
            (_, Some(code @ 300..)) => Err(format!("it answers with status {code}")),
            _ => Err("it does not speak HTTP; check the URL's scheme and port".into()),
        }
    }

    /// Gives how many of these bytes belong to the reply, and whether that is whole. An error is a clause for people.
    pub fn hear(&mut self, bytes: &[u8]) -> Result<(usize, bool), String> {
        let before = self.reply.len();
        self.reply.extend(bytes);
        let Some((length, next)) = self.parse()? else { return Ok((bytes.len(), false)) };
        (self.step, self.reply) = (next, Vec::new());
        Ok((length.saturating_sub(before), true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives what is left for the program.
    fn run(scheme: Scheme, mut replies: &[u8], piece: usize) -> Result<&[u8], String> {
        let credentials = Credentials { user: "me".into(), password: "secret".into() };
        let to = Destination { address: ([192, 0, 2, 7], 25).into(), name: None };
        let mut handshake = Handshake::new(scheme, Some(credentials), to);
        while handshake.request().is_some() {
            assert!(!replies.is_empty());
            replies = &replies[handshake.hear(&replies[..piece.min(replies.len())])?.0..];
        }
        Ok(replies)
    }

    #[test]
    fn a_servers_greeting_is_left_however_the_reply_is_cut() {
        for piece in 1..40 {
            assert_eq!(run(Scheme::Socks5, b"\x05\x02\x01\0\x05\0\0\x03\x01a\0\x01220", piece).unwrap(), b"220");
            assert_eq!(run(Scheme::Http, b"HTTP/1.0 200 OK\r\nVia: a\r\n\r\n220", piece).unwrap(), b"220");
        }
    }

    #[test]
    fn a_refusal_and_an_endless_reply_are_errors() {
        assert!(run(Scheme::Socks5, b"\x05\0\x05\x05", 9).unwrap_err().contains("connection refused"));
        assert!(run(Scheme::Socks5, b"HTTP/1.0 400", 9).unwrap_err().contains("SOCKS 5"));
        let endless = [&b"HTTP/1.0 200 OK\r\nVia: "[..], &[b'a'; 2 * MAX_REPLY]].concat();
        assert!(run(Scheme::Http, &endless, 1000).is_err());
    }
}
