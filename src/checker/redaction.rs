//! Redacted files, which open as an empty file instead of failing.

use std::os::fd::OwnedFd;

use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags, fchmod, fcntl_add_seals, memfd_create};

use super::{AccessChecker, CheckError};
use crate::access::Access;
use crate::error::{Denial, Rule};
use crate::path::ResolvedPath;

/// What an open of a redacted file yields.
pub(crate) struct RedactedFile {
    /// An empty file that cannot be written.
    pub file: OwnedFd,
    /// The denial of the real contents, for the journal.
    pub denial: Denial,
}

impl AccessChecker {
    /// Returns the substitute for `resolved`, if `flags` only read it, `grant_checker` grants that,
    /// and every deny that forbids it is a `redact`.
    pub(crate) fn open_redacted(
        &self,
        resolved: &ResolvedPath,
        flags: OFlags,
        grant_checker: &AccessChecker,
    ) -> Result<Option<RedactedFile>, CheckError> {
        let is_plain_read = !flags.intersects(OFlags::ACCMODE | OFlags::TRUNC | OFlags::DIRECTORY)
            && !flags.contains(OFlags::CREATE | OFlags::EXCL);
        let stat = resolved.stat().filter(|stat| is_plain_read && stat.file_type.is_file());
        let Some(stat) = stat else { return Ok(None) };
        let Some(rule) = self.find_redaction(resolved)? else { return Ok(None) };
        if grant_checker.find_ungranted_layer(Access::Read, &resolved.real_path).is_some() {
            return Ok(None);
        }
        let file = memfd_create("redacted", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fchmod(&file, Mode::from_raw_mode(u32::from(stat.mode) & 0o666))?;
        fcntl_add_seals(&file, SealFlags::GROW | SealFlags::WRITE | SealFlags::SEAL)?;
        let denial = Denial { access: Access::Read, path: resolved.real_path.clone(), rule };
        Ok(Some(RedactedFile { file, denial }))
    }

    /// The `redact` that covers `resolved`, unless a `deny` covers it too.
    fn find_redaction(&self, resolved: &ResolvedPath) -> Result<Option<Rule>, CheckError> {
        let Some(view) = self.deny_view(false)? else { return Ok(None) };
        let find_rule = |is_redaction| {
            std::iter::once(&resolved.real_path).chain(&resolved.trace.alternate_paths).find_map(
                |path| {
                    view.find_covering_where(path, |deny, _| {
                        !deny.writes_only && deny.is_redaction == is_redaction
                    })
                },
            )
        };
        Ok(find_rule(true).filter(|_| find_rule(false).is_none()))
    }
}
