//! The owner of one run's resources.

use std::os::fd::OwnedFd;

use super::DispatchConfig;
use super::checkpoint::list_change_events;
use super::git_guard::GitOperationGuard;
use super::jail_view::JailView;
use crate::arm::Jail;
use crate::cgroup::Cgroup;
use crate::checkpoint::Session;
use crate::egress::{Relay, RelayReport};
use crate::error::{Error, Result};
use crate::journal::{Backlog, Event, RunRecorder};
use crate::regate::Notice;
use crate::status::ExitStatus;

/// Resources that must outlive the jail's processes. They are released in declaration order.
#[derive(Debug)]
pub(super) struct RunResources {
    #[expect(dead_code, reason = "held only to be dropped")]
    pub cgroup: Option<Cgroup>,
    pub checkpoint_session: Option<Session>,
    pub relay: Option<Relay>,
    #[expect(dead_code, reason = "held only to be dropped")]
    pub retained_pins: Vec<OwnedFd>,
    #[expect(dead_code, reason = "held only to be dropped")]
    pub git_guard: Option<GitOperationGuard>,
}

/// A run whose jail is ready or running. However it ends, the jail is shut down first, then the
/// other resources are released, and then the `exit` event is recorded.
#[derive(Debug)]
pub(crate) struct Run {
    pub jail: Jail,
    /// Set if the broker observes the command.
    pub view: Option<JailView>,
    resources: RunResources,
    recorder: RunRecorder,
    backlog: Backlog,
}

impl Run {
    pub(super) fn new(jail: Jail, resources: RunResources, recorder: RunRecorder) -> Run {
        Run { jail, view: None, resources, recorder, backlog: Backlog::default() }
    }

    /// Records `event`. A journal error is reported by [`Run::finish`].
    pub(crate) fn record(&mut self, event: Event) {
        self.backlog.record(&self.recorder, event);
    }

    /// Ends a run whose command could not be started, and returns `error`.
    pub(super) fn abort(self, error: Error) -> Error {
        drop((self.jail, self.resources));
        if let Err(journal_error) = self.recorder.record(|| [Event::exit_with_error(&error)]) {
            tracing::error!("{journal_error}");
        }
        error
    }

    /// Ends a run whose command was started. Returns `outcome`, with any journal error added to
    /// the status, and the relay's verdicts.
    pub(crate) fn finish(
        mut self,
        config: &DispatchConfig,
        mut outcome: Result<ExitStatus>,
    ) -> (Result<ExitStatus>, RelayReport) {
        if outcome.is_ok() && self.jail.can_reap_in_background() {
            config.stage_pool.reap(self.jail);
        } else {
            drop(self.jail);
        }
        let mut relay_report = RelayReport::default();
        if let Some(relay) = &mut self.resources.relay {
            // A caller that killed the command does not wait for its data to be delivered.
            if !outcome.as_ref().is_ok_and(|status| status.signal() != Some(libc::SIGKILL)) {
                relay.abort();
            }
            relay.stop().into_iter().for_each(|event| self.backlog.record(&self.recorder, event));
            relay_report = relay.create_report();
        }
        if let Some(session) = self.resources.checkpoint_session.take()
            && self.recorder.is_recording()
        {
            self.backlog.queue(list_change_events(session));
        }
        drop(self.resources);
        let kill_cause = outcome.as_ref().ok().and_then(ExitStatus::kill_cause);
        self.backlog.queue(kill_cause.map(|cause| Event::Killed { cause: cause.name() }));
        let exit = outcome.as_ref().map_or_else(Event::exit_with_error, |&status| status.into());
        if let Err(error) = self.backlog.finish(&self.recorder, exit) {
            if let Ok(status) = &mut outcome {
                status.journal_error = Some(error.kind());
            }
            config.emit_warning(&Notice::JournalIncomplete(error.to_string()));
        }
        (outcome, relay_report)
    }
}
