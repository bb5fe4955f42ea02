//! The subcommands that do not start a command: `check`, `why`, `doctor`, `journal` and the help.

use crate::support::{
    CommandOutput, JOURNAL_FLAG, Scratch, assert_contains_all, assert_single_diagnostic,
    build_pinfold_command, get_best_arm, get_waiver_flags, path_to_str, run_doctor, take_journal,
};

fn run_pinfold(scratch: &Scratch, args: &[&str]) -> CommandOutput {
    CommandOutput::capture(build_pinfold_command(scratch).args(args))
}

fn run_check(scratch: &Scratch, flags: &[&str]) -> CommandOutput {
    CommandOutput::capture(
        build_pinfold_command(scratch).arg("check").args(flags).args(get_waiver_flags()),
    )
}

fn combine_output(output: &CommandOutput) -> String {
    format!("{}{}", output.stdout, output.stderr)
}

#[test]
fn check_prints_the_plan_as_text_and_as_json() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/src");
    let flags = ["--read=src", "--write=out/", "--strict", "--arm", get_best_arm().kind.name()];
    let paths = [scratch.path("ws/src"), scratch.path("ws/out")];
    let fragments =
        [path_to_str(&paths[0]), path_to_str(&paths[1]), "/usr", get_best_arm().kind.name()];
    assert_contains_all(&run_check(&scratch, &flags).expect_success(), &fragments);
    let json = run_check(&scratch, &[&flags[..], &["--json"]].concat()).expect_success();
    assert_contains_all(
        &serde_json::from_str::<serde_json::Value>(&json).unwrap().to_string(),
        &fragments,
    );
}

#[test]
fn check_fails_on_a_warning_only_when_strict() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/src").create_symlink("ws/alias", "src");
    for (flags, warning) in [
        (["--read=src", "--read=alias"], "resolves through a symlink"),
        (["--read=src", "--read=missing"], "does not exist"),
        (["--write=.", "--read=src"], "--deny-write"),
        (["--read=src", "--deny=src"], "overridden"),
    ] {
        let output = run_check(&scratch, &flags);
        assert_contains_all(&combine_output(&output), &[warning]);
        output.expect_success();
        run_check(&scratch, &[&flags[..], &["--strict"]].concat()).expect_failure();
    }
}

#[test]
fn check_lists_every_refusal_of_a_run_and_fails_only_when_strict() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/escaping", "../outside");
    scratch.create_symlink("ws/cycle", "cycle").create_symlink("ws/second", "../home");
    let flags = ["--read=escaping", "--write=second", "--read=cycle", "--write=*.log"];
    let warnings = run_check(&scratch, &flags).stderr;
    for flag in flags {
        let refusal = get_best_arm().run_shell(&scratch, &[flag], "true").expect_refusal();
        assert_contains_all(&warnings, &[refusal.trim_start_matches("pinfold: ")]);
        run_check(&scratch, &[flag]).expect_success();
        run_check(&scratch, &[flag, "--strict"]).expect_failure();
    }
    assert!(!run_check(&scratch, &flags).expect_success().contains("grants of the policy"));
}

#[test]
fn check_reports_a_denied_working_directory() {
    let scratch = Scratch::new();
    run_check(&scratch, &["--read=..", "--strict"]).expect_success();
    let warnings = run_check(&scratch, &["--read=..", "--deny=.", "--strict"]).expect_failure();
    assert_contains_all(&warnings, &["the working directory", "is refused"]);
}

#[test]
fn why_prints_the_decision_and_its_rule() {
    let scratch = Scratch::new();
    scratch.write_file("ws/src/main", "").create_symlink("ws/src/escaping", "../../outside/secret");
    scratch.write_file("outer.toml", "read = ['.']");
    for (args, code, rule) in [
        (&["read", "src/main", "--read=src"][..], 0, "ws/src"),
        (&["exec", "src/main", "--read=src"], 0, "ws/src"),
        (&["write", "a.log", "--write=*.log"], 0, "*.log"),
        (&["write", "/dev/null"], 0, "/dev/null"),
        (&["write", "src/main", "--read=src"], 1, "no grant"),
        (&["exec", "src/main", "--read=src", "--exec=/usr"], 1, "no grant"),
        (&["read", "src/escaping", "--read=src"], 1, "outside/secret"),
        (&["read", "src/main", "--read=.", "--deny=src"], 1, "deny"),
        (&["write", ".ENV", "--write=.", "--deny=.env"], 1, "also matches this spelling"),
        (&["write", "src/main", "--write=.", "--within=../outer.toml"], 1, "layer"),
        (&["write", "nul.txt", "--write=.", "--portable-names"], 1, "DOS"),
        (&["read", "src/escaping", "--read=src/escaping"], 125, "fs.path_mismatch"),
    ] {
        let output = run_pinfold(&scratch, &[&["why"], args].concat());
        assert_eq!(output.code, Some(code), "{args:?}: {output:#?}");
        assert_contains_all(&combine_output(&output), &[rule]);
    }
}

#[test]
fn doctor_prints_every_arm_and_every_remedy() {
    let scratch = Scratch::new();
    let build_capped_command = || {
        let mut pinfold = build_pinfold_command(&scratch);
        pinfold.env("PINFOLD_TEST_ABI_CAP", "1");
        pinfold
    };
    let stdout = CommandOutput::capture(build_capped_command().arg("doctor")).stdout;
    for arm in run_doctor(&mut build_capped_command())["arms"].as_array().unwrap() {
        assert_contains_all(&stdout, &[arm["arm"].as_str().unwrap()]);
        let rows =
            arm["guarantees"].as_array().unwrap().iter().filter(|_| arm["unusable"].is_null());
        let host_errors = rows.map(|row| &row["missing"]).chain([&arm["unusable"]]);
        let cures = host_errors.filter_map(|host_error| host_error["cure"].as_str());
        let remedies: Vec<_> = cures.flat_map(|cure| cure.split("; ")).collect();
        assert!(!remedies.is_empty());
        assert_contains_all(&stdout, &remedies);
    }
}

fn create_scratch_with_journal() -> Scratch {
    let scratch = Scratch::new();
    get_best_arm().run_shell(&scratch, &[JOURNAL_FLAG, "--read=."], "exit 7").expect_failure();
    scratch
}

#[test]
fn journal_show_prints_a_line_for_each_event() {
    let scratch = create_scratch_with_journal();
    let stdout =
        run_pinfold(&scratch, &["journal", "show", "--all", "../journal"]).expect_success();
    assert_eq!(stdout.lines().count(), take_journal(&scratch).len());
    assert_contains_all(&stdout, &["run.begin", path_to_str(&scratch.workspace), "code=7"]);
}

#[test]
fn journal_verify_names_the_line_after_a_change() {
    let scratch = create_scratch_with_journal();
    run_pinfold(&scratch, &["journal", "verify", "../journal"]).expect_success();
    scratch.write_file("journal", scratch.read("journal").replacen("\"read\"", "\"exec\"", 1));
    assert_contains_all(
        &run_pinfold(&scratch, &["journal", "verify", "../journal"]).expect_failure(),
        &["line 3"],
    );
    assert_single_diagnostic(
        &run_pinfold(&scratch, &["journal", "verify", "missing"]).expect_refusal(),
        &["missing"],
    );
}

#[test]
fn a_saved_head_allows_appends_and_detects_truncation() {
    let scratch = create_scratch_with_journal();
    let stdout = run_pinfold(&scratch, &["journal", "verify", "../journal"]).expect_success();
    let head = stdout.split_whitespace().find(|word| word.len() == 64).unwrap();
    let verify = || run_pinfold(&scratch, &["journal", "verify", "../journal", "--head", head]);
    get_best_arm().run_shell(&scratch, &[JOURNAL_FLAG, "--read=."], "true").expect_success();
    verify().expect_success();
    scratch.write_file(
        "journal",
        scratch.read("journal").split_inclusive('\n').take(3).collect::<String>(),
    );
    assert_contains_all(&verify().expect_failure(), &["truncated"]);
}

#[test]
fn help_the_manual_and_completions_name_the_flags() {
    let scratch = Scratch::new();
    for args in [&["run", "--help"][..], &["completions", "bash"], &["man"]] {
        assert_contains_all(
            &run_pinfold(&scratch, args).expect_success().replace('\\', ""),
            &["--deny-write", "--allow-missing"],
        );
    }
    assert_contains_all(
        &run_pinfold(&scratch, &["--version"]).expect_success(),
        &[env!("CARGO_PKG_VERSION")],
    );
}
