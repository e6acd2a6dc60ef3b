//! What to do with a call, and why: plain values in, a verdict out, no I/O.

mod barrier;
pub mod options;
mod reason;
mod verdict;

pub use barrier::{Barrier, Rules};
pub use options::{Local, Loopback, Mode, Options, Pin};
pub use reason::{Reason, Unsealed, Unsupervised};
pub use verdict::*;
