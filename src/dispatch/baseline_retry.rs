//! Repeats a jail's setup if the host replaces a baseline file during it, as `useradd` does to
//! `/etc/passwd` and `ldconfig` to `/etc/ld.so.cache`.

use super::DispatchInputs;
use crate::error::{Error, Refusal, Result};
use crate::path::open_path_fd;
use crate::policy::Source;
use crate::regate::Allowance;

const MAX_RETRIES: usize = 16;

/// Calls `set_up` until it returns anything but the refusal of a replaced baseline file.
pub(super) fn retry_on_replaced_baseline<T>(
    inputs: &mut DispatchInputs,
    mut set_up: impl FnMut(&DispatchInputs) -> Result<T>,
) -> Result<T> {
    for _ in 0..MAX_RETRIES {
        match set_up(inputs) {
            Err(error) if refresh_baseline_file(&mut inputs.effective_grants.list, &error) => {}
            result => return result,
        }
    }
    set_up(inputs)
}

/// Updates the expected inode if `error` reports a baseline file, and returns whether it did.
fn refresh_baseline_file(allowances: &mut [Allowance], error: &Error) -> bool {
    let Error::Refused(Refusal::Replaced { access, judged, .. }) = error else { return false };
    let is_replaced_file = |allowance: &&mut Allowance| {
        (allowance.source, allowance.access, &allowance.path) == (Source::Baseline, *access, judged)
            && !allowance.is_dir
    };
    let Some(allowance) = allowances.iter_mut().find(is_replaced_file) else { return false };
    // A hard link could be another path to a denied file, which the plan would not cover.
    match open_path_fd(judged) {
        Ok((_, stat)) if stat.file_type.is_file() && !stat.has_hard_links() => {
            allowance.stat = Some(stat);
            true
        }
        _ => false,
    }
}
