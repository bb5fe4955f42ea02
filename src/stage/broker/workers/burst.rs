//! Detects a few threads that make trapped system calls in rapid succession.

use std::time::{Duration, Instant};

/// The number of notifications from which a burst is inferred.
const WINDOW_LENGTH: usize = 256;
/// A longer interval between notifications ends a burst. A preempted worker causes one too, so there
/// are few bursts on an overloaded host.
const MAX_INTERVAL: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(super) struct BurstDetector {
    last_time: Option<Instant>,
    /// The callers in the previous window, while the burst lasts.
    burst_tids: Vec<i32>,
    window_tids: Vec<i32>,
    window_length: usize,
}

impl BurstDetector {
    /// Records a notification from `tid`. A burst has at most `max_caller_count` callers.
    pub(super) fn record(&mut self, tid: i32, now: Instant, max_caller_count: usize) {
        let is_late = self.last_time.replace(now).is_none_or(|last| now - last > MAX_INTERVAL);
        let is_new = !self.window_tids.contains(&tid);
        if is_late || (is_new && self.window_tids.len() == max_caller_count) {
            return self.reset();
        }
        if !self.burst_tids.contains(&tid) {
            self.burst_tids.clear();
        }
        self.window_tids.extend(is_new.then_some(tid));
        self.window_length += 1;
        if self.window_length == WINDOW_LENGTH {
            (self.burst_tids, self.window_length) = (std::mem::take(&mut self.window_tids), 0);
        }
    }

    pub(super) fn reset(&mut self) {
        self.burst_tids.clear();
        self.window_tids.clear();
        self.window_length = 0;
    }

    /// The number of callers in the current burst, if there is one.
    pub(super) fn caller_count(&self) -> Option<usize> {
        Some(self.burst_tids.len()).filter(|&count| count > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_ends_with_a_pause_or_another_caller() {
        let (mut detector, mut now) = (BurstDetector::default(), Instant::now());
        let mut record = |tids: &[i32], count, interval| {
            for &tid in tids.iter().cycle().take(count) {
                now += interval;
                detector.record(tid, now, 2);
            }
            detector.caller_count()
        };
        let (long_count, short) = (2 * WINDOW_LENGTH, MAX_INTERVAL / 10);
        assert_eq!(record(&[1], WINDOW_LENGTH / 2, short), None);
        assert_eq!(record(&[1], long_count, short), Some(1));
        assert_eq!(record(&[2], 1, short), None);
        assert_eq!(record(&[1, 2], long_count, short), Some(2));
        assert_eq!(record(&[2], long_count, short), Some(1));
        assert_eq!(record(&[2], 1, MAX_INTERVAL * 2), None);
        assert_eq!(record(&[1, 2, 3], long_count, short), None);
    }
}
