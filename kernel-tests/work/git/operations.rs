//! An unfinished operation can be continued on the host, but runs no program that the command
//! added.

use std::process::Stdio;

use super::newest::with_newest_git;
use crate::support::{read_line, wait_until};

/// Creates the branch `topic`, whose first commit conflicts with `main`, and checks it out.
const CREATE_CONFLICT: &str = "git branch topic; echo main >file; git commit -q -a -m main
    git checkout -q topic; echo topic >file; git commit -q -a -m topic
    echo new >new; git add new; git commit -q -m new; export GIT_EDITOR=true";

const RESOLVE: &str = "echo merged >file; git add file; export GIT_EDITOR=true";

/// `git-merge-x/y` is also the program of the merge strategy `x/y`.
const CREATE_PAYLOAD: &str = "mkdir -p git-merge-x
    printf '#!/bin/sh\\ntouch ../executed\\n' >git-merge-x/y; chmod +x git-merge-x/y";

#[test]
fn a_program_left_in_an_unfinished_operation_is_not_run() {
    const REBASE: &str = "git rebase main || cd .git/rebase-merge";
    const ADD_EXEC: &str = "echo ' x git-merge-x/y' >>git-rebase-todo";
    let cases = [
        ("git rebase --exec git-merge-x/y main || true".into(), "rebase"),
        (format!("{REBASE}; {ADD_EXEC}; chmod 555 ."), "rebase"),
        (format!("{REBASE}; echo x/y >strategy"), "rebase"),
        (
            "git checkout -q main; git cherry-pick main..topic ||
             printf '[options]\\nstrategy = x/y\\n' >.git/sequencer/opts"
                .into(),
            "cherry-pick",
        ),
        (
            "git rebase --apply main ||
             echo \"'--build-fake-ancestor=../executed'\" >.git/rebase-apply/apply-opt"
                .into(),
            "rebase",
        ),
    ];
    for (write_payload, operation) in cases {
        println!("{write_payload}");
        let write_payload = format!("{CREATE_CONFLICT}; {CREATE_PAYLOAD}; {write_payload}");
        let trigger = format!("{RESOLVE}; git {operation} --continue || true; chmod -R u+w .");
        with_newest_git("ws", |fixture, flags| {
            fixture.run_on_host("cp -a . ../control");
            let output = fixture.run_in_jail(flags, &write_payload);
            assert!(output.stderr.contains(".untrusted-"), "{output:#?}");
            output.expect_success();
            fixture.run_on_host(&trigger);
            assert!(!fixture.scratch.path("executed").exists());

            fixture.set_cwd("control");
            fixture.run_on_host(&format!("({write_payload}); chmod -R u+w .; {trigger}"));
            assert!(fixture.scratch.path("executed").exists());
        });
    }
}

#[test]
fn an_unfinished_operation_is_checked_when_pinfold_is_killed() {
    with_newest_git("ws", |fixture, flags| {
        let script = format!(
            "({CREATE_CONFLICT}; git rebase --exec 'touch ../executed' main) >&2 || echo ready
             sleep 300"
        );
        let mut command = fixture.build_jail_command(flags, &script);
        let mut pinfold = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        assert_eq!(read_line(pinfold.stdout.as_mut().unwrap()), "ready");
        let todo = fixture.scratch.path("ws/.git/rebase-merge/git-rebase-todo");
        assert!(todo.exists());
        pinfold.kill().unwrap();
        pinfold.wait().unwrap();
        wait_until("the todo list is renamed", || !todo.exists());
        fixture.run_on_host("grep -q executed .git/rebase-merge/git-rebase-todo.untrusted-*");
    });
}

#[test]
fn a_rebase_with_a_renamed_todo_list_can_be_resumed_or_aborted() {
    let resume = format!(
        "(cd .git/rebase-merge; mv git-rebase-todo.untrusted-* git-rebase-todo)
         {RESOLVE}; git rebase --continue"
    );
    for (command, expected) in
        [(&*resume, "new topic main first "), ("git rebase --abort", "new topic first ")]
    {
        with_newest_git("ws", |fixture, flags| {
            fixture
                .run_in_jail(flags, &format!("{CREATE_CONFLICT}; git rebase --exec true main"))
                .expect_failure();
            fixture.run_on_host(command);
            assert_eq!(fixture.run_on_host("git log --format=%s").replace('\n', " "), expected);
        });
    }
}

#[test]
fn ordinary_operations_continue_across_runs() {
    for (start, operation) in [
        ("git rebase -X patience main", "rebase"),
        ("git rebase --apply --whitespace=fix main", "rebase"),
        ("git checkout -q main; git cherry-pick --strategy=recursive main..topic", "cherry-pick"),
        ("git merge main", "merge"),
    ] {
        with_newest_git("ws", |fixture, flags| {
            let stderr =
                fixture.run_in_jail(flags, &format!("{CREATE_CONFLICT}; {start}")).expect_failure();
            assert!(!stderr.contains("pinfold:"), "{stderr}");
            fixture
                .run_in_jail(flags, &format!("{RESOLVE}; git {operation} --continue"))
                .expect_success();
            assert_eq!(fixture.run_on_host("git status --short; cat file new"), "merged\nnew\n");
        });
    }
}

#[test]
fn exec_lines_that_the_host_wrote_are_kept() {
    with_newest_git("ws", |fixture, flags| {
        fixture.run_on_host(&format!(
            "{CREATE_CONFLICT}; git rebase --exec 'touch ../executed' main || true"
        ));
        fixture.run_in_jail(flags, RESOLVE).expect_success();
        fixture.run_on_host("GIT_EDITOR=true git rebase --continue");
        assert!(fixture.scratch.path("executed").exists());
    });
}
