//! When a failed request is tried again.

use std::time::Duration;

use reqwest::StatusCode;

use super::remote::Failure;

const FIRST_WAIT: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(15);

/// The longest wait with no progress. The hub's rate limits start afresh every five minutes.
const MAX_TOTAL_WAIT: Duration = Duration::from_secs(15 * 60);

/// Failures in a row after which the hub counts as out of reach, in about two seconds.
pub const FIRST_CONTACT_RETRIES: u32 = 3;

/// The same limit once the hub has answered, which takes about a minute.
pub const MAX_RETRIES: u32 = 9;

pub struct Backoff {
    max_connection_failures: u32,
    failures: u32,
    waited: Duration,
}

impl Backoff {
    pub fn new(max_connection_failures: u32) -> Self {
        Self { max_connection_failures, failures: 0, waited: Duration::ZERO }
    }

    /// Logs and returns how long to wait, or else gives the failure back.
    pub fn after(&mut self, failure: Failure, file: &str) -> Result<Duration, Failure> {
        let backoff = (FIRST_WAIT * (1 << self.failures.min(16))).min(MAX_BACKOFF);
        let wait = match failure {
            Failure::Connection(_) if self.failures < self.max_connection_failures => backoff,
            Failure::Busy { status: StatusCode::TOO_MANY_REQUESTS, wait } => {
                wait.unwrap_or_default().max(backoff)
            }
            Failure::Busy { wait, .. } if self.failures < MAX_RETRIES => wait.unwrap_or(backoff),
            _ => return Err(failure),
        };
        if self.waited + wait > MAX_TOTAL_WAIT {
            let [wait, limit] = [wait, MAX_TOTAL_WAIT].map(|time| time.as_secs());
            return Err(Failure::Fatal(format!(
                "{failure}, and a wait of {wait} s more would pass the limit of {limit} s"
            )));
        }
        self.failures += 1;
        self.waited += wait;
        tracing::warn!(file, "{failure}; trying again in {} s", wait.as_secs_f64());
        Ok(wait)
    }
}
