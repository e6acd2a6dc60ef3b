//! SELinux labels of threads, and of the sockets that they make.

use std::cell::RefCell;
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use socket2::{Domain, Socket, Type};

use crate::fork;
use crate::process::Tid;

pub(super) const OWN_LABEL: &str = "/proc/thread-self/attr/current";

thread_local! {
    /// `None` in a new thread, which has inherited its parent's.
    static SOCKET_LABEL: RefCell<Option<Option<String>>> = const { RefCell::new(None) };
}

pub fn is_enabled() -> bool {
    static ENABLED: OnceLock<bool> = OnceLock::new();
    // A kernel with no policy loaded calls every process "kernel".
    let has_policy = || fs::read_to_string(OWN_LABEL).is_ok_and(|label| label.contains(':'));
    *ENABLED.get_or_init(|| Path::new("/sys/fs/selinux/enforce").exists() && has_policy())
}

/// `None` without SELinux.
pub(crate) fn label_of(tid: Tid) -> io::Result<Option<String>> {
    let read = || fs::read_to_string(format!("/proc/{}/attr/current", tid.0));
    is_enabled().then(|| read().map(|label| label.trim_end_matches(['\0', '\n']).to_owned())).transpose()
}

/// Gives the label to every socket that this thread, or a child that it starts, makes from now on. With none,
/// they get the thread's own again.
pub fn make_sockets_as(label: Option<&str>) -> io::Result<()> {
    fs::write("/proc/thread-self/attr/sockcreate", label.unwrap_or("\n"))?;
    SOCKET_LABEL.set(Some(label.map(String::from)));
    Ok(())
}

/// Whether that is the label which this thread has last given to [`make_sockets_as`].
pub fn makes_sockets_as(label: Option<&str>) -> bool {
    SOCKET_LABEL.with_borrow(|last| last.as_ref().is_some_and(|last| last.as_deref() == label))
}

/// What the policy lets this process do for a container.
#[derive(Clone, Copy, Debug)]
pub struct Rights {
    pub label_sockets: bool,
    /// A child can take on the container's label.
    pub act_as: bool,
}

impl Rights {
    pub const ALL: Self = Self { label_sockets: true, act_as: true };
}

/// Tries each right out.
pub fn rights_to(label: &str) -> Rights {
    if !is_enabled() {
        return Rights::ALL;
    }
    let make_socket = || {
        make_sockets_as(Some(label)).and_then(|()| Socket::new(Domain::IPV4, Type::STREAM, None)?.set_keepalive(true))
    };
    Rights {
        label_sockets: fork::run_in_child(make_socket).is_ok(),
        act_as: fork::run_in_child(|| fs::write(OWN_LABEL, label)).is_ok(),
    }
}
