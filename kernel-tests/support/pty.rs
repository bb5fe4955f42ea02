//! A pseudo-terminal that a test can write to and read from.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::{TEST_TIMEOUT, decode_lossy, is_readable};

pub struct Pty {
    leader: PtyMaster,
    output: Vec<u8>,
    /// The number of bytes of `output` that `read_until` has consumed.
    consumed_length: usize,
}

impl Pty {
    /// Opens a pseudo-terminal of 24 rows and 80 columns. Also returns the follower descriptor.
    pub fn open() -> (Pty, OwnedFd) {
        let leader = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&leader).and_then(|()| unlockpt(&leader)).unwrap();
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NOCTTY);
        let follower = options.open(ptsname_r(&leader).unwrap()).unwrap();
        let mut pty = Pty { leader, output: Vec::new(), consumed_length: 0 };
        pty.resize(24, 80);
        (pty, follower.into())
    }

    pub fn resize(&mut self, ws_row: u16, ws_col: u16) -> &mut Pty {
        tcsetwinsize(&self.leader, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        self
    }

    pub fn send_keys(&mut self, keys: &str) -> &mut Pty {
        self.leader.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Reads until `expected` is printed, and returns the output that precedes it.
    #[track_caller]
    pub fn read_until(&mut self, expected: &str) -> String {
        loop {
            let unread = &self.output[self.consumed_length..];
            if let Some(offset) =
                unread.windows(expected.len()).position(|window| window == expected.as_bytes())
            {
                self.consumed_length += offset + expected.len();
                return decode_lossy(&unread[..offset]);
            }
            let mut buffer = [0; 4096];
            match is_readable(&self.leader, TEST_TIMEOUT / 3).then(|| self.leader.read(&mut buffer))
            {
                Some(Ok(count @ 1..)) => self.output.extend(&buffer[..count]),
                _ => panic!(
                    "{expected:?} was not printed. Terminal output:\n{}",
                    decode_lossy(&self.output)
                ),
            }
        }
    }

    #[track_caller]
    pub fn expect(&mut self, expected: &str) -> &mut Pty {
        self.read_until(expected);
        self
    }
}
