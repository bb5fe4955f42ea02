//! The path resolver.
//!
//! It opens the components with `O_PATH`, so it needs only the search permission that the kernel's
//! own resolution needs. The kernel follows no symlink here: each target is read and spliced into
//! the remaining path, which keeps [`ResolvedPath::real_path`] canonical.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, PROC_SUPER_MAGIC, fstatfs, linkat, openat, readlinkat,
};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::process::geteuid;

use super::case_folding::{find_stored_name, may_be_short_name};
use super::{
    Stat, canonical_fd_path, normalize_lexically, open_no_symlinks, path_bytes, path_from_bytes,
    proc_fd_path, read_fd_path, split_components,
};

/// The kernel's `MAXSYMLINKS`.
const MAX_SYMLINKS: usize = 40;
const ST_NOSYMFOLLOW: u64 = 0x2000;
const PATH_FD_FLAGS: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const SEARCH_FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

/// How to resolve the final component of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FinalComponent {
    /// Follow a symlink, as `open` does.
    Follow,
    /// Stop at a symlink unless it has a trailing slash, as `lstat` does.
    NoFollow,
    /// Follow a symlink unless it has a trailing slash, which `O_CREAT` rejects before any lookup.
    Create,
    /// Never follow a symlink, as in `rename` and `unlink`.
    Entry,
}

impl FinalComponent {
    pub(crate) fn for_open(flags: OFlags) -> FinalComponent {
        match flags {
            _ if flags.contains(OFlags::CREATE | OFlags::EXCL) => FinalComponent::Entry,
            _ if flags.contains(OFlags::NOFOLLOW) => FinalComponent::NoFollow,
            _ if flags.contains(OFlags::CREATE) => FinalComponent::Create,
            _ => FinalComponent::Follow,
        }
    }
}

/// The result of resolving a path.
#[derive(Debug)]
pub(crate) struct ResolvedPath {
    /// The last directory that the resolver entered.
    pub dir: OwnedFd,
    /// The remaining path beneath `dir`: one component, unless `lookup` is [`Lookup::Stopped`].
    pub name: OsString,
    /// The real path. Components that cannot be resolved are appended lexically.
    pub real_path: PathBuf,
    pub lookup: Lookup,
    /// The path ends in a slash, so it must resolve to a directory.
    pub has_trailing_slash: bool,
    /// `name` is a magic link in `/proc`, so only the descriptor in `lookup` identifies the file.
    pub via_magic_link: bool,
    pub trace: ResolutionTrace,
}

#[derive(Debug)]
pub(crate) enum Lookup {
    Object(OwnedFd, Stat),
    /// The last component does not exist.
    Absent,
    /// The kernel's path resolution would fail with this error.
    Stopped(Errno),
}

/// The paths that a resolution traversed, besides the ancestors of its result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ResolutionTrace {
    /// The real path and the target of each symlink.
    pub symlinks: Vec<(PathBuf, PathBuf)>,
    /// Other paths of the same file: the full path before each symlink was resolved, and the former
    /// path of a deleted file.
    pub alternate_paths: Vec<PathBuf>,
    /// The directories in which a `..` component was resolved.
    pub dot_dot_directories: Vec<PathBuf>,
    /// The path at which resolution stopped, if a `..` follows. A symlink created there would
    /// change the result.
    pub unresolved_paths: Vec<PathBuf>,
}

/// Another process, on whose behalf a path is resolved.
pub(crate) trait Caller {
    /// The target that the procfs symlink `name` has for the caller, if it is `self` or
    /// `thread-self`.
    fn read_self_symlink(&self, name: &[u8]) -> Result<Option<Vec<u8>>>;
    /// Fails if the caller may not follow the procfs magic link at `symlink`.
    fn check_magic_link(&self, symlink: &Path) -> Result<()>;
}

/// Resolves an absolute path.
pub(crate) fn resolve_path(path: &Path, final_component: FinalComponent) -> Result<ResolvedPath> {
    Resolver::from_root()?.resolve(path, final_component)
}

/// Resolves an absolute path to an existing directory.
pub(crate) fn resolve_directory(path: &Path) -> Result<ResolvedPath> {
    let resolved = resolve_path(path, FinalComponent::Follow)?;
    if resolved.object()?.1.file_type.is_dir() { Ok(resolved) } else { Err(Errno::NOTDIR) }
}

pub(crate) struct Resolver<'a> {
    dir: OwnedFd,
    real_path: PathBuf,
    trace: ResolutionTrace,
    symlink_count: usize,
    caller: Option<&'a dyn Caller>,
}

enum Step {
    Enter(OwnedFd),
    Splice(Vec<u8>),
    Finish(Lookup),
}

impl<'a> Resolver<'a> {
    pub(crate) fn from_root() -> Result<Self> {
        Ok(Resolver::from_directory(openat(CWD, "/", PATH_FD_FLAGS, Mode::empty())?, "/".into()))
    }

    /// Starts at `dir`, whose real path is `real_path`.
    pub(crate) fn from_directory(dir: OwnedFd, real_path: PathBuf) -> Self {
        Resolver {
            dir,
            real_path,
            trace: ResolutionTrace::default(),
            symlink_count: 0,
            caller: None,
        }
    }

    #[cfg(feature = "landlock")]
    pub(crate) fn with_caller(self, caller: &'a dyn Caller) -> Self {
        Resolver { caller: Some(caller), ..self }
    }

    pub(crate) fn resolve(
        mut self,
        path: &Path,
        final_component: FinalComponent,
    ) -> Result<ResolvedPath> {
        let mut path_text = path_bytes(path).to_vec();
        let (mut offset, mut max_run_length) = (0, usize::MAX);
        self.start_path(&path_text)?;
        loop {
            offset += self.enter_directories(&path_text[offset..], &mut max_run_length);
            let (name, rest) = split_first(&path_text[offset..]);
            let is_last = split_components(rest).next().is_none();
            let has_trailing_slash = is_last && !rest.is_empty() && !matches!(name, b"." | b"..");
            let should_follow = match final_component {
                _ if !is_last => true,
                FinalComponent::Follow => true,
                FinalComponent::NoFollow => has_trailing_slash,
                FinalComponent::Create => !has_trailing_slash,
                FinalComponent::Entry => false,
            };
            let parent_length = self.real_path.as_os_str().len();
            let mut via_magic_link = false;

            let step = match self.lookup_component(name, is_last) {
                Ok(Lookup::Object(symlink, stat))
                    if stat.file_type.is_symlink() && should_follow =>
                {
                    match self.read_link(&symlink, &stat, name, is_last)? {
                        Some(target) => Step::Splice(target),
                        None => {
                            via_magic_link = true;
                            select_step(self.follow_magic_link(name)?, is_last, has_trailing_slash)
                        }
                    }
                }
                Ok(lookup) => select_step(
                    lookup,
                    is_last,
                    has_trailing_slash && final_component != FinalComponent::Entry,
                ),
                Err(errno @ (Errno::ACCESS | Errno::NOTDIR | Errno::NAMETOOLONG)) => {
                    self.real_path =
                        normalize_lexically(&self.real_path.join(path_from_bytes(name)));
                    Step::Finish(Lookup::Stopped(errno))
                }
                Err(errno) => return Err(errno),
            };

            match step {
                Step::Enter(dir) => (self.dir, offset) = (dir, path_text.len() - rest.len()),
                Step::Splice(target) => {
                    self.trace.alternate_paths.push(append_tail(&self.real_path, rest));
                    self.trace
                        .symlinks
                        .push((self.real_path.clone(), path_from_bytes(&target).into()));
                    self.real_path =
                        path_from_bytes(&path_bytes(&self.real_path)[..parent_length]).into();
                    path_text = [&target, rest].concat();
                    (offset, max_run_length) = (0, usize::MAX);
                    self.start_path(&path_text)?;
                }
                Step::Finish(lookup) => {
                    if split_components(rest).any(|name| name == b"..") {
                        self.trace.unresolved_paths.push(self.real_path.clone());
                    }
                    let mut name = if is_last { name } else { &[name, rest].concat() };
                    // A concurrent rename could make `..` another directory before it is opened.
                    if let (Lookup::Object(parent, _), b"..", true) =
                        (&lookup, name, final_component != FinalComponent::Entry)
                    {
                        (self.dir, name) = (fcntl_dupfd_cloexec(parent, 0)?, b".");
                    }
                    return Ok(ResolvedPath {
                        dir: self.dir,
                        name: path_from_bytes(name).into(),
                        real_path: if is_last {
                            self.real_path
                        } else {
                            append_tail(&self.real_path, rest)
                        },
                        lookup,
                        has_trailing_slash,
                        via_magic_link,
                        trace: self.trace,
                    });
                }
            }
        }
    }

    /// Moves to the root if `path_text` is absolute.
    fn start_path(&mut self, path_text: &[u8]) -> Result<()> {
        if *path_text.first().ok_or(Errno::NOENT)? == b'/' && self.real_path != Path::new("/") {
            (self.dir, self.real_path) =
                (openat(CWD, "/", PATH_FD_FLAGS, Mode::empty())?, "/".into());
        }
        Ok(())
    }

    /// Enters the leading directories of `path_text` that need no resolution, up to
    /// `max_run_length` of them with each `openat2` call, and returns the number of bytes consumed.
    /// A failure halves `max_run_length`, which finds a symlink or a missing directory by bisection.
    fn enter_directories(&mut self, path_text: &[u8], max_run_length: &mut usize) -> usize {
        let mut remaining = path_text;
        loop {
            let (mut after_run, mut run_length) = (remaining, 0);
            while run_length < *max_run_length
                && let (name, rest) = split_first(after_run)
                && !may_be_short_name(name)
                && split_components(rest).next().is_some()
            {
                (after_run, run_length) = (rest, run_length + 1);
            }
            let run = &remaining[..remaining.len() - after_run.len()];
            let Some(start) = run.iter().position(|&byte| byte != b'/') else {
                return path_text.len() - remaining.len();
            };
            match open_no_symlinks(&self.dir, path_from_bytes(&run[start..]), SEARCH_FLAGS) {
                Ok(dir) => {
                    self.real_path.extend(split_components(run).map(path_from_bytes));
                    (self.dir, remaining) = (dir, after_run);
                }
                Err(_) => *max_run_length = if run_length < 4 { 0 } else { run_length / 2 },
            }
        }
    }

    /// Looks up `name` in the current directory, and updates `self.real_path`.
    fn lookup_component(&mut self, name: &[u8], is_last: bool) -> Result<Lookup> {
        let open =
            |extra_flags| openat(&self.dir, name, PATH_FD_FLAGS | extra_flags, Mode::empty());
        // An `O_PATH` open triggers an automount only with `O_DIRECTORY`.
        let opened = match (!is_last).then(|| open(OFlags::DIRECTORY)) {
            None | Some(Err(Errno::NOTDIR)) => open(OFlags::empty()),
            Some(opened) => opened,
        };
        let fd = match opened {
            Err(Errno::NOENT) => None,
            // After a concurrent rename, the kernel's `..` would differ from the parent of
            // `self.real_path`, so that parent is reopened by path.
            Ok(kernel_parent) if name == b".." => {
                let parent = self.real_path.parent().unwrap_or(&self.real_path).to_owned();
                let fd = match open_no_symlinks(CWD, &parent, SEARCH_FLAGS) {
                    // Resolution can start beneath a directory without search permission.
                    Err(Errno::ACCESS) if read_fd_path(&kernel_parent)? == parent => kernel_parent,
                    fd => fd?,
                };
                self.trace.dot_dot_directories.push(std::mem::replace(&mut self.real_path, parent));
                Some(fd)
            }
            other => Some(other?),
        };
        let stat = fd.as_ref().map(Stat::of).transpose()?;
        if name != b"." && name != b".." {
            let stored = find_stored_name(&self.dir, name, stat.map(|stat| stat.id.ino))?;
            self.real_path.push(path_from_bytes(&stored));
        }
        Ok(fd.zip(stat).map_or(Lookup::Absent, |(fd, stat)| Lookup::Object(fd, stat)))
    }

    /// Returns a symlink's target, after the checks that the kernel makes before it follows one.
    /// Returns `None` for a procfs magic link, which resolves directly to an open file.
    fn read_link(
        &mut self,
        symlink: &OwnedFd,
        stat: &Stat,
        name: &[u8],
        is_last: bool,
    ) -> Result<Option<Vec<u8>>> {
        self.symlink_count += 1;
        let filesystem = fstatfs(symlink)?;
        if self.symlink_count > MAX_SYMLINKS || filesystem.f_flags as u64 & ST_NOSYMFOLLOW != 0 {
            return Err(Errno::LOOP);
        }
        if is_last && stat.uid != geteuid().as_raw() && is_protected_symlink(&self.dir, stat)? {
            return Err(Errno::ACCESS);
        }
        if let Some(caller) = self.caller.filter(|_| filesystem.f_type == PROC_SUPER_MAGIC) {
            if let Some(target) = caller.read_self_symlink(name)? {
                return Ok(Some(target));
            }
            let is_pid = |name: &[u8]| name.iter().all(u8::is_ascii_digit);
            if split_components(path_bytes(&self.real_path)).any(is_pid) {
                return caller.check_magic_link(&self.real_path).map(|()| None);
            }
        }
        Ok(Some(readlinkat(symlink, "", Vec::new())?.into_bytes()))
    }

    fn follow_magic_link(&mut self, name: &[u8]) -> Result<Lookup> {
        let fd = openat(&self.dir, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let stat = Stat::of(&fd)?;
        self.real_path = canonical_fd_path(&fd)?;
        self.trace.alternate_paths.extend(strip_deleted_suffix(&self.real_path));
        Ok(Lookup::Object(fd, stat))
    }
}

fn select_step(lookup: Lookup, is_last: bool, needs_dir: bool) -> Step {
    match lookup {
        Lookup::Object(dir, stat) if !is_last && stat.file_type.is_dir() => Step::Enter(dir),
        Lookup::Object(_, stat) if (!is_last || needs_dir) && !stat.file_type.is_dir() => {
            Step::Finish(Lookup::Stopped(Errno::NOTDIR))
        }
        Lookup::Absent if !is_last => Step::Finish(Lookup::Stopped(Errno::NOENT)),
        lookup => Step::Finish(lookup),
    }
}

/// Splits `path_text` after its first component. A path of only slashes yields `.`.
fn split_first(path_text: &[u8]) -> (&[u8], &[u8]) {
    let Some(start) = path_text.iter().position(|&byte| byte != b'/') else {
        return (b".", path_text);
    };
    let path_text = &path_text[start..];
    path_text.split_at(path_text.iter().position(|&byte| byte == b'/').unwrap_or(path_text.len()))
}

fn append_tail(real_path: &Path, tail: &[u8]) -> PathBuf {
    normalize_lexically(path_from_bytes(&[path_bytes(real_path), tail].concat()))
}

/// The kernel appends ` (deleted)` to the path of an unlinked file, but an existing file's name can
/// have that suffix too.
fn strip_deleted_suffix(real_path: &Path) -> Option<PathBuf> {
    path_bytes(real_path).strip_suffix(b" (deleted)").map(|name| path_from_bytes(name).into())
}

/// Whether `fs.protected_symlinks` forbids following another user's symlink in a sticky,
/// world-writable directory.
fn is_protected_symlink(dir: impl AsFd, symlink: &Stat) -> Result<bool> {
    let dir = Stat::of(dir)?;
    let is_disabled =
        || std::fs::read("/proc/sys/fs/protected_symlinks").is_ok_and(|value| value == b"0\n");
    Ok(dir.mode & 0o1002 == 0o1002 && dir.uid != symlink.uid && !is_disabled())
}

impl ResolvedPath {
    /// Describes the file that `fd` refers to.
    #[cfg(feature = "landlock")]
    pub(crate) fn from_fd(fd: OwnedFd) -> Result<ResolvedPath> {
        let (real_path, stat) = (canonical_fd_path(&fd)?, Stat::of(&fd)?);
        Ok(ResolvedPath {
            dir: fcntl_dupfd_cloexec(&fd, 0)?,
            name: OsString::new(),
            trace: ResolutionTrace {
                alternate_paths: strip_deleted_suffix(&real_path).into_iter().collect(),
                ..ResolutionTrace::default()
            },
            real_path,
            lookup: Lookup::Object(fd, stat),
            has_trailing_slash: false,
            via_magic_link: true,
        })
    }

    pub(crate) fn stat(&self) -> Option<&Stat> {
        self.object().ok().map(|(_, stat)| stat)
    }

    /// The descriptor and metadata, or the kernel's error for a path that resolves to no file.
    pub(crate) fn object(&self) -> Result<(&OwnedFd, &Stat)> {
        match &self.lookup {
            Lookup::Object(fd, stat) => Ok((fd, stat)),
            Lookup::Absent => Err(Errno::NOENT),
            Lookup::Stopped(errno) => Err(*errno),
        }
    }

    /// The entry's name within `dir`, for a system call that follows no symlink. A trailing slash
    /// is kept, so that the kernel returns its own error for it.
    pub(crate) fn entry_name(&self) -> Result<OsString> {
        if let Lookup::Stopped(errno) = self.lookup {
            return Err(errno);
        }
        let mut name = self.name.clone();
        name.push(if self.has_trailing_slash { "/" } else { "" });
        Ok(name)
    }

    /// Creates a hard link to the resolved inode, even if its path has since been replaced.
    pub(crate) fn hard_link_to(&self, to: &ResolvedPath) -> Result<()> {
        linkat(
            CWD,
            proc_fd_path(self.object()?.0),
            &to.dir,
            to.entry_name()?,
            AtFlags::SYMLINK_FOLLOW,
        )
    }

    /// Resolves a path from a policy. A suffix such as `missing/../symlink` normalizes to a path
    /// that may exist, so that path is resolved again.
    pub(crate) fn resolve(path: &Path) -> Result<ResolvedPath> {
        let mut resolved = resolve_path(path, FinalComponent::Follow)?;
        for _ in 0..MAX_SYMLINKS {
            let has_dot_dot =
                split_components(path_bytes(resolved.name.as_ref())).any(|name| name == b"..");
            if !has_dot_dot || !matches!(resolved.lookup, Lookup::Stopped(_)) {
                return Ok(resolved);
            }
            let resolver = Resolver { trace: resolved.trace, ..Resolver::from_root()? };
            resolved = resolver.resolve(&resolved.real_path, FinalComponent::Follow)?;
        }
        Err(Errno::LOOP)
    }
}
