//! The process that the engine spawns from a wrapped argv. It performs one dispatch.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError};

use super::get_working_directory;
use super::request::{Request, StatusTarget, StoreSettings, WRAPPER_FLAG, malformed_argv_error};
use crate::checkpoint::{Recording, Store};
use crate::dispatch::CommandOptions;
use crate::error::{Context, PolicyError, Result};
use crate::escape::printable;
use crate::hint::Syntax;
use crate::host::{Host, HostOverrides};
use crate::journal::JournalLocation;
use crate::policy::{Deny, Grants};
use crate::sandbox::run_status::EXIT_FAILED;
use crate::sandbox::{RunStatus, Sandbox, StatusWriter};
use crate::status::ExitStatus;
use crate::sys::process::is_set_id;
use crate::sys::spawn::duplicate_inherited_fd;

/// Lets this executable serve as the wrapper of its own [wrapped](crate::Wrapped) commands. Call
/// it in `main`, directly after [`init`](crate::init). In a wrapper it does not return.
///
/// Whoever chooses this executable's arguments can then run any command with its privileges. A
/// program for which that matters sets [`Sandbox::wrapper`] instead.
pub fn init_wrapper() {
    Host::enable_own_wrapper();
    let mut args = std::env::args_os().skip(1);
    if args.next().is_none_or(|first| first != WRAPPER_FLAG) {
        return;
    }
    let exit_code = run_wrapper(&args.collect::<Vec<_>>()).unwrap_or_else(|error| {
        print_diagnostic(error);
        EXIT_FAILED
    });
    std::process::exit(exit_code.into())
}

fn print_diagnostic(message: impl Display) {
    let _ = io::stderr().write_all(format!("pinfold: {message}\n").as_bytes());
}

/// What a run reports besides its result.
struct Reporter {
    writer: Option<StatusWriter>,
    syntax: Syntax,
    /// `None` without a status channel, in which case warnings are printed.
    warnings: Option<Arc<Mutex<Vec<String>>>>,
    checkpoint: Option<String>,
}

impl Reporter {
    fn create_warning_sink(&self) -> impl Fn(String) + Send + Sync + use<> {
        let warnings = self.warnings.clone();
        move |warning| match &warnings {
            Some(warnings) => warnings.lock().unwrap_or_else(PoisonError::into_inner).push(warning),
            None => print_diagnostic(warning),
        }
    }

    fn finish(self, result: &Result<ExitStatus>) -> Result<RunStatus> {
        match result {
            Err(error) => print_diagnostic(error.render(self.syntax)),
            Ok(status) if status.kill_cause().is_some() && self.writer.is_none() => {
                print_diagnostic(status);
            }
            Ok(_) => {}
        }
        let mut status = RunStatus::new(result.as_ref(), self.syntax);
        status.checkpoint = self.checkpoint;
        if let Some((writer, warnings)) = self.writer.zip(self.warnings) {
            status.warnings.clone_from(&warnings.lock().unwrap_or_else(PoisonError::into_inner));
            writer.write(&status)?;
        }
        Ok(status)
    }
}

/// Returns the exit code. An error is one that cannot be written to the status channel.
fn run_wrapper(args: &[OsString]) -> Result<u8> {
    if is_set_id() {
        return Err(PolicyError::new("a set-user-ID executable cannot be a wrapper").into());
    }
    let (status_argument, args) = args.split_first().ok_or_else(malformed_argv_error)?;
    let writer = match StatusTarget::parse(status_argument)? {
        StatusTarget::None => None,
        StatusTarget::Fd(number) => Some(StatusWriter::from_inherited_fd(number)?),
        StatusTarget::File(real_path) => Some(StatusWriter::create_without_symlinks(&real_path)?),
    };
    let warnings = writer.is_some().then(Arc::default);
    let mut reporter = Reporter { writer, syntax: Syntax::Rust, warnings, checkpoint: None };
    let result = run_request(args, &mut reporter);
    Ok(reporter.finish(&result)?.propagate())
}

fn run_request(args: &[OsString], reporter: &mut Reporter) -> Result<ExitStatus> {
    let separator_index = args.iter().position(|arg| arg == "--");
    let Some((request_arguments, [_, argv @ ..])) =
        separator_index.filter(|index| index + 1 < args.len()).map(|index| args.split_at(index))
    else {
        return Err(malformed_argv_error().into());
    };
    let request = Request::read(request_arguments)?;
    reporter.syntax = request.syntax;
    let variables = request.variables.read()?;
    let grants = Grants::decode_parts(&request.rules, &variables.policy)?;

    let mut options =
        CommandOptions { argv: argv.into(), env: variables.command, ..request.options };
    let default_cwd = get_working_directory(&grants, &options);
    if request.inherits_cwd {
        let cwd = std::env::current_dir().context("find the wrapper's working directory")?;
        // The default keeps the symlinks through which the engine named it.
        if default_cwd.as_ref().and_then(|path| path.canonicalize().ok()).as_ref() != Some(&cwd) {
            options.cwd = Some(cwd);
        }
    }

    let (syntax, warn) = (request.syntax, reporter.create_warning_sink());
    let overrides = add_own_denies(request.overrides)?;
    let mut sandbox = Sandbox::new(grants.clone())
        .with_overrides(|defaults| *defaults = overrides)
        .emulation(request.allows_emulation)
        .on_notice(move |notice| warn(notice.render(syntax)));
    sandbox = reporter.writer.iter().fold(sandbox, Sandbox::protect_status);
    (sandbox.config.arm, sandbox.config.waived) = (request.arm, request.waived);
    sandbox.head_start(grants.net());
    sandbox.config.journal = request.journal.as_ref().map(JournalLocation::open).transpose()?;

    let duplicate_fd = |&number| {
        let fd = duplicate_inherited_fd(number).and_then(|fd| {
            reporter.writer.iter().try_for_each(|writer| writer.check_unshared(fd.as_fd()))?;
            Ok((number, fd))
        });
        fd.context(&format!("pass descriptor {number} to the command"))
    };
    let passed_fds = request.passed_fds.iter().map(duplicate_fd).collect::<Result<Vec<_>>>()?;
    let recording = request.store.map(|store| begin_recording(store, &grants, argv)).transpose()?;
    sandbox.config.checkpoint.clone_from(&recording);

    let mut command = sandbox.command(&argv[0]);
    command.options = options;
    for (number, fd) in passed_fds {
        command.fd(number, fd);
    }
    let result = command.supervise().map(|(status, _)| status);
    let finished =
        recording.map(|recording| finish_recording(&recording, result.is_err(), reporter));
    let status = result?;
    finished.transpose().map(|_| status)
}

/// Adds the denies for this executable's libraries, and removes those that a dispatch adds anyway.
fn add_own_denies(mut overrides: HostOverrides) -> Result<HostOverrides> {
    for own_store in Deny::for_checkpoint_stores(None) {
        overrides.extra_denies.retain(|deny| deny.label != own_store.label);
    }
    if overrides.helper.is_some() {
        let own_host = Host::default();
        let libraries = own_host.extra_libraries(true)?;
        overrides.extra_denies.extend(libraries.map(|path| Deny::for_sandbox_program(path)));
    }
    Ok(overrides)
}

fn begin_recording(
    settings: StoreSettings,
    grants: &Grants,
    argv: &[OsString],
) -> Result<Recording> {
    let cwd = grants.anchors().cwd.as_ref().map_err(PolicyError::new)?;
    let store = Store::new(settings.directory).max_size(settings.max_size);
    store.retention(settings.retention).begin(&cwd.real_path, argv.join(OsStr::new(" ")))
}

fn finish_recording(
    recording: &Recording,
    has_failed: bool,
    reporter: &mut Reporter,
) -> Result<()> {
    let checkpoint = recording.finish_run(has_failed);
    if let Some(failure) = recording.failure() {
        reporter.create_warning_sink()(format!(
            "the checkpoint refused {} of the command's changes, first to {}: {}",
            failure.count,
            printable(&failure.path),
            failure.cause
        ));
    }
    reporter.checkpoint = checkpoint?.map(|checkpoint| checkpoint.id().into());
    Ok(())
}
