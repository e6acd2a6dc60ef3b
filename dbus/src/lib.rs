//! The public interface of bypassd. `docs/dbus.md` and `docs/varlink.md` explain it.
//!
//! The JSON form of these types is what varlink carries and `bypassctl --json` prints. It only ever gains fields.

mod error;
pub mod proxies;
mod types;
pub mod varlink;

pub use error::Error;
pub use types::*;

pub const BUS_NAME: &str = "io.bypassd.Bypass1";
pub const ROOT_PATH: &str = "/io/bypassd/Bypass1";
