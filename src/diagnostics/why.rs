//! The verdict that a jail would give on one access to a file.

use std::path::{Path, PathBuf};

use super::outcome::{Outcome, PRIVATE_DIRECTORY_RULE, list_outcomes, simulate_syscall};
use super::suggestion::suggest_grants;
use crate::access::Access;
use crate::dispatch::{
    DispatchConfig, DispatchInputs, JailView, Location, create_guard, require_working_arm,
    try_each_arm,
};
use crate::error::{Error, PolicyError, Result};
use crate::escape::printable;
use crate::guard::Guard;
use crate::hint::Remedy;
use crate::protocol::FileOperation;
use crate::regate::Notice;

/// The verdict on one access to a file by a command.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AccessVerdict {
    /// Whether a command may make the access.
    pub is_allowed: bool,
    /// The real path.
    pub path: PathBuf,
    /// The rule that allows the access, or the reason that it is refused.
    pub rule: String,
    /// The grants that together would allow a refused access.
    pub remedies: Vec<Remedy>,
    /// Set if no command can run under the policy on this host. The verdict is then the guard's.
    pub notice: Option<Notice>,
}

impl AccessVerdict {
    fn new(is_allowed: bool, path: PathBuf, rule: String) -> AccessVerdict {
        AccessVerdict { is_allowed, path, rule, remedies: Vec::new(), notice: None }
    }

    fn from_guard(guard: &Guard, access: Access, path: &Path) -> Result<AccessVerdict> {
        match guard.check(access, path) {
            Ok(allowed) => Ok(AccessVerdict::new(true, allowed.path, allowed.rule)),
            Err(Error::Denied(denial)) => {
                Ok(AccessVerdict::new(false, denial.path, denial.rule.to_string()))
            }
            Err(other) => Err(other),
        }
    }
}

pub(crate) fn check_access(
    config: &DispatchConfig,
    access: Access,
    path: &Path,
) -> Result<AccessVerdict> {
    match plan_view(config) {
        Ok(view) => judge_access(&view, access, path),
        Err(error) => {
            let guard = create_guard(&config.host, &config.grants, None, None)?;
            let notice = Some(Notice::from_refusal(&error));
            Ok(AccessVerdict { notice, ..AccessVerdict::from_guard(&guard, access, path)? })
        }
    }
}

fn plan_view(config: &DispatchConfig) -> Result<JailView> {
    let (journal, checkpoint) = (config.journal.as_ref(), config.checkpoint.as_ref());
    let inputs =
        DispatchInputs::new(&config.host, journal, checkpoint, config.grants.admit()?, None)?;
    try_each_arm(config, &inputs, |plan, _| {
        require_working_arm(&config.host, plan.arm())?;
        JailView::new(&inputs, &plan)
    })
}

fn judge_access(view: &JailView, access: Access, path: &Path) -> Result<AccessVerdict> {
    let verdict = AccessVerdict::from_guard(&view.guard, access, path)?;
    let path = view.grants.anchors().absolute(path).map_err(PolicyError::new)?;
    let operation = match access {
        Access::Device if verdict.path.starts_with("/dev") && !verdict.path.is_dir() => {
            FileOperation::Write
        }
        Access::Read | Access::Device => FileOperation::Read,
        Access::Write if verdict.path.is_dir() => FileOperation::CreateUnnamed,
        Access::Write => FileOperation::Create,
        Access::Exec => FileOperation::Exec,
        Access::Connect => FileOperation::Connect,
    };
    let file = simulate_syscall(view, operation, &path);
    let mut outcomes = list_outcomes(view, &file);
    let is_interpreter = outcomes.len() > 1;
    let allow = |rule: &str| AccessVerdict::new(true, file.path.clone(), rule.into());
    Ok(match outcomes.pop() {
        Some(Outcome::Refused(refusal)) => {
            let (refused_path, rule) = (refusal.denial.path.clone(), &refusal.denial.rule);
            let rule = match (&refusal.grant, &refusal.alias, view.locate(&refused_path)) {
                _ if is_interpreter && refused_path != verdict.path => {
                    format!("it needs the interpreter {}: {rule}", printable(&refused_path))
                }
                (None, Some(_), _) => "no grant covers a symlink in its path".into(),
                (Some(_), _, Location::Private(root)) => {
                    format!("{rule}, and the jail has its own {}", printable(root))
                }
                _ => rule.to_string(),
            };
            let remedies = suggest_grants(&view.grants, &[refusal]).0.into_keys().collect();
            let path = if is_interpreter { verdict.path } else { refused_path };
            AccessVerdict { remedies, ..AccessVerdict::new(false, path, rule) }
        }
        _ if is_interpreter => verdict,
        Some(Outcome::Exempt(rule)) => allow(rule),
        Some(Outcome::Granted(_)) if file.path.starts_with("/proc") => allow("read /proc"),
        Some(Outcome::Granted(_)) if file.path.starts_with("/dev/pts") => allow("device /dev/pts"),
        Some(Outcome::Granted(_)) if file.path == Path::new("/dev/ptmx") => {
            allow("a grant allows the use of terminals")
        }
        // The command can create the path and its ancestors, and then use it.
        Some(Outcome::Failed)
            if matches!(view.locate(&file.path), Location::Private(_))
                && matches!(access, Access::Read | Access::Write)
                && !file.path.exists() =>
        {
            allow(PRIVATE_DIRECTORY_RULE)
        }
        _ => verdict,
    })
}
