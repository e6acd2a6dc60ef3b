//! What proxies and inspection read: a container's first bytes, a proxy's replies, and its URL.

use bypassd_core::proxy::{Credentials, Destination, Handshake, Proxy, Scheme};
use bypassd_intercept::hello::{Opening, Reader};

/// A client's first bytes.
pub fn client_hello(input: &[u8]) -> bool {
    let read = |piece: usize| {
        let mut reader = Reader::default();
        input.chunks(piece).find_map(|bytes| reader.read(bytes).transpose())?.ok()
    };
    let (whole, in_pieces) = (read(input.len().max(1)), read(7));
    assert!(whole.is_none() || in_pieces.is_none() || whole == in_pieces, "cutting it up hides no name");
    matches!(whole, Some(Opening::Tls(_)))
}

/// All that a proxy sends.
pub fn proxy_reply(input: &[u8]) -> bool {
    let left_over = |scheme, piece: usize| {
        let credentials = Credentials { user: "me".into(), password: "secret".into() };
        let to = Destination { address: ([192, 0, 2, 7], 443).into(), name: None };
        let (mut handshake, mut rest) = (Handshake::new(scheme, Some(credentials), to), input);
        while handshake.request().is_some() {
            rest = &rest[handshake.hear(rest.chunks(piece).next()?).ok()?.0..];
        }
        Some(rest.len())
    };
    let found = [Scheme::Socks5, Scheme::Http].map(|scheme| [1024, 3].map(|piece| left_over(scheme, piece)));
    assert!(found.iter().all(|ends| ends.contains(&None) || ends[0] == ends[1]), "the tunnel begins at the same byte");
    found.iter().any(|ends| ends[0].is_some())
}

pub fn proxy_url(input: &[u8]) -> bool {
    let Ok((proxy, _)) = Proxy::parse(&String::from_utf8_lossy(input)) else { return false };
    assert_eq!(Proxy::parse(&proxy.to_string()), Ok((proxy, None)), "its stored spelling means the same");
    true
}
