//! `includeIf` selects the same settings in a jail as the host's git does.

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use super::newest::{has_git_version, with_newest_git};
use crate::support::ShellFixture;

const LIST_ALIASES: &str = "git config --get-regexp '^alias[.]'";

/// Makes each of `conditions` include a file that defines an alias of its own.
fn write_conditional_includes(fixture: &ShellFixture, conditions: &[String]) {
    let mut config = fixture.scratch.read("home/.gitconfig");
    for (index, condition) in conditions.iter().enumerate() {
        let condition = condition.replace('\\', "\\\\");
        config += &format!("[includeIf \"{condition}\"]\npath = {index}.conf\n");
        fixture.scratch.write_file(
            format!("home/{index}.conf"),
            format!("[alias]\na{index} = \"{condition}\"\n"),
        );
    }
    fixture.scratch.write_file("home/.gitconfig", config);
}

#[track_caller]
fn assert_same_aliases(fixture: &ShellFixture, flags: &[&str]) {
    let expected = fixture.run_on_host(LIST_ALIASES);
    assert!(expected.lines().count() > 3, "{expected}");
    let output = fixture.run_in_jail(flags, LIST_ALIASES).expect_success();
    let mut actual = Vec::from_iter(output.split_inclusive('\n'));
    // A condition that is met only through a symlink can include its file twice in a row.
    if fixture.cwd.is_symlink() {
        actual.dedup();
    }
    assert_eq!(actual.concat(), expected);
}

#[test]
fn every_condition_agrees_with_git_in_every_layout() {
    let conditions = "gitdir:ws/ gitdir:ws gitdir:WS/ gitdir/i:WS/ gitdir:w?/.git gitdir:[v-x]s/ gitdir:{ws,x}/
        gitdir:~/link/ gitdir:./link/ gitdir:./link/.git gitdir:~/../ws/ gitdir:/var/**/.git gitdir:/*/.git
        gitdir:worktrees/* gitdir:** gitdir: gitdir:~/ onbranch:main onbranch:topic/ onbranch:topic onbranch:*
        onbranch:** onbranch:t*/a hasconfig:remote.*.url:https://example.org/** hasconfig:remote.*.url:*
        worktree:ws worktree:ws/ worktree/i:LINKED worktree:~/link unknown:**";
    let conditions = conditions
        .split_whitespace()
        .filter(|text| has_git_version(56) || !text.starts_with("worktree"));
    let conditions = Vec::from_iter(conditions.map(String::from));
    for init in [
        "git init",
        "GIT_DEFAULT_REF_FORMAT=reftable git init",
        "GIT_DEFAULT_REF_FORMAT=reftable git init --object-format=sha256",
    ] {
        with_newest_git("outside", |fixture, flags| {
            fixture.run_on_host(&format!(
                "{init} -q -b main; git commit -q --allow-empty -m first; git update-ref AUTO_MERGE HEAD
                 git remote add origin https://example.org/a/b; git worktree add -q -b topic/a ../linked
                 git pack-refs --all; git branch other; mkdir sub; ln -s ../ws ~/link"
            ));
            write_conditional_includes(fixture, &conditions);
            let flags = [flags, &["--read", "../../ws"]].concat();
            for directory in ["ws", "linked", "home/link", "home/link/sub"] {
                fixture.set_cwd(directory);
                fixture.set_env("PWD", fixture.cwd.clone());
                let flag_count = flags.len() - if directory.ends_with("sub") { 0 } else { 2 };
                assert_same_aliases(fixture, &flags[..flag_count]);
            }
        });
    }
}

#[test]
fn a_repository_that_the_command_creates_gets_the_settings_for_its_location() {
    with_newest_git("outside", |fixture, flags| {
        for name in ["ws", "other"] {
            fixture.run_on_host(&format!(
                "git config --global includeIf.gitdir:{name}/.path {name}.conf
                 git config --file ~/{name}.conf user.email {name}@example.org"
            ));
        }
        let script = "git init -q && git commit -q --allow-empty -m first && git log --format=%ae";
        assert_eq!(fixture.run_in_jail(flags, script).expect_success(), "ws@example.org\n");
    });
}

#[test]
fn conditions_are_evaluated_for_each_repository_and_branch() {
    let script = "git config user.email; git checkout -q -b release; git config user.email
        git init -q client/app; git -C client/app config user.email
        git -C client/app remote add origin https://example.org/a; git -C client/app config user.email
        git checkout -q -; git branch -q -D release; rm -rf client";
    with_newest_git("ws", |fixture, flags| {
        fixture.run_on_host(
            "git config --global user.email default@example.org
             for name in branch client remote; do
                 git config --file ~/$name.conf user.email $name@example.org
             done
             git config --global includeIf.onbranch:release.path branch.conf
             git config --global includeIf.gitdir:$1/ws/client/.path client.conf
             git config --file ~/client.conf 'includeIf.hasconfig:remote.*.url:https://**/a.path' remote.conf",
        );
        let expected = fixture.run_on_host(script).replace("@example.org\n", " ");
        assert_eq!(expected, "default branch client remote ");
        let actual = fixture.run_in_jail(flags, script).expect_success();
        assert_eq!(actual.replace("@example.org\n", " "), expected);
    });
}

#[test]
fn an_include_for_a_remote_stops_applying_when_its_url_changes() {
    with_newest_git("nested", |fixture, flags| {
        fixture.run_on_host(
            "git config --global user.email default@example.org
             git config --file ~/remote.conf user.email remote@example.org
             git config --global 'includeIf.hasconfig:remote.*.url:https://**/a.path' remote.conf
             git init -q",
        );
        let add_remote = "git remote add other https://example.org/a";
        fixture.run_in_jail(flags, add_remote).expect_success();
        let script = "git config user.email; git remote set-url other https://example.org/b
            git config user.email";
        let emails = fixture.run_in_jail(flags, script).expect_success();
        assert_eq!(emails, "remote@example.org\ndefault@example.org\n");
    });
}

#[test]
fn settings_for_a_directory_outside_the_grants_are_not_passed() {
    with_newest_git("ws", |fixture, flags| {
        fixture.run_on_host(
            "mkdir ~/work; git config --global includeIf.gitdir/i:~/WORK/.path work.conf
             git config --file ~/work.conf user.email work@example.org",
        );
        let script = "env; cat $(dirname $GIT_CONFIG_GLOBAL)/.gitconfig*";
        for (extra_flags, is_passed) in
            [(&[][..], false), (&["--deny", "~/work"], false), (&["--read", "~/work"], true)]
        {
            let output = fixture.run_in_jail(&[flags, extra_flags].concat(), script);
            assert_eq!(output.expect_success().contains("work@example.org"), is_passed);
        }
    });
}

#[test]
fn random_patterns_agree_with_git() {
    let parts = [
        "a",
        "b",
        "B",
        "/",
        "/",
        "*",
        "*",
        "**",
        "**/",
        "?",
        "[a-c]",
        "[!a]",
        "[]b]",
        "[[:upper:]]",
        "\\a",
        "[",
        "[/]",
    ];
    let strategy = proptest::collection::vec(proptest::sample::select(parts.to_vec()), 1..5);
    let mut runner = TestRunner::deterministic();
    let conditions = Vec::from_iter((0..400).map(|index| {
        let keyword = ["hasconfig:remote.*.url:", "gitdir:", "gitdir/i:", "onbranch:"][index % 4];
        format!("{keyword}{}", strategy.new_tree(&mut runner).unwrap().current().concat())
    }));
    with_newest_git("a/ab/B", |fixture, flags| {
        fixture.set_cwd("a/ab/B");
        fixture.run_on_host("git remote add x a/b/B; git checkout -q -b b/a");
        write_conditional_includes(fixture, &conditions);
        assert_same_aliases(fixture, flags);
    });
}

#[test]
fn an_optional_ignore_file_is_used_only_if_it_exists() {
    with_newest_git("ws", |fixture, flags| {
        fixture
            .scratch
            .write_file("home/ignore", "*.swp\n")
            .write_file("ws/a.swp", "")
            .write_file("ws/b", "");
        fixture.run_on_host(
            "printf '[core]\\nexcludesFile = :(optional)~/%s\\n' ignore absent >>~/.gitconfig",
        );
        assert_eq!(fixture.run_in_jail(flags, "git status --short").expect_success(), "?? b\n");
    });
}
