//! Reads Podman's SQLite database. Its schema is private, so whatever does not fit counts as unknown.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::conf::Conf;
use super::process;

/// How long another Podman's transaction may hold us up.
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Database(Connection);

impl Database {
    /// Opens the database of the Podman that runs us. There is none under the old BoltDB backend.
    pub(crate) fn find() -> Option<Self> {
        let configured = || Some(Conf::load().static_dir().or_else(super::storage_root)?.join("db.sql"));
        Self::open(&process::open_file("db.sql").or_else(configured)?)
    }

    fn open(path: &Path) -> Option<Self> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags).ok()?;
        connection.busy_timeout(TIMEOUT).ok()?;
        Some(Self(connection))
    }

    pub(crate) fn container(&self, id: &str) -> Option<Container> {
        let query = "SELECT CAST(JSON AS BLOB) FROM ContainerConfig WHERE ID = ?";
        Container::parse(&self.0.query_row(query, [id], |row| row.get::<_, Vec<u8>>(0)).ok()?)
    }

    fn path(&self, query: &str) -> Option<PathBuf> {
        self.0.query_row(query, [], |row| row.get::<_, String>(0)).ok().map(PathBuf::from)
    }

    pub(crate) fn storage_root(&self) -> Option<PathBuf> {
        self.path("SELECT GraphRoot FROM DBConfig")
    }

    pub(crate) fn run_root(&self) -> Option<PathBuf> {
        self.path("SELECT RunRoot FROM DBConfig")
    }
}

/// A container as it was created, with its networks as they are now.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    /// The name or the path of its OCI runtime.
    pub(crate) runtime: String,
    pub(crate) dns_server: Vec<IpAddr>,
    pub new_port_mappings: Vec<PortMapping>,
    network_mode: String,
    /// The networks, up to Podman 5.
    new_networks: BTreeMap<String, IgnoredAny>,
    /// The networks, from Podman 6 on.
    ordered_networks: Vec<Named>,
    pub(crate) spec: Spec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Spec {
    pub(crate) annotations: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize)]
struct Named {
    name: String,
}

impl Container {
    pub fn parse(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }

    /// The names of the networks that netavark sets up for it.
    pub fn networks(&self) -> Vec<&str> {
        match (self.network_mode.as_str(), self.ordered_networks.is_empty()) {
            ("bridge", true) => self.new_networks.keys().map(String::as_str).collect(),
            ("bridge", false) => self.ordered_networks.iter().map(|network| network.name.as_str()).collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PortMapping {
    /// One protocol, or several with commas between them.
    protocol: String,
}

impl PortMapping {
    pub fn is_tcp(&self) -> bool {
        self.protocol.is_empty() || self.protocol.split(',').any(|protocol| protocol == "tcp")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn database(statements: &str) -> (tempfile::TempDir, Database) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db.sql");
        Connection::open(&path).unwrap().execute_batch(statements).unwrap();
        (dir, Database::open(&path).unwrap())
    }

    #[test]
    fn a_container_is_read_in_the_layouts_of_podman_5_and_6() {
        let (_dir, database) = database(
            r#"CREATE TABLE ContainerConfig(ID, JSON);
            INSERT INTO ContainerConfig VALUES
            ('five', '{"networkMode": "bridge", "newNetworks": {"a": {}}, "dnsServer": ["192.0.2.1"]}'),
            ('six', '{"networkMode": "bridge", "orderedNetworks": [{"name": "b"}, {"name": "a"}]}'),
            ('pasta', '{"networkMode": "pasta", "newNetworks": {"a": {}}}')"#,
        );
        let five = database.container("five").unwrap();
        assert_eq!((five.networks(), &five.dns_server[..]), (vec!["a"], &[IpAddr::from([192, 0, 2, 1])][..]));
        assert_eq!(database.container("six").unwrap().networks(), ["b", "a"]);
        assert!(database.container("pasta").unwrap().networks().is_empty());
        assert!(database.container("gone").is_none());
    }

    #[test]
    fn another_schema_tells_nothing() {
        let (_dir, database) = database("CREATE TABLE Containers(ID)");
        assert!(database.container("five").is_none());
        assert!(database.storage_root().is_none());
    }
}
