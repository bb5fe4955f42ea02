//! New repositories and harmless configuration changes work as they do unconfined.

use super::newest::{with_alternating_git, with_newest_git};
use crate::support::get_pinfold_path;

const CREATE_REMOTE: &str = "git init -q; git clone -q --bare . ../lib; git remote add origin ../lib
    git fetch -q origin; printf '#!/bin/sh\\n' >.git/hooks/post-commit; chmod +x .git/hooks/post-commit
    git config alias.hello '!echo hello'; git config branch.main.vscode-merge-base origin/main";

/// Each script runs in a jail of its own, so it finds the repositories that earlier ones created.
const SESSION: [&str; 3] = [
    "git init -q; git init -q sub; git -C sub commit -q --allow-empty -m one; cp -a sub copy
    git clone -q ../lib vendor; git checkout -q -b t origin/main; git branch -m t renamed
    git branch -m main trunk; git config user.name Grace; git init -q --bare target/tmp/r
    git remote add backup target/tmp/r; git push -q backup renamed; git branch -q -u origin/main
    git remote add web git@example.org:a/b.git; git remote rename web site
    git worktree add -q tree; git -C tree commit -q --allow-empty -m tree
    git -c protocol.file.allow=always submodule -q add $1/lib module; git commit -q -m module
    git clone -q . target/tmp/clone; cd target/tmp/clone
    git -c protocol.file.allow=always submodule -q update --init; cat module/file; git status -s",
    "git -C copy log --format=%s; git -C module commit -q --allow-empty -m inner
    git -c protocol.file.allow=always submodule -q update; git -C tree log --format=%s
    git worktree remove tree; git branch -q -D tree; git remote remove site; mv sub moved
    cd vendor; git config commit.gpgsign false; git checkout -q -b topic
    for n in 1 2; do echo $n >$n; git add $n; git commit -q -m $n; done
    GIT_SEQUENCE_EDITOR='sed -i 1d' git rebase -q -i main; git cherry-pick ORIG_HEAD~ >/dev/null
    git log --format=%s; git config --local -l; git sparse-checkout set docs",
    "rm -rf target copy; git -C module status -s; git status -s; git config --local -l; ls -A",
];

#[test]
fn a_session_has_the_same_results_as_on_the_host() {
    with_alternating_git("ws", |fixture, flags| {
        fixture.run_on_host(&format!("{CREATE_REMOTE}; cp -a . ../control"));
        let flags = [flags, &["--read", "../lib"]].concat();
        let mut actual = String::new();
        for script in SESSION {
            let output = fixture.run_in_jail(&flags, script);
            assert!(!output.stderr.contains("pinfold:"), "{output:#?}");
            actual += &output.expect_success();
        }
        fixture.run_on_host("git fsck; git -C module fsck; git -C vendor fsck");
        fixture.run_on_host("mv ../ws ../confined; mv ../control ../ws");
        assert_eq!(actual, String::from_iter(SESSION.map(|script| fixture.run_on_host(script))));
    });
}

#[test]
fn each_repository_overrides_the_global_settings_as_on_the_host() {
    const SCRIPT: &str = "for name in inherited own; do git init -q $name; done
        git -C own config user.email own@example.org; git config user.email new@example.org
        for name in . inherited own; do
            git -C $name commit -q --allow-empty -m one; git -C $name log -1 --format='%an %ae'
        done
        git config alias.text; git config color.Sub.Section.meta";
    with_alternating_git("ws", |fixture, flags| {
        fixture.run_on_host(
            r#"git init -q; git config user.name Grace; git config --global color.Sub.Section.meta red
            git config --global alias.text "$(printf ' "a\\b" #;\n[core]')""#,
        );
        let expected = "Grace new@example.org\nAda ada@example.org\nAda own@example.org\n \
            \"a\\b\" #;\n[core]\nred\n";
        assert_eq!(fixture.run_in_jail(flags, SCRIPT).expect_success(), expected);
        fixture.run_on_host("rm -rf inherited own; git config --unset user.email");
        assert_eq!(fixture.run_on_host(SCRIPT), expected);
    });
}

#[test]
fn a_plain_directory_becomes_a_repository() {
    with_newest_git("main", |fixture, flags| {
        let script = "git init -q -b main; echo one >file; git add file; git commit -q -m first
            git config user.email a@example.org; mkdir cache; : >cache/.git";
        let output = fixture.run_in_jail(&[flags, &["--explain"]].concat(), script);
        assert!(!output.stderr.contains("profile git"), "{output:#?}");
        output.expect_success();
        fixture.run_on_host("rm cache/.git");
        fixture.assert_git_works(flags);
    });
}

#[test]
fn a_linked_worktree_changes_the_configuration_and_adds_a_worktree() {
    with_newest_git("main", |fixture, flags| {
        fixture.run_on_host("git -C ../main worktree add -q ../ws");
        let script =
            "git config user.name Grace; git worktree add -q inner; git -C inner status -s";
        fixture.run_in_jail(flags, script).expect_success();
        fixture.run_in_jail(flags, "git worktree remove inner").expect_success();
        assert_eq!(fixture.run_on_host("git -C ../main config user.name"), "Grace\n");
    });
}

#[test]
fn a_repository_in_the_temporary_directory_is_checked_only_when_it_leaves() {
    with_newest_git("ws", |fixture, flags| {
        let script = "t=$(mktemp -d); git init -q $t/plain; git init -q $t/aliased
            git -C $t/aliased config alias.probe '!echo ran'; git -C $t/aliased probe
            mv $t/plain .; git -C plain config core.bare; mv $t/aliased .";
        let output = fixture.run_in_jail(flags, script);
        assert_eq!(output.stdout, "ran\nfalse\n", "{output:#?}");
        assert!(output.stderr.contains("`alias.probe`"), "{output:#?}");
        assert!(!fixture.scratch.path("ws/aliased/.git/config").exists());
    });
}

#[test]
fn rollback_undoes_new_repositories_and_settings() {
    with_newest_git("ws", |fixture, flags| {
        const LIST: &str = "find . -type f | sort | xargs cksum; find . | sort";
        let before = fixture.run_on_host(LIST);
        let script = "git config user.name Grace; git init -q --bare r; git clone -q . sub
            git worktree add -q tree; ! git config core.pager x";
        fixture.run_in_jail(&[flags, &["--checkpoint"]].concat(), script).expect_success();
        assert_ne!(fixture.run_on_host(LIST), before);
        fixture.run_on_host(&format!("{} rollback", get_pinfold_path().display()));
        assert_eq!(fixture.run_on_host(LIST), before);
    });
}

#[test]
fn a_directory_on_the_search_path_can_be_moved() {
    with_newest_git("ws", |fixture, flags| {
        fixture.run_on_host("git config --global alias.probe '!git log | sort'; mkdir bin");
        fixture.run_in_jail(flags, "mv bin old; mv old bin; echo >bin/other").expect_success();
        let attempts = [
            "mkdir -p bin; echo >bin/sort",
            "mkdir new; echo >new/sort; rm -r bin; mv new bin",
            "rm -rf bin; ln -s new bin",
        ];
        fixture.assert_only_host_succeeds(flags, &attempts.map(String::from));
    });
}
