//! Selection of the bwrap executable, and verification of the mounts that it creates.

use std::path::PathBuf;

use pinfold::Arm;

use crate::support::{
    CommandOutput, JOURNAL_FLAG, SECRET, Scratch, assert_enforced, assert_refusal_journaled,
    assert_single_diagnostic, build_jailed_probe_with_args, build_pinfold_command,
    build_unconfined_command, filter_events, get_available_arms, get_waiver_flags, install_script,
    is_in_vm, path_to_str, run_doctor, run_on_arm, take_journal,
};

/// Creates a bwrap wrapper that substitutes `replacement` for the bind mount of `ws/data`. In
/// `replacement`, `$2` is the pin's descriptor and `$3` is the destination.
fn create_bwrap_wrapper(scratch: &Scratch, replacement: &str) -> PathBuf {
    let contents = format!(
        r#"#!/bin/bash
if [[ $1 == --args ]]; then
    mapfile -d '' -u "$2" original
    set -- "${{original[@]}}" "${{@:3}}"
fi
arguments=()
while (($#)); do
    if [[ $1 == --ro-bind-fd && $3 == */ws/data ]]; then
        arguments+=({replacement})
        shift 3
    else
        arguments+=("$1")
        shift
    fi
done
exec /usr/bin/bwrap "${{arguments[@]}}"
"#
    );
    install_script(scratch, "wrapper", &contents)
}

#[test]
fn the_stage_detects_a_bwrap_that_mounts_the_wrong_source_or_target() {
    run_on_arm(Arm::Bwrap, |arm| {
        let scratch = Scratch::new();
        scratch.write_file("ws/data/secret", "public");
        let run = |replacement| {
            let wrapper = create_bwrap_wrapper(&scratch, replacement);
            let flags = [JOURNAL_FLAG, "--read=data", "--bwrap", path_to_str(&wrapper)];
            (arm.run_shell(&scratch, &flags, "cat data/secret"), take_journal(&scratch))
        };
        assert_eq!(run(r#"--ro-bind-fd "$2" "$3""#).0.expect_success(), "public");
        for replacement in [
            r#"--ro-bind "${3%/ws/data}/outside" "$3""#,
            r#"--ro-bind-fd "$2" "$3.elsewhere""#,
            r#"--ro-bind-fd "$2" "$3.elsewhere" --symlink "$3.elsewhere" "$3""#,
            r#"--ro-bind-fd "$2" "$3" --tmpfs "$3""#,
            r#"--dir "$3""#,
        ] {
            println!("{replacement}");
            let (output, events) = run(replacement);
            assert_single_diagnostic(&output.expect_refusal(), &["ws/data", "fs.path_mismatch"]);
            assert_refusal_journaled(&events);
            assert_eq!(filter_events(&events, "fs.path_mismatch").len(), 1);
        }
    });
}

#[test]
fn a_bwrap_that_builds_no_jail_starts_no_command() {
    run_on_arm(Arm::Bwrap, |arm| {
        let scratch = Scratch::new();
        for body in ["exit 0", "echo broken >&2; exit 1", "kill -KILL $$"] {
            let help = r#"case $1 in --help | --version) exec /usr/bin/bwrap "$1" ;; esac"#;
            let bwrap = install_script(&scratch, "broken", &format!("#!/bin/sh\n{help}\n{body}\n"));
            let output = arm.run_shell(
                &scratch,
                &[JOURNAL_FLAG, "--read=.", "--bwrap", path_to_str(&bwrap)],
                "echo ran",
            );
            assert_single_diagnostic(&output.expect_refusal(), &["bwrap"]);
            assert_refusal_journaled(&take_journal(&scratch));
        }
    });
}

#[test]
fn a_bwrap_on_the_path_is_never_run() {
    run_on_arm(Arm::Bwrap, |arm| {
        let scratch = Scratch::new();
        let marker = scratch.path("fake-bwrap-ran");
        install_script(&scratch, "ws/bwrap", &format!("#!/bin/sh\n: >{}\n", path_to_str(&marker)));
        let path = format!("{}:.:/usr/bin:/bin", path_to_str(&scratch.workspace));

        let mut run = arm.build_command(&scratch, &["--write=."]);
        assert_eq!(
            CommandOutput::capture(run.args(["echo", "ran"]).env("PATH", &path)).expect_success(),
            "ran\n"
        );
        run_doctor(build_pinfold_command(&scratch).env("PATH", &path));
        assert!(!marker.exists());

        CommandOutput::capture(
            build_unconfined_command(&scratch, "env").arg("bwrap").env("PATH", path),
        )
        .expect_success();
        assert!(marker.exists());
    });
}

/// Returns the paths of the bwrap builds with `versions`. The test VMs provide them.
fn get_bwrap_builds(versions: &[&str]) -> Vec<PathBuf> {
    let bwrap_directory = std::env::var_os("PINFOLD_TEST_BWRAPS").map(PathBuf::from);
    assert!(bwrap_directory.is_some() || !is_in_vm());
    let get_path = |version| Some(bwrap_directory.as_ref()?.join(version).join("bwrap"));
    versions.iter().filter_map(get_path).collect()
}

#[test]
fn every_bwrap_that_has_bind_fd_builds_the_same_jail() {
    run_on_arm(Arm::Bwrap, |arm| {
        let scratch = Scratch::new();
        scratch
            .write_file("ws/src/main", "")
            .write_file("ws/notes", "")
            .create_dir("ws/out")
            .create_symlink("ws/alias", "src");
        for bwrap in
            get_bwrap_builds(&["0.8.0", "0.12"]).into_iter().chain(["/usr/bin/bwrap".into()])
        {
            println!("{bwrap:?}");
            let grants = ["--read=src", "--read=alias", "--write=notes", "--write=out"];
            let jail = build_jailed_probe_with_args(
                arm,
                &scratch,
                &[&grants[..], &["--bwrap", path_to_str(&bwrap)]].concat(),
            );
            let allowed = [
                "read alias/main",
                "write notes",
                "create out/new",
                "create /tmp/new",
                "list .",
                "read /etc/passwd",
            ];
            let refused =
                ["write src/main", "create new", "list ../outside", "read ../outside/secret"];
            assert_enforced(&scratch, jail, &allowed, &refused);
        }
    });
}

#[test]
fn a_bwrap_without_bind_fd_is_refused_and_auto_selects_another_arm() {
    run_on_arm(Arm::Bwrap, |arm| {
        let scratch = Scratch::new();
        let old_bwrap_script = r#"#!/bin/sh
case $* in *-bind-fd*) echo 'bwrap: Unknown option --ro-bind-fd' >&2; exit 1 ;; esac
/usr/bin/bwrap --help | grep -v bind-fd
"#;
        for old_bwrap in get_bwrap_builds(&["0.4.1"]).into_iter().chain([install_script(
            &scratch,
            "old",
            old_bwrap_script,
        )]) {
            let flags = ["--read=../outside", "--read=.", "--bwrap", path_to_str(&old_bwrap)];
            let output = arm.run_shell(&scratch, &flags, "cat ../outside/secret");
            assert_single_diagnostic(&output.expect_refusal(), &["--bind-fd"]);

            let mut auto = build_pinfold_command(&scratch);
            auto.args(["run", JOURNAL_FLAG]).args(flags).args(get_waiver_flags());
            let output = CommandOutput::capture(auto.args(["--", "cat", "../outside/secret"]));
            let events = take_journal(&scratch);
            if get_available_arms().len() > 1 {
                assert_eq!((&*output.stderr.clone(), &*output.expect_success()), ("", SECRET));
                assert_eq!(events[0]["arm"], "native");
            } else {
                assert_single_diagnostic(&output.expect_refusal(), &["--bind-fd"]);
            }
        }
    });
}
