//! The command's environment variables that depend on the dispatch, and not only on the policy.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::DispatchInputs;
use super::options::Environment;
use crate::plan::{MountKind, Plan};
use crate::policy::Profile;

/// `temp_dir` is the per-run directory of a jail without mounts.
pub(super) fn add_dispatch_variables(
    inputs: &DispatchInputs,
    plan: &Plan,
    temp_dir: Option<&Path>,
    env: &mut Environment,
) {
    let grants = &inputs.admitted.grants;
    if let Ok(cwd) = &grants.anchors().cwd
        && cwd.given != cwd.real_path
        && cwd.real_path == inputs.cwd
    {
        env.entry("PWD".into()).or_insert(cwd.given.clone().into());
    }
    for alias in &grants.profile_findings().cache_aliases {
        let symlink = MountKind::Symlink(alias.target.clone());
        if plan.mounts.iter().any(|mount| mount.kind == symlink && mount.target == alias.real_path)
            && let Some(value) = env.get_mut(OsStr::new(&alias.variable))
            && *value == alias.target
        {
            *value = alias.host_spelling.clone().into();
        }
    }

    // pnpm's locks and the JVM's temporary files are in `/tmp` regardless of `TMPDIR`.
    let is_tmpdir = |path: &&Path| env.get(OsStr::new("TMPDIR")).is_some_and(|value| value == path);
    let Some(temp_dir) = temp_dir.filter(is_tmpdir) else { return };
    if grants.profiles().contains(&Profile::Node) {
        env.entry("XDG_RUNTIME_DIR".into()).or_insert(temp_dir.into());
    }
    if grants.profiles().contains(&Profile::Java)
        && let Some(option) = format_java_tmpdir_option(temp_dir)
    {
        env.entry("JAVA_TOOL_OPTIONS".into()).or_insert(option);
    }
}

/// The JVM has quotes but no escapes, so a path with both kinds of quote cannot be passed.
fn format_java_tmpdir_option(temp_dir: &Path) -> Option<OsString> {
    let path = temp_dir.to_str()?;
    let quote = ['"', '\''].into_iter().find(|&quote| !path.contains(quote))?;
    Some(format!("-Djava.io.tmpdir={quote}{path}{quote}").into())
}
