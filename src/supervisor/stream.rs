//! `splice`, `shutdown` and reads with `MSG_WAITALL`, which the kernel gets wrong on a socket that sockmap has joined.

use std::os::fd::AsFd;

use super::call::{Call, Kind, Reply};
use super::{Origin, Site};
use crate::local::sockmap::Hazard;
use crate::switched::Label;

impl Site {
    /// Whatever is wrong with the call's arguments is the kernel's to report.
    pub(super) fn guard_stream(&mut self, call: &Call) -> Reply {
        let hazard = match call.kind {
            Kind::Splice => Hazard::Splice,
            Kind::Shutdown => Hazard::Shutdown,
            // `socketcall` brings every read here.
            Kind::Receive { flags } if call.args[flags] & libc::MSG_WAITALL as u64 != 0 => Hazard::WaitAll,
            _ => return Reply::Continue,
        };
        let Ok((_, socket)) = self.tasks.socket(call, &self.events) else { return Reply::Continue };
        // A join whose answer came too late leaves the label of a plain pair.
        let is_pair = |label: Label| label.way.is_pair();
        if self.origin(&socket) != Origin::Switched || !self.label_of(&socket).is_some_and(is_pair) {
            return Reply::Continue;
        }
        match self.outbound.pairs.joiner.avoid(hazard, socket.as_fd()) {
            Ok(()) => Reply::Continue,
            Err(errno) => Reply::Fail(errno as i32),
        }
    }
}
