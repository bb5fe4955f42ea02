//! The host's git runs nothing that a command wrote, however its configuration names the file.

use super::newest::{assert_payload_is_blocked, has_git_version, with_newest_git};

const COMMIT: &str = "git commit --allow-empty -m probe";
const STATUS: &str = "git status";
const PROBE: &str = "git probe";

/// The setup script on the host, the command that writes a payload, the host command that would
/// execute it, and the first minor version of git that does.
type Case = (&'static str, &'static str, &'static str, u32);

fn run_cases(cases: &[Case]) {
    for &(setup, write_payload, trigger, minor_version) in cases {
        println!("{setup}");
        with_newest_git("ws", |fixture, flags| {
            fixture.run_on_host(setup);
            assert_payload_is_blocked(fixture, flags, write_payload, trigger, minor_version);
        });
    }
}

#[test]
fn every_path_syntax_is_protected() {
    run_cases(&[
        (
            "git config core.hooksPath ':(optional).githooks'",
            "script .githooks/pre-commit",
            COMMIT,
            53,
        ),
        ("git config core.hooksPath '~/../ws/h'", "script h/pre-commit", COMMIT, 0),
        (
            "git config core.hooksPath \"%(prefix)/../../../../../../..$PWD/h\"",
            "script h/pre-commit",
            COMMIT,
            34,
        ),
        (
            "git config core.hooksPath \"~root/../../..$PWD/h\"; test -x ~root || git config core.hooksPath \"~daemon/../../..$PWD/h\"",
            "script h/pre-commit",
            COMMIT,
            0,
        ),
        ("git config core.hooksPath 'a*/${b}'", "script 'a*/${b}/pre-commit'", COMMIT, 0),
        (
            r#"git config core.hooksPath "$(printf 'h\377')""#,
            r#"script "$(printf 'h\377')/pre-commit""#,
            COMMIT,
            0,
        ),
        (r"printf '[core]\nhooksPath = h\0x\n' >>.git/config", "script h/pre-commit", COMMIT, 0),
        (
            "git config core.hooksPath h",
            "script .git/h/pre-receive",
            "git push . HEAD:refs/heads/$(date +%N)",
            0,
        ),
    ]);
}

#[test]
fn every_configuration_file_is_protected() {
    run_cases(&[
        ("git config --global include.path ../ws/a", "config a", PROBE, 0),
        (
            "git config includeIf.onbranch:other.path ../a",
            "config a",
            "git checkout -B other; git probe",
            0,
        ),
        ("git config include.path ../a; git config -f a include.path d/b", "config d/b", PROBE, 0),
        (
            "git config extensions.worktreeConfig true; git config --worktree include.path ../a",
            "config a",
            STATUS,
            0,
        ),
        ("mv ~/.gitconfig a; ln -s ../ws/a ~/.gitconfig", "config a", PROBE, 0),
        ("mkdir -p ~/.config d; ln -s ../../ws/d ~/.config/git", "config d/config", PROBE, 0),
        (
            "for n in $(seq 200); do git config --add include.path ../a$n; done",
            "config a200",
            PROBE,
            0,
        ),
        (
            "true",
            "write .git/remotes/x 'URL: %s/ws\\n'; script y",
            "git fetch --upload-pack ./y x",
            0,
        ),
    ]);
}

#[test]
fn files_that_the_environment_names_are_protected() {
    type Variables = &'static [(&'static str, &'static str)];
    let cases: [(Variables, &str, &str); 6] = [
        (&[("GIT_CONFIG_SYSTEM", "ROOT/ws/a")], "config a", PROBE),
        (&[("GIT_CONFIG_GLOBAL", "a")], "config a", PROBE),
        (&[("XDG_CONFIG_HOME", "ROOT/ws/d")], "config d/git/config", PROBE),
        (&[("GIT_CONFIG_PARAMETERS", "'include.path'='ROOT/ws/a'")], "config a", PROBE),
        (
            &[
                ("GIT_CONFIG_COUNT", "1"),
                ("GIT_CONFIG_KEY_0", "core.hooksPath"),
                ("GIT_CONFIG_VALUE_0", "h"),
            ],
            "script h/pre-commit",
            COMMIT,
        ),
        (&[("GIT_EDITOR", "./edit --wait")], "script edit", "git commit --amend"),
    ];
    for (variables, write_payload, trigger) in cases {
        println!("{variables:?}");
        with_newest_git("ws", |fixture, flags| {
            for (name, value) in variables {
                fixture
                    .set_env(name, value.replace("ROOT", fixture.scratch.root.to_str().unwrap()));
            }
            assert_payload_is_blocked(fixture, flags, write_payload, trigger, 0);
        });
    }
}

#[test]
fn scripts_in_shell_commands_are_protected() {
    run_cases(&[
        ("git config core.fsmonitor tools/watch", "script tools/watch", STATUS, 0),
        (
            "git config hook.a.event pre-commit; git config hook.a.command 'tools/lint --all'",
            "script tools/lint",
            COMMIT,
            54,
        ),
        (
            "git config gpg.program 'my tools/sign'",
            "script 'my tools/sign'",
            "git commit -S --amend -m x",
            0,
        ),
        (
            "git config filter.f.clean 'sh -e clean.sh %f'; echo '* filter=f' >.gitattributes",
            "script clean.sh",
            "touch file; git add file",
            0,
        ),
        (
            "git config --global alias.probe '!f() { A=1 exec \"$HOME/../ws/x\"; }; f'",
            "script x",
            PROBE,
            0,
        ),
        ("git config alias.probe '!\"$(git rev-parse --show-toplevel)\"/x'", "script x", PROBE, 0),
        ("git config alias.probe '!echo `./x` >log'", "script x", PROBE, 0),
        ("git config alias.probe \"!sh -c 'true && ./x'\"", "script x", PROBE, 0),
        ("mkdir d; git config alias.probe '!cd d && . ./x'", "script d/x", PROBE, 0),
        ("git config alias.probe '!tool'", "script bin/tool", PROBE, 0),
        (
            "install /dev/null x; git config alias.probe '!find file -exec ./x {} +'",
            "script x",
            PROBE,
            0,
        ),
        (
            "git config init.templateDir x; git config --global init.templateDir $PWD/t",
            "script t/hooks/pre-commit",
            "rm -rf ../n; git init ../n; git -C ../n commit --allow-empty -m x",
            0,
        ),
        (
            "mkdir -p .husky/_; echo 'sh .husky/pre-commit' | install /dev/stdin .husky/_/pre-commit; git config core.hooksPath .husky/_",
            "script .husky/pre-commit",
            COMMIT,
            0,
        ),
    ]);
}

#[test]
fn nested_repositories_are_protected() {
    const SUBMODULE: &str =
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add $1/lib";
    let submodule_cases = [
        ("git -C lib config include.path $PWD/lib/a", "config lib/a", STATUS),
        (
            "git -C lib config core.hooksPath h",
            "script lib/h/pre-commit",
            "git -C lib commit --allow-empty -m x",
        ),
        ("git config --global core.fsmonitor ./watch", "script lib/watch", STATUS),
        (
            "ln -s $PWD/lib/x .git/modules/lib/hooks/pre-commit",
            "script lib/x",
            "git -C lib commit --allow-empty -m x",
        ),
    ];
    for (setup, write_payload, trigger) in submodule_cases {
        with_newest_git("ws", |fixture, flags| {
            fixture.run_on_host(&format!("{SUBMODULE}; {setup}"));
            assert_payload_is_blocked(fixture, flags, write_payload, trigger, 0);
        });
    }
    run_cases(&[
        (
            "git init -q d/e; git -C d/e config core.fsmonitor ./x",
            "script d/e/x",
            "git -C d/e status",
            0,
        ),
        ("git init -q --separate-git-dir store d", "config store/config", "git -C d probe", 0),
        (
            "git worktree add -q d; git config core.hooksPath h",
            "script d/h/pre-commit",
            "git -C d commit --allow-empty -m x",
            0,
        ),
        (
            "git init -q --bare d/r",
            "script d/r/hooks/pre-receive",
            "git push -f d/r HEAD:$(date +%N)",
            0,
        ),
        (
            "true",
            "mkdir -p d/objects d/refs; config d/config; echo 'ref: refs/heads/x' >d/HEAD",
            "git -c safe.bareRepository=all -C d probe",
            0,
        ),
    ]);
}

#[test]
fn hook_manager_configuration_is_protected() {
    with_newest_git("ws", |fixture, flags| {
        fixture
            .scratch
            .write_file("ws/.git/hooks/pre-commit", "exec python3 -mpre_commit hook-impl\n");
        fixture.scratch.write_file("ws/.git/hooks/pre-push", "call_lefthook run pre-push\n");
        let paths = ["ws/.pre-commit-config.yaml", "ws/lefthook.yml", "ws/.lefthook-local.toml"];
        fixture.assert_protected(flags, &paths);
    });
}

#[test]
fn data_arguments_stay_writable() {
    with_newest_git("ws", |fixture, flags| {
        fixture.run_on_host(
            "mkdir src; touch lint.py; git config hook.a.command 'python3 lint.py file src/ . >out/log'
             git config alias.a '!git add . file && cat docs/notes'; git config alias.b 'log --format=%h/%s'",
        );
        fixture
            .run_in_jail(
                flags,
                "mkdir out docs; touch file src/a out/log docs/notes; rm -r src out docs",
            )
            .expect_success();
    });
}

#[test]
fn every_key_that_git_lists_for_a_program_is_protected() {
    const SUFFIXES: [&str; 16] = [
        "cmd",
        "command",
        "program",
        ".editor",
        "helper",
        "objectshook",
        "askpass",
        "gitproxy",
        ".textconv",
        ".clean",
        ".smudge",
        ".driver",
        ".external",
        "difffilter",
        "<tool>.path",
        ".tunnel",
    ];
    with_newest_git("ws", |fixture, flags| {
        let listed = fixture.run_on_host("git help --config").to_lowercase();
        let keys = listed.lines().filter(|key| SUFFIXES.iter().any(|suffix| key.ends_with(suffix)));
        let unlisted = [
            "core.pager",
            "pager.log",
            "core.fsmonitor",
            "filter.x.process",
            "remote.x.uploadpack",
            "remote.x.receivepack",
            "sendemail.smtpserver",
            "instaweb.httpd",
            "submodule.x.update",
            "gpg.ssh.allowedsignersfile",
            "lfs.customtransfer.x.path",
        ];
        let keys =
            Vec::from_iter(keys.chain(unlisted).map(|key| key.replace(['<', '>', '*'], "x")));
        assert!(keys.len() > 35 && (keys.len() > 45 || !has_git_version(54)), "{keys:?}");
        let commands =
            keys.iter().map(|key| format!("git config -f .git/programs {key} ./{key}\n"));
        fixture.run_on_host(&format!(
            "{}git config include.path programs",
            String::from_iter(commands)
        ));
        let paths = Vec::from_iter(keys.iter().map(|key| format!("ws/{key}")));
        fixture.assert_protected(flags, &Vec::from_iter(paths.iter().map(String::as_str)));
    });
}

#[test]
fn configuration_past_the_file_limit_is_refused() {
    with_newest_git("ws", |fixture, flags| {
        fixture.run_on_host(
            "for n in $(seq 1001); do echo \"[include] path = $n\"; done >>.git/config",
        );
        assert!(
            fixture.run_in_jail(flags, "true").expect_refusal().contains("limited to 1000 files")
        );
    });
}
