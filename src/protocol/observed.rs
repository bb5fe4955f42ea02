//! What the broker reports for `--explain` and `--learn`. It sees each system call before the
//! kernel performs it, so it reports the arguments and the jail's state, and not the result.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::lossless;
use crate::path::{Lookup, path_bytes};
use crate::seccomp::Restriction;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum ObservedAccess {
    File(ObservedFile),
    /// The source and the target of a rename or a hard link.
    Move(Box<[ObservedFile; 2]>),
    /// An attempt to reach another host, in a jail without a relay.
    Network,
    /// Any other use of an IP address, in a jail without a relay.
    LocalNetwork,
    /// An attempt to reach another host without TCP, in a jail with a relay.
    Datagram(SocketAddr),
    Restricted(Restriction),
    /// A `chown` to this group, in a jail with a user namespace.
    ChangeGroup(u32),
    /// The size limit is reached, so no more observations follow.
    Truncated,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ObservedFile {
    pub operation: FileOperation,
    /// The real path in the jail. Components that do not exist there are appended lexically.
    #[serde(with = "lossless")]
    pub path: PathBuf,
    /// The path before its first symlink was resolved, or empty if it has none.
    #[serde(with = "lossless")]
    pub alias: PathBuf,
    pub presence: Presence,
    /// Whether the system call follows a symlink in the last component.
    pub follows_symlink: bool,
    /// Whether the last component looks random or time-based, so that it differs in the next run.
    pub has_generated_name: bool,
}

/// Whether a path existed at the time of a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Presence {
    Present,
    /// Its parent directory exists.
    Absent,
    /// Its parent directory does not exist, or cannot be searched.
    Unreachable,
}

/// What a system call does with a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FileOperation {
    /// Reads its metadata, or otherwise tests that it exists.
    Stat,
    /// Tests that it is writable, as `access` does with `W_OK`.
    CheckWritable,
    /// Makes it the working directory.
    Chdir,
    /// Opens it for reading or listing.
    Read,
    /// Opens it for writing, or truncates it.
    Write,
    /// Opens it with `O_CREAT`.
    Create,
    /// Opens it with `O_CREAT` and `O_EXCL`.
    CreateExclusive,
    /// Creates it as a directory.
    CreateDirectory,
    /// Creates it as a file or directory whose name is generated, as by `mkstemp`.
    CreateTemporary,
    /// Creates it as a symlink, a hard link, a socket or another special file.
    CreateSpecial,
    /// Creates a file without a name in this directory, as `O_TMPFILE` does.
    CreateUnnamed,
    /// Renames another file to it.
    Replace,
    /// Removes it, or renames it to another path.
    Remove,
    /// Changes its mode, owner, timestamps or attributes.
    SetAttr,
    /// Executes it.
    Exec,
    /// Connects to it.
    Connect,
}

impl FileOperation {
    /// Whether it creates its path if that is absent.
    pub(crate) fn is_creation(self) -> bool {
        self.is_exclusive() || matches!(self, FileOperation::Create | FileOperation::Replace)
    }

    /// Whether it fails with `EEXIST` if its path exists.
    pub(crate) fn is_exclusive(self) -> bool {
        use FileOperation::*;
        matches!(self, CreateExclusive | CreateDirectory | CreateTemporary | CreateSpecial)
    }

    /// Whether it needs a write grant on the parent directory, and not only on its path.
    pub(crate) fn needs_parent(self) -> bool {
        use FileOperation::*;
        matches!(self, CreateTemporary | CreateSpecial | Replace | Remove)
    }

    /// Whether it needs only that its path exists in the jail.
    pub(crate) fn is_lookup(self) -> bool {
        matches!(self, FileOperation::Stat | FileOperation::Chdir)
    }
}

impl ObservedAccess {
    pub(crate) fn list_files(&self) -> &[ObservedFile] {
        match self {
            ObservedAccess::File(file) => std::slice::from_ref(file),
            ObservedAccess::Move(files) => &files[..],
            _ => &[],
        }
    }

    /// The total length of its paths.
    pub(crate) fn count_path_bytes(&self) -> usize {
        let paths = self.list_files().iter().flat_map(|file| [&file.path, &file.alias]);
        paths.map(|path| path_bytes(path).len()).sum()
    }
}

impl Presence {
    pub(crate) fn of(lookup: &Lookup) -> Presence {
        match lookup {
            Lookup::Object(..) => Presence::Present,
            Lookup::Absent => Presence::Absent,
            Lookup::Stopped(_) => Presence::Unreachable,
        }
    }
}
