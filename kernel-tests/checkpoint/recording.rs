//! What a run records, what it saves, and what stays out of the store.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::fixture::{CheckpointFixture, for_each_fixture, with_one_fixture};
use super::snapshot::assert_identical;
use crate::support::CommandOutput;
use crate::support::for_each_broker_arm;
use crate::support::{SECRET, Scratch, is_in_vm, read_journal, report_skip};

#[test]
fn a_removed_project_is_restored_with_its_inodes_and_nothing_is_copied() {
    for_each_fixture(|fixture| {
        fixture.run_on_host("mkdir -p src .git/objects; echo one >src/file; echo two >.git/objects/pack; chmod 444 .git/objects/pack");
        let read_ino = || fs::metadata(fixture.scratch.path("ws/src/file")).unwrap().ino();
        let (before, ino) = (fixture.snapshot(), read_ino());
        fixture.record_script(&[], "mv src moved; rm -rf ./* .git").expect_success();
        assert_eq!(fixture.snapshot().len(), 1);
        let data = fixture.store().directory().join(fixture.get_latest_id()).join("data");
        assert_eq!(fs::metadata(data).unwrap().len(), 0);
        fixture.assert_rollback_restores(&before, "");
        assert_eq!(read_ino(), ino);
    });
}

#[test]
fn a_file_is_copied_once_and_its_holes_are_not_stored() {
    with_one_fixture(|fixture| {
        fixture.run_on_host("echo start >sparse; truncate -s 64G sparse; echo end >>sparse");
        fixture
            .record_script(
                &["--checkpoint-max-size=1M"],
                "for n in 1 2 3; do echo $n >sparse; done",
            )
            .expect_success();
        let data = fixture.store().directory().join(fixture.get_latest_id()).join("data");
        assert!(fs::metadata(data).unwrap().len() <= (64 << 30) + 4);
        fixture.run_pinfold(&["rollback"]).expect_success();
        assert_eq!(fixture.run_on_host("head -c 6 sparse; tail -c 4 sparse"), "start\nend\n");
        let metadata = fs::metadata(fixture.scratch.path("ws/sparse")).unwrap();
        assert!(metadata.len() == (64 << 30) + 4 && metadata.blocks() < 1000, "{metadata:?}");
    });
}

#[test]
fn temporary_files_are_not_recorded_and_cannot_take_an_inode_out_of_the_checkpoint() {
    for_each_broker_arm(|arm| {
        // The jail replaces /tmp, so a project beneath it is a case of its own.
        for parent in ["/var/tmp", "/tmp"] {
            let mut fixture = CheckpointFixture::new(arm);
            fixture.scratch = Scratch::new_in(parent);
            fixture.run_on_host("echo original | tee moved linked");
            let before = fixture.snapshot();
            let script = r#"t=$(mktemp -d); echo run >/dev/null; mv moved $t; echo run >$t/moved
                            ln linked $t/link 2>/dev/null || :; echo run >$t/link; mv $t/link created"#;
            fixture.record_script(&[], script).expect_success();
            assert_eq!(
                fixture.run_pinfold(&["diff", "--name-status"]).expect_success(),
                "A\tcreated\nD\tmoved\n"
            );
            fixture.assert_rollback_restores(&before, parent);
        }
    });
}

#[test]
fn file_grants_and_absent_grants_are_recorded() {
    for_each_fixture(|fixture| {
        fixture.scratch.write_file("outside/file", "original");
        let flags = [
            "--write=../outside/file",
            "--write=../outside/absent",
            "--write=../outside/new/out",
            "--write=../outside/created/",
        ];
        fixture
            .record_script(&flags, "echo run >../outside/file; echo run >../outside/absent; mkdir -p ../outside/new/out; touch ../outside/new/out/file ../outside/created/file")
            .expect_success();
        fixture.run_pinfold(&["rollback"]).expect_success();
        assert_eq!(
            fixture.run_on_host("ls ../outside; cat ../outside/file"),
            "file\nsecret\noriginal"
        );
    });
}

#[test]
fn a_private_copy_of_a_shared_file_is_rolled_back_to_its_hard_link() {
    for_each_fixture(|fixture| {
        fixture.run_on_host("ln ../outside/secret shared");
        let before = fixture.snapshot();
        fixture.record_script(&["--profile=node"], "echo run >>shared").expect_success();
        assert_eq!(fixture.scratch.read("outside/secret"), SECRET);
        assert!(
            fixture.run_pinfold(&["diff", "--name-status", "--", "."]).expect_success()
                == "M\tshared\n"
        );
        fixture.assert_rollback_restores(&before, "");
    });
}

#[test]
fn a_change_fails_once_another_process_has_moved_the_grant() {
    for_each_fixture(|fixture| {
        fixture.scratch.write_file("ws/file", "original").write_file("signals/ready", "");
        let script =
            "rm ../signals/ready; until [ -e ../signals/moved ]; do sleep 0.01; done; rm file";
        let mut run = fixture.build_run(&["--write=../signals", "--timeout=60s"]);
        let run =
            run.args(["sh", "-c", script]).stderr(std::process::Stdio::piped()).spawn().unwrap();
        fixture.run_on_host("cd ..; while [ -e signals/ready ]; do sleep 0.01; done; mv ws moved; mkdir ws; touch signals/moved");
        let stderr = String::from_utf8(run.wait_with_output().unwrap().stderr).unwrap();
        assert!(stderr.contains("Stale file handle"), "{stderr}");
        assert_eq!(fixture.scratch.read("moved/file"), "original");
    });
}

#[test]
fn denied_files_never_enter_the_store() {
    for_each_fixture(|fixture| {
        fixture.scratch.write_file("ws/config/.env", SECRET);
        let script = "cd config; true >>.env || :; ln .env link || :; mv .env renamed || :; rm -f .env || :; \
                      cd ..; mv config moved || :";
        let search_store =
            || fixture.run_on_host(&format!("grep -rl {SECRET} ~/.local/state || :"));
        fixture.record_script(&["--deny=config/.env"], script).expect_success();
        assert_eq!(search_store(), "");
        fixture.record_script(&[], "echo >config/.env").expect_success();
        assert_ne!(search_store(), "");
    });
}

#[test]
fn no_jail_can_read_or_change_the_store() {
    for_each_fixture(|fixture| {
        fixture.scratch.write_file("ws/file", SECRET).write_file("home/control", "readable");
        fixture.record_script(&[], "echo >file").expect_success();
        let store = fixture.store().directory().to_owned();
        assert_eq!(fs::metadata(&store).unwrap().mode() & 0o777, 0o700);
        let (home, id) = (fixture.scratch.home.display(), fixture.get_latest_id());
        let script = format!(
            "cd {home}; cat control; cd .local/state; cat pinfold/checkpoints/{id}/data; \
             rm -rf pinfold/checkpoints/{id}; mkdir pinfold/checkpoints/forged; mv pinfold moved; cat moved/*/*/data"
        );
        let before = super::snapshot::take_snapshot(&store.join(&id));
        for flags in [&["--write=~"][..], &["--read=~"], &["--write=~", "--checkpoint"]] {
            assert_eq!(
                fixture.arm.run_shell(&fixture.scratch, flags, &script).stdout,
                "readable",
                "{flags:?}"
            );
            assert_identical(&before, &super::snapshot::take_snapshot(&store.join(&id)), "");
            assert!(!store.join("forged").exists());
        }
    });
}

#[test]
fn a_file_stays_readable_when_the_store_holds_one_of_its_hard_links() {
    for_each_fixture(|fixture| {
        fixture.run_on_host("echo original >kept; ln kept removed");
        assert_eq!(
            fixture.record_script(&["--read=~"], "rm removed; cat kept").expect_success(),
            "original\n"
        );
        let next_run = fixture.arm.run_shell(
            &fixture.scratch,
            &["--write=.", "--read=~"],
            "cat kept; : >>kept",
        );
        assert_eq!(next_run.expect_success(), "original\n");
    });
}

#[test]
fn each_changed_path_is_journaled_once_before_the_run_ends() {
    for_each_fixture(|fixture| {
        fixture.run_on_host("echo original | tee modified deleted opened");
        let script = "echo 1 >modified; echo 2 >modified; rm deleted; : >>opened; touch created temporary; rm temporary";
        fixture.record_script(&["--journal=../journal"], script).expect_success();
        let events = read_journal(fixture.scratch.path("journal"));
        let changes: Vec<_> =
            events.iter().filter(|event| event["event"] == "fs.changed").collect();
        let summarize = |event: &&serde_json::Value| {
            format!(
                "{} {}",
                event["op"].as_str().unwrap(),
                event["judged"].as_str().unwrap().rsplit('/').next().unwrap()
            )
        };
        assert_eq!(
            changes.iter().map(summarize).collect::<Vec<_>>(),
            ["create created", "delete deleted", "modify modified"]
        );
        assert_eq!(
            changes[0]["ino"],
            fs::metadata(fixture.scratch.path("ws/created")).unwrap().ino()
        );
        assert_eq!(changes[2], &events[events.len() - 2]);
    });
}

#[test]
fn a_refused_run_does_not_hide_the_previous_checkpoint() {
    with_one_fixture(|fixture| {
        assert!(
            fixture.run_pinfold(&["diff"]).expect_refusal().contains("pinfold run --checkpoint")
        );
        fixture.record_script(&[], "touch created").expect_success();
        assert_eq!(
            CommandOutput::capture(fixture.build_run(&[]).arg("no-such-program")).code,
            Some(127)
        );
        assert_eq!(
            fixture.run_pinfold(&["diff", "--name-status"]).expect_success(),
            "A\tcreated\n"
        );
    });
}

#[test]
fn a_large_file_is_saved_by_reflink_where_the_filesystem_has_them() {
    let Some(mount) = std::env::var_os("PINFOLD_TEST_REFLINK") else {
        return if is_in_vm() {
            report_skip("no filesystem with reflinks is mounted")
        };
    };
    for_each_broker_arm(|arm| {
        let fixture = CheckpointFixture::with_scratch(arm, Scratch::new_in(&mount));
        let contents = "original\n".repeat(20_000);
        fixture
            .scratch
            .write_file("ws/overwritten", &contents)
            .write_file("ws/appended", &contents);
        let before = fixture.snapshot();
        let script = "echo modified 1<>overwritten; echo new >>appended";
        fixture.record_script(&[], script).expect_success();

        let directory = fixture.store().directory().join(fixture.get_latest_id());
        assert_eq!(fs::metadata(directory.join("data")).unwrap().len(), 0);
        let diff = fixture.run_pinfold(&["diff"]).expect_success();
        assert!(diff.contains("\n+modified\n") && diff.contains("\n+new\n"), "{diff}");
        fixture.assert_rollback_restores(&before, "");
    });
}
