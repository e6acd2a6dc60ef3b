//! A node's keys. All three come from one random seed, which never leaves the node.

use base64::prelude::{BASE64_STANDARD, Engine};
use boringtun::x25519::{PublicKey, StaticSecret};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::hmac;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde::{Deserialize, Serialize};

/// Its text is base64, as in WireGuard's tools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Public(pub(crate) [u8; 32]);

impl From<Public> for String {
    fn from(key: Public) -> Self {
        BASE64_STANDARD.encode(key.0)
    }
}

impl TryFrom<String> for Public {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or("a key is 32 bytes in base64")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PublicKeys {
    /// X25519, for WireGuard.
    pub tunnel: Public,
    /// X25519, from which each two nodes get the key for their tickets.
    pub tickets: Public,
    /// Ed25519.
    pub tls: Public,
}

/// HKDF-SHA-256.
fn derive(secret: &[u8], purpose: &str) -> [u8; 32] {
    let (mut key, key_material) = ([0; 32], Salt::new(HKDF_SHA256, b"bypassd").extract(secret));
    let filled = key_material.expand(&[purpose.as_bytes()], hmac::HMAC_SHA256).and_then(|okm| okm.fill(&mut key));
    filled.map(|()| key).expect("that is the length of one block")
}

pub struct PrivateKeys {
    pub(crate) tunnel: StaticSecret,
    tickets: StaticSecret,
    pub(crate) tls_seed: [u8; 32],
    pub public: PublicKeys,
}

impl std::fmt::Debug for PrivateKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.public.fmt(f)
    }
}

impl PrivateKeys {
    pub fn new(seed: &str) -> Self {
        let [tunnel, tickets, tls_seed] = ["tunnel", "tickets", "tls"].map(|purpose| derive(seed.as_bytes(), purpose));
        let (tunnel, tickets) = (StaticSecret::from(tunnel), StaticSecret::from(tickets));
        let signer = Ed25519KeyPair::from_seed_unchecked(&tls_seed).expect("any 32 bytes are a seed");
        let (of, tls) = (
            |key| Public(PublicKey::from(key).to_bytes()),
            bypassd_core::bytes::field(signer.public_key().as_ref(), 0),
        );
        Self {
            public: PublicKeys { tunnel: of(&tunnel), tickets: of(&tickets), tls: Public(tls) },
            tunnel,
            tickets,
            tls_seed,
        }
    }

    /// The secret that only this node and that one can work out.
    pub fn shared_with(&self, other: &PublicKeys) -> [u8; 32] {
        derive(self.tickets.diffie_hellman(&other.tickets.0.into()).as_bytes(), "pair")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_nodes_share_their_secret() {
        let [a, b, c] = ["a", "b", "c"].map(PrivateKeys::new);
        assert_eq!(a.shared_with(&b.public), b.shared_with(&a.public));
        assert_ne!(a.shared_with(&b.public), c.shared_with(&b.public));
    }
}
