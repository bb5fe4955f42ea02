//! The order of the output of `pinfold check`, and the warnings that depend on the denies.

use pinfold::Guarantee;

use crate::support::{
    AvailableArm, CommandOutput, Scratch, build_pinfold_command, create_tree, for_each_arm,
    split_words,
};

fn run_check(arm: &AvailableArm, scratch: &Scratch, flags: &str) -> CommandOutput {
    let mut command = build_pinfold_command(scratch);
    command.args(["check", "--arm", arm.kind.name()]).args(split_words(flags));
    command.args(arm.missing.iter().map(|missing| format!("--allow-missing={missing}")));
    CommandOutput::capture(&mut command)
}

/// Asserts for each of `cases` whether `check` prints `warning` with those flags.
fn verify_warnings(warning: &str, cases: &[(&str, bool)]) {
    let scratch = create_tree(&["src/a.c", "src/b.h", ".env", ".env.example", "link -> src"]);
    scratch.write_file("outer.toml", "read = ['.']\ndeny = ['.env']");
    for_each_arm(&[Guarantee::Denies], |arm| {
        for &(flags, expected) in cases {
            let output = run_check(arm, &scratch, &format!("--write . {flags}"));
            assert_eq!(output.stderr.contains(warning), expected, "{flags}: {output:#?}");
            output.expect_success();
        }
    });
}

#[test]
fn check_begins_with_the_users_entries() {
    let scratch = create_tree(&["policy.toml"]);
    scratch.write_file("ws/policy.toml", "deny = ['**/.env*']\nexcept = ['.env.example']");
    for_each_arm(&[Guarantee::Denies], |arm| {
        let flags = "--profile go --policy policy.toml --write .";
        let stdout = run_check(arm, &scratch, flags).expect_success();
        let stdout = stdout.replace(&scratch.workspace.display().to_string(), "WS");
        let expected = "grants of the policy\n  write     WS\n\n\
            denies of the policy\n  deny WS/**/.env*\n  except WS/.env.example\n\nprofiles\n  go\n";
        assert!(stdout.starts_with(expected), "{stdout}");
        let json = run_check(arm, &scratch, &format!("{flags} --json")).expect_success();
        assert_eq!(
            ["\"denies\":", "\"net\":"].map(|key| json.matches(key).count()),
            [1, 1],
            "{json}"
        );
    });
}

#[test]
fn a_protected_read_grant_is_not_reported_as_writable() {
    let cases = [
        ("--read src", true),
        ("--read src --deny-write src/a.c", true),
        ("--read src --deny-write src --except src/a.c", true),
        ("--read src/* --deny-write **/*.c", true),
        ("--read src --deny-write src", false),
        ("--read src/a.c --deny-write src", false),
        ("--read src --deny-write link", false),
        ("--read src/*.c --deny-write **/*.c", false),
        ("--read src --within ../outer.toml", false),
    ];
    verify_warnings("beneath a write grant", &cases);
}

#[test]
fn an_exception_that_lifts_no_deny_is_reported() {
    let cases = [
        ("--except src", true),
        ("--deny .env --except .env.example", true),
        ("--deny .env --except **/.env.example", true),
        ("--deny **/.env* --except src/a.c", true),
        ("--deny src/*.c --except doc/*.c", true),
        ("--within ../outer.toml --except .env", true),
        ("--deny .env --except .env", false),
        ("--deny src/a.c --except src", false),
        ("--deny link --except src/a.c", false),
        ("--deny-write src --except **/*.h", false),
        ("--redact **/.env* --except **/.env.example", false),
        ("--deny **/.env* --except .env.absent", false),
    ];
    verify_warnings("has no effect", &cases);
}
