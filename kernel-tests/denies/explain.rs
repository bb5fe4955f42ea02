//! `run --explain`.

use crate::support::{
    TYPICAL_DENY_FLAGS, build_jailed_probe, create_tree, for_each_broker_arm, run_calls,
};

/// Runs `calls` with `--explain`, and passes `check` the explanation without the scratch root
/// prefix. Asserts that `--explain` changes no result.
fn check_explanation(entries: &[&str], flags: &str, calls: &[&str], check: impl Fn(&str)) {
    for_each_broker_arm(|arm| {
        let control = run_calls(build_jailed_probe(arm, &create_tree(entries), flags), calls);
        let scratch = create_tree(entries);
        let output =
            run_calls(build_jailed_probe(arm, &scratch, &format!("{flags} --explain")), calls);
        println!("{}", output.stderr);
        check(&output.stderr.replace(scratch.root.to_str().unwrap(), ""));
        assert_eq!(control.stderr, "");
        assert_eq!(output.expect_success(), control.expect_success());
    });
}

#[test]
fn each_refusal_is_explained_with_the_flag_that_would_grant_it() {
    let calls = ["read ../outside/secret", "append ../data/file", "read file"];
    for flags in ["--write . --read ../data", &format!("{TYPICAL_DENY_FLAGS} --read ../data")] {
        check_explanation(&["file", "../data/file"], flags, &calls, |explanation| {
            assert!(
                explanation.contains("--read /outside/secret")
                    && explanation.contains("--write /data/file"),
                "{explanation}"
            );
            assert!(!explanation.contains("/ws/file"), "{explanation}");
        });
    }
}

#[test]
fn a_deny_is_named_and_no_grant_is_offered_for_it() {
    check_explanation(&[".env"], TYPICAL_DENY_FLAGS, &["read .env"], |explanation| {
        assert!(
            explanation.contains("deny /ws/.env") && !explanation.contains("--read"),
            "{explanation}"
        );
    });
}

#[test]
fn many_refusals_in_one_directory_are_one_entry() {
    let files: Vec<_> = (0..30).map(|index| format!("../data/{index}")).collect();
    let calls: Vec<_> = files.iter().chain(&files).map(|file| format!("read {file}")).collect();
    let [files, calls] =
        [&files, &calls].map(|strings| strings.iter().map(String::as_str).collect::<Vec<_>>());
    check_explanation(&files, "--write .", &calls, |explanation| {
        assert_eq!(explanation.matches("--read /data").count(), 1, "{explanation}");
        assert!(explanation.lines().count() < 8, "{explanation}");
    });
}

#[test]
fn an_access_to_a_path_that_is_absent_on_the_host_is_omitted() {
    let calls =
        ["read ../outside/absent", "stat ../absent/too", "read absent", "read ../outside/secret"];
    check_explanation(&[], "--write .", &calls, |explanation| {
        assert!(
            explanation.contains("/outside/secret") && !explanation.contains("absent"),
            "{explanation}"
        );
    });
}

#[test]
fn a_symlink_is_explained_by_its_target() {
    check_explanation(&["link -> ../outside/secret"], "--write .", &["read link"], |explanation| {
        assert!(explanation.contains("--read /outside/secret"), "{explanation}");
    });
}

#[test]
fn a_program_that_is_not_granted_is_explained() {
    check_explanation(&["../tools/tool*"], "--write .", &["run ../tools/tool"], |explanation| {
        assert!(explanation.contains(" /tools/tool"), "{explanation}");
    });
}

#[test]
fn escape_sequences_in_a_path_are_escaped() {
    check_explanation(
        &["../data/\x1b[2J"],
        "--write .",
        &["read ../data/\x1b[2J"],
        |explanation| {
            assert!(
                explanation.contains("/data/") && !explanation.contains('\x1b'),
                "{explanation:?}"
            );
        },
    );
}

#[test]
fn a_run_without_refusals_suggests_no_flag() {
    check_explanation(
        &["file"],
        TYPICAL_DENY_FLAGS,
        &["read file", "write new", "run /bin/true"],
        |explanation| {
            assert!(!explanation.contains("--"), "{explanation}");
        },
    );
}
