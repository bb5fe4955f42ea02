//! The `except` key.

use pinfold::{Access, Guard, Policy};

use crate::support::{
    CommandOutput, SECRET, Scratch, assert_contains, assert_denied, build_pinfold_command,
    create_guard, create_tree, expect_policy_error, for_each_broker_arm, for_each_repository,
    split_words,
};

/// Runs each shell command in a jail with `flags`, in a tree of `entries`, on every arm. One that
/// starts with `! ` must fail there, and succeed in a jail that has only `--write .`.
pub(super) fn verify_commands(entries: &[&str], flags: &str, commands: &[&str]) {
    let get_command = |command: &&str| command.trim_start_matches("! ").to_owned();
    let format_script = |commands: &mut dyn Iterator<Item = String>| -> String {
        commands
            .map(|command| {
                format!("({command}) >/dev/null 2>&1 || printf '! '; echo '{command}'\n")
            })
            .collect()
    };
    for_each_broker_arm(|arm| {
        let run_script = |flags: &str, script: String| {
            arm.run_shell(&create_tree(entries), &split_words(flags), &script).expect_success()
        };
        let output = run_script(flags, format_script(&mut commands.iter().map(get_command)));
        assert_eq!(Vec::from_iter(output.lines()), commands, "{flags}");
        let denied = commands.iter().filter(|command| command.starts_with("! "));
        let control = run_script("--write .", format_script(&mut denied.map(get_command)));
        assert!(!control.contains("! "), "{control}");
    });
}

#[test]
fn git_works_with_an_exempt_tracked_example() {
    for_each_repository("ws", |fixture| {
        fixture.scratch.write_file("ws/.env.example", "KEY=\n").write_file("ws/.env.local", SECRET);
        fixture.run_on_host(
            "echo .env.local >> .git/info/exclude; git add .env.example; git commit -q --amend -m first",
        );
        let flags = split_words("--write . --profile git --deny **/.env* --except **/.env.example");
        let script = "echo MORE= >> .env.example; git diff --name-only
            git checkout -q .env.example; cat .env.example";
        assert_eq!(fixture.run_in_jail(&flags, script).expect_success(), ".env.example\nKEY=\n");
        fixture.assert_git_works(&flags);
        fixture.assert_hidden(&flags, &["ws/.env.local"]);
    });
}

#[test]
fn an_exception_does_not_expose_a_denied_file_under_an_exempt_name() {
    let entries = [
        ".env",
        "a/.env.example -> ../.env",
        "b/",
        "b/.env.example = .env",
        "c/.env.example",
        "d/.env",
    ];
    let commands = [
        "! cat a/.env.example",
        "! cat b/.env.example",
        "! ln .env .env.example",
        "! mv d/.env d/.env.example",
        "! mv d public",
        "cat c/.env.example",
        "mv c renamed",
        "ln -s renamed/.env.example .env.example",
        "mkdir public && touch public/.env",
        "! touch public/.env; mv public moved",
    ];
    let flags = "--write . --deny **/.env* --except **/.env.example --except public";
    verify_commands(&entries, flags, &commands);
}

#[test]
fn an_exception_applies_inside_a_denied_directory() {
    let entries = [
        "private/key",
        "private/tool*",
        "private/nested/key",
        "private/public/tool*",
        "private/public/notes",
        "notes-link = private/public/notes",
        "key-link = private/key",
    ];
    let commands = [
        "cat private/public/notes notes-link",
        "cd private/public && ls && ./tool && touch new",
        "! cat private/key",
        "! cat private/nested/key",
        "! cat key-link",
        "! ls private",
        "! private/tool",
        "! touch private/new",
        "! mv private/key private/public/key",
    ];
    verify_commands(&entries, "--write . --deny private --except private/public", &commands);

    let scratch = create_tree(&entries);
    let guard = create_guard(scratch.policy().write(".").deny("private").except("private/public"));
    for path in ["private/public/notes", "notes-link"] {
        assert_eq!(guard.read_to_string(path).unwrap(), SECRET);
    }
    for path in ["private/key", "key-link"] {
        assert_denied(guard.read(path));
    }
}

#[test]
fn a_grant_on_a_denied_directory_remains_for_its_exceptions() {
    let entries = ["src/main.c", "out/", "keys/key", "keys/key.pub"];
    let commands = ["touch out/new src/build.log", "! touch src/main.c", "! touch new"];
    verify_commands(&entries, "--write . --deny-write . --except out --except **/*.log", &commands);
    let commands = ["cat keys/key.pub", "! cat keys/key", "! ls keys"];
    verify_commands(&entries, "--read keys --deny keys --except keys/*.pub", &commands);
}

#[test]
fn the_working_directory_may_be_an_exception() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["private/public/notes"]);
        let flags = "--write . --deny private --except private/public --cwd private/public";
        let output = arm.run_shell(&scratch, &split_words(flags), "cat notes");
        assert_eq!(output.expect_success(), SECRET);
    });
}

#[test]
fn an_exception_lifts_only_the_user_denies_of_its_layer() {
    for_each_repository("ws", |fixture| {
        fixture.scratch.write_file("ws/inner.key", SECRET).write_file("ws/outer.key", SECRET);
        fixture.scratch.write_file("ws/site.toml", "write = '.'\ndeny = './outer*'");
        let flags = "--write . --profile git --deny ./*.key --deny ./outer* --except . \
                     --within site.toml --journal run.jsonl";
        let flags = split_words(flags);
        assert_eq!(fixture.run_in_jail(&flags, "cat inner.key").expect_success(), SECRET);
        fixture.assert_hidden(&flags, &["ws/outer.key", "ws/run.jsonl"]);
        fixture.assert_protected(&flags, &["ws/.git/config", "ws/.git/hooks/x", "ws/site.toml"]);
    });
}

#[test]
fn an_exception_grants_nothing_and_does_not_reach_an_inner_layer() {
    let scratch = create_tree(&["key"]);
    let outer = Policy::unrestricted().deny("./k*").except("key");
    let inner = || scratch.policy().read(".").except("../outside");
    let guard = create_guard(inner().within(outer.clone()));
    assert!(guard.is_granted(Access::Read, "key").unwrap());
    assert!(!guard.is_granted(Access::Read, "../outside/secret").unwrap());
    assert_denied(create_guard(inner().deny("./k*").within(outer)).read("key"));
}

#[test]
fn an_exception_through_a_symlink_is_refused() {
    let scratch = create_tree(&["private/key", "public -> private"]);
    let policy = || scratch.policy().read(".").deny("private").except("public");
    let error = expect_policy_error(Guard::new(&policy().freeze().unwrap()));
    assert_contains(error, "/ws/private, which is not exempt");
    assert_eq!(
        create_guard(policy().except("private")).read_to_string("public/key").unwrap(),
        SECRET
    );
}

#[test]
fn the_digest_covers_exceptions_and_redactions() {
    let scratch = Scratch::new();
    let deny = || scratch.policy().deny("./*.key");
    let get_digest = |policy: Policy| policy.freeze().unwrap().digest().to_owned();
    let policies = [
        deny(),
        deny().except("a.key"),
        deny().except("b.key"),
        scratch.policy().redact("./*.key"),
    ];
    assert_eq!(std::collections::BTreeSet::from(policies.map(get_digest)).len(), 4);
    assert_eq!(
        get_digest(deny().except("a.key").except("b.key")),
        get_digest(deny().except("b.key").except("a.key"))
    );
}

#[test]
fn why_and_check_report_the_keys_of_a_policy_file() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[".env", ".env.example"]);
        scratch.write_file("ws/p.toml", "read = '.'\nredact = './.env*'\nexcept = '.env.example'");
        let run_pinfold = |arguments: &str| {
            let mut command = build_pinfold_command(&scratch);
            command.args(split_words(arguments)).args(["--policy", "p.toml"]);
            CommandOutput::capture(&mut command).stdout.replace(scratch.root.to_str().unwrap(), "")
        };
        assert_eq!(
            run_pinfold("why read .env"),
            "denied: read /ws/.env\n  rule: redact /ws/.env*\n"
        );
        assert_contains(run_pinfold("why read .env.example"), "allowed: ");
        let waivers = arm.missing.iter().map(|missing| format!(" --allow-missing={missing}"));
        let report =
            run_pinfold(&format!("check --arm {}{}", arm.kind, String::from_iter(waivers)));
        assert_contains(&report, "  redact /ws/.env*\n");
        assert_contains(&report, "  except /ws/.env.example\n");
    });
}
