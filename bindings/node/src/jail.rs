//! Starts a command on a thread of its own, and sends its events to JavaScript.

use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Weak};

use napi::Status;
use napi::bindgen_prelude::{Buffer, Either, External, FnArgs, Function};
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi_derive::napi;
use pinfold::{Command, PendingDispatch, Sandbox, Stdio};
use pinfold_bindings::{
    CommandOptions, Text, describe_explanation, describe_notice, describe_status, parse,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::SYNTAX;
use crate::descriptors::{StdioSource, connect_stdio, open_stdio};
use crate::handle::Handle;
use crate::reply::{Failure, Output, Reply, catch_panic, os_error, parse_json, run_now};
use crate::sandbox::SandboxState;
use crate::supervise::{Completion, SignalQueue, supervise_child};
use crate::threads::spawn_task;

/// A command's stdout and stderr.
type CapturedOutput = [Vec<u8>; 2];

/// An event, then the captured stdout and stderr if they are not empty.
type EventArgs = FnArgs<(Event, Option<Buffer>, Option<Buffer>)>;

/// The exit code of a command about which nothing else is to be reported, or JSON.
type Event = Either<i32, String>;

/// It does not keep the event loop alive: `lib/jail.ts` does, until `unref`.
type Listener = ThreadsafeFunction<EventArgs, (), EventArgs, Status, false, true>;

fn send_event(listener: &Listener, event: Event, outputs: Option<CapturedOutput>) {
    let to_buffer = |bytes: Vec<u8>| (!bytes.is_empty()).then(|| bytes.into());
    let [stdout, stderr] = outputs.unwrap_or_default().map(to_buffer);
    listener.call((event, stdout, stderr).into(), ThreadsafeFunctionCallMode::NonBlocking);
}

fn send_json_event(listener: &Listener, event: Value) {
    send_event(listener, Either::B(event.to_string()), None);
}

/// The program, its arguments, and any settings.
#[derive(Deserialize)]
pub(crate) struct CommandRequest(Text, Vec<Text>, Option<CommandSettings>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CommandSettings {
    argv0: Option<Text>,
    /// Set in a worker thread.
    caller_env: Option<Vec<(Text, Text)>>,
    options: Value,
}

impl CommandRequest {
    /// Returns the command, and whether it has the `explain` option. Call it on the JavaScript
    /// thread, where no assignment to `process.env` can run concurrently.
    pub(crate) fn build_command(self, sandbox: &Sandbox) -> pinfold::Result<(Command, bool)> {
        let CommandRequest(program, args, mut settings) = self;
        let mut command = sandbox.command(program.0);
        command.args(args);
        match settings.as_mut().and_then(|settings| settings.caller_env.take()) {
            Some(pairs) => {
                command.caller_env(pairs.into_iter().map(|(name, value)| (name.0, value.0)))
            }
            None => command.caller_env(std::env::vars_os()),
        };
        let Some(settings) = settings else { return Ok((command, false)) };
        let options: CommandOptions = parse(settings.options, SYNTAX)?;
        options.apply(&mut command);
        if let Some(argv0) = settings.argv0 {
            command.arg0(argv0);
        }
        Ok((command, options.is_explain_enabled()))
    }
}

/// Kills the jail when it is finalized, which also happens when a worker thread is terminated.
struct JailOwner(Weak<SignalQueue>);

impl JailOwner {
    fn send_signal(&self, signal: i32) {
        if let Some(signal_queue) = self.0.upgrade() {
            signal_queue.push(signal);
        }
    }
}

impl Drop for JailOwner {
    fn drop(&mut self) {
        self.send_signal(libc::SIGKILL);
    }
}

/// For `run`, `streams` is `maxBuffer`: the jail's thread writes the input and collects the output.
/// For `spawn`, it is the JSON of `stdio`. Returns the jail's handle, and for `spawn` this process's
/// descriptor for each pipe.
#[napi]
pub fn start_jail(
    sandbox: &External<Handle>,
    request: String,
    streams: Either<f64, String>,
    input: Option<&[u8]>,
    listener: Function<EventArgs, ()>,
) -> Reply {
    run_now(|| {
        let sandbox = sandbox.get::<SandboxState>()?.sandbox.clone();
        let streams = match streams {
            Either::A(max_buffer) => Either::A(max_buffer),
            Either::B(stdio) => Either::B(open_stdio(&parse_json::<Vec<StdioSource>>(&stdio)?)?),
        };
        // The thread runs the re-gate while `job` is built. On an error, `job_sender` is dropped and
        // the thread's task returns.
        let (job_sender, job_receiver) = sync_channel::<Job>(1);
        let thread_sandbox = sandbox.clone();
        spawn_task(move || run_jail_thread(thread_sandbox, &job_receiver))
            .map_err(|error| os_error("start a thread for the jail", None, error))?;
        let listener = listener.build_threadsafe_function().weak::<true>().build();
        let listener: Arc<Listener> = Arc::new(listener.map_err(|error| {
            os_error("create the jail's listener", None, std::io::Error::other(error.to_string()))
        })?);
        let notice_listener = listener.clone();
        let sandbox = sandbox.on_notice(move |notice| {
            let event = json!({ "type": "warning", "warning": describe_notice(notice, SYNTAX) });
            send_json_event(&notice_listener, event);
        });
        let (mut command, is_explain_enabled) =
            parse_json::<CommandRequest>(&request)?.build_command(&sandbox)?;
        let input = input.unwrap_or_default().to_vec();
        let (pipes, max_buffer) = match streams {
            Either::A(max_buffer) => {
                let stdin = if input.is_empty() { Stdio::null() } else { Stdio::piped() };
                command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
                (None, Some(max_buffer as usize))
            }
            Either::B(ends) => (Some(connect_stdio(&mut command, ends)), None),
        };
        let signal_queue = Arc::new(SignalQueue::new()?);
        let owner = JailOwner(Arc::downgrade(&signal_queue));
        let job = Job { command, input, max_buffer, is_explain_enabled, signal_queue, listener };
        // The thread keeps `job_receiver` until it receives `job`.
        let _ = job_sender.send(job);
        let to_numbers = |pipes: Vec<Option<OwnedFd>>| {
            Value::from_iter(pipes.into_iter().map(|pipe| pipe.map(IntoRawFd::into_raw_fd)))
        };
        Ok(pipes.map(to_numbers).map_or_else(Output::default, Output::from).with_object(owner))
    })
}

#[napi]
pub fn signal_jail(jail: &External<Handle>, signal: i32) -> Reply {
    run_now(|| {
        jail.get::<JailOwner>()?.send_signal(signal);
        Ok(())
    })
}

fn run_jail_thread(sandbox: Sandbox, job_receiver: &Receiver<Job>) {
    let pending = catch_panic(move || Ok(sandbox.begin_dispatch()));
    let Ok(job) = job_receiver.recv() else { return };
    let listener = job.listener.clone();
    // `run` consumes the job, so its descriptors are closed before the last event is sent.
    match catch_panic(|| job.run(pending?)) {
        Ok((event, outputs)) => send_event(&listener, event, outputs),
        Err(Failure(view)) => {
            send_json_event(&listener, json!({ "type": "failed", "failure": view }))
        }
    }
}

struct Job {
    command: Command,
    input: Vec<u8>,
    /// Set if the output is captured.
    max_buffer: Option<usize>,
    is_explain_enabled: bool,
    signal_queue: Arc<SignalQueue>,
    listener: Arc<Listener>,
}

impl Job {
    /// Returns the event for the command's exit, and the output if it is captured.
    fn run(mut self, pending: PendingDispatch) -> Result<(Event, Option<CapturedOutput>), Failure> {
        let mut child = self.command.spawn_pending(pending)?;
        // It holds the command's ends of the pipes, which would delay their end of file.
        drop(self.command);
        if self.max_buffer.is_none() {
            send_json_event(&self.listener, json!({ "type": "started", "pid": child.id() }));
        }
        let max_buffer = self.max_buffer.unwrap_or_default();
        let Completion { status, outputs, overflow_index } =
            supervise_child(&mut child, &self.signal_queue, &self.input, max_buffer)?;
        let has_details = self.is_explain_enabled
            || overflow_index.is_some()
            || status.kill_cause().is_some()
            || status.journal_error().is_some();
        let describe_exit = || {
            let explain = || describe_explanation(&child.explanation(), SYNTAX);
            json!({
                "type": "exited",
                "status": describe_status(&status),
                "explanation": self.is_explain_enabled.then(explain),
                "overflow": overflow_index.map(|index| ["stdout", "stderr"][index]),
            })
        };
        let event = match status.code().filter(|_| !has_details) {
            Some(code) => Either::A(code),
            None => Either::B(describe_exit().to_string()),
        };
        Ok((event, self.max_buffer.map(|_| outputs)))
    }
}
