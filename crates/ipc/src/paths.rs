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

    pub fn record(&self, owner: &str) -> PathBuf {
        self.records().join(format!("{owner}.json"))
    }
}
