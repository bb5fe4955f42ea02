//! The directories and symlinks through which a command reaches its grants.

use crate::support::{
    CommandOutput, Scratch, build_pinfold_command, create_tree, for_each_arm, for_each_mount_arm,
    split_words,
};

#[test]
fn each_directory_above_a_grant_lists_only_its_ancestors() {
    let script = r#"(while [ "$PWD" != / ]; do cd ..; ls >/dev/null || exit; done) &&
        ls -A .. ../.. && ! touch ../new"#;
    for_each_mount_arm(|arm| {
        // The broker performs the opens for a redacted directory, and for a deferred output.
        let broker_flags = ["--redact=private/", "--write=../../../home/log"];
        let has_broker = !arm.missing.contains(&pinfold::Guarantee::Denies);
        for flag in broker_flags.into_iter().filter(|_| has_broker).chain(["--net=off"]) {
            for scratch in [Scratch::new(), Scratch::new_in("/tmp")] {
                scratch.create_dir("ws/a/b/private").write_file("ws/a/other", "");
                scratch.write_file("ws/other", "").create_dir("ws/c");
                let mut command = arm.build_command(&scratch, &["--write=.", flag]);
                command.current_dir(scratch.path("ws/a/b")).args(["sh", "-c", script]);
                let stdout = CommandOutput::capture(&mut command).expect_success();
                assert_eq!(split_words(&stdout), ["..:", "b", "../..:", "a"], "{flag}");
            }
        }
    });
}

#[test]
fn a_project_is_reachable_through_the_symlink_that_the_shell_entered_it_by() {
    let scratch = create_tree(&["README.md"]);
    scratch.write_file("ws/README.md", "text\n").create_symlink("home/link", "..");
    let logical_path = scratch.path("home/link/ws");
    let readme = logical_path.join("README.md");
    let mut why = build_pinfold_command(&scratch);
    why.env("PWD", &logical_path).args(["why", "read", "--write=."]).arg(&readme);
    CommandOutput::capture(&mut why).expect_success();
    for_each_arm(&[], |arm| {
        let mut command = arm.build_command(&scratch, &["--write=."]);
        let script = r#"cat "$0"; pwd; ! cat "$PWD/../outside/secret" ~/link/outside/secret"#;
        command.env("PWD", &logical_path).args(["sh", "-c", script]).arg(&readme);
        let stdout = CommandOutput::capture(&mut command).expect_success();
        assert_eq!(stdout, format!("text\n{}\n", logical_path.display()));
    });
}

#[test]
fn a_stale_pwd_variable_changes_nothing() {
    let scratch = Scratch::new();
    scratch.create_symlink("link", "outside");
    for_each_arm(&[], |arm| {
        let mut command = arm.build_command(&scratch, &["--read=."]);
        let script = "pwd; ! cat ../link/secret ../outside/secret";
        command.env("PWD", scratch.path("link")).args(["sh", "-c", script]);
        let stdout = CommandOutput::capture(&mut command).expect_success();
        assert_eq!(stdout, format!("{}\n", scratch.workspace.display()));
    });
}
