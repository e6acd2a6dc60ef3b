//! A rate limit for the warnings that other programs can cause as often as they like.

use std::fmt::Arguments;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bypassd_sys::lock;
use tracing::warn;

const MAX_PER_MINUTE: u32 = 10;

/// When the current minute began, and how many warnings it has had. Clones share the limit.
#[derive(Clone)]
pub(crate) struct Warnings(Arc<Mutex<(Instant, u32)>>);

impl Default for Warnings {
    fn default() -> Self {
        Self(Arc::new(Mutex::new((Instant::now(), 0))))
    }
}

impl Warnings {
    pub(crate) fn log(&self, text: Arguments<'_>) {
        let (since, count) = &mut *lock(&self.0);
        if since.elapsed().as_secs() >= 60 {
            (*since, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
        match *count {
            ..MAX_PER_MINUTE => warn!("{text}"),
            MAX_PER_MINUTE => warn!("{text} (no more of these are logged this minute)"),
            _ => {}
        }
    }
}
