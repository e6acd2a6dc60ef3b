//! The 64-bit ID of a cluster's node, container or secret.

use std::fmt;
use std::str::FromStr;

use bypassd_core::bytes::field;
use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};

/// Its text form is 16 hexadecimal digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(pub u64);

impl Id {
    pub(crate) fn random() -> Self {
        let bytes = generate(&SystemRandom::new()).expect("every supported kernel has getrandom");
        Self(u64::from_be_bytes(bytes.expose()))
    }

    pub(crate) fn digest_of(bytes: &[u8]) -> Self {
        Self(u64::from_be_bytes(field(digest(&SHA256, bytes).as_ref(), 0)))
    }

    /// Takes the start of Podman's container ID, which is random already.
    pub(crate) fn of_container(id: &str) -> Self {
        id.get(..16).and_then(|start| start.parse().ok()).unwrap_or_else(|| Self::digest_of(id.as_bytes()))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:016x}", self.0))
    }
}

impl FromStr for Id {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = u64::from_str_radix(text, 16).ok().map(Self);
        id.filter(|id| id.to_string() == text).ok_or("an ID is 16 hexadecimal digits")
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
