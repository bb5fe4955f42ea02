//! Timestamps, and how they compare with the kernel's inode timestamps.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, Timespec, clock_gettime};

use super::format::{Interval, Timestamp};

/// Inode timestamps come from the coarse clock, which lags by up to one tick at `HZ=100`.
const MAX_TICK: Duration = Duration::from_millis(10);

impl Timestamp {
    pub(super) fn now() -> Timestamp {
        Timestamp::read_clock(ClockId::Realtime)
    }

    fn read_clock(clock: ClockId) -> Timestamp {
        let time = clock_gettime(clock);
        Timestamp(time.tv_sec, time.tv_nsec as u32)
    }

    pub(super) fn saturating_add(self, duration: Duration) -> Timestamp {
        let nanoseconds = u64::from(self.1) + u64::from(duration.subsec_nanos());
        let seconds = duration.as_secs().saturating_add(nanoseconds / 1_000_000_000);
        Timestamp(self.0.saturating_add_unsigned(seconds), (nanoseconds % 1_000_000_000) as u32)
    }

    pub(super) fn to_timespec(self) -> Timespec {
        Timespec { tv_sec: self.0, tv_nsec: self.1.into() }
    }

    pub(super) fn to_system_time(self) -> SystemTime {
        let (epoch, seconds) = (SystemTime::UNIX_EPOCH, Duration::from_secs(self.0.unsigned_abs()));
        let whole =
            if self.0 < 0 { epoch.checked_sub(seconds) } else { epoch.checked_add(seconds) };
        whole
            .and_then(|time| time.checked_add(Duration::from_nanos(self.1.into())))
            .unwrap_or(epoch)
    }

    /// Sleeps until a change to an inode would get a ctime later than `self`.
    pub(super) fn wait_until_past(self) {
        for _ in 0..2 * MAX_TICK.as_millis() {
            if Timestamp::read_clock(ClockId::RealtimeCoarse) > self {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Interval {
    pub(super) fn starting_now() -> Interval {
        let now = Timestamp::now();
        Interval { start: now, end: now }
    }

    /// Whether an inode with this `ctime` can have been changed during the interval.
    pub(super) fn contains_ctime(&self, ctime: Timestamp) -> bool {
        ctime.saturating_add(MAX_TICK) >= self.start && ctime <= self.end
    }

    pub(super) fn overlaps(&self, other: &Interval) -> bool {
        self.start < other.end && other.start < self.end
    }
}
