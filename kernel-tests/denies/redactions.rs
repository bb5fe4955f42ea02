//! The `redact` key.

use pinfold::Policy;

use super::exceptions::verify_commands;
use crate::support::{
    SECRET, assert_contains, assert_contains_all, assert_denied, create_guard, create_tree,
    for_each_broker_arm, for_each_repository, split_words,
};

/// A shell version of a dotenv library: it skips an absent `.env` and fails on an unreadable one.
const DOTENV_LOADER: &str = r#"if [ -f .env ]; then . ./.env || exit 1; fi; echo "key=$KEY""#;

#[test]
fn a_dotenv_loader_runs_and_sees_no_secret() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[]);
        scratch.write_file("ws/.env", format!("KEY={SECRET}\n"));
        let run_loader = |flags| arm.run_shell(&scratch, &split_words(flags), DOTENV_LOADER);
        assert_eq!(run_loader("--write .").expect_success(), format!("key={SECRET}\n"));
        for flags in ["--write . --redact **/.env*", "--read .env --redact .env"] {
            assert_eq!(run_loader(flags).expect_success(), "key=\n", "{flags}");
        }
        let output = run_loader("--write . --redact .env --journal ../run.jsonl");
        assert_eq!(output.expect_success(), "key=\n");
        let rule = format!("redact {}/.env", scratch.workspace.display());
        assert_contains_all(&scratch.read("run.jsonl"), &["fs.denied", &rule]);
        let explanation = run_loader("--write . --deny .env --explain").expect_failure();
        assert_contains(explanation, &format!("--{rule}"));
    });
}

#[test]
fn a_redacted_file_reads_as_empty_and_cannot_change() {
    let entries = [".env", "link -> .env", "hard-link = .env", "keys/key", "keys/tool*", "both"];
    let commands = [
        "cat .env link keys/key > copy && test ! -s copy",
        "! cat hard-link",
        "! cat both",
        "! keys/tool",
        "! ls keys",
        "! exec 3< .env; echo x >> /proc/self/fd/3",
        "! echo x >> .env",
        "! exec 3<> .env",
        "! chmod 600 .env",
        "! ln .env new-link",
        "! mv .env moved",
        "! rm keys/key",
    ];
    let flags = "--write . --redact .env --redact keys --redact both --deny both";
    verify_commands(&entries, flags, &commands);
}

#[test]
fn a_redaction_grants_nothing() {
    verify_commands(&[".env", "src/"], "--read src --redact .env", &["! cat .env"]);
}

#[test]
fn the_guard_reads_a_redacted_file_as_empty() {
    let scratch = create_tree(&[".env"]);
    let policy = || scratch.policy().write(".").redact(".env").redact("../outside");
    let guard = create_guard(policy());
    assert_eq!(guard.read_to_string(".env").unwrap(), "");
    assert_denied(guard.write(".env", "x"));
    assert_denied(guard.read("../outside/secret"));
    assert_denied(create_guard(policy().within(Policy::unrestricted().deny(".env"))).read(".env"));
    assert_eq!(scratch.read("ws/.env"), SECRET);
}

#[test]
fn git_cannot_add_a_redacted_file_as_empty() {
    for_each_repository("ws", |fixture| {
        fixture.scratch.write_file("ws/.env", SECRET).write_file("ws/new", "");
        let flags = split_words("--write . --redact .env --read ~ --redact ~/.gitconfig");
        let error = fixture.run_in_jail(&flags, "cat .env; git add -A").expect_failure();
        assert_contains(&error, "open(\".env\"): Permission denied");
        fixture.run_in_jail(&flags, "echo .env >.gitignore; git add -A").expect_success();
        assert_eq!(fixture.run_on_host("git ls-files .env new"), "new\n");
    });
}

#[test]
fn redacting_a_tracked_file_is_refused() {
    for_each_repository("ws", |fixture| {
        let run_true = |flags| fixture.run_in_jail(&split_words(flags), "true");
        let message = run_true("--write . --redact ./f*").expect_refusal();
        assert_contains_all(&message, &["/ws/file: git tracks it", "--deny "]);
        run_true("--write . --redact ./f* --except file").expect_success();
    });
}
