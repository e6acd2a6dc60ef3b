//! The paths of the daemon's sockets and records, in the user's runtime directory.

use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub struct Paths {
    runtime: PathBuf,
}

impl Paths {
    /// `runtime` is the user's `XDG_RUNTIME_DIR`.
    pub fn new(runtime: impl Into<PathBuf>) -> Self {
        Self { runtime: runtime.into() }
    }

    pub fn from_env() -> Option<Self> {
        std::env::var_os("XDG_RUNTIME_DIR").filter(|dir| !dir.is_empty()).map(Self::new)
    }

    pub fn runtime(&self) -> &Path {
        &self.runtime
    }

    pub fn root(&self) -> PathBuf {
        self.runtime.join("bypassd")
    }

    /// The socket to which OCI runtimes send each container's seccomp listener.
    pub fn seccomp_socket(&self) -> PathBuf {
        self.root().join("seccomp.sock")
    }

    /// Where the plugin, the hook and the port helper reach the daemon.
    pub fn podman_socket(&self) -> PathBuf {
        self.root().join("podman.sock")
    }

    pub fn varlink_socket(&self) -> PathBuf {
        self.root().join("io.bypassd.Bypass")
    }

    pub fn records(&self) -> PathBuf {
        self.root().join("namespaces")
    }

    /// Where a port helper or a relay for `host_ports` takes requests. A socket's path has room for only a short name.
    pub fn helper_socket(&self, name: &str) -> PathBuf {
        self.root().join(format!("helpers/{name:.24}.sock"))
    }

    pub fn tunnel_socket(&self, node: &str) -> PathBuf {
        self.helper_socket(&format!("{node:.12}-tunnel"))
    }

    pub fn interceptor_socket(&self, network_id: &str) -> PathBuf {
        self.helper_socket(&format!("{network_id:.12}-intercept"))
    }

    /// The ports that a container's helper holds, for one that has to take its place.
    pub fn saved_ports(&self, owner: &str) -> PathBuf {
        self.root().join(format!("helpers/{owner}.json"))
    }

    /// A file of a policy that is in use. `id` is a network's or a container's.
    pub fn policy_file(&self, id: &str, extension: &str) -> PathBuf {
        self.root().join(format!("policies/{id}.{extension}"))
    }

    pub fn record(&self, owner: &str) -> PathBuf {
        self.records().join(format!("{owner}.json"))
    }
}
