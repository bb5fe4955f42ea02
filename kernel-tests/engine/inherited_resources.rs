//! Inherited descriptors and process groups give a command no control over the caller's files or
//! processes.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use pinfold::{Guarantee, Journal};

use crate::support::{
    CommandOutput, ProbeSession, SandboxFixture, Scratch, build_unconfined_command,
    build_unconfined_probe, expect_stdout, for_each_arm, get_probe_path, read_journal,
};

#[test]
fn a_descriptor_that_is_open_for_reading_allows_no_metadata_change() {
    const SCRIPT: &str = r#"chmod 777 "$0"; touch -c -d @1 "$0"; cat "$0"
        echo >own && chmod 600 own && file=$(mktemp) && chmod 600 "$file" && rm "$file""#;
    for_each_arm(&[Guarantee::Landlock], |arm| {
        // On the mount arms, a path under the host's `/tmp` looks like one of the jail's own.
        for (parent, input) in [("/var/tmp", "file"), ("/tmp", "file"), ("/var/tmp", ".")] {
            let (scratch, host_scratch) = (Scratch::new(), Scratch::new_in(parent));
            let file = host_scratch.write_file("ws/file", "input").path("ws/file");
            fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
            let path = if input == "." { "/proc/self/fd/0/file" } else { "/proc/self/fd/0" };
            let run = |command: &mut Command| {
                let stdin = File::open(host_scratch.workspace.join(input)).unwrap();
                let stdout =
                    CommandOutput::capture(command.args(["-c", SCRIPT, path]).stdin(stdin))
                        .expect_success();
                let metadata = fs::metadata(&file).unwrap();
                (stdout, metadata.mode() & 0o777, metadata.mtime() == 1)
            };
            let readable = if input == "." { "" } else { "input" };
            let jailed = run(arm.build_command(&scratch, &["--write=."]).arg("sh"));
            assert_eq!(jailed, (readable.into(), 0o600, false), "{parent} {input}");
            assert_eq!(
                run(&mut build_unconfined_command(&scratch, "sh")),
                ("input".into(), 0o777, true)
            );
        }
    });
}

#[test]
fn a_descriptor_within_a_write_grant_starts_no_broker_for_metadata() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let input = File::open(scratch.write_file("ws/input", "").path("ws/input")).unwrap();
        let mut run = arm.build_command(&scratch, &["--write=.", "--journal=../journal"]);
        CommandOutput::capture(run.args(["chmod", "700", "/proc/self/fd/0"]).stdin(input))
            .expect_success();
        let broker_features = read_journal(scratch.path("journal"))[0]["broker"].clone();
        assert_eq!(
            broker_features.as_array().unwrap().contains(&"metadata".into()),
            !arm.has_mounts()
        );
    });
}

#[test]
fn a_renamed_journal_stays_denied() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let fixture = SandboxFixture::new(arm);
        let (path, rotated) = (fixture.scratch.path("ws/log"), fixture.scratch.path("ws/log.1"));
        let (unjournaled_sandbox, journal) =
            (fixture.sandbox.clone(), Journal::open(&path).unwrap());
        let fixture = fixture.map_sandbox(|sandbox| sandbox.journal(journal));
        fs::rename(&path, &rotated).unwrap();
        let script = "cat log.1 || echo unreadable; echo forged >>log.1 || echo unwritable";
        assert_eq!(
            expect_stdout(fixture.shell_command(script).output()),
            "unreadable\nunwritable\n"
        );
        assert!(fixture.sandbox.guard().unwrap().check(pinfold::Access::Read, &rotated).is_err());
        assert_eq!(read_journal(&rotated)[0]["event"], "run.begin");
        assert!(
            expect_stdout(unjournaled_sandbox.command("cat").arg(&rotated).output())
                .contains("run.begin")
        );
    });
}

#[test]
fn the_scheduling_of_processes_outside_the_jail_cannot_be_changed() {
    use std::os::unix::process::CommandExt;
    for_each_arm(&[Guarantee::Landlock], |arm| {
        let scratch = Scratch::new();
        // The kernel itself protects a process that has more capabilities. The probe drops them.
        let mut outside_command = build_unconfined_probe(&scratch);
        outside_command.process_group(0);
        let outside_process = ProbeSession::start(outside_command);
        let pid = outside_process.child.id();
        // The first argument selects a process or a group; 24576 is the idle I/O class.
        let calls = [
            format!("SYS_setpriority 0 {pid} 19"),
            format!("SYS_setpriority 1 {pid} 19"),
            "SYS_setpriority 1 0 19".into(),
            format!("SYS_ioprio_set 1 {pid} 24576"),
            "SYS_ioprio_set 2 0 24576".into(),
            format!("SYS_sched_setscheduler {pid} 3 [0]"),
            format!("SYS_sched_setaffinity {pid} 8 [-1]"),
        ];
        let count_successes = |command: &mut Command| {
            let input = scratch.write_file("calls", calls.join("\n") + "\n").path("calls");
            command.arg("calls").stdin(File::open(input).unwrap()).process_group(pid as i32);
            let results = CommandOutput::capture(command).expect_success();
            assert_eq!(results.lines().count(), calls.len());
            results.lines().filter(|result| result.starts_with("ok")).count()
        };
        let probe = get_probe_path();
        let flags = ["--read=.", "--read", probe.to_str().unwrap()];
        let jailed_count = count_successes(arm.build_command(&scratch, &flags).arg(&probe));
        let unconfined_count = count_successes(&mut build_unconfined_command(&scratch, &probe));
        assert_eq!((jailed_count, unconfined_count), (0, calls.len()));

        let own_child = "sleep 600 & renice -n 19 -p $! >/dev/null && nice -n 19 nice";
        assert_eq!(arm.run_shell(&scratch, &["--read=."], own_child).expect_success(), "19\n");
    });
}

#[test]
fn an_inherited_null_device_is_on_the_jails_own_mount() {
    for_each_arm(&[], |arm| {
        let script = "exec 3</dev/null; grep -h mnt_id /proc/self/fdinfo/0 /proc/self/fdinfo/3";
        let mount_ids = arm.run_shell(&Scratch::new(), &["--read=."], script).expect_success();
        let (inherited, opened) = mount_ids.trim_end().split_once('\n').unwrap();
        assert_eq!(inherited, opened);
    });
}
