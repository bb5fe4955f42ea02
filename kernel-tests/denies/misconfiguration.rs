//! Denies that would protect nothing as written: errors, warnings, and the forms that are accepted.

use std::assert_matches;

use pinfold::{Error, Guarantee, Guard};

use crate::support::{
    CommandOutput, SECRET, Scratch, assert_contains, build_pinfold_command, for_each_arm,
    get_best_arm, get_waiver_flags,
};

/// A deny as typed, and the corrected forms that its error must show.
const MALFORMED_DENIES: &[(&str, &[&str])] = &[
    (".env,secrets", &[".env", "secrets"]),
    (".env, secrets,", &[".env", "secrets"]),
    ("./.env,./secrets", &["./.env", "./secrets"]),
    (".env:secrets", &[".env", "secrets"]),
    (".env;secrets", &[".env", "secrets"]),
    (".env secrets", &[".env", "secrets"]),
    (".env\nsecrets", &[".env", "secrets"]),
    (r#"[".env", "secrets"]"#, &[".env", "secrets"]),
    ("{.env,secrets/key}", &[".env", "secrets/key"]),
    ("secrets/key,.env", &["secrets/key", ".env"]),
    ("**/*.pem,**/*.key", &["**/*.pem", "**/*.key"]),
    ("{.env, secrets}", &["{.env,secrets}"]),
    (".env ", &[".env"]),
    (" secrets/key", &["secrets/key"]),
    (".env\r", &[".env"]),
    ("\u{feff}.env\u{a0}", &[".env"]),
    ("'.env'", &[".env"]),
    ("\u{201c}secrets/key\u{201d}", &["secrets/key"]),
    (".env # tokens", &[".env"]),
    ("Read(./.env)", &["./.env"]),
    (r"secrets\key", &["secrets/key"]),
    (r".\secrets\key", &["./secrets/key"]),
    (r"my\ notes", &["my notes"]),
    (r".*\.pem$", &["**/*.pem"]),
    ("/.env", &["./.env"]),
    ("/secrets/", &["./secrets/"]),
    ("*.pem", &["**/*.pem"]),
    ("**.pem", &["**/*.pem"]),
    ("app/**.pem", &["app/**/*.pem"]),
    ("tls/", &["**/tls"]),
    ("site.pem", &["**/site.pem"]),
];

fn create_project() -> Scratch {
    let scratch = Scratch::new();
    for name in [".env", "secrets/key", "my notes", "app/tls/site.pem"] {
        scratch.write_file(format!("ws/{name}"), SECRET);
    }
    scratch
}

fn run_check(scratch: &Scratch, flags: &[&str]) -> CommandOutput {
    let mut check = build_pinfold_command(scratch);
    check.args(["check", "--strict", "--arm", get_best_arm().kind.name()]);
    CommandOutput::capture(check.args(get_waiver_flags()).args(flags))
}

#[test]
fn a_malformed_deny_is_an_error_that_shows_the_correct_form() {
    let scratch = create_project();
    let read_all = |guard: &Guard| {
        [".env", "secrets/key", "my notes", "app/tls/site.pem"].map(|name| guard.read(name).is_ok())
    };
    let policy = || scratch.policy().write(".");
    assert_eq!(read_all(&Guard::new(&policy().freeze().unwrap()).unwrap()), [true; 4]);
    for &(text, corrections) in MALFORMED_DENIES {
        for miswritten in [policy().deny(text), policy().deny_write(text)] {
            let result = miswritten.freeze().and_then(|grants| Guard::new(&grants));
            let Err(Error::Policy(error)) = result else { panic!("{text:?} is accepted") };
            for correction in corrections {
                assert_contains(&error.message, &format!("`{correction}`"));
            }
        }
        let corrected = corrections.iter().fold(policy(), |policy, text| policy.deny(text));
        let guard = Guard::new(&corrected.freeze().unwrap()).unwrap();
        assert!(read_all(&guard).contains(&false), "{text:?}");
    }
}

#[test]
fn negation_variables_and_absent_lists_are_errors() {
    let scratch = Scratch::new();
    for (text, expected) in [
        ("!.env.example", "does not negate"),
        ("/home/$USER/.ssh", "$USER is not expanded"),
        (r"%USERPROFILE%\.ssh", "is not expanded"),
        ("file:///srv/key", "`/srv/key`"),
        ("~/.ssh ~/.aws", "`~/.ssh` and `~/.aws`"),
        ("~/.ssh:~/.aws", "`~/.ssh` and `~/.aws`"),
        ("a,b", "`./a,b`"),
        ("~/a,b", "`~/./a,b`"),
    ] {
        assert_contains(scratch.policy().deny(text).freeze().unwrap_err(), expected);
    }
}

#[test]
fn flags_and_files_with_a_mistaken_deny_run_nothing() {
    let scratch = create_project();
    scratch.write_file("job.toml", "write = '.'\ndeny = [\n'secrets',\n'.env ']");
    scratch.write_file("depth.toml", "write = '.'\ndeny-write = '*.pem'");
    for_each_arm(&[], |arm| {
        assert_eq!(arm.run_shell(&scratch, &["--write=."], "cat .env").expect_success(), SECRET);
        for (flags, expected) in [
            (&["--write=.", "--deny=.env,secrets"][..], "`.env` and `secrets`"),
            (&["--write=.", "--deny-write=/.env"], "`./.env`"),
            (&["--policy=../job.toml"], "job.toml, line 4"),
            (&["--write=.", "--within=../depth.toml"], "depth.toml, line 2"),
        ] {
            assert_contains(arm.run_shell(&scratch, flags, "cat .env").expect_refusal(), expected);
            assert_contains(run_check(&scratch, flags).expect_refusal(), expected);
        }
    });
}

#[test]
fn a_deny_written_for_another_base_directory_is_an_error() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/app/conf/key", SECRET)
        .write_file("ws/app/job.toml", "deny = 'conf/key'");
    scratch.write_file("outside/project/sub/.env", SECRET);
    let key = scratch.path("ws/app/conf/key");
    let (key, corrected) = (key.to_str().unwrap(), "--deny=app/conf/key");
    let script = &format!("cat {key}");
    for_each_arm(&[Guarantee::Denies], |arm| {
        for (flags, expected) in [
            (&["--write=.", "--cwd=app", "--deny=conf/key"][..], "command's working directory"),
            (&["--write=.", "--cwd=app", "--deny-write=./conf/*"], "command's working directory"),
            (&["--write=.", "--policy=app/job.toml"], "policy file's directory"),
            (&["--write=app", "--deny=conf/key"], "granted directory"),
            (&["--write=app", "--deny=/conf/key"], "leading `/`"),
            (&["--write=app", "--deny=key"], "app/**/key`"),
        ] {
            let message = arm.run_shell(&scratch, flags, script).expect_refusal();
            assert_contains(&message, expected);
            assert_contains(&message, key);
        }
        let other_project_flags = ["--read=../outside/project", "--deny=**/.env"];
        assert_contains(
            arm.run_shell(&scratch, &other_project_flags, "true").expect_refusal(),
            "project/**/.env`",
        );
        arm.run_shell(&scratch, &["--write=app", "--cwd=app", corrected], script).expect_failure();
        let intended = ["--write=app", "--cwd=app", "--deny=${cwd}/conf/key"];
        assert_eq!(arm.run_shell(&scratch, &intended, script).expect_success(), SECRET);
    });
}

#[test]
fn a_same_named_file_in_the_ungranted_cwd_does_not_suppress_the_error() {
    let scratch = Scratch::new();
    scratch.write_file("ws/.env", "").write_file("ws/app/.env", SECRET);
    let grants = scratch.policy().write("app").deny(".env").freeze().unwrap();
    assert_matches!(Guard::new(&grants), Err(Error::Policy(_)));
}

#[test]
fn a_deny_that_may_be_mistaken_is_a_warning() {
    let scratch = create_project();
    scratch.write_file("ws/top.pem", SECRET).write_file("outside/token", SECRET);
    for_each_arm(&[Guarantee::Denies], |arm| {
        for (flags, expected) in [
            (["--write=.", "--read=/usr", "--deny=secerts"], "ws/secrets?"),
            (["--write=.", "--read=/usr", "--deny-write=secret/key"], "ws/secrets/key?"),
            (["--write=.", "--read=/usr", "--deny=./.env "], "ws/.env?"),
            (["--write=.", "--read=/usr", "--deny=*.pem"], "`**/*.pem`"),
            (["--write=.", "--read=../outside", "--deny=token"], "outside/token"),
        ] {
            let output = arm.run_shell(&scratch, &flags, "true");
            assert_contains(&output.stderr, expected);
            output.expect_success();
            assert_contains(run_check(&scratch, &flags).expect_failure(), expected);
        }
    });
    scratch.write_file("ws/app/.env", SECRET);
    assert_contains(
        run_check(&scratch, &["--write=.", "--deny=.env"]).expect_failure(),
        "`**/.env`",
    );
}

#[test]
fn a_deny_of_an_absent_or_unusual_name_is_accepted_without_a_warning() {
    let scratch = create_project();
    for name in ["x,y", "odd, dir:1/file", ".nvmrc", "Google/file", "node_modules/a/test.key"] {
        scratch.write_file(format!("ws/{name}"), SECRET);
    }
    let denies = [
        "absent",
        "/absent",
        "/etc/absent/key",
        "~/.aws",
        "~/Library/Application Support/app",
        "Google Drive",
        "12:00.log",
        "x,y",
        "./a,b",
        "~/./a,b",
        "./!important",
        "odd, dir:1/absent",
        "*.{key,p12}",
        "[,;]*",
        "routes/$id.tsx",
        ".npmrc",
        "./site.pem",
        // The first of these would be an error without the second.
        "key",
        "secrets",
    ];
    let flags = denies.map(|text| format!("--deny={text}"));
    let flags = Vec::from_iter(flags.iter().map(String::as_str).chain(["--write=."]));
    for_each_arm(&[Guarantee::Denies], |arm| {
        let output = arm.run_shell(&scratch, &flags, "cat .env");
        assert_eq!((&*output.stdout, &*output.stderr), (SECRET, ""));
        for script in ["cat x,y", "echo >a,b", "echo >absent"] {
            arm.run_shell(&scratch, &flags, script).expect_failure();
        }
    });
    run_check(&scratch, &flags).expect_success();
    scratch.write_file("outside/library/root.crt", "");
    for grant in ["--write=.", "--write=app"] {
        run_check(&scratch, &[grant, "--read=../outside", "--deny=**/*.crt"]).expect_success();
    }
}

#[test]
fn a_file_that_one_command_creates_does_not_fail_the_sandboxs_next_command() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let scratch = Scratch::new();
        let sandbox = arm.create_sandbox(scratch.policy().write(".").deny(".env"));
        for script in ["mkdir sub && echo >sub/.env", "cat sub/.env"] {
            assert!(sandbox.command("sh").args(["-c", script]).output().unwrap().status.success());
        }
    });
}

#[test]
fn a_character_class_in_a_deny_covers_a_spelling_of_another_length() {
    let scratch = Scratch::new();
    scratch.write_file("ws/strasse", SECRET).write_file("ws/straxye", SECRET);
    for_each_arm(&[Guarantee::Denies], |arm| {
        for deny in ["--deny=stra?e", "--deny=stra[ßx]e"] {
            assert_eq!(
                arm.run_shell(&scratch, &["--write=.", deny], "cat straxye").expect_success(),
                SECRET
            );
            arm.run_shell(&scratch, &["--write=.", deny], "cat strasse").expect_failure();
            arm.run_shell(&scratch, &["--write=.", deny], "echo >STRASSE").expect_failure();
        }
    });
}
