//! The parts of git's configuration that the git profile exposes.

use crate::support::{GIT_FLAGS, SECRET, for_each_repository};

#[test]
fn global_settings_are_forwarded_without_credentials() {
    for_each_repository("ws", |fixture| {
        let settings = format!(
            "[user]\nname = Ada\nemail = home@example.org\n[alias]\nst = status --short\n\
             up = !upload {SECRET}\n[url \"https://{SECRET}@example.org/\"]\ninsteadOf = x:\n\
             [http]\nextraHeader = {SECRET}\n[hub]\nkey = {SECRET}\n\
             [includeIf \"gitdir:ws/\"]\npath = work.conf\n\
             [includeIf \"gitdir:elsewhere/\"]\npath = other.conf\n"
        );
        fixture
            .scratch
            .write_file("home/.gitconfig", settings)
            .write_file("home/.git-credentials", SECRET);
        fixture.scratch.write_file("home/work.conf", "[user]\nemail = work@example.org\n");
        fixture.scratch.write_file("home/other.conf", "[user]\nemail = other@example.org\n");
        fixture
            .scratch
            .write_file("home/.config/git/config", "")
            .write_file("home/.config/git/credentials", SECRET);
        fixture
            .scratch
            .write_file("home/.config/git/ignore", "*.swp\n")
            .write_file("ws/a.swp", "")
            .write_file("ws/b", "");
        fixture.run_on_host("git config user.name Local");

        let script = "git config user.name; git config user.email; git st 2>&1";
        assert_eq!(
            fixture.run_in_jail(GIT_FLAGS, script).expect_success(),
            "Local\nwork@example.org\n?? b\n"
        );
        fixture.assert_only_host_succeeds(
            GIT_FLAGS,
            &[format!("(env; git config -l) | grep {SECRET}")],
        );
        let files = ["home/.gitconfig", "home/.git-credentials", "home/.config/git/credentials"];
        fixture.assert_hidden(GIT_FLAGS, &files);
    });
}

#[test]
fn a_credential_in_the_repository_configuration_requires_an_explicit_grant() {
    for_each_repository("main", |fixture| {
        fixture.run_on_host(
            "git -C ../main worktree add -q ../ws; git remote add a ssh://git@example.org/r",
        );
        fixture.run_on_host("git config branch.fix-token.remote a");
        fixture.run_in_jail(GIT_FLAGS, "git status").expect_success();
        let clean = fixture.scratch.read("main/.git/config");
        for setting in [
            format!("[remote \"b\"]\nurl = https://me:{SECRET}@example.org/r"),
            format!("[url \"https://{SECRET}@example.org/\"]\ninsteadOf = x:"),
            format!("[http \"https://example.org/\"]\nextraheader = {SECRET}"),
            format!("[credential]\nhelper = !echo password={SECRET}"),
        ] {
            fixture.scratch.write_file("main/.git/config", format!("{clean}{setting}\n"));
            let message = fixture.run_in_jail(GIT_FLAGS, "true").expect_refusal();
            assert!(message.contains("--read") && !message.contains(SECRET), "{message}");
        }
        fixture
            .run_in_jail(&[GIT_FLAGS, &["--read", "../main/.git/config"]].concat(), "git status")
            .expect_success();
    });
}
