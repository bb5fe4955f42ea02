//! `run --learn`.

use std::os::unix::net::UnixListener;

use pinfold::Policy;

use crate::support::{
    AvailableArm, GIT_FLAGS, SECRET, Scratch, assert_contains, build_jailed_probe,
    for_each_broker_arm, for_each_repository, get_call_results, list_directory, split_words,
};

fn create_project() -> Scratch {
    let scratch = Scratch::new();
    for path in ["ws/src/a", "ws/src/b", "ws/unused", "home/.toolrc", "home/.ssh/config"] {
        scratch.write_file(path, "text\n");
    }
    scratch
}

fn read_learned(scratch: &Scratch) -> toml::Table {
    scratch.read("learned.toml").parse().unwrap()
}

/// Learns from `script` in one new project, and checks that the result is `expected`, and that it
/// repeats the run in another.
#[track_caller]
fn check_learned(prepare: impl Fn(&Scratch), flags: &str, script: &str, expected: &str) {
    let run = |arm: &AvailableArm, flags: &str, policy: &str| {
        let scratch = create_project();
        prepare(scratch.write_file("learned.toml", policy));
        let output = arm.run_shell(&scratch, &split_words(flags), &format!("set -e; {script}"));
        (output.expect_success(), scratch)
    };
    for_each_broker_arm(|arm| {
        let (output, scratch) = run(arm, &format!("{flags} --learn ../learned.toml"), "");
        assert_eq!(read_learned(&scratch), expected.parse().unwrap());
        assert_eq!(run(arm, "--policy ../learned.toml", &scratch.read("learned.toml")).0, output);
    });
}

#[test]
fn only_what_was_used_is_granted_and_every_other_key_is_kept() {
    check_learned(
        |_| {},
        "--write . --read ~ --deny unused --env A=1 --net on --device /dev/zero",
        "cat src/a ~/.toolrc; mkdir out; echo $A >out/x; cat absent 2>/dev/null || cat out/x; mktemp >/dev/null",
        "read = ['~/.toolrc', 'src/a']\nwrite = ['out']\ndeny = ['unused']\nenv = ['A=1']",
    );
}

#[test]
fn a_temporary_name_is_replaced_by_its_directory() {
    check_learned(
        |_| {},
        "--write . --write /tmp",
        "sed -i s/t/n/ src/a; rm $(mktemp); cat src/a",
        "write = ['src/']",
    );
}

#[test]
fn many_files_are_grouped_but_not_into_the_home_or_its_credentials() {
    let prepare = |scratch: &Scratch| {
        for index in 1..=8 {
            for directory in ["home", "home/.ssh", "home/data"] {
                scratch.write_file(format!("{directory}/{index}"), "text");
            }
        }
    };
    let list_files = |directory| (1..=8).map(move |index| format!("'{directory}/{index}'"));
    let expected = Vec::from_iter(list_files("~/.ssh").chain(list_files("~"))).join(", ");
    check_learned(
        prepare,
        "--read ~",
        "for n in 1 2 3 4 5 6 7 8; do cat ~/$n ~/.ssh/$n ~/data/$n; done",
        &format!("read = [{expected}, '~/data']"),
    );
}

#[test]
fn an_unused_credential_in_a_needed_directory_is_denied() {
    let prepare = |scratch: &Scratch| _ = scratch.write_file("ws/.env", SECRET);
    check_learned(prepare, "--write .", "ls -a", "read = ['.']\ndeny = ['.env']");
    check_learned(prepare, "--write .", "ls -a; cat .env", "read = ['.']");
}

#[test]
fn a_redacted_file_stays_granted_and_a_denied_one_does_not() {
    let prepare = |scratch: &Scratch| _ = scratch.write_file("ws/.env", SECRET);
    let (flags, script) = ("--read . --redact .env --deny unused", "cat .env; ! cat unused");
    let expected = "read = ['.env']\ndeny = ['unused']\nredact = ['.env']";
    check_learned(prepare, flags, script, expected);
}

#[test]
fn a_learned_policy_repeats_a_commit_under_the_git_profile() {
    for_each_repository("ws", |fixture| {
        let commit = "echo more >>file; git commit -q -a -m next; git status --short";
        let flags = [GIT_FLAGS, &["--learn", "../learned.toml"]].concat();
        fixture.run_in_jail(&flags, commit).expect_success();
        let flags = ["--policy", "../learned.toml"];
        let output = fixture.run_in_jail(&flags, commit);
        assert_eq!((output.code, &*output.stderr), (Some(0), ""), "{output:#?}");
        assert_eq!(fixture.run_on_host("git rev-list --count HEAD"), "3\n");
        fixture.assert_protected(&flags, &["ws/.git/hooks/pre-commit", "ws/other"]);
    });
}

#[test]
fn symlinks_interpreters_and_an_exec_list_are_learned() {
    let prepare = |scratch: &Scratch| {
        scratch.create_symlink("ws/link", "src").write_file("ws/tool", "#!/bin/cat\n");
        crate::support::chmod(scratch.path("ws/tool"), 0o755);
    };
    check_learned(prepare, "--read .", "cat link/a", "read = ['src/a', 'link/a']");
    let [cat, shell] = ["/bin/cat", "/bin/sh"].map(|path| std::fs::canonicalize(path).unwrap());
    let mut programs = Vec::from_iter([cat, shell].map(|path| format!("{path:?}")));
    programs.sort();
    programs.dedup();
    let expected = format!("exec = [{}, 'tool']", programs.join(", "));
    check_learned(prepare, "--exec . --exec /usr", "./tool", &expected);
}

#[test]
fn a_file_name_never_becomes_a_pattern_a_variable_or_a_line() {
    let prepare = |scratch: &Scratch| {
        for name in ["a/*", "b/${home}", "c/\n\"", "~"] {
            scratch.write_file(format!("ws/{name}"), "text");
        }
    };
    let script = "cat 'a/*' 'b/${home}' 'c/\n\"' ./~";
    let flags = "--read a --read b --read c --read ./~";
    check_learned(prepare, flags, script, "read = ['a', 'b', 'c', './~']");
}

#[test]
fn a_symlink_is_learned_only_where_the_policy_grants_its_path() {
    let prepare = |scratch: &Scratch| _ = scratch.create_symlink("home/links/x", "../../ws/src");
    let script = "cat ~/links/x/../unused";
    check_learned(
        prepare,
        "--read . --read ~/links",
        script,
        "read = ['~/links', 'src', 'unused']",
    );
    for_each_broker_arm(|arm| {
        let scratch = create_project();
        prepare(&scratch);
        let flags = split_words("--read . --learn ../learned.toml");
        let output = arm.run_shell(&scratch, &flags, "cat ../home/links/x/a src/a; true");
        assert_eq!(output.stderr.contains("does not grant"), !arm.has_mounts(), "{output:#?}");
        assert_eq!(read_learned(&scratch), "read = ['src/a']".parse().unwrap());
    });
}

#[test]
fn enclosing_layers_are_kept() {
    let prepare = |scratch: &Scratch| _ = scratch.write_file("outer.toml", "read = 'src'");
    let expected = "read = ['src/a']\n[[within]]\nread = ['src']";
    check_learned(prepare, "--write . --within ../outer.toml", "cat src/a", expected);
}

#[test]
fn a_socket_and_a_device_are_learned() {
    for_each_broker_arm(|arm| {
        let scratch = create_project();
        let _listeners =
            ["used", "other"].map(|name| UnixListener::bind(scratch.path(format!("home/{name}"))));
        let flags = "--connect ~/used --connect ~/other --no-system --read /usr --read /lib \
                     --read /lib64 --device /dev/zero --device /dev/full --learn ../learned.toml";
        let calls = ["connect ../home/used", "append /dev/zero"];
        let results = get_call_results(build_jailed_probe(arm, &scratch, flags), &calls);
        let learned = read_learned(&scratch);
        assert_eq!(learned["connect"], vec!["~/used"].into());
        assert_eq!(learned["device"], vec!["/dev/zero"].into());
        let replay = build_jailed_probe(arm, &scratch, "--policy ../learned.toml");
        assert_eq!(get_call_results(replay, &calls), results);
        assert!(results.iter().all(|result| result.starts_with("ok")), "{results:?}");
    });
}

#[test]
fn a_need_for_the_whole_home_is_reported_and_omitted() {
    for_each_broker_arm(|arm| {
        let scratch = create_project();
        let flags = split_words("--write ~ --read . --learn ../learned.toml");
        let output = arm.run_shell(&scratch, &flags, "sed -i s/t/n/ ~/.toolrc; ls ~/.ssh");
        assert_eq!(output.stderr.matches("it is omitted").count(), 2, "{output:#?}");
        assert_eq!(read_learned(&scratch), "read = ['~/.toolrc']".parse().unwrap());
    });
}

#[test]
fn the_command_cannot_forge_or_redirect_the_file() {
    for_each_broker_arm(|arm| {
        let attempts = "echo 'write = \"/\"' >conf/p.toml; ln -sf ../unused conf/p.toml
            mv conf moved; rm -r conf; true";
        let (scratch, control) = (create_project(), create_project());
        control.create_dir("ws/conf");
        assert_eq!(arm.run_shell(&control, &["--write=."], attempts).stderr.lines().count(), 1);
        scratch.write_file("ws/conf/p.toml", "");
        let output = arm.run_shell(&scratch, &["--write=.", "--learn=conf/p.toml"], attempts);
        assert_eq!(output.stderr.lines().count(), 4, "{output:#?}");
        output.expect_success();
        assert_eq!(list_directory(scratch.path("ws/conf")), ["p.toml"]);
        assert!(!scratch.read("ws/conf/p.toml").contains("\"/\""));
        assert_eq!(scratch.read("ws/unused"), "text\n");
    });
}

#[test]
fn an_unusable_destination_is_refused_before_the_run() {
    for_each_broker_arm(|arm| {
        let scratch = create_project();
        scratch.create_symlink("ws/planted", "../home/.toolrc").create_symlink("ws/up", "../home");
        for (destination, expected) in [
            ("planted", "is a symlink"),
            ("up/new.toml", "is a symlink"),
            ("src/a", "not a policy file"),
            ("src", "not a policy file"),
            ("absent/new.toml", "No such file"),
        ] {
            let output = arm.run_shell(&scratch, &["--learn", destination], "echo started");
            assert_contains(output.expect_refusal(), expected);
        }
        assert_eq!(scratch.read("ws/src/a") + &scratch.read("home/.toolrc"), "text\ntext\n");
    });
}

#[test]
fn a_failure_leaves_an_existing_file_unchanged() {
    for_each_broker_arm(|arm| {
        let (scratch, original) = (create_project(), "write = '.' # original\n");
        scratch.write_file("ws/conf/p.toml", original);
        let flags = ["--policy=conf/p.toml", "--learn=conf/p.toml"];
        let stderr = arm.run_shell(&scratch, &flags, "cat src/a; exit 3").expect_failure();
        assert_contains(stderr, r#"read = ["src/a"]"#);
        assert_eq!(scratch.read("ws/conf/p.toml"), original);

        let mut command = arm.build_command(&scratch, &flags);
        let script = "trap '' XFSZ; ulimit -f 0";
        let mut limited =
            crate::support::wrap_in_shell(&scratch, script, command.args(["cat", "src/a"]));
        assert_eq!(limited.output().unwrap().status.code(), Some(125));
        assert_eq!(scratch.read("ws/conf/p.toml"), original);
        assert_eq!(list_directory(scratch.path("ws/conf")), ["p.toml"]);

        arm.run_shell(&scratch, &flags, "cat src/a").expect_success();
        let saved = Policy::from_file(scratch.path("ws/conf/p.toml")).unwrap();
        assert_eq!(saved.to_toml().unwrap(), "read = [\"src/a\"]\n");
    });
}
