//! The deadline for a client that sends or reads too slowly.

use std::time::Duration;

/// A client that stays below this is as good as stalled, and holds memory that others need.
const MIN_BYTES_PER_SECOND: f64 = (16 << 10) as f64;

/// Waiting for the client uses up its allowance, and moving bytes earns it back.
pub struct Pace {
    allowance: Duration,
    client_timeout: Duration,
}

impl Pace {
    pub fn new(client_timeout: Duration) -> Self {
        Self { allowance: client_timeout, client_timeout }
    }

    /// How long the next wait may last.
    pub fn allowance(&self) -> Duration {
        self.allowance
    }

    pub fn moved(&mut self, bytes: usize, waited: Duration) {
        let earned = Duration::from_secs_f64(bytes as f64 / MIN_BYTES_PER_SECOND);
        self.allowance = (self.allowance.saturating_sub(waited) + earned).min(self.client_timeout);
    }
}
