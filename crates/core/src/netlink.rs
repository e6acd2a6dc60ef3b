//! Netlink attributes of nftables, routes and `sock_diag`. A malformed attribute reads as a missing one.

use crate::bytes::field;

/// A sequence of attributes. It iterates over the type and the value of each.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The attributes that follow a fixed header of `length` bytes.
    pub fn after(body: &'a [u8], length: usize) -> Self {
        Self(body.get(length..).unwrap_or_default())
    }

    pub fn get(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find(|&(found, _)| found == kind).map(|(_, value)| value)
    }

    pub fn has_any(mut self, kinds: &[u16]) -> bool {
        self.any(|(kind, _)| kinds.contains(&kind))
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> &'a str {
        std::str::from_utf8(self.get(kind).unwrap_or_default()).unwrap_or_default().trim_end_matches('\0')
    }

    pub fn word(self, kind: u16) -> Option<[u8; 4]> {
        self.get(kind).map(|value| field(value, 0))
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let length = usize::from(u16::from_ne_bytes(field(self.0, 0)));
        let item = (u16::from_ne_bytes(field(self.0, 2)) & libc::NLA_TYPE_MASK as u16, self.0.get(4..length)?);
        self.0 = self.0.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(item)
    }
}

pub fn push_attribute(body: &mut Vec<u8>, kind: u16, value: &[u8]) {
    body.extend((4 + value.len() as u16).to_ne_bytes());
    body.extend(kind.to_ne_bytes());
    body.extend(value);
    body.resize(body.len().next_multiple_of(4), 0);
}
