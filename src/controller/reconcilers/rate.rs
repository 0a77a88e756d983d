//! A token bucket.

use std::time::Instant;

/// An unused allowance is kept for this long, which is as long as a quiet cluster goes without a pass.
const BURST_SECONDS: f64 = 5.0;

pub struct RateLimit {
    per_second: f64,
    tokens: f64,
    refilled: Instant,
}

impl RateLimit {
    pub fn new(per_second: f64, now: Instant) -> Self {
        Self {
            per_second,
            tokens: per_second * BURST_SECONDS,
            refilled: now,
        }
    }

    /// Once a pass, so that each pass comes to an end.
    pub fn refill(&mut self, now: Instant) {
        let earned = self.per_second * now.duration_since(self.refilled).as_secs_f64();
        self.tokens = (self.tokens + earned).min(self.per_second * BURST_SECONDS);
        self.refilled = now;
    }

    pub fn take(&mut self) -> bool {
        let has_one = self.tokens >= 1.0;
        if has_one {
            self.tokens -= 1.0;
        }
        has_one
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_allows_a_burst_and_then_its_rate() {
        let start = Instant::now();
        let mut limit = RateLimit::new(10.0, start);
        let allowed = [0, 500, 550, 600_000].map(|millis| {
            limit.refill(start + Duration::from_millis(millis));
            (0..1000).filter(|_| limit.take()).count()
        });
        assert_eq!(allowed, [50, 5, 0, 50]);
    }
}
