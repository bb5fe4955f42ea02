//! The events that a guard records, and the handling of the journal file.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use pinfold::journal::{Event, records};
use pinfold::{Guard, Journal, Result};
use rustix::io::Errno;

use crate::support::{
    RecordingSink, ScopedMount, Scratch, TestSubprocess, append_test_event,
    assert_ancestor_of_deny, assert_contains, assert_denied, assert_errno, get_identity,
    list_directory, read_journal, rerun_in_subprocess, run_in_mount_namespace, scale_for_vm,
};

fn create_guard_with_journal(scratch: &Scratch, journal: Journal) -> Result<Guard> {
    Guard::with_journal(
        &scratch.policy().write(".").deny("key").env("TOKEN=dummy-token").freeze()?,
        journal,
    )
}

fn create_journaled_guard(scratch: &Scratch, name: &str) -> Result<Guard> {
    create_guard_with_journal(scratch, Journal::open(scratch.path(name))?)
}

#[test]
fn a_guard_records_each_access_with_its_inode_and_each_refusal_with_its_rule() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/link", "f");
    let guard = create_journaled_guard(&scratch, "journal").unwrap();
    guard.write("link", "").unwrap();
    let identity = get_identity(scratch.path("ws/f"));
    guard.open("f").unwrap();
    guard.rename("f", "g").unwrap();
    guard.remove_file("g").unwrap();
    assert_denied(guard.open("key"));

    let events = read_journal(scratch.path("journal"));
    assert_eq!(events[0]["event"], "run.begin");
    assert_eq!(events[0]["anchors"]["cwd"], scratch.workspace.to_str().unwrap());
    let expected = [("write", "f"), ("read", "f"), ("write", "f"), ("write", "g"), ("write", "g")];
    for (event, (access, name)) in events[1..].iter().zip(expected) {
        assert_eq!([&event["event"], &event["access"]], ["fs.access", access]);
        assert_eq!(event["judged"], scratch.workspace.join(name).to_str().unwrap());
        assert_eq!(
            [&event["dev"], &event["ino"]],
            [&identity.dev.to_string(), &identity.ino.to_string()]
        );
        assert_eq!(event["run"], events[0]["run"]);
    }
    assert_eq!(events[6]["event"], "fs.denied");
    assert_eq!(events[6]["rule"], format!("deny {}/key", scratch.workspace.display()));
    assert!(!scratch.read("journal").contains("dummy-token"));
}

#[test]
fn a_new_journal_is_private_and_denied_to_the_guard_that_writes_it() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/logs");
    let guard = create_journaled_guard(&scratch, "ws/logs/journal").unwrap();
    assert_eq!(
        scratch.path("ws/logs/journal").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_contains(guard.open("logs/journal").unwrap_err(), "(the journal)");
    assert_denied(guard.remove_file("logs/journal"));
    assert_ancestor_of_deny(guard.rename("logs", "moved"));
    guard.create("logs/other").unwrap();
}

#[test]
fn a_journal_must_be_a_regular_file_and_not_a_symlink() {
    let scratch = Scratch::new();
    scratch.create_symlink("link", "ws/created").create_symlink("linked", "ws");
    rustix::fs::mkfifoat(rustix::fs::CWD, scratch.path("fifo"), 0o600.into()).unwrap();
    assert_contains(Journal::open(scratch.path("link")).unwrap_err(), "it is a symlink");
    assert_contains(Journal::open(scratch.path("fifo")).unwrap_err(), "not a regular file");
    assert_errno(Journal::open(&scratch.workspace), Errno::ISDIR);
    assert_errno(Journal::open(scratch.path("absent/journal")), Errno::NOENT);
    assert!(list_directory(&scratch.workspace).is_empty());
    Journal::open(scratch.path("linked/journal")).unwrap();
}

#[test]
fn a_file_that_is_not_a_journal_is_rejected_unmodified() {
    let scratch = Scratch::new();
    let future_version = r#"{"v":2,"seq":0,"prev":"","event":"exec"}"#;
    for text in
        ["notes\n", "{\n  \"v\": 1\n}\n", "{\"a\":", "\n", "\0\0\0\0", "notes\n{", future_version]
    {
        scratch.write_file("foreign", text);
        assert_contains(
            create_journaled_guard(&scratch, "foreign").unwrap_err(),
            "use another file",
        );
        assert_eq!(scratch.read("foreign"), text);
    }
}

#[test]
fn any_path_is_recorded_losslessly_and_displayed_escaped() {
    let scratch = Scratch::new();
    let guard = create_journaled_guard(&scratch, "journal").unwrap();
    let (non_unicode, with_escapes) =
        (OsStr::from_bytes(b"\xff\n"), "a\n\"\\\x1b[2J\x7f\u{9b}\u{202e}é");
    guard.create(non_unicode).unwrap();
    guard.create(with_escapes).unwrap();

    let events = read_journal(scratch.path("journal"));
    let bytes = hex::decode(events[1]["judged"]["hex"].as_str().unwrap()).unwrap();
    assert_eq!(OsStr::from_bytes(&bytes), scratch.workspace.join(non_unicode));
    assert_eq!(events[2]["judged"], scratch.workspace.join(with_escapes).to_str().unwrap());
    let text = scratch.read("journal");
    let rendered: Vec<_> =
        records(text.as_bytes()).map(|record| record.unwrap().to_string()).collect();
    assert_eq!(rendered.len(), 3);
    for line in text.lines().chain(rendered.iter().map(String::as_str)) {
        assert!(
            !line.contains(|character: char| character.is_control() || character == '\u{202e}'),
            "{line:?}"
        );
    }
}

#[test]
fn an_operation_is_not_performed_if_the_sink_rejects_its_event() {
    let scratch = Scratch::new();
    scratch.write_file("ws/f", "kept");
    let sink = RecordingSink::with_capacity(2);
    let guard = create_guard_with_journal(&scratch, Journal::to(sink.clone())).unwrap();
    guard.open("f").unwrap();
    let failures = [
        guard.open("f").map(drop),
        guard.write("f", "lost"),
        guard.write_atomic("f", "lost"),
        guard.rename("f", "g"),
        guard.remove_file("f"),
    ];
    failures
        .into_iter()
        .for_each(|failure| assert_contains(failure.unwrap_err(), "the sink is full"));
    assert_eq!(
        (scratch.read("ws/f"), list_directory(&scratch.workspace).len()),
        ("kept".into(), 1)
    );
    let recorded = sink.events.lock().unwrap();
    assert!(
        matches!(&recorded[..], [(begin_run, Event::Begin(_)), (access_run, Event::Accessed { .. })] if begin_run == access_run)
    );
}

#[test]
fn threads_and_processes_share_one_chain() {
    const JOURNAL_PATH_VARIABLE: &str = "PINFOLD_TEST_JOURNAL";
    let event_count = scale_for_vm(200);
    if let Some(path) = std::env::var_os(JOURNAL_PATH_VARIABLE) {
        let shared = Journal::open(&path).unwrap();
        return std::thread::scope(|scope| {
            for journal in [shared.clone(), shared, Journal::open(&path).unwrap()] {
                scope.spawn(move || {
                    (0..event_count)
                        .for_each(|index| append_test_event(&journal, &index.to_string()).unwrap())
                });
            }
        });
    }
    let scratch = Scratch::new();
    let writers = [(); 4].map(|()| {
        rerun_in_subprocess(|command| command.env(JOURNAL_PATH_VARIABLE, scratch.path("journal")))
    });
    writers.into_iter().for_each(TestSubprocess::assert_passes);
    assert_eq!(read_journal(scratch.path("journal")).len(), 4 * 3 * event_count);
}

#[test]
fn waiting_for_the_journal_lock_times_out() {
    let scratch = Scratch::new();
    let journal = Journal::open(scratch.path("journal")).unwrap();
    let lock_holder = File::open(scratch.path("journal")).unwrap();
    lock_holder.lock().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                assert_eq!(
                    append_test_event(&journal, "late").unwrap_err().kind(),
                    io::ErrorKind::TimedOut
                )
            });
        }
    });
    lock_holder.unlock().unwrap();
    append_test_event(&journal, "in time").unwrap();
    assert_eq!(read_journal(scratch.path("journal")).len(), 1);
}

#[test]
fn a_truncated_journal_starts_a_new_chain_and_a_deleted_one_is_an_error() {
    let scratch = Scratch::new();
    let [first, second] = [(); 2].map(|()| Journal::open(scratch.path("journal")).unwrap());
    append_test_event(&first, "a").unwrap();
    scratch.write_file("journal", "");
    append_test_event(&second, "b").unwrap();
    append_test_event(&first, "c").unwrap();
    assert_eq!(read_journal(scratch.path("journal")).len(), 2);
    fs::remove_file(scratch.path("journal")).unwrap();
    assert_contains(append_test_event(&first, "d").unwrap_err(), "deleted");
}

#[test]
fn a_full_disk_is_an_error_that_leaves_the_chain_valid() {
    run_in_mount_namespace(|| {
        let scratch = Scratch::new();
        let _disk = ScopedMount::tmpfs(&scratch.home, c"size=128k");
        scratch.write_file("home/filler", [1; 64 << 10]).write_file("ws/f", "");
        let guard = create_journaled_guard(&scratch, "home/journal").unwrap();
        let open_count = (0..10_000).take_while(|_| guard.open("f").is_ok()).count();
        assert_errno(guard.open("f"), Errno::NOSPC);
        assert_eq!(read_journal(scratch.path("home/journal")).len(), 1 + open_count);
        fs::remove_file(scratch.path("home/filler")).unwrap();
        guard.open("f").unwrap();
        assert_eq!(read_journal(scratch.path("home/journal")).len(), 2 + open_count);
    });
}
