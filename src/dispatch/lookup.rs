//! Looks up the program, and explains why it cannot be executed.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::DispatchInputs;
use super::program::read_interpreter;
use crate::access::{Access, Rights};
use crate::error::{Error, Result, Rule};
use crate::escape::{printable, quoted};
use crate::hint::{Hint, Remedy};
use crate::path::{ResolutionTrace, ResolvedPath, suggest_similar_path};
use crate::policy::Profile;

/// The directories that the C library's `execvp` searches when `PATH` is unset.
const DEFAULT_PATH: &str =
    if cfg!(target_env = "musl") { "/usr/local/bin:/bin:/usr/bin" } else { "/bin:/usr/bin" };

/// Why a program cannot be executed, and how to resolve that.
type ExecFailure = (String, Vec<Hint>);

/// Returns the path that `execvp` would execute on the host, and the resolution traces of the
/// program and its interpreter, whose symlinks must exist in the jail too.
pub(super) fn find_program(
    inputs: &DispatchInputs,
    program: &OsStr,
    search_path: Option<&OsStr>,
) -> Result<(PathBuf, Vec<ResolutionTrace>)> {
    let (cwd, search_path) = (&inputs.cwd, search_path.unwrap_or(DEFAULT_PATH.as_ref()));
    let not_found = || Error::NotFound {
        program: program.to_owned(),
        hints: vec![suggest_program(program.as_ref(), search_path, cwd)],
    };
    let path = match program.as_bytes().contains(&b'/') {
        true => program.into(),
        false => find_in_search_path(program, search_path, cwd).ok_or_else(not_found)?,
    };

    let cannot_run = |(reason, hints)| Error::CannotRun { program: path.clone(), reason, hints };
    let is_exec_granted =
        |file: &ResolvedPath| inputs.rights(&file.real_path).contains(Rights::EXEC);
    let resolution = ResolvedPath::resolve(&cwd.join(&path)).and_then(|resolved| {
        let stat = resolved.object().map(|(_, stat)| *stat)?;
        Ok((resolved, stat))
    });
    match resolution {
        Err(Errno::NOENT | Errno::NOTDIR) => Err(not_found()),
        Err(errno) => Err(cannot_run((io::Error::from(errno).to_string(), vec![]))),
        Ok((_, stat)) if !stat.file_type.is_file() => {
            Err(cannot_run(("it is not a file".into(), vec![])))
        }
        Ok((_, stat)) if stat.mode & 0o111 == 0 => Err(cannot_run((
            "it is not executable".into(),
            vec![format!("run: chmod +x {}", quoted(&path)).into()],
        ))),
        Ok((resolved, _)) if !is_exec_granted(&resolved) => Err(cannot_run(
            describe_exec_denial(inputs, "it", &resolved.real_path)
                .unwrap_or(("no grant covers it".into(), vec![])),
        )),
        Ok((resolved, _)) => {
            // The path of a script's interpreter may contain symlinks too, as in a Python venv.
            let interpreter = read_interpreter(&resolved.real_path)
                .and_then(|interpreter| ResolvedPath::resolve(&cwd.join(interpreter)).ok())
                .filter(is_exec_granted);
            let files = std::iter::once(resolved).chain(interpreter);
            Ok((path, files.map(|file| file.trace).collect()))
        }
    }
}

/// Returns the hint for a `program` that was not found.
fn suggest_program(program: &Path, search_path: &OsStr, cwd: &Path) -> Hint {
    let bytes = program.as_os_str().as_bytes();
    let find_similar = |directory: &Path| {
        suggest_similar_path(&cwd.join(directory).join(program)).filter(|path| is_executable(path))
    };
    let format_suggestion = |name: &OsStr| Hint::from(format!("did you mean `{}`?", quoted(name)));
    if bytes.contains(&b' ') {
        let remedy = Remedy::RunInShell(program.into());
        return Hint::new("pass each word as a separate argument, or use a shell", remedy);
    } else if bytes.contains(&b'/') {
        let default_hint =
            "check the path: a relative one starts at the command's working directory";
        return find_similar("".as_ref())
            .map_or(default_hint.into(), |similar| format_suggestion(similar.as_ref()));
    }
    if cwd.join(program).is_file() {
        format_suggestion(Path::new(".").join(program).as_ref())
    } else if let Some(profile) = suggest_profile(program) {
        Hint::new("install it on the host, then add its profile", Remedy::Profile(profile.name()))
    } else if let Some(similar) =
        std::env::split_paths(search_path).find_map(|directory| find_similar(&directory))
    {
        format_suggestion(similar.file_name().unwrap_or_default())
    } else {
        "it is in no directory of PATH: check its spelling, install it, or use its path".into()
    }
}

/// Returns the error for a `program` whose `execve` failed with `errno`.
pub(super) fn cannot_run_error(inputs: &DispatchInputs, program: &Path, errno: i32) -> Error {
    let resolve_existing = |path: &Path| {
        let resolved = ResolvedPath::resolve(&inputs.cwd.join(path)).ok()?;
        resolved.stat().is_some().then_some(resolved.real_path)
    };
    let find_reason = || {
        let real_program = resolve_existing(program)?;
        describe_exec_denial(inputs, "it", &real_program).or_else(|| {
            let interpreter = read_interpreter(&real_program)?;
            let subject = format!("its interpreter {}", printable(&interpreter));
            match resolve_existing(&interpreter) {
                Some(real_interpreter) => describe_exec_denial(inputs, &subject, &real_interpreter),
                None => Some((
                    format!("{subject} does not exist"),
                    vec!["install it, or correct the script's first line".into()],
                )),
            }
        })
    };
    let reason = matches!(errno, libc::ENOENT | libc::EACCES).then(find_reason).flatten();
    let (reason, hints) = reason.unwrap_or_else(|| match errno {
        libc::ENOENT => ("its ELF interpreter is missing or not granted".into(), vec![]),
        libc::ENOEXEC => (
            "it is not an executable for this machine, and has no `#!` line".into(),
            vec!["if it is a shell script, begin it with: #!/bin/sh".into()],
        ),
        _ => (io::Error::from_raw_os_error(errno).to_string(), vec![]),
    });
    Error::CannotRun { program: program.to_owned(), reason, hints }
}

/// If the policy denies executing `real_path`, returns the reason and the hints for granting
/// it. `subject` is how the message refers to the file.
fn describe_exec_denial(
    inputs: &DispatchInputs,
    subject: &str,
    real_path: &Path,
) -> Option<ExecFailure> {
    let grants = &inputs.admitted.grants;
    let guard = super::create_guard(inputs.host, grants, None, None).ok()?;
    let rule = guard.check(Access::Exec, real_path).err()?.denial()?.rule.clone();
    if rule != (Rule::NotGranted { layer: 0 }) {
        return Some((format!("{subject} is refused: {rule}"), vec![]));
    }
    let grant = match grants.layers()[0].has_exec_list {
        true => Remedy::Grant(Access::Exec, real_path.into()),
        false => Remedy::Grant(Access::Read, real_path.parent()?.into()),
    };
    let profile_hint = suggest_profile(real_path)
        .filter(|profile| !grants.profiles().contains(profile))
        .map(|profile| Hint::new("to grant its toolchain", Remedy::Profile(profile.name())));
    let hints = profile_hint.into_iter().chain([Hint::new("to grant it", grant)]).collect();
    Some((format!("{subject} is at {}, which is not granted", printable(real_path)), hints))
}

/// Returns the first file named `program` in `search_path` that the user may execute. If there is
/// none, returns the first that exists: `execvp` then fails with `EACCES`, not `ENOENT`.
fn find_in_search_path(program: &OsStr, search_path: &OsStr, cwd: &Path) -> Option<PathBuf> {
    let candidates = || std::env::split_paths(search_path).map(|directory| directory.join(program));
    candidates()
        .find(|candidate| is_executable(&cwd.join(candidate)))
        .or_else(|| candidates().find(|candidate| cwd.join(candidate).is_file()))
}

/// `access(2)` accounts for the file's owner, its ACL and a `noexec` mount; the mode does not.
fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}

/// Returns the profile of the toolchain that `program` belongs to, by its file name.
fn suggest_profile(program: &Path) -> Option<Profile> {
    let name = program.file_name()?.to_str()?.split(['.', '-']).next()?;
    Some(match name.trim_end_matches(|character: char| character.is_ascii_digit()) {
        "cargo" | "rustc" | "rustup" => Profile::Rust,
        "python" | "pip" | "pytest" | "uv" | "uvx" => Profile::Python,
        "node" | "npm" | "npx" | "pnpm" | "yarn" => Profile::Node,
        "go" | "gofmt" => Profile::Go,
        "java" | "javac" | "mvn" | "gradle" => Profile::Java,
        _ => return None,
    })
}
