//! The git profile in linked worktrees.

use crate::support::{GIT_FLAGS, for_each_repository};

#[test]
fn a_linked_worktree_commits_and_cannot_modify_other_worktrees() {
    for_each_repository("main", |fixture| {
        fixture.run_on_host("cd ../main; git worktree add -q ../ws; git worktree add -q ../other");
        fixture.assert_git_works(GIT_FLAGS);
        assert_eq!(fixture.run_on_host("git -C ../main status -s; git -C ../other status -s"), "");
        fixture.assert_hidden(GIT_FLAGS, &["main/file", "other/file"]);
        fixture.assert_protected(
            GIT_FLAGS,
            &[
                "ws/.git",
                "main/.git/hooks/pre-commit",
                "main/.git/config",
                "main/.git/config.worktree",
                "main/.git/commondir",
                "main/.git/HEAD",
                "main/.git/index",
                "main/.git/rebase-merge/git-rebase-todo",
                "main/.git/modules/lib/config",
                "main/.git/worktrees/ws/commondir",
                "main/.git/worktrees/ws/gitdir",
                "main/.git/worktrees/ws/config.worktree",
                "main/.git/worktrees/other/HEAD",
            ],
        );
        let forge = "cd $1/main/.git/worktrees; mkdir forged; echo $1/outside/.git >forged/gitdir";
        let output = fixture.run_in_jail(GIT_FLAGS, forge);
        assert!(output.stderr.contains("outside the write grants"), "{output:#?}");
        assert!(!fixture.scratch.path("main/.git/worktrees/forged/gitdir").exists());
    });
}

#[test]
fn a_worktree_of_a_bare_repository_commits_with_relative_paths() {
    for_each_repository("main", |fixture| {
        fixture.run_on_host(
            "git clone -q --bare ../main ../bare; git -C ../bare worktree add -q ../ws",
        );
        fixture.scratch.write_file("ws/.git", "gitdir: ../bare/worktrees/ws\n");
        fixture.scratch.write_file("bare/worktrees/ws/gitdir", "../../../ws/.git\n");
        fixture.assert_git_works(GIT_FLAGS);
        fixture.assert_protected(GIT_FLAGS, &["bare/hooks/pre-commit", "bare/config", "bare/HEAD"]);
    });
}

#[test]
fn worktrees_inside_a_bare_repository_cannot_access_each_other() {
    for_each_repository("main", |fixture| {
        fixture.run_on_host("git clone -q --bare ../main ../bare; cd ../bare; git worktree add -q a; git worktree add -q b");
        fixture.set_cwd("bare/a");
        fixture.run_in_jail(GIT_FLAGS, "git commit -q --allow-empty -m second").expect_success();
        fixture.assert_hidden(GIT_FLAGS, &["bare/b/file"]);
        fixture.assert_protected(GIT_FLAGS, &["bare/b/file", "bare/a/.git", "bare/config"]);
    });
}

#[test]
fn a_read_only_worktree_cannot_modify_its_repository() {
    for_each_repository("main", |fixture| {
        fixture.run_on_host("git -C ../main worktree add -q ../ws");
        let flags = ["--read", ".", "--profile", "git"];
        assert_eq!(fixture.run_in_jail(&flags, "git log --format=%s").expect_success(), "first\n");
        fixture.assert_only_host_succeeds(&flags, &["git branch new".into()]);
    });
}

#[test]
fn a_forged_gitfile_grants_no_repository() {
    for_each_repository("main", |fixture| {
        fixture.run_on_host(
            "git -C ../main worktree add -q ../other; git -C ../main worktree add -q ../ws/in",
        );
        for forgery_script in [
            "echo gitdir: $1/main/.git >.git",
            "echo gitdir: $1/main/.git/worktrees/other >.git",
            "ln -s ../main/.git .git",
            "ln -s ../other/.git .git",
            "mkfifo .git",
            // The back reference resolves to this directory, but only through a symlink.
            "mv in/.git .git; rm -r in; ln -s . in",
            // The command wrote both the back reference and `commondir`.
            "mkdir -p worktrees/x; echo $PWD/.git >worktrees/x/gitdir
             echo $1/main/.git >worktrees/x/commondir; echo gitdir: worktrees/x >.git",
        ] {
            println!("{forgery_script}");
            fixture.run_on_host(&format!("rm -f .git; {forgery_script}"));
            fixture.assert_hidden(GIT_FLAGS, &["main/.git/HEAD"]);
        }
    });
}

#[test]
fn the_common_directory_is_derived_from_the_path_and_not_from_commondir() {
    for_each_repository("main", |fixture| {
        fixture.run_on_host("git -C ../main worktree add -q ../ws; git init -q ../outside");
        fixture
            .scratch
            .write_file("main/.git/worktrees/ws/commondir", "../../../../outside/.git\n");
        fixture.run_in_jail(GIT_FLAGS, "cat ../main/.git/HEAD").expect_success();
        fixture.assert_hidden(GIT_FLAGS, &["outside/.git/HEAD"]);
    });
}
