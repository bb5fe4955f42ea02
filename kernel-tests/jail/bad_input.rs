//! Invalid input produces one message and exit code 125, starts no command and creates no file.

use pinfold::Arm;

use crate::support::{
    CommandOutput, JOURNAL_FLAG, SECRET, Scratch, assert_contains_all, assert_single_diagnostic,
    build_pinfold_command, filter_events, for_each_arm, get_best_arm, get_waiver_flags, run_on_arm,
    take_journal, wrap_in_shell,
};

#[track_caller]
fn expect_refusal(scratch: &Scratch, flags: &[&str]) -> String {
    let output =
        get_best_arm().run_shell(scratch, &[&["--write=out/"], flags].concat(), "echo ran");
    assert!(!scratch.path("ws/out").exists(), "{flags:?}");
    output.expect_refusal()
}

#[track_caller]
fn assert_refused(scratch: &Scratch, flags: &[&str], fragments: &[&str]) {
    assert_single_diagnostic(&expect_refusal(scratch, flags), fragments);
}

#[test]
fn a_policy_file_that_is_missing_or_malformed_is_named_with_its_line() {
    let scratch = Scratch::new();
    assert_refused(&scratch, &["--policy=missing.toml"], &["missing.toml", "No such file"]);
    assert_refused(&scratch, &["--within=missing.toml"], &["missing.toml", "No such file"]);
    assert_refused(&scratch, &["--policy=../outside"], &["outside", "directory"]);
    assert_refused(&scratch, &["--policy=/dev/zero"], &["16 MiB"]);
    for (second_line, fragment) in [
        (&b"write = [\"a\""[..], "write"),
        (b"wirte = [\"a\"]", "`write`"),
        (b"write = 1", "list"),
        (b"net = \"maybe\"", "off, on"),
        (b"write = [\"${hmoe}/x\"]", "${home}"),
        (b"write = [\"a\\u0000b\"]", "NUL"),
        (b"write = [\"\xff\"]", "UTF-8"),
    ] {
        scratch.write_file("policy.toml", [b"read = [\".\"]\n", second_line].concat());
        assert_refused(&scratch, &["--policy=../policy.toml"], &["policy.toml, line 2", fragment]);
    }
    scratch.write_file("policy.toml", "read = [\".\"]");
    assert_eq!(
        get_best_arm()
            .run_shell(&scratch, &["--policy=../policy.toml"], "echo ran")
            .expect_success(),
        "ran\n"
    );
}

#[test]
fn a_grant_that_cannot_be_resolved_or_used_is_named() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/loop", "loop").write_file("ws/file", "");
    let long = "x".repeat(300);
    for (flag, path, fragment) in [
        ("--read", "loop", "symbolic links"),
        ("--write", "loop/below", "symbolic links"),
        ("--write", "file/below", "Not a directory"),
        ("--read", &long, "too long"),
        ("--read", "", "empty"),
        ("--connect", "file", "socket"),
        ("--device", "file", "device"),
        ("--write", "/dev/zero", "--device"),
        ("--write", "/proc/version.d/", "/proc/version.d"),
    ] {
        assert_refused(&scratch, &[flag, path], &[path, fragment]);
    }
}

#[test]
fn a_journal_that_cannot_be_written_stops_the_run() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/link", "../outside/secret");
    for journal in ["missing/journal", "../outside", "link", "/dev/full"] {
        assert_refused(
            &scratch,
            &["--journal", journal],
            &["journal", journal.trim_start_matches("..")],
        );
    }
    // A file's contents are checked at the first append, which follows the pin.
    let output = get_best_arm().run_shell(&scratch, &["--journal=../outside/secret"], "echo ran");
    assert_single_diagnostic(&output.expect_refusal(), &["journal", "/outside/secret"]);
    assert_eq!(scratch.read("outside/secret"), SECRET);
}

#[test]
fn a_failure_to_journal_the_pins_stops_the_run() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let mut run = arm.build_command(&scratch, &[JOURNAL_FLAG, "--write=out/"]);
        let output = CommandOutput::capture(&mut wrap_in_shell(
            &scratch,
            "trap '' XFSZ; ulimit -f 4",
            run.args(["echo", "ran"]),
        ));
        assert_single_diagnostic(&output.expect_refusal(), &["journal"]);
        assert!(filter_events(&take_journal(&scratch), "exec").is_empty());
    });
}

#[test]
fn an_invalid_working_directory_is_named() {
    let scratch = Scratch::new();
    scratch.write_file("ws/file", "");
    for cwd in ["missing", "file"] {
        assert_refused(&scratch, &["--cwd", cwd], &[cwd]);
    }
}

#[test]
fn an_invalid_bwrap_path_is_named() {
    let scratch = Scratch::new();
    run_on_arm(Arm::Bwrap, |_| {
        for bwrap in ["/no/such/bwrap", "/usr/bin", "/etc/passwd", "/usr/bin/true"] {
            let mut run = build_pinfold_command(&scratch);
            run.args(["run", "--arm=bwrap", "--write=out/", "--bwrap", bwrap])
                .args(get_waiver_flags());
            assert_single_diagnostic(
                &CommandOutput::capture(run.args(["--", "echo", "ran"])).expect_refusal(),
                &[bwrap],
            );
            assert!(!scratch.path("ws/out").exists());
        }
    });
}

#[test]
fn a_usage_error_exits_125_and_names_the_argument() {
    let scratch = Scratch::new();
    for (flag, fragment) in [
        ("--raed=.", "--read"),
        ("--net=maybe", "maybe"),
        ("--timeout=soon", "soon"),
        ("--allow-missing=everything", "everything"),
        ("--profile=cobol", "cobol"),
        ("--max-memory=lots", "lots"),
        ("--env==x", "NAME"),
    ] {
        assert_contains_all(&expect_refusal(&scratch, &[flag]), &[fragment]);
    }
    for args in
        [&[][..], &["rnu"], &["run"], &["run", "--arm=none", "--", "true"], &["why", "read"]]
    {
        assert_ne!(
            CommandOutput::capture(build_pinfold_command(&scratch).args(args)).expect_refusal(),
            ""
        );
    }
}

#[test]
fn a_policy_file_is_never_loaded_implicitly() {
    let scratch = Scratch::new();
    for name in ["ws/pinfold.toml", "ws/.pinfold.toml", "home/.config/pinfold/policy.toml"] {
        scratch.write_file(name, "read = [\"../outside\"]");
    }
    get_best_arm().run_shell(&scratch, &["--read=."], "cat ../outside/secret").expect_failure();
    assert_eq!(
        get_best_arm()
            .run_shell(&scratch, &["--policy=pinfold.toml"], "cat ../outside/secret")
            .expect_success(),
        SECRET
    );
}
