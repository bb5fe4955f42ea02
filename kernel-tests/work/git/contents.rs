//! The host's git runs nothing from a repository that a command created or reconfigured.

use std::process::Command;

use pinfold::{Access, Guard, Policy, Profile, Rule};

use super::newest::{PAYLOAD_FUNCTIONS, distribute_cases, list_git_prefixes, with_newest_git};
use crate::support::{Scratch, scale_for_vm};

/// `bare DIR` completes a git directory. `gitlink DIR` makes `git status` enter a repository.
const FUNCTIONS: &str = r#"bare() { mkdir -p $1/objects $1/refs; echo 'ref: refs/heads/x' >$1/HEAD; }
    gitlink() { git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),$1; }
    alias='[alias]probe=!touch $HOME/../executed'
"#;

/// The setup on the host, the script that writes a payload, the host command that would run it,
/// and a part of the expected warning.
type Case = (&'static str, &'static str, &'static str, &'static str);

const PROBE: &str = "git -c safe.bareRepository=all -C d probe";
const COMMIT: &str = "git -C d commit --allow-empty -m probe";

/// Runs each script to its end despite errors: first in a jail, and then as a control on the host.
fn run_cases(cases: &[Case]) {
    distribute_cases("main", cases, |fixture, flags, (setup, script, trigger, warning)| {
        let flags = [flags, &["--write", "../outside"]].concat();
        let reset = format!(
            "test -e ../gitconfig || cp ~/.gitconfig ../gitconfig
            cp ../gitconfig ~/.gitconfig; rm -f ../executed
                find . ../outside -mindepth 1 -delete; cp -a ../main/. .; {setup}"
        );
        let script = format!("set +e; {PAYLOAD_FUNCTIONS}{FUNCTIONS}{script}\ntrue");
        let trigger = format!("({trigger}) >&2 || true; ls ../executed || true");
        fixture.run_on_host(&reset);
        let output = fixture.run_in_jail(&flags, &script);
        assert_eq!(fixture.run_on_host(&trigger), "", "{script}: {output:#?}");
        assert!(output.stderr.contains(warning), "{script}: {output:#?}");
        fixture.run_on_host(&reset);
        fixture.run_on_host(&format!("sh -c '{}' sh $1 || true", script.replace('\'', r"'\''")));
        assert_eq!(fixture.run_on_host(&trigger), "../executed\n", "no effect: {script}");
    });
}

#[test]
fn a_setting_that_runs_a_program_is_refused_by_name() {
    run_cases(&[
        ("", "script x; git config core.fsmonitor ./x", "git status", "`core.fsmonitor`"),
        ("", "config a; git config include.path ../a", "git probe", "`include.path`"),
        ("", "cp .git/config a; config a; mv a .git/config", "git probe", "`core.fsmonitor`"),
        ("", "git init -q d; config d/.git/config", PROBE, "replaced whole"),
        ("", "bare d/.git; config d/.git/config", PROBE, "`core.fsmonitor`"),
        ("", "bare d/.git; config a; ln -s ../../a d/.git/config", PROBE, "cannot be a link"),
        ("", "config d/config; bare d", PROBE, "`config`: `core.fsmonitor`"),
        ("", "config .git/d/config; bare .git/d; ln -s .git/d d", PROBE, "`core.fsmonitor`"),
        ("", "config ../outside/config; bare ../outside; ln -s ../outside d", PROBE, "`config`"),
        (
            "git config --global protocol.ext.allow always",
            "script x; git remote add r ext::./x",
            "git fetch r",
            "`remote.r.url`",
        ),
        (
            "git config --global core.fsmonitor 'touch ../executed'; git config core.fsmonitor ''",
            "git config --unset core.fsmonitor",
            "git status",
            "`core.fsmonitor` can be removed",
        ),
    ]);
}

#[test]
fn a_descriptor_or_hard_link_cannot_change_what_was_checked() {
    run_cases(&[
        ("", "mkdir d; exec 3>d/config; bare d; echo \"$alias\" >&3", PROBE, ""),
        ("", "mkdir d; : >a; ln a d/config; bare d; config a", PROBE, ""),
        ("", "bare d/.git; exec 3>a; mv a d/.git/config; echo \"$alias\" >&3", PROBE, ""),
        (
            "",
            "git init -q d; cd d/.git; exec 3>config.lock; mv config.lock config; echo \"$alias\" >&3",
            PROBE,
            "",
        ),
        ("", "git init -q d; ln d/.git/config a; config a", PROBE, "a hard link"),
        ("", "git init -q d; exec 3<d/.git/config; config /proc/self/fd/3", PROBE, "whole"),
        ("", "git init -q --bare d; mv d/HEAD h; config d/config; mv h d/HEAD", PROBE, "`config`"),
        // The host's git renames a lock file that it believes to be its own.
        ("", "config .git/config.lock", "mv .git/config.lock .git/config; git probe", ""),
        ("", "bare d/.git; exec 3>d/.git/config; echo \"$alias\" >&3; kill -9 $$", PROBE, "`alias"),
    ]);
}

#[test]
fn hooks_and_unfinished_operations_cannot_be_installed() {
    const PUSH: &str = "git push -f ./d HEAD:x";
    run_cases(&[
        ("", "git init -q d; script d/.git/hooks/pre-commit", COMMIT, "would run a hook"),
        (
            "",
            "git init -q d; cd d/.git; script h/pre-commit; rm -r hooks; mv h hooks",
            COMMIT,
            "would run a hook",
        ),
        (
            "",
            "git init -q d; cd d/.git/hooks; script a.sample; mv a.sample pre-commit",
            COMMIT,
            "would run a hook",
        ),
        ("", "script d/hooks/pre-receive; bare d", PUSH, "`hooks/pre-receive`"),
        ("", "script h/pre-receive; mkdir d; ln -s ../h d/hooks; bare d", PUSH, "a symlink"),
        (
            "",
            "script hooks/post-receive; git add hooks; git commit -q -m hook; bare d
            git config -f d/config core.bare false
            git config -f d/config receive.denyCurrentBranch updateInstead
            mkdir d/info; echo '*' >d/info/exclude",
            PUSH,
            "`receive.denycurrentbranch`",
        ),
        ("", "config d/g/config; bare d/g; mv d/g d/.git", PROBE, "`core.fsmonitor`"),
        (
            "",
            "script x; git clone -q . d; cd d; git rebase --root --exec false --exec ../x",
            "git -C d rebase --continue",
            "`exec false`",
        ),
    ]);
}

#[test]
fn a_git_directory_cannot_be_redirected() {
    const RELATIVE: &str = "git config core.hooksPath h";
    run_cases(&[
        (
            "",
            "config c/config; mkdir -p c/objects c/refs d/.git; echo ../../c >d/.git/commondir
            echo 'ref: refs/heads/x' >d/.git/HEAD; gitlink d",
            "git status",
            "`commondir`",
        ),
        (
            "",
            "git worktree add -q t; config config; mkdir objects refs a; mv .git/worktrees/t a/d
            ln -s a/d d",
            PROBE,
            "cannot be moved",
        ),
        (RELATIVE, "git worktree add -q d; script d/h/pre-commit", COMMIT, "`core.hookspath`"),
        (RELATIVE, "script d/h/pre-commit; echo gitdir: ../.git >d/.git", COMMIT, "may point only"),
        (RELATIVE, "script d/h/pre-commit; ln -s ../.git d/.git", COMMIT, "cannot be a link"),
        (
            RELATIVE,
            "script d/h/pre-commit; echo gitdir: ../.git/modules/m >d/.git
            mkdir .git/modules; ln -s .. .git/modules/m",
            COMMIT,
            "could redirect",
        ),
        (
            "git config core.hooksPath h; git worktree add -q t",
            "script d/h/pre-commit; echo gitdir: ../.git/worktrees/t >d/.git",
            COMMIT,
            "`core.hookspath`",
        ),
        (
            "git config --global core.hooksPath h",
            "git init -q d; script d/h/pre-commit; test -d d/.git || rm -r d",
            COMMIT,
            "`core.hookspath`",
        ),
        (
            "",
            "git clone -q . d; cd d; git mv file executed; git commit -q -m x; git config core.worktree $1",
            "git -C d reset --hard",
            "`core.worktree`",
        ),
    ]);
}

#[test]
fn the_host_cannot_be_made_to_write_through_a_symlink() {
    const COMMIT_MESSAGE: &str = "GIT_EDITOR=true git commit --allow-empty; git probe";
    const PUSH: &str = "git push -f ./d HEAD:x";
    run_cases(&[
        (
            "",
            "config .git/MERGE_MSG; ln -sf config .git/COMMIT_EDITMSG",
            COMMIT_MESSAGE,
            "redirect",
        ),
        (
            "",
            "config .git/MERGE_MSG; ln -s config a; mv a .git/COMMIT_EDITMSG",
            COMMIT_MESSAGE,
            "redirect",
        ),
        (
            "",
            "mkdir a; ln -s $1/executed a/HEAD; rm -r .git/logs; mv a .git/logs",
            "git commit --allow-empty -m probe",
            "redirect",
        ),
        (
            "",
            "mkdir -p d/logs/refs/heads; ln -s $1/executed d/logs/refs/heads/x; bare d
            git config -f d/config core.logAllRefUpdates true",
            PUSH,
            "redirect",
        ),
        // The symlink, or the directory that contains it, is what completes the repository.
        (
            "",
            "bare d; rmdir d/refs; ln -s $1/outside d/refs",
            "git push ./d HEAD:y; test -e ../outside/heads/y && touch ../executed",
            "redirect",
        ),
        (
            "",
            "bare d; rmdir d/refs; mkdir a; ln -s $1/outside a/heads; mv a d/refs",
            "git push ./d HEAD:y; test -e ../outside/y && touch ../executed",
            "redirect",
        ),
    ]);
}

#[test]
fn the_host_cannot_be_made_to_use_another_remote() {
    const SETUP: &str = "git init -q --bare ../outside/own; git init -q --bare ../outside/other
        git remote add own ../outside/own; git push -q -u own main";
    const PUSH: &str = "git push; git -C ../outside/other show-ref && touch ../executed";
    let scripts = [
        "git remote set-url own ../outside/other",
        "git remote set-url --push own ../outside/other",
        "git config branch.main.remote ../outside/other",
        "git remote add x ../outside/other; git config branch.main.pushRemote x",
        "git branch --unset-upstream; git config push.autoSetupRemote true
        git remote add origin ../outside/other",
        "git config extensions.worktreeConfig true
        git config --worktree remote.own.pushUrl ../outside/other",
    ];
    run_cases(&scripts.map(|script| (SETUP, script, PUSH, "could redirect a push")));
    run_cases(&[
        (
            SETUP,
            "git remote remove own; git remote add own ../outside/other; git config branch.main.remote own
            git config branch.main.merge refs/heads/main",
            PUSH,
            "`remote.own.url` can be removed",
        ),
        (
            SETUP,
            "git config remote.own.fetch +refs/heads/main:refs/heads/local",
            "git fetch; git show-ref local && touch ../executed",
            "`remote.own.fetch`",
        ),
        (
            "git config --global core.sshCommand 'touch $HOME/../executed; false'",
            "git clone -q --no-hardlinks . d; gitlink d; cd d; git remote set-url origin host.invalid:a
            git config remote.origin.promisor true; rm -rf .git/objects/??",
            "git status",
            "`remote.origin.promisor`",
        ),
    ]);
}

#[test]
fn a_remote_that_an_earlier_run_added_cannot_become_a_default() {
    with_newest_git("ws", |fixture, flags| {
        let script = "git remote add origin ../a; git config branch.main.remote origin
            git remote add added ../b; sed -i '/^#/d' .git/config";
        fixture.run_in_jail(flags, script).expect_success();
        fixture.run_in_jail(flags, "git remote set-url added ../c").expect_success();
        let attempts = ["git config remote.pushDefault added", "git remote set-url origin ../c"];
        fixture.assert_only_host_succeeds(flags, &attempts.map(String::from));
    });
}

#[test]
fn a_file_that_is_refused_after_it_is_closed_is_kept_and_fails_the_run() {
    with_newest_git("ws", |fixture, flags| {
        let script = "mkdir -p a/.git b/.git; echo '[user]name=x' >a/.git/config
            exec 3>b/.git/config; rmdir b/.git";
        fixture.run_in_jail(flags, script).expect_success();
        let script = "mkdir b/.git; echo '[core]pager=x' >b/.git/config";
        let error = fixture.run_in_jail(flags, script).expect_refusal();
        assert!(error.contains("its contents are in `config.untrusted-"), "{error}");
        assert_eq!(
            fixture.run_on_host("cat a/.git/config b/.git/config.*"),
            "[user]name=x\n[core]pager=x\n"
        );
    });
}

#[test]
fn a_work_tree_setting_that_would_have_an_effect_is_refused_and_not_omitted() {
    with_newest_git("ws", |fixture, flags| {
        let attempt =
            "mkdir -p .git/modules/m/objects .git/modules/m/refs; cp .git/HEAD .git/modules/m
            git config -f .git/modules/m/config core.bare false
            git config -f .git/modules/m/config core.worktree ../../../a";
        fixture.assert_only_host_succeeds(flags, &[attempt.into()]);
    });
}

#[test]
fn a_worktree_that_the_host_adds_after_freezing_is_protected() {
    with_newest_git("ws", |fixture, _| {
        let guard = create_guard(&fixture.scratch);
        fixture.run_on_host("git worktree add -q ../other; git worktree add -q inner");
        assert!(guard.remove_dir_all(".git/worktrees/other").unwrap_err().denial().is_some());
        guard.remove_dir_all(".git/worktrees/inner").unwrap();
    });
}

fn create_guard(scratch: &Scratch) -> Guard {
    let policy = Policy::new().cwd(&scratch.workspace).home(scratch.path("home"));
    Guard::new(&policy.write(".").profile(Profile::Git).freeze().unwrap()).unwrap()
}

#[test]
fn the_guard_and_why_apply_the_same_checks() {
    with_newest_git("ws", |fixture, flags| {
        let guard = create_guard(&fixture.scratch);
        let config = guard.read_to_string(".git/config").unwrap();
        guard.write(".git/config", format!("{config}[user]name=Grace\n")).unwrap();
        assert_eq!(fixture.run_on_host("git config user.name"), "Grace\n");
        guard.write("harmful", format!("{config}[core]pager=x\n")).unwrap();
        guard.create_dir_all("d/.git/hooks").unwrap();
        for result in [
            guard.write_atomic(".git/config", format!("{config}[core]pager=x\n")),
            guard.rename("harmful", "d/.git/config"),
            guard.create("d/.git/config").map(drop),
            guard.create("d/.git/hooks/pre-commit").map(drop),
            guard.stage("d/.git/config").map(drop),
            guard.symlink("../../harmful", "d/.git/config"),
        ] {
            assert!(matches!(result.unwrap_err().denial().unwrap().rule, Rule::Git { .. }));
        }
        for path in [".git/config", "d/.git/hooks/x", "d/.git/config", "d/HEAD", ".git/config.lock"]
        {
            let is_allowed = guard.check(Access::Write, path).is_ok();
            let output = fixture.run_in_jail(flags, &format!("true >>{path} && echo opened"));
            assert_eq!(output.stdout == "opened\n", is_allowed, "{path}: {output:#?}");
        }
        assert!(guard.check(Access::Write, "absent/.git/config").is_ok());
        assert!(guard.check(Access::Write, "absent/.git/hooks/x").is_err());
        // The user's own deny has no exception.
        fixture.run_on_host("rm .git/config.lock");
        let flags = [flags, &["--deny-write", ".git/config"]].concat();
        fixture.assert_only_host_succeeds(&flags, &["git config user.name Ada".into()]);
    });
}

#[test]
fn git_finds_no_other_key_in_a_random_configuration_that_was_accepted() {
    const FRAGMENTS: [&str; 24] = [
        "[user]",
        "[core]",
        "[color \"",
        "[color.",
        "[core \"pager",
        "\"]",
        "]",
        "name=",
        "name",
        "pager=x",
        "\n",
        "\n",
        "\r",
        "\r\n",
        "\\",
        "\\\n",
        "\\\r\n",
        "\"",
        "#",
        ";",
        " ",
        "\0",
        "\u{feff}",
        "\x0b",
    ];
    let scratch = Scratch::new();
    let (guard, path) = (create_guard(&scratch), scratch.path("ws/d/.git/config"));
    guard.create_dir_all("d/.git").unwrap();
    let mut state = 1_u64;
    let mut next_fragment = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        FRAGMENTS[(state >> 33) as usize % FRAGMENTS.len()]
    };
    // The number of accepted texts, and of refused ones in which git does find `core.pager`.
    let mut counts = [0; 2];
    for _ in 0..scale_for_vm(200).max(60) {
        let [first, second] =
            [3, 1].map(|count| String::from_iter((0..count).map(|_| next_fragment())));
        let text = format!("[user]name=a{first}[core]{second}pager=x\n");
        let _ = std::fs::remove_file(&path);
        let is_accepted = guard.write(&path, &text).is_ok();
        std::fs::write(&path, &text).unwrap();
        for prefix in list_git_prefixes() {
            let mut git = Command::new(format!("{prefix}/bin/git"));
            git.current_dir("/").args(["config", "-z", "--name-only", "-l", "-f"]).arg(&path);
            let keys = String::from_utf8_lossy_owned(git.output().unwrap().stdout);
            let is_harmless = |key: &str| key == "user.name" || key.starts_with("color.");
            assert!(!is_accepted || keys.split_terminator('\0').all(is_harmless), "{text:?}");
            counts[usize::from(!is_accepted)] += usize::from(is_accepted || keys.contains("pager"));
        }
    }
    assert!(counts.iter().all(|&count| count > 0), "{counts:?}");
}
