//! Appending to a journal file that other threads and processes also append to.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use super::line::{self, ChainLink, MAX_LINE_BYTES, ParsedLine};
use super::sync::{DirectoryEntry, GroupCommit};
use super::{Event, Sink};
use crate::fork::ProcessLocal;
use crate::path::{Identity, Stat, proc_fd_path};

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// The bytes allocated past the end of the file for the `exit` events of running commands.
const RESERVED_SIZE: u64 = 16 << 10;
pub(super) const OPEN_FLAGS: OFlags =
    OFlags::RDWR.union(OFlags::APPEND).union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

pub(super) struct JournalFile {
    /// The descriptor that was opened by path, which may be a parent process's.
    pub original: Arc<File>,
    pub identity: Identity,
    writer: ProcessLocal<Writer>,
    entry: DirectoryEntry,
}

/// One process's open file description of the journal. `flock` would not exclude a forked child
/// that shared it.
struct Writer {
    file: Arc<File>,
    /// Serializes threads, which share one open file description and therefore one `flock`.
    thread_lock: Mutex<()>,
    group_commit: GroupCommit,
}

/// The state of the chain at the end of the file.
struct Tail {
    link: ChainLink,
    lacks_newline: bool,
    torn: Option<Event>,
}

impl JournalFile {
    pub(super) fn open(path: &Path) -> io::Result<JournalFile> {
        let flags = OPEN_FLAGS | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = match rustix::fs::open(path, flags, Mode::from_raw_mode(0o600)) {
            Err(Errno::LOOP) if path.is_symlink() => {
                return Err(io::Error::other("it is a symlink; specify its target instead"));
            }
            other => File::from(other?),
        };
        JournalFile::from_file(file, path)
    }

    pub(super) fn from_file(file: File, path: &Path) -> io::Result<JournalFile> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let entry = DirectoryEntry::new(&std::path::absolute(path)?, metadata.len() == 0);
        let (identity, original) = (Stat::of(&file)?.id, Arc::new(file));
        let writer = ProcessLocal::with_value(Writer::new(original.clone()));
        Ok(JournalFile { original, identity, writer, entry })
    }

    fn get_writer(&self) -> io::Result<&Writer> {
        self.writer.get_or_try_init(|_| {
            // A child that detaches from its parent may have closed every descriptor.
            if Stat::of(&self.original)?.id != self.identity {
                return Err(Errno::BADF.into());
            }
            let file =
                File::options().read(true).append(true).open(proc_fd_path(&self.original))?;
            Ok(Writer::new(Arc::new(file)))
        })
    }

    /// Returns the file's current real path, read from `/proc/self/fd`.
    pub(super) fn find_current_path(&self) -> Option<PathBuf> {
        crate::path::read_fd_path(&self.original).ok()
    }

    /// Makes all appended events durable.
    pub(super) fn sync(&self) -> io::Result<()> {
        let Writer { file, group_commit, .. } = self.get_writer()?;
        self.entry.sync(file)?;
        Ok(group_commit.commit(|| rustix::fs::fdatasync(file))?)
    }

    /// Runs `work` while a second thread syncs the directory entry, unless it is already synced.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(super) fn sync_entry_during<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.entry.is_synced() {
            return work();
        }
        std::thread::scope(|scope| {
            // If the thread does not start, `sync` does its work.
            let thread = std::thread::Builder::new();
            let _ = thread.spawn_scoped(scope, || self.entry.sync(&self.original));
            work()
        })
    }
}

impl Writer {
    fn new(file: Arc<File>) -> Writer {
        Writer { file, thread_lock: Mutex::default(), group_commit: GroupCommit::default() }
    }

    /// Allocates `length` bytes from `offset` without extending the file, where that is supported.
    fn reserve_space(&self, offset: u64, length: u64) -> io::Result<()> {
        match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, offset, length) {
            Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => Err(errno.into()),
            _ => Ok(()),
        }
    }

    fn lock(&self, start_time: Instant) -> io::Result<()> {
        loop {
            match self.file.try_lock() {
                Err(TryLockError::WouldBlock) if start_time.elapsed() < LOCK_TIMEOUT => {
                    std::thread::sleep(Duration::from_micros(100) + start_time.elapsed() / 256);
                }
                Err(TryLockError::WouldBlock) => {
                    let reason = format!("another process has held its lock for {LOCK_TIMEOUT:?}");
                    return Err(io::Error::new(io::ErrorKind::TimedOut, reason));
                }
                other => return Ok(other?),
            }
        }
    }

    fn append(&self, run: &str, events: &[Event]) -> io::Result<()> {
        let metadata = self.file.metadata()?;
        if metadata.nlink() == 0 {
            return Err(io::Error::other("it has been deleted"));
        }
        let size = metadata.len();
        let Tail { mut link, lacks_newline, torn } = self.read_tail(size)?;
        let mut buffer = Vec::with_capacity(events.len() * 320);
        buffer.extend(lacks_newline.then_some(b'\n'));
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        for event in torn.iter().chain(events) {
            line::write_line(&mut buffer, &mut link, &time, run, event)?;
        }
        // A command must not start, nor its denials use the last block, with no space for its `exit`.
        if events.iter().any(|event| matches!(event, Event::Exec { .. } | Event::Denied { .. })) {
            self.reserve_space(size, buffer.len() as u64 + RESERVED_SIZE)?;
        }
        if let Err(error) = (&*self.file).write_all(&buffer) {
            // A full disk causes a partial write. If truncating fails, the next writer sees a torn line.
            let _ = self.file.set_len(size);
            return Err(error);
        }
        Ok(())
    }

    /// Reads backward to the last complete line, so an append's cost is independent of `size`.
    fn read_tail(&self, size: u64) -> io::Result<Tail> {
        let invalid_tail_error =
            |reason| io::Error::other(format!("its last line {reason}; use another file"));
        let mut window_size = 256;
        'grow_window: loop {
            window_size = size.min(window_size * 4);
            if window_size > 4 * MAX_LINE_BYTES {
                return Err(invalid_tail_error("is too long".into()));
            }
            let mut text = vec![0; window_size as usize];
            self.file.read_exact_at(&mut text, size - window_size)?;
            let lacks_newline = text.last().is_some_and(|&last| last != b'\n');
            text.extend(lacks_newline.then_some(b'\n'));

            let (mut last_complete, mut torn_offset, mut last) =
                (ChainLink::default(), text.len(), None);
            for line in text.split_inclusive(|&byte| byte == b'\n').rev() {
                if line.len() == torn_offset && window_size < size {
                    continue 'grow_window;
                }
                let body = &line[..line.len() - 1];
                last.get_or_insert_with(|| line::hash_line(body));
                match line::parse_line(body).map_err(invalid_tail_error)? {
                    ParsedLine::Torn => torn_offset -= line.len(),
                    ParsedLine::Complete(header) => {
                        last_complete =
                            ChainLink { seq: header.seq + 1, prev: line::hash_line(body) };
                        break;
                    }
                }
            }
            if torn_offset == 0 && text.first() == Some(&0) {
                return Err(invalid_tail_error(line::NOT_A_JOURNAL_LINE.into()));
            }
            let torn = (torn_offset < text.len()).then(|| Event::Torn {
                after: hex::encode(last_complete.prev),
                sha256: hex::encode(line::hash_line(&text[torn_offset..])),
            });
            return Ok(Tail {
                link: ChainLink { prev: last.unwrap_or_default(), ..last_complete },
                lacks_newline,
                torn,
            });
        }
    }
}

impl Sink for JournalFile {
    fn record(&self, run: &str, events: &[Event]) -> io::Result<()> {
        // The timeout includes the wait for `thread_lock`, so queued threads do not accumulate timeouts.
        let start_time = Instant::now();
        let writer = self.get_writer()?;
        let _thread_guard = writer.thread_lock.lock().unwrap_or_else(PoisonError::into_inner);
        writer.lock(start_time)?;
        let appended = writer.append(run, events);
        appended.and(writer.file.unlock())
    }
}
