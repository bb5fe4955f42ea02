//! Derives the result of an observed system call from the jail's plan.

use std::path::{Path, PathBuf};

use super::Observation;
use super::host_file::HostFile;
use crate::access::{Access, Rights};
use crate::checker::{CheckError, Operation};
use crate::dispatch::{JailView, Location, ProgramFormat, read_program_format};
use crate::error::{Denial, Rule};
use crate::host::Guarantee;
use crate::path::{DEV_NULL, ResolvedPath, Stat};
use crate::plan::{BrokerFeatures, JailLocalRule};
use crate::protocol::{FileOperation, ObservedFile, Presence};

/// The kernel fails an `execve` that needs more interpreters than this.
const MAX_INTERPRETERS: usize = 6;
const STREAM_PATHS: [&str; 4] = ["/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd"];

pub(super) const PRIVATE_DIRECTORY_RULE: &str =
    "it is in the jail's own temporary directory, not the host's (the baseline)";
const OWN_TERMINALS_RULE: &str = "the jail has its own terminals (the baseline)";
const OUTPUT_ANCESTOR_RULE: &str = "it is a missing ancestor of a write grant";

pub(super) enum Outcome {
    /// The grants allow it on a file of the host. A deny can still make the broker refuse it.
    Granted(Observation),
    /// It succeeds without a grant, for this reason.
    Exempt(&'static str),
    /// It would also fail unconfined.
    Failed,
    Refused(Refusal),
}

pub(super) struct Refusal {
    pub denial: Denial,
    /// The grant that would allow it, or `None` if no grant can or none is missing.
    pub grant: Option<(Access, PathBuf)>,
    /// A path to grant so that the jail contains the symlinks that lead to the file.
    pub alias: Option<(Access, PathBuf)>,
    /// Whether any grant beneath the path would allow it too.
    pub is_lookup: bool,
}

impl Refusal {
    fn new(access: Access, path: &Path, rule: Rule) -> Refusal {
        let denial = Denial { access, path: path.to_owned(), rule };
        Refusal { denial, grant: None, alias: None, is_lookup: false }
    }
}

fn refuse_always(access: Access, path: &Path, reason: &str) -> Outcome {
    Outcome::Refused(Refusal::new(access, path, Rule::Builtin { reason: reason.into() }))
}

/// A refusal of `access` to `path` for lack of `grant`.
fn refuse_ungranted(
    view: &JailView,
    access: Access,
    path: &Path,
    grant: (Access, &Path),
) -> Refusal {
    let layer = view.find_narrower_layer(grant.0, grant.1).unwrap_or(0);
    let needs_no_exec = grant.0 == Access::Exec && !view.grants.layers()[0].has_exec_list;
    let grant = (if needs_no_exec { Access::Read } else { grant.0 }, grant.1.to_owned());
    let refusal = Refusal::new(access, path, Rule::NotGranted { layer });
    Refusal { grant: (layer == 0).then_some(grant), ..refusal }
}

fn grant_whole(access: Access, path: &Path) -> Outcome {
    let (path, operation) = (path.to_owned(), FileOperation::Read);
    Outcome::Granted(Observation::Access { access, path, operation, is_new: false, alias: None })
}

fn select_access(operation: FileOperation, stat: Option<&Stat>) -> Access {
    to_checked_operation(operation).access(stat)
}

fn to_checked_operation(operation: FileOperation) -> Operation {
    use FileOperation::*;
    match operation {
        Stat | Chdir | Read => Operation::Read,
        CheckWritable | Write | Create | CreateExclusive | CreateDirectory | CreateTemporary
        | CreateUnnamed => Operation::Write,
        CreateSpecial | Replace | Remove => Operation::ModifyEntry,
        SetAttr => Operation::SetAttr,
        Exec => Operation::Exec,
        Connect => Operation::Connect,
    }
}

/// Returns the outcome for `file`, and for an `execve` also that of each interpreter.
pub(super) fn list_outcomes(view: &JailView, file: &ObservedFile) -> Vec<Outcome> {
    let mut outcomes = vec![judge_file(view, file)];
    while outcomes.len() <= MAX_INTERPRETERS
        && let Some(Outcome::Granted(Observation::Access {
            operation: FileOperation::Exec,
            path,
            ..
        })) = outcomes.last()
    {
        let outcome = match read_program_format(path) {
            Some(ProgramFormat::Script(interpreter) | ProgramFormat::Dynamic(interpreter)) => {
                let path = view.cwd.join(interpreter);
                judge_file(view, &simulate_syscall(view, FileOperation::Exec, &path))
            }
            Some(ProgramFormat::Compat32) => {
                refuse_always(Access::Exec, path, "a jail cannot run a 32-bit program")
            }
            None => break,
        };
        outcomes.push(outcome);
    }
    outcomes
}

/// Returns what the broker would report if a command applied `operation` to the absolute `path`.
pub(super) fn simulate_syscall(
    view: &JailView,
    operation: FileOperation,
    path: &Path,
) -> ObservedFile {
    let mut file = ObservedFile {
        operation,
        path: path.to_owned(),
        alias: PathBuf::new(),
        presence: Presence::Unreachable,
        follows_symlink: true,
        has_generated_name: false,
    };
    // On the host, these would resolve to this process's descriptors.
    let is_stream = STREAM_PATHS.iter().any(|stream| path.starts_with(stream));
    let Some(resolved) = ResolvedPath::resolve(path).ok().filter(|_| !is_stream) else {
        return file;
    };
    let trace = &resolved.trace;
    let hidden_index = trace.symlinks.iter().position(|(symlink, _)| !view.is_visible(symlink));
    let unresolved = hidden_index.and_then(|index| trace.alternate_paths.get(index));
    file.path = unresolved.unwrap_or(&resolved.real_path).clone();
    file.alias = trace.alternate_paths.first().cloned().unwrap_or_default();
    file.presence = match view.locate(&file.path) {
        Location::Host => Presence::of(&resolved.lookup),
        _ if view.is_visible(&file.path) => Presence::Present,
        Location::Private(root) if file.path.parent() == Some(root) => Presence::Absent,
        _ => Presence::Unreachable,
    };
    file
}

fn judge_file(view: &JailView, file: &ObservedFile) -> Outcome {
    let is_present = file.presence == Presence::Present;
    let operation = match file.operation {
        operation if is_present && operation.is_exclusive() => FileOperation::Stat,
        operation => operation,
    };
    let is_write = select_access(operation, None) == Access::Write;
    let home_path = view.find_real_home_path(&file.path).filter(|_| !is_present || is_write);
    if home_path.is_none()
        && let Some(outcome) = judge_local_file(view, file, operation)
    {
        return outcome;
    }
    let host_file = match (&home_path, view.locate(&file.path)) {
        (Some(path), _) => HostFile::resolve(path, file.follows_symlink),
        (None, Location::Host) => Some(HostFile::observe(view, file)),
        (None, _) if is_present => Some(HostFile::observe(view, file)),
        (None, _) => HostFile::resolve(&file.path, file.follows_symlink),
    };
    let Some(host_file) = host_file else { return Outcome::Failed };
    match host_file.select_operation(operation) {
        Some(operation)
            if file.has_generated_name
                && host_file.is_new()
                && !operation.needs_parent()
                && !view.is_output_root(&host_file.path) =>
        {
            judge_host_file(view, &host_file, FileOperation::CreateTemporary)
        }
        Some(operation) => judge_host_file(view, &host_file, operation),
        None => Outcome::Failed,
    }
}

/// Judges the paths that a jail provides itself, or that no ordinary grant can name.
fn judge_local_file(
    view: &JailView,
    file: &ObservedFile,
    operation: FileOperation,
) -> Option<Outcome> {
    let (path, access) = (file.path.as_path(), select_access(operation, None));
    let is_present = file.presence == Presence::Present;
    if let Location::Private(_) = view.locate(path) {
        let may_execute = view.grants.temp_dir_rights().contains(Rights::EXEC);
        if is_present && operation == FileOperation::Exec && !may_execute {
            let reason = "with an exec list, the jail's temporary files cannot be executed";
            return Some(refuse_always(access, path, reason));
        }
        return (is_present || (operation.is_creation() && file.presence == Presence::Absent))
            .then_some(Outcome::Exempt(PRIVATE_DIRECTORY_RULE));
    }
    Some(match path {
        _ if path.starts_with("/proc") => match access {
            _ if operation.is_lookup() => Outcome::Exempt("metadata in /proc is visible"),
            Access::Read if view.grants.may_read_proc() => grant_whole(access, "/proc".as_ref()),
            Access::Read => {
                Outcome::Refused(refuse_ungranted(view, access, path, (access, "/proc".as_ref())))
            }
            _ if is_present => {
                let reason = "/proc is read-only, except for the names and OOM scores of the \
                              jail's processes; with mounts, `O_CREAT` on those needs a deny";
                refuse_always(access, path, reason)
            }
            _ => Outcome::Failed,
        },
        _ if STREAM_PATHS.iter().any(|stream| path.starts_with(stream)) => {
            match view.grants.has_baseline() || !view.has_mounts() {
                true => Outcome::Exempt("a command can reopen its own descriptors"),
                false => refuse_always(access, path, "only the baseline provides this symlink"),
            }
        }
        _ if path == Path::new("/dev") && operation == FileOperation::Read => {
            match view.has_local_rule(JailLocalRule::Dev) {
                true => Outcome::Exempt("the jail has its own /dev (the baseline)"),
                false => refuse_always(access, path, "the host's /dev cannot be listed"),
            }
        }
        _ if ["/dev/pts", "/dev/ptmx"].iter().any(|terminal| path.starts_with(terminal)) => {
            return judge_terminal(view, file, operation);
        }
        _ if path == Path::new("/dev/console") && is_present && view.has_mounts() => {
            Outcome::Exempt("it is the command's terminal")
        }
        _ => return None,
    })
}

/// A pty's number differs between runs, so the grant names the multiplexer or the directory.
fn judge_terminal(
    view: &JailView,
    file: &ObservedFile,
    operation: FileOperation,
) -> Option<Outcome> {
    let grant_path = Path::new(if view.has_mounts() { "/dev/ptmx" } else { "/dev/pts" });
    let is_present = file.presence == Presence::Present;
    let is_multiplexer = file.path.ends_with("ptmx");
    let mut accesses = [Access::Device, Access::Write].into_iter();
    Some(match accesses.find(|&access| view.is_granted(access, grant_path)) {
        _ if view.is_inherited(&file.path) && !view.has_mounts() => {
            Outcome::Exempt("it is the command's terminal")
        }
        _ if is_present && operation.is_lookup() => Outcome::Exempt("its metadata is visible"),
        _ if view.has_local_rule(JailLocalRule::Devpts) && !is_present => {
            match file.path.exists() {
                true => refuse_always(Access::Device, &file.path, "the jail has its own /dev/pts"),
                false => Outcome::Failed,
            }
        }
        _ if view.has_local_rule(JailLocalRule::Devpts) && view.grants.has_baseline() => {
            Outcome::Exempt(OWN_TERMINALS_RULE)
        }
        Some(access)
            if is_present
                && (access == Access::Device || view.has_local_rule(JailLocalRule::Ptmx)) =>
        {
            grant_whole(access, grant_path)
        }
        // The broker emulates only an open that can write.
        _ if is_multiplexer
            && operation != FileOperation::Read
            && view.features.contains(BrokerFeatures::PRIVATE_FILES) =>
        {
            Outcome::Exempt(OWN_TERMINALS_RULE)
        }
        _ if is_multiplexer => {
            let grant = (Access::Device, grant_path);
            Outcome::Refused(refuse_ungranted(view, Access::Device, &file.path, grant))
        }
        _ => return None,
    })
}

fn judge_host_file(view: &JailView, file: &HostFile, operation: FileOperation) -> Outcome {
    let (path, access) = (file.path.as_path(), select_access(operation, file.stat.as_ref()));
    let is_own_entry = view.is_output_root(path) && operation != FileOperation::CreateSpecial;
    let mut grant = match path.parent() {
        Some(parent) if operation.needs_parent() && !is_own_entry => (access, parent),
        _ => (access, path),
    };
    // Without mounts, the command has no Landlock rule on a deferred output itself.
    if operation == FileOperation::Exec
        && !view.has_mounts()
        && let Some(output) = view.find_output(path)
    {
        grant.1 = &output.parent;
    }
    let is_granted = view.is_granted(grant.0, grant.1);
    let is_masked = view.locate(path) == Location::Masked && operation != FileOperation::Stat;
    if !file.is_hidden && !is_masked {
        if is_granted {
            return file.to_granted_outcome(access, operation);
        } else if let Some(reason) = find_exemption(view, file, operation) {
            return Outcome::Exempt(reason);
        }
    } else if operation == FileOperation::CreateDirectory && view.is_output_ancestor(path) {
        return Outcome::Exempt(OUTPUT_ANCESTOR_RULE);
    }
    if !file.is_permitted(operation) {
        return Outcome::Failed;
    }
    if let Some(rule) = find_deny(view, file, operation) {
        return Outcome::Refused(Refusal::new(access, path, rule));
    } else if view.locate(path) == Location::Masked {
        return refuse_always(access, path, "it belongs to the sandbox itself");
    } else if access == Access::Write && file.stat.as_ref().is_some_and(Stat::is_device) {
        return refuse_always(access, path, "a device node cannot be changed");
    }
    // Another grant covers the target, so the alias needs only an access that it includes.
    let alias_access =
        if matches!(access, Access::Write | Access::Exec) { Access::Read } else { access };
    let alias = file.find_hidden_alias(view).map(|alias| match operation.needs_parent() {
        true => (alias_access, alias.parent().unwrap_or(alias).to_owned()),
        false => (alias_access, alias.to_owned()),
    });
    let mut refusal = refuse_ungranted(view, access, path, grant);
    refusal.is_lookup = operation.is_lookup();
    refusal.alias = alias.filter(|_| refusal.grant.is_some());
    refusal.grant.take_if(|_| is_granted);
    match is_granted && refusal.alias.is_none() {
        true => Outcome::Failed,
        false => Outcome::Refused(refusal),
    }
}

/// Returns the reason that `operation` succeeds on a visible file without a grant.
fn find_exemption(
    view: &JailView,
    file: &HostFile,
    operation: FileOperation,
) -> Option<&'static str> {
    use FileOperation::*;
    Some(match operation {
        Stat | Chdir => "its metadata is visible",
        Read if view.is_listable(&file.path) => {
            "it is an ancestor of a grant, and lists only the entries that lead to one"
        }
        CheckWritable if !view.has_mounts() => "its metadata is visible",
        Read | Write | Create | CheckWritable if file.path == Path::new(DEV_NULL) => {
            "/dev/null is always allowed"
        }
        Read | Write | Create | SetAttr if view.is_inherited(&file.path) => {
            "the command inherits a descriptor for it"
        }
        CreateDirectory if view.is_output_ancestor(&file.path) => OUTPUT_ANCESTOR_RULE,
        Connect if view.is_waived(Guarantee::Sockets) => "the guarantee `sockets` is waived",
        SetAttr if view.is_waived(Guarantee::Metadata) && !view.has_mounts() => {
            "the guarantee `metadata` is waived"
        }
        _ => return None,
    })
}

/// Returns the rule that no grant can override, if one covers `file`.
fn find_deny(view: &JailView, file: &HostFile, operation: FileOperation) -> Option<Rule> {
    let (checker, operation) = (view.guard.checker(), to_checked_operation(operation));
    let aliases = file.alias.as_slice();
    match checker.check_path(operation, &file.path, aliases, file.stat.as_ref()) {
        Err(CheckError::Other(error)) => Some(error.denial()?.rule.clone())
            .filter(|rule| !matches!(rule, Rule::NotGranted { .. } | Rule::DeviceName)),
        _ => None,
    }
}

/// Returns the outcomes of a rename or a hard link: for each path, and for the move between them.
pub(super) fn list_move_outcomes(view: &JailView, files: &[ObservedFile; 2]) -> Vec<Outcome> {
    let mut outcomes = files.each_ref().map(|file| judge_file(view, file));
    if outcomes.iter().any(|outcome| matches!(outcome, Outcome::Failed)) {
        return Vec::new();
    }
    let [from, to] = [0, 1].map(|index| match &outcomes[index] {
        Outcome::Refused(refusal) => &refusal.denial.path,
        _ => &files[index].path,
    });
    let move_outcome = judge_move(view, from, to);
    // Without mounts, a file or directory can be renamed to a deferred output.
    let may_be_output = !view.has_mounts()
        && files[1].operation == FileOperation::Replace
        && !files[1].has_generated_name
        && from.symlink_metadata().is_ok_and(|source| source.is_file() || source.is_dir())
        && to.symlink_metadata().is_err();
    if let Outcome::Refused(Refusal { denial, grant: Some((_, path)), .. }) = &mut outcomes[1]
        && may_be_output
    {
        path.clone_from(&denial.path);
    }
    outcomes.into_iter().chain([move_outcome]).collect()
}

/// Judges a rename or a hard link, apart from the access to each of its paths. The kernel refuses
/// one that crosses mounts, and each write grant is a mount.
fn judge_move(view: &JailView, from: &Path, to: &Path) -> Outcome {
    let (Some(source_parent), Some(target_parent)) = (from.parent(), to.parent()) else {
        return Outcome::Failed;
    };
    let ancestor = find_common_ancestor(source_parent, target_parent);
    let is_writable = |path| view.is_granted(Access::Write, path);
    let required = if view.has_mounts() { ancestor } else { source_parent };
    if (is_writable(required) && is_writable(target_parent))
        || [from, to].iter().all(|path| view.is_output_root(path))
    {
        return Outcome::Granted(Observation::Moved { from: from.into(), to: to.into() });
    }
    let get_device = |path: &Path| {
        let stat = HostFile::resolve(path, true)?.stat?;
        (!matches!(view.locate(path), Location::Private(_))).then_some(stat.id.dev)
    };
    let is_possible = get_device(source_parent).is_some()
        && get_device(source_parent) == get_device(target_parent)
        && HostFile::resolve(from, false)
            .is_some_and(|file| file.stat.is_none() || file.is_permitted(FileOperation::Remove));
    match is_possible && source_parent != target_parent && !is_writable(required) {
        true => {
            Outcome::Refused(refuse_ungranted(view, Access::Write, from, (Access::Write, required)))
        }
        false => Outcome::Failed,
    }
}

pub(super) fn find_common_ancestor<'a>(first: &'a Path, second: &Path) -> &'a Path {
    first.ancestors().find(|ancestor| second.starts_with(ancestor)).unwrap_or(first)
}
