//! The journal is on the disk before a command starts, and a later failure keeps its status.

use std::fs;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pinfold::journal::{Event, Sink};
use pinfold::{Guarantee, Journal, Notice};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::support::{
    CommandOutput, SandboxFixture, Scratch, for_each_arm, for_each_sandbox, get_probe_path,
    read_journal, run_isolated_with_mounts, wrap_command,
};

#[test]
fn a_command_starts_only_after_the_file_and_its_directory_are_synced() {
    for_each_arm(&[], |arm| {
        for system_call in ["fdatasync", "fsync"] {
            let (scratch, probe) = (Scratch::new(), get_probe_path());
            let run = |flags: &[&str]| {
                let mut command =
                    arm.build_command(&scratch, &[&["--journal=../journal"], flags].concat());
                let wrapper = [probe.to_str().unwrap(), "host-without", system_call];
                CommandOutput::capture(&mut wrap_command(
                    &scratch,
                    &wrapper,
                    command.args(["echo", "ran"]),
                ))
            };
            let message = run(&["--read=."]).expect_refusal();
            assert!(message.contains("sync the journal"), "{message}");
            let events = read_journal(scratch.path("journal"));
            let [.., exec, exit] = &events[..] else { panic!("{events:#?}") };
            assert_eq!((&exec["event"], &exit["event"]), (&"exec".into(), &"exit".into()));
            assert!(exit["error"].is_string() && exit["code"].is_null(), "{exit}");

            assert_eq!(run(&["--read=.", "--no-journal-sync"]).expect_success(), "ran\n");
        }
    });
}

#[test]
fn a_disk_that_fills_during_the_run_loses_neither_the_status_nor_the_exit_event() {
    run_isolated_with_mounts(|| {
        for_each_arm(&[Guarantee::Denies], |arm| {
            let scratch = Scratch::new();
            let disk = scratch.create_dir("disk").path("disk");
            mount("tmpfs", &disk, "tmpfs", MountFlags::empty(), c"size=1m").unwrap();
            let run = |denial_count: usize| {
                let script = format!(
                    "cat /dev/zero >../disk/filler; i=0
                     while [ $((i += 1)) -le {denial_count} ]; do echo >key$i.pem; done 2>&-
                     echo finished; exit 7"
                );
                let flags =
                    ["--write=.", "--write=../disk", "--deny=*.pem", "--journal=../disk/log"];
                let output = arm.run_shell(&scratch, &flags, &script);
                assert_eq!((output.code, &*output.stdout), (Some(7), "finished\n"), "{output:#?}");
                fs::remove_file(disk.join("filler")).unwrap();
                let events = read_journal(disk.join("log"));
                assert_eq!(events.last().unwrap()["code"], 7);
                let has_gap = events[events.len() - 2]["event"] == "journal.gap";
                (has_gap, output.stderr.contains("the journal is incomplete"))
            };
            assert_eq!(run(0), (false, false));
            assert_eq!(run(200), (true, true));
            unmount(&disk, UnmountFlags::DETACH).unwrap();
        });
    });
}

/// Accepts the first batch of events, and then fails `failure_count` times.
struct FailingSink {
    failure_count: usize,
    call_count: AtomicUsize,
    events: Arc<Mutex<Vec<Event>>>,
}

impl Sink for FailingSink {
    fn record(&self, _: &str, events: &[Event]) -> io::Result<()> {
        if (1..=self.failure_count).contains(&self.call_count.fetch_add(1, Relaxed)) {
            return Err(ErrorKind::StorageFull.into());
        }
        self.events.lock().unwrap().extend_from_slice(events);
        Ok(())
    }
}

fn add_failing_sink(
    fixture: SandboxFixture,
    failure_count: usize,
) -> (SandboxFixture, Arc<Mutex<Vec<Event>>>) {
    let events = Arc::<Mutex<_>>::default();
    let sink = FailingSink { failure_count, call_count: 0.into(), events: events.clone() };
    (fixture.map_sandbox(|sandbox| sandbox.journal(Journal::to(sink))), events)
}

#[test]
fn an_unrecorded_exit_keeps_the_status_and_the_output() {
    for_each_sandbox(|fixture| {
        let notices = Arc::<Mutex<Vec<Notice>>>::default();
        let received = notices.clone();
        let fixture = add_failing_sink(fixture, 1).0.map_sandbox(|sandbox| {
            sandbox.on_notice(move |notice| received.lock().unwrap().push(notice.clone()))
        });
        let output = fixture.shell_command("echo ran; exit 7").output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(7), &b"ran\n"[..]));
        assert_eq!(output.status.journal_error(), Some(ErrorKind::StorageFull));
        assert!(matches!(notices.lock().unwrap()[..], [Notice::JournalIncomplete(_)]));
        assert_eq!(fixture.shell_command("true").status().unwrap().journal_error(), None);
    });
}

#[test]
fn a_denial_that_the_journal_rejects_is_recorded_at_the_end() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let fixture = SandboxFixture::new(arm);
        let grants = fixture.scratch.policy().write(".").deny(".env").freeze().unwrap();
        let (fixture, events) =
            add_failing_sink(fixture.map_sandbox(|sandbox| sandbox.with_grants(grants)), 1);
        let status = fixture.shell_command("echo >.env; exit 7").output().unwrap().status;
        assert_eq!((status.code(), status.journal_error()), (Some(7), None));
        let events = events.lock().unwrap();
        assert!(
            matches!(events[..], [.., Event::Denied { .. }, Event::Exit { .. }]),
            "{events:#?}"
        );
    });
}
