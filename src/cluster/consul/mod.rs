//! A client for the part of Consul's HTTP API that a node uses: keys, transactions and the catalog.

mod connector;
mod http;
pub(crate) mod store;
mod tls;

use std::net::IpAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bypassd_ipc::consul::Access;
use hyper::body::Bytes;
use hyper::{Response, StatusCode};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::error::{Error, Result};
use http::Http;

const TIMEOUT: Duration = Duration::from_secs(8);
/// How long a blocking query waits. Consul adds up to a sixteenth, and version 1.22.4 cuts off any request after 30 s.
const WAIT: Duration = Duration::from_secs(25);
/// The most operations in one transaction. Newer servers take 128.
pub(crate) const MAX_OPERATIONS: usize = 64;

/// A key and its value.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Entry {
    pub(crate) key: String,
    #[serde(deserialize_with = "decode")]
    pub(crate) value: Vec<u8>,
    pub(crate) flags: u64,
    pub(crate) modify_index: u64,
}

fn decode<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(Option::<String>::deserialize(deserializer)?.unwrap_or_default()).map_err(de::Error::custom)
}

/// Operations on keys, for [`Consul::transact`].
pub(crate) mod kv {
    use super::{BASE64_STANDARD, Engine, Value, json};

    /// With an index, writes only if the key was last changed at that index. 0 means that the key must not exist.
    pub(crate) fn set(key: &str, value: &[u8], flags: u64, index: Option<u64>) -> Value {
        let (verb, value) = (index.map_or("set", |_| "cas"), BASE64_STANDARD.encode(value));
        json!({"KV": {"Verb": verb, "Key": key, "Value": value, "Flags": flags, "Index": index.unwrap_or(0)}})
    }

    /// An operation that takes only a key: `get-tree`, `delete` or `delete-tree`.
    pub(crate) fn on_key(verb: &str, key: &str) -> Value {
        json!({"KV": {"Verb": verb, "Key": key}})
    }

    pub(crate) fn check_index(key: &str, index: u64) -> Value {
        json!({"KV": {"Verb": "check-index", "Key": key, "Index": index}})
    }
}

/// The operation that has rolled a transaction back.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Rollback {
    pub(crate) op_index: usize,
    pub(crate) what: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TxnResponse {
    results: Option<Vec<TxnResult>>,
    errors: Option<Vec<Rollback>>,
}

#[derive(Deserialize)]
struct TxnResult {
    #[serde(rename = "KV")]
    entry: Option<Entry>,
}

pub(crate) struct Consul {
    access: Access,
    http: Http,
    /// The ACL rules that a token needs, for the error message.
    required_acl: String,
}

impl Consul {
    pub(crate) fn new(access: Access, required_acl: String) -> Result<Self> {
        Ok(Self { http: Http::new(&access)?, access, required_acl })
    }

    /// The address from which this host reaches Consul.
    pub(crate) fn source(&self) -> Option<IpAddr> {
        self.http.source()
    }

    fn denied(&self, body: &[u8]) -> Error {
        let Self { access, required_acl, .. } = self;
        let whom = if access.token().is_some() { "the token" } else { "a request with no token" };
        Error::Denied(format!(
            "Consul at {} refuses {whom} ({}); CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE must give one that may \
             write {required_acl}",
            access.address,
            access.redact(body)
        ))
    }

    fn unexpected(&self, response: &Response<Bytes>) -> Error {
        let (access, status) = (&self.access, response.status());
        let (address, body) = (&access.address, access.redact(response.body()));
        match status.as_u16() {
            401 => Error::Denied(format!("{address} wants a password; set CONSUL_HTTP_AUTH to USER:PASSWORD")),
            403 => self.denied(response.body()),
            // An agent passes on its server's refusal as an error of its own.
            500 if body.contains("ACL not found") || body.contains("Permission denied") => self.denied(response.body()),
            400 if body.contains("HTTPS") => Error::Unreachable(format!("Consul at {address} wants TLS; use https://")),
            400 | 413 | 429 | 500.. => {
                Error::Unreachable(format!("Consul at {address} answers {status} ({body}); see its log"))
            }
            _ => Error::Unreachable(format!(
                "what answers at {address} ({status}) is not Consul's HTTP API; check the URL, whose port is usually \
                 8500"
            )),
        }
    }

    fn parse<T: DeserializeOwned>(&self, response: &Response<Bytes>) -> Result<T> {
        let parsed = serde_json::from_slice(response.body()).ok();
        let expected = [StatusCode::OK, StatusCode::CONFLICT].contains(&response.status());
        parsed.filter(|_| expected).ok_or_else(|| self.unexpected(response))
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.parse(&self.http.call(path, None, TIMEOUT).await?)
    }

    pub(crate) async fn put<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        self.parse(&self.http.call(path, Some(body.to_string().into()), TIMEOUT).await?)
    }

    /// The keys that start with `prefix`, and their index. With `after`, blocks up to [`WAIT`] for a higher index.
    pub(crate) async fn list(&self, prefix: &str, after: Option<u64>) -> Result<(Vec<Entry>, u64)> {
        let (query, time_limit) = match after {
            Some(index) => (format!("&index={}&wait={}s", index.max(1), WAIT.as_secs()), WAIT + TIMEOUT),
            None => (String::new(), TIMEOUT),
        };
        let response = self.http.call(&format!("kv/{prefix}?recurse{query}"), None, time_limit).await?;
        let index = response.headers().get("x-consul-index").and_then(|index| index.to_str().ok()?.parse().ok());
        let index = index.ok_or_else(|| self.unexpected(&response))?;
        Ok((if response.status() == StatusCode::NOT_FOUND { Vec::new() } else { self.parse(&response)? }, index))
    }

    /// Runs all of the operations or none. Gives the keys that were read or written, or the operation that failed.
    pub(crate) async fn transact(&self, operations: Vec<Value>) -> Result<std::result::Result<Vec<Entry>, Rollback>> {
        let TxnResponse { results, errors } = self.put("txn", &Value::Array(operations)).await?;
        let errors = errors.unwrap_or_default();
        if let Some(denial) = errors.iter().find(|error| error.what.contains("Permission denied")) {
            return Err(self.denied(denial.what.as_bytes()));
        }
        Ok(match errors.into_iter().next() {
            Some(first) => Err(Rollback { what: self.access.redact(first.what.as_bytes()), ..first }),
            None => Ok(results.into_iter().flatten().filter_map(|result| result.entry).collect()),
        })
    }

    /// Runs a transaction that has no conditions, so that a rollback is an error.
    pub(crate) async fn apply(&self, operations: Vec<Value>) -> Result<Vec<Entry>> {
        let refused = |rollback: Rollback| Error::Other(format!("Consul refuses a change: {}", rollback.what));
        self.transact(operations).await?.map_err(refused)
    }
}
