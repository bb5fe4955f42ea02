//! Version 1 of the stored format, which `docs/checkpoint-format.md` specifies.
//!
//! postcard encodes fields and variants by position, so any edit to these types is a new version.

use std::io::{self, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The first bytes of the `status` and `log` files.
pub(super) const MAGIC: &[u8] = b"pinfold-checkpoint 1\n";
const MAGIC_PREFIX: &[u8] = b"pinfold-checkpoint ";

pub(super) const STATUS_FILE: &str = "status";
pub(super) const LOG_FILE: &str = "log";
pub(super) const DATA_FILE: &str = "data";
pub(super) const LOCK_FILE: &str = "lock";
pub(super) const OBJECT_DIRECTORY: &str = "objects";

/// `status` has a fixed size below one sector, so that an update is atomic and allocates nothing.
pub(super) const STATUS_SIZE: usize = 256;

/// Indexes the `Record::Object` records of a log.
pub(super) type ObjectIndex = u32;
/// Indexes the distinct paths of a log's `Record::Entry` records.
pub(super) type EntryIndex = u32;
/// A name and a value.
pub(super) type Xattr = (Vec<u8>, Vec<u8>);

/// Seconds and nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Timestamp(pub i64, pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Interval {
    pub start: Timestamp,
    /// The last heartbeat, until the activity has ended.
    pub end: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    Recording,
    Recorded,
    /// A rollback is collecting the original inodes, and removing entries.
    Staging,
    /// A rollback is creating entries for the collected inodes.
    Placing,
    RolledBack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Status {
    pub phase: Phase,
    /// Whether the rollback in progress is limited to the log's last `Record::Selection`.
    pub is_partial: bool,
    pub recording: Interval,
    /// The last rollback, including its interrupted attempts.
    pub rollback: Option<Interval>,
    pub expiry: Timestamp,
    /// The bytes that count towards the store's size limit.
    pub size: u64,
    /// The log's length when it was last synced. An invalid frame before that is corruption.
    pub synced_log_length: u64,
}

/// The type of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A named pipe.
    Fifo,
    /// A Unix socket.
    Socket,
    /// A character device.
    CharacterDevice,
    /// A block device.
    BlockDevice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct InodeId {
    pub dev: u64,
    pub ino: u64,
    /// Zero where the filesystem has none.
    pub btime: Timestamp,
}

/// Everything about an inode except a regular file's contents and a directory's entries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct InodeState {
    pub id: InodeId,
    pub kind: FileKind,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub link_count: u32,
    pub size: u64,
    pub rdev: u64,
    pub atime: Timestamp,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    pub symlink_target: Vec<u8>,
    /// Sorted by name.
    pub xattrs: Vec<Xattr>,
}

/// The location of the copy of a file's original contents.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum ContentCopy {
    /// A range of the `data` file.
    Packed { offset: u64, length: u64, checksum: u32 },
    /// A reflink, `objects/INDEX.clone`.
    Cloned { length: u64 },
}

/// The state of a path when the recording ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct FinalState {
    pub state: InodeState,
    /// The index of this inode's original state. `None` for a new inode or a directory.
    pub object: Option<ObjectIndex>,
    /// Whether the path was a regular file before and after, with different contents.
    pub is_content_changed: bool,
    /// Whether the inode changed after the recording ended and before this state was read.
    pub is_late: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Header {
    pub directory: Vec<u8>,
    pub description: Vec<u8>,
    /// The id of the checkpoint whose rollback this one records.
    pub rollback_of: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    /// The first record.
    Header(Header),
    /// A write grant.
    Root(Vec<u8>),
    /// An inode's original state.
    Object(InodeState),
    /// A path, and the object that it originally referred to. A later record for the same path
    /// replaces this one.
    Entry(Vec<u8>, Option<ObjectIndex>),
    /// The entry may have been removed, renamed or replaced.
    Displaced(EntryIndex),
    /// The inode's contents or attributes may have changed, or it may have been freed.
    Altered(ObjectIndex),
    Content(ObjectIndex, ContentCopy),
    /// Discards the `Final` records of an interrupted seal.
    SealBegin,
    Final(EntryIndex, FinalState),
    /// Each entry with no `Final` record was absent at the end.
    SealEnd,
    /// The paths of a partial rollback.
    Selection(Vec<Vec<u8>>),
    /// The last `Selection` has been restored.
    SelectionRestored,
}

pub(super) fn corruption_error(detail: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the checkpoint is corrupt: {detail}"))
}

/// Appends the body's length and CRC-32, both as little-endian `u32`, and then the body.
pub(super) fn append_frame(buffer: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_vec(value).map_err(io::Error::other)?;
    buffer.extend(u32::try_from(body.len()).map_err(io::Error::other)?.to_le_bytes());
    buffer.extend(crc32fast::hash(&body).to_le_bytes());
    buffer.extend(body);
    Ok(())
}

/// Returns the next value and its frame's length, or `None` at a missing, torn or invalid frame.
pub(super) fn read_frame<T: DeserializeOwned>(
    reader: &mut impl Read,
) -> io::Result<Option<(T, u64)>> {
    let mut words = [[0; 4]; 2];
    match reader.read_exact(words.as_flattened_mut()) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        result => result?,
    }
    let [length, checksum] = words.map(u32::from_le_bytes);
    let mut body = Vec::with_capacity(length.min(4096) as usize);
    reader.take(length.into()).read_to_end(&mut body)?;
    // A zero-filled tail, as after a power failure, has a valid checksum.
    if length == 0 || body.len() != length as usize || crc32fast::hash(&body) != checksum {
        return Ok(None);
    }
    let value = postcard::from_bytes_exact(&body).map_err(corruption_error)?;
    Ok(Some((value, u64::from(length) + 8)))
}

pub(super) fn check_magic(reader: &mut impl Read) -> io::Result<()> {
    let mut magic = Vec::new();
    reader.take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    match &magic[..] {
        MAGIC => Ok(()),
        _ if magic.len() == MAGIC.len() && magic.starts_with(MAGIC_PREFIX) => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "its format version is not 1; use the release of pinfold that wrote it",
        )),
        _ => Err(corruption_error("a file does not start with the format's magic line")),
    }
}
