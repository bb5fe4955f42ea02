//! The re-gate's check of a layer's `except` entries.

use crate::error::{Context, PolicyError, Result};
use crate::escape::printable;
use crate::path::ResolvedPath;
use crate::policy::{Exception, Exceptions};

/// Fails if `exception` resolves to a path outside `layer_exceptions`. An earlier command could
/// have created the symlink, so an exception is never rewritten to its target.
pub(super) fn admit_exception(exception: &Exception, layer_exceptions: &Exceptions) -> Result<()> {
    let written = &exception.written_prefix;
    let real_path =
        ResolvedPath::resolve(written).path_context("resolve the exception", written)?.real_path;
    if real_path == exception.prefix || layer_exceptions.covers(&real_path) {
        return Ok(());
    }
    let (written, real_path) = (printable(written), printable(&real_path));
    let message = format!(
        "except {written} resolves to {real_path}, which is not exempt\n  \
         An exception does not follow symlinks; to exempt the target, add an exception for it"
    );
    Err(PolicyError::new(message).into())
}
