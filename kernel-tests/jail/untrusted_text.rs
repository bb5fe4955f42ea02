//! Paths and arguments are treated as data, even if they look like options or escape sequences.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::{
    CommandOutput, JOURNAL_FLAG, Scratch, assert_single_diagnostic, build_pinfold_command,
    filter_events, for_each_arm, get_best_arm, get_waiver_flags, install_script, path_to_str,
    take_journal,
};

const NAMES: [&str; 8] = [
    "--bind",
    "--",
    "two words",
    "new\nline",
    "\x1b[2Jclear",
    "$(false)'\"",
    "back\\040slash",
    "x (deleted)",
];

#[test]
fn a_grant_can_have_any_name() {
    let scratch = Scratch::new();
    let grants = NAMES.map(|name| {
        scratch.write_file(format!("ws/{name}/f"), name);
        format!("--read=./{name}")
    });
    let flags: Vec<_> = grants.iter().map(String::as_str).chain([JOURNAL_FLAG]).collect();
    for_each_arm(&[], |arm| {
        let mut cat = arm.build_command(&scratch, &flags);
        assert_eq!(
            CommandOutput::capture(cat.arg("cat").args(NAMES.map(|name| format!("./{name}/f"))))
                .expect_success(),
            NAMES.concat()
        );
        let events = take_journal(&scratch);
        for name in NAMES {
            assert!(
                events
                    .iter()
                    .any(|event| event["judged"] == path_to_str(&scratch.workspace.join(name))),
                "{name}"
            );
        }
    });
}

#[test]
fn arguments_and_variables_arrive_byte_for_byte() {
    let scratch = Scratch::new();
    let options = ["--bind", "/", "/", "--args", "0", "--help", ""].map(str::as_bytes);
    let long = vec![b'x'; 100_000];
    let args = [&options[..], &NAMES.map(str::as_bytes), &[b"\xff\xfe", &long]].concat();
    for_each_arm(&[], |arm| {
        let mut run = arm.build_command(&scratch, &[JOURNAL_FLAG, "--read=.", "--env=NON_UNICODE"]);
        run.args(["sh", "-c", r#"printf '%s\0' "$@"; printf %s "$NON_UNICODE""#, "sh"]);
        run.args(args.iter().map(|arg| OsStr::from_bytes(arg)));
        let result = run.env("NON_UNICODE", OsStr::from_bytes(b"\xff\n--bind")).output().unwrap();
        assert!(result.stdout == [&args.join(&0)[..], b"\0\xff\n--bind"].concat(), "{result:?}");

        let events = take_journal(&scratch);
        let argv = filter_events(&events, "exec")[0]["argv"].as_array().unwrap();
        assert_eq!(argv[argv.len() - 2], serde_json::json!({ "hex": "fffe" }));
    });
}

#[test]
fn a_command_may_have_more_arguments_than_bwrap_accepts() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let mut run = arm.build_command(&scratch, &["--read=."]);
        assert_eq!(
            CommandOutput::capture(run.args(["sh", "-c", "echo $#", "sh"]).args(["x"; 10_000]))
                .expect_success(),
            "10000\n"
        );
    });
}

#[test]
fn a_program_may_be_named_like_an_option_or_not_in_unicode() {
    let scratch = Scratch::new();
    let program = install_script(&scratch, "ws/--version", "#!/bin/sh\necho ran\n");
    let non_unicode = OsStr::from_bytes(b"\xff");
    std::fs::hard_link(program, scratch.workspace.join(non_unicode)).unwrap();
    for_each_arm(&[], |arm| {
        for name in ["--version".as_ref(), non_unicode] {
            let mut run = arm.build_command(&scratch, &["--read=."]);
            assert_eq!(
                CommandOutput::capture(run.arg(name).env("PATH", &scratch.workspace))
                    .expect_success(),
                "ran\n"
            );
        }
    });
}

#[test]
fn a_pattern_grants_a_match_whose_name_is_not_unicode() {
    let scratch = Scratch::new();
    let non_unicode = OsStr::from_bytes(b"\xff.txt");
    scratch.write_file(scratch.workspace.join(non_unicode), "public");
    for_each_arm(&[], |arm| {
        assert_eq!(
            CommandOutput::capture(
                arm.build_command(&scratch, &["--read=*.txt"]).arg("cat").arg(non_unicode)
            )
            .expect_success(),
            "public"
        );
    });
}

#[test]
fn a_grant_that_is_not_unicode_is_refused() {
    let scratch = Scratch::new();
    let mut run = build_pinfold_command(&scratch);
    run.args(["run", "--read"]).arg(OsStr::from_bytes(b"\xff")).args(["--", "echo", "ran"]);
    assert_single_diagnostic(
        &CommandOutput::capture(&mut run).expect_refusal(),
        &["Unicode", r"\xff"],
    );
}

#[test]
fn no_output_contains_an_injected_escape_sequence_or_line() {
    let scratch = Scratch::new();
    let name = "\x1b[2J\u{202e}\npinfold: forged";
    scratch
        .create_symlink("ws/data", format!("../outside/{name}"))
        .create_dir(format!("ws/{name}"));
    let (read, absent) = (format!("--read={name}"), format!("--read={name}.absent"));
    let run_pinfold =
        |args: &[&str]| CommandOutput::capture(build_pinfold_command(&scratch).args(args));
    let outputs = [
        get_best_arm().run_shell(&scratch, &[JOURNAL_FLAG, "--read=data"], "true"),
        get_best_arm().run_shell(&scratch, &[JOURNAL_FLAG, &read, &absent], "true"),
        get_best_arm().run_shell(&scratch, &["--policy", name], "true"),
        get_best_arm().run_shell(&scratch, &["--net", name], "true"),
        CommandOutput::capture(get_best_arm().build_command(&scratch, &["--read=."]).arg(name)),
        CommandOutput::capture(
            build_pinfold_command(&scratch).args(["check", &read]).args(get_waiver_flags()),
        ),
        run_pinfold(&["why", "read", name]),
        run_pinfold(&["why", "read", name, &read]),
        run_pinfold(&["journal", "show", "../journal"]),
        run_pinfold(&["journal", "verify", name]),
    ];
    for output in outputs {
        let combined = format!("{}{}", output.stdout, output.stderr);
        assert!(combined.contains("forged"), "{output:#?}");
        assert!(
            !combined.contains(['\x1b', '\u{202e}']) && !combined.contains("\npinfold: forged"),
            "{output:#?}"
        );
    }
}
