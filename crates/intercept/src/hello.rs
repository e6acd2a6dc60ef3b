//! Telling from a client's first bytes whether it speaks TLS, and to whom.

use tokio_rustls::rustls::server::Acceptor;

/// With the headers of its records.
const MAX_SIZE: usize = 96 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Hello {
    /// In lower case, without a final dot.
    pub name: Option<String>,
    pub protocols: Vec<Vec<u8>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    Plain,
    Tls(Hello),
}

#[derive(Default)]
pub struct Reader {
    acceptor: Acceptor,
    bytes: Vec<u8>,
    parsed: usize,
}

impl Reader {
    /// Takes the next bytes. `None` if it needs more.
    pub fn read(&mut self, more: &[u8]) -> Result<Option<Opening>, String> {
        self.bytes.extend(more);
        match self.bytes[..] {
            [] | [22] => return Ok(None),
            // Any kind of record counts, since some servers skip an alert that comes first.
            [20..=23, 3, ..] => {}
            _ => return Ok(Some(Opening::Plain)),
        }
        let wrong = |why: &dyn std::fmt::Display| format!("the ClientHello is not one of TLS 1.2 or 1.3 ({why})");
        while self.parsed < self.bytes.len() {
            self.parsed += self.acceptor.read_tls(&mut &self.bytes[self.parsed..]).map_err(|error| wrong(&error))?;
            if let Some(accepted) = self.acceptor.accept().map_err(|(error, _)| wrong(&error))? {
                let hello = accepted.client_hello();
                let name = hello.server_name().map(|name| name.trim_end_matches('.').to_owned());
                let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
                return Ok(Some(Opening::Tls(Hello { name, protocols })));
            }
        }
        if self.bytes.len() > MAX_SIZE { Err(wrong(&"it is too long")) } else { Ok(None) }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
