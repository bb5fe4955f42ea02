//! The files of one checkpoint: its log, its copies and its hard links.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, ioctl_ficlone, linkat};

use super::content::Content;
use super::format::{
    ContentCopy, DATA_FILE, Header, LOG_FILE, MAGIC, OBJECT_DIRECTORY, ObjectIndex, Record,
    append_frame, check_magic, corruption_error, read_frame,
};
use super::history::{History, ObjectEntries};
use super::inode::Inode;
use super::tree::Tree;
use crate::path::proc_fd_path;

/// Below this size, appending to `data` is cheaper than creating a file for a reflink.
const MIN_REFLINK_SIZE: u64 = 64 << 10;

/// Only the holder of the checkpoint's lock may call the methods that write.
#[derive(Debug)]
pub(super) struct Archive {
    pub directory: PathBuf,
    pub history: History,
    /// The length of the log's valid frames.
    pub log_length: u64,
    /// Frames that `history` includes and the log does not yet.
    pending_frames: Vec<u8>,
    log: Option<File>,
    data: Option<File>,
}

pub(super) fn create_private_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn open_log(directory: &Path) -> io::Result<(BufReader<File>, Header, u64)> {
    let mut reader = BufReader::new(File::open(directory.join(LOG_FILE))?);
    check_magic(&mut reader)?;
    match read_frame(&mut reader)? {
        Some((Record::Header(header), length)) => Ok((reader, header, MAGIC.len() as u64 + length)),
        _ => Err(corruption_error("the log has no header")),
    }
}

pub(super) fn read_header(directory: &Path) -> io::Result<Header> {
    open_log(directory).map(|(_, header, _)| header)
}

impl Archive {
    /// Creates the files of an empty checkpoint in `directory`.
    pub(super) fn create_files(directory: &Path, header: Header) -> io::Result<()> {
        let mut frames = MAGIC.to_vec();
        append_frame(&mut frames, &Record::Header(header))?;
        create_private_file(&directory.join(LOG_FILE))?.write_all_at(&frames, 0)?;
        create_private_file(&directory.join(DATA_FILE))?;
        fs::create_dir(directory.join(OBJECT_DIRECTORY))
    }

    /// Replays the log up to its torn tail, which must not start before `synced_log_length`.
    pub(super) fn load(directory: &Path, synced_log_length: u64) -> io::Result<Archive> {
        let (mut reader, header, mut log_length) = open_log(directory)?;
        let mut history = History::default();
        history.header = header;
        while let Some((record, length)) = read_frame(&mut reader)? {
            history.apply(record)?;
            log_length += length;
        }
        if log_length < synced_log_length {
            return Err(corruption_error(format_args!("the log is invalid at byte {log_length}")));
        }
        let (directory, pending_frames) = (directory.into(), Vec::new());
        Ok(Archive { directory, history, log_length, pending_frames, log: None, data: None })
    }

    /// Applies `record`, and queues it for `flush`. Returns its size.
    pub(super) fn append(&mut self, record: Record) -> io::Result<u64> {
        let start = self.pending_frames.len();
        append_frame(&mut self.pending_frames, &record)?;
        self.history.apply(record).inspect_err(|_| self.pending_frames.truncate(start))?;
        Ok((self.pending_frames.len() - start) as u64)
    }

    pub(super) fn pending_size(&self) -> usize {
        self.pending_frames.len()
    }

    /// Writes the queued records. After a failure they stay queued, so that no later change can
    /// rely on a record that the log lacks.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        if self.pending_frames.is_empty() {
            return Ok(());
        }
        let log = match &mut self.log {
            Some(log) => log,
            closed => {
                let log = File::options().write(true).open(self.directory.join(LOG_FILE))?;
                // Drops a torn tail.
                log.set_len(self.log_length)?;
                closed.insert(log)
            }
        };
        if let Err(error) = log.write_all_at(&self.pending_frames, self.log_length) {
            let _ = log.set_len(self.log_length);
            return Err(error);
        }
        self.log_length += self.pending_frames.len() as u64;
        self.pending_frames.clear();
        Ok(())
    }

    /// The path of the store's hard link to an object, if it has one.
    pub(super) fn link_path(&self, index: ObjectIndex) -> PathBuf {
        self.directory.join(format!("{OBJECT_DIRECTORY}/{index}.link"))
    }

    fn clone_path(&self, index: ObjectIndex) -> PathBuf {
        self.directory.join(format!("{OBJECT_DIRECTORY}/{index}.clone"))
    }

    pub(super) fn mark_altered(&mut self, index: ObjectIndex) -> io::Result<()> {
        if !self.history.object(index).is_altered {
            self.append(Record::Altered(index))?;
        }
        Ok(())
    }

    /// Saves a regular file's contents, unless they are saved already.
    pub(super) fn save_copy(&mut self, index: ObjectIndex, inode: &Inode) -> io::Result<()> {
        self.mark_altered(index)?;
        if !inode.state.is_file() || self.history.object(index).copy.is_some() {
            return Ok(());
        }
        // Opening an unreadable file changes its mode temporarily, so the mode is logged first.
        self.flush()?;
        let content = Content::of_inode(inode)?;
        let copy = match self.try_reflink(index, &content) {
            Some(copy) => copy,
            None => self.append_data(&content)?,
        };
        self.append(Record::Content(index, copy)).map(drop)
    }

    fn try_reflink(&self, index: ObjectIndex, content: &Content) -> Option<ContentCopy> {
        let path = (content.length >= MIN_REFLINK_SIZE).then(|| self.clone_path(index))?;
        let clone = create_private_file(&path).ok()?;
        let result = ioctl_ficlone(&clone, &content.file).map_err(io::Error::from);
        let metadata = result.and_then(|()| clone.metadata());
        let metadata = metadata.inspect_err(|_| drop(fs::remove_file(&path))).ok()?;
        Some(ContentCopy::Cloned { length: metadata.len() })
    }

    fn append_data(&mut self, content: &Content) -> io::Result<ContentCopy> {
        let data = match &mut self.data {
            Some(data) => data,
            closed => {
                closed.insert(File::options().write(true).open(self.directory.join(DATA_FILE))?)
            }
        };
        let offset = data.metadata()?.len();
        let checksum =
            content.append_to(data, offset).inspect_err(|_| drop(data.set_len(offset)))?;
        Ok(ContentCopy::Packed { offset, length: content.length, checksum })
    }

    /// Saves a non-directory that is about to lose a directory entry: by hard link if possible,
    /// and otherwise by copy. Returns whether the store now has a hard link to it.
    pub(super) fn save_inode(&mut self, index: ObjectIndex, inode: &Inode) -> io::Result<bool> {
        if self.history.object(index).copy.is_some() && inode.state.link_count <= 1 {
            return Ok(false);
        }
        self.flush()?;
        let (source, link) = (proc_fd_path(&inode.handle), self.link_path(index));
        match linkat(CWD, source, CWD, link, AtFlags::SYMLINK_FOLLOW) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => Ok(true),
            // `linkat` fails across mounts, under `fs.protected_hardlinks`, and on a filesystem
            // without hard links.
            Err(_) => self.save_copy(index, inode).map(|()| false),
        }
    }

    pub(super) fn remove_link(&self, index: ObjectIndex) -> io::Result<bool> {
        match fs::remove_file(self.link_path(index)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// The size of the log, the copies and the hard-linked files, excluding holes.
    pub(super) fn measure_size(&self) -> io::Result<u64> {
        let stored_size = |metadata: fs::Metadata| metadata.len().min(metadata.blocks() * 512);
        let mut size = self.log_length + stored_size(fs::metadata(self.directory.join(DATA_FILE))?);
        for entry in fs::read_dir(self.directory.join(OBJECT_DIRECTORY))? {
            size += stored_size(entry?.metadata()?);
        }
        Ok(size)
    }

    pub(super) fn open_copy(&self, index: ObjectIndex) -> io::Result<Option<Content>> {
        let (path, offset, length) = match self.history.object(index).copy {
            None => return Ok(None),
            Some(ContentCopy::Cloned { length }) => (self.clone_path(index), 0, length),
            Some(ContentCopy::Packed { offset, length, .. }) => {
                (self.directory.join(DATA_FILE), offset, length)
            }
        };
        let file = File::open(path)?;
        match offset.checked_add(length) {
            Some(end) if end <= file.metadata()?.len() => {
                Ok(Some(Content { file, offset, length }))
            }
            _ => Err(corruption_error("a saved copy is truncated")),
        }
    }

    /// Fails if the object has a copy that is incomplete, as after a power failure.
    pub(super) fn verify_copy(&self, index: ObjectIndex) -> io::Result<()> {
        match (self.open_copy(index)?, self.history.object(index).copy) {
            (Some(content), Some(ContentCopy::Packed { checksum, .. }))
                if content.compute_checksum()? != checksum =>
            {
                Err(corruption_error("a saved copy does not match its checksum"))
            }
            _ => Ok(()),
        }
    }

    /// A regular file's original contents: its copy, or else the unmodified inode itself.
    pub(super) fn open_original(
        &self,
        tree: &mut Tree,
        index: ObjectIndex,
        entries: &ObjectEntries,
    ) -> io::Result<Option<Content>> {
        if let Some(copy) = self.open_copy(index)? {
            return Ok(Some(copy));
        }
        let (link, original) = (self.link_path(index), &self.history.object(index).state);
        let entries = entries.after.iter().chain(&entries.before);
        let paths = entries.map(|&entry| &*self.history.entry(entry).path);
        for path in [&*link].into_iter().chain(paths) {
            if let Some(inode) = tree.find_inode(path)?
                && inode.state.is_file()
                && inode.state.size == original.size
                && (inode.state.is_same_inode(original) || inode.state.mtime == original.mtime)
            {
                return Content::of_inode(&inode).map(Some);
            }
        }
        Ok(None)
    }
}

/// Makes the checkpoint in `directory` durable. The log is synced after the files that it refers
/// to.
pub(super) fn sync_files(directory: &Path) -> io::Result<()> {
    // Syncing `objects` persists a reflink's directory entry, but not its extents.
    for entry in fs::read_dir(directory.join(OBJECT_DIRECTORY))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "clone") {
            File::open(path)?.sync_all()?;
        }
    }
    let paths = [DATA_FILE, OBJECT_DIRECTORY, LOG_FILE, ".", ".."].map(|name| directory.join(name));
    paths.iter().try_for_each(|path| File::open(path)?.sync_all())
}
