//! Consul's address and credentials, from a network's `consul` option and the environment variables of Consul's own
//! tools. The plugin collects them, and the daemon saves and uses them.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use http::Uri;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

const MAX_FILE_BYTES: u64 = 4 << 20;

/// Text that no log may show.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// A file or directory that an environment variable names. Its last contents are kept in `copy`, because the file may
/// disappear, as from `/tmp`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CredentialFile {
    variable: String,
    path: PathBuf,
    copy: Option<Secret>,
}

fn read_file(path: &Path) -> io::Result<String> {
    if !fs::metadata(path).map(|found| found.is_file() && found.len() <= MAX_FILE_BYTES)? {
        return Err(io::Error::other("it is not a plain file of at most 4 MiB"));
    }
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

impl CredentialFile {
    fn read(&self) -> io::Result<String> {
        if self.variable != "CONSUL_CAPATH" {
            return read_file(&self.path);
        }
        let files = fs::read_dir(&self.path)?.flatten().flat_map(|entry| read_file(&entry.path()));
        Ok(files.collect::<std::collections::BTreeSet<_>>().into_iter().map(|text| text + "\n").collect())
    }

    fn refresh(&mut self) -> Result<(), String> {
        match self.read() {
            Ok(text) if !text.trim().is_empty() => self.copy = Some(Secret(text)),
            _ if self.copy.is_some() => {}
            Ok(_) => return Err(format!("{self} is empty; fill it, or unset the variable")),
            Err(error) => return Err(format!("cannot read {self}: {error}; correct or unset the variable")),
        }
        Ok(())
    }

    pub fn text(&self) -> &str {
        self.copy.as_ref().map_or("", |copy| &copy.0)
    }
}

impl fmt::Display for CredentialFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.variable, self.path.display())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Address {
    /// `path` is the prefix that a reverse proxy needs before `/v1`.
    Tcp {
        tls: bool,
        host: String,
        port: u16,
        path: String,
    },
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { tls, host, port, path } => {
                write!(f, "http{}://{host}:{port}{path}", if *tls { "s" } else { "" })
            }
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    #[serde(rename = "place")]
    pub address: Address,
    token: Option<Secret>,
    token_file: Option<CredentialFile>,
    /// `USER:PASSWORD`, for a proxy.
    pub basic: Option<Secret>,
    pub verify: bool,
    pub server_name: Option<String>,
    pub authorities: Vec<CredentialFile>,
    /// The client's certificate and key.
    pub identity: Option<[CredentialFile; 2]>,
}

#[derive(Default)]
struct Credentials {
    token: Option<Secret>,
    basic: Option<Secret>,
}

/// No error quotes `text`: a malformed URL can have a password anywhere.
fn parse_url(text: &str, tls: bool) -> Result<(Address, Credentials), &'static str> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let tls = match scheme.to_ascii_lowercase().as_str() {
        "http" => tls,
        "https" => true,
        "unix" if rest.starts_with('/') => return Ok((Address::Unix(rest.into()), Credentials::default())),
        _ => return Err("it starts with none of http://, https:// and unix:///"),
    };
    let decoded = |text| Secret(percent_decode_str(text).decode_utf8_lossy().into_owned());
    let (basic, rest) = rest.rsplit_once('@').map_or((None, rest), |(user, rest)| (Some(decoded(user)), rest));
    let uri: Uri = format!("http://{rest}").parse().map_err(|_| "its host, port or path is malformed")?;
    let authority = uri.authority().filter(|found| !found.host().is_empty()).ok_or("it has no host")?;
    let port = match &authority.as_str()[authority.host().len()..] {
        "" if tls => 8501,
        "" => 8500,
        _ => authority.port_u16().filter(|&port| port != 0).ok_or("its port is not a number from 1 to 65535")?,
    };
    let query = uri.query().filter(|query| !query.is_empty());
    let token = query.and_then(|query| query.strip_prefix("token=")).filter(|token| !token.contains('&'));
    if query.is_some() && token.is_none() {
        return Err("it has a query string");
    }
    let path = uri.path().trim_end_matches('/');
    let path = path.strip_suffix("/v1").or(path.strip_suffix("/ui")).unwrap_or(path).to_owned();
    let address = Address::Tcp { tls, host: authority.host().to_ascii_lowercase(), port, path };
    Ok((address, Credentials { token: token.map(decoded), basic }))
}

impl Access {
    /// `option` is the network's `consul` option, and `variable` reads the environment. No file is read yet.
    pub fn from_env(option: Option<&str>, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let variable = |name: &str| variable(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let flag = |name, default| match variable(name).map(|text| text.to_ascii_lowercase()).as_deref() {
            None => Ok(default),
            Some("1" | "t" | "true" | "yes" | "on") => Ok(true),
            Some("0" | "f" | "false" | "no" | "off") => Ok(false),
            Some(other) => Err(format!("{name} {other:?} is not one of true, false")),
        };
        let source = |name: &str| {
            let path = std::path::absolute(variable(name)?).ok()?;
            Some(CredentialFile { variable: name.to_owned(), path, copy: None })
        };
        let (origin, url) = match option {
            Some(url) => ("the consul option", url.to_owned()),
            None => ("CONSUL_HTTP_ADDR", variable("CONSUL_HTTP_ADDR").unwrap_or("127.0.0.1".into())),
        };
        let (address, credentials) = parse_url(&url, flag("CONSUL_HTTP_SSL", false)?)
            .map_err(|why| format!("{origin} is not a URL such as http://192.0.2.7:8500: {why}"))?;
        let identity = match ["CONSUL_CLIENT_CERT", "CONSUL_CLIENT_KEY"].map(source) {
            [Some(certificate), Some(key)] => Some([certificate, key]),
            [None, None] => None,
            _ => return Err("CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY go together; set both or neither".into()),
        };
        let tls = matches!(address, Address::Tcp { tls: true, .. });
        Ok(Self {
            address,
            token_file: source("CONSUL_HTTP_TOKEN_FILE").filter(|_| credentials.token.is_none()),
            token: credentials.token.or(variable("CONSUL_HTTP_TOKEN").map(Secret)),
            basic: credentials.basic.or(variable("CONSUL_HTTP_AUTH").map(Secret)),
            verify: flag("CONSUL_HTTP_SSL_VERIFY", true)?,
            server_name: variable("CONSUL_TLS_SERVER_NAME"),
            authorities: ["CONSUL_CACERT", "CONSUL_CAPATH"].into_iter().filter_map(source).filter(|_| tls).collect(),
            identity: identity.filter(|_| tls),
        })
    }

    /// Reads the files again, so that a renewed token or certificate takes effect.
    pub fn refresh(&mut self) -> Result<(), String> {
        let files = self.token_file.iter_mut().chain(&mut self.authorities).chain(self.identity.iter_mut().flatten());
        files.into_iter().try_for_each(CredentialFile::refresh)
    }

    /// The token file takes precedence over the variable, as in Consul's own tools.
    /// The same without credentials, if a container could reach that address: it is not on the host's loopback.
    pub fn for_a_container(&self) -> Option<Self> {
        let Address::Tcp { host, .. } = &self.address else { return None };
        let is_loopback = host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        let anonymous = Self { token: None, token_file: None, basic: None, identity: None, ..self.clone() };
        (!is_loopback && host != "localhost").then_some(anonymous)
    }

    pub fn token(&self) -> Option<&str> {
        self.token_file.as_ref().map(|file| file.text().trim()).or(self.token.as_ref().map(|token| token.0.as_str()))
    }

    /// Prepares a server's answer for the log: removes the token, the password and control characters, and shortens it.
    pub fn redact(&self, text: &[u8]) -> String {
        let password = self.basic.as_ref().and_then(|basic| basic.0.split_once(':')).map(|(_, password)| password);
        let secrets = [self.token(), password].into_iter().flatten().filter(|secret| !secret.is_empty());
        let text = secrets.fold(String::from_utf8_lossy(text).into_owned(), |text, secret| text.replace(secret, "…"));
        text.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn from_env(option: Option<&str>, variables: &[(&str, &str)]) -> Result<Access, String> {
        Access::from_env(option, |name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    #[test]
    fn a_url_is_taken_as_people_type_it() {
        for (typed, stored) in [
            ("consul.example", "http://consul.example:8500"),
            ("HTTPS://Consul.example/", "https://consul.example:8501"),
            ("http://[2001:db8::2]:80/ui/", "http://[2001:db8::2]:80"),
            ("http://me:p%40ss@proxy:8080/consul/v1?token=t", "http://proxy:8080/consul"),
            ("unix:///run/consul.sock", "unix:///run/consul.sock"),
        ] {
            assert_eq!(from_env(Some(typed), &[]).unwrap().address.to_string(), stored);
        }
        for wrong in ["ftp://host", "http://", "http://host:0", "http://host:99999", "host:port", "a b", "h?dc=1"] {
            assert!(from_env(Some(wrong), &[]).unwrap_err().contains("not a URL such as"), "{wrong}");
        }
    }

    #[test]
    fn the_option_wins_over_the_variables_and_they_over_the_default() {
        let variables = [("CONSUL_HTTP_ADDR", "agent:1"), ("CONSUL_HTTP_SSL", "True")];
        let address = |option, variables| from_env(option, variables).unwrap().address.to_string();
        assert_eq!(address(None, &[]), "http://127.0.0.1:8500");
        assert_eq!(address(None, &variables), "https://agent:1");
        assert_eq!(address(Some("server:2"), &variables[..1]), "http://server:2");
        assert!(from_env(None, &[("CONSUL_HTTP_SSL", "maybe")]).unwrap_err().contains("true, false"));
        assert!(from_env(None, &[("CONSUL_CLIENT_KEY", "key.pem")]).unwrap_err().contains("both or neither"));
    }

    #[test]
    fn a_token_file_is_read_anew_and_its_copy_outlives_it() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("token");
        let variables = [("CONSUL_HTTP_TOKEN_FILE", path.to_str().unwrap()), ("CONSUL_HTTP_TOKEN", "other")];
        let mut access = from_env(None, &variables).unwrap();
        assert!(access.refresh().unwrap_err().contains("cannot read CONSUL_HTTP_TOKEN_FILE"));
        for token in ["first", "second"] {
            fs::write(&path, format!("{token}\n")).unwrap();
            access.refresh().unwrap();
            assert_eq!(access.token(), Some(token));
        }
        fs::remove_file(&path).unwrap();
        access.refresh().unwrap();
        assert_eq!(access.redact(b"no token\nsecond here"), "no token … here");
    }

    proptest! {
        #[test]
        fn a_password_is_never_shown(before in "[a-z:/@?#% ]{0,6}", after in "[a-z:/@?#% ]{0,6}", host in "[a-z:/ ]{0,8}") {
            let url = format!("http://user:{before}hunter2{after}@{host}");
            let shown = format!("{:?}", from_env(Some(&url), &[("CONSUL_HTTP_TOKEN", "hunter2")]));
            prop_assert!(!shown.contains("hunter2"), "{shown}");
        }
    }
}
