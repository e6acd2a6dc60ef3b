//! The errors of both interfaces.

/// Each holds a message for people.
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
