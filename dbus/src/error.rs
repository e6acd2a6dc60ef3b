//! The errors that the daemon returns, over D-Bus and over varlink.

/// Each variant holds a message that can be shown to the user.
#[derive(Debug, zbus::DBusError)]
#[zbus(prefix = "io.bypassd.Bypass1.Error")]
pub enum Error {
    NoSuchNetwork(String),
    NoSuchContainer(String),
    InvalidArgument(String),
    AccessDenied(String),
    Failed(String),
    #[zbus(error)]
    ZBus(zbus::Error),
}
