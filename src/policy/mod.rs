//! What to do with a call, and why: plain values in, a verdict out, no I/O.

pub mod options;
mod reason;

pub use options::{Loopback, Mode, Options};
pub use reason::{Reason, Unsupervised};
