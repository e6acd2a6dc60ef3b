//! Kernel interfaces, one thin function for each call. The only place with `unsafe`.
#![allow(unsafe_code)]

pub mod passing;
pub mod unsent;

use std::io;

/// Turns the C convention of -1 and `errno` into a `Result`.
fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}
