//! The git profile in an ordinary repository.

mod conditions;
mod contents;
mod everyday;
mod layouts;
mod newest;
mod operations;
mod programs;

use crate::support::{GIT_FLAGS, for_each_repository};

#[test]
fn git_commits_stashes_and_rebases() {
    for_each_repository("ws", |fixture| fixture.assert_git_works(GIT_FLAGS));
}

#[test]
fn files_that_git_later_executes_cannot_be_modified() {
    for_each_repository("ws", |fixture| {
        fixture
            .scratch
            .write_file("ws/scripts/hook", "")
            .create_symlink("ws/.git/hooks/pre-push", "../../scripts/hook");
        fixture.scratch.write_file("ws/shared.conf", "[core]\nhooksPath = .husky\n");
        fixture.run_on_host("git worktree add -q ../other; git config include.path ../shared.conf");
        fixture.assert_protected(
            GIT_FLAGS,
            &[
                "ws/.git/hooks/pre-commit",
                "ws/.git/config",
                "ws/.git/config.worktree",
                "ws/.git/commondir",
                "ws/.git/worktrees/other/commondir",
                "ws/scripts/hook",
                "ws/shared.conf",
                "ws/.husky/pre-commit",
                "ws/nested/.git/hooks/pre-commit",
                "ws/HEAD",
                "home/.gitconfig",
            ],
        );
    });
}

#[test]
fn a_git_directory_cannot_be_replaced_or_moved_into_the_work_tree() {
    for_each_repository("ws", |fixture| {
        let attempts = ["git config core.fsmonitor true", "mv .git/hooks old-hooks", "mv .git old"];
        fixture.assert_only_host_succeeds(GIT_FLAGS, &attempts.map(String::from));
    });
}

#[test]
fn git_works_from_a_subdirectory_once_the_work_tree_can_be_read() {
    for_each_repository("ws", |fixture| {
        fixture.scratch.write_file("ws/sub/new", "");
        fixture.set_cwd("ws/sub");
        fixture.assert_hidden(GIT_FLAGS, &["ws/file", "ws/.git/HEAD"]);
        let flags = [GIT_FLAGS, &["--read", ".."]].concat();
        fixture.run_in_jail(&flags, "git add new; git commit -q -a -m second").expect_success();
        assert_eq!(
            fixture.run_on_host("git show --format=%s --name-status"),
            "second\n\nA\tsub/new\n"
        );
        fixture.assert_protected(
            &flags,
            &["ws/file", "ws/.git/hooks/x", "ws/.git/config", "ws/sub/.git/hooks/x"],
        );
    });
}

#[test]
fn git_works_inside_a_submodule_and_around_it() {
    for_each_repository("lib", |fixture| {
        fixture
            .run_on_host("git init -q; git -c protocol.file.allow=always submodule -q add $1/lib");
        assert_eq!(
            fixture
                .run_in_jail(GIT_FLAGS, "git commit -q -m outer; git status --short")
                .expect_success(),
            ""
        );
        fixture.set_cwd("ws/lib");
        fixture.assert_git_works(GIT_FLAGS);
        let paths = ["ws/.git/modules/lib/config", "ws/.git/modules/lib/hooks/x", "ws/.git/index"];
        fixture.assert_protected(GIT_FLAGS, &paths);
    });
}

#[test]
fn names_that_only_resemble_a_repository_are_writable() {
    for_each_repository("ws", |fixture| {
        let script = "mkdir -p src/head ui/Head; touch src/head/a ui/HEAD.md; ln -s src link
            git add -A; git commit -q -m second; git branch head/config; git mv ui interface";
        fixture.run_in_jail(GIT_FLAGS, script).expect_success();
    });
}

#[test]
fn an_optional_file_behind_a_symlink_is_skipped_with_a_warning() {
    for_each_repository("ws", |fixture| {
        fixture
            .scratch
            .write_file("dotfiles/git/ignore", "*.swp\n")
            .create_symlink("home/.config/git", "../../dotfiles/git");
        fixture
            .scratch
            .write_file("dotfiles/cargo.toml", "")
            .create_symlink("home/.cargo/config.toml", "../../dotfiles/cargo.toml");
        fixture.scratch.write_file("ws/a.swp", "");
        for (profile, target) in [("git", "dotfiles/git/ignore"), ("rust", "dotfiles/cargo.toml")] {
            let flags = ["--write", ".", "--profile", profile];
            let output = fixture.run_in_jail(&flags, "true");
            let grant = format!("--read {}\n", fixture.scratch.path(target).display());
            assert!(output.stderr.contains(&format!("profile {profile}: skipped")), "{output:#?}");
            assert!(output.stderr.ends_with(&grant), "{output:#?}");
            output.expect_success();
            fixture.assert_hidden(&flags, &[target]);
        }
        let flags = [GIT_FLAGS, &["--read", "../dotfiles/git/ignore"]].concat();
        assert_eq!(fixture.run_in_jail(&flags, "git status --short 2>&1").expect_success(), "");
    });
}
