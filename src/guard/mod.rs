//! The guard: in-process file access under the same policy as sandboxed commands.

mod copy_on_write;
mod entries;
mod files;
mod git;
mod listing;
mod staged;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use files::OpenOptions;
pub use listing::{DirEntry, ReadDir};
use rustix::io::Errno;
pub use staged::StagedFile;

use crate::access::{Access, Rights};
use crate::checker::MutationRecorder;
use crate::checker::{
    AccessChecker, CheckError, DenyMatches, DenySet, GitRules, MountTableSource, Operation,
    sandbox_binaries,
};
use crate::error::{Context, Error, FailedAction, PolicyError, Result};
use crate::escape::printable;
use crate::journal::{Begin, Event, Journal, RunRecorder};
use crate::path::{
    DEV_NULL, FinalComponent, Identity, Lookup, MountWatch, ResolvedPath, Stat,
    is_windows_null_device, path_bytes, resolve_path, split_components,
};
use crate::policy::Deny;
use crate::policy::{Grants, Source};
use crate::regate::Admitted;
use crate::regate::GrantResolution;

/// File access under a policy, in the manner of [`std::fs`].
///
/// Each method resolves its path, checks the resulting file, and operates on its descriptor, so a
/// concurrently created symlink cannot redirect it. A relative path starts at the policy's
/// `${cwd}`, and `~` and variables are expanded.
///
/// A method that takes a path returns [`Error::Denied`] if the policy refuses the access. It also
/// fails if the path has a variable that cannot be expanded, if a system call fails, or if the
/// journal cannot be written.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// let grants = pinfold::Policy::new().cwd(dir.path()).write(".").deny(".env").freeze()?;
/// let guard = pinfold::Guard::new(&grants)?;
/// guard.write("notes.txt", "hello")?;
/// assert!(guard.write(".ENV", "secret").unwrap_err().denial().is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Guard {
    checker: Arc<AccessChecker>,
    grants: Grants,
    recorder: RunRecorder,
}

/// The result of a successful [`Guard::check`]. It displays as `rule`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allowed {
    /// The real path that was judged.
    pub path: PathBuf,
    /// The innermost grant that covers it, as in `write /ws`.
    pub rule: String,
}

impl fmt::Display for Allowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rule)
    }
}

/// A file that the guard has checked, with an `O_PATH` descriptor for it.
#[derive(Debug)]
pub struct Object {
    fd: OwnedFd,
    path: PathBuf,
    identity: Identity,
}

impl Object {
    /// Its real path when it was judged.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its device and inode.
    pub fn identity(&self) -> Identity {
        self.identity
    }
}

impl AsFd for Object {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn operation_for(access: Access) -> Operation {
    match access {
        Access::Read | Access::Device => Operation::Read,
        Access::Write => Operation::Write,
        Access::Exec => Operation::Exec,
        Access::Connect => Operation::Connect,
    }
}

/// Returns the denies on checkpoint stores. It omits a store that overlaps no grant, because any
/// deny makes each access slower.
fn list_store_denies(admitted: &Admitted, other_store: Option<&Path>) -> Vec<Deny> {
    let mut denies = Deny::for_checkpoint_stores(other_store);
    denies.retain(|deny| {
        let Ok(ResolvedPath { real_path, .. }) = ResolvedPath::resolve(&deny.prefix) else {
            return true;
        };
        admitted.layers.iter().all(|region| !region.rights(&real_path).is_empty())
            || admitted.resolved_grants().any(|(_, grant, _)| {
                let is_ancestor = grant.pattern.is_some() && real_path.starts_with(&grant.prefix);
                is_ancestor
                    || grant.prefix.starts_with(&real_path)
                    || grant.prefix.starts_with(&deny.prefix)
            })
    });
    denies
}

impl Guard {
    /// Runs the re-gate on `grants`, and creates a guard that enforces them.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`Grants::admit`], and fails if a deny cannot be resolved or the mount
    /// table cannot be read.
    pub fn new(grants: &Grants) -> Result<Guard> {
        Guard::build(grants, None, &[], Vec::new(), None)
    }

    /// Like [`new`](Guard::new), and records each access and refusal in `journal`, which is itself
    /// denied.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`new`](Guard::new), and fails if `journal` cannot be written.
    pub fn with_journal(grants: &Grants, journal: Journal) -> Result<Guard> {
        Guard::build(grants, Some(journal), &[], Vec::new(), None)
    }

    pub(crate) fn build(
        grants: &Grants,
        journal: Option<Journal>,
        program_ids: &[Identity],
        mut program_denies: Vec<Deny>,
        checkpoint: Option<(Arc<dyn MutationRecorder>, &Path)>,
    ) -> Result<Guard> {
        let recorder = RunRecorder::new(journal)?;
        let admitted =
            grants.admit().map_err(|error| recorder.record_refusal(Some(grants), error))?;
        let absent = admitted
            .resolved_grants()
            .filter(|(.., resolution)| matches!(resolution, GrantResolution::Absent));
        let absent = absent
            .map(|(_, grant, _)| Event::Absent { access: grant.access, judged: grant.text() });
        recorder.record(|| {
            [Begin::for_grants(grants).into()]
                .into_iter()
                .chain(admitted.alias_events())
                .chain(absent)
        })?;

        let mut denies = grants.denies().to_vec();
        denies.extend(recorder.journal.iter().flat_map(Journal::list_denies));
        let (checkpoint, store) = checkpoint.unzip();
        denies.extend(list_store_denies(&admitted, store));
        program_denies.retain(|deny| {
            admitted.layers.iter().all(|region| region.rights(&deny.prefix).contains(Rights::WRITE))
        });
        denies.extend(program_denies);
        let denies = match denies.is_empty() {
            true => None,
            false => {
                let mounts =
                    MountTableSource::Live(MountWatch::open().context("read the mount table")?);
                let denies = DenySet::new(DenyMatches::scan(denies)?.denies, mounts, None);
                // Resolves each deny now, before an ancestor's search permission can be removed.
                denies.view()?;
                Some(denies)
            }
        };
        let git = (grants.profile_findings().git_layout.clone())
            .map(|layout| GitRules::new(layout, admitted.layers.clone(), Vec::new()).map(Arc::new));
        let checker = AccessChecker {
            git: git.transpose().context("open the work tree")?,
            layers: admitted.layers.clone(),
            denies,
            bounds: None,
            binaries: [sandbox_binaries(), program_ids].concat(),
            portable_names: grants.has_portable_names(),
            checkpoint,
        };
        Ok(Guard { checker: Arc::new(checker), grants: grants.clone(), recorder })
    }

    /// Checks `access` to `path`, which need not exist. It modifies and journals nothing. The
    /// result is advisory, since the path can change afterwards: use the guard's own methods for
    /// the access.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Denied`] if the policy refuses `access`, and fails if `path` cannot be
    /// resolved.
    pub fn check(&self, access: Access, path: impl AsRef<Path>) -> Result<Allowed> {
        let path = path.as_ref();
        let resolved =
            ResolvedPath::resolve(&self.to_absolute(path)?).path_context("resolve", path)?;
        let operation = operation_for(access);
        let result = self.checker.check(operation, &resolved);
        let is_conditional = result.is_err()
            && operation == Operation::Write
            && self.checker.is_stageable(&resolved).unwrap_or(false);
        if !is_conditional {
            result.map_err(|error| to_public_error(error, "judge", path))?;
        }
        let mut rule = match operation.is_dev_null_access(&resolved.real_path) {
            true => "/dev/null is always allowed".into(),
            false => self.describe_grant(operation.access(resolved.stat()), &resolved.real_path),
        };
        if is_conditional {
            rule += ", if the contents pass the git profile's check";
        }
        Ok(Allowed { path: resolved.real_path, rule })
    }

    /// Whether every layer grants `access` to `path`, and no deny covers it. Unlike
    /// [`check`](Guard::check) it makes no exception for `/dev/null`.
    ///
    /// # Errors
    ///
    /// Fails if `path` or a deny cannot be resolved.
    pub fn is_granted(&self, access: Access, path: impl AsRef<Path>) -> Result<bool> {
        match self.check(access, path) {
            Ok(Allowed { path, .. }) => {
                let denies = self.checker.denies.as_ref().map(DenySet::view).transpose()?;
                let deny =
                    denies.and_then(|view| view.find_covering(&path, access == Access::Write));
                Ok(deny.is_none() && self.checker.find_ungranted_layer(access, &path).is_none())
            }
            Err(Error::Denied(_)) => Ok(false),
            Err(other) => Err(other),
        }
    }

    /// Resolves `path` to an existing file, and checks `access` to it.
    ///
    /// # Errors
    ///
    /// Fails if the policy refuses `access`, or `path` does not exist.
    pub fn locate(&self, access: Access, path: impl AsRef<Path>) -> Result<Object> {
        self.locate_checked("locate", operation_for(access), path.as_ref(), FinalComponent::Follow)
    }

    #[cfg(feature = "landlock")]
    pub(crate) fn checker(&self) -> &AccessChecker {
        &self.checker
    }

    fn locate_checked(
        &self,
        operation_name: &'static str,
        operation: Operation,
        path: &Path,
        final_component: FinalComponent,
    ) -> Result<Object> {
        self.run_operation(operation_name, path, || {
            let resolved = self.resolve(path, final_component)?;
            self.checker.check(operation, &resolved)?;
            let stat = *resolved.object()?.1;
            self.record_access(operation_name, operation, &resolved.real_path, &stat)?;
            let Lookup::Object(fd, _) = resolved.lookup else { return Err(Errno::NOENT.into()) };
            Ok(Object { fd, path: resolved.real_path, identity: stat.id })
        })
    }

    fn describe_grant(&self, access: Access, real_path: &Path) -> String {
        let layers = self.grants.layers().iter().filter(|layer| !layer.unrestricted);
        let mut covering = layers.filter_map(|layer| {
            let grants = layer.grants.iter().filter(|grant| {
                grant.access.granted_rights(layer.has_exec_list).contains(access.required_right())
                    && real_path.strip_prefix(&grant.prefix).is_ok_and(|rest| {
                        grant.pattern.as_ref().is_none_or(|pattern| {
                            pattern.covers(split_components(path_bytes(rest)))
                        })
                    })
            });
            grants.max_by_key(|grant| grant.prefix.as_os_str().len())
        });
        covering.next().map_or("every layer allows it".into(), |grant| {
            let source = match grant.source {
                Source::User => "",
                Source::Profile(_) => " (a profile)",
                Source::Baseline => " (the baseline)",
            };
            format!("{} {}{source}", grant.access, printable(&grant.text()))
        })
    }

    fn to_absolute(&self, path: &Path) -> Result<PathBuf> {
        match path_bytes(path).len() {
            0 => Err(Errno::NOENT).context("resolve an empty path"),
            4096.. => Err(Errno::NAMETOOLONG).context("resolve a path of over 4095 bytes"),
            _ if self.checker.portable_names && is_windows_null_device(path) => Ok(DEV_NULL.into()),
            _ => Ok(self.grants.anchors().absolute(path).map_err(PolicyError::new)?),
        }
    }

    fn resolve(
        &self,
        path: &Path,
        final_component: FinalComponent,
    ) -> Result<ResolvedPath, CheckError> {
        Ok(resolve_path(&self.to_absolute(path)?, final_component)?)
    }

    /// Runs `body`. It adds `operation_name` and `path` to an OS error, and journals a denial.
    fn run_operation<T>(
        &self,
        operation_name: &str,
        path: &Path,
        body: impl FnOnce() -> Result<T, CheckError>,
    ) -> Result<T> {
        let error = match body() {
            Ok(value) => return Ok(value),
            Err(error) => to_public_error(error, operation_name, path),
        };
        if let Some(denial) = error.denial() {
            self.recorder.record(|| [Event::from(denial)])?;
        }
        Err(error)
    }

    fn record_access(
        &self,
        operation_name: &'static str,
        operation: Operation,
        real_path: &Path,
        stat: &Stat,
    ) -> Result<()> {
        let Identity { dev, ino } = stat.id;
        let access = operation.access(Some(stat));
        let event = || Event::Accessed {
            access,
            op: operation_name,
            judged: real_path.to_owned(),
            dev,
            ino,
        };
        self.recorder.record(|| (!operation.is_dev_null_access(real_path)).then(event))
    }
}

fn to_public_error(error: CheckError, operation_name: &str, path: &Path) -> Error {
    match error {
        CheckError::Os(errno) => {
            Error::os(FailedAction::new(operation_name.replace('_', " "), path), errno)
        }
        CheckError::Other(error) => *error,
    }
}
