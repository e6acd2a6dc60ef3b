//! A token bucket, which limits a rate and allows bursts.

use std::time::Instant;

#[derive(Clone, Copy, Debug)]
pub struct TokenBucket {
    burst: f64,
    per_second: f64,
    tokens: f64,
    filled_at: Option<Instant>,
}

impl TokenBucket {
    /// It starts full.
    pub const fn new(burst: u32, per_second: u32) -> Self {
        Self { burst: burst as f64, per_second: per_second as f64, tokens: burst as f64, filled_at: None }
    }

    pub fn has(&mut self, count: u32, now: Instant) -> bool {
        let passed = self.filled_at.replace(now).map(|before| now.saturating_duration_since(before));
        self.tokens = self.burst.min(self.tokens + passed.unwrap_or_default().as_secs_f64() * self.per_second);
        self.tokens >= count.into()
    }

    /// Takes `count` tokens, or all that are left. Gives whether there were enough.
    pub fn take(&mut self, count: u32, now: Instant) -> bool {
        let had = self.has(count, now);
        self.tokens = (self.tokens - f64::from(count)).max(0.0);
        had
    }

    /// Takes one token from each bucket, if all have one.
    pub fn take_one<const N: usize>(mut buckets: [&mut Self; N], now: Instant) -> bool {
        buckets.iter_mut().all(|bucket| bucket.has(1, now)) && buckets.into_iter().all(|bucket| bucket.take(1, now))
    }
}
