//! The policy in `run.begin`, and the filters of `pinfold journal show`.

use pinfold::Guarantee;
use serde_json::json;

use crate::support::{
    CommandOutput, JOURNAL_FLAG, Scratch, assert_contains, build_pinfold_command, filter_events,
    for_each_arm, get_best_arm, read_journal, split_words,
};

fn run_show(scratch: &Scratch, flags: &str) -> CommandOutput {
    let mut command = build_pinfold_command(scratch);
    CommandOutput::capture(command.args(["journal", "show", "../journal"]).args(split_words(flags)))
}

/// Returns the event name on each line that `journal show` prints.
fn list_shown_events(scratch: &Scratch, flags: &str) -> Vec<String> {
    let stdout = run_show(scratch, flags).expect_success();
    stdout.lines().map(|line| split_words(line)[2].into()).collect()
}

#[test]
fn run_begin_lists_the_denies_and_the_network_mode() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let scratch = Scratch::new();
        let flags = "--write=. --deny=.env --deny-write=a[1] --redact=b --except=a[1]/c --net=on";
        for flags in [flags, "--read=."] {
            let flags = [split_words(flags), vec![JOURNAL_FLAG]].concat();
            arm.run_shell(&scratch, &flags, "true").expect_success();
        }
        let events = read_journal(scratch.path("journal"));
        let begins = filter_events(&events, "run.begin");
        let denies =
            [("deny", ".env"), ("deny-write", "a[1]"), ("redact", "b"), ("except", "a[1]/c")]
                .map(|(key, name)| format!("{key} {}/{name}", scratch.workspace.display()));
        assert_eq!((&begins[0]["denies"], &begins[0]["net"]), (&json!(denies), &json!("on")));
        assert_eq!((&begins[1]["denies"], &begins[1]["net"]), (&json!([]), &json!("off")));
    });
}

#[test]
fn show_folds_the_pins_of_the_baseline_and_no_others() {
    let scratch = Scratch::new();
    scratch.write_file("outer.toml", "read = ['.', '../home']");
    let flags = [JOURNAL_FLAG, "--read=.", "--read=../home", "--within=../outer.toml"];
    get_best_arm().run_shell(&scratch, &flags, "true").expect_success();
    let folded = run_show(&scratch, "--event fs.pinned").expect_success();
    let all = run_show(&scratch, "--event fs.pinned --all").expect_success();
    let (folded, all) = (Vec::from_iter(folded.lines()), Vec::from_iter(all.lines()));
    assert_eq!(folded[1..], all[all.len() - 2..]);
    assert_contains(folded[0], &format!("({} paths of the baseline", all.len() - 2));
    assert_contains(all[0], "judged=/usr ");
}

#[test]
fn show_filters_by_run_and_event() {
    let scratch = Scratch::new();
    for script in ["exit 3", "exit 4"] {
        get_best_arm().run_shell(&scratch, &[JOURNAL_FLAG, "--read=."], script).expect_failure();
    }
    let first_run =
        read_journal(scratch.path("journal"))[0]["run"].as_str().unwrap()[..8].to_owned();
    for (run, expected) in [(&*first_run, "code=3\n"), ("last", "code=4\n")] {
        let stdout = run_show(&scratch, &format!("--run {run} --event exit")).expect_success();
        assert!(stdout.ends_with(expected) && stdout.lines().count() == 1, "{stdout}");
    }
    assert_eq!(list_shown_events(&scratch, "--event run,exit"), ["run.begin", "exit"].repeat(2));
    for flags in ["--run none", "--event ex", "--event net"] {
        assert_contains(
            run_show(&scratch, flags).expect_failure(),
            "no event in ../journal matches",
        );
    }
}
