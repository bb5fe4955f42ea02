//! Denied objects keep their metadata, so git and copies see no change.

use crate::support::{
    CommandOutput, SECRET, Scratch, build_pinfold_command, build_unconfined_command, create_tree,
    for_each_broker_arm, split_words,
};

fn run_on_host(scratch: &Scratch, script: &str) -> String {
    CommandOutput::capture(build_unconfined_command(scratch, "sh").args(["-ec", script]))
        .expect_success()
}

/// Commits `sub/k.pem`, `private/key` and `public`, and leaves `untracked.pem` ignored.
fn create_repository(init_options: &str) -> Scratch {
    let long_name = format!("long/{}", "n".repeat(200));
    let scratch = create_tree(&["sub/k.pem", "private/key", "public", "untracked.pem", &long_name]);
    // git rereads a file that is as new as its index.
    let script = format!(
        "chmod +x sub/k.pem; touch -d 2020-01-01 sub/k.pem private/key
        git init -q {init_options}; git config user.name a; git config user.email a@example.invalid
        echo untracked.pem > .gitignore; git add .; git commit -qm one"
    );
    run_on_host(&scratch, &script);
    scratch
}

#[test]
fn git_sees_tracked_denied_files_as_unchanged() {
    let script = "set -e; git status --porcelain -uno
        echo two > public; git commit -qam two
        echo three > public; git stash -q; cat public; git stash pop -q; cat public
        ! cat $denied 2> /dev/null";
    for_each_broker_arm(|arm| {
        for (deny, file) in
            [("sub/k.pem", "sub/k.pem"), ("**/*.pem", "sub/k.pem"), ("private", "private/key")]
        {
            let scratch = create_repository("--template=");
            let script = format!("denied={file}; {script}");
            let output = arm
                .run_shell(&scratch, &["--write", ".", "--deny", deny], &script)
                .expect_success();
            assert_eq!(output, "two\nthree\n", "{deny}");
            assert_eq!(run_on_host(&scratch, &format!("git show HEAD:{file}")), SECRET);
        }
    });
}

#[test]
fn a_denied_file_keeps_its_metadata() {
    let script = "stat -c '%a %s %y %z %u %h %d %i' .env sub/k.pem";
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[".env", "sub/k.pem"]);
        let flags = split_words("--write . --deny .env --deny **/*.pem");
        assert_eq!(
            arm.run_shell(&scratch, &flags, script).expect_success(),
            run_on_host(&scratch, script)
        );
    });
}

#[test]
fn check_reports_denied_paths_that_the_repository_contains() {
    for_each_broker_arm(|arm| {
        let find_reported = |scratch: &Scratch, extra_flags: &str| {
            let mut check = build_pinfold_command(scratch);
            check.args(["check", "--arm", arm.kind.name()]).args(split_words(extra_flags));
            check.args(arm.missing.iter().map(|missing| format!("--allow-missing={missing}")));
            let output = CommandOutput::capture(
                check.args(split_words("--write . --deny **/*.pem --deny private")),
            );
            assert_eq!(output.code, Some(0), "{output:?}");
            let warnings: Vec<_> =
                output.stderr.lines().filter(|line| line.contains("git tracks")).collect();
            ["private", "sub/k.pem", "untracked.pem"]
                .map(|name| warnings.iter().any(|line| line.contains(&format!("ws/{name}"))))
        };
        for init_options in ["--template=", "--template= --object-format=sha256"] {
            let scratch = create_repository(init_options);
            for change in [
                "true",
                "git update-index --skip-worktree public",
                "git update-index --index-version 4",
                "git update-index --split-index",
            ] {
                run_on_host(&scratch, change);
                assert_eq!(find_reported(&scratch, ""), [true, true, false], "{change}");
            }
            assert_eq!(find_reported(&scratch, "--deny .git"), [false; 3]);
            run_on_host(&scratch, "truncate -s 30 .git/index");
            assert_eq!(find_reported(&scratch, ""), [false; 3]);
            run_on_host(&scratch, "rm .git/index; mkfifo .git/index");
            assert_eq!(find_reported(&scratch, ""), [false; 3]);
        }
    });
}
