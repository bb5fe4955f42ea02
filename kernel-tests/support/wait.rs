//! Waiting with a timeout.

use std::io::Read;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::decode_lossy;

/// The time after which a test considers an operation hung.
pub const TEST_TIMEOUT: Duration = Duration::from_mins(1);

/// Polls `condition` until it is true. Panics after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TEST_TIMEOUT, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn is_readable(fd: impl AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap();
    let wait = || poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout));
    rustix::io::retry_on_intr(wait).unwrap() > 0
}

/// Reads one line and returns it without the newline. At EOF, returns the remaining bytes.
#[track_caller]
pub fn read_line(reader: &mut (impl Read + AsFd)) -> String {
    let (mut line, mut byte) = (Vec::new(), [0]);
    loop {
        assert!(
            is_readable(&*reader, TEST_TIMEOUT),
            "timed out reading a line; received {:?}",
            decode_lossy(&line)
        );
        if reader.read(&mut byte).unwrap() == 0 || byte == *b"\n" {
            return decode_lossy(&line);
        }
        line.extend(byte);
    }
}
