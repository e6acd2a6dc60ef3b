//! The part of Consul's HTTP API that a node uses.

mod http;
mod tls;

use std::net::IpAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bypassd_ipc::consul::Access;
use hyper::body::Bytes;
use hyper::{Response, StatusCode};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::fault::{Fault, Result};
use http::Http;

const TIMEOUT: Duration = Duration::from_secs(8);
/// Of a blocking query. Consul adds up to a sixteenth, and version 1.22.4 cuts off any request after 30 s.
const WAIT: Duration = Duration::from_secs(25);
/// In one transaction. Newer servers take 128.
pub const MAX_OPERATIONS: usize = 64;

/// A key and its value.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Pair {
    pub key: String,
    #[serde(deserialize_with = "decode")]
    pub value: Vec<u8>,
    pub flags: u64,
    pub modify_index: u64,
}

fn decode<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(Option::<String>::deserialize(deserializer)?.unwrap_or_default()).map_err(Error::custom)
}

/// Operations on keys, for [`Consul::transact`].
pub mod kv {
    use super::{BASE64_STANDARD, Engine, Value, json};

    /// With an index, only if the key was last changed at it. 0 means that it must not exist.
    pub fn set(key: &str, value: &[u8], flags: u64, index: Option<u64>) -> Value {
        let (verb, value) = (index.map_or("set", |_| "cas"), BASE64_STANDARD.encode(value));
        json!({"KV": {"Verb": verb, "Key": key, "Value": value, "Flags": flags, "Index": index.unwrap_or(0)}})
    }

    /// `get-tree`, `delete` or `delete-tree`.
    pub fn act(verb: &str, key: &str) -> Value {
        json!({"KV": {"Verb": verb, "Key": key}})
    }

    pub fn check(key: &str, index: u64) -> Value {
        json!({"KV": {"Verb": "check-index", "Key": key, "Index": index}})
    }
}

/// The operation that has rolled a transaction back.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Rollback {
    pub op_index: usize,
    pub what: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Transacted {
    results: Option<Vec<Done>>,
    errors: Option<Vec<Rollback>>,
}

#[derive(Deserialize)]
struct Done {
    #[serde(rename = "KV")]
    pair: Option<Pair>,
}

pub struct Consul {
    http: Http,
    /// What a token must be allowed, for the error.
    needs: String,
}

impl Consul {
    pub fn new(access: Access, needs: String) -> Result<Self> {
        Ok(Self { http: Http::new(access)?, needs })
    }

    /// The address from which this host reaches Consul.
    pub fn source(&self) -> Option<IpAddr> {
        self.http.source()
    }

    fn denied(&self, said: &[u8]) -> Fault {
        let Self { http: Http { access, .. }, needs } = self;
        let whom = if access.token().is_some() { "the token" } else { "a request with no token" };
        Fault::Denied(format!(
            "Consul at {} refuses {whom} ({}); CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE must give one that may \
             write {needs}",
            access.place,
            access.scrub(said)
        ))
    }

    fn unexpected(&self, response: &Response<Bytes>) -> Fault {
        let (access, status) = (&self.http.access, response.status());
        let (place, said) = (&access.place, access.scrub(response.body()));
        match status.as_u16() {
            401 => Fault::Denied(format!("{place} wants a password; set CONSUL_HTTP_AUTH to USER:PASSWORD")),
            403 => self.denied(response.body()),
            // An agent passes on its server's refusal as an error of its own.
            500 if said.contains("ACL not found") || said.contains("Permission denied") => self.denied(response.body()),
            400 if said.contains("HTTPS") => Fault::Unreachable(format!("Consul at {place} wants TLS; use https://")),
            400 | 413 | 429 | 500.. => {
                Fault::Unreachable(format!("Consul at {place} answers {status} ({said}); see its log"))
            }
            _ => Fault::Unreachable(format!(
                "what answers at {place} ({status}) is not Consul's HTTP API; check the URL, whose port is usually 8500"
            )),
        }
    }

    fn parse<T: DeserializeOwned>(&self, response: &Response<Bytes>) -> Result<T> {
        let parsed = serde_json::from_slice(response.body()).ok();
        let fine = [StatusCode::OK, StatusCode::CONFLICT].contains(&response.status());
        parsed.filter(|_| fine).ok_or_else(|| self.unexpected(response))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.parse(&self.http.call(path, None, TIMEOUT).await?)
    }

    pub async fn put<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        self.parse(&self.http.call(path, Some(body.to_string().into()), TIMEOUT).await?)
    }

    /// The keys that start with `prefix`, and their index. With `after`, it waits a while for a higher index.
    pub async fn list(&self, prefix: &str, after: Option<u64>) -> Result<(Vec<Pair>, u64)> {
        let (query, patience) = match after {
            Some(index) => (format!("&index={}&wait={}s", index.max(1), WAIT.as_secs()), WAIT + TIMEOUT),
            None => (String::new(), TIMEOUT),
        };
        let response = self.http.call(&format!("kv/{prefix}?recurse{query}"), None, patience).await?;
        let index = response.headers().get("x-consul-index").and_then(|index| index.to_str().ok()?.parse().ok());
        let index = index.ok_or_else(|| self.unexpected(&response))?;
        Ok((if response.status() == StatusCode::NOT_FOUND { Vec::new() } else { self.parse(&response)? }, index))
    }

    /// All or nothing. Gives the keys that were read or written.
    pub async fn transact(&self, operations: Vec<Value>) -> Result<std::result::Result<Vec<Pair>, Rollback>> {
        let Transacted { results, errors } = self.put("txn", &Value::Array(operations)).await?;
        let errors = errors.unwrap_or_default();
        if let Some(denial) = errors.iter().find(|error| error.what.contains("Permission denied")) {
            return Err(self.denied(denial.what.as_bytes()));
        }
        Ok(match errors.into_iter().next() {
            Some(first) => Err(Rollback { what: self.http.access.scrub(first.what.as_bytes()), ..first }),
            None => Ok(results.into_iter().flatten().filter_map(|done| done.pair).collect()),
        })
    }

    /// For a transaction that has no conditions.
    pub async fn apply(&self, operations: Vec<Value>) -> Result<Vec<Pair>> {
        let refused = |rollback: Rollback| Fault::Other(format!("Consul refuses a change: {}", rollback.what));
        self.transact(operations).await?.map_err(refused)
    }
}
