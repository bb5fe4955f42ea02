//! The data in transit in one direction of a connection.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

const MEMORY_BYTES: usize = 32 << 10;
const PIPE_BYTES: usize = 512 << 10;
/// Maximum number of pipes in this process. Together they use a quarter of the default
/// `fs.pipe-user-pages-soft`, past which every new pipe of the user would be two pages.
const MAX_PIPE_COUNT: usize = 32;

static PIPE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Copies through memory, and switches to `splice(2)` for a bulk transfer.
#[derive(Default)]
pub(super) struct Buffer {
    /// Allocated by the first read.
    memory: Vec<u8>,
    /// The unsent bytes: a range of `memory`, or as many bytes in `pipe`.
    unsent: Range<usize>,
    pipe: Option<Pipe>,
}

impl Buffer {
    pub(super) fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Reads into the empty buffer. Returns the byte count, and the bytes unless they were spliced.
    pub(super) fn fill(
        &mut self,
        mut source: &TcpStream,
        may_splice: bool,
    ) -> io::Result<(usize, &[u8])> {
        if may_splice && self.pipe.is_none() && self.unsent.end == MEMORY_BYTES {
            self.pipe = Pipe::new();
        }
        self.unsent = 0..0;
        if let Some(pipe) = &self.pipe {
            match splice(source, None, &pipe.writer, None, PIPE_BYTES, SpliceFlags::NONBLOCK)? {
                // splice(2) also returns 0 at TCP urgent data, which only `read(2)` can skip.
                0 => self.pipe = None,
                count => {
                    self.unsent.end = count;
                    return Ok((count, &[]));
                }
            }
        }
        self.memory.resize(MEMORY_BYTES, 0);
        self.unsent.end = source.read(&mut self.memory)?;
        Ok((self.unsent.end, &self.memory[self.unsent.clone()]))
    }

    /// Writes some of the unsent bytes, and returns their count.
    pub(super) fn send(&mut self, mut sink: &TcpStream) -> io::Result<usize> {
        let count = match &self.pipe {
            Some(pipe) => {
                splice(&pipe.reader, None, sink, None, self.unsent.len(), SpliceFlags::NONBLOCK)?
            }
            None => sink.write(&self.memory[self.unsent.clone()])?,
        };
        self.unsent.start += count;
        Ok(count)
    }

    pub(super) fn discard(&mut self) {
        (self.unsent, self.pipe) = (0..0, None);
    }

    /// Whether it holds a pipe that another connection could use.
    pub(super) fn has_idle_pipe(&self) -> bool {
        self.pipe.is_some() && self.is_empty()
    }
}

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    fn new() -> Option<Pipe> {
        if PIPE_COUNT.load(Relaxed) >= MAX_PIPE_COUNT {
            return None;
        }
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        let pipe = Pipe { reader, writer };
        let is_within_limit = PIPE_COUNT.fetch_add(1, Relaxed) < MAX_PIPE_COUNT;
        (is_within_limit && fcntl_setpipe_size(&pipe.writer, PIPE_BYTES).is_ok()).then_some(pipe)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPE_COUNT.fetch_sub(1, Relaxed);
    }
}
